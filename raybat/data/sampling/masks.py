"""Random soft masks over a face or a part of it, placed by five landmarks.

Shapes are drawn on a rough 3D face, in the units of the alignment's template: x to the right of the face's axis,
y down, and z toward the camera. The camera that best maps that face's landmarks to a crop's then places them, so a
mask turns with the head.
"""

from typing import NamedTuple

import cv2
import numpy as np

from raybat.data.media.faces import TEMPLATE, TEMPLATE_SIDE
from raybat.data.sampling.strong_augmentation import log_uniform

# How far the eyes, the nose and the corners of the mouth stand out.
LANDMARK_DEPTHS = (0.0, 0.0, 22.0, 3.0, 3.0)
SIZE_RANGE = (0.85, 1.08)  # of a mask's width, and of its height
CORNER_STD = 2.5
FEATHER_RANGE = (0.3, 4.0)  # sigma of the edge
SUBPIXEL_BITS = 4


class Region(NamedTuple):
    chance: float
    right_half: list[tuple[float, float, float]]  # of the outline, from top to bottom


REGIONS = {
    "head": Region(0.15, [(12, 17, 2), (30, 24, -8), (37, 48, -20), (36, 72, -22), (28, 97, -15), (11, 115, 0)]),
    "face": Region(0.30, [(12, 35, 5), (30, 36, -5), (37, 50, -20), (36, 72, -22), (28, 97, -15), (11, 115, 0)]),
    "inner_face": Region(0.25, [(10, 37, 5), (28, 38, -3), (30, 56, -8), (26, 78, -6), (20, 99, -2), (8, 107, 3)]),
    "lower_face": Region(0.15, [(8, 62, 10), (31, 66, -10), (32, 82, -16), (25, 101, -12), (10, 114, 0)]),
    "mouth": Region(0.10, [(9, 79, 8), (21, 82, 0), (24, 94, -3), (18, 104, 0), (7, 108, 4)]),
    "eyes": Region(0.05, [(10, 38, 5), (29, 38, -3), (33, 51, -10), (28, 63, -4), (10, 62, 5)]),
}


def _camera(landmarks: np.ndarray) -> np.ndarray:
    """The affine map [4, 2] from (x, y, z, 1) to pixels, by least squares."""
    face = np.column_stack([TEMPLATE - (TEMPLATE_SIDE / 2, 0), LANDMARK_DEPTHS, np.ones(5)])
    return np.linalg.lstsq(face, landmarks, rcond=None)[0]


def _outline(region: Region, rng: np.random.Generator) -> np.ndarray:
    """The region's corners, resized and jittered, as [corners, 4] of (x, y, z, 1)."""
    right = np.array(region.right_half, float)
    corners = np.concatenate([right, right[::-1] * (-1, 1, 1)])
    centre = corners.mean(0)
    corners = centre + (corners - centre) * (*rng.uniform(*SIZE_RANGE, 2), 1)
    corners[:, :2] += rng.normal(0, CORNER_STD, (len(corners), 2))
    return np.column_stack([corners, np.ones(len(corners))])


def draw_mask(region: Region, side: int, landmarks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A mask of one region, as float32 [side, side] in [0, 1]."""
    camera = _camera(landmarks)
    corners = (_outline(region, rng) @ camera * 2**SUBPIXEL_BITS).round().astype(np.int32)
    mask = cv2.fillPoly(np.zeros((side, side), np.uint8), [corners], (255,), cv2.LINE_AA, SUBPIXEL_BITS)
    pixels_per_unit = float(np.linalg.norm(camera[1]))  # along y, which a turn of the head does not shorten
    sigma = pixels_per_unit * log_uniform(FEATHER_RANGE, rng)
    # Two box filters are close to a Gaussian, and cost the same at any width.
    box = (2 * round(sigma * 1.5**0.5) + 1,) * 2
    return cv2.blur(cv2.blur(mask, box), box).astype(np.float32) / 255


def random_mask(side: int, landmarks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A mask of a region that is drawn by its chance."""
    regions = list(REGIONS.values())
    chosen = rng.choice(len(regions), p=[region.chance for region in regions])
    return draw_mask(regions[chosen], side, landmarks, rng)
