"""Variants side by side: each one's AUC over its seeds in the columns that papers print, and paired differences."""

from collections.abc import Iterable
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from raybat.evaluation import intervals
from raybat.evaluation.conditions import CLEAN
from raybat.evaluation.intervals import NONE, Interval, Sample
from raybat.evaluation.protocol import CROSS_DATASET, CROSS_MANIPULATION, IN_DOMAIN, UNKNOWN, UNSEEN, WHOLE
from raybat.evaluation.results import LEVELS, Results

PLAIN, TUNED, DEFAULTS = "plain", "tuned", "defaults"
UNSEEN_MEAN, DIAGONAL, OFF_DIAGONAL = "Unseen mean", "Diagonal", "Off diagonal"
COMPARED = ("auc", "accuracy", "precision", "recall", "f1")
_KEYS = ["variant", "train_on", "dataset", "split", "manipulation", "condition", "level"]


class Cell(NamedTuple):
    """One test of a variant's models; in a matrix, of those that trained on one manipulation."""

    train_on: str
    dataset: str
    split: str
    manipulation: str


class Column(NamedTuple):
    """The mean over some cells, which is often just one."""

    title: str
    cells: tuple[Cell, ...]

    @property
    def labels(self) -> dict[str, str]:
        """How a CSV names it."""
        if self.title in (UNSEEN_MEAN, DIAGONAL, OFF_DIAGONAL):
            return {"dataset": self.title.lower(), "manipulation": WHOLE}
        return {"dataset": self.cells[0].dataset, "manipulation": self.cells[0].manipulation}


def _cells(rows: pd.DataFrame) -> tuple[Cell, ...]:
    return tuple(map(Cell._make, rows[list(Cell._fields)].drop_duplicates().to_numpy()))


def pooled(rows: pd.DataFrame) -> pd.DataFrame:
    """Of each data set, the rows over all its manipulations."""
    return rows[rows.manipulation == rows.groupby("dataset").manipulation.transform("first")]


