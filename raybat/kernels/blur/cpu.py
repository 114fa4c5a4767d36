"""The blur's Numba kernels.

With q = exp(-rho²/2), a tap's weight is f[u]·f[v], where f[u] = q^(u²). So a pixel needs one exp, its denominator is
a square, and the four mirrored taps (±u, ±v) are added before they are multiplied. With d = u² + v² and E the weighted
mean, d blur / d rho = rho · (E[d]·E[x] - E[d·x]). The forward pass takes that bracket, the slope, from the same loads.
"""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from raybat.kernels.simd import (
    LANES,
    LOG2_E,
    exp2,
    inline,
    kernel,
    load,
    prefetch,
    run,
    share,
    splat,
    store,
    where_less,
)

# A factor below this cannot change a float32 sum, and the product of two such would be a slow denormal.
NEGLIGIBLE = 1e-12
# The forward pass works on tiles of this many rows, LANES columns and three channels. A tile's sums of mirrored columns
# are aligned and fit the first cache. Unaligned loads for each tap, straight from the image, take twice as long.
TILE_ROWS = 16
TRIPLE = 3 * LANES
# The default kernel's tiles are compiled a second time with their loops unrolled, which saves a quarter of their time.
USUAL_RADIUS = 4


@inline
def _reflect(index: int, size: int) -> int:
    return size - 1 - abs(size - 1 - abs(index))


