"""White-box attacks on a trained detector, by the steps that the training adversaries take."""

import torch
from torch import Tensor, nn

from raybat.kernels.blur.operator import pixel_blur
from raybat.methods.game import Target
from raybat.methods.perturbations import projected_steps, sign_step
from raybat.models.detector import margin

STEPS = 5
BLUR_KERNEL = 9
BLUR_LEAST_SIGMA = 0.25  # no blur to speak of


def target_of(detector: nn.Module, labels: Tensor) -> Target:
    """The loss is the margin toward the wrong label. CE's gradient would vanish for a confident image."""
    return Target(detector, lambda images: (margin(detector(images)) * (1 - 2 * labels)).sum())


def fgsm(images: Tensor, target: Target, levels: float) -> Tensor:
    return sign_step(images, target.gradient(images), levels / 255)


def pgd(images: Tensor, target: Target, levels: float) -> Tensor:
    """From the image itself and not from a random start, so that the result repeats."""
    return projected_steps(images, torch.zeros_like(images), target, levels / 255, STEPS)


def blur_attack(images: Tensor, target: Target, most_sigma: float) -> Tensor:
    """Choose each pixel's sigma, up to `most_sigma`, by sign steps on a log scale."""

    def blurred(level: Tensor) -> Tensor:
        return pixel_blur(images, (BLUR_LEAST_SIGMA / most_sigma) ** level / BLUR_LEAST_SIGMA, BLUR_KERNEL)

    middle = torch.full_like(images[:, :1], 0.5)
    on_level = Target(target.logits, lambda level: target.loss(blurred(level)))
    return blurred(projected_steps(middle, torch.zeros_like(middle), on_level, 0.5, STEPS))


ATTACKS = {attack.__name__: attack for attack in (fgsm, pgd, blur_attack)}
# What scoring under each costs, in forward passes. A backward pass to the images counts as two.
PASSES = {"fgsm": 1 + 3, "pgd": 1 + 3 * STEPS, "blur_attack": 1 + 3 * STEPS}
