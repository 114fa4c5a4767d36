"""Whether tuning helped: a search's winner minus its defaults, on each test set."""

import math

import pandas as pd

from raybat.evaluation.comparison import (
    DEFAULTS,
    DIAGONAL,
    OFF_DIAGONAL,
    TUNED,
    UNSEEN_MEAN,
    Cell,
    Column,
    Comparison,
    named,
)
from raybat.evaluation.intervals import Interval
from raybat.report.formats import number, with_interval
from raybat.report.paper import CHANCE
from raybat.search.record import Run
from raybat.search.trial import COMPLETED

GAIN_COLUMNS = ["dataset", "manipulation", "level", "seeds", "auc_tuned", "auc_defaults"]
GAIN_COLUMNS += ["auc_gain", "auc_gain_low", "auc_gain_high", "verdict"]


def _winner(comparison: Comparison) -> str:
    return TUNED if TUNED in comparison.variants else DEFAULTS


def _gain(comparison: Comparison, column: Column, level: str) -> Interval:
    if _winner(comparison) == DEFAULTS:
        return Interval(0.0, 0.0, 0.0)  # they are the same models
    return comparison.difference(TUNED, DEFAULTS, column, level)


def where(column: Column) -> str:
    """The start of a sentence about a column."""
    means = {UNSEEN_MEAN: "Over the unseen sets", DIAGONAL: "On the diagonal", OFF_DIAGONAL: "Off the diagonal"}
    return means.get(column.title, f"On {column.title}")


def _outcome(gain: Interval) -> str:
    return "helped" if gain.low > 0 else "did harm" if gain.high < 0 else "made no clear difference"


def _sentence(comparison: Comparison, column: Column, level: str) -> str:
    winner, gain = _winner(comparison), _gain(comparison, column, level)
    auc, before = comparison.auc(winner, column, level), comparison.auc(DEFAULTS, column, level)
    if winner == DEFAULTS:
        text = f"tuning gained nothing: the defaults won, with a {level} AUC of {with_interval(auc)}."
    elif math.isnan(gain.value):
        text = f"the {level} AUC is {with_interval(auc)}, and there are no defaults to compare with."
    else:
        text = (
            f"tuning {_outcome(gain)}: {level} AUC {number(auc.value)} against the defaults' {number(before.value)}, "
        )
        text += f"a difference of {with_interval(gain, '+')}."
        by_frame = _gain(comparison, column, "frame")
        if _outcome(by_frame) != _outcome(gain):  # video AUC reaches 1 long before frame AUC does
            text += f" By frame it {_outcome(by_frame)}: {with_interval(by_frame, '+')}."
    if math.isnan(auc.low):
        text += " There are too few videos for an interval."
    elif auc.low <= CHANCE:
        text += " The chosen model is not clearly better than chance there."
    return f"{where(column)}, {text}"


def _caveats(comparison: Comparison, run: Run) -> list[str]:
    if not run.defaults():
        return ["The defaults have no model, so there is no telling whether tuning helped."]
    if _winner(comparison) == DEFAULTS:
        alone = len(run.ranked()) == 1
        return ["Only the defaults have a model." if alone else "No other settings beat the defaults on validation."]
    lines = [
        f"The defaults ({trial.trial_id}) were stopped after {len(trial.history)} of {trial.settings['epochs']} "
        "epochs, so the gain may be overstated."
        for trial in run.defaults()
        if trial.status != COMPLETED
    ]
    if (seeds := min(len(run.winners()), len(run.defaults()))) > 1:
        return [*lines, f"These are means over {seeds} fresh seeds, and the intervals count the luck of training."]
    return [*lines, "With one seed, the intervals omit the luck of training. --confirm 3 measures it."]


def _reported(comparison: Comparison, columns: list[Column]) -> list[Column]:
    """Each data set, and then those of `columns` that say something else."""
    found: dict[tuple[Cell, ...], Column] = {}
    for column in [*comparison.datasets, *columns]:
        found.setdefault(column.cells, column)
    return list(found.values())


def tuning_verdict(comparison: Comparison, run: Run) -> list[str]:
    columns = _reported(comparison, [comparison.unseen] if comparison.unseen else [])
    return [*(_sentence(comparison, column, "video") for column in columns), " ".join(_caveats(comparison, run))]


def tuning_gain(comparison: Comparison, run: Run) -> pd.DataFrame:
    """`tuning_gain.csv`."""
    winner, caveats, rows = _winner(comparison), _caveats(comparison, run), []
    for level in comparison.levels:
        for column in _reported(comparison, comparison.columns):
            row = {**column.labels, "level": level, "seeds": len(comparison.seeds(winner))}
            row["auc_tuned"] = comparison.auc(winner, column, level).value
            row["auc_defaults"] = comparison.auc(DEFAULTS, column, level).value
            row["verdict"] = " ".join([_sentence(comparison, column, level), *caveats])
            rows.append(row | named("auc_gain", _gain(comparison, column, level)))
    return pd.DataFrame(rows, columns=GAIN_COLUMNS)
