"""What a model has seen in training and validation, so that no evaluation counts it as unseen.

`config.json` names the stores and the manipulations. `seen.npz` holds hashed identities and the crops' descriptors.
"""

import hashlib
import io
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from raybat.data.descriptors import LENGTH
from raybat.data.footage import KnownFootage
from raybat.data.sampling.blended_crops import narrowed
from raybat.data.selection import Selection, identities_of, manipulations_of, shows_any
from raybat.data.store import Crops
from raybat.errors import RaybatError
from raybat.models.saved import CONFIG, SEEN, Exposure, read_config
from raybat.storage import Location

log = logging.getLogger(__name__)

_STEP = 2  # descriptors are kept this coarsely, which saves a fifth of the file
_REPEAT = 9  # a frame this near to the last one that was kept of its video adds nothing


@dataclass
class _Part:
    """What was seen through one training set."""

    exposure: Exposure
    identities: np.ndarray  # hashed
    descriptors: np.ndarray

    @cached_property
    def _footage(self) -> KnownFootage:
        return KnownFootage(self.descriptors)

    def excludes(self, crops: Crops) -> pd.Series:
        """The training store's own test split keeps its identities: Celeb-DF's list shares them with the rest."""
        rows, store, exposure = crops.rows, crops.store, self.exposure
        seen = rows.digest.isin(exposure.digests)
        if store.info.fingerprint == exposure.fingerprint and store.info.format > 1:
            seen |= rows.split != "test"  # these very contents were searched for shared footage when they were split
        elif len(self.descriptors):
            seen |= self._footage.holds(crops.descriptors())
        seen = rows.footage.isin(rows.footage[seen])
        if store.id != exposure.trained_store:
            shown = np.array(sorted(identities_of(rows)), object)
            known = {*shown[np.isin(_hashed(shown), self.identities)], *exposure.people}
            seen |= shows_any(rows, known)
        return seen

    def trained_on(self, crops: Crops) -> pd.Series:
        """Of a validation set. That of the training store itself is apart, since its splits never move."""
        rows, own = crops.rows, self.descriptors[: self.exposure.trained_descriptors]
        copies = rows.digest.isin(self.exposure.digests)  # format 1, which does not tell training from validation
        trained = copies & ~rows.footage.isin(rows.footage[copies]).all()
        if len(own):
            trained |= KnownFootage(own).holds(crops.descriptors())
        return rows.footage.isin(rows.footage[trained]) & (crops.store.id != self.exposure.trained_store)


@dataclass
class Seen:
    parts: list[_Part]

    @property
    def exposure(self) -> Exposure:
        first, *others = (part.exposure.model_copy(update={"others": []}) for part in self.parts)
        return first.model_copy(update={"others": others})

    @cached_property
    def trained(self) -> dict[str, set[str]]:
        """By the id of each store that was trained on, its manipulations that were."""
        return _merged((part.exposure.trained_store, part.exposure.trained_manipulations) for part in self.parts)

    @cached_property
    def selected(self) -> dict[str, set[str]]:
        """By the id of each store that was validated on, its manipulations that were."""
        return _merged(pair for part in self.parts for pair in part.exposure.selected.items())

    def excludes(self, crops: Crops) -> np.ndarray:
        """For each crop, whether the model has seen its footage or, in another data set, its identities."""
        return np.any([part.excludes(crops) for part in self.parts], axis=0)

    @cached_property
    def packed(self) -> bytes:
        arrays: dict[str, Any] = {}
        for number, part in enumerate(self.parts):
            arrays[f"identities_{number}"] = part.identities
            # By columns, whose values are alike and so compress better.
            arrays[f"descriptors_{number}"] = np.rint(part.descriptors.T / _STEP).astype(np.int8, order="C")
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **arrays)
        return buffer.getvalue()


def _merged(pairs: Iterable[tuple[str, list[str]]]) -> dict[str, set[str]]:
    merged: dict[str, set[str]] = {}
    for store, manipulations in pairs:
        merged.setdefault(store, set()).update(manipulations)
    return merged


