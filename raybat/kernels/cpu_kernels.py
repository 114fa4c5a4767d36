"""Numba kernels for the layers that torch runs slowly on a CPU. Tensors are float32 [N, H, W, C]."""

from typing import Any

import numpy as np
from numba import prange

from raybat.kernels.simd import LANES, LOG2_E, exp2, inline, kernel, load, prefetch, share, splat, store

# Pixels, and rows of an image, that are summed in registers at a time: few enough to stay in cache, and to keep
# float32 sums accurate.
BAND, BAND_ROWS = 16, 4
DEPTHWISE_SIZES, DEPTHWISE_STRIDES = (3, 5), (1, 2)


@inline
def _add(array: Any, offset: int, count: int, value: Any) -> None:
    store(array, offset, count, load(array, offset, count) + value)


@inline
def _one_over_sigmoid(z: Any) -> Any:
    return 1.0 + exp2(-LOG2_E * z)


@inline
def _total(parts: Any, at: int, count: int) -> Any:
    """The sum of what each thread found. `parts` is [threads, ...]."""
    total = splat(0.0)
    for part in parts:
        total += load(part, at, count)
    return total


@inline
def _normalise_rows(rows: range, x: Any, mean: Any, scale: Any, bias: Any, silu: bool, out: Any) -> None:
    channels = x.shape[-1]
    for row in rows:
        for c in range(0, channels, LANES):
            at, left = row * channels + c, channels - c
            z = (load(x, at, left) - load(mean, c, left)) * load(scale, c, left) + load(bias, c, left)
            store(out, at, left, z / _one_over_sigmoid(z) if silu else z)


