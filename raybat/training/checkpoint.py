"""A trial's checkpoint: one safetensors file, so that nothing is unpickled.

The random state and the data order are not stored. Each step derives both from the seed and its index.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import safetensors.torch
import torch
from torch import Tensor

from raybat.device import copy_to_host
from raybat.errors import RaybatError
from raybat.storage import Location
from raybat.training.history import EpochResult
from raybat.training.trainer import Trainer


@dataclass
class Progress:
    step: int = 0
    history: list[EpochResult] = field(default_factory=list)
    totals: dict[str, float] = field(default_factory=dict)  # sums over the current epoch

    def add_totals(self, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.totals[name] = self.totals.get(name, 0.0) + value


def snapshot_checkpoint(trainer: Trainer, progress: Progress) -> dict[str, Tensor]:
    """Return the checkpoint's tensors by their keys in the file, as `copy_to_host` returns them."""
    metadata = {
        "step": progress.step,
        "history": [epoch.model_dump() for epoch in progress.history],
        "scaler": trainer.scaler.state_dict(),
        "frozen_sha256": trainer.frozen_sha256,
    }
    sections = {
        "detector": trainer.get_mutable_state(trainer.detector),
        "kept": trainer.get_mutable_state(trainer.ema_model),
        "generators": trainer.step.generators.state_dict(),
        **trainer.optimizer.state_dict()["state"],  # one section for each parameter index
        "totals": {name: torch.tensor(total, dtype=torch.float64) for name, total in progress.totals.items()},
        "facts": {"json": torch.frombuffer(bytearray(json.dumps(metadata).encode()), dtype=torch.uint8)},
    }
    return copy_to_host(
        {f"{section}:{name}": tensor for section, tensors in sections.items() for name, tensor in tensors.items()}
    )


def load_checkpoint(path: Location, trainer: Trainer, with_generators: bool = True) -> Progress:
    """Restore the trainer in place.

    Args:
        path: the checkpoint file.
        trainer: built from the settings of the trial that wrote it, apart from the adversaries' settings.
        with_generators: False for another trial's warm-up, whose generators are untrained and may differ in shape.
    """
    sections: dict[str, dict[str, Tensor]] = defaultdict(dict)
    try:
        for key, tensor in safetensors.torch.load(path.read_bytes()).items():
            section, _, name = key.partition(":")
            sections[section][name] = tensor
    except safetensors.SafetensorError:
        raise RaybatError(f"{path} is damaged. Delete it to train this trial again from its start.") from None
    metadata = json.loads(sections["facts"]["json"].numpy().tobytes())
    # A checkpoint without the digest holds the frozen weights themselves.
    if metadata.get("frozen_sha256", trainer.frozen_sha256) != trainer.frozen_sha256:
        raise RaybatError(f"The backbone's weights have changed since {path} was written. Restore them to resume.")
    trainer.detector.load_state_dict(trainer.frozen_weights | sections["detector"])
    trainer.ema_model.load_state_dict(trainer.frozen_weights | sections["kept"])
    if with_generators:
        trainer.step.generators.load_state_dict(sections["generators"])
    _load_optimizer_state(trainer.optimizer, sections)
    if metadata["scaler"]:
        trainer.scaler.load_state_dict(metadata["scaler"])
    history = [EpochResult(**entry) for entry in metadata["history"]]
    return Progress(metadata["step"], history, {name: float(total) for name, total in sections["totals"].items()})


def _load_optimizer_state(optimizer: torch.optim.Optimizer, sections: Mapping[str, dict[str, Tensor]]) -> None:
    """The fused kernel needs the step counts on the device, and each moment in its parameter's memory layout."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, parameter in enumerate(parameters):
        for name, tensor in sections.get(str(index), {}).items():
            if name != "step":
                tensor = torch.empty_like(parameter).copy_(tensor)
            elif optimizer.defaults.get("fused"):
                tensor = tensor.to(parameter.device)
            optimizer.state[parameter][name] = tensor
