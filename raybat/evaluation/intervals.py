"""95% intervals for a metric, its mean over seeds, and the difference of two. docs/evaluation.md has the formulas."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtri, stdtrit

TAIL = 0.025
FEW_GROUPS = 10  # up to so many, a bootstrap can be far too sure of itself


class Groups(NamedTuple):
    """The independent groups of videos behind a metric."""

    total: int
    rarer: int  # those that hold the rarer class
    largest: int = 0  # in a mean over sets, `rarer` of the largest; the two above are of the smallest

    @staticmethod
    def of(groups: np.ndarray, labels: np.ndarray) -> "Groups":
        by_class = [len(np.unique(groups[labels == label])) for label in np.unique(labels)]
        return Groups(len(np.unique(groups)), min(by_class))

    @property
    def degrees_of_freedom(self) -> int:
        """None where a class has one group: every draw repeats that group, so its error does not show."""
        return min(self.total, 2 * self.rarer) - 1 if self.rarer > 1 else 0


class Interval(NamedTuple):
    value: float
    low: float
    high: float


NONE = Interval(np.nan, np.nan, np.nan)


class Sample(NamedTuple):
    """One metric of a method on one set of videos."""

    seeds: tuple[int, ...]
    values: np.ndarray  # [seed, 1 + draws]: on the data, and on each bootstrap draw
    groups: Groups

    @property
    def by_seed(self) -> np.ndarray:
        return self.values[:, 0]

    @property
    def mean(self) -> float:
        return float(self.by_seed.mean())

    @property
    def deviation(self) -> float:
        return float(self.by_seed.std(ddof=1)) if len(self.seeds) > 1 else np.nan


def _student(degrees_of_freedom: int) -> float:
    """NaN for none."""
    return float(stdtrit(degrees_of_freedom, 1 - TAIL))


def bounds(value: Any, error: Any, groups: Groups) -> tuple[Any, Any]:
    """For metrics from 0 to 1, with these standard errors. Near 1 they are skewed, and their logits are not.

    At 0 or 1 every draw agrees. The bound is then the rate at which all the groups would agree one time in 40.
    """
    if not groups.degrees_of_freedom:
        return value * np.nan, value * np.nan
    value = np.clip(value, 0, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        half = ndtri(1 - TAIL) * error / (value * (1 - value))
        low, high = expit(logit(value) - half), expit(logit(value) + half)
    unanimous = TAIL ** (1 / groups.rarer)
    if max(groups.rarer, groups.largest) <= FEW_GROUPS:  # a lesser result cannot prove more than a perfect one
        low, high = np.minimum(low, unanimous), np.maximum(high, 1 - unanimous)
    ends = [value == 0, value == 1]
    return np.select(ends, [0, unanimous], low), np.select(ends, [1 - unanimous, 1], high)


def of_one_model(values: np.ndarray, groups: Groups) -> tuple[np.ndarray, np.ndarray]:
    """The low and high ends for each metric in `values`, [1 + draws, metric]."""
    errors = np.ma.masked_invalid(values[1:]).std(axis=0, ddof=1).filled(np.nan)  # np.nanstd warns of all NaN
    return bounds(values[0], errors, groups)


def _draws(values: np.ndarray) -> np.ndarray:
    """[seed, draw], without the draws that lack a class."""
    return values[:, 1:][:, ~np.isnan(values[:, 1:]).any(axis=0)]


def _error_from_videos(values: np.ndarray) -> float:
    """The standard error of the mean over seeds, for these models on other videos."""
    means = _draws(values).mean(axis=0)
    return float(means.std(ddof=1)) if len(means) > 1 else np.nan


def _half_from_seeds(values: np.ndarray) -> float:
    """Equally good models still differ on a sample of videos. Only the spread beyond that is the luck of training."""
    count, draws = len(values), _draws(values)
    if count < 2 or not draws.size:
        return 0.0
    from_videos = (draws - draws.mean(axis=1, keepdims=True)).var(axis=0, ddof=1).mean()
    return _student(count - 1) * math.sqrt(max(values[:, 0].var(ddof=1) - from_videos, 0) / count)


def _reach(sample: Sample) -> np.ndarray:
    """How far below and above its mean the choice of videos could put a metric."""
    value = sample.mean
    low, high = bounds(value, _error_from_videos(sample.values), sample.groups)
    return np.array([value - low, high - value])


def mean(sample: Sample) -> Interval:
    """The mean over seeds. Its interval counts both the choice of videos and the luck of training."""
    value = sample.mean
    below, above = np.hypot(_reach(sample), _half_from_seeds(sample.values))
    return Interval(value, *map(float, np.clip([value - below, value + above], 0, 1)))


def _hidden_reach(sample: Sample) -> np.ndarray:
    """What the draws cannot show: how far a metric may be from 0 or 1, where all of them lie."""
    return _reach(sample) if sample.mean in (0, 1) else np.zeros(2)


def difference(first: Sample, second: Sample) -> Interval:
    """First minus second, on the same videos and draws. They are paired by seed too, if they have the same seeds."""
    value = first.mean - second.mean
    if first.seeds == second.seeds:
        gaps = first.values - second.values
        seeds = _half_from_seeds(gaps)
    else:
        gaps = (first.values.mean(0) - second.values.mean(0))[None]
        seeds = math.hypot(_half_from_seeds(first.values), _half_from_seeds(second.values))
    videos = _student(first.groups.degrees_of_freedom) * _error_from_videos(gaps)
    hidden = np.hypot(_hidden_reach(first), _hidden_reach(second)[::-1])
    below, above = np.hypot(math.hypot(videos, seeds), hidden)
    return Interval(value, *map(float, np.clip([value - below, value + above], -1, 1)))


def averaged(samples: Sequence[Sample]) -> Sample:
    """The mean over sets of videos, for each seed and draw."""
    groups = min((sample.groups for sample in samples), key=lambda groups: groups.degrees_of_freedom)
    groups = groups._replace(largest=max(max(sample.groups.rarer, sample.groups.largest) for sample in samples))
    return Sample(samples[0].seeds, np.mean([sample.values for sample in samples], axis=0), groups)
