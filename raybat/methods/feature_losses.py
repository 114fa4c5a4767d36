"""Loss terms on the clean images: alignment and uniformity (Wang and Isola, 2020), and the order within a pair."""

from __future__ import annotations

from typing import TYPE_CHECKING

from raybat.config import Settings
from raybat.config.registry import LossTerm, Setting
from raybat.errors import RaybatError
from raybat.methods.game import Pass
from raybat.plugins import register

if TYPE_CHECKING:
    from torch import Tensor


def _pairs(clean: Pass) -> tuple[Tensor, Tensor]:
    """For each pair of images, the squared distance between their features, and whether they share a class."""
    import torch

    if clean.features is None:
        raise RaybatError("alignment_weight and uniformity_weight need the features of one of raybat's detectors.")
    unit = torch.nn.functional.normalize(clean.features)
    first, second = torch.triu_indices(len(unit), len(unit), 1, device=unit.device)
    return (2 - 2 * unit @ unit.T)[first, second], clean.labels[first] == clean.labels[second]


def alignment(clean: Pass, settings: Settings) -> Tensor:
    """The mean of d² over pairs of one class."""
    squared, alike = _pairs(clean)
    return (squared * alike).sum() / alike.sum().clamp(min=1)


def uniformity(clean: Pass, settings: Settings) -> Tensor:
    """The log of the mean of exp(-2d²) over all pairs."""
    squared, _ = _pairs(clean)
    return (-2 * squared).exp().mean().log()


def pair(clean: Pass, settings: Settings) -> Tensor:
    """The mean of log(1 + exp(z_real - z_fake)) over the batch's pairs.

    A self-blend stands opposite its own real. All that the two share cancels, and only the blend is left to learn.
    """
    import torch

    from raybat.models.detector import margin

    real, fake = margin(clean.logits).chunk(2)
    return torch.nn.functional.softplus(real - fake).mean()


PAIR = Setting("pair_weight", 1.0, "Weight of a loss that scores each fake above the real opposite it.", ge=0)
ALIGNMENT = Setting("alignment_weight", 0.0, "Weight of a loss that draws each class's features together.", ge=0)
UNIFORMITY = Setting("uniformity_weight", 0.0, "Weight of a loss that spreads the features over the sphere.", ge=0)
register(LossTerm("pair", pair, weight=PAIR))
register(LossTerm("alignment", alignment, weight=ALIGNMENT))
register(LossTerm("uniformity", uniformity, weight=UNIFORMITY))
