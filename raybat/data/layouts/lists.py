"""CSV files of paths and labels: the user's own, Kaggle's, Hugging Face's, and Deepfake-Eval-2024's."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from raybat.data.csv_files import Row, clean_path, csv_rows
from raybat.data.layouts.tree import Tree
from raybat.data.layouts.words import meaning_of, parse_label, split_named
from raybat.data.media.kinds import UNKNOWN_KIND, is_image, is_video
from raybat.data.sources import UNLABELLED, Clip, Source, natural_order, stem_of
from raybat.errors import RaybatError

# What each column can be called, the likelier names first. Kaggle's 140k lists have `label_str`, and there 1 is real.
_COLUMNS = {
    "path": (
        *("path", "filename", "file", "file_name", "filepath", "file_path"),
        *("image_path", "img_path", "frame_path", "video_path", "image", "video"),
    ),
    "label": ("label_str", "label", "is_fake", "is_real", "video_ground_truth", "ground_truth", "class", "target"),
    "split": ("split", "is_test", "is_train"),
    "group": ("group", "group_id"),
    "identity": ("identity", "identities", "identity_id", "person", "person_id", "subject", "subject_id"),
    "dataset": ("dataset", "data_set"),
    "manipulation": ("manipulation", "method"),
    "compression": ("compression",),
    "video": ("video", "video_id", "video_name", "clip", "clip_id"),
}
_SAYS_WHAT_ONE_IS = {"label": 1, "is_fake": 1, "is_real": 0}
_KEYS = ("group", "identity", "video", "manipulation", "compression")
_NO_VALUE = {"na", "n/a", "#n/a", "nan", "none", "null", "-"}
_YES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
Columns = dict[str, str]  # from what a column holds to its name in one file


def read_lists(tree: Tree, taken: set[str]) -> Iterator[Source]:
    """The sources of every list near the top of the tree, but for the `taken` files, which other layouts have read."""
    paths = [path for path in tree.label_files(r".*\.[ct]sv", depth=2) if path not in taken]
    lists = {path: rows for path in paths if (rows := _rows_if_a_list(tree, path))}
    columns = {path: _columns(tree, path, [row for _, row in rows]) for path, rows in lists.items()}
    dividing = [path for path in lists if "split" in columns[path] and not _split_of_list(path)]
    if len(dividing) > 1 and len({os.path.dirname(path) for path in dividing}) < len(dividing):
        raise RaybatError(f"{tree.root} holds several lists: {', '.join(dividing)}. Give one of them as the source.")
    for path, rows in lists.items():
        yield from _sources(tree, path, rows, columns[path])


def _rows_if_a_list(tree: Tree, path: str) -> list[tuple[str, Row]]:
    """Any other table is passed over, with a note. The one that was named as the source must be a list."""
    first: Row = {}
    problem = ""
    try:
        first = next(csv_rows(tree.root / path), ("", {}))[1]
    except RaybatError as error:
        if tree.label_file or "/" not in path:
            raise
        problem = str(error)
    has = {role for role, names in _COLUMNS.items() if not first.keys().isdisjoint(names)}
    divides = _split_of_list(path) or any(map(split_named, first.values()))
    if "path" in has and ("label" in has or divides):
        return list(csv_rows(tree.root / path))
    problem = problem or (
        f"{tree.root / path} needs a first row that names the columns path and label (or, for DFDC's crops, "
        f"videoname, label and original). Found: {', '.join(sorted(first))[:200] or 'no rows'}."
    )
    if tree.label_file:
        raise RaybatError(problem)
    tree.notes.append(f"Not read as a list: {problem}")
    return []


def _split_of_list(path: str) -> str | None:
    """As in train.csv and test_labels.csv."""
    return meaning_of(os.path.splitext(os.path.basename(path))[0]).split


def _columns(tree: Tree, path: str, rows: list[Row]) -> Columns:
    columns: Columns = {}
    for role, names in _COLUMNS.items():
        if name := next((name for name in names if name in rows[0] and name not in columns.values()), None):
            columns[role] = name
    # A column of any name is the split if its cells are, and a column called `dataset` too.
    spare = [name for name in rows[0] if name not in columns.values() or name == columns.get("dataset")]
    splits = [name for name in spare if _holds_splits({row[name] for row in rows})]
    if "split" not in columns and splits:
        if len(splits) > 1:
            raise RaybatError(f"{tree.root / path}: {' and '.join(splits)} both hold splits. Call one of them split.")
        columns = {role: name for role, name in columns.items() if name != splits[0]} | {"split": splits[0]}
    if unread := [name for name in rows[0] if name and name not in columns.values()]:
        tree.notes.append(f"Columns of {path} that are not read: {', '.join(unread)}.")
    return columns


def _holds_splits(cells: set[str]) -> bool:
    """Half is enough, so that a slip in one row is an error and not a reason to pass over the column."""
    cells = cells - {""}
    return 0 < len(cells) <= 20 and 2 * sum(bool(split_named(cell)) for cell in cells) >= len(cells)


def _sources(tree: Tree, path: str, rows: list[tuple[str, Row]], columns: Columns) -> Iterator[Source]:
    for where, row in rows:
        if not row[columns["path"]]:
            raise RaybatError(f"{where}: the path is empty.")
    listed = [clean_path(row[columns["path"]]) for _, row in rows]
    clips, layout = tree.clips_listed(path, listed), f"list {path}"
    if not any(clip.files for clip in clips) and ("split" in columns or _split_of_list(path)):
        raise RaybatError(f"{tree.root / path} gives splits, but none of its files is there, such as {listed[0]}.")
    _check_which_class_is_one(rows, columns)
    frames: dict[tuple[object, ...], list[Source]] = defaultdict(list)
    for clip, (where, row) in zip(clips, rows, strict=True):
        cells = {role: _key(row[column]) if role in _KEYS else row[column] for role, column in columns.items()}
        people = tuple(f"person:{one.strip().lower()}" for one in cells.get("identity", "").split("+") if one.strip())
        group = (f"group:{cells['group'].lower()}",) if cells.get("group") else ()
        source = Source(
            clip,
            _label(cells.get("label"), columns.get("label", ""), where),
            layout,
            cells.get("manipulation", ""),
            links=group + people,
            identities=people,
            split=_split(cells.get("split", ""), columns.get("split", ""), where) or _split_of_list(path),
            compression=cells.get("compression", "").lower(),
            collection=cells.get("dataset", ""),
        )
        if not source.clip.files:
            source.skipped = f"listed in {path}, but missing"
        elif source.label == UNLABELLED and "label" in cells:
            source.skipped = f"is neither real nor fake in {path}"
        elif not (is_image(source.clip.files[0]) or is_video(source.clip.files[0])):
            source.skipped = UNKNOWN_KIND
        if cells.get("video") and not source.skipped and source.clip.is_still:
            frames[cells["video"], source.label, source.manipulation, source.split, source.compression].append(source)
        else:
            yield source
    for (video, *_), own in frames.items():
        files = tuple(sorted((source.clip.path for source in own), key=natural_order))
        link = f"video:{own[0].collection}:{video}".lower()
        yield replace(own[0], clip=Clip(files[0], files), links=(*own[0].links, link), settled=True)


def _key(cell: str) -> str:
    """As R and pandas write a column that has gaps: NA for a gap, and 3.0 for 3."""
    return "" if cell.lower() in _NO_VALUE else re.sub(r"^(\d+)[.,]0$", r"\1", cell)


def _check_which_class_is_one(rows: list[tuple[str, Row]], columns: Columns) -> None:
    """Many lists have 1 for real. Refuse numbers that the words in another column contradict."""
    numbered = [(where, row) for where, row in rows[:: 1 + len(rows) // 500] if row.get("label", "")[:1].isdigit()]
    labels = [parse_label(row["label"], where) for where, row in numbered if columns.get("label") == "label"]
    for column in rows[0][1].keys() - {"label"} if labels else ():
        hints = [_class_in(row[column], column == columns.get("manipulation")) for _, row in numbered]
        against = [number for number, hint in enumerate(hints) if hint == 1 - labels[number]]
        says_both = {0, 1} <= set(hints)
        if says_both and len(against) > sum(hint == label for hint, label in zip(hints, labels, strict=True)):
            where, row = numbered[against[0]]
            raise RaybatError(
                f"{where}: the label {row['label']} contradicts '{row[column]}' in the column {column}. "
                "In a list, 1 is fake and 0 is real: write the words, or correct the list."
            )


def _class_in(cell: str, is_manipulation: bool) -> int | None:
    label = meaning_of(stem_of(clean_path(cell))).label
    return int(bool(_key(cell))) if label is None and is_manipulation else label


def _label(cell: str | None, column: str, where: str) -> int:
    """UNLABELLED leaves it to the folders, where the list has no such column."""
    if cell is None:
        return UNLABELLED
    if column in ("is_fake", "is_real") and cell.lower() in _YES:
        return int(_YES[cell.lower()] == (column == "is_fake"))
    if column in _SAYS_WHAT_ONE_IS:
        return parse_label(cell, where, _SAYS_WHAT_ONE_IS[column])
    if cell[:1].isdigit():
        raise RaybatError(f"{where}: is 1 real or fake in '{column}'? Call that column label, with 1 for fake.")
    if column == "video_ground_truth":  # Deepfake-Eval-2024 has other words for what its annotators could not decide
        with suppress(RaybatError):
            return parse_label(cell, where)
        return UNLABELLED
    return parse_label(cell, where)


def _split(cell: str, column: str, where: str) -> str | None:
    if column in ("is_test", "is_train") and cell.lower() in _YES:
        return "test" if _YES[cell.lower()] == (column == "is_test") else "train"
    if cell and not split_named(cell):
        raise RaybatError(f"{where}: the split '{cell[:50]}' is not train, val or test.")
    return split_named(cell) if cell else None
