"""The execution modes. This module does not import torch."""

from typing import NamedTuple


class ExecutionMode(NamedTuple):
    compile: bool = False
    cuda_graph: bool = False

    def __str__(self) -> str:
        return "+".join(name for name, enabled in self._asdict().items() if enabled) or "eager"


EAGER = ExecutionMode()
