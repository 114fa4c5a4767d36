"""A store's two tables, from its sources and what was cut from them."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from raybat.data.shards import CropFacts, Extracted
from raybat.data.sources import UNLABELLED, Source
from raybat.data.splits import Assignment


def crop_table(sources: Sequence[Source], done: Mapping[str, Extracted]) -> pd.DataFrame:
    """A row for each crop that was cut, with the number of its source."""
    cut = [(number, done[source.clip.path]) for number, source in enumerate(sources) if source.clip.path in done]
    crops = [crop for _, clip in cut for crop in clip["crops"]]
    rows = pd.DataFrame({key: [crop.get(key, "") for crop in crops] for key in CropFacts.__annotations__})
    for key in ("descriptor", "landmarks"):
        rows[key] = [bytes.fromhex(text) for text in rows[key].tolist()]
    counts = [len(clip["crops"]) for _, clip in cut]
    numbers = np.repeat(np.array([number for number, _ in cut], int), counts)
    clips = [sources[number].clip for number in numbers.tolist()]
    return rows.assign(
        source=numbers,
        shard=np.repeat(np.array([clip["shard"] for _, clip in cut], object), counts),
        file=[clip.files[crop["frame"] * clip.is_frames] for clip, crop in zip(clips, crops, strict=True)],
    )


def store_tables(
    sources: Sequence[Source], assignments: Sequence[Assignment], done: Mapping[str, Extracted], crops: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The manifest, and the table of videos."""
    splits, groups, footage, sequences, excluded = zip(*assignments, strict=True)
    videos = pd.DataFrame(
        {
            "video": [source.clip.path for source in sources],
            "label": [source.label for source in sources],
            "manipulation": ["unknown" if s.label == UNLABELLED else s.manipulation for s in sources],
            "group": groups,
            "footage": footage,
            "sequence": sequences,
            "split": splits,
            "compression": [source.compression for source in sources],
            "collection": [source.collection for source in sources],
            "people": [" ".join(one.replace(" ", "_") for one in source.identities) for source in sources],
        }
    )
    reasons = [
        source.skipped or why or done[source.clip.path]["reason"] for source, why in zip(sources, excluded, strict=True)
    ]
    used = crops[~np.array(reasons, bool)[crops.source]].reset_index(drop=True)
    manifest = pd.concat([videos.iloc[used.source].reset_index(drop=True), used.drop(columns="source")], axis=1)
    return manifest, videos.assign(crops=np.bincount(used.source, minlength=len(videos)), reason=reasons)


def assignments_in(videos: pd.DataFrame, excluded: pd.Series) -> list[Assignment]:
    splits = videos.split.astype(object).where(videos.split.notna(), None)
    columns = splits, videos.group, videos.footage, videos.sequence, videos.reason.where(excluded, "")
    return list(map(Assignment, *(column.tolist() for column in columns), strict=True))
