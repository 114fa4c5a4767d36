"""The kernels' three functions in plain torch, for a GPU on which Triton cannot build them.

Autograd through the definition would keep several maps for each tap, which is 20 GB for a batch at the largest kernel.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from raybat.kernels.blur.definition import pixel_blur_definition, taps


def forward(images: Tensor, inv_sigma: Tensor, radius: int, out: Tensor, slope: Tensor) -> None:
    """The slope is Σ w·d·(out - x) / Σ w, which is the derivative for the map over the map."""
    out.copy_(pixel_blur_definition(images, inv_sigma, 2 * radius + 1))
    if len(slope):
        padded, weights = F.pad(images, [radius] * 4, mode="reflect"), torch.zeros_like(inv_sigma)
        slope.zero_()
        for window, distance, weight in taps(inv_sigma, radius):
            slope.addcmul_(weight, out - padded[window], value=distance)
            weights += weight
        slope /= weights


def map_gradient(grad: Tensor, slope: Tensor, inv_sigma: Tensor, out: Tensor) -> None:
    out.copy_(inv_sigma * (grad * slope).sum(1, keepdim=True))


def image_gradient(grad: Tensor, inv_sigma: Tensor, radius: int, out: Tensor) -> None:
    upstream = grad / sum(weight for *_, weight in taps(inv_sigma, radius))
    padded = F.pad(torch.zeros_like(grad), [radius] * 4)
    for window, _, weight in taps(inv_sigma, radius):
        padded[window].addcmul_(weight, upstream)
    out.copy_(torch.ops.aten.reflection_pad2d_backward(padded, out, [radius] * 4))