def _hashed(identities: Iterable[str]) -> np.ndarray:
    digests = (hashlib.blake2b(identity.encode(), digest_size=8).digest() for identity in identities)
    return np.frombuffer(b"".join(digests), "<u8")


def _distinct_descriptors(crops: Crops) -> np.ndarray:
    descriptors = crops.descriptors()
    place = crops.rows.groupby("video", sort=False).cumcount().to_numpy()
    last_kept = np.arange(len(crops))
    for number in range(1, place.max(initial=0) + 1):
        rows = np.flatnonzero(place == number)
        before = last_kept[rows - 1]
        repeats = np.linalg.norm(descriptors[rows].astype(np.float32) - descriptors[before], axis=1) < _REPEAT
        last_kept[rows[repeats]] = before[repeats]
    return descriptors[last_kept == np.arange(len(crops))]


def _part(train: Crops, validation: list[Crops], trains_on_stored_fakes: bool) -> _Part:
    selected = _merged((crops.store.id, manipulations_of(crops.rows)) for crops in validation)
    every = [train, *validation]
    descriptors = list(map(_distinct_descriptors, every))
    exposure = Exposure(
        trained_descriptors=len(descriptors[0]),
        trained_store=train.store.id,
        fingerprint=train.store.info.fingerprint,
        trained_manipulations=manipulations_of(train.rows) if trains_on_stored_fakes else [],
        selected={store: sorted(names) for store, names in selected.items()},
    )
    identities = np.unique(_hashed(set().union(*(identities_of(crops.rows) for crops in every))))
    return _Part(exposure, identities, np.concatenate(descriptors))


def without_trained(data: Selection, parent: Seen) -> Selection:
    """For a training that starts from another model: what that was trained on would flatter the validation."""
    validation = {}
    for name, crops in data.validation.items():
        trained = np.any([part.trained_on(crops) for part in parent.parts], axis=0)
        if len(set(crops.labels[~trained])) < 2:
            raise RaybatError(f"The model of init_from was trained on the validation split of {name}. Split it anew.")
        if trained.any():
            count = crops.rows.video[trained].nunique()
            log.warning("%s: %d val videos are excluded, since the model of init_from trained on them.", name, count)
        validation[name] = narrowed(crops, crops.rows[~trained]) if trained.any() else crops
    return replace(data, validation=validation)


def seen_in(data: Selection, inherited: Seen | None = None) -> Seen:
    """What a model sees that is trained and validated on this data, after starting from one that saw `inherited`."""
    stores = [train.store for train in data.train]
    validation: list[list[Crops]] = [[] for _ in stores]
    for crops in data.validation.values():  # a store that is only selected on goes with the first
        validation[stores.index(crops.store) if crops.store in stores else 0].append(crops)
    parts = [_part(*pair, data.trains_on_stored_fakes) for pair in zip(data.train, validation, strict=True)]
    return Seen(parts + (inherited.parts if inherited else []))


def read_seen(folder: Location) -> Seen:
    """A model of format 1 has no such file. It knows identities, and exact copies of each video's first crop."""
    exposure = read_config(folder).exposure
    if not exposure.seen_sha256:
        return Seen([_Part(exposure, np.empty(0, "<u8"), np.empty((0, LENGTH), np.int8))])
    file = folder / SEEN
    if not file.exists():
        raise RaybatError(f"{file} is missing, so there is no telling which videos the model has seen.")
    content = file.read_bytes()
    if hashlib.sha256(content).hexdigest() != exposure.seen_sha256:
        raise RaybatError(f"{file} is damaged, or is not the file that {CONFIG} was written for.")
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        exposures = enumerate([exposure, *exposure.others])
        return Seen(
            [_Part(own, arrays[f"identities_{n}"], arrays[f"descriptors_{n}"].T * _STEP) for n, own in exposures]
        )
