"""DeepfakeBench's JSON lists, in whose form DF40's come too."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from raybat.data.csv_files import clean_path
from raybat.data.layouts import names
from raybat.data.layouts.dfdc import lower_keys
from raybat.data.layouts.tree import Tree, endings_of
from raybat.data.layouts.words import DFD_METHOD, FACEFORENSICS_METHODS, mentions_class, split_named
from raybat.data.sources import Clip, Source, natural_order, stem_of
from raybat.errors import RaybatError

LAYOUT = "DeepfakeBench list"
_METHODS = dict(
    zip(("ff-df", "ff-f2f", "ff-fs", "ff-nt", "ff-fh", "dfd_fake"), (*FACEFORENSICS_METHODS, DFD_METHOD), strict=True)
)
_CLASS_NAME = re.compile(r"(?:(.*)[ _-])?(real|fake)([a-z]?)", re.IGNORECASE)


class _Entry(NamedTuple):
    keys: tuple[str, ...]  # data set, class, split, perhaps compression, name
    frames: list[str]

    @property
    def folder(self) -> str:
        return self.frames[0].rpartition("/")[0] if self.frames else "/".join([self.keys[1], *self.keys[3:]])


def _entries(node: object, keys: tuple[str, ...] = ()) -> Iterator[_Entry]:
    if isinstance(frames := lower_keys(node).get("frames"), list) and len(keys) >= 4:
        yield _Entry(keys, [clean_path(str(frame)) for frame in frames])
    elif isinstance(node, dict) and len(keys) < 6:
        for key, child in node.items():
            yield from _entries(child, (*keys, key))


def _class_of(name: str, file: object) -> tuple[int, str]:
    """The label and the manipulation. Only the last word counts: one of DF40's methods is called whichisreal."""
    if name.lower() in _METHODS:
        return 1, _METHODS[name.lower()]
    found = _CLASS_NAME.fullmatch(name)
    if found and not re.search(r"(?i)(^|[ _-])no[nt]?$", found[1] or ""):
        if found[2].lower() == "fake":
            return 1, name if found[3] else found[1] or ""
        if not found[3]:
            return 0, ""
    if mentions_class(name):
        raise RaybatError(f"{file}: the class '{name}' is not plainly real or fake. End its name in _Real or _Fake.")
    return 1, name


def read_deepfakebench(tree: Tree, taken: set[str]) -> Iterator[Source]:
    candidates = tree.label_files(r".*\.json", depth=1)
    lists = {
        path: entries
        for path in candidates
        if tree.image_folders and (entries := list(_entries((tree.root / path).read_json())))
    }
    if len(lists) > 1:
        raise RaybatError(f"{tree.root} holds several lists: {', '.join(lists)}. Give one of them as the source.")
    taken.update(lists)
    for path, entries in lists.items():
        yield from _sources(tree, path, entries)


def _sources(tree: Tree, path: str, entries: list[_Entry]) -> Iterator[Source]:
    by_ending = defaultdict(list)
    for folder in tree.image_folders.values():
        for ending in endings_of(folder.path.lower()):
            by_ending[ending].append(folder)
    files_in: dict[str, dict[str, str]] = {}
    sharing = Counter(folder for folder, _ in {(entry.folder, entry.keys[-1]) for entry in entries})
    for entry in entries:
        dataset, class_name, split, *compression, _ = entry.keys
        label, manipulation = _class_of(class_name, tree.root / path)
        if not split_named(split):
            raise RaybatError(f"{tree.root / path}: the split '{split}' is not train, val or test.")
        # Its paths start at another root. The shared ending must be the whole of one of the two paths, since 000_003
        # alone recurs in every method.
        endings = endings_of(entry.folder.lower())
        found = [own for end in endings for own in by_ending.get(end, []) if end in (endings[0], own.path.lower())]
        clip = Clip(entry.folder, ())
        if found:
            if found[0].path not in files_in:
                files_in[found[0].path] = {file.rpartition("/")[2].lower(): file for file in found[0].files}
            present = files_in[found[0].path]
            wanted = {frame.rpartition("/")[2].lower() for frame in entry.frames} & present.keys()
            files = tuple(sorted((present[name] for name in wanted), key=natural_order))
            clip = Clip(found[0].path, files) if files else clip
        if sharing[entry.folder] > 1:  # a list of stills has an entry for each
            clip = Clip(clip.files[0] if clip.files else next(iter(entry.frames), clip.path), clip.files)
        origin = next(filter(None, (family(stem_of(clip.path)) for family in names.FAMILIES)), None)
        if sharing[entry.folder] > 1:
            origin = names.Origin((), ())
        links, identities, _ = origin or names.by_video(dataset.lower().partition("-")[0], stem_of(clip.path))
        yield Source(
            clip,
            label,
            LAYOUT,
            manipulation,
            links,
            identities,
            split_named(split),
            "".join(compression).lower(),
            settled=True,
            skipped="" if clip.files else f"listed in {path}, but {'missing' if entry.frames else 'with no frames'}",
        )
