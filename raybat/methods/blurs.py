"""The blur adversaries. Each returns a map of 1/sigma."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from raybat.config import Settings
from raybat.config.registry import BlurAdversary, Setting
from raybat.methods.game import Target, unit_rms
from raybat.plugins import register

if TYPE_CHECKING:
    from torch import Tensor, nn

# A random map is drawn on a grid of this side: about one value for each feature of a face.
RANDOM_GRID = 8


def bounded_map(raw: Tensor, settings: Settings) -> Tensor:
    """Any values to a 1/sigma whose sigma lies within `blur_range` of `blur_init`."""
    return settings.blur_range ** raw.tanh() / settings.blur_init


def random_map(images: Tensor, target: Target, settings: Settings) -> Tensor:
    """The control: a smooth map that knows nothing of the detector."""
    import torch.nn.functional as F

    coarse = images.new_empty(len(images), 1, RANDOM_GRID, RANDOM_GRID).normal_()
    return bounded_map(F.interpolate(coarse, images.shape[2:], mode="bicubic"), settings)


register(BlurAdversary("random", random_map, method="random_blur"))


def gradient_map(images: Tensor, target: Target, settings: Settings) -> Tensor:
    """One gradient step on a uniform map (Eq. 5)."""
    from raybat.kernels.blur.operator import pixel_blur

    start = 1 / settings.blur_init
    uniform = images[:, :1].clone().fill_(start)
    slope = target.gradient(uniform, lambda rho: target.loss(pixel_blur(images, rho, settings.kernel_size)))
    return (start + settings.epsilon * unit_rms(slope)).clamp(start / settings.blur_range, start * settings.blur_range)


MAP_STEP = Setting("epsilon", 0.5, "The RMS of the step on 1/sigma.", unit="1/pixels", ge=0)
register(BlurAdversary("gradient", gradient_map, settings=[MAP_STEP], method="bat"))


def _generators(count: int, settings: Settings) -> nn.Module:
    from raybat.models.generators import Generators

    return Generators(settings.generator, count)


def generated_map(images: Tensor, target: Target, settings: Settings) -> Tensor:
    """Eq. 6."""
    return bounded_map(target.generate(images), settings)


GENERATOR = Setting(
    "generator",
    "smooth",
    "The generators' architecture. `compact` sets each pixel apart, and `cyclegan` is the paper's.",
    choices=("smooth", "compact", "cyclegan"),
)
register(
    BlurAdversary(
        "one_generator", generated_map, generators=partial(_generators, 1), settings=[GENERATOR], method="gen_bat"
    )
)


def swapped_map(images: Tensor, target: Target, settings: Settings) -> Tensor:
    """A generator for each class. The two differ in style, and the detector would read the label from that.

    So the first images of each half go to the other half's generator, which does not learn from them.
    """
    import torch

    half = len(images) // 2
    swapped = settings.generator_swap * half
    if not (swapped and target.training):
        return generated_map(images, target, settings)
    if swapped % 1:  # round at random, so that the share holds over the steps, even with one image in a half
        swapped = (swapped + torch.rand((), device=images.device)).floor()
    index = torch.arange(2 * half, device=images.device)
    crosses = index % half < swapped
    order = torch.where(crosses, (index + half) % (2 * half), index)
    raw = target.generate(images[order])[order]
    return bounded_map(torch.where(crosses.view(-1, 1, 1, 1), raw.detach(), raw), settings)


SWAP = Setting(
    "generator_swap",
    0.5,
    "Share of crops that the other class's generator blurs. At 0.5 style says nothing of the label.",
    ge=0,
    le=0.5,
)
register(
    BlurAdversary(
        "two_generators",
        swapped_map,
        generators=partial(_generators, 2),
        settings=[GENERATOR, SWAP],
        method="two_gen_bat",
    )
)
