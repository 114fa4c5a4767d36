"""The paper's augmentations, mild, and the same for every method.

Every strength is written out, since albumentations' defaults range from no effect at all to a destroyed image.
"""

from functools import cache
from typing import Any

import cv2
import numpy as np

from raybat.data.media.images import resize
from raybat.scoped import environment

with environment({"NO_ALBUMENTATIONS_UPDATE": "1"}):  # or else importing it asks the network for a newer release
    import albumentations as A

NOISE_STD = (2.0, 6.0)  # of 255
PCA_STD = 0.1


@cache
def _noise(size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(4 * size, np.float32)


class GaussianNoise(A.ImageOnlyTransform):
    """A random window of one long sequence, which costs a small part of drawing new numbers as A.GaussNoise does."""

    def apply(self, image: np.ndarray, **params: Any) -> np.ndarray:
        start = self.random_generator.integers(3 * image.size)
        noise = _noise(image.size)[start : start + image.size].reshape(image.shape)
        return cv2.addWeighted(image, 1, noise, self.random_generator.uniform(*NOISE_STD), 0, dtype=cv2.CV_8U)


class PcaColourShift(A.ImageOnlyTransform):
    """A shift along the principal axes of the image's colours. A.FancyPCA is slow, and too weak to change a byte."""

    def apply(self, image: np.ndarray, **params: Any) -> np.ndarray:
        variances, axes = np.linalg.eigh(np.cov(image[::8, ::8].reshape(-1, 3).T))
        shift = axes @ (np.sqrt(variances.clip(0)) * self.random_generator.normal(0, PCA_STD, 3))
        return cv2.LUT(image, (np.arange(256)[:, None, None] + shift).round().clip(0, 255).astype(np.uint8))


def transforms() -> list[Any]:
    return [
        A.HorizontalFlip(p=0.5),
        A.Affine(
            scale=(0.95, 1.05),
            keep_ratio=True,
            translate_percent=(-0.04, 0.04),
            rotate=(-8, 8),
            border_mode=cv2.BORDER_REFLECT_101,
            p=0.3,
        ),
        PcaColourShift(p=0.2),
        A.HueSaturationValue(hue_shift_limit=5, sat_shift_limit=15, val_shift_limit=0, p=0.2),
        A.RandomBrightnessContrast(brightness_limit=0.1, contrast_limit=0.1, p=0.3),
        A.ToGray(p=0.05),
        A.GaussianBlur(blur_limit=0, sigma_limit=(0.5, 1.0), p=0.05),
        GaussianNoise(p=0.1),
        A.ImageCompression(quality_range=(60, 95), p=0.3),
    ]


@cache
def _pipeline() -> Any:
    return A.Compose(transforms())


def augment(image: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Seeded for each sample: forked loader workers would otherwise repeat one another, and every epoch."""
    _pipeline().set_random_seed(seed)
    return _pipeline()(image=resize(image, size, size))["image"]
