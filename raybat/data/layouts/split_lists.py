"""Files that give the splits of videos which have their labels from elsewhere."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence

from raybat.data.csv_files import clean_path, read_text
from raybat.data.layouts import names
from raybat.data.layouts.dfdc import lower_keys
from raybat.data.layouts.tree import Tree
from raybat.data.layouts.words import CELEB_DF, DFD, EVALUATION, FOLDERS, meaning_of, parse_label, split_named
from raybat.data.sources import REAL, SPLITS, Clip, Source, stem_of
from raybat.errors import RaybatError
from raybat.storage import Location

_LIST_SUFFIXES = (".json", ".txt", ".lst", ".list")
_UNREAD_LISTS = r".*\.(jsonl|xlsx?|ods|parquet|pkl|pickle|npy|ya?ml)"


def _lists_among(files: Sequence[str]) -> dict[str, str]:
    named = {split_named(os.path.splitext(name)[0]): name for name in files if name.lower().endswith(_LIST_SUFFIXES)}
    if EVALUATION in named:
        named.setdefault("val" if "test" in named else "test", named[EVALUATION])
    return {split: named[split] for split in SPLITS if split in named}


def read_split_lists(folder: Location) -> dict[str, str]:
    """Each name in `train`, `val` and `test`, with its split. JSON holds names or pairs of them; text a name a line."""
    files = _lists_among(folder.names())
    if "test" not in files:
        raise RaybatError(f"--splits {folder}: expected a folder with train, val and test, as .json or .txt.")
    contents = {}
    for split, name in files.items():
        file = folder / name
        contents[split] = file.read_json() if name.lower().endswith(".json") else read_text(file).splitlines()
    return _by_name(contents, folder)


def _by_name(contents: Mapping[str, object], place: Location) -> dict[str, str]:
    lists = {}
    for split in (split for split in SPLITS if split in contents):  # of two lists, the later wins
        if not isinstance(entries := contents[split], list):
            raise RaybatError(f"{place}: the {split} split must be a list of ids, or of pairs of ids.")
        for entry in entries:
            for one in entry if isinstance(entry, list) else [entry]:
                if key := f"{one:03d}" if isinstance(one, int) else _listed_key(str(one)):
                    lists[key] = split
    return lists


def _listed_key(line: str) -> str:
    """A path, perhaps with a label before or after it."""
    words = line.split()
    if len(words) > 1 and words[-1].lower() in ("0", "1", "real", "fake"):
        words.pop()
    elif len(words) > 1 and words[0] in ("0", "1"):
        words.pop(0)
    return _key(clean_path(" ".join(words))) if words else ""


def _key(path: str) -> str:
    return path[: path.rfind("/") + 1].lower() + stem_of(path)


def _splits_listed(source: Source, lists: Mapping[str, str]) -> list[str]:
    """By any ending of its own path or of a frame's, or else by the ids in its name."""
    paths = [_key(path).split("/") for path in {source.clip.path, *source.clip.files}]
    endings = ["/".join(parts[start:]) for parts in paths for start in range(len(parts) - source.clip.is_frames)]
    endings.append(source.clip.stem)
    ids = [link.rpartition(":")[2] for link in source.links]
    return [lists[key] for key in endings if key in lists] or [lists[key] for key in ids if key in lists]


def apply_split_lists(sources: Sequence[Source], lists: Mapping[str, str]) -> bool:
    """Give each source its listed split, unless none is listed. With no training list, the rest is split later."""
    lists = dict(lists)
    for key, split in list(lists.items()):  # DeeperForensics lists its fakes, and the reals follow their footage
        if (origin := names.faceforensics(key)) and origin.is_forgery:
            lists.setdefault(key[:3], split)
    found = [_splits_listed(source, lists) for source in sources]
    if not any(found):
        return False
    closed = "train" in lists.values()
    for source, splits in zip(sources, found, strict=True):
        if splits:
            source.split = max(splits, key=SPLITS.index)
        elif source.collection != DFD:
            source.split = None
            source.skipped = source.skipped or ("is in no split list" if closed else "")
    return True


