"""Another detector's scores, from a CSV, under the same protocol as raybat's own models."""

import logging
import math
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from raybat.data.csv_files import clean_path, csv_rows, parse_decimal
from raybat.data.store import Store
from raybat.errors import RaybatError
from raybat.evaluation.conditions import CLEAN
from raybat.evaluation.objective import best_threshold
from raybat.evaluation.protocol import SELECTED, WHOLE, sets_of, unique_names
from raybat.evaluation.results import ModelInfo, Scored
from raybat.storage import Location

log = logging.getLogger(__name__)

EVERY_FRAME = -1
MATCHING_FRAMES = 0.9  # the least share, since either side may have found no face in a few


def _read(file: Location) -> pd.DataFrame:
    rows = []
    for where, row in csv_rows(file):
        if not {"video", "score"} <= row.keys():
            raise RaybatError(f"{file} needs a first row that names the columns video and score.")
        try:
            score, frame = parse_decimal(row["score"]), parse_decimal(row.get("frame", str(EVERY_FRAME)))
        except ValueError:
            score = frame = math.nan
        if not 0 <= score <= 1 or not frame.is_integer():
            raise RaybatError(f"{where}: score must be a probability of fake from 0 to 1, and frame a whole number.")
        rows.append((where, row.get("dataset", ""), clean_path(row["video"]), int(frame), score))
    scores = pd.DataFrame(rows, columns=["where", "dataset", "video", "frame", "score"])
    if scores.empty:
        raise RaybatError(f"{file} holds no scores.")
    if len(twice := scores[scores.duplicated(["dataset", "video", "frame"])]):
        raise RaybatError(f"{twice['where'].iloc[0]}: {twice.video.iloc[0]} is scored twice. Keep one model to a file.")
    return scores


def _without_number(files: pd.Series) -> pd.Series:
    return files.str.replace(r"\d+(?=\D*$)", "", regex=True)


def _by_video_and_frame(given: pd.DataFrame, stores: Sequence[Store]) -> pd.DataFrame:
    """Scores of single image files become those of their videos' frames. A still is its own frame 0."""
    tables = [store.manifest[["file", "video", "frame"]] for store in stores if "file" in store.manifest]
    if not tables:
        return given
    frames = pd.concat(tables).drop_duplicates("file").set_index("file")
    kept = frames.video[frames.index != frames.video]
    # A file that the store did not keep is known by its neighbours, whose names differ only in the last number.
    videos = kept.groupby(_without_number(kept.index.to_series())).unique()
    neighbours = _without_number(given.video).map(videos[videos.map(len) == 1].str[0])
    is_other = neighbours.notna() & ~given.video.isin([*frames.index, *frames.video])
    is_frame = given.video.isin(kept.index)
    if not (is_frame | is_other).any():
        return given
    known = given.video.isin(frames.index) & (is_frame | (given.frame == EVERY_FRAME))
    found = frames.loc[given.video[known]].set_axis(given.index[known])
    video = given.video.mask(known, found.video).mask(is_other, neighbours)
    frame = given.frame.mask(known, found.frame).clip(0).mask(is_other, EVERY_FRAME - is_other.cumsum())
    return given.assign(video=video, frame=frame)


def _has_the_stores_frames(given: pd.DataFrame, stores: Sequence[Store]) -> bool:
    """Whether its frames are among the stores', or include them. Otherwise a match of two numbers is an accident."""
    ours = pd.concat(store.manifest[["video", "frame"]] for store in stores).drop_duplicates()
    ours, theirs = ours[ours.video.isin(given.video)], given[given.video.isin(ours.video)]
    theirs = theirs[["video", "frame"]].drop_duplicates()
    return len(ours.merge(theirs)) >= MATCHING_FRAMES * min(len(ours), len(theirs))


def outside_scores(file: Location, stores: Sequence[Store]) -> list[Scored]:
    """Columns `video` (as in the manifest, or one frame's file) and `score`, and perhaps `frame` and `dataset`.

    The threshold is fixed on the validation videos that the file scores, or is 0.5 if it scores none.
    """
    given = _by_video_and_frame(_read(file), stores)
    by_frame = bool((given.frame != EVERY_FRAME).all())
    if by_frame and not _has_the_stores_frames(given, stores):
        log.warning("%s scores other frames than the data set holds, so only its videos' means are used.", file)
        by_frame = False
    if not by_frame:
        given = given.groupby(["dataset", "video"], as_index=False, sort=False).agg({"where": "first", "score": "mean"})
    keys = ["video", "frame"] if by_frame else ["video"]
    found, matched = [], pd.Series(False, given.index)
    for name, store in unique_names(stores).items():
        own = given[(given.dataset == "") | (given.dataset.str.partition("/")[0] == name)]
        known = pd.MultiIndex.from_frame(own[keys]).isin(pd.MultiIndex.from_frame(store.manifest[keys]))
        if matched[own.index[known]].any():
            raise RaybatError(f"{file}: some videos have the same name in two data sets. Add a column dataset.")
        matched[own.index[known]] = True
        covers_training = store.videos.video[store.videos.split == "train"].isin(own.video).any()
        whole = covers_training and not store.info.official_splits
        for part in sets_of(store, name, [WHOLE] if whole else ["val", "test"], None):
            scores = part.crops.rows[keys].merge(own, on=keys, how="left").score.to_numpy(float)
            if not np.isnan(scores).all():
                found.append((part, scores))
    if not found:
        raise RaybatError(
            f"{file} scores no validation or test video of the data. Its first video is '{given.video.iloc[0]}'; "
            f"the manifest names them like '{stores[0].manifest.video.iloc[0]}'."
        )
    if not matched.all():
        log.warning("%d scores match no crop, such as %s.", (~matched).sum(), given["where"][~matched].iloc[0])
    validation = [(part, scores) for part, scores in found if part.split == "val"]
    threshold = 0.5
    if validation:
        rows = pd.concat(part.crops.rows.assign(score=scores) for part, scores in validation).dropna(subset="score")
        if rows.label.nunique() == 2:
            threshold = best_threshold(rows.score.to_numpy(), rows.label.to_numpy())
            for part, _ in validation:
                part.exposures = dict.fromkeys(part.exposures, SELECTED)
    name = re.sub(r"(?i)\.csv$", "", file.name)
    model = ModelInfo(name, "outside", 0, threshold, variant=name)
    levels = ("frame", "video") if by_frame else ("video",)
    return [Scored(model, part, CLEAN, scores, levels) for part, scores in found]
