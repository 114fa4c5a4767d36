"""The blur's Triton kernels, in the factored form that `cpu.py` describes.

A program owns a tile of output pixels. The radius is an ordinary argument, so a trial with another kernel size
compiles nothing. Factors are recomputed by their recurrence, which costs two multiplications for four taps.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# 32 columns make one coalesced load for a warp; 8 rows let a tile's taps meet again in the L1 cache.
ROWS = tl.constexpr(8)
COLUMNS = tl.constexpr(32)
_SIZES = ["channels", "height", "width", "radius", "with_slope"]


@triton.jit
def _reflect(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return size - 1 - tl.abs(size - 1 - tl.abs(index))


@triton.jit
def _tile(height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """This program's plane, rows and columns. Those past the edge repeat it, so that only stores need the mask."""
    across, down = tl.cdiv(width, COLUMNS), tl.cdiv(height, ROWS)
    program = tl.program_id(0)
    y = (program // across % down) * ROWS + tl.arange(0, ROWS)[:, None]
    x = (program % across) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (y < height) & (x < width)
    return (program // (across * down)).to(tl.int64), tl.minimum(y, height - 1), tl.minimum(x, width - 1), inside


@triton.jit
def _sums(q: tl.tensor, radius: tl.tensor) -> tl.tensor:
    """Σ f[u] and Σ u²·f[u] over -radius..radius."""
    total, spread, factor, step = tl.zeros_like(q) + 1, tl.zeros_like(q), tl.zeros_like(q) + 1, q
    for u in range(1, radius + 1):
        factor *= step
        step *= q * q
        total += 2 * factor
        spread += 2 * u * u * factor
    return total, spread


@triton.jit
def _weighted_taps(
    plane: tl.tensor, q: tl.tensor, y: tl.tensor, x: tl.tensor, height: tl.tensor, width: tl.tensor, radius: tl.tensor
) -> tl.tensor:
    """Σ w·x and Σ w·d·x, not yet normalised."""
    total, weighted, f_u, step_u = tl.zeros_like(q), tl.zeros_like(q), tl.zeros_like(q) + 1, q
    for u in range(radius + 1):
        above, below = plane + _reflect(y - u, height) * width, plane + _reflect(y + u, height) * width
        row = tl.load(above + x) + tl.load(below + x)
        row_weighted, f_v, step_v = tl.zeros_like(q), tl.zeros_like(q) + 1, q
        for v in range(1, radius + 1):
            f_v *= step_v
            step_v *= q * q
            left, right = _reflect(x - v, width), _reflect(x + v, width)
            taps = tl.load(above + left) + tl.load(above + right) + tl.load(below + left) + tl.load(below + right)
            row += f_v * taps
            row_weighted += v * v * f_v * taps
        weight = f_u * tl.where(u == 0, 0.5, 1.0)  # the middle row was loaded twice
        total += weight * row
        weighted += weight * (row_weighted + u * u * row)
        f_u *= step_u
        step_u *= q * q
    return total, weighted


@triton.jit(do_not_specialize=_SIZES)
def forward_kernel(images, inv_sigma, out, slope, channels, height, width, radius, with_slope):  # type: ignore[no-untyped-def]
    plane, y, x, inside = _tile(height, width)
    area, pixel = height * width, y * width + x
    rho = tl.load(inv_sigma + plane // channels * area + pixel)
    q = tl.exp(-0.5 * rho * rho)
    root, spread = _sums(q, radius)
    total, weighted = _weighted_taps(images + plane * area, q, y, x, height, width, radius)
    norm = 1 / (root * root)
    tl.store(out + plane * area + pixel, total * norm, mask=inside)
    if with_slope != 0:
        tl.store(slope + plane * area + pixel, (2 * spread / root * total - weighted) * norm, mask=inside)


@triton.jit(do_not_specialize=_SIZES)
def map_gradient_kernel(grad, slope, inv_sigma, out, channels, height, width):  # type: ignore[no-untyped-def]
    n, y, x, inside = _tile(height, width)
    area, pixel = height * width, y * width + x
    rho = tl.load(inv_sigma + n * area + pixel)
    total = tl.zeros_like(rho)
    for channel in range(channels):
        at = (n * channels + channel) * area + pixel
        total += tl.load(grad + at) * tl.load(slope + at)
    tl.store(out + n * area + pixel, rho * total, mask=inside)


@triton.jit(do_not_specialize=_SIZES)
def image_gradient_kernel(grad, inv_sigma, out, channels, height, width, radius):  # type: ignore[no-untyped-def]
    """Each output pixel adds its share to its taps. Training never needs this gradient, so atomics will do."""
    plane, y, x, inside = _tile(height, width)
    area, pixel = height * width, y * width + x
    rho = tl.load(inv_sigma + plane // channels * area + pixel)
    exponent = -0.5 * tl.minimum(rho * rho, 1e30, propagate_nan=tl.PropagateNan.ALL)
    root, _ = _sums(tl.exp(exponent), radius)
    upstream = tl.load(grad + plane * area + pixel) / (root * root)
    for u in range(-radius, radius + 1):
        row = out + plane * area + _reflect(y + u, height) * width
        for v in range(-radius, radius + 1):
            part = upstream * tl.exp((u * u + v * v) * exponent)
            tl.atomic_add(row + _reflect(x + v, width), part, mask=inside, sem="relaxed")


def _launch(kernel: Any, out: Tensor, *arguments: Tensor | int) -> None:
    """A program for each tile of each plane of `out`."""
    count, channels, height, width = out.shape
    tiles = triton.cdiv(height, ROWS.value) * triton.cdiv(width, COLUMNS.value)
    with torch.cuda.device_of(out):
        kernel[(count * channels * tiles,)](*arguments, enable_fp_fusion=True)  # Triton warns unless it is told


def forward(images: Tensor, inv_sigma: Tensor, radius: int, out: Tensor, slope: Tensor) -> None:
    _launch(forward_kernel, out, images, inv_sigma, out, slope, *out.shape[1:], radius, len(slope))


def map_gradient(grad: Tensor, slope: Tensor, inv_sigma: Tensor, out: Tensor) -> None:
    _launch(map_gradient_kernel, out, grad, slope, inv_sigma, out, *grad.shape[1:])


def image_gradient(grad: Tensor, inv_sigma: Tensor, radius: int, out: Tensor) -> None:
    _launch(image_gradient_kernel, out, grad, inv_sigma, out, *grad.shape[1:], radius)
