"""Sources from the folders that files lie in, and what those folders add to the sources of a list."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from raybat.data.layouts import names
from raybat.data.layouts.folders import DF40, FFIW, FolderFacts, Folders
from raybat.data.layouts.tree import Tree
from raybat.data.layouts.words import (
    CELEB_DF,
    CONTAINERS,
    DEEPER_FORENSICS,
    DFD_METHOD,
    FACEFORENSICS_METHODS,
    FAKE_AV_CELEB,
    FOLDERS,
    meaning_of,
)
from raybat.data.sources import FAKE, REAL, UNLABELLED, Clip, Source
from raybat.errors import RaybatError

_KNOWN_METHODS = {*FACEFORENSICS_METHODS, DFD_METHOD}
# Where this many subfolders are in both real/ and fake/, they are people or scenes and not methods.
MIRRORED_NAMES = 8
TRACKS = 3  # faces in a video, on average at the most


def from_folders(tree: Tree, folders: Folders, paths: Iterable[str]) -> tuple[list[Source], list[Source]]:
    """The videos, and each folder's images as one source. Those that no folder labels are UNLABELLED."""
    videos, images = [], defaultdict(set)
    for clip in map(Clip.of_file, paths):
        if clip.is_still:
            images[clip.folder].add(clip.path)
        else:
            videos.append(_source(clip, folders[clip.folder]))
    piles = [
        _source(Clip(folder, tuple(file for file in tree.image_folders[folder].files if file in own)), folders[folder])
        for folder, own in images.items()
    ]
    return videos, piles


def _source(clip: Clip, facts: FolderFacts) -> Source:
    label = UNLABELLED if facts.label is None else facts.label
    layout = facts.layout or FOLDERS
    return Source(clip, label, layout, split=facts.split, compression=facts.compression, every_face=layout == FFIW)


def folder_of(source: Source) -> str:
    """The folder that holds the source's files, or would if they were there."""
    return source.clip.files[0].rpartition("/")[0] if source.clip.files else source.clip.folder


def check_against_folders(tree: Tree, folders: Folders, listed: Sequence[Source]) -> None:
    """Refuse a list that contradicts its own folders. Where it is silent, the folders give split and compression."""
    facts = [folders[folder_of(source)] for source in listed]
    folders_hold_a_test_split = len({own.split == "test" for own in facts}) == 2
    for source, own in zip(listed, facts, strict=True):
        if source.label == UNLABELLED and not source.skipped and own.label is not None:
            source.label = own.label
        if source.label == UNLABELLED:
            continue
        if own.label not in (None, source.label) and (own.plain_label or own.layout not in ("", DF40)):
            said, lies = ((REAL, FAKE)[label] for label in (source.label, 1 - source.label))
            raise RaybatError(
                f"The {source.layout} calls {tree.root / source.clip.path} {said}, but it lies in a folder of {lies} "
                "files. In a list, 1 is fake and 0 is real: write the words, or correct the list."
            )
        if folders_hold_a_test_split and own.split == "test" and source.split in ("train", "val"):
            raise RaybatError(
                f"The {source.layout} puts {tree.root / source.clip.path} in the {source.split} split, but it lies in "
                "a test folder. Correct the list, or move the file."
            )
        source.split = source.split or own.split
        source.compression = source.compression or own.compression