class Comparison:
    """A variant is a row of the tables: a method, a search's winner or its defaults, or a model that was given."""

    def __init__(self, results: Results, searched: bool = False) -> None:
        self.results, self.searched = results, searched
        self._metrics = rows = results.metrics[results.metrics.variant != ""]
        self._rows: dict[tuple[str, ...], dict[int, int]] = {}  # by _KEYS and seed, the row of the metrics
        for row, seed, *keys in rows[["seed", *_KEYS]].itertuples():
            self._rows.setdefault(tuple(keys), {})[seed] = row
        self.variants: list[str] = list(rows.variant.unique())
        self.levels = [level for level in LEVELS if (rows.level == level).any()]
        self.is_matrix = bool(rows.train_on.any())
        preferred = DEFAULTS if searched else PLAIN
        self.baseline = preferred if preferred in self.variants else self.variants[0]
        self._tests = rows.query("split != 'val' and condition == @CLEAN and level == 'video'").dropna(subset="auc")

    def seeds(self, variant: str) -> list[int]:
        return sorted(set(self._metrics.seed[self._metrics.variant == variant]))

    def exposure(self, cell: Cell) -> str:
        """That of the first variant."""
        return self._tests.exposure[(self._tests[list(Cell._fields)] == list(cell)).all(axis=1)].iloc[0]

    @property
    def compares_methods(self) -> bool:
        return not self.searched and self._metrics.trial_id.nunique() > 1

    def _sample(self, keys: tuple[str, ...], seeds: Iterable[int] | None = None) -> Sample:
        seeds = tuple(sorted(seeds or self._rows[keys]))
        rows = [self._rows[keys][seed] for seed in seeds]
        return Sample(seeds, self.results.aucs[rows], self.results.groups[rows[0]])

    def sample(self, variant: str, column: Column, level: str = "video") -> Sample | None:
        """Of the seeds that have a score in every cell. None if there is no such seed."""
        keys = [(variant, *cell, CLEAN, level) for cell in column.cells]
        seeds = set.intersection(*(set(self._rows.get(key, ())) for key in keys))
        return intervals.averaged([self._sample(key, seeds) for key in keys]) if seeds else None

    def auc(self, variant: str, column: Column, level: str = "video") -> Interval:
        sample = self.sample(variant, column, level)
        return intervals.mean(sample) if sample else NONE

    def difference(self, variant: str, other: str, column: Column, level: str = "video") -> Interval:
        first, second = self.sample(variant, column, level), self.sample(other, column, level)
        return intervals.difference(first, second) if first and second else NONE

    @cached_property
    def datasets(self) -> list[Column]:
        """Each test set, over all its manipulations."""
        return [Column(str(name), _cells(own)) for name, own in pooled(self._tests).groupby("dataset", sort=False)]

    @cached_property
    def _by_manipulation(self) -> pd.DataFrame:
        """The rows of the training sets, for each manipulation."""
        trained = self._tests.dataset[self._tests.transfer.isin([IN_DOMAIN, CROSS_MANIPULATION])]
        return self._tests[self._tests.dataset.isin(trained) & (self._tests.manipulation != WHOLE)]

    @cached_property
    def sets(self) -> list[Column]:
        """A training set is divided by manipulation where a model has seen only some of them."""
        rows = self._by_manipulation
        if self.is_matrix:
            on = tuple(cell for cell in _cells(rows) if cell in self.diagonal)
            sides = {DIAGONAL: on, OFF_DIAGONAL: tuple(cell for cell in _cells(rows) if cell not in on)}
            others = [column for column in self.datasets if column.title not in set(rows.dataset)]
            return [Column(title, cells) for title, cells in sides.items() if cells] + others
        divided = set(rows.dataset[rows.groupby(["dataset", "trial_id"]).exposure.transform("nunique") > 1])
        parts = self.manipulations
        return [
            part
            for column in self.datasets
            for part in (
                [p for p in parts if p.cells[0].dataset == column.title] if column.title in divided else [column]
            )
        ]

    @cached_property
    def manipulations(self) -> list[Column]:
        """Those of the training sets. They are a matrix's columns, each with a cell for each of its rows."""
        rows = self._by_manipulation
        plain = rows.dataset.nunique() == 1 and not rows.manipulation.isin(self._tests.dataset).any()
        return [
            Column(str(name) if plain else f"{dataset}: {name}", _cells(own))
            for (dataset, name), own in rows.groupby(["dataset", "manipulation"], sort=False)
        ]

    @cached_property
    def diagonal(self) -> set[Cell]:
        return set(_cells(self._by_manipulation.query("transfer == @IN_DOMAIN")))

    @cached_property
    def seen(self) -> set[Cell]:
        """The tests on a forgery that any of the models was trained or selected on."""
        rows = self._tests
        is_new = rows.exposure.isin([UNSEEN, UNKNOWN]) & (rows.transfer != IN_DOMAIN)
        return set(_cells(rows[~is_new]))

    @cached_property
    def unseen(self) -> Column | None:
        """None if there is no unseen test, or if all that is known of the models is their scores."""
        known = set(_cells(self._tests[self._tests.transfer.isin([CROSS_MANIPULATION, CROSS_DATASET])]))
        cells = tuple(cell for column in self.sets for cell in column.cells if cell in known - self.seen)
        return Column(UNSEEN_MEAN, cells) if cells else None

    @cached_property
    def unnamed(self) -> list[str]:
        """The sets of the unseen mean whose forgeries cannot be told, by name, from those that were trained on."""
        rows = self._tests.query("exposure == @UNKNOWN and transfer != @UNKNOWN")
        counted = self.unseen.cells if self.unseen else ()
        return list(dict.fromkeys(cell.dataset for cell in _cells(rows) if cell in counted))

    @property
    def columns(self) -> list[Column]:
        return [*self.sets, self.unseen] if self.unseen else self.sets

    @property
    def distinct_columns(self) -> list[Column]:
        """Without a mean that only repeats a column."""
        return self.sets if self.unseen and self.unseen.cells in [own.cells for own in self.sets] else self.columns

    def differences(self) -> pd.DataFrame:
        """Every variant minus every earlier one, where the baseline is the first."""
        rows = []
        for other, variant in combinations(dict.fromkeys([self.baseline, *self.variants]), 2):
            for level in self.levels:
                for column in self.columns:
                    names = {"variant": variant, "minus": other, **column.labels, "level": level}
                    rows.append(names | named("auc_gain", self.difference(variant, other, column, level)))
        return pd.DataFrame(rows)

    @cached_property
    def summary(self) -> pd.DataFrame:
        """The metrics as mean and deviation over seeds, and each variant's AUC minus the baseline's."""
        by_seed = self._metrics.groupby(_KEYS, sort=False)
        counts = ["videos_listed", "videos_left_out", "videos_scored"]
        rows = by_seed[["method", "exposure", "transfer", *counts]].first().assign(seeds=by_seed.size())
        for name in COMPARED:
            rows[name], rows[f"{name}_std"] = by_seed[name].mean(), by_seed[name].std()
        videos, found = rows.videos_scored.to_dict(), []
        for keys in rows.index:
            sample, other = self._sample(keys), (self.baseline, *keys[1:])
            paired = keys != other and videos.get(other) == videos[keys]  # validation splits may differ
            gain = intervals.difference(sample, self._sample(other)) if paired else NONE
            found.append(named("auc", intervals.mean(sample)) | named("auc_gain", gain))
        rows = rows.reset_index().assign(**pd.DataFrame(found), baseline=self.baseline)
        order = rows.groupby(_KEYS[1:], sort=False).ngroup()  # the variants of one test stand together
        return rows.iloc[np.argsort(order, kind="stable")][["method", *rows.columns.drop("method")]]


def named(name: str, interval: Interval) -> dict[str, Any]:
    """An interval as columns of a table."""
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))
