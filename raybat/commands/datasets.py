"""Turn what `--data` names into a store: as it is, or by preparing a raw folder once into a cache."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from raybat import config
from raybat.cluster.preparing import extract_shards
from raybat.cluster.resources import check_shared, spans_machines
from raybat.commands.request import Request, address
from raybat.data.media.cropping import Cropping
from raybat.data.preparation import Recipe, prepare_store
from raybat.data.selection import find_manipulation, manipulations_of
from raybat.data.store import Store, is_store
from raybat.data.synthetic import write_synthetic
from raybat.errors import RaybatError
from raybat.storage import Location, PathLike, cache_folder


class RunData(NamedTuple):
    stores: tuple[Store, ...]  # to train on
    select_on: tuple[str | Store, ...]  # their other manipulations, and other stores
    evaluated: list[Store]

    def as_they_were(self, trained: Sequence[str], selected: Sequence[str]) -> "RunData":
        """With the stores that are trained and selected on at these fingerprints, where they have grown since."""
        pairs = [*zip(self.stores, trained, strict=False), *zip(self.select_on, selected, strict=False)]
        earlier = {own.place: own.as_it_was(was) for own, was in pairs if isinstance(own, Store)}
        return RunData(
            tuple(earlier.get(own.place, own) for own in self.stores),
            tuple(own if isinstance(own, str) else earlier.get(own.place, own) for own in self.select_on),
            [earlier.get(own.place, own) for own in self.evaluated],
        )

    def pin(self) -> None:
        for own in (*self.stores, *self.select_on):
            if isinstance(own, Store):
                own.pin()


@dataclass(frozen=True)
class Datasets:
    out: Location | None  # the run, which holds the cache where nodes share nothing else
    face_model: PathLike | None

    def open(self, data: PathLike | Store, for_testing: bool = False) -> Store:
        """Each video of a raw set that is only tested on gets a test video's number of frames."""
        place = data.place if isinstance(data, Store) else Location.of(data)
        if is_store(place):
            store = Store(place)
        else:
            frames = config.TEST_FRAMES if for_testing else config.TRAIN_FRAMES
            key = hashlib.sha256(f"{place}:{frames}".encode()).hexdigest()[:12]
            face_model = os.fspath(self.face_model) if self.face_model else None
            recipe = Recipe(frames=frames, cropping=Cropping(face_model=face_model))
            store = prepare_store(place, self._cache() / f"{place.name}-{key}", recipe, extract_shards, cached=True)
        check_shared(store.place, "the store")
        return store

    def demo(self) -> tuple[Store, Store]:
        """A synthetic set to train on, and one of other identities to evaluate on."""
        own = write_synthetic(cache_folder() / "demo-2/synthetic", people=200, frames=2, subtle=True)
        other = write_synthetic(cache_folder() / "demo-2/synthetic-strangers", people=80, frames=2, seed=1, subtle=True)
        return self.open(own), self.open(other)

    def for_run(self, request: Request) -> RunData:
        """All the data that a complete request names."""
        if request.data:
            stores, tested = tuple(map(self.open, request.data)), []
        else:
            own, other = self.demo()
            stores, tested = (own,), [other]
        select_on = {entry: self._selected(entry, stores) for entry in request.options["select_on"]}
        # A raw folder that is trained or selected on must not be prepared, and split, a second time as held out.
        opened = {*map(address, request.data or ())} | {
            address(entry) for entry, own in select_on.items() if isinstance(own, Store)
        }
        tested += [
            self.open(data, for_testing=True) for data in request.options["eval_data"] if address(data) not in opened
        ]
        selected = [own for own in select_on.values() if isinstance(own, Store)]
        return RunData(stores, tuple(select_on.values()), [*stores, *selected, *tested])

    def _selected(self, entry: PathLike | Store, stores: Sequence[Store]) -> str | Store:
        for store in stores:
            if isinstance(entry, str) and (manipulation := find_manipulation(store, entry)):
                return manipulation
        if isinstance(entry, Store) or Location.of(entry).exists():
            return self.open(entry)
        names = ", ".join(name for store in stores for name in manipulations_of(store.manifest))
        raise RaybatError(
            f"--select-on {entry} is neither a data set nor a manipulation of the training data ({names})."
        )

    def _cache(self) -> Location:
        if spans_machines() and (shared := os.environ.get("RAYBAT_STORAGE") or self.out):
            return Location.of(shared) / ".stores"
        return Location.of(cache_folder() / "stores")
