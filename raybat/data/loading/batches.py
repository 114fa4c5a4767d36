"""Assembles a step's batch: reads the sampler's crops, self-blends them and augments them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from raybat.data.loading.sampler import BLEND_STREAM, BalancedSampler, BatchConfig, derive_seed
from raybat.data.media.images import resize
from raybat.data.sampling.self_blend import self_blend
from raybat.data.sampling.strong_augmentation import augment_strongly
from raybat.data.store import Crops


def _select_augmentation(config: BatchConfig) -> Callable[[np.ndarray, int, int], np.ndarray]:
    """Return a function from a stored crop, the input size and a seed to the detector's input."""
    if not config.augment:
        return lambda image, size, seed: resize(image, size, size)
    if config.augmentation == "strong":
        return augment_strongly
    from raybat.data.sampling.augmentation import augment  # albumentations is slow to import

    return augment


class BalancedBatchDataset:
    """Item `step` is one rank's part of that step's batch: uint8 [2, N, S, S, 3], with the reals first.

    A self-blended fake has the same slot and the same augmentation as the real that it was made from.
    """

    def __init__(self, datasets: Sequence[Crops], config: BatchConfig, rank: int = 0, world_size: int = 1) -> None:
        self.datasets, self.config = datasets, config
        self.sampler = BalancedSampler(datasets, config)
        self._slots = range(rank, config.batch_size // 2, world_size)
        self._augment = _select_augmentation(config)

    def __getitem__(self, step: int) -> Tensor:
        fake_draws = self.sampler.assign_stored_fakes(step)
        pairs = []
        for slot in self._slots:
            real_draw = step * (self.config.batch_size // 2) + slot
            if slot in fake_draws:
                pairs.append([self._load_crop(0, real_draw), self._load_crop(1, fake_draws[slot])])
            else:
                pairs.append(self.make_blended_pair(real_draw))
        return torch.from_numpy(np.stack(pairs, axis=1))

    def make_blended_pair(self, draw: int) -> list[np.ndarray]:
        """Return the real of this draw, and the self-blended fake made from it."""
        crops, index = self.sampler.locate_crop(0, draw)
        pair = self_blend(crops[index], crops.landmarks(index), derive_seed(self.config.seed, BLEND_STREAM, draw))
        return [self._augment_crop(image, 0, draw) for image in pair]

    def _load_crop(self, label: int, draw: int) -> np.ndarray:
        crops, index = self.sampler.locate_crop(label, draw)
        return self._augment_crop(crops[index], label, draw)

    def _augment_crop(self, image: np.ndarray, label: int, draw: int) -> np.ndarray:
        return self._augment(image, self.config.image_size, derive_seed(self.config.seed, label, draw))
