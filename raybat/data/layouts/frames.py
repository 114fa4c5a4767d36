"""What counts as a video: which images are frames of one, and which are stills that only lie together.

A folder, or a run of names such as talk_0, talk_1, ..., is a candidate. Candidates that are named alike form a series.
Where their names leave doubt, a few of their pictures are compared.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median

from raybat.data.descriptors import is_one_scene, thumbnail
from raybat.data.layouts import names
from raybat.data.layouts.words import Meaning, meaning_of
from raybat.data.media.cropping import Cropping, file_frames
from raybat.data.media.images import Unreadable, evenly_spaced
from raybat.data.sources import Clip, Source, natural_order, stem_of
from raybat.storage import Location

LOOKED_AT = 8  # candidates of a series
PICTURES = 4  # of each
USUAL_FRAMES = 32  # the most that extraction scripts save
# Names settle it only for numbered or several candidates, which each hold too few pictures to be a batch of stills.
FEW_FRAMES, SEVERAL = 8, 4


def gather_frames(root: Location, images: Iterable[Source]) -> list[Source]:
    """Videos and stills, from sources that each hold one or more images of one folder.

    A list can say different things of one video's frames. Each part is then a source, and they share the video's path.
    """
    by_folder: dict[tuple[str, int], list[Source]] = defaultdict(list)
    for source in images:
        by_folder[source.clip.files[0].rpartition("/")[0], source.label].append(source)
    source_of = {file: source for sources in by_folder.values() for source in sources for file in source.clip.files}
    folders = []
    for (folder, label), sources in by_folder.items():
        files = [file for source in sources for file in source.clip.files]
        folders.append(Source(Clip(folder, tuple(sorted(files, key=natural_order) if sources[1:] else files)), label))
    gathered = []
    for clip in _clips(root, folders):
        parts: dict[tuple[object, ...], list[str]] = defaultdict(list)
        for file in clip.files:
            parts[_facts(source_of[file])].append(file)
        gathered += [replace(source_of[files[0]], clip=Clip(clip.path, tuple(files))) for files in parts.values()]
    return gathered


def _facts(source: Source) -> tuple[object, ...]:
    return source.manipulation, source.split, source.compression, source.collection, source.links, source.identities


def _clips(root: Location, folders: Sequence[Source]) -> list[Clip]:
    real_images: Counter[bool] = Counter()
    candidates: list[Source] = []
    rest: list[Source] = []
    for folder in folders:
        folder.clip = folder.clip._replace(path=_without_containers(folder.clip.path))
        named = _may_name_a_video(folder.clip.path) and not _holds_several_runs(folder.clip)
        (candidates if named else rest).append(folder)
        real_images[named] += len(folder.clip.files) * (folder.label == 0)
    # Where the reals are stills, a folder of fakes is a manipulation unless its pixels say otherwise.
    videos, others = _judge(root, candidates, trust_names=real_images[True] >= real_images[False])
    runs, stills = [], []
    for folder in rest + others:
        for clip in _runs(folder.clip):
            if clip.is_frames:
                runs.append(Source(clip, folder.label))
            else:
                stills.append(clip)
    side_by_side, unrelated = _judge(root, runs, trust_names=True)
    stills += [Clip.of_file(file) for run in unrelated for file in run.clip.files]
    return [source.clip for source in videos + side_by_side] + stills


def _without_containers(folder: str) -> str:
    """The frames in talk/aligned/ are talk's."""
    while meaning_of(folder.rpartition("/")[2]) == Meaning() and folder:
        folder = folder.rpartition("/")[0]
    return folder


def _may_name_a_video(folder: str) -> bool:
    meaning = meaning_of(folder.rpartition("/")[2])
    return bool(meaning.rest) and not meaning.layout and not folder.endswith("..")


def _holds_several_runs(folder: Clip) -> bool:
    """As talk_0, talk_1, news_0, news_1. But 12_0 and 12_1 are two faces of frame 12."""
    some = folder._replace(files=folder.files[: 16 * USUAL_FRAMES])
    runs = [run for run in _runs(some) if run.is_frames]
    faces_of_frames = all(re.fullmatch(r"(frame_?)?\d+_(face_?)?[012]", stem_of(file)) for file in some.files)
    return len(runs) > 1 and 2 * sum(len(run.files) for run in runs) > len(some.files) and not faces_of_frames


