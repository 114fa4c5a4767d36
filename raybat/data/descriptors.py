"""Short summaries of a picture that survive resizing and recompression.

A descriptor also changes little as a head moves, so it tells a piece of footage from others. Its first part is a smooth
histogram of colours and where they lie: the mean of random Fourier features of (L, a, b, y, x). Its second part is the
coarse layout of light and colour. No picture can be made from it.

Stores and models hold descriptors. Whoever changes a number here must give both a new format.
"""

from collections.abc import Sequence
from itertools import combinations
from statistics import NormalDist

import cv2
import numpy as np

from raybat.data.media.images import resize

LENGTH = 64
_SIDE, _WAVES, _COSINES = 16, 20, 3
_COLOUR_BANDWIDTH = np.array([10, 3.5, 3.5], np.float32)  # in CIELAB: light changes more within a video than hue does
_PLACE_BANDWIDTH = 0.5  # of the side
_LAYOUT_WEIGHT = 0.8
# In bandwidths. Fainter pictures are raised to the first, and those below the second have no descriptor.
_LEAST_CONTRAST, _BLANK = 1.5, 0.02
_STEPS = 32  # of an int8, to one unit
# Frames of one video lie about 16 apart, and unrelated faces about 55.
_ONE_SCENE = 33

# Normal frequencies from a Kronecker sequence, which no library's random generator can change.
_FREQUENCIES = np.array(
    [[NormalDist().inv_cdf(n * prime**0.5 % 1) for n in range(1, _WAVES + 1)] for prime in (2, 3, 5, 7, 11)], np.float32
)
_PLACES = np.indices((_SIDE, _SIDE), np.float32).reshape(2, -1).T / _SIDE
_PHASES = (_PLACES / _PLACE_BANDWIDTH @ _FREQUENCIES[3:]).astype(np.float32)  # [pixel, wave]


def _cosines(count: int, side: int) -> np.ndarray:
    """The first rows of the orthonormal DCT."""
    rows = np.cos(np.pi * np.outer(np.arange(count), np.arange(side) + 0.5) / side)
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


_LAYOUTS = np.kron(_cosines(_COSINES, _SIDE), _cosines(_COSINES, _SIDE))[1:]  # [8, pixel]; the mean is left out
_MEAN = np.full((1, _SIDE**2), 1 / _SIDE**2, np.float32)


def thumbnail(image: np.ndarray) -> np.ndarray:
    """What both summaries start from. They take many at once, since a call costs more than a picture."""
    return resize(image, 2 * _SIDE, 2 * _SIDE)


def describe(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    """int8 [N, LENGTH]. A picture of one flat colour gives zeros."""
    count = len(thumbnails)
    column = resize(np.concatenate(thumbnails).astype(np.float32) / 255, _SIDE, count * _SIDE)
    colours = cv2.cvtColor(column, cv2.COLOR_RGB2Lab).reshape(count, -1, 3) / _COLOUR_BANDWIDTH
    mean = _MEAN @ colours
    centred = colours - mean
    contrast = np.sqrt(np.einsum("npc,npc->n", centred, centred) / _SIDE**2)
    gain = np.maximum(1, _LEAST_CONTRAST / contrast.clip(_BLANK))
    phases = (mean + centred * gain[:, None, None]) @ _FREQUENCIES[:3] + _PHASES  # [N, pixel, wave]
    layout = (_LAYOUTS @ centred).reshape(count, -1)
    layout *= _LAYOUT_WEIGHT / np.linalg.norm(layout, axis=1, keepdims=True).clip(1e-6)
    parts = (_MEAN @ np.cos(phases))[:, 0], (_MEAN @ np.sin(phases))[:, 0], layout
    return np.rint(np.concatenate(parts, 1) * _STEPS * (contrast[:, None] >= _BLANK)).astype(np.int8)


def is_one_scene(thumbnails: Sequence[np.ndarray]) -> bool:
    """Whether a few pictures look like frames of one video."""
    distances = [np.linalg.norm(a - b) for a, b in combinations(describe(thumbnails).astype(float), 2)]
    return bool(np.median(distances) < _ONE_SCENE)


def perceptual_hashes(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    """uint8 [N, 8]: 64 bits, of which few differ between two copies of one picture."""
    grey = cv2.cvtColor(np.concatenate(thumbnails), cv2.COLOR_RGB2GRAY).reshape(-1, 2 * _SIDE, 2 * _SIDE)
    cosines = _cosines(8, 2 * _SIDE)
    low = (cosines @ grey.astype(np.float32) @ cosines.T).reshape(-1, 64)
    return np.packbits(low > np.median(low, axis=1, keepdims=True), axis=1)


def unpack(column: Sequence[bytes]) -> np.ndarray:
    """[N, LENGTH], from a manifest's column."""
    return np.frombuffer(b"".join(column), np.int8).reshape(-1, LENGTH)
