"""What the folders above a file say of it. One reading serves every layout, in any order of the levels.

A name is read beside the rest of the tree: `deepfakes/` is no class where it holds `real/`, and `my_test/` is a split
only where it is not the one folder that holds everything.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from raybat.data.layouts.words import (
    DEEPER_FORENSICS,
    FACEFORENSICS,
    Meaning,
    meaning_of,
    mentions_class,
)
from raybat.errors import RaybatError
from raybat.storage import Location

DF40, FFIW = "DF40", "FFIW10K"
_DF40_FOLDER = re.compile(r"df40(?:[ _-](train|test))?", re.IGNORECASE)


@dataclass(frozen=True)
class FolderFacts:
    """What one folder's whole path says."""

    label: int | None = None
    plain_label: bool = False
    split: str | None = None
    plain_split: bool = False
    compression: str = ""
    layout: str = ""
    above: tuple[str, ...] = ()  # the unexplained names outside the class's folder, outermost first
    below: tuple[str, ...] = ()  # and those inside it


def _parent(folder: str) -> str:
    return folder.rpartition("/")[0]


def _name(folder: str) -> str:
    return folder.rpartition("/")[2]


class Folders:
    """`folders[path]` is what the folder at that relative path says, with all the folders above it."""

    def __init__(self, root: Location, folders: Iterable[str]) -> None:
        self._root = root
        self._children: dict[str, set[str]] = defaultdict(set)
        for folder in folders:
            while folder and _name(folder) not in self._children[_parent(folder)]:
                self._children[_parent(folder)].add(_name(folder))
                folder = _parent(folder)
        self._lower_children = {parent: set(map(str.lower, names)) for parent, names in self._children.items()}
        self._classes_inside: dict[str, set[int]] = defaultdict(set)
        self._qualified_fakes = False
        self._with_compression: Counter[str] = Counter()
        self._splits_of: dict[str, set[str | None]] = defaultdict(set)  # by what else their names say
        for parent, names in self._children.items():
            for meaning in map(meaning_of, names):
                self._note_class(parent, meaning)
                self._with_compression[parent] += bool(meaning.compression)
                self._splits_of[meaning.rest].add(meaning.split)
        self._level_of_splits = {parent for parent, names in self._children.items() if _mostly_splits(names)}
        self._paths = {"": self._own_name()}

    def _note_class(self, folder: str, meaning: Meaning) -> None:
        if meaning.label is None:
            return
        self._qualified_fakes |= bool(meaning.label and meaning.rest and not meaning.layout)
        while folder and meaning.label not in self._classes_inside[folder]:
            self._classes_inside[folder].add(meaning.label)
            folder = _parent(folder)

    def _own_name(self) -> FolderFacts:
        """The source's own name gives no label and no split, unless it is a folder of DF40's, which has no other."""
        compression = meaning_of(self._root.name).compression.replace("raw", "")
        if _DF40_FOLDER.fullmatch(self._root.name):
            return FolderFacts(label=1, layout=DF40)
        return FolderFacts(compression=compression)

    def __getitem__(self, folder: str) -> FolderFacts:
        if folder not in self._paths:
            self._paths[folder] = self._read(folder, self[_parent(folder)])
        return self._paths[folder]

    def _read(self, folder: str, outer: FolderFacts) -> FolderFacts:
        own = self._meaning(folder, outer)
        label, above, below = outer.label, outer.above, outer.below
        rest = (own.rest,) if own.rest else ()
        if own.label is not None and (own.plain_label or not outer.plain_label) and own.label != label:
            label, above, below = own.label, above + below, rest
        elif label is None:
            above += rest
        else:
            below += rest
        plain_split = bool(own.split and not own.rest)
        takes_split = plain_split or (own.split and not outer.plain_split)
        return FolderFacts(
            label=label,
            plain_label=outer.plain_label or own.plain_label,
            split=own.split if takes_split else outer.split,
            plain_split=outer.plain_split or plain_split,
            compression=own.compression or outer.compression,
            layout=own.layout if own.layout and outer.layout in ("", FACEFORENSICS) else outer.layout,
            above=above,
            below=below,
        )

    def _meaning(self, folder: str, outer: FolderFacts) -> Meaning:
        """The name's meaning, less whatever the rest of the tree speaks against."""
        name, siblings = _name(folder), self._children[_parent(folder)]
        if name == "..":
            return Meaning()
        if public := self._public_meaning(folder, outer):
            return public
        meaning = meaning_of(name)
        inside = self._classes_inside.get(folder, set())
        if meaning.compression and meaning.rest and (meaning.compression == "raw" or self._is_among_videos(folder)):
            meaning = meaning._replace(compression="", rest=name)
        if outer.plain_label and meaning.label == 1 - (outer.label or 0) and not (meaning.rest or meaning.layout):
            raise RaybatError(f"{self._root / folder} lies in both a real and a fake folder. Move or rename it.")
        if meaning.split and meaning.rest:
            divides = len(siblings) > 1 and (inside or _parent(folder) in self._level_of_splits)
            divides = divides or len(self._splits_of[meaning.rest] - {None}) > 1
            meaning = meaning if divides else meaning._replace(split=None, rest=name)
        if outer.plain_label and meaning.layout == FACEFORENSICS:  # fake/Deepfakes is the user's own arrangement
            return Meaning(rest=meaning.rest)
        if meaning.label is None or meaning.plain_label:
            return meaning
        if 1 - meaning.label in inside:
            return meaning._replace(label=None, layout="")
        if outer.label is not None and meaning.rest and not meaning.layout:  # a method or a video, as fake/real_esrgan
            return meaning._replace(label=None, rest=name)
        if meaning.label == 0 and meaning.rest and not self._qualified_fakes:  # ffhq_real only beside some gan_fake
            return meaning._replace(label=None, rest=name)
        return meaning

    def _is_among_videos(self, folder: str) -> bool:
        """A last folder, among many whose names give no compression."""
        siblings = self._children[_parent(folder)]
        return folder not in self._children and 2 * self._with_compression[_parent(folder)] < len(siblings)

    def _public_meaning(self, folder: str, outer: FolderFacts) -> Meaning | None:
        """The folders of public data sets whose names mean something only in their place."""
        name, siblings = _name(folder).lower(), self._lower_children[_parent(folder)]
        inner = self._lower_children.get(folder, set())
        if (found := _DF40_FOLDER.fullmatch(name)) and outer.label is None:
            alone = sum(bool(_DF40_FOLDER.fullmatch(sibling)) for sibling in siblings) == 1
            return Meaning(1, split=None if alone else found[1] or "test", layout=DF40)
        if outer.layout == DF40 and not outer.below and not meaning_of(name).layout and not meaning_of(name).split:
            return Meaning(rest=_name(folder))  # a method, whatever words are in its name
        if name in ("source", "target") and {"source", "target"} <= siblings and inner and inner <= {"train", "val"}:
            return Meaning(int(name == "target"), layout=FFIW)
        if name in ("ai", "nature") and {"ai", "nature"} <= siblings and outer.label is None:  # GenImage
            return Meaning(int(name == "ai"))
        if outer.layout == FFIW and name == "val":
            return Meaning(split="test")
        if name == "manipulated_videos" and not siblings.isdisjoint({"source_videos", "lists", "original_sequences"}):
            return Meaning(1, layout=DEEPER_FORENSICS)
        if name == "manipulated_videos" and any(child.startswith(("end_to_end", "reenact")) for child in inner):
            return Meaning(1, layout=DEEPER_FORENSICS)
        return None

    def check_no_doubtful_class(self, folder: str) -> None:
        """Refuse an unlabelled folder whose name hints at a class, as `not_real` and `realistic` do."""
        while folder:
            if mentions_class(_name(folder)) and folder not in self._above_labelled:
                raise RaybatError(
                    f"The name of {self._root / folder} contains 'real' or 'fake', but does not plainly say which it "
                    "holds. Put it inside real/ or fake/, or give a list of paths and labels."
                )
            folder = _parent(folder)

    @cached_property
    def _above_labelled(self) -> set[str]:
        above = set()
        for folder in [path for path, facts in self._paths.items() if facts.label is not None]:
            while (folder := _parent(folder)) and folder not in above:
                above.add(folder)
        return above


def _mostly_splits(names: set[str]) -> bool:
    splits = [split for name in names if (split := meaning_of(name).split)]
    return len(set(splits)) > 1 and 2 * len(splits) >= len(names)
