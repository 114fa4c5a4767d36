"""The inputs of one training. This module does not import torch."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from raybat.config import METHODS, RUNTIME_KEYS, Settings, keys_read
from raybat.storage import Location
from raybat.training.execution.mode import ExecutionMode

if TYPE_CHECKING:
    from raybat.data.store import Store


@dataclass(frozen=True)
class TrainingJob:
    settings: Settings
    stores: "tuple[Store, ...]"  # the training sets
    directory: Location  # its name is the trial's id
    select_on: "tuple[str | Store, ...]" = ()
    provenance: dict[str, Any] = field(default_factory=dict)
    deadline: float = float("inf")  # by time.time(); training then writes a checkpoint and stops
    initial_model: Location | None = None  # the model directory that `init_from` names, or the run's copy of it
    warmup_directory: Location | None = None  # holds the warm-up checkpoints that trials share
    stop_file: Location | None = None  # once it exists, training stops as it does at the deadline
    rungs: tuple[int, ...] = ()  # epochs after which the scheduler may pause the trial
    execution_modes: Mapping[str, ExecutionMode] = field(default_factory=dict)  # chosen by the driver, by probe key

    def may_stop_after(self, epoch: int) -> bool:
        return epoch in self.rungs or epoch == self.settings.epochs


def compute_warmup_key(settings: Settings) -> str:
    """Return a hash of the settings that affect the warm-up epochs, or an empty string if there are none."""
    if not settings.epochs_of_warmup:
        return ""
    adversaries = METHODS[settings.method].adversaries
    adversary_keys = {setting.name for adversary in adversaries for setting in adversary.all_settings}
    values = settings.model_dump(mode="json", include=keys_read(settings.method) - adversary_keys - RUNTIME_KEYS)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
