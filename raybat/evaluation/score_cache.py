"""Scores on disk as they come, so that an interrupted evaluation goes on and a repeated one scores nothing.

A file has a row for each crop, and a column for each model and condition. Rows and columns are named by content.
"""

import hashlib
import uuid
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import pandas as pd

from raybat.data.store import Crops
from raybat.errors import RaybatError
from raybat.models.saved import CONFIG
from raybat.storage import Location

SCORE_CACHE = ".scores"  # in an evaluation's folder


class ScoreRequest(NamedTuple):
    """The scores that are asked for on one set of crops."""

    crops: Crops
    conditions: list[str]
    keys: pd.Index  # of the crops
    scores: np.ndarray  # [model, condition, crop]; NaN until it is known


def _key(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def _model_key(folder: Location) -> str:
    """Its config holds the hash of its weights. A release may change a condition."""
    return _key(version("raybat").encode() + (folder / CONFIG).read_bytes())


def _crop_keys(crops: Crops) -> pd.Index:
    """A crop's score depends on its whole video, which H.264 codes as one clip, and on the label that is attacked."""
    facts = crops.rows[["video", "label", "height", "width", "digest"]].to_numpy()
    videos = ((_key(repr(facts[rows.start : rows.stop].tolist()).encode()), rows) for rows in crops.by_video())
    return pd.Index([f"{key}-{number}" for key, rows in videos for number in range(len(rows))])


class ScoreCache:
    """What is wanted of some models, filled with what `folder` holds of it. With no folder, nothing is kept."""

    def __init__(
        self, folder: Location | None, models: Sequence[Location], work: Sequence[tuple[Crops, list[str]]]
    ) -> None:
        self._folder, self._models = folder, [_model_key(model) for model in models]
        self.sets = [
            ScoreRequest(
                crops, conditions, _crop_keys(crops), np.full((len(models), len(conditions), len(crops)), np.nan)
            )
            for crops, conditions in work
        ]
        for file in [folder / name for name in folder.names() if name.endswith(".parquet")] if folder else []:
            with suppress(RaybatError):  # what a damaged file held is scored again
                self._fill(file.read_table())

    def _fill(self, table: pd.DataFrame) -> None:
        for request in self.sets:
            rows = request.keys.get_indexer(table["crop"])
            found = rows >= 0
            for model, condition in np.ndindex(request.scores.shape[:2]) if found.any() else ():
                if (column := self._column(model, request.conditions[condition])) in table:
                    request.scores[model, condition, rows[found]] = table[column].to_numpy()[found]

    def _column(self, model: int, condition: str) -> str:
        return f"{self._models[model]} {condition}"

    def add(self, keys: pd.Index, models: Sequence[int], conditions: Sequence[str], scores: np.ndarray) -> None:
        """Take the scores, [model, condition, crop], of the crops with these keys."""
        columns = {
            self._column(models[model], conditions[condition]): scores[model, condition]
            for model, condition in np.ndindex(scores.shape[:2])
        }
        table = pd.DataFrame({"crop": keys, **columns})
        if self._folder:
            (self._folder / f"{uuid.uuid4().hex[:16]}.parquet").write_table(table)
        self._fill(table)
