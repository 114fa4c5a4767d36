"""Make a fake from one real crop, by blending a slightly different copy of the face into it.

Most face forgeries end by pasting a made face into a real frame. The seam, and the mismatch of colour and sharpness
across it, are what they share (Shiohara and Yamasaki, "Detecting Deepfakes with Self-Blended Images", 2022).
"""

import math

import cv2
import numpy as np

from raybat.data.media.faces import template_landmarks
from raybat.data.media.images import resize
from raybat.data.sampling.masks import random_mask
from raybat.data.sampling.strong_augmentation import log_uniform, saturation_matrix

# Each is the largest change in either direction. Blatant blends are learned faster, and transfer no better.
BRIGHTNESS = 0.08  # of full scale
TINT = 0.04  # of full scale, in each channel
CONTRAST = 0.1
SATURATION = 0.15
SHRINK_RANGE = (1.3, 4.0)
SHARPEN_RANGE = (0.3, 1.2)
SHIFT = (0.03, 0.015)  # shares of the crop's side, across and down
STRETCH = 0.05
OPACITY_RANGE = (0.4, 1.6)  # clipped at 1, so half of the blends are opaque


def _recoloured(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    saturation = 1 + rng.uniform(-SATURATION, SATURATION)
    contrast = 1 + rng.uniform(-CONTRAST, CONTRAST)
    mixing = contrast * saturation_matrix(saturation)
    offset = (1 - contrast) / 2 + rng.uniform(-BRIGHTNESS, BRIGHTNESS) + rng.uniform(-TINT, TINT, 3)
    change = np.column_stack([mixing - np.eye(3), 255 * offset])
    # A good forgery matches the colour, so the whole change is often slight.
    return cv2.transform(image, np.eye(3, 4) + rng.random() * change)


def _softened(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    side = len(image)
    small = math.ceil(side / log_uniform(SHRINK_RANGE, rng))
    shrinking = (cv2.INTER_NEAREST_EXACT, cv2.INTER_LINEAR, cv2.INTER_AREA)[rng.integers(3)]
    enlarging = (cv2.INTER_LINEAR, cv2.INTER_CUBIC)[rng.integers(2)]
    shrunk = cv2.resize(image, (small, small), interpolation=shrinking)
    return cv2.resize(shrunk, (side, side), interpolation=enlarging)


def _sharpened(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    amount = rng.uniform(*SHARPEN_RANGE)
    return cv2.addWeighted(image, 1 + amount, cv2.GaussianBlur(image, (5, 5), 0), -amount, 0)


def _altered(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    change_detail = (_softened, _sharpened)[rng.integers(2)]
    return change_detail(_recoloured(image, rng), rng)


def _moved(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    side = len(image)
    stretch = 1 + rng.uniform(-STRETCH, STRETCH, 2)
    shift = side * ((1 - stretch) / 2 + rng.uniform(-1, 1, 2) * SHIFT)
    matrix = np.column_stack([np.diag(stretch), shift])
    return cv2.warpAffine(image, matrix, (side, side), borderMode=cv2.BORDER_REFLECT_101)


def blend_pair(image: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A real and a fake that differ only under `mask`, so that nothing but the blend tells them apart.

    The altered copy is the pasted face half of the time, and else the background, which is also the pair's real.
    """
    source, target = image, _altered(image, rng)
    if rng.random() < 0.5:
        source, target = target, source
    weight = mask * np.float32(min(1.0, rng.uniform(*OPACITY_RANGE)))
    return target, cv2.blendLinear(_moved(source, rng), target, weight, 1 - weight)


def squared(image: np.ndarray, landmarks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """A crop made square, and its five landmarks there. With none, the crop counts as aligned."""
    height, width = image.shape[:2]
    side = max(height, width)
    landmarks = template_landmarks(side) if landmarks is None else landmarks * (side / width, side / height)
    return resize(image, side, side), landmarks


def self_blend(image: np.ndarray, landmarks: np.ndarray | None, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A real and its fake, from a uint8 RGB crop and its five landmarks in pixels, if it has any. Both are square."""
    image, landmarks = squared(image, landmarks)
    rng = np.random.default_rng(seed)
    return blend_pair(image, random_mask(len(image), landmarks, rng), rng)
