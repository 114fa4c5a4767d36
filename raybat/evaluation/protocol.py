"""Which crops of a store a model is evaluated on, and how far each lies from what it was trained on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from raybat.data.media.images import evenly_spaced
from raybat.data.sources import FAKE, REAL, UNLABELLED
from raybat.data.splits import EXCLUDED
from raybat.data.store import Crops, Store
from raybat.errors import RaybatError
from raybat.evaluation.seen import Seen

log = logging.getLogger(__name__)

TRAINED, SELECTED, UNSEEN, UNKNOWN = "trained on", "selected on", "unseen", "unknown"
IN_DOMAIN, CROSS_MANIPULATION, CROSS_DATASET = "in-domain", "cross-manipulation", "cross-dataset"
WHOLE = "all"  # the split of a set that is scored whole, and the manipulation of a row that pools them


@dataclass
class EvaluationSet:
    """One split of one data set at one compression."""

    name: str
    split: str
    crops: Crops
    listed: pd.DataFrame  # its videos, with `excluded` true for those that would leak
    exposures: dict[str, str]  # by manipulation: whether the model saw that forgery
    in_domain: set[str] | None  # the manipulations that were trained on; None in any but a training store
    training_is_known: bool  # and not another's detector

    def transfer(self, manipulations: Sequence[str]) -> str:
        """The field's name for the step from training to these manipulations of this set."""
        if self.in_domain is None:
            return CROSS_DATASET if self.training_is_known else UNKNOWN
        forgeries = set(manipulations) - {REAL}
        return CROSS_MANIPULATION if forgeries and self.in_domain.isdisjoint(forgeries) else IN_DOMAIN


def _exposure(store: Store, manipulation: str, seen: Seen | None) -> str:
    """A named method is the same forgery in any store. One with no name, on either side, could be any."""
    if seen is None:
        return UNKNOWN
    name = manipulation.lower()
    trained = {known.lower() for names in seen.trained.values() for known in names}
    selected = {known.lower() for names in seen.selected.values() for known in names}
    if name in trained and (name != FAKE or FAKE in seen.trained.get(store.id, ())):
        return TRAINED
    if manipulation in seen.selected.get(store.id, []) or (name in selected and name != FAKE):
        return SELECTED
    unnamed_elsewhere = any(FAKE in names for other, names in seen.trained.items() if other != store.id)
    return UNKNOWN if name == FAKE or unnamed_elsewhere else UNSEEN


def _thinned(rows: pd.DataFrame, frames: int) -> pd.DataFrame:
    """Evenly spaced frames of each video, each with all its faces."""
    distinct = rows.drop_duplicates(["video", "frame"])
    kept = [at[i] for at in distinct.groupby("video").indices.values() for i in evenly_spaced(len(at), frames)]
    return rows.merge(distinct.iloc[kept][["video", "frame"]])


def _evaluation_set(
    store: Store, name: str, split: str, listed: pd.DataFrame, seen: Seen | None, frames: int
) -> EvaluationSet | None:
    if split == "val" and seen:
        listed = listed[listed.manipulation.isin([REAL, *seen.selected[store.id]])]
    exposures = {kind: _exposure(store, kind, seen) for kind in set(listed.manipulation) - {REAL}}
    if split == "val" and seen:
        exposures = dict.fromkeys(exposures, SELECTED)
    rows = store.manifest[store.manifest.video.isin(listed.video)]
    excluded = listed.reason.str.startswith(EXCLUDED)
    if seen and split != "val" and len(rows):
        known = seen.excludes(Crops(store, rows))
        excluded |= listed.video.isin(rows.video[known])
        if known.any():
            log.warning(
                "%s: %d of %d videos are excluded, since the model saw their footage or identities in training or "
                "validation.",
                *(name, rows.sequence[known].nunique(), listed.sequence.nunique()),
            )
        rows = _thinned(rows[~known], frames) if frames else rows[~known]
    if rows.empty:
        return None
    in_domain = seen.trained.get(store.id) if seen else None
    listed = listed.assign(excluded=excluded)
    return EvaluationSet(name, split, Crops(store, rows), listed, exposures, in_domain, bool(seen))


def sets_of(store: Store, name: str, splits: Sequence[str], seen: Seen | None, frames: int = 0) -> list[EvaluationSet]:
    """Compressions, and a data set inside another, are never pooled: each is a set of its own."""
    sets = []
    labelled = store.videos[store.videos.label != UNLABELLED]
    several = store.manifest.compression.nunique() > 1
    for (collection, compression), videos in labelled.groupby(["collection", "compression"]):
        part = "/".join(filter(None, [name, collection, compression if several else ""]))
        for split in splits:
            listed = videos if split == WHOLE else videos[videos.split == split]
            sets.append(_evaluation_set(store, part, split, listed, seen, frames))
    return [found for found in sets if found]


def unique_names(stores: Sequence[Store]) -> dict[str, Store]:
    """Each store once, under a name of its own."""
    named: dict[str, Store] = {}
    for store in {store.info.fingerprint: store for store in stores}.values():
        named[store.name if store.name not in named else f"{store.name}-{store.info.fingerprint[:6]}"] = store
    return named


def plan_sets(stores: Sequence[Store], seen: Seen, frames: int = 0) -> list[EvaluationSet]:
    """A store's test split; all of it if it has no splits of its own and the model never saw it."""
    sets = []
    for name, store in unique_names(stores).items():
        splits = ["test"] if store.info.official_splits else [WHOLE]
        found = sets_of(store, name, ["val", "test"] if store.id in seen.selected else splits, seen, frames)
        if not any(evaluation_set.split != "val" for evaluation_set in found):
            log.warning("%s has no test videos that are new to the model.", name)
        sets += found
    if not sets:
        raise RaybatError("There is nothing to evaluate: no test video is new to the model.")
    return sets
