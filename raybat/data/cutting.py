"""Decide what must be cut from each source, reuse what the store has, and fan out the rest."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator

from raybat.data.chunks import chunks
from raybat.data.descriptors import thumbnail
from raybat.data.extraction import Task, extract_shard, summarise
from raybat.data.layouts.tree import Tree
from raybat.data.media.cropping import Cropping
from raybat.data.media.kinds import can_be_animated, is_video
from raybat.data.shards import Extracted, Shards, write_shard
from raybat.data.sources import Source
from raybat.data.store import read_pixels
from raybat.storage import Location
from raybat.terminal import progress

# A shard is a few seconds of work and at most about 50 MB, which bounds both memory and what a kill can lose.
SHARD_CROPS = 256
VIDEO_COST = 4  # a video's frame costs several times an image's
FACES_IN_A_SCENE = 16

FanOut = Callable[[Location, list[list[Task]], Cropping, Location], Iterable[list[Extracted]]]


def one_by_one(
    root: Location, shards: list[list[Task]], cropping: Cropping, store: Location
) -> Iterator[list[Extracted]]:
    """The fan-out that needs no cluster."""
    return (extract_shard(root, tasks, cropping, store) for tasks in shards)


def short_digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def cost_of(task: Task) -> int:
    """In stills. Nearly every WebP is one."""
    return 1 if task.clip.is_still else task.frames * (1 if task.clip.is_frames else VIDEO_COST)


class Cutter:
    """`done` holds what became of each source that was asked for."""

    def __init__(self, tree: Tree, store: Location, cropping: Cropping, fan_out: FanOut) -> None:
        self._tree, self._store, self._cropping, self._fan_out = tree, store, cropping, fan_out
        self._recorded = Shards(store).by_video()
        self.done: dict[str, Extracted] = {}

    def task(self, source: Source, frames: int, is_test: bool) -> Task:
        clip = source.clip
        if clip.is_frames or not (is_video(clip.path) or can_be_animated(clip.path)):
            frames = min(frames, len(clip.files))
        faces = FACES_IN_A_SCENE if source.every_face and is_test else 1
        asked = frames if faces == 1 else [frames, faces]
        return Task(clip, frames, short_digest([asked, [self._tree.file(file) for file in clip.files]]), faces)

    def cut(self, tasks: Iterable[Task], title: str) -> None:
        todo, undescribed = [], []
        for task in tasks:
            path = task.clip.path
            recorded = self._recorded.get(path, [])
            if valid := [clip for clip in recorded if self._still_holds(clip, task)]:
                self.done[path] = max(valid, key=_is_described)
                undescribed += [] if _is_described(self.done[path]) else [self.done[path]]
            else:
                todo.append(task._replace(before=next((clip for clip in recorded if clip["crops"]), None)))
        if undescribed:
            self._describe(undescribed)
        if todo:
            with progress(title, len(todo)) as advance:
                shards = list(chunks(todo, cost_of, SHARD_CROPS))
                for clips in self._fan_out(self._tree.root, shards, self._cropping, self._store):
                    self.done |= {clip["video"]: clip for clip in clips}
                    advance(len(clips))

    def _still_holds(self, clip: Extracted, task: Task) -> bool:
        """A file that could not be reached is tried again, and so is one that ran out of a shorter time."""
        had_time = clip.get("limit", self._cropping.seconds) >= self._cropping.seconds
        return clip["stamp"] == task.stamp and (bool(clip["crops"]) or (clip.get("lasting", False) and had_time))

    def _describe(self, clips: list[Extracted]) -> None:
        """Crops of format 1 get their descriptors from the store, so that no file is decoded again."""
        with progress("Describing the store's crops", len(clips)) as advance:
            for some in chunks(clips, lambda clip: len(clip["crops"]), SHARD_CROPS):
                crops, thumbnails = [], []
                for clip in some:
                    for crop in clip["crops"]:
                        pixels = read_pixels(self._store, clip["shard"], crop["offset"], crop["height"], crop["width"])
                        crops.append(crop)
                        thumbnails.append(thumbnail(pixels))
                summarise(crops, thumbnails)
                write_shard(self._store, some)
                advance(len(some))


def _is_described(clip: Extracted) -> bool:
    return all("descriptor" in crop for crop in clip["crops"][:1])
