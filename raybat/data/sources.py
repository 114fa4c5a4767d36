"""A source is one labelled video or still. Layouts yield them, and splitting and extraction take them."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from raybat.data.media.kinds import is_image, is_video

REAL, FAKE = "real", "fake"  # the manipulation of a real video, and of a fake whose method has no name
UNLABELLED = -1
SPLITS = ("train", "val", "test")


class Clip(NamedTuple):
    """One video file, one image, or the frames of one video. One that is listed but missing has no files."""

    path: str
    files: tuple[str, ...]

    @staticmethod
    def of_file(path: str) -> "Clip":
        return Clip(path, (path,))

    @property
    def stem(self) -> str:
        """Its name in lower case, without a file's suffix."""
        return stem_of(self.path)

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def is_frames(self) -> bool:
        return self.files != (self.path,)

    @property
    def is_still(self) -> bool:
        """A GIF is a short video."""
        return not self.is_frames and is_image(self.path) and not self.path.lower().endswith(".gif")


def natural_order(path: str) -> list[int | str]:
    """2.png comes before 10.png."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path))]


def stem_of(path: str) -> str:
    name = path.rpartition("/")[2].lower()
    return name.rpartition(".")[0] if is_image(name) or is_video(name) else name


@dataclass(slots=True)
class Source:
    clip: Clip
    label: int  # 1 is fake
    layout: str = ""  # what gave it its label
    manipulation: str = ""
    links: tuple[str, ...] = ()  # sources that share a link share footage, and stay in one split
    identities: tuple[str, ...] = ()  # who is shown, in keys that mean the same in every store
    split: str | None = None  # the data set's own
    compression: str = ""
    collection: str = ""  # a data set inside another, whose reals must not be pooled with the rest
    settled: bool = False  # its layout says which files make one video, so no guess is needed
    every_face: bool = False  # few of a scene's faces are fake, so all are cut from a test video
    skipped: str = ""  # why it is not read
    video_name: str = ""  # if its own name only numbers a face track

    @property
    def name(self) -> str:
        """What its video is called, in lower case."""
        return self.video_name or self.clip.stem
