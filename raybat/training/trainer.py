"""One update of the detector, the generators and the EMA model."""

import copy
import hashlib
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from raybat.config import Settings
from raybat.device import resolve_autocast_dtype
from raybat.methods.step import AdversarialStep
from raybat.models.detector import Detector, new_detector
from raybat.training.optimizer import create_optimizer, set_learning_rates


@dataclass
class Trainer:
    detector: Detector
    ema_model: Detector  # the model that is validated and saved
    step: AdversarialStep
    optimizer: torch.optim.Optimizer  # each group has an `initial_lr`
    scaler: torch.amp.GradScaler

    def __post_init__(self) -> None:
        self.device = self.detector.mean.device
        self.frozen_weights = _find_frozen_weights(self.detector)
        self._detector_floats, self._ema_floats = (
            [tensor for tensor in self.get_mutable_state(network).values() if tensor.is_floating_point()]
            for network in (self.detector, self.ema_model)
        )
        self._ema_decay = torch.zeros((), device=self.device)

    def get_mutable_state(self, network: nn.Module) -> dict[str, Tensor]:
        """Return the state of the detector or of the EMA model, without the frozen weights."""
        return {name: tensor for name, tensor in network.state_dict().items() if name not in self.frozen_weights}

    @cached_property
    def frozen_sha256(self) -> str:
        """A checkpoint stores this instead of the frozen weights, which are reloaded from their source."""
        digest = hashlib.sha256()
        for weight in self.frozen_weights.values():
            digest.update(weight.cpu().numpy().tobytes())
        return digest.hexdigest()

    def set_schedule(self, lr_factor: float, ema_weight: float) -> None:
        """Write the next step's scalars into the device tensors that `train_step` reads."""
        set_learning_rates(self.optimizer, lr_factor)
        self._ema_decay.fill_(1 - ema_weight)

    def train_step(self, real: Tensor, fake: Tensor, adversarial: bool = True) -> dict[str, Tensor]:
        """Return the metrics as device tensors. With AdamW, no value moves between the host and the device."""
        metrics = self.step(real, fake, adversarial)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        # ema = weights + decay · (ema - weights). `_foreach_lerp_` takes its weight only as a Python scalar.
        torch._foreach_sub_(self._ema_floats, self._detector_floats)
        torch._foreach_mul_(self._ema_floats, self._ema_decay)
        torch._foreach_add_(self._ema_floats, self._detector_floats)
        return metrics


def _find_frozen_weights(detector: nn.Module) -> dict[str, nn.Parameter]:
    weights = detector.named_parameters(remove_duplicate=False)
    return {name: weight for name, weight in weights if not weight.requires_grad}


def build_trainer(
    settings: Settings, device: torch.device, distributed: bool = False, initial_detector: Detector | None = None
) -> Trainer:
    """Equal settings give equal weights: the generators are initialized from the seed that the detector sets."""
    dtype = resolve_autocast_dtype(settings.precision, device)
    detector = new_detector(settings, initial_detector).place(device).train()
    shared_weights = {id(weight): weight for weight in _find_frozen_weights(detector).values()}
    ema_model = copy.deepcopy(detector, memo=shared_weights).eval().requires_grad_(False)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    step = AdversarialStep(detector, settings, dtype, scaler.scale, distributed)
    return Trainer(detector, ema_model, step, create_optimizer(settings, detector, step.generators), scaler)
