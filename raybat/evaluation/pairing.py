"""Models that have seen different things are compared on the videos that all of them may be scored on."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raybat.data.store import Crops
from raybat.errors import RaybatError
from raybat.evaluation.protocol import EvaluationSet
from raybat.evaluation.results import Scored

log = logging.getLogger(__name__)


def _narrowed(entries: Sequence[Scored]) -> dict[int, tuple[EvaluationSet, np.ndarray]]:
    """By the id of each model's view of one data set: the view of the common videos, and which of its crops stay."""
    scored = [set(entry.set.crops.rows.video[~np.isnan(entry.scores)]) for entry in entries]
    common, name = set.intersection(*scored), entries[0].set.name
    if len(common) < (every := len(set.union(*scored))):
        log.warning("%s: %d of %d videos have a score from every model, and only they count.", name, len(common), every)
    parts = {id(entry.set): entry.set for entry in entries}
    smallest = min(parts.values(), key=lambda part: len(part.listed))  # a test split, beside the whole of a set
    excluded = {video for part in parts.values() for video in part.listed.video[part.listed.excluded]}
    listed = smallest.listed.assign(excluded=smallest.listed.video.isin(excluded))
    found = {}
    for key, part in parts.items() if common else ():
        kept = part.crops.rows.video.isin(common).to_numpy()
        crops = Crops(part.crops.store, part.crops.rows[kept])
        found[key] = replace(part, split=smallest.split, crops=crops, listed=listed), kept
    return found


def on_common_videos(scored: Sequence[Scored]) -> list[Scored]:
    """Of each test set, keep the videos that every model on it has scored. Validation splits stay each model's own."""
    tested = [entry for entry in scored if entry.is_clean_test]
    narrowed: dict[int, tuple[EvaluationSet, np.ndarray]] = {}
    for name in dict.fromkeys(entry.set.name for entry in tested):
        narrowed |= _narrowed([entry for entry in tested if entry.set.name == name])
    if tested and not narrowed:
        raise RaybatError("There is nothing to compare: no test video is new to every model and scored by every file.")
    found = []
    for entry in scored:
        if entry.set.split == "val":
            found.append(entry)
        elif id(entry.set) in narrowed:
            part, kept = narrowed[id(entry.set)]
            found.append(entry._replace(set=part, scores=entry.scores[kept]))
    return found