@kernel
def normalise(
    threads: int, x: Any, weight: Any, bias: Any, eps: float, silu: bool, mean: Any, variance: Any, out: Any
) -> None:
    """Batch norm by given statistics, and SiLU if asked. `out` may be `x`."""
    scale = np.empty_like(weight)
    for c in range(len(scale)):
        scale[c] = weight[c] / np.sqrt(variance[c] + eps)
    for thread in prange(threads):
        _normalise_rows(share(thread, threads, x.size // x.shape[-1]), x, mean, scale, bias, silu, out)


@kernel
def batch_norm(threads: int, x: Any, weight: Any, bias: Any, eps: float, silu: bool, found: Any, out: Any) -> None:
    """`normalise` by the batch's own statistics. `found` gets rows of mean, variance, 1 / deviation and scale."""
    channels = x.shape[-1]
    rows = x.size // channels
    mean, variance, inverse, scale = found[0], found[1], found[2], found[3]
    sample = range(0, rows, max(1, rows // 31))
    for c in range(0, channels, LANES):  # sums about a point near the mean, so that the variance does not cancel
        total = splat(0.0)
        for row in sample:
            total += load(x, row * channels + c, channels - c)
        store(mean, c, channels - c, total / len(sample))
    sums = np.zeros((threads, 2, channels), np.float32)
    for thread in prange(threads):
        own = sums[thread]
        for band in share(thread, threads, (rows + BAND - 1) // BAND):
            for c in range(0, channels, LANES):
                left = channels - c
                centre, first, second = load(mean, c, left), splat(0.0), splat(0.0)
                for row in range(band * BAND, min(rows, (band + 1) * BAND)):
                    value = load(x, row * channels + c, left) - centre
                    prefetch(x, BAND * ((band + 1) * channels + c) + (row - band * BAND) * LANES)
                    first += value
                    second += value * value
                _add(own, c, left, first)
                _add(own, channels + c, left, second)
    for c in range(0, channels, LANES):
        left = channels - c
        shift = _total(sums, c, left) / rows
        _add(mean, c, left, shift)
        store(variance, c, left, _total(sums, channels + c, left) / rows - shift * shift)
    for c in range(channels):
        variance[c] = abs(variance[c])  # rounding can take it just below zero
        inverse[c] = 1 / np.sqrt(variance[c] + eps)
        scale[c] = weight[c] * inverse[c]
    for thread in prange(threads):
        _normalise_rows(share(thread, threads, rows), x, mean, scale, bias, silu, out)


@kernel
def batch_norm_gradients(threads: int, grad: Any, x: Any, found: Any, bias: Any, silu: bool, of: Any, out: Any) -> None:
    """`of` gets the weight's gradient and the bias's, and `out` the input's. g is the gradient before SiLU."""
    channels = x.shape[-1]
    rows = x.size // channels
    mean, inverse, scale = found[0], found[2], found[3]
    sums = np.zeros((threads, 2, channels), np.float32)
    for thread in prange(threads):
        own = sums[thread]
        for row in share(thread, threads, rows):
            for c in range(0, channels, LANES):
                at, left = row * channels + c, channels - c
                g, centred = load(grad, at, left), load(x, at, left) - load(mean, c, left)
                if silu:
                    z = centred * load(scale, c, left) + load(bias, c, left)
                    gate = 1.0 / _one_over_sigmoid(z)
                    g *= gate * (1.0 + z - z * gate)
                    store(out, at, left, g)
                _add(own, c, left, g * centred)
                _add(own, channels + c, left, g)
    line = np.empty((2, channels), np.float32)  # the slope and offset of g over x, which the norm takes out
    for c in range(0, channels, LANES):
        left = channels - c
        weight_grad, bias_grad = _total(sums, c, left) * load(inverse, c, left), _total(sums, channels + c, left)
        store(of, c, left, weight_grad)
        store(of, channels + c, left, bias_grad)
        store(line, c, left, weight_grad * load(inverse, c, left) / rows)
        store(line, channels + c, left, bias_grad / rows)
    before = out if silu else grad
    for thread in prange(threads):
        part = share(thread, threads, rows)
        for row in range(part.stop - 1, part.start - 1, -1):  # the last rows are still in cache
            for c in range(0, channels, LANES):
                at, left = row * channels + c, channels - c
                centred = load(x, at, left) - load(mean, c, left)
                fitted = centred * load(line, c, left) + load(line, channels + c, left)
                store(out, at, left, load(scale, c, left) * (load(before, at, left) - fitted))


@kernel
def plane_sums(threads: int, x: Any, factor: Any, sums: Any) -> None:
    """sums[n] gets each channel's sum over image n of x, or of x · factor unless that is empty."""
    count, height, width, channels = x.shape
    area = height * width
    for thread in prange(threads):
        for n in share(thread, threads, count):
            for pixel in range(n * area, (n + 1) * area):
                for c in range(0, channels, LANES):
                    at, left = pixel * channels + c, channels - c
                    value = load(x, at, left) * load(factor, at, left) if factor.size else load(x, at, left)
                    _add(sums, n * channels + c, left, value)


@inline
def _outputs_between(low: int, high: int, stride: int, size: int) -> tuple[int, int]:
    """The range of outputs o with low <= o · stride <= high."""
    return max(0, (low + stride - 1) // stride), min(size, high // stride + 1)


@inline
def _pixel(x: Any, row: int, column: int, left: int) -> Any:
    return load(x, row + column * x.shape[3], left) if column < x.shape[2] else splat(0.0)


@kernel
def depthwise_weight_gradient(threads: int, grad: Any, x: Any, stride: int, sums: Any) -> None:
    """sums[thread], [K, K, C], gets that thread's part of the gradient. The padding is K // 2.

    A row of taps is summed in registers, while a window of five inputs slides along the image's row.
    """
    count, height, width, channels = x.shape
    down, across, size = grad.shape[1], grad.shape[2], sums.shape[1]
    pad = size // 2
    for thread in prange(threads):
        own = sums[thread]
        for n in share(thread, threads, count):
            for band in range(0, down, BAND_ROWS):
                for c in range(0, channels, LANES):
                    left = channels - c
                    for dy in range(-pad, pad + 1):
                        top, bottom = _outputs_between(-dy, height - 1 - dy, stride, down)
                        s0 = s1 = s2 = s3 = s4 = splat(0.0)
                        for oy in range(max(top, band), min(bottom, band + BAND_ROWS)):
                            at = (n * down + oy) * across * channels + c
                            row = (n * height + oy * stride + dy) * width * channels + c
                            x0 = x1 = splat(0.0)
                            x2, x3 = load(x, row, left), _pixel(x, row, 1, left)
                            for column in range(0, width, stride):
                                g, x4 = load(grad, at, left), _pixel(x, row, column + 2, left)
                                prefetch(grad, at + BAND_ROWS * across * channels)
                                prefetch(x, row + (BAND_ROWS * stride * width + column) * channels)
                                s0, s1, s2, s3, s4 = s0 + g * x0, s1 + g * x1, s2 + g * x2, s3 + g * x3, s4 + g * x4
                                if stride == 1:
                                    x0, x1, x2, x3 = x1, x2, x3, x4
                                else:
                                    prefetch(x, row + (BAND_ROWS * stride * width + column + 1) * channels)
                                    x0, x1, x2, x3 = x2, x3, x4, _pixel(x, row, column + 3, left)
                                at += channels
                        middle = ((dy + pad) * size + pad) * channels + c
                        for dx, total in ((-2, s0), (-1, s1), (0, s2), (1, s3), (2, s4)):
                            if abs(dx) <= pad:
                                _add(own, middle + dx * channels, left, total)
