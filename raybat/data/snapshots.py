"""Replace a store's tables without taking anything from a run that uses them, and remove what no run can need."""

from collections.abc import Iterable
from contextlib import suppress

import pandas as pd

from raybat.data.shards import Extracted, Shards
from raybat.data.store import INFO, MANIFEST, PINS, SNAPSHOTS, VIDEOS, StoreInfo, is_store, read_store_table
from raybat.errors import RaybatError
from raybat.storage import Location


def readable_table(file: Location) -> pd.DataFrame | None:
    with suppress(RaybatError):
        return read_store_table(file)
    return None


def earlier_videos(store: Location) -> pd.DataFrame | None:
    """What the snapshots know, for a store that has lost both its tables."""
    tables = [readable_table(store / f"{SNAPSHOTS}/{name}/{VIDEOS}") for name in (store / SNAPSHOTS).names()]
    return pd.concat(tables) if any(table is not None for table in tables) else None


def replace_tables(
    store: Location, old: StoreInfo, new: StoreInfo, manifest: pd.DataFrame, videos: pd.DataFrame
) -> None:
    """The old tables become a snapshot first, so that a reader or a kill at any moment finds them whole."""
    snapshot = store / f"{SNAPSHOTS}/{old.fingerprint}"
    if old.fingerprint and old.format == 1:  # its runs left no pins
        (store / f"{PINS}/{old.fingerprint}").write_bytes(b"")
    if old.fingerprint not in ("", new.fingerprint) and not is_store(snapshot):
        with suppress(FileNotFoundError):
            for name in (VIDEOS, MANIFEST, INFO):
                (snapshot / name).write_bytes((store / name).read_bytes())
    (store / VIDEOS).write_table(videos)
    (store / MANIFEST).write_table(manifest)
    (store / INFO).write_json(new.model_dump())
    (store / f"{SNAPSHOTS}/{new.fingerprint}").remove()


def tidy(store: Location, manifest: pd.DataFrame, clips: Iterable[Extracted], in_use: Iterable[str]) -> None:
    """Remove the shards that neither these clips nor a pinned snapshot need, and the snapshots that needed them."""
    shards, pins, needed = Shards(store), set((store / PINS).names()), set(in_use)
    unpinned = {}
    for name in (store / SNAPSHOTS).names():
        folder = store / f"{SNAPSHOTS}/{name}"
        rows = readable_table(folder / MANIFEST)
        if rows is not None and name in pins:
            needed.update(_mended(folder, rows, shards, manifest).shard)
        elif name not in pins:
            unpinned[folder] = rows
    shards.remove_all_but(clips, needed)
    remaining = Shards(store)
    for folder, rows in unpinned.items():
        if rows is None or remaining.lost(rows).any():
            folder.remove()


def _mended(folder: Location, rows: pd.DataFrame, shards: Shards, manifest: pd.DataFrame) -> pd.DataFrame:
    """Point a snapshot's lost crops to the same pixels in the shards that replaced theirs."""
    lost = shards.lost(rows)
    if lost.any():
        places = manifest.drop_duplicates("digest").set_index("digest")[["shard", "offset"]]
        found = lost & rows.digest.isin(places.index)
        for column in places:
            rows.loc[found, column] = rows.digest[found].map(places[column])
        if found.any():
            (folder / MANIFEST).write_table(rows)
    return rows
