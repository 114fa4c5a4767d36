"""A store's shards of pixels, and the records from which `prepare` resumes. A shard with no record is never read."""

import json
import os
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NotRequired, TypedDict

import pandas as pd

from raybat.errors import RaybatError
from raybat.storage import Location, PathLike


class CropFacts(TypedDict):
    frame: int
    height: int
    width: int
    source_height: int
    source_width: int
    face_size: float
    digest: str
    look: str  # the perceptual hash
    offset: int
    descriptor: NotRequired[str]  # in hex; format 1 has none
    landmarks: NotRequired[str]  # in hex: float16 [5, 2], in the crop's pixels


class Extracted(TypedDict):
    """What became of one clip."""

    video: str
    stamp: str  # of its files and of what was asked of them
    reason: str  # why it has no crops
    crops: list[CropFacts]
    shard: str
    limit: NotRequired[float]  # the seconds that were not enough
    lasting: NotRequired[bool]  # whether the reason lies in the file's content, so that trying again is of no use
    record: NotRequired[str]  # the file that says this; known only in memory


def shard_file(store: Location, shard: str) -> Location:
    return store / f"crops/{shard}.rgb"


def read_span(file: PathLike, offset: int, size: int) -> bytes:
    """Fewer bytes if the file is cut. A memory map would read ahead several times the size, and crash on a cut file."""
    with open(file, "rb", buffering=0) as opened:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        return os.pread(opened.fileno(), size, offset)


def write_shard(store: Location, clips: list[Extracted], pixels: bytes = b"") -> list[Extracted]:
    """Write the pixels, and then the record that vouches for them. Clips that name no shard are in this one."""
    name = uuid.uuid4().hex[:16]
    for clip in clips:
        clip["shard"] = clip["shard"] or name
        clip.pop("record", None)
    if pixels:
        shard_file(store, name).write_bytes(pixels)
    (store / f"crops/{name}.json").write_bytes(json.dumps(clips).encode())
    for clip in clips:
        clip["record"] = f"{name}.json"
    return clips


class Shards:
    """The files in a store's `crops/`, as they are now."""

    def __init__(self, store: Location) -> None:
        self._folder = store / "crops"
        self.sizes = {file.path: file.size for file in self._folder.walk()} if self._folder.exists() else {}
        self.damaged_records: list[str] = []  # filled by `records`

    def holds(self, clip: Extracted) -> bool:
        ends = (crop["offset"] + 3 * crop["height"] * crop["width"] for crop in clip["crops"])
        return max(ends, default=0) <= self.sizes.get(f"{clip['shard']}.rgb", 0)

    def lost(self, manifest: pd.DataFrame) -> pd.Series:
        """For each crop, whether its shard is missing or ends too soon."""
        sizes = manifest.shard.map({name.removesuffix(".rgb"): size for name, size in self.sizes.items()}).fillna(0)
        return manifest.offset + 3 * manifest.height * manifest.width > sizes

    def records(self) -> Iterator[Extracted]:
        """Every clip of every readable record whose pixels are still there."""
        for name in sorted(name for name in self.sizes if name.endswith(".json")):
            try:
                clips = [Extracted(**clip, record=name) for clip in (self._folder / name).read_json()]  # type: ignore[typeddict-item]
                whole = [clip for clip in clips if clip["video"] and "stamp" in clip and self.holds(clip)]
            except RaybatError, KeyError, TypeError:
                self.damaged_records.append(name)
            else:
                yield from whole

    def by_video(self) -> dict[str, list[Extracted]]:
        clips = defaultdict(list)
        for clip in self.records():
            clips[clip["video"]].append(clip)
        return clips

    def remove_all_but(self, clips: Iterable[Extracted], shards: Iterable[str]) -> None:
        """Keep these clips' records and pixels, and these further shards."""
        kept = {f"{shard}.rgb" for shard in shards}
        kept |= {name for clip in clips for name in (clip.get("record", ""), f"{clip['shard']}.rgb")}
        for name in self.sizes.keys() - kept:
            (self._folder / name).remove()
