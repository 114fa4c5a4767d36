"""A trial that fails in a mode other than eager resumes eagerly. A file in its directory records that."""

from raybat.errors import RaybatError
from raybat.storage import Location
from raybat.training.execution.mode import EAGER, ExecutionMode
from raybat.training.paths import EAGER_FILE


def is_eager_required(trial_directory: Location) -> bool:
    return (trial_directory / EAGER_FILE).exists()


def require_eager(trial_directory: Location, reason: str) -> None:
    (trial_directory / EAGER_FILE).write_bytes(f"{reason}\n".encode())


def can_mode_cause(mode: ExecutionMode, error: Exception) -> bool:
    """A mode can cause any error, divergence and lack of memory too, except one from storage or from the input."""
    return mode != EAGER and not isinstance(error, OSError | RaybatError)
