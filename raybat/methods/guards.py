"""A plugin's functions, held to what the step expects of them. raybat's own run bare."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from raybat.config import Settings
from raybat.config.registry import Adversary, BlurAdversary, LossTerm
from raybat.errors import RaybatError, brief
from raybat.methods import BUILT_IN
from raybat.methods.game import Pass, Target

# Of a changed grey image's pixels. A small step that is not clamped leaves far fewer outside [0, 1].
MOST_OUTSIDE = 0.1


def guarded(part: Any, settings: Settings, networks: Sequence[nn.Module], reads_values: bool) -> Any:
    """The same declaration, with its functions checked. Only `reads_values` makes a check wait for the device."""
    if part.name in BUILT_IN:
        return part
    guard = _Guard(part, settings, networks, reads_values)
    if isinstance(part, LossTerm):
        return replace(part, compute=guard.compute)
    if isinstance(part, BlurAdversary):
        return replace(part, draw=guard.draw, generators=part.generators and guard.generators)
    gradient = guard.gradient if callable(part.gradient) else part.gradient
    return replace(part, perturb=guard.perturb, loss=part.loss and guard.loss, gradient=gradient)


@contextmanager
def _gradients_kept(networks: Sequence[nn.Module]) -> Iterator[None]:
    """`loss.backward()`, the usual way to an image's gradient, would add to those of the weights too."""
    kept = {weight: weight.grad for network in networks for weight in network.parameters()}
    for weight in kept:
        weight.grad = None
    try:
        yield
    finally:
        for weight, gradient in kept.items():
            weight.grad = gradient


class _Guard:
    def __init__(
        self,
        part: Adversary | BlurAdversary | LossTerm,
        settings: Settings,
        networks: Sequence[nn.Module],
        reads_values: bool,
    ) -> None:
        self.part: Any = part
        self.networks, self.reads_values, self.learns = list(networks), reads_values, False
        self.subject = f"The {'loss term' if isinstance(part, LossTerm) else 'adversary'} '{part.name}'"
        readable = {*Settings.model_fields, *(setting.name for setting in part.all_settings)}
        self.settings = Settings.model_construct(**{key: getattr(settings, key) for key in readable})

    def gradient(self, _: Settings) -> Any:
        chosen = self._call(self.part.gradient)
        if chosen not in (None, "loss", "boundary"):
            raise self._fault(f'chooses the gradient {brief(chosen)}. It must be "loss", "boundary" or None.')
        return chosen

    def generators(self, _: Settings) -> nn.Module:
        module = self._call(self.part.generators)
        if not isinstance(module, nn.Module):
            raise self._fault(f"must get a module from its generators function, and gets {type(module).__name__}.")
        self.networks.append(module)
        self.learns = any(weight.requires_grad for weight in module.parameters())
        return module

    def perturb(self, anchor: Pass, target: Target, _: Settings) -> Tensor:
        images = anchor.images
        with self._reading_only(images), _gradients_kept(self.networks):
            changed = self._call(self.part.perturb, anchor, target)
        self._check_tensor(changed, "the changed images", images.shape)
        if self.reads_values and ((changed < 0) | (changed > 1)).float().mean() > MOST_OUTSIDE:
            raise self._fault(
                f"returns values from {changed.detach().min():.3g} to {changed.detach().max():.3g}. "
                "It must return the changed images, in [0, 1], and not the change alone."
            )
        return changed.to(images.dtype)

    def draw(self, images: Tensor, target: Target, _: Settings) -> Tensor:
        with self._reading_only(images), _gradients_kept(self.networks):
            inv_sigma = self._call(self.part.draw, images, target)
        self._check_tensor(inv_sigma, "a map of 1/sigma", images[:, :1].shape)
        if self.learns and target.training and not inv_sigma.requires_grad:
            raise self._fault("has generators that cannot learn. Its map must come from target.generate, undetached.")
        if self.reads_values and (inv_sigma < 0).any():
            raise self._fault("returns a map of 1/sigma with negative values.")
        return inv_sigma

    def loss(self, logits: Tensor, anchor: Pass, _: Settings) -> Tensor:
        return self._checked_loss(self._call(self.part.loss, logits, anchor))

    def compute(self, clean: Pass, _: Settings) -> Tensor:
        with self._reading_only(clean.images):
            return self._checked_loss(self._call(self.part.compute, clean))

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments, self.settings)
        except AttributeError as error:
            if error.obj is self.settings:
                raise self._fault(f"reads settings.{error.name}, which it does not declare in settings=.") from error
            raise
        except RaybatError as error:
            raise RaybatError(f"{self.subject}: {error}") from error

    @contextmanager
    def _reading_only(self, images: Tensor) -> Iterator[None]:
        version = images._version  # autograd's count of the changes in place
        yield
        if images._version != version:
            raise self._fault("changes the images in place. Work on a copy.")

    def _checked_loss(self, loss: Any) -> Tensor:
        self._check_tensor(loss, "one loss for the batch", torch.Size())
        if not loss.requires_grad:
            raise self._fault("returns a loss with no gradient, from which nothing can be learned.")
        return loss

    def _check_tensor(self, found: Any, meaning: str, shape: torch.Size) -> None:
        if not (isinstance(found, Tensor) and found.shape == shape and found.is_floating_point()):
            kind = f"{found.dtype} {list(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
            raise self._fault(f"must return {meaning}, a float tensor of the shape {list(shape)}, and returns {kind}.")
        if self.reads_values and not found.isfinite().all():
            raise self._fault(f"must return {meaning}, and returns values that are not finite.")

    def _fault(self, cause: str) -> RaybatError:
        return RaybatError(f"{self.subject} {cause}")
