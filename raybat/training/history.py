"""A trial's finished epochs, and the progress of its current epoch. This module does not import torch."""

from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, TypeAdapter, ValidationError

from raybat.errors import RaybatError
from raybat.storage import Location
from raybat.training.paths import HISTORY_FILE


class EpochResult(BaseModel):
    """One finished epoch. `model_dump()` gives its entry in epochs.json, with the metrics beside the fields."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float] = Field(init=False)

    epoch: int = Field(ge=1)
    started: float  # by time.time()
    on_gpu: bool
    warmup: bool = False  # trained without the adversaries
    objective: FiniteFloat

    @property
    def metrics(self) -> dict[str, float]:
        """The other measurements, such as `loss/clean`. Changes to this dict change the result."""
        return self.__pydantic_extra__


class Heartbeat(BaseModel):
    """The progress of a long epoch."""

    epoch: int
    share: float  # the fraction of its steps that are done
    seconds: float  # the duration of those steps


_HISTORY_ADAPTER = TypeAdapter(list[EpochResult])


def read_history(trial_directory: Location) -> list[EpochResult]:
    path = trial_directory / HISTORY_FILE
    try:
        return _HISTORY_ADAPTER.validate_python(path.read_json()) if path.exists() else []
    except ValidationError as error:
        raise RaybatError(f"{path} is damaged: {error.errors()[0]['msg']}.") from None


def write_history(trial_directory: Location, history: Sequence[EpochResult]) -> None:
    (trial_directory / HISTORY_FILE).write_json([epoch.model_dump() for epoch in history])


def find_best_epoch(history: Sequence[EpochResult]) -> EpochResult | None:
    """Return the epoch whose model is kept. Warm-up epochs are excluded, since they trained without the adversaries.

    Ties go to the latest epoch, since a saturated objective does not show further progress.
    """
    candidates = [epoch for epoch in reversed(history) if not epoch.warmup]
    return max(candidates, key=lambda epoch: epoch.objective, default=None)
