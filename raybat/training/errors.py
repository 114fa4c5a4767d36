"""The ways in which one trial can fail while the others continue."""


class DivergenceError(Exception):
    """The loss or the validation scores are not finite."""


class InsufficientMemoryError(Exception):
    """The trial does not fit in memory. Trials with other settings may still fit."""

    def __init__(self, memory_kind: str = "memory") -> None:
        super().__init__(memory_kind)

    def __str__(self) -> str:
        return f"out of {self.args[0]}; lower batch_size or image_size, raise --workers, or run fewer trials at once"


class ExecutionModeError(Exception):
    """The trial failed while compiled or replayed as a CUDA graph. Its next attempt is eager."""
