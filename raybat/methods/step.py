"""One training step of any method: the gradients of CE(x) + CE(x_b) + the second adversary's loss."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raybat.config import METHODS, Settings
from raybat.config.registry import PARTS, Adversary, BlurAdversary, Gradient, LossTerm, active_loss_terms
from raybat.errors import RaybatError
from raybat.kernels.blur.operator import pixel_blur
from raybat.methods.game import Pass, Target
from raybat.methods.guards import guarded
from raybat.models.detector import Detector, margin

# A pixel counts as at a bound within this share of the range, on a log scale.
NEAR_BOUND = 0.95


class AdversarialStep:
    """Adds one batch's gradients to the detector and to `generators`. The caller owns the optimisers.

    The generators' gradient is that of the detector's loss, so their optimiser takes `maximize=True`.

    Args:
        detector: any module from RGB images in [0, 1] to the two logits of real and fake, on its device.
        settings: the method and its values.
        dtype: what the networks compute in, through autocast. Images, blur and perturbations stay as they come.
        scale: applied to each loss before its backward pass, such as `GradScaler.scale`.
        distributed: average the gradients over the process group. Give the detector unwrapped.
    """

    _reads_values = False  # to check what a plugin returns

    def __init__(
        self,
        detector: nn.Module,
        settings: Settings,
        dtype: torch.dtype = torch.float32,
        scale: Callable[[Tensor], Tensor] = lambda loss: loss,
        distributed: bool = False,
    ) -> None:
        method, weight = METHODS[settings.method], next(detector.parameters())
        self.settings, self._dtype, self._scale = settings, dtype, scale
        guard = partial(guarded, settings=settings, networks=[detector], reads_values=self._reads_values)
        self.blur: BlurAdversary | None = guard(PARTS[method.blur]) if method.blur else None
        self.second: Adversary | None = guard(PARTS[method.second]) if method.second else None
        self._terms = [guard(term) for term in active_loss_terms(settings)]
        self._has_features = isinstance(detector, Detector)
        self._norms: list[Any] = [m for m in detector.modules() if getattr(m, "track_running_stats", False)]

        generators: Any = self.blur.generators(settings) if self.blur and self.blur.generators else nn.Module()
        self.generators: nn.Module = generators.to(weight.device, weight.dtype, memory_format=torch.channels_last)
        self._detector: Any = torch.compile(detector, dynamic=False) if settings.compile is True else detector
        self._ddp_detector: Any = self._detector
        self._ddp_generators = self.generators
        if distributed:
            # Running statistics are not read in train mode, so they need to agree only before validation.
            self._ddp_detector = DistributedDataParallel(self._detector, forward_sync_buffers=False)
            if list(generators.parameters()):
                self._ddp_generators = DistributedDataParallel(generators)

    def __call__(self, real: Tensor, fake: Tensor, adversarial: bool = True) -> dict[str, Tensor]:
        """Return each loss term and sigma's statistics. They stay on the device, so the step never waits for it.

        Args:
            real: real images, [N, 3, H, W] in [0, 1].
            fake: equally many fake images.
            adversarial: False makes it a step on the clean images alone.
        """
        if real.shape != fake.shape:
            raise ValueError(f"real {list(real.shape)} and fake {list(fake.shape)} must have the same shape")
        blur, second = (self.blur, self.second) if adversarial else (None, None)
        with self._configure_compiler():
            return self._play(*labelled_batch(real, fake), blur, second)

    def _play(
        self, images: Tensor, labels: Tensor, blur: BlurAdversary | None, second: Adversary | None
    ) -> dict[str, Tensor]:
        target = self._target(labels, training=True)
        needed = second.gradient if second else None
        gradient = needed(self.settings) if callable(needed) else needed

        last = not (blur or second)
        metrics, anchor = self._learn("clean", images, labels, None if blur else gradient, last, self._terms)
        with self._frozen_statistics():
            if blur:
                inv_sigma = blur.draw(images, target, self.settings)
                blurred = pixel_blur(images, inv_sigma, self.settings.kernel_size)
                losses, anchor = self._learn("blurred", blurred, labels, gradient, last=not second)
                metrics |= losses | self._sigma_metrics(inv_sigma.detach())
            if second:
                logits = self._forward(self._ddp_detector, second.perturb(anchor, target, self.settings).detach())
                loss = second.loss(logits, anchor, self.settings) if second.loss else F.cross_entropy(logits, labels)
                self._scale(loss).backward()
                metrics[f"loss/{second.name}"] = loss.detach()
        return metrics

    def blur_map(self, real: Tensor, fake: Tensor) -> Tensor:
        """The 1/sigma that the blur adversary would choose, [2N, 1, H, W]. It changes nothing.

        Args:
            real: real images, [N, 3, H, W] in [0, 1].
            fake: equally many fake images.
        """
        if not self.blur:
            raise ValueError(f"{self.settings.method} has no blur adversary")
        images, labels = labelled_batch(real, fake)
        with self._frozen_statistics(), torch.no_grad():
            return self.blur.draw(images, self._target(labels, training=False), self.settings)

    def _target(self, labels: Tensor, training: bool) -> Target:
        generators = self._ddp_generators if training else self.generators

        def generate(images: Tensor) -> Tensor:
            if not (self.blur and self.blur.generators):
                raise RaybatError("target.generate needs a BlurAdversary with generators=.")
            return self._forward(generators, images)

        return Target(
            logits=lambda images: self._forward(self._detector, images),
            loss=lambda images: F.cross_entropy(self._forward(self._detector, images), labels),
            scale=self._scale,
            generate=generate,
            training=training,
        )

    def _learn(
        self, name: str, images: Tensor, labels: Tensor, needed: Gradient, last: bool, terms: Sequence[LossTerm] = ()
    ) -> tuple[dict[str, Tensor], Pass]:
        """One forward and backward pair of CE. It also takes the gradient that the second adversary needs."""
        leaf = images.detach().requires_grad_(images.requires_grad or bool(needed))
        gradient = None
        with self._reducing(last):
            seen = self._pass(leaf, labels, with_features=bool(terms) and self._has_features)
            if needed == "boundary":  # CE's own gradient will not do: it vanishes for a confident image
                (gradient,) = torch.autograd.grad(-margin(seen.logits).abs().sum(), leaf, retain_graph=True)
            losses = {name: F.cross_entropy(seen.logits, labels)}
            for term in terms:
                losses[term.name] = getattr(self.settings, term.weight.name) * term.compute(seen, self.settings)
            self._scale(torch.stack(list(losses.values())).sum()).backward()
        if images.requires_grad:  # on through the blur, to the generators
            images.backward(leaf.grad)
        if needed == "loss":
            gradient = leaf.grad
        if gradient is not None:
            gradient = gradient.nan_to_num(0.0, 0.0, 0.0)  # fp16 may overflow; the scaler then skips the update
        anchor = Pass(leaf.detach(), labels, seen.logits.detach(), declared_gradient=gradient)
        return {f"loss/{key}": loss.detach() for key, loss in losses.items()}, anchor

    def _pass(self, images: Tensor, labels: Tensor, with_features: bool) -> Pass:
        if not with_features:
            return Pass(images, labels, self._forward(self._ddp_detector, images))
        with self._autocast(images):
            return Pass(images, labels, *self._ddp_detector(images, with_features=True))

    def _forward(self, network: nn.Module, images: Tensor) -> Tensor:
        with self._autocast(images):
            return network(images).to(images.dtype)

    def _autocast(self, images: Tensor) -> AbstractContextManager[Any]:
        return nullcontext() if self._dtype == torch.float32 else torch.autocast(images.device.type, self._dtype)

    @contextmanager
    def _configure_compiler(self) -> Iterator[None]:
        if self.settings.compile is not True:
            yield
            return
        from torch._dynamo import config as dynamo_config
        from torch._functorch import config as functorch_config

        with (
            # A compiled backward pass would overwrite its saved tensors, and `boundary` needs them twice.
            functorch_config.patch(donated_buffer=False),
            # A worker needs three graphs for each step shape. Past the default limit of 8, Dynamo runs eagerly.
            dynamo_config.patch(recompile_limit=dynamo_config.accumulated_recompile_limit),
        ):
            yield

    def _reducing(self, last: bool) -> AbstractContextManager[Any]:
        """Only a step's last pair reduces. Each other pair, its forward pass too, must lie inside no_sync()."""
        if last or self._ddp_detector is self._detector:
            return nullcontext()
        return self._ddp_detector.no_sync()

    @contextmanager
    def _frozen_statistics(self) -> Iterator[None]:
        """Batch norm still uses the batch's statistics, but only clean images update the running ones."""
        for norm in self._norms:
            norm.track_running_stats = False
        try:
            yield
        finally:
            for norm in self._norms:
                norm.track_running_stats = True

    def _sigma_metrics(self, inv_sigma: Tensor) -> dict[str, Tensor]:
        real, fake = inv_sigma.reciprocal().view(2, -1).mean(1)
        reach = (inv_sigma * self.settings.blur_init).log().abs() / math.log(self.settings.blur_range)
        return {"sigma/real": real, "sigma/fake": fake, "sigma/at_bound": (reach > NEAR_BOUND).float().mean()}


def labelled_batch(real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([real, fake]), torch.arange(2 * len(real), device=real.device) // len(real)
