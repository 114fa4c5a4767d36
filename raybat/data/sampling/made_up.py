"""Fakes made from validation reals, of kinds that training never shows. Finding them is a small test of transfer."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from raybat.data.media.images import resize
from raybat.data.sampling.masks import REGIONS, draw_mask
from raybat.data.sampling.self_blend import self_blend, squared
from raybat.data.store import Crops

DONORS = 12  # the most alike of this many gives its face, so that the two have about one pose
WARP_GRID = 8
WARP_STD = 0.012  # of the crop's side
MOUTH_SIDES = (36, 64)  # the mouth has the detail of a crop with this side


def _face(reals: Crops, index: int) -> tuple[np.ndarray, np.ndarray]:
    return squared(reals[index], reals.landmarks(index))


def _pasted(source: np.ndarray, image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return cv2.blendLinear(source, image, mask, 1 - mask)


def _layout(image: np.ndarray) -> np.ndarray:
    """The face's light and shade, whatever its brightness."""
    middle = resize(image, 24, 24)[6:20, 6:18].mean(axis=2)
    return (middle - middle.mean()) / (middle.std() + 1)


def swap(reals: Crops, index: int, rng: np.random.Generator) -> np.ndarray:
    """Another person's face, aligned and matched in colour."""
    image, landmarks = _face(reals, index)
    side, groups = len(image), reals.rows.group.to_numpy()
    others = np.flatnonzero(groups != groups[index])
    donors = [_face(reals, donor) for donor in rng.choice(others if len(others) else len(reals), DONORS)]
    donor, donor_landmarks = max(donors, key=lambda face: (_layout(face[0]) * _layout(image)).sum())
    affine = np.linalg.lstsq(np.column_stack([donor_landmarks, np.ones(5)]), landmarks, rcond=None)[0]
    donor = cv2.warpAffine(donor, affine.T, (side, side), borderMode=cv2.BORDER_REFLECT_101)
    mask = draw_mask(REGIONS["inner_face"], side, landmarks, rng)
    inside = (mask > 0.5).astype(np.uint8)
    (own_mean, own_std), (mean, std) = (np.reshape(cv2.meanStdDev(one, mask=inside), (2, 3)) for one in (image, donor))
    matched = (donor - mean) * (own_std + 1) / (std + 1) + own_mean
    return _pasted(matched.round().clip(0, 255).astype(np.uint8), image, mask)


def warp(reals: Crops, index: int, rng: np.random.Generator) -> np.ndarray:
    """The same face, pushed about by a smooth field, as a re-enactment does."""
    image, landmarks = _face(reals, index)
    side = len(image)
    coarse = rng.normal(0, WARP_STD * side, (WARP_GRID, WARP_GRID, 2)).astype(np.float32)
    flow = cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC)
    y, x = np.indices((side, side), np.float32)
    warped = cv2.remap(image, x + flow[..., 0], y + flow[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT_101)
    return _pasted(warped, image, draw_mask(REGIONS["face"], side, landmarks, rng))


def mouth(reals: Crops, index: int, rng: np.random.Generator) -> np.ndarray:
    """The mouth at a low resolution, as a lip-sync network draws it."""
    image, landmarks = _face(reals, index)
    side, small = len(image), int(rng.integers(*MOUTH_SIDES))
    small = min(small, side // 2)
    coarse = cv2.resize(resize(image, small, small), (side, side), interpolation=cv2.INTER_CUBIC)
    return _pasted(coarse, image, draw_mask(REGIONS["mouth"], side, landmarks, rng))


def blend(reals: Crops, index: int, rng: np.random.Generator) -> np.ndarray:
    """A self-blend. Unlike the other kinds, training shows it."""
    return self_blend(reals[index], reals.landmarks(index), int(rng.integers(2**32)))[1]


KINDS: dict[str, Callable[[Crops, int, np.random.Generator], np.ndarray]] = {
    "swap": swap,
    "warp": warp,
    "mouth": mouth,
    "self_blend": blend,
}


class MadeUpCrops(Crops):
    """A fake of each real, with the kinds taking turns. Each is made once, and is the same in every trial."""

    def __init__(self, reals: Crops, kinds: Sequence[str]) -> None:
        self.kinds = np.resize(kinds, len(reals))
        super().__init__(reals.store, reals.rows.assign(label=1, manipulation=self.kinds))
        self._reals = reals
        self._made: dict[int, np.ndarray] = {}

    def __getitem__(self, index: int) -> np.ndarray:
        if index not in self._made:
            self._made[index] = KINDS[self.kinds[index]](self._reals, index, np.random.default_rng(index))
        return self._made[index]
