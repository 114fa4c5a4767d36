"""Augmentation that keeps a detector from learning its few training videos by heart.

It works at the stored size, before the crop is resized, as a camera and a codec would. So a detector with a small
input is not shown blur and JPEG blocks that are coarser than any that it will meet.
"""

import math

import cv2
import numpy as np

from raybat.data.media.images import resize, scaled, through_jpeg

DEGREES = 10
ZOOM_RANGE = (0.92, 1.28)  # other tools cut their crops tighter more often than wider
ASPECT_RANGE = (0.9, 1.1)
SHIFT = 0.05  # of the side
SATURATION_RANGE = (0.6, 1.3)
GAMMA_RANGE = (0.7, 1.42)
CHANNEL_GAMMA_RANGE = (0.9, 1.1)
GAIN_RANGE = (0.7, 1.1)
BLACK_RANGE = (-0.05, 0.08)
SHRINK_RANGE = (1.3, 3.0)
QUALITY_RANGE = (40, 95)

_LUMA = np.array([0.299, 0.587, 0.114])


def log_uniform(bounds: tuple[float, float], rng: np.random.Generator) -> float:
    return math.exp(rng.uniform(*np.log(bounds)))


def saturation_matrix(saturation: float) -> np.ndarray:
    """[3, 3], for RGB. At 0 it gives grey, and at 1 it changes nothing."""
    return saturation * np.eye(3) + (1 - saturation) * _LUMA


def _reframed(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    height, width = image.shape[:2]
    centre = np.array([width - 1, height - 1]) / 2
    linear = cv2.getRotationMatrix2D((0, 0), rng.uniform(-DEGREES, DEGREES), log_uniform(ZOOM_RANGE, rng))[:, :2]
    linear[0] *= log_uniform(ASPECT_RANGE, rng) * rng.choice([-1, 1])  # the sign mirrors it
    shift = centre - linear @ centre + rng.uniform(-SHIFT, SHIFT, 2) * (width, height)
    return cv2.warpAffine(image, np.column_stack([linear, shift]), (width, height), borderMode=cv2.BORDER_REFLECT_101)


def _relit(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    image = cv2.transform(image, saturation_matrix(rng.uniform(*SATURATION_RANGE)))
    gammas = log_uniform(GAMMA_RANGE, rng) * rng.uniform(*CHANNEL_GAMMA_RANGE, 3)
    levels = np.linspace(0, 1, 256)[:, None, None]
    curves = rng.uniform(*GAIN_RANGE) * levels**gammas + rng.uniform(*BLACK_RANGE)
    return cv2.LUT(image, (255 * curves).round().clip(0, 255).astype(np.uint8))


def _coarsened(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    small = scaled(image, 1 / rng.uniform(*SHRINK_RANGE))
    return cv2.resize(small, image.shape[1::-1], interpolation=cv2.INTER_CUBIC)


def _compressed(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return through_jpeg(image, int(rng.integers(*QUALITY_RANGE)))


CHANCES = {_reframed: 1.0, _relit: 0.8, _coarsened: 0.25, _compressed: 0.3}


def augment_strongly(image: np.ndarray, size: int, seed: int) -> np.ndarray:
    """The detector's input, [size, size, 3]. The seed alone decides the changes, so it treats a pair alike."""
    rng = np.random.default_rng(seed)
    for change, chance in CHANCES.items():
        if rng.random() < chance:
            image = change(image, rng)
    return resize(image, size, size)
