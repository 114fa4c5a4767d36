"""How work on another process comes back: as a result, as a failure of its own, or as the loss of the process."""

from typing import Any

import ray

from raybat.errors import RaybatError
from raybat.training.errors import DivergenceError, InsufficientMemoryError

FAILURES = (DivergenceError, InsufficientMemoryError, RaybatError, OSError)
LOST = (
    ray.exceptions.RayActorError,
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.OutOfMemoryError,
)


def result_of(task: Any) -> Any:
    """A task's value. What the user can mend is raised as itself, without Ray's traceback."""
    try:
        return ray.get(task)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, FAILURES):
            raise error.cause from None
        raise
