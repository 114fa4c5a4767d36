"""How a tree was read, as text: what a user checks before hours of cutting."""

from collections import defaultdict
from collections.abc import Sequence

from raybat.data.media.kinds import is_video
from raybat.data.sources import FAKE, REAL, SPLITS, Source
from raybat.terminal import printable, table

MOST_ROWS = 60
_HEADER = ("Split", "Data set", "Compression", "Class", "Manipulation", "Videos", "Each is", "For example")


def _what_it_is(source: Source) -> str:
    clip = source.clip
    if not clip.is_frames:
        return "a video file" if is_video(clip.path) else "one image"
    return "a folder of frames" if clip.files[0].startswith(f"{clip.path}/") else "frames side by side"


def _rows(used: Sequence[Source]) -> list[list[object]]:
    kinds = defaultdict(list)
    for source in used:
        split = SPLITS.index(source.split) if source.split else -1
        key = split, source.collection, source.compression, source.label, source.manipulation, _what_it_is(source)
        kinds[key].append(source)
    rows: list[list[object]] = []
    for (_, collection, compression, label, manipulation, what), own in sorted(kinds.items()):
        named = "(no name)" if manipulation == FAKE else manipulation if label else ""
        split_name = own[0].split or "to be drawn"
        rows.append([split_name, collection, compression, (REAL, FAKE)[label], named, len(own), what, own[0].clip.path])
    return rows


def reasons(skipped: Sequence[tuple[str, str]], verb: str) -> list[str]:
    """A line for each kind of reason among pairs of a path and its reason."""
    kinds = defaultdict(list)
    for path, reason in skipped:
        kinds[reason.partition(":")[0]].append(f"{path}: {reason}")
    commonest = sorted(kinds.values(), key=len, reverse=True)[:MOST_ROWS]
    return [f"{len(own)} {verb}, such as {own[0].removesuffix('.')}." for own in commonest]


def describe(title: str, sources: Sequence[Source], no_samples: Sequence[str]) -> str:
    rows = _rows([source for source in sources if not source.skipped])
    shown = [column for column in range(len(_HEADER)) if any(row[column] != "" for row in rows)]
    lines = [f"{title}:"]
    if rows:
        lines.append(table([_HEADER[c] for c in shown], [[row[c] for c in shown] for row in rows[:MOST_ROWS]]))
    if len(rows) > MOST_ROWS:
        lines.append(f"... and {len(rows) - MOST_ROWS} more rows.")
    if no_samples:
        lines.append(f"{len(no_samples)} not samples (masks, lists and the like), such as {no_samples[0]}.")
    return printable("\n".join(lines))
