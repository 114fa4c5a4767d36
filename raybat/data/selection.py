"""Which crops a run trains on, and which it is judged by. No test crop is among either."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import pandas as pd

from raybat.config import Settings
from raybat.data.footage import KnownFootage
from raybat.data.sampling.blended_crops import BlendedCrops
from raybat.data.sources import REAL
from raybat.data.store import Crops, Store
from raybat.errors import RaybatError, unknown

log = logging.getLogger(__name__)


@dataclass
class Selection:
    train: list[Crops]  # of each training set
    validation: dict[str, Crops]  # the first are the validation splits of those sets
    trains_on_stored_fakes: bool = True  # if not, they still count toward an epoch's length

    @property
    def training_crops(self) -> int:
        return sum(map(len, self.train))


def manipulations_of(rows: pd.DataFrame) -> list[str]:
    return sorted(set(rows.manipulation[rows.label == 1]))


def identities_of(rows: pd.DataFrame) -> set[str]:
    return {identity for shown in rows.people.unique() for identity in shown.split()}


def shows_any(rows: pd.DataFrame, identities: set[str]) -> pd.Series:
    return rows.people.isin([shown for shown in rows.people.unique() if not identities.isdisjoint(shown.split())])


def find_manipulation(store: Store, name: str) -> str | None:
    return next((known for known in manipulations_of(store.manifest) if known.lower() == name.lower()), None)


def _one_compression(store: Store, wanted: str, strict: bool) -> pd.DataFrame:
    rows = store.manifest[store.manifest.split != "test"]
    present = sorted(set(rows.compression) - {""})
    if wanted in present:
        return rows[rows.compression == wanted]
    if len(present) > 1 or (strict and wanted and present):
        raise RaybatError(
            f"{store.name} holds the compressions {', '.join(present)}, which are never pooled. "
            f"Choose one of them, as in --set compression={present[0]}."
        )
    return rows


def _split(store: Store, rows: pd.DataFrame, split: str, what: str, needs_fakes: bool = True) -> Crops:
    rows = rows[rows.split == split]
    problem, look = f"The {split} split of {what} has no", f"See: raybat inspect {store.place}"
    if not (rows.label == 0).any():
        raise RaybatError(f"{problem} real crops. {look}")
    if needs_fakes and not (rows.label == 1).any():
        remedy = " To make them all from its reals, add --set self_blend=1." if split == "train" else ""
        raise RaybatError(f"{problem} fake crops.{remedy} {look}")
    return Crops(store, rows)


@lru_cache(maxsize=32)  # a reused worker searches once, however many trials it runs
def _shared(store: Store, split: str, other: Store, splits: tuple[str, ...]) -> frozenset[str]:
    """The videos of one split that share footage or identities with these splits of another store."""
    own = Crops(store, store.manifest[store.manifest.split == split])
    theirs = Crops(other, other.manifest[other.manifest.split.isin(splits)])
    rows, seen = own.rows, KnownFootage(theirs.descriptors()).holds(own.descriptors())
    videos = frozenset(rows.video[rows.footage.isin(rows.footage[seen]) | shows_any(rows, identities_of(theirs.rows))])
    if videos:
        log.warning(
            "%s: %d %s videos are excluded, since they share footage or identities with the %s split of %s.",
            *(store.name, len(videos), split, " or ".join(splits), other.name),
        )
    return videos


def _without_leaks(rows: pd.DataFrame, store: Store, others: Sequence[Store]) -> pd.DataFrame:
    """Between training sets as within one: the later split keeps what two of them share."""
    for other in others:
        leaks = _shared(store, "train", other, ("val", "test")) | _shared(store, "val", other, ("test",))
        rows = rows[~rows.video.isin(leaks)]
    return rows


def _with_fakes(store: Store, rows: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """A store that has none of these manipulations keeps all of its own."""
    found = [name for name in (find_manipulation(store, name) for name in names) if name]
    return rows[rows.manipulation.isin([REAL, *found])] if found else rows


def _check_settings(stores: Sequence[Store], settings: Settings) -> None:
    for name in settings.train_on:
        if not any(find_manipulation(store, name) for store in stores):
            known = {manipulation for store in stores for manipulation in manipulations_of(store.manifest)}
            error = unknown(f"manipulation of {' or '.join(store.name for store in stores)}:", name, known)
            raise RaybatError(f"Setting train_on, which a preset can set too: {error} Leave it empty for all.")
    if len(settings.data_weights) not in (0, len(stores)):
        raise RaybatError(f"Setting data_weights needs one weight for each --data, and there are {len(stores)}.")
    if len({store.info.fingerprint for store in stores}) < len(stores):
        raise RaybatError("--data names the same data twice. To draw more from a set, use data_weights.")


def select(stores: Sequence[Store], settings: Settings, select_on: Sequence[str | Store] = ()) -> Selection:
    """`stores` are trained on. `select_on` holds their other manipulations, and other stores."""
    _check_settings(stores, settings)
    selection = Selection([], {}, trains_on_stored_fakes=settings.self_blend < 1)

    def validate_on(name: str, crops: Crops) -> None:
        selection.validation[name if name not in selection.validation else f"{name}-{crops.store.id[:6]}"] = crops

    usable = {}
    for store in stores:
        rows = _one_compression(store, settings.compression, strict=len(stores) == 1)
        usable[store] = _without_leaks(rows, store, [other for other in stores if other is not store])
        own, needs_fakes = _with_fakes(store, usable[store], settings.train_on), selection.trains_on_stored_fakes
        train, validation = (_split(store, own, split, store.name, needs_fakes) for split in ("train", "val"))
        selection.train.append(train)
        validate_on(store.name, validation if validation.labels.any() else BlendedCrops(validation))
    for other in select_on:
        if isinstance(other, str):
            for store in (store for store in stores if find_manipulation(store, other)):
                rows = _with_fakes(store, usable[store], [other])
                validate_on(other, _split(store, rows, "val", f"{store.name} ({other})"))
            continue
        # What is trained on would flatter the objective, and what is tested on would leak.
        rows = _one_compression(other, settings.compression, strict=False)
        for store in stores:
            rows = rows[~rows.video.isin(_shared(other, "val", store, ("train", "test")))]
        validate_on(other.name, _split(other, rows, "val", other.name))
    return selection


def matrix_manipulations(stores: Sequence[Store], settings: Settings) -> tuple[str, ...]:
    """Those that `train_on` names, or else all that the training split holds."""
    if len(stores) > 1 or settings.self_blend == 1:
        raise RaybatError("--matrix trains on the stored fakes of one set. Give one --data, and self_blend below 1.")
    (store,) = stores
    _check_settings(stores, settings)
    rows = _with_fakes(store, _one_compression(store, settings.compression, strict=True), settings.train_on)
    found = manipulations_of(rows if settings.train_on else rows[rows.split == "train"])
    if len(found) < 2:
        cause = "train_on names" if settings.train_on else f"the training split of {store.name} has"
        raise RaybatError(
            f"--matrix needs two manipulations to train on, and {cause} only {', '.join(found) or 'reals'}."
        )
    return tuple(found)


def check_batch(selection: Selection, batch_size: int) -> None:
    if batch_size > selection.training_crops:
        raise RaybatError(
            f"Setting batch_size={batch_size}: the training split has only {selection.training_crops} crops. Lower it."
        )
