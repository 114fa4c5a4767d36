"""The tables that papers print: variants against test sets, and the cross-manipulation matrix."""

from typing import Any

import numpy as np
import pandas as pd

from raybat.evaluation.comparison import OFF_DIAGONAL, Column, Comparison
from raybat.evaluation.intervals import Sample
from raybat.report.formats import Table, number, with_deviation, with_interval

CHANCE = 0.5


def _text(sample: Sample | None) -> str:
    return with_deviation(sample.mean, sample.deviation) if sample else "-"


def _numbers(samples: dict[str, Sample | None]) -> dict[str, float]:
    found = {}
    for title, sample in samples.items():
        found[title], found[f"{title} std"] = (sample.mean, sample.deviation) if sample else (np.nan, np.nan)
    return found


def _is_seen(comparison: Comparison, column: Column) -> bool:
    return not comparison.seen.isdisjoint(column.cells)


def heading(comparison: Comparison, column: Column) -> str:
    return column.title + ("†" if _is_seen(comparison, column) else "")


def _best(samples: list[Sample | None]) -> list[int]:
    """The rows whose mean is the highest as it is printed. Nothing is best that is alone, or no better than chance."""
    means = {y: float(number(sample.mean)) for y, sample in enumerate(samples) if sample}
    return [y for y, mean in means.items() if len(means) > 1 and mean == max(means.values()) and mean > CHANCE]


def paper_tables(comparison: Comparison) -> list[Table]:
    """One for each level. There is none where no test set has both classes."""
    tables, variants, columns = [], comparison.variants, comparison.columns
    for level in comparison.levels if columns else ():
        samples = [[comparison.sample(variant, column, level) for variant in variants] for column in columns]
        rows = [[variant, *(_text(own[y]) for own in samples)] for y, variant in enumerate(variants)]
        bold = frozenset((y, x) for x, own in enumerate(samples, 1) for y in _best(own))
        header = ["Method", *(heading(comparison, column) for column in columns)]
        tables.append(Table(header, rows, f"{level.capitalize()} AUC", bold))
    return tables


def paper_notes(comparison: Comparison, bold: str = "Bold") -> list[str]:
    notes, counts = [], sorted({len(comparison.seeds(variant)) for variant in comparison.variants})
    if counts[-1] > 1:
        seeds = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
        notes.append(f"Mean ± standard deviation over {seeds} seeds.")
    if len(comparison.variants) > 1:
        notes.append(f"{bold} marks the best of a column, if that is above 0.5.")
    if any(_is_seen(comparison, column) for column in comparison.columns):
        mean = ", which the unseen mean leaves out" if comparison.unseen else ""
        notes.append(f"† marks a set with a forgery that was trained or selected on{mean}.")
    if names := ", ".join(comparison.unnamed):
        notes.append(
            f"The unseen mean counts {names}, which may hold a forgery that was trained on: not all have names."
        )
    return notes


def paper_numbers(comparison: Comparison) -> pd.DataFrame:
    rows = [
        {"level": level, "variant": variant, "seeds": len(comparison.seeds(variant))}
        | _numbers({column.title: comparison.sample(variant, column, level) for column in comparison.columns})
        for level in comparison.levels
        for variant in comparison.variants
    ]
    return pd.DataFrame(rows)


def against_baseline(comparison: Comparison) -> Table | None:
    others = [variant for variant in comparison.variants if variant != comparison.baseline]
    rows = [
        [column.title, *(with_interval(comparison.difference(own, comparison.baseline, column), "+") for own in others)]
        for column in comparison.distinct_columns
    ]
    title = f"Minus {comparison.baseline}, in video AUC [95%]"
    return Table(["Test set", *others], rows, title) if others and rows else None


def matrix(comparison: Comparison, variant: str, level: str) -> dict[str, dict[str, Sample | None]]:
    """By what was trained on, and by what was tested. The last column and the last row are means off the diagonal."""
    columns = comparison.manipulations
    every = [cell for column in columns for cell in column.cells]
    # In the columns' order, so that the diagonal is one.
    trained = dict.fromkeys(cell.train_on for cell in [*(c for c in every if c in comparison.diagonal), *every])

    def mean(cells: Any) -> Sample | None:
        cells = tuple(cells)
        return comparison.sample(variant, Column("", cells), level) if cells else None

    def off_diagonal(cells: Any) -> Sample | None:
        return mean(cell for cell in cells if cell not in comparison.diagonal)

    rows = {}
    for name in trained:
        rows[name] = {column.title: mean(cell for cell in column.cells if cell.train_on == name) for column in columns}
        rows[name][OFF_DIAGONAL] = off_diagonal(cell for cell in every if cell.train_on == name)
    means = {column.title: off_diagonal(column.cells) for column in columns}
    return rows | {OFF_DIAGONAL: means | {OFF_DIAGONAL: off_diagonal(every)}}


def matrix_tables(comparison: Comparison, levels: list[str]) -> list[Table]:
    tables = []
    for level in levels if comparison.is_matrix and comparison.manipulations else ():
        for variant in comparison.variants:
            found = matrix(comparison, variant, level)
            rows = [[name, *map(_text, own.values())] for name, own in found.items()]
            tables.append(Table(["Trained on", *found[OFF_DIAGONAL]], rows, f"{variant}, {level} AUC"))
    return tables


def matrix_numbers(comparison: Comparison) -> pd.DataFrame:
    rows = [
        {"level": level, "variant": variant, "train_on": name} | _numbers(own)
        for level in comparison.levels
        for variant in comparison.variants
        for name, own in matrix(comparison, variant, level).items()
    ]
    return pd.DataFrame(rows)