def apply_lists_in_tree(tree: Tree, sources: Sequence[Source]) -> None:
    """Lists that came with the data count where nothing else has given a split."""
    if tree.label_file or any(source.split for source in sources if source.collection != DFD):
        return
    by_folder = defaultdict(list)
    for path in tree.label_files(r".*\.(json|txt|lst|list)", depth=3):
        by_folder[os.path.dirname(path)].append(os.path.basename(path))
    places = [Location.of(tree.root / folder) for folder, files in by_folder.items() if "test" in _lists_among(files)]
    found = {place: read_split_lists(place) for place in places}
    for file in (tree.root / path for path in tree.label_files(r".*split.*\.json", depth=2)):
        contents = {split_named(key) or "": names for key, names in lower_keys(file.read_json()).items()}
        found |= {file: _by_name(contents, file)} if "test" in contents else {}
    if len(found) > 1:
        raise RaybatError(f"There are split lists in {' and '.join(map(str, found))}. Name one folder with --splits.")
    for place, lists in found.items():
        if not apply_split_lists(sources, lists):
            raise RaybatError(f"The split lists in {place} name none of the videos. Correct them, or move them away.")
        tree.notes.append(f"The splits are those listed in {place}.")
    for path in [] if found else tree.label_files(_UNREAD_LISTS, depth=2):
        if split_named(os.path.splitext(os.path.basename(path))[0]) == "test":
            raise RaybatError(f"{tree.root / path} seems to give the test split. Save it as CSV, or move it away.")


def apply_celeb_test_list(tree: Tree, sources: list[Source]) -> None:
    """Versions 1, 2 and ++. In the list, 1 is real."""
    files = tree.label_files(r"list_of_testing_videos\.txt")
    if len(files) > 1:
        raise RaybatError(f"{tree.root} holds {len(files)} versions of Celeb-DF. Prepare each folder by itself.")
    for path in files:
        present = defaultdict(list)
        sorted_by_user = defaultdict(list)
        for source in sources:
            if source.layout == CELEB_DF:
                present[_celeb_key(source.clip)].append(source)
            elif source.layout == FOLDERS:
                for stem in {source.clip.stem, names.without_frame_number(source.clip.stem)}:
                    sorted_by_user[source.label, stem].append(source)
        if not (text := read_text(tree.root / path)).strip():
            raise RaybatError(f"{tree.root / path} is empty.")
        for number, line in enumerate(text.splitlines(), 1):
            if not line.strip():
                continue
            where = f"{tree.root / path}, line {number}"
            label, *rest = line.split(maxsplit=1)
            listed = Clip(clean_path("".join(rest)), ())
            key = _celeb_key(listed)
            if key is None or parse_label(label, where, one_is=0) != meaning_of(key[0]).label:
                raise RaybatError(f"{where}: expected '1 Celeb-real/NAME.mp4' or '0 Celeb-synthesis/NAME.mp4'.")
            is_fake = int(key[0] == "celeb-synthesis")
            if key not in present and (is_fake, listed.stem) in sorted_by_user:
                present[key] = sorted_by_user[is_fake, listed.stem]
            elif key not in present:
                method = (listed.folder.rpartition("/")[2] if len(key) > 2 else CELEB_DF) if is_fake else REAL
                present[key] = [Source(listed, is_fake, CELEB_DF, method, skipped=f"listed in {path}, but missing")]
                sources += present[key]
            for source in present[key]:
                source.split = "test"


def _celeb_key(clip: Clip) -> tuple[str, ...] | None:
    """The class's folder, any method's folders, and the stem. Names recur between the methods of Celeb-DF++."""
    folders = clip.folder.lower().split("/")
    start = next((depth for depth, name in enumerate(folders) if meaning_of(name).layout == CELEB_DF), None)
    if start is None:
        return None
    return folders[start], *(name for name in folders[start + 1 :] if meaning_of(name).rest), clip.stem
