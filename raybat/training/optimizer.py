"""The optimizer of the detector and the generators, and the schedules, which are pure functions of the step."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from raybat.config import Settings

# The paper's interval. A shorter one lowers the learning rate of a short run before it has converged.
MIN_LR_STEP_EPOCHS = 5
# Adam's first steps have full size whatever the gradient is, and would destroy pretrained weights.
RAMP_FRACTION = 0.05


def create_optimizer(settings: Settings, detector: nn.Module, generators: nn.Module) -> torch.optim.Optimizer:
    """The detector minimizes the loss, and the generators maximize it. Checkpoints depend on the parameter order."""
    trained = [parameter for parameter in detector.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": trained, "initial_lr": settings.lr, "weight_decay": settings.weight_decay},
        {"params": list(generators.parameters()), "initial_lr": settings.generator_lr, "maximize": True},
    ]
    if settings.optimiser == "radam":  # it has no fused kernel, and reads its step count on the host
        return torch.optim.RAdam(groups, decoupled_weight_decay=True, foreach=True)
    for group in groups:
        group["lr"] = torch.zeros((), device=trained[0].device)
    optimizer: Any = torch.optim.Adam(groups, decoupled_weight_decay=True, fused=True, capturable=True)
    optimizer._warned_capturable_if_run_uncaptured = True  # that warning is about speed, and is false for `fused`
    return optimizer


def set_learning_rates(optimizer: torch.optim.Optimizer, lr_factor: float) -> None:
    """A tensor learning rate is filled in place, since a CUDA graph reads it from a fixed address."""
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(group["initial_lr"] * lr_factor)
        else:
            group["lr"] = group["initial_lr"] * lr_factor


def compute_lr_factor(settings: Settings, step: int, steps_per_epoch: int) -> float:
    """Return the factor of both learning rates at `step`, which counts from 0."""
    if settings.schedule == "cosine":
        step_count = settings.epochs * steps_per_epoch
        ramp = min(1.0, (step + 1) / (RAMP_FRACTION * step_count))
        return ramp * (1 + math.cos(math.pi * step / step_count)) / 2
    lr_step_epochs = settings.lr_step_epochs or max(MIN_LR_STEP_EPOCHS, math.ceil(settings.epochs / 3))
    return 0.1 ** (step // steps_per_epoch // lr_step_epochs)


def compute_ema_weight(settings: Settings, step: int, steps_per_epoch: int) -> float:
    """Return the weight of `step` in the EMA, which spans at most a third of the steps so far."""
    return 1 / max(1.0, min(settings.average_epochs * steps_per_epoch, (step + 1) / 3))