def name_manipulations(folders: Folders, sources: Sequence[Source]) -> None:
    """Take each fake's method from its folders, and link the sources that share a person's or a video's folder."""
    facts = {folder: folders[folder] for folder in {source.clip.folder for source in sources}}
    everywhere = set.intersection(*({*own.above, *own.below} for own in facts.values())) if facts else set()
    inside: dict[int, set[str]] = defaultdict(set)
    for folder, label in {(source.clip.folder, source.label) for source in sources}:
        inside[label].update(facts[folder].below)
    mirrored = inside[0] & inside[1] - _KNOWN_METHODS
    people = mirrored if len(mirrored) >= MIRRORED_NAMES else set()
    tracked = Counter(facts[source.clip.folder].below[-1:] for source in sources if _is_track(source))
    if len(tracked) >= MIRRORED_NAMES and tracked.total() <= TRACKS * len(tracked):
        people |= {name for below in tracked for name in below} - _KNOWN_METHODS
    for source in sources:
        own = facts[source.clip.folder]
        if not source.label:
            source.manipulation = REAL
        elif not source.manipulation:
            source.manipulation = _method(own, everywhere, people) or FAKE
        parent = source.clip.folder.rpartition("/")[2]
        if _is_track(source) and (parent in people or names.is_one_person_or_video(parent)):
            source.video_name = parent.lower()
            continue
        for name in (*own.above, *own.below):
            # Large sets of stills come in numbered folders that mean nothing.
            if name in people or (names.is_one_person_or_video(name) and not (name.isdigit() and source.clip.is_still)):
                source.links += (names.link_in_split(name.lower(), source.split),)


def _is_track(source: Source) -> bool:
    """As talk/0/, the frames of one of its faces."""
    return source.clip.is_frames and len(source.clip.stem) <= 2 and source.clip.stem.isdigit()


def _method(facts: FolderFacts, everywhere: set[str], people: set[str]) -> str | None:
    def methods(folders: Sequence[str]) -> list[str]:
        return [name for name in folders if name not in people and not names.is_one_person_or_video(name)]

    below, above = methods(facts.below), [name for name in methods(facts.above) if name not in everywhere]
    if facts.layout == CELEB_DF:  # Celeb-DF++ has the kind of forgery, and then the method
        return below[-1] if below else CELEB_DF
    if facts.layout in (DEEPER_FORENSICS, FAKE_AV_CELEB):
        return facts.layout
    if facts.layout == FFIW:
        return "FFIW"
    if facts.layout == DF40:
        return next(iter([*facts.above, *facts.below]), None)
    # A folder that holds everything is the data set's name, unless only a method could be called so.
    known = [name for name in facts.above if name in _KNOWN_METHODS and name != "Deepfakes"]
    return next(iter([*(name for name in below if name not in everywhere), *above, *known, *below]), None)


def skip_twins(sources: Sequence[Source]) -> None:
    """Where a video lies beside a folder of its own frames, only one of the two is read.

    Frames are already cut, and serve if every class has them. Frames for one class alone would give its label away.
    """
    frames = {_twin_key(source): source for source in sources if source.clip.is_frames and source.clip.files}
    videos = [source for source in sources if frames and not source.clip.is_frames and not source.clip.is_still]
    twins = [(video, frames[key]) for video in videos if (key := _twin_key(video)) in frames]
    with_frames = Counter(video.clip.folder for video, _ in twins)
    frames_serve = all(2 * with_frames[folder] >= n for folder, n in Counter(v.clip.folder for v in videos).items())
    for video, folder in twins:
        used, other = (folder, video) if frames_serve else (video, folder)
        other.label, other.skipped = UNLABELLED, f"{TWIN}: {used.clip.path}"


TWIN = "is read in another form"


def _twin_key(source: Source) -> tuple[object, ...]:
    folders = [name for name in source.clip.folder.lower().split("/") if name not in CONTAINERS]
    return source.label, source.clip.stem, *folders


def splits_in_file_names(sources: Sequence[Source]) -> None:
    """train_001.png beside test_001.png, where nothing else gives a split and nearly every name does."""
    if not sources or any(source.split for source in sources):
        return
    probes = list(_named_splits(sources[:: max(1, len(sources) // 200)]))
    if len(set(probes) - {None}) > 1 and probes.count(None) <= 0.1 * len(probes):
        for source, split in zip(sources, _named_splits(sources), strict=True):
            source.split = split


def _named_splits(sources: Sequence[Source]) -> Iterator[str | None]:
    return (meaning_of(re.sub(r"\d+", "", source.clip.stem)).split for source in sources)
