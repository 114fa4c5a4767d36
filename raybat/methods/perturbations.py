"""The second adversaries. Each returns changed images."""

from __future__ import annotations

from typing import TYPE_CHECKING

from raybat.config import Settings
from raybat.config.registry import Adversary, Setting
from raybat.methods.game import Pass, Target, unit_rms
from raybat.plugins import register

if TYPE_CHECKING:
    from torch import Tensor

PIXEL_CHANGE = Setting("epsilon", 0.5 / 255, "The largest change of a pixel.", unit="pixel values, from 0 to 1", ge=0)


def sign_step(images: Tensor, gradient: Tensor, size: float) -> Tensor:
    return (images + size * gradient.sign()).clamp(0, 1)


def fgsm(anchor: Pass, target: Target, settings: Settings) -> Tensor:
    """Eq. 1 and 7."""
    return sign_step(anchor.images, anchor.gradient, settings.epsilon)


register(Adversary("fgsm", fgsm, gradient="loss", settings=[PIXEL_CHANGE], method="aat"))


def projected_steps(images: Tensor, start: Tensor, target: Target, epsilon: float, steps: int) -> Tensor:
    """Sign steps from `images + start`, kept within epsilon. Together they can cross that box and a little more."""
    point = (images + start).clamp(0, 1)
    for _ in range(steps):
        point = sign_step(point, target.gradient(point), 2.5 * epsilon / steps)
        point = point.clamp(images - epsilon, images + epsilon)
    return point


def pgd(anchor: Pass, target: Target, settings: Settings) -> Tensor:
    start = anchor.images.clone().uniform_(-settings.epsilon, settings.epsilon)
    return projected_steps(anchor.images, start, target, settings.epsilon, settings.pgd_steps)


PGD_STEPS = Setting("pgd_steps", 5, "Projected steps of PGD.", ge=1, le=100)
register(Adversary("pgd", pgd, settings=[PIXEL_CHANGE, PGD_STEPS]))


def flow(anchor: Pass, target: Target, settings: Settings) -> Tensor:
    """Move each sampling point by epsilon pixels along each axis, the way that raises the loss.

    At zero flow the chain rule gives the flow's gradient from the image's, so no further pass is needed.
    """
    import torch
    import torch.nn.functional as F

    images, grid = anchor.images, []
    for axis, change in zip((3, 2), torch.gradient(images, dim=(3, 2)), strict=True):
        size = images.shape[axis]
        position = torch.arange(size, device=images.device).view(-1, *[1] * (3 - axis))
        moved = position + settings.epsilon * (anchor.gradient * change).sum(1).sign()
        grid.append(moved * (2 / (size - 1)) - 1)
    return F.grid_sample(images, torch.stack(grid, -1), padding_mode="border", align_corners=True)


SHIFT = Setting("epsilon", 0.25, "The largest shift along each axis.", unit="pixels", ge=0)
register(Adversary("flow", flow, gradient="loss", settings=[SHIFT], method="sat"))


def kl_divergence(logits: Tensor, reference: Tensor) -> Tensor:
    """KL(f(x_2) ‖ f(x_b)), with the reference held constant (Eq. 8)."""
    log_p = logits.log_softmax(1)
    return (log_p.exp() * (log_p - reference.detach().log_softmax(1))).sum(1).mean()


def vat(anchor: Pass, target: Target, settings: Settings) -> Tensor:
    """x_b + xi · tanh(r) (Eq. 9 to 11).

    With two classes the KL's Hessian has rank one, so the paper's iteration converges to ±∇z. The anchor's gradient
    is that direction, signed toward the decision boundary. `vat_steps` above 0 runs the iteration itself.
    """

    def perturbed(r: Tensor) -> Tensor:
        return (anchor.images + settings.xi * r.tanh()).clamp(0, 1)

    if not settings.vat_steps:
        return perturbed(settings.epsilon * unit_rms(anchor.gradient))
    r = anchor.images.clone().uniform_(-settings.epsilon, settings.epsilon)
    for _ in range(settings.vat_steps):
        slope = target.gradient(r, lambda r: kl_divergence(target.logits(perturbed(r)), anchor.logits))
        r = settings.epsilon * unit_rms(slope)
    return perturbed(r)


register(
    Adversary(
        "vat",
        vat,
        gradient=lambda settings: None if settings.vat_steps else "boundary",
        loss=lambda logits, anchor, settings: settings.vat_weight * kl_divergence(logits, anchor.logits),
        settings=[
            Setting("epsilon", 1.0, "The RMS of `r` in `xi · tanh(r)`.", ge=0),
            Setting("xi", 1 / 255, "The most that VAT changes a pixel.", unit=PIXEL_CHANGE.unit, gt=0, le=1),
            Setting("vat_weight", 1.0, "Weight of VAT's KL term.", ge=0),
            Setting("vat_steps", 0, "Steps of the paper's iteration. 0 takes the exact direction.", ge=0, le=100),
        ],
    )
)
