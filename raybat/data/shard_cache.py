"""This machine's copies of a remote store's shards. Shards never change, and their names are unique."""

import hashlib
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from raybat.data.shards import read_span
from raybat.errors import RaybatError
from raybat.storage import Location, cache_folder

SPARE_BYTES = 10**9  # for checkpoints, logs and Ray's own files


def _copy_of(shard: Location) -> Path:
    return Path(cache_folder(), "shards", shard.name)


def check_room_for(sizes: Mapping[Location, int]) -> None:
    """Refuse shards of these sizes if this machine's disk cannot hold those that it still lacks."""
    if not (lacking := [shard for shard in sizes if not _copy_of(shard).exists()]):
        return
    folder = _copy_of(lacking[0]).parent
    folder.mkdir(parents=True, exist_ok=True)
    needed, free = sum(sizes[shard] for shard in lacking) + SPARE_BYTES, shutil.disk_usage(folder).free
    if needed > free:
        stores = " and ".join(sorted({shard.parent.parent.uri for shard in lacking}))
        raise RaybatError(
            f"The crops of {stores} need {needed / 1e9:.1f} GB more in {folder}, and {free / 1e9:.1f} GB are free. "
            "Delete other stores' shards there, set RAYBAT_CACHE to a folder on a larger disk, or enlarge this one."
        )


def read_cached(shard: Location, offset: int, size: int, digest: str) -> bytes:
    """One crop's bytes. A shard is fetched when first read, once for each machine, however many processes ask.

    Each crop is checked against its digest, so a copy that came or went bad is fetched again, and never trained on.
    """
    copy = _copy_of(shard)

    def sound_bytes() -> bytes:
        with suppress(FileNotFoundError):
            content = read_span(copy, offset, size)
            if len(content) == size and hashlib.sha256(content).hexdigest().startswith(digest):
                return content
        return b""

    if content := sound_bytes():
        return content
    copy.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{copy}.lock"):
        for _ in range(2):
            if content := sound_bytes():
                return content
            copy.unlink(missing_ok=True)
            check_room_for({shard: shard.size()})
            shard.download(copy)
        return sound_bytes()
