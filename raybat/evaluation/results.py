"""From scores to the table of every reported metric."""

import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from raybat.config import BOOTSTRAP_DRAWS
from raybat.data.sources import REAL
from raybat.evaluation import intervals, metrics
from raybat.evaluation.conditions import CLEAN
from raybat.evaluation.intervals import Groups
from raybat.evaluation.protocol import SELECTED, TRAINED, UNKNOWN, UNSEEN, WHOLE, EvaluationSet
from raybat.terminal import progress

LEVELS = ("video", "frame")


class ModelInfo(NamedTuple):
    """A detector whose scores are evaluated."""

    trial_id: str  # unique in one evaluation
    method: str
    seed: int
    threshold: float
    variant: str  # its row in the tables, which its other seeds share; empty for a runner-up of a search
    train_on: str = ""  # its row in a matrix


class Scored(NamedTuple):
    model: ModelInfo
    set: EvaluationSet
    condition: str
    scores: np.ndarray  # the probability of fake for each crop of the set; NaN where there is none
    levels: tuple[str, ...] = ("frame", "video")

    @property
    def is_clean_test(self) -> bool:
        return self.condition == CLEAN and self.set.split != "val"


@dataclass
class Results:
    scored: list[Scored]
    metrics: pd.DataFrame
    aucs: np.ndarray  # [row of metrics, 1 + bootstrap draws]
    groups: list[Groups]  # for each row of metrics
    videos: pd.DataFrame  # a row for each model and test video, the furthest from its label first

    def scores(self) -> pd.DataFrame:
        """A row for each crop, model and condition."""
        facts = pd.DataFrame(
            model._asdict() | {"dataset": part.name, "split": part.split, "condition": condition}
            for model, part, condition, *_ in self.scored
        )
        names = ["manipulation", "group", "sequence", "video", "frame", "label"]
        crops = pd.concat([entry.set.crops.rows[names] for entry in self.scored], ignore_index=True)
        facts = facts.drop(columns="threshold").take(facts.index.repeat([len(entry.scores) for entry in self.scored]))
        scores = np.concatenate([entry.scores for entry in self.scored])
        return facts.reset_index(drop=True).join(crops).assign(score=scores).dropna(subset="score", ignore_index=True)


class _SetIndex:
    """What all the scores of one set share: its frames, videos, groups and bootstrap draws."""

    def __init__(self, part: EvaluationSet) -> None:
        self.frame_starts = np.flatnonzero(~part.crops.rows.duplicated(["video", "frame"]))
        rows = part.crops.rows.iloc[self.frame_starts]
        self.video = pd.factorize(rows.sequence)[0]
        self.first = np.flatnonzero(~rows.sequence.duplicated())
        self.labels = rows.label.to_numpy()
        self.groups, names = pd.factorize(rows.group, sort=True)
        # The same groups get the same draws, for every model and at every compression. Other groups get their own.
        self.weights = metrics.bootstrap_weights(len(names), zlib.crc32("\n".join(names).encode()))
        present = sorted(set(rows.manipulation) - {REAL})
        pooled = next((e for e in (TRAINED, SELECTED, UNKNOWN) if e in map(part.exposures.get, present)), UNSEEN)
        self.slices = []
        for name in [WHOLE, *present] if len(present) != 1 else present:
            kinds = [REAL, name] if name != WHOLE else part.listed.manipulation.unique()
            listed = part.listed[part.listed.manipulation.isin(kinds)]
            facts = {"manipulation": name, "exposure": part.exposures.get(name, pooled)}
            facts["transfer"] = part.transfer(list(kinds))
            counts = {"videos_listed": listed.sequence.nunique()}
            counts["videos_left_out"] = listed.sequence[listed.excluded].nunique()
            self.slices.append((facts, counts, rows.manipulation.isin(kinds).to_numpy()))

    def by_frame_and_video(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A frame's score is that of its most suspicious face, and a video's is the mean over its frames."""
        frames = np.fmax.reduceat(scores, self.frame_starts)
        given = ~np.isnan(frames)
        with np.errstate(invalid="ignore"):
            return frames, np.bincount(self.video, np.where(given, frames, 0)) / np.bincount(self.video, given)


def _rows(scored: Scored, index: _SetIndex) -> Iterator[tuple[dict[str, Any], np.ndarray, Groups]]:
    model, part, condition, scores, levels = scored
    by_frame, by_video = index.by_frame_and_video(scores)
    for facts, counts, inside in index.slices:
        videos = index.first[~np.isnan(by_video) & inside[index.first]]
        real_videos = (index.labels[videos] == 0).sum()
        unsupported = [real_videos < metrics.LEAST_REAL_VIDEOS.get(name, 0) for name in metrics.NAMES]
        for level in levels if len(videos) else ():
            at = np.flatnonzero(inside & ~np.isnan(by_frame)) if level == "frame" else videos
            values, labels = by_frame[at] if level == "frame" else by_video[index.video[at]], index.labels[at]
            found = metrics.measure(values, labels, index.groups[at], index.weights, model.threshold)
            found[:, unsupported] = np.nan
            groups = Groups.of(index.groups[at], labels)
            low, high = intervals.of_one_model(found, groups)
            row = {**model._asdict(), "dataset": part.name, "split": part.split, **facts}
            row |= {"condition": condition, "level": level, **counts, "videos_scored": len(videos)}
            row |= {"groups": groups.total, "real": int((labels == 0).sum()), "fake": labels.sum()}
            for number, name in enumerate(metrics.NAMES):
                row |= {name: found[0, number], f"{name}_low": low[number], f"{name}_high": high[number]}
            yield row, np.resize(found[:, metrics.NAMES.index("auc")], 1 + BOOTSTRAP_DRAWS), groups


def _videos(scored: Scored, index: _SetIndex) -> pd.DataFrame:
    model, part = scored.model, scored.set
    rows = part.crops.rows.iloc[index.frame_starts[index.first]]
    scores = index.by_frame_and_video(scored.scores)[1]
    facts = {
        "trial_id": model.trial_id,
        "dataset": part.name,
        "manipulation": rows.manipulation,
        "video": rows.sequence,
    }
    facts |= {"label": rows.label, "score": scores, "error": (rows.label - scores).abs()}
    facts |= {"correct": rows.label == (scores >= model.threshold), "split": part.split, **model._asdict()}
    return pd.DataFrame(facts).dropna(subset="score")


def tabulate(scored: Sequence[Scored]) -> Results:
    """Each manipulation is scored against all the reals of its set."""
    sets = {id(entry.set): entry.set for entry in scored}
    indices = {key: _SetIndex(part) for key, part in sets.items()}
    found = []
    with ThreadPoolExecutor() as pool, progress("Bootstrapping", len(scored)) as advance:  # numba frees the GIL
        for own in pool.map(lambda entry: list(_rows(entry, indices[id(entry.set)])), scored):
            found += own
            advance(1)
    rows, aucs, groups = zip(*found, strict=True)
    tested = [_videos(entry, indices[id(entry.set)]) for entry in scored if entry.is_clean_test]
    videos = pd.concat(tested or [_videos(scored[0], indices[id(scored[0].set)])[:0]])
    videos = videos.sort_values("error", ascending=False, kind="stable", ignore_index=True)
    return Results(list(scored), pd.DataFrame(rows), np.array(aucs), list(groups), videos)
