"""Turn a few clips into one shard of crops. This is the unit of work that `prepare` fans out."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raybat.data.descriptors import describe, perceptual_hashes, thumbnail
from raybat.data.media import faces
from raybat.data.media.cropping import NO_FACE, Cropping, crops_of, file_frames
from raybat.data.media.images import Unreachable, Unreadable, evenly_spaced
from raybat.data.media.kinds import is_video
from raybat.data.shards import CropFacts, Extracted, write_shard
from raybat.data.sources import Clip
from raybat.storage import Location


class Task(NamedTuple):
    """One clip to extract."""

    clip: Clip
    frames: int
    stamp: str  # changes when its files or what is asked of them do
    faces: int = 1  # of each frame
    before: Extracted | None = None  # what the store holds of it, which is kept if the pixels come out the same


def _frames(root: Location, task: Task, cropping: Cropping) -> Iterator[tuple[int, np.ndarray]]:
    clip = task.clip
    if not clip.is_frames:
        yield from file_frames(root / clip.path, task.frames, cropping)
        return
    for number in evenly_spaced(len(clip.files), task.frames):
        try:
            yield from ((number, image) for _, image in file_frames(root / clip.files[number], 1, cropping))
        except Unreadable as error:
            raise type(error)(f"has a bad frame: {clip.files[number].rpartition('/')[2]} {error}") from None


def _crops(root: Location, task: Task, cropping: Cropping) -> Iterator[tuple[CropFacts, np.ndarray]]:
    for number, image in _frames(root, task, cropping):
        for pixels, face in crops_of(image, cropping, is_video(task.clip.files[0]), task.faces):
            facts = CropFacts(
                frame=number,
                height=pixels.shape[0],
                width=pixels.shape[1],
                source_height=image.shape[0],
                source_width=image.shape[1],
                face_size=face.size if face else float(max(image.shape[:2])),
                digest=hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()[:16],
                look="",
                offset=0,
            )
            if face:
                facts["landmarks"] = faces.aligned_landmarks(face, cropping.size).astype(np.float16).tobytes().hex()
            yield facts, pixels


def failure(task: Task, reason: str, lasting: bool = True, limit: float | None = None) -> Extracted:
    clip = Extracted(video=task.clip.path, stamp=task.stamp, reason=reason, crops=[], shard="", lasting=lasting)
    return clip if limit is None else {**clip, "limit": limit}


def _extract(root: Location, task: Task, cropping: Cropping) -> tuple[Extracted, list[np.ndarray]]:
    try:
        crops = sorted(_crops(root, task, cropping), key=lambda crop: crop[0]["frame"])
    except Unreadable as error:
        return failure(task, str(error), lasting=not isinstance(error, Unreachable)), []
    except TimeoutError:
        return failure(task, f"took too long: over {cropping.seconds:g} s", limit=cropping.seconds), []
    if not crops:
        return failure(task, NO_FACE), []
    clip = Extracted(video=task.clip.path, stamp=task.stamp, reason="", crops=[facts for facts, _ in crops], shard="")
    if task.before and [crop["digest"] for crop in task.before["crops"]] == [crop["digest"] for crop in clip["crops"]]:
        clip["shard"] = task.before["shard"]
        for crop, stored in zip(clip["crops"], task.before["crops"], strict=True):
            crop["offset"] = stored["offset"]
    return clip, [pixels for _, pixels in crops]


def summarise(crops: Sequence[CropFacts], thumbnails: Sequence[np.ndarray]) -> None:
    if crops:
        for crop, descriptor, look in zip(crops, describe(thumbnails), perceptual_hashes(thumbnails), strict=True):
            crop["descriptor"], crop["look"] = descriptor.tobytes().hex(), look.tobytes().hex()


def extract_shard(
    root: Location,
    tasks: Sequence[Task],
    cropping: Cropping,
    store: Location,
    before_each: Callable[[], None] = lambda: None,
) -> list[Extracted]:
    """Write the clips' crops to the store, and return what became of each clip."""
    clips, chunks, offset = [], [], 0
    thumbnails: list[np.ndarray] = []
    for task in tasks:
        before_each()
        clip, images = _extract(root, task, cropping)
        clips.append(clip)
        thumbnails += map(thumbnail, images)
        if not clip["shard"]:  # or else the store has these very pixels
            for crop, image in zip(clip["crops"], images, strict=True):
                crop["offset"] = offset
                offset += image.size
                chunks.append(image.tobytes())
    summarise([crop for clip in clips for crop in clip["crops"]], thumbnails)
    return write_shard(store, clips, b"".join(chunks))