def _runs(folder: Clip) -> Iterator[Clip]:
    """A folder's images by what stands before their last number. One that is alone in its run is a still."""
    stems = {file: stem_of(file) for file in folder.files}
    runs = _by_prefix(stems)
    if "" not in runs and {stem[-2:] for stem in stems.values()} <= {"_0", "_1", "_2"}:
        # The last number may count the faces of a frame, as in talk_12_0.
        longer = _by_prefix({file: prefix for prefix, files in runs.items() for file in files})
        runs = longer if "" not in longer and 1.5 * len(runs) > len(stems) else runs
    for prefix, files in runs.items():
        if prefix and len(files) > 1:
            folder_end = files[0].rfind("/") + 1
            start = folder_end + stems[files[0]].find(prefix)
            yield Clip(files[0][:folder_end] + files[0][start : start + len(prefix)], tuple(files))
        else:
            yield from map(Clip.of_file, files)


def _by_prefix(stems: dict[str, str]) -> dict[str, list[str]]:
    runs = defaultdict(list)
    for file, stem in stems.items():
        prefix = names.without_frame_number(stem)
        runs["" if prefix == stem or names.celeb(stem) else prefix].append(file)
    return runs


def _series(candidates: Sequence[Source]) -> Iterable[list[Source]]:
    """Those of a class whose paths differ only in their numbers; and the rest of each folder."""
    shapes = [(source.label, re.sub(r"\d+", "0", source.clip.path.lower())) for source in candidates]
    counts = Counter(shapes)
    series = defaultdict(list)
    for source, (label, shape) in zip(candidates, shapes, strict=True):
        folder, _, name = shape.rpartition("/")
        numbered = not re.search(r"[^\W\d_]", name) or ("0" in name and counts[label, shape] >= 3)
        series[label, folder, name if numbered else ""].append(source)
    return series.values()


def _judge(root: Location, candidates: Sequence[Source], trust_names: bool) -> tuple[list[Source], list[Source]]:
    """The candidates that are videos, and the others."""
    videos: list[Source] = []
    others: list[Source] = []
    for series in _series(candidates):
        clips = [source.clip for source in series]
        for source, is_video in zip(series, _verdicts(root, clips, trust_names), strict=True):
            (videos if is_video else others).append(source)
    return videos, others


def _verdicts(root: Location, clips: Sequence[Clip], trust_names: bool) -> list[bool]:
    usual_size = median(len(clip.files) for clip in clips)
    sample = [clips[index] for index in evenly_spaced(len(clips), LOOKED_AT)]
    if _named_as_videos(sample, len(clips), usual_size, trust_names):
        usual, looked_at = True, {}
    else:
        looked_at = {clip: _is_one_footage(root, clip) for clip in sample}
        known = [verdict for verdict in looked_at.values() if verdict is not None]
        usual = 2 * sum(known) >= len(known) if known else trust_names and all(map(_is_numbered, sample))
        looked_at = looked_at if len(clips) <= LOOKED_AT else {}  # among many, one video's change of scene is no matter
    outliers = [clip for clip in clips if usual and len(clip.files) > max(USUAL_FRAMES, 8 * usual_size)]
    looked_at |= {clip: _is_one_footage(root, clip) for clip in outliers[:LOOKED_AT] if clip not in looked_at}
    return [usual if looked_at.get(clip) is None else bool(looked_at[clip]) for clip in clips]


def _named_as_videos(sample: Sequence[Clip], count: int, size: float, trust_names: bool) -> bool:
    stems = [clip.stem for clip in sample]
    if not all(map(_is_numbered, sample)):
        return False
    if all(names.is_public_name(stem) and not stem.isdigit() for stem in stems):
        return True
    shapes = {re.sub(r"\d+", "0", stem) for stem in stems}
    numbered = len(shapes) == 1 and (count >= 3 or all(map(names.is_one_person_or_video, stems)))
    return size <= FEW_FRAMES and (numbered or (trust_names and count >= SEVERAL))


def _is_numbered(clip: Clip) -> bool:
    """Whether its files' names differ only in their numbers."""
    return len({re.sub(r"\d+", "0", stem_of(file)) for file in clip.files[: 4 * USUAL_FRAMES]}) == 1


def _is_one_footage(root: Location, clip: Clip) -> bool | None:
    """None where fewer than two of its pictures can be read."""
    pictures = []
    for index in evenly_spaced(len(clip.files), PICTURES) if len(clip.files) > 1 else []:
        try:
            pictures += [thumbnail(image) for _, image in file_frames(root / clip.files[index], 1, Cropping())]
        except Unreadable, TimeoutError:
            continue
    return is_one_scene(pictures) if len(pictures) > 1 else None
