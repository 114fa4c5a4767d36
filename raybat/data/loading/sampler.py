"""Which crops each step takes. That depends only on the seed and the step, so a resumed trial sees the same data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Self

import numpy as np
import pandas as pd

from raybat.config import Settings
from raybat.data.store import Crops

DRAWS_PER_CYCLE = 1000  # the data sets' fractions are exact within each cycle
BLEND_STREAM, SLOT_STREAM = 2, 3  # random streams; 0 and 1 belong to the labels


@dataclass(frozen=True)
class BatchConfig:
    """The settings that decide a step's batch. Trials with equal configs train on identical batches."""

    seed: int
    batch_size: int
    image_size: int
    self_blend: float
    augment: bool
    augmentation: str
    data_weights: tuple[float, ...]

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(**{field.name: getattr(settings, field.name) for field in fields(cls)})


def derive_seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


@lru_cache(maxsize=64)
def _shuffle_indices(seed: int, label: int, pass_index: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, label, pass_index]).permutation(size)


class DatasetMixer:
    """Assigns each draw to a data set. Both labels use the same assignment, so the data set does not leak the label."""

    def __init__(self, weights: Sequence[float], seed: int) -> None:
        fractions = np.array(weights) / sum(weights)
        self._counts = np.maximum(np.rint(fractions * DRAWS_PER_CYCLE).astype(int), 1).tolist()
        dataset_indices = np.random.default_rng(seed).permutation(np.repeat(range(len(weights)), self._counts))
        earlier_counts = pd.Series(dataset_indices).groupby(dataset_indices).cumcount()
        self._cycle = list(zip(dataset_indices.tolist(), earlier_counts.tolist(), strict=True))

    def __getitem__(self, draw: int) -> tuple[int, int]:
        """Return the data set's index, and the count of its earlier draws."""
        cycle_count, position = divmod(draw, len(self._cycle))
        dataset_index, earlier_count = self._cycle[position]
        return dataset_index, cycle_count * self._counts[dataset_index] + earlier_count


class BalancedSampler:
    """Each class is an endless sequence of shuffles, so the smaller class repeats and the larger is fully used."""

    def __init__(self, datasets: Sequence[Crops], config: BatchConfig) -> None:
        self._datasets, self._config = datasets, config
        self._class_indices = [[np.flatnonzero(crops.labels == label) for label in (0, 1)] for crops in datasets]
        self._mixer = DatasetMixer(config.data_weights or [len(crops) for crops in datasets], config.seed)

    def locate_crop(self, label: int, draw: int) -> tuple[Crops, int]:
        """Return the data set and row of a class's crop. `draw` counts over all ranks and steps."""
        dataset_index, dataset_draw = self._mixer[draw]
        rows = self._class_indices[dataset_index][label]
        pass_index, position = divmod(dataset_draw, len(rows))
        order = _shuffle_indices(self._config.seed, label, pass_index, len(rows))
        return self._datasets[dataset_index], rows[order[position]]

    def assign_stored_fakes(self, step: int) -> dict[int, int]:
        """Return the draw of each batch slot that takes a stored fake. The other slots take a self-blend."""
        pair_count, stored_fraction = self._config.batch_size // 2, 1 - self._config.self_blend
        first_draw, end_draw = (math.ceil(index * pair_count * stored_fraction) for index in (step, step + 1))
        # The slot decides the rank and the generator, so no slot may always hold the same kind of fake.
        slots = np.random.default_rng([self._config.seed, SLOT_STREAM, step]).permutation(pair_count)
        return {int(slot): draw for draw, slot in enumerate(sorted(slots[: end_draw - first_draw]), first_draw)}
