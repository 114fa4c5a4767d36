"""From one file to its frames, and from a frame to its crops. Preparing and predicting both come here."""

import os
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from raybat import config
from raybat.data.media import faces
from raybat.data.media.images import Unreachable, Unreadable, image_frames, reaching
from raybat.data.media.kinds import is_video
from raybat.data.media.video import read_frames
from raybat.errors import RaybatError, unknown
from raybat.storage import Location

MAX_FRAMES = 1000
NO_FACE = "no face found"


@dataclass(frozen=True)
class Cropping:
    """How files become crops."""

    size: int = config.CROP_SIZE
    images: str = "auto"  # or "crops" or "photos"
    decoder: str = "pyav"
    face_model: str | None = None
    seconds: float = config.FILE_SECONDS

    def __post_init__(self) -> None:
        for kind, known in (("images", ("auto", "crops", "photos")), ("decoder", ("pyav", "decord"))):
            if getattr(self, kind) not in known:
                raise unknown(f"--{kind}", getattr(self, kind), known)
        if not 32 <= self.size <= config.MAX_IMAGE_SIZE:
            raise RaybatError(f"--crop-size {self.size}: must be from 32 to {config.MAX_IMAGE_SIZE}.")
        if not self.seconds > 0:
            raise RaybatError(f"--time-limit {self.seconds}: must be above 0.")


class Crop(NamedTuple):
    pixels: np.ndarray
    face: faces.Face | None  # None for an image that was a crop already


def check_frames(count: int, option: str) -> None:
    if not 1 <= count <= MAX_FRAMES:
        raise RaybatError(f"{option} {count}: must be from 1 to {MAX_FRAMES}.")


def file_frames(file: Location, count: int, cropping: Cropping) -> Iterator[tuple[int, np.ndarray]]:
    """Up to `count` evenly spaced frames of a video or an animation, or a still as frame 0, as RGB [H, W, 3].

    Raises `Unreachable` if the file's bytes could not be had, `Unreadable` for a fault in them, and `TimeoutError`
    once `cropping.seconds` have passed.
    """
    deadline = time.monotonic() + cropping.seconds
    with _on_this_machine(file) as path:
        _check_file(path)
        if is_video(path):
            yield from read_frames(path, count, cropping.decoder, deadline)
        else:
            yield from image_frames(path, count, deadline)


@contextmanager
def _on_this_machine(file: Location) -> Iterator[str]:
    if not file.remote:
        yield file.uri
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy" + Path(file.name).suffix[:20])  # a key can be longer than a file's name may be
        with reaching():
            file.download(copy)
        yield str(copy)


def _check_file(path: str) -> None:
    with reaching():
        try:
            status = os.stat(path)
        except OSError as error:
            if os.path.islink(path) and not isinstance(error, PermissionError):
                raise Unreachable("is a broken link") from None
            raise
    if not stat.S_ISREG(status.st_mode):  # opening a pipe or a device would never end
        raise Unreadable("is not a regular file")
    if not status.st_size:
        raise Unreadable("is empty")


def crops_of(image: np.ndarray, cropping: Cropping, from_video: bool, most: int = 1) -> list[Crop]:
    """The crops of one frame's `most` largest faces, largest first. A video's frame is never taken for a crop."""
    kind = "photos" if from_video else cropping.images
    if kind == "crops" or (kind == "auto" and faces.is_crop_shaped(image)):
        return [Crop(faces.keep_as_crop(image, cropping.size), None)]
    found = faces.find_faces(image, cropping.face_model, every=most > 1)
    if kind == "auto" and found and faces.fills(image, found[0]):
        return [Crop(faces.keep_as_crop(image, cropping.size), None)]
    return [Crop(faces.align(image, face, cropping.size), face) for face in found[:most]]