@inline
def _zeros(rows: int, columns: int) -> Any:
    """Each row starts on a cache line."""
    pitch = _whole_lanes(columns)
    flat = np.zeros(rows * pitch + LANES, np.float32)
    start = np.intp(-np.intp(flat.ctypes.data) // 4) % LANES
    return flat[start : start + rows * pitch].reshape(rows, pitch)


@inline
def _whole_lanes(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@inline
def _fill_factors(factors: Any, at: int, pitch: int, rho: Any, radius: int) -> Any:
    """Place `at + u · pitch` gets f[u] for u >= 1. Returns 1 / Σf, the root of the normaliser, and E[d]."""
    step = exp2(-LOG2_E / 2 * rho * rho)
    step = where_less(step, NEGLIGIBLE, 0.0, step)
    square, factor, total, spread = step * step, splat(1.0), splat(0.5), splat(0.0)
    for u in range(1, radius + 1):  # q^(u²) = q^((u-1)²) · q^(2u-1)
        factor *= step
        factor = where_less(factor, NEGLIGIBLE, 0.0, factor)
        step *= square
        step = where_less(step, NEGLIGIBLE, 0.0, step)
        total += factor
        spread += (u * u) * factor
        store(factors, at + u * pitch, LANES, factor)
    root = 0.5 / total
    return root, 4.0 * spread * root


@inline
def _copy_band(band: Any, images: Any, n: int, channel: int, top: int, rows: int, radius: int) -> None:
    """Three channels of the rows that a band of tiles reads, with the border reflected.

    Column 0 lies at LANES, which leaves room for the largest radius, 15.
    """
    channels, height, width = images.shape[1:]
    for line in range(3 * (rows + 2 * radius)):
        plane = n * channels + min(channel + line % 3, channels - 1)
        source = (plane * height + _reflect(top - radius + line // 3, height)) * width
        for x in range(0, width, LANES):
            store(band, line * band.shape[1] + LANES + x, LANES, load(images, source + x, width - x))
    for line in range(3 * (rows + 2 * radius)):
        for v in range(1, radius + 1):
            band[line, LANES - v] = band[line, LANES + v]
            band[line, LANES + width - 1 + v] = band[line, LANES + width - 1 - v]


@inline
def _fill_pairs(pairs: Any, band: Any, x: int, rows: int, radius: int) -> None:
    """pairs[row] gets, for each v and channel, the columns x - v and x + v added."""
    for row in range(rows + 2 * radius):
        for v in range(radius + 1):
            for c in range(3):
                centre = (3 * row + c) * band.shape[1] + LANES + x
                pair = load(band, centre - v, LANES) + load(band, centre + v, LANES)
                store(pairs, row * pairs.shape[1] + v * TRIPLE + c * LANES, LANES, pair)


@inline
def _add_taps(sums: Any, pairs: Any, above: int, below: int, factor: Any, moment: Any) -> Any:
    taps = load(pairs, above, LANES) + load(pairs, below, LANES)
    return sums[0] + factor * taps, sums[1] + moment * taps


@inline
def _add_row(sums: Any, row: Any, factor: Any, moment: Any) -> Any:
    return sums[0] + factor * row[0], sums[1] + factor * row[1] + moment * row[0]


@inline
def _weighted_taps(pairs: Any, row: int, factors: Any, moments: Any, at: int, radius: int) -> Any:
    """Σ w·x and Σ w·d·x for each of three channels, not yet normalised."""
    red = green = blue = nothing = splat(0.0), splat(0.0)
    for u in range(radius + 1):
        r = g = b = nothing
        above, below = (row - u) * pairs.shape[1], (row + u) * pairs.shape[1]
        for v in range(radius + 1):
            factor, moment = load(factors, at + v * LANES, LANES), load(moments, at + v * LANES, LANES)
            r = _add_taps(r, pairs, above, below, factor, moment)
            g = _add_taps(g, pairs, above + LANES, below + LANES, factor, moment)
            b = _add_taps(b, pairs, above + 2 * LANES, below + 2 * LANES, factor, moment)
            above, below = above + TRIPLE, below + TRIPLE
        factor, moment = load(factors, at + u * LANES, LANES), load(moments, at + u * LANES, LANES)
        red, green = _add_row(red, r, factor, moment), _add_row(green, g, factor, moment)
        blue = _add_row(blue, b, factor, moment)
    return red, green, blue


@inline
def _blur_tile(scratch: Any, inv_sigma: Any, out: Any, slope: Any, corner: Any, rows: int, radius: int) -> None:
    band, pairs, factors, moments, norms = scratch
    channels, height, width = out.shape[1:]
    (n, channel, top, x), area, pitch = corner, height * width, factors.shape[1]
    _fill_pairs(pairs, band, x, rows, radius)
    for y in range(rows):
        rho = load(inv_sigma, n * area + (top + y) * width + x, width - x)
        root, mean_d = _fill_factors(factors, y * pitch, LANES, rho, radius)
        store(norms, 2 * y * LANES, LANES, root * root)
        store(norms, (2 * y + 1) * LANES, LANES, mean_d)
        for u in range(1, radius + 1):
            store(moments, y * pitch + u * LANES, LANES, (u * u) * load(factors, y * pitch + u * LANES, LANES))
    for y in range(rows):
        sums = _weighted_taps(pairs, y + radius, factors, moments, y * pitch, radius)
        norm, mean_d = load(norms, 2 * y * LANES, LANES), load(norms, (2 * y + 1) * LANES, LANES)
        pixel = (top + y) * width + x
        prefetch(inv_sigma, n * area + pixel + LANES)
        for c in range(3):
            if channel + c < channels:
                at, (total, weighted) = (n * channels + channel + c) * area + pixel, sums[c]
                prefetch(out, at + LANES)
                store(out, at, width - x, total * norm)
                if slope.size:
                    prefetch(slope, at + LANES)
                    store(slope, at, width - x, (mean_d * total - weighted) * norm)


@kernel
def _forward(threads: int, images: Any, inv_sigma: Any, radius: int, out: Any, slope: Any) -> None:
    """An empty `slope` is not written."""
    count, channels, height, width = images.shape
    bands, pitch = (height + TILE_ROWS - 1) // TILE_ROWS, (radius + 1) * LANES
    for thread in prange(threads):
        band = _zeros(3 * (TILE_ROWS + 2 * radius), width + 2 * LANES)
        pairs, factors = _zeros(TILE_ROWS + 2 * radius, 3 * pitch), _zeros(TILE_ROWS, pitch)
        scratch = band, pairs, factors, _zeros(TILE_ROWS, pitch), _zeros(TILE_ROWS, 2 * LANES)
        for y in range(TILE_ROWS):  # f[0] is 1, but the middle row and column are each added twice
            store(factors, y * pitch, LANES, splat(0.5))
        for number in share(thread, threads, count * bands):
            n, top = number // bands, number % bands * TILE_ROWS
            rows = min(TILE_ROWS, height - top)
            for channel in range(0, channels, 3):
                _copy_band(band, images, n, channel, top, rows, radius)
                for x in range(0, width, LANES):
                    if radius == USUAL_RADIUS:
                        _blur_tile(scratch, inv_sigma, out, slope, (n, channel, top, x), rows, np.intp(USUAL_RADIUS))
                    else:
                        _blur_tile(scratch, inv_sigma, out, slope, (n, channel, top, x), rows, radius)


@kernel
def _map_gradient(threads: int, grad: Any, slope: Any, inv_sigma: Any, out: Any) -> None:
    count, channels, height, width = grad.shape
    area = height * width
    for thread in prange(threads):
        for n in range(count):
            for block in share(thread, threads, _whole_lanes(area) // LANES):
                pixel, total = block * LANES, splat(0.0)
                for plane in range(n * channels, (n + 1) * channels):
                    at = plane * area + pixel
                    total += load(grad, at, area - pixel) * load(slope, at, area - pixel)
                store(out, n * area + pixel, area - pixel, total * load(inv_sigma, n * area + pixel, area - pixel))


@kernel
def _image_gradient(threads: int, grad: Any, inv_sigma: Any, radius: int, out: Any) -> None:
    """The forward pass transposed. A thread owns whole planes, since an output row adds to 2·radius + 1 rows."""
    count, channels, height, width = grad.shape
    for thread in prange(threads):
        margin = _whole_lanes(2 * radius)  # column 0 lies here, with zeros for two radii on either side
        pitch = 2 * margin + _whole_lanes(width) + LANES
        factors, scaled, rows = _zeros(radius + 1, pitch), _zeros(radius + 1, pitch), _zeros(radius + 1, pitch)
        for plane in share(thread, threads, count * channels):
            for y in range(height):
                for x in range(0, width, LANES):
                    rho = load(inv_sigma, (plane // channels * height + y) * width + x, width - x)
                    root, _ = _fill_factors(factors, margin + x, pitch, rho, radius)
                    upstream = load(grad, (plane * height + y) * width + x, width - x) * root * root
                    store(scaled, margin + x, LANES, upstream)
                    for at in range(pitch + margin + x, (radius + 1) * pitch, pitch):
                        store(scaled, at, LANES, upstream * load(factors, at, LANES))
                for u in range(radius + 1):
                    for x in range(margin - radius, margin + width + radius, LANES):
                        centre = u * pitch + x
                        total = load(scaled, centre, LANES)
                        for v in range(1, radius + 1):
                            total += load(scaled, centre - v, LANES) * load(factors, v * pitch + x - v, LANES)
                            total += load(scaled, centre + v, LANES) * load(factors, v * pitch + x + v, LANES)
                        store(rows, centre, LANES, total)
                    for v in range(1, radius + 1):
                        rows[u, margin + v] += rows[u, margin - v]
                        rows[u, margin + width - 1 - v] += rows[u, margin + width - 1 + v]
                    for target in range(y - u, y + u + 1, max(2 * u, 1)):
                        start = (plane * height + _reflect(target, height)) * width
                        for x in range(0, width, LANES):
                            total = load(out, start + x, width - x) + load(rows, u * pitch + margin + x, LANES)
                            store(out, start + x, width - x, total)


def forward(images: Tensor, inv_sigma: Tensor, radius: int, out: Tensor, slope: Tensor) -> None:
    run(_forward, images, inv_sigma, radius, out, slope)


def map_gradient(grad: Tensor, slope: Tensor, inv_sigma: Tensor, out: Tensor) -> None:
    run(_map_gradient, grad, slope, inv_sigma, out)


def image_gradient(grad: Tensor, inv_sigma: Tensor, radius: int, out: Tensor) -> None:
    run(_image_gradient, grad, inv_sigma, radius, out)
