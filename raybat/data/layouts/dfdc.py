"""DFDC and its preview, whose labels are in files beside the videos."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from raybat.data.csv_files import clean_path, csv_rows
from raybat.data.layouts import names
from raybat.data.layouts.tree import Tree
from raybat.data.layouts.words import CONTAINERS, meaning_of, parse_label, split_named
from raybat.data.media.kinds import is_video
from raybat.data.sources import UNLABELLED, Clip, Source, stem_of
from raybat.errors import RaybatError

DFDC, PREVIEW = "DFDC", "DFDC preview"


class _Entry(NamedTuple):
    name: str
    label: int
    original: str
    split: str | None


def lower_keys(entry: object) -> dict[str, Any]:
    return {key.lower(): value for key, value in entry.items()} if isinstance(entry, dict) else {}


def _split(row: dict[str, str], path: str) -> str | None:
    """A user's own, in a column or in the list's name."""
    own = (split for name, cell in row.items() if name != "videoname" and (split := split_named(cell)))
    return next(own, None) or meaning_of(PurePosixPath(path).stem).split


def _entries(tree: Tree, path: str) -> Iterator[_Entry]:
    """Nothing, unless this is one of DFDC's label files."""
    file = tree.root / path
    if path.lower().endswith(".json"):
        for name, raw in lower_keys(file.read_json()).items():
            entry = lower_keys(raw)
            if is_video(name) and ("label" in entry or "is_fake" in entry):
                label = parse_label(entry.get("label", entry.get("is_fake")), f"{file}, {name}")
                yield _Entry(name, label, entry.get("original") or "", "test" if "is_fake" in entry else None)
        return
    in_test = file.parent.name.lower() == "test"
    for where, row in csv_rows(file):
        if {"videoname", "label"} <= row.keys():
            if "original" not in row:
                raise RaybatError(f"{file} has no column 'original', which keeps a fake with its source.")
            yield _Entry(row["videoname"], parse_label(row["label"], where), row["original"], _split(row, path))
        elif in_test and row.keys() - {""} == {"filename", "label"} and is_video(row["filename"]):
            yield _Entry(row["filename"], parse_label(row["label"], where), "", "test")
        else:
            return


def _tables_of_crops(tree: Tree) -> list[str]:
    """Kaggle's table under any name."""
    tables = tree.label_files(r".*\.csv", depth=1)
    return [path for path in tables if b"videoname" in (tree.root / path).read_bytes().partition(b"\n")[0].lower()]


def _clips_by_place(tree: Tree) -> dict[tuple[str, str], list[Clip]]:
    """Videos, folders of frames and Kaggle's crops, by their label file's folder and their stem."""
    files = [path for path in tree.media if not stem_of(path).isdigit() or is_video(path)]
    clips = [*map(Clip.of_file, files), *tree.image_folders.values()]
    found = defaultdict(list)
    for clip in clips:
        folders = [name for name in clip.folder.split("/") if name.lower() not in ("frames", "videos", "faces_224")]
        found["/".join(folders), clip.stem].append(clip)
    return found


def _by_stem(by_place: dict[tuple[str, str], list[Clip]]) -> dict[str, list[Clip]]:
    by_stem: dict[str, list[Clip]] = defaultdict(list)
    for (_, stem), clips in by_place.items():
        by_stem[stem] += clips
    return by_stem


def read_dfdc(tree: Tree, taken: set[str]) -> Iterator[Source]:
    """The training parts, the test set, and Kaggle's one crop a video."""
    label_files = {*tree.label_files(r"metadata.*\.(json|csv)|labels\.csv"), *_tables_of_crops(tree)}
    entries = {path: rows for path in sorted(label_files) if (rows := list(_entries(tree, path)))}
    taken.update(entries)
    clips = _clips_by_place(tree) if entries else {}
    by_stem = _by_stem(clips)
    for path, rows in entries.items():
        folder = path.rpartition("/")[0]
        for name, label, original, split in rows:
            stem = stem_of(name)
            # Kaggle's videos and crops have the same stems, so identities match across the two.
            links, identities, _ = names.by_video("dfdc", stem, stem_of(original) if label else None)
            below = (
                clip for clip in by_stem[stem] if clip.path.startswith(f"{folder}/".lstrip("/"))
            )  # sorted by a user
            for clip in clips.get((folder, stem)) or list(below) or [Clip(str(PurePosixPath(folder, name)), ())]:
                skipped = "" if clip.files else f"listed in {path}, but missing"
                yield Source(clip, label, DFDC, DFDC, links, identities, split, settled=True, skipped=skipped)
    for (folder, _), unlabelled in clips.items():
        if folder.lower().rpartition("/")[2] == "test_videos" and not any(path.startswith(folder) for path in entries):
            for clip in unlabelled:
                yield Source(clip, UNLABELLED, DFDC, settled=True, skipped="is one of Kaggle's unlabelled test videos")


def read_dfdc_preview(tree: Tree, taken: set[str]) -> Iterator[Source]:
    for path in tree.label_files(r"dataset\.json"):
        content = (tree.root / path).read_json()
        entries = {name: lower_keys(entry) for name, entry in content.items()} if isinstance(content, dict) else {}
        if not entries or not all({"label", "set"} <= entry.keys() for entry in entries.values()):
            continue
        taken.add(path)
        by_stem = _by_stem(_clips_by_place(tree))
        for name, entry in entries.items():
            listed = Clip(clean_path(name), ())
            label = parse_label(entry["label"], f"{tree.root / path}, {name}")
            method, *below = [part for part in listed.folder.split("/") if part not in {"", *CONTAINERS}] or [""]
            original = stem_of(clean_path(entry.get("source_video") or name))
            actor = below[0] if below and below[0].isdigit() else None
            links, identities, _ = names.by_video("dfdcp", listed.stem, original, actor)
            split = split_named(str(entry["set"]))
            found = [clip for clip in by_stem[listed.stem] if method.lower() in ["", *clip.folder.lower().split("/")]]
            for clip in found or [listed]:
                skipped = "" if clip.files else f"listed in {path}, but missing"
                yield Source(
                    clip, label, PREVIEW, method or "DFDCP", links, identities, split, settled=True, skipped=skipped
                )
