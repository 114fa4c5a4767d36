"""A prepared data set: a Parquet manifest over shards of raw RGB crops."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pydantic import BaseModel, ValidationError

from raybat.config import explain
from raybat.data import descriptors
from raybat.data.shard_cache import check_room_for, read_cached
from raybat.data.shards import Shards, read_span, shard_file
from raybat.errors import RaybatError, check_format
from raybat.storage import Location, PathLike

FORMAT = 2
INFO, MANIFEST, VIDEOS = "store.json", "manifest.parquet", "videos.parquet"
SNAPSHOTS, PINS = "snapshots", "pins"
MEND = "Repeat its raybat prepare command to mend it."


class StoreInfo(BaseModel):
    """store.json. Until the first `prepare` ends, it has only the format and the options."""

    format: int = FORMAT
    options: dict[str, Any]
    id: str = ""  # stays as the store grows
    name: str = ""
    layout: str = ""
    official_splits: bool = False
    fingerprint: str = ""  # of the crops, their labels and their splits
    listing: str = ""  # of all that the splits were made from

    @staticmethod
    def read(folder: Location) -> "StoreInfo":
        content = (folder / INFO).read_json()
        if not isinstance(content, dict) or "format" not in content:
            raise RaybatError(f"{folder / INFO} does not describe a store.")
        check_format(content["format"], FORMAT, folder)
        try:
            return StoreInfo(**content)
        except ValidationError as error:
            raise RaybatError(f"{folder / INFO} is damaged: {explain(error)}") from None


def is_store(place: Location) -> bool:
    return (place / INFO).exists()


def read_store_table(file: Location) -> pd.DataFrame:
    """In format 1, names alone said which videos belong together."""
    try:
        rows = file.read_table()
    except FileNotFoundError:
        raise RaybatError(f"{file} is missing. {MEND}") from None
    except RaybatError as error:
        raise RaybatError(f"{error} {MEND}") from None
    if not {"video", "label", "group", "split"} <= set(rows.columns):
        raise RaybatError(f"{file} is not a store's table. {MEND}")
    return rows if "footage" in rows else rows.assign(footage=rows.group, sequence=rows.video)


class Store:
    """A store's contents as they were when it was opened, or as they were at an earlier `fingerprint`.

    They stay the same, in every process that it is sent to, while `prepare` adds to the store.
    """

    def __init__(self, place: PathLike | Location, fingerprint: str | None = None) -> None:
        self.place = Location.of(place)
        if not is_store(self.place):
            raise RaybatError(f"{self.place} is not a store. Make one with: raybat prepare SOURCE --out STORE")
        self.info = StoreInfo.read(self.place)
        if not self.info.fingerprint:
            raise RaybatError(f"The store {self.place} is unfinished. Wait for raybat prepare, or repeat it.")
        if fingerprint not in (None, self.info.fingerprint):
            snapshot = self.place / f"{SNAPSHOTS}/{fingerprint}"
            if not is_store(snapshot):
                raise self._changed(str(fingerprint))
            self.info = StoreInfo.read(snapshot)
        self.name, self.id = self.info.name, self.info.id

    def __getstate__(self) -> dict[str, Any]:
        """Sent to another process, a store travels as its address and its fingerprint."""
        return {key: self.__dict__[key] for key in ("place", "info", "name", "id")}

    def _changed(self, fingerprint: str) -> RaybatError:
        return RaybatError(f"The store {self.place} does not hold the contents with the fingerprint {fingerprint}.")

    def as_it_was(self, fingerprint: str) -> "Store":
        """The earlier contents, if this store ever had them and still keeps them; else itself."""
        return Store(self.place, fingerprint) if is_store(self.place / f"{SNAPSHOTS}/{fingerprint}") else self

    def pin(self) -> None:
        """Keep these contents whole for a run, even if their source files change. A read-only store takes no pin."""
        pin = self.place / f"{PINS}/{self.info.fingerprint}"
        with suppress(OSError):
            if not pin.exists():
                pin.write_bytes(b"")

    def _table(self, name: str) -> pd.DataFrame:
        # `prepare` writes the snapshot before it replaces a table. If there is none after reading, the table was ours.
        snapshot = self.place / f"{SNAPSHOTS}/{self.info.fingerprint}"
        if not is_store(snapshot):
            rows = read_store_table(self.place / name)
            if not is_store(snapshot):
                if StoreInfo.read(self.place).fingerprint != self.info.fingerprint:
                    raise self._changed(self.info.fingerprint)
                return rows
        return read_store_table(snapshot / name)

    @cached_property
    def manifest(self) -> pd.DataFrame:
        """A row for each crop, in the order of videos and frames."""
        return self._table(MANIFEST)

    @cached_property
    def videos(self) -> pd.DataFrame:
        """A row for each source, the skipped and excluded too."""
        return self._table(VIDEOS)


def read_pixels(store: Location, shard: str, offset: int, height: int, width: int, digest: str = "") -> np.ndarray:
    """Read-only RGB, [H, W, 3]. What comes from a remote store is checked against `digest`."""
    file, size, content = shard_file(store, shard), height * width * 3, b""
    with suppress(FileNotFoundError):
        if not file.remote:
            content = file.patiently(lambda: read_span(file.uri, offset, size))
        elif not (content := read_cached(file, offset, size, digest)):
            raise RaybatError(f"{file} does not hold the pixels that its store lists. Delete it. {MEND}")
    if len(content) < size:
        raise RaybatError(f"{file} is missing or cut short. {MEND}")
    return np.frombuffer(content, np.uint8).reshape(height, width, 3)


class Crops:
    """Some rows of a store's manifest, whose pixels are read when indexed."""

    def __init__(self, store: Store, rows: pd.DataFrame) -> None:
        self.store, self.rows = store, rows.reset_index(drop=True)
        self.labels: np.ndarray = rows.label.to_numpy()
        shard, self._shards = pd.factorize(rows.shard.to_numpy())
        self._places = np.column_stack([shard, rows[["offset", "height", "width"]].to_numpy(np.int64)])
        self._digests = rows.digest.to_numpy("S16")  # Python objects would be copied by each forked loader
        self._landmarks = rows.landmarks.to_numpy() if "landmarks" in rows else None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> np.ndarray:
        """Read-only RGB, [H, W, 3]."""
        shard, offset, height, width = self._places[index].tolist()
        return read_pixels(self.store.place, self._shards[shard], offset, height, width, self._digests[index].decode())

    def landmarks(self, index: int) -> np.ndarray | None:
        """The eyes, the nose and the corners of the mouth, [5, 2], as x and y. Only faces that raybat cut have them."""
        packed = None if self._landmarks is None else self._landmarks[index]
        return np.frombuffer(packed, np.float16).reshape(5, 2).astype(np.float32) if packed else None

    def descriptors(self) -> np.ndarray:
        """[crop, descriptor]. A store of format 1 has none, so there they come from the pixels."""
        if "descriptor" in self.rows:
            return descriptors.unpack(self.rows.descriptor.tolist())
        found = np.empty((len(self), descriptors.LENGTH), np.int8)
        for start in range(0, len(self), 256):
            rows = range(start, min(start + 256, len(self)))
            found[rows] = descriptors.describe([descriptors.thumbnail(self[index]) for index in rows])
        return found

    def by_video(self) -> Iterator[range]:
        """The run of rows of each video."""
        starts = np.flatnonzero(~self.rows.video.duplicated()).tolist()
        return map(range, starts, [*starts[1:], len(self)], strict=False)


def check_room(sets: Iterable[Crops]) -> None:
    """Refuse now the crops of remote stores whose shards would fill this machine's disk as they are read."""
    wanted: dict[Location, set[Location]] = defaultdict(set)
    for crops in sets:
        if crops.store.place.remote:
            wanted[crops.store.place].update(shard_file(crops.store.place, name) for name in crops.rows.shard.unique())
    sizes: dict[Location, int] = {}
    for place, shards in wanted.items():
        listed = Shards(place).sizes
        sizes |= {shard: listed.get(shard.name, 0) for shard in shards}
    check_room_for(sizes)
