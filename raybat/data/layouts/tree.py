"""The files under a data set's folder, and finding those that a list names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from raybat.data.media.kinds import is_image, is_no_sample, is_video
from raybat.data.sources import Clip, natural_order
from raybat.errors import RaybatError
from raybat.storage import File, Location

_MASK_FOLDER = re.compile(r"(?:^|/)(?:(?:target_)?masks?|landmarks?)/", re.IGNORECASE)
_MASK_NAME = re.compile(r"(.+)[ _.-]mask(\.\w+)", re.IGNORECASE)


def _folded(path: str) -> str:
    return unicodedata.normalize("NFC", path).lower()


@dataclass
class Tree:
    """The files below `root`. Where the source was a list, `label_file` names it, and it alone says what belongs."""

    root: Location
    label_file: str | None = None
    notes: list[str] = field(default_factory=list)  # what the layouts passed over, and the user should know
    _looked_up: dict[str, File] = field(default_factory=dict)

    @staticmethod
    def scan(source: Location) -> "Tree":
        if not source.exists():
            raise RaybatError(f"{source} does not exist.")
        if not source.is_file():
            return Tree(source)
        if not source.name.lower().endswith((".csv", ".tsv", ".json")):
            raise RaybatError(f"{source} is not a data set. Give a folder, or a CSV or JSON file of labels.")
        # DeepfakeBench keeps its lists in a folder beside the data.
        root = source.parent.parent if source.parent.name.lower() == "dataset_json" else source.parent
        return Tree(root, source.uri[len(root.uri) :].lstrip("/"))

    @cached_property
    def files(self) -> dict[str, File]:
        """Listed only when asked for: a CSV may lie in a home folder, far from the files that it names."""
        files = {file.path: file for file in self.root.walk()}
        for path in files:
            if not path.isascii() and re.search("[\udc80-\udcff]", path) and not is_no_sample(path):
                raise RaybatError(f"The name {path!a} under {self.root} is not valid UTF-8. Rename the file.")
        return files

    def file(self, path: str) -> File:
        return self._looked_up.get(path) or self.files[path]

    @cached_property
    def media(self) -> list[str]:
        """The videos and images, without masks."""
        return [path for path in self.files if (is_image(path) or is_video(path)) and not self.is_mask(path)]

    def is_mask(self, path: str) -> bool:
        """In a folder of masks or landmarks, or called NAME_mask beside NAME."""
        if "mask" not in path.lower() and "landmark" not in path.lower():
            return False
        beside = _MASK_NAME.fullmatch(path)
        twins = [beside[1] + suffix for suffix in (beside[2], ".jpg", ".jpeg", ".png")] if beside else []
        return bool(_MASK_FOLDER.search(path)) or any(twin in self.files for twin in twins)

    @cached_property
    def image_folders(self) -> dict[str, Clip]:
        """Each folder's images, in their natural order."""
        folders = defaultdict(list)
        for path in filter(is_image, self.media):
            folders[path.rpartition("/")[0]].append(path)
        return {path: Clip(path, tuple(sorted(files, key=natural_order))) for path, files in folders.items()}

    @cached_property
    def _other_files(self) -> list[str]:
        return [path for path in self.files if is_no_sample(path)]

    def label_files(self, pattern: str, depth: int | None = None) -> list[str]:
        """The files whose name matches, in any letter case; only the named one, if the source was a list."""
        paths = [self.label_file] if self.label_file else self._other_files
        near = (path for path in paths if depth is None or path.count("/") <= depth)
        return [path for path in near if re.fullmatch(pattern, path.rpartition("/")[2], re.IGNORECASE)]

    def clip_at(self, path: str) -> Clip:
        """The file or the folder of images at a relative or absolute path. A missing one has no files."""
        exact = self._exactly_at(path)
        if exact.files:
            return exact
        path = self._any_case.get(_folded(exact.path), exact.path)
        return self.image_folders.get(path) or Clip(path, (path,) if path in self.files else ())

    def _exactly_at(self, path: str) -> Clip:
        if not self.label_file and path in self.files:
            return Clip.of_file(path)
        if self.root.remote:
            return Clip(os.path.normpath(path), ())
        path = os.path.relpath(os.path.join(self.root.uri, path), self.root.uri)
        place = self.root / path
        if place.is_file():
            stat = os.stat(place.uri)
            self._looked_up[path] = File(path, stat.st_size, stat.st_mtime_ns)
            return Clip.of_file(path)
        names = filter(is_image, place.names()) if place.is_folder() else []
        frames = [self._exactly_at(f"{path}/{name}") for name in names if not name.startswith(".")]
        return Clip(path, tuple(sorted((frame.path for frame in frames if frame.files), key=natural_order)))

    @cached_property
    def _any_case(self) -> dict[str, str]:
        """A list from Windows or macOS need not match the names on disk in case or in how accents are coded."""
        return {_folded(path): path for path in (*self.media, *self.image_folders)}

    def clips_listed(self, label_file: str, listed: Sequence[str]) -> list[Clip]:
        """What a list's paths name. They start at its folder, unless none is there, as when it came from elsewhere."""
        clips = [self.clip_at(os.path.join(os.path.dirname(label_file), path)) for path in listed]
        if any(clip.files for clip in clips):
            return clips
        by_ending: dict[str, list[str]] = defaultdict(list)
        for folded, path in self._any_case.items():
            for ending in endings_of(folded):
                by_ending[ending].append(path)
        for number, path in enumerate(listed):
            # One of the two paths must be the whole ending of the other, since names recur from folder to folder.
            endings = endings_of(_folded(path))
            within = (self._any_case[ending] for ending in endings if ending in self._any_case)
            found = by_ending.get(endings[0]) or list(islice(within, 1))
            if len(found) > 1:
                raise RaybatError(f"{self.root / label_file} lists {path}, which could be {found[0]} or {found[1]}.")
            clips[number] = self.clip_at(found[0]) if found else clips[number]
        return clips


def endings_of(path: str) -> list[str]:
    """a/b/c, b/c and c."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
