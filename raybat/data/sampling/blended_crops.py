"""A validation set for a store that has no fakes."""

import numpy as np
import pandas as pd

from raybat.data.sampling.self_blend import self_blend
from raybat.data.store import Crops

SELF_BLEND = "SelfBlend"


class BlendedCrops(Crops):
    """The real of each crop's pair, and then each pair's fake. The pairs are the same in every epoch and trial."""

    def __init__(self, reals: Crops) -> None:
        fakes = reals.rows.assign(label=1, manipulation=SELF_BLEND, video=f"{SELF_BLEND}:" + reals.rows.video)
        super().__init__(reals.store, pd.concat([reals.rows, fakes]))
        self._reals = reals

    def __getitem__(self, index: int) -> np.ndarray:
        label, real = divmod(index, len(self._reals))
        return self_blend(self._reals[real], self._reals.landmarks(real), seed=real)[label]


def narrowed(crops: Crops, rows: pd.DataFrame) -> Crops:
    """A validation set with only these of its rows."""
    if isinstance(crops, BlendedCrops):
        return BlendedCrops(Crops(crops.store, rows[rows.label == 0]))
    return Crops(crops.store, rows)
