"""The blur in plain torch (Eq. 3 and 4). It is the tests' oracle, and serves float64 and other devices."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def taps(inv_sigma: Tensor, radius: int) -> Iterator[tuple[Any, int, Tensor]]:
    """Each tap's window in the padded images, its squared distance, and its weight before normalising."""
    height, width = inv_sigma.shape[-2:]
    for i, j in product(range(2 * radius + 1), repeat=2):
        distance = (i - radius) ** 2 + (j - radius) ** 2
        yield (..., slice(i, i + height), slice(j, j + width)), distance, torch.exp(-distance / 2 * inv_sigma**2)


def pixel_blur_definition(images: Tensor, inv_sigma: Tensor, kernel_size: int) -> Tensor:
    """Blur `images` [N,C,H,W] with the Gaussian that `inv_sigma` [N,1,H,W] gives each output pixel."""
    radius = kernel_size // 2
    padded = F.pad(images, [radius] * 4, mode="reflect")
    total, weights = torch.zeros_like(images), torch.zeros_like(inv_sigma)
    for window, _, weight in taps(inv_sigma, radius):
        total = total + weight * padded[window]
        weights = weights + weight
    return total / weights
