"""What an adversary is given: the detector as its target, and the pass that it starts from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raybat.errors import RaybatError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Target:
    """What an adversary may ask of the detector. None of it leaves a gradient on the weights."""

    logits: Callable[[Tensor], Tensor]
    loss: Callable[[Tensor], Tensor]  # of images, against their labels
    scale: Callable[[Tensor], Tensor] = lambda loss: loss  # keeps an fp16 gradient from underflowing
    generate: Callable[[Tensor], Tensor] = lambda images: images  # runs the blur adversary's generators
    training: bool = True  # false while a blur is drawn only to be looked at

    def gradient(self, point: Tensor, loss: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The direction in which `loss`, by default the detector's, rises at `point`. Its length means nothing."""
        return gradient_of(lambda point: self.scale((loss or self.loss)(point)), point)


@dataclass
class Pass:
    """The detector's pass over one batch, whose first half is real and whose second half is fake."""

    images: Tensor  # [N, 3, H, W] in [0, 1]
    labels: Tensor  # [N]; 1 is fake
    logits: Tensor  # [N, 2]
    features: Tensor | None = None  # [N, C]: what the head reads, for a loss term
    declared_gradient: Tensor | None = None

    @property
    def gradient(self) -> Tensor:
        """The gradient for the images that the adversary declared. Its length means nothing."""
        if self.declared_gradient is None:
            raise RaybatError('anchor.gradient is read, and none is declared. Give it gradient="loss".')
        return self.declared_gradient


def gradient_of(loss: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
    import torch

    with torch.enable_grad():
        point = point.detach().requires_grad_()
        return torch.autograd.grad(loss(point), point)[0].nan_to_num(0.0, 0.0, 0.0)  # fp16 may overflow


def unit_rms(direction: Tensor) -> Tensor:
    """Each image's direction at unit RMS, or zero where it has none. Dividing by the peak first avoids underflow."""
    import torch

    tiny = torch.finfo(direction.dtype).tiny
    direction = direction / direction.abs().amax((1, 2, 3), keepdim=True).clamp(min=tiny)
    return direction / direction.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=tiny)
