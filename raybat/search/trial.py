"""One trial of a run, as its record holds it."""

from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from raybat.search.earlier import FORMAT_1_VALUES
from raybat.training.history import EpochResult, find_best_epoch

TrialStatus = Literal["running", "waiting", "completed", "pruned", "failed"]
RUNNING: TrialStatus = "running"
WAITING: TrialStatus = "waiting"  # at a rung, with its checkpoint
COMPLETED: TrialStatus = "completed"
PRUNED: TrialStatus = "pruned"
FAILED: TrialStatus = "failed"
LATEST = "objective/latest"  # the tag of each epoch's own objective


def trial_name(number: int) -> str:
    return f"trial-{number:03d}"


class Trial(BaseModel):
    """`trial.json`, with the history that the training writes beside it."""

    trial_id: str
    settings: dict[str, Any]
    status: TrialStatus = RUNNING
    reason: str = ""
    resumable: bool = False  # it stopped for a cause outside itself, so the same command takes it up again
    stage: Literal["search", "final"] = "search"  # a final trial has fixed settings, and is never pruned
    name: str = ""  # of its variant, in a comparison
    defaults: bool = False  # the first of a search
    repeats: str = ""  # the search's trial whose settings it trains again, on a fresh seed
    judged: int = Field(default=0, ge=0)  # epochs that the scheduler has seen; the history can be one ahead
    history: list[EpochResult] = Field(default=[], exclude=True)

    @field_validator("settings")
    @classmethod
    def _with_later_settings(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return settings | {key: value for key, value in FORMAT_1_VALUES.items() if key not in settings}

    @property
    def has_model(self) -> bool:
        return self.status != FAILED and find_best_epoch(self.history) is not None

    @property
    def best(self) -> EpochResult:
        """The best epoch of a trial that has a model."""
        best = find_best_epoch(self.history)
        assert best is not None
        return best

    @property
    def variant(self) -> str:
        """Its row in a comparison's tables."""
        return self.name or self.settings["method"]

    @property
    def ended(self) -> bool:
        return self.status not in (RUNNING, WAITING)

    @property
    def unfinished(self) -> bool:
        return not self.ended or self.resumable

    def curves(self, number: int) -> dict[str, float]:
        """Every curve's value at this epoch, by its tag in TensorBoard and the trackers."""
        epoch, best = self.history[number - 1], find_best_epoch(self.history[:number])
        return {**epoch.metrics, LATEST: epoch.objective, **({"objective/best": best.objective} if best else {})}

    def objective_at(self, epoch: int) -> float | None:
        """The best that it had after this epoch. None if it has not got there, or was still warming up."""
        best = find_best_epoch(self.history[:epoch]) if self.judged >= epoch else None
        return best.objective if best else None
