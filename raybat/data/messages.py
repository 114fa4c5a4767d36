"""What `prepare` says when it is done."""

import logging
from collections.abc import Iterable

import pandas as pd

from raybat.data.layouts.summary import reasons
from raybat.data.shards import Extracted
from raybat.data.sources import UNLABELLED
from raybat.data.splits import EXCLUDED
from raybat.data.store import StoreInfo

log = logging.getLogger(__name__)


def log_result(info: StoreInfo, videos: pd.DataFrame, manifest: pd.DataFrame, clips: Iterable[Extracted]) -> None:
    used = videos[videos.crops > 0]
    counts = len(manifest), len(used), (videos.label != UNLABELLED).sum()
    splits = "its own" if info.official_splits else "unofficial"
    log.info("%s: %d crops from %d of %d videos; %s splits.", info.name, *counts, splits)
    pooled = used.sequence[used.sequence.duplicated(keep=False)]
    if len(pooled):
        log.info("By their pixels, %d stills are frames of videos, and count as %d.", len(pooled), pooled.nunique())

    skipped = [(clip["video"], clip["reason"]) for clip in clips if clip["reason"]]
    excluded = videos.loc[videos.reason.str.startswith(EXCLUDED), ["video", "reason"]].to_numpy().tolist()
    for line in reasons(skipped, "skipped") + reasons(excluded, "excluded"):
        log.warning("%s", line)
    if excluded and (videos.split == "train").any() and not (manifest.split == "train").any():
        log.warning("Nothing is left to train on. For new splits, prepare the files without theirs into a new store.")
    distinct = manifest.drop_duplicates(["digest", "label"])
    both = distinct.file[distinct.digest.duplicated()]
    if len(both):
        log.warning("%d crops are both real and fake, pixel for pixel, such as %s.", len(both), both.iloc[0])
