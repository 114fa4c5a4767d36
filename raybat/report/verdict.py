"""The report's first lines: what the metrics support, and no more."""

import math

from raybat.evaluation.comparison import DIAGONAL, OFF_DIAGONAL, Column, Comparison
from raybat.evaluation.intervals import Interval
from raybat.evaluation.protocol import SELECTED, TRAINED, UNKNOWN, UNSEEN
from raybat.report.formats import with_interval
from raybat.report.paper import CHANCE
from raybat.report.tuning import tuning_verdict, where
from raybat.search.record import Run
from raybat.search.space import Range
from raybat.search.trial import COMPLETED

CHECKED_GROUPS = 20  # the fewest at which the intervals have been checked
EDGE = 0.05  # of a range, on its own scale
_OPENINGS = {
    UNSEEN: "On fakes that it never saw",
    UNKNOWN: "On held-out videos",
    SELECTED: "On what it was selected on",
    TRAINED: "On new videos that include a forgery it trained on",
}


def _kind(comparison: Comparison, column: Column) -> str:
    """Its key in _OPENINGS. A forgery with no name counts as unseen in another data set."""
    is_unseen = comparison.unseen and column.cells[0] in comparison.unseen.cells
    return UNSEEN if is_unseen else comparison.exposure(column.cells[0])


def _one_variant(comparison: Comparison) -> list[str]:
    variant = comparison.variants[0]
    aucs = {column: comparison.auc(variant, column) for column in comparison.sets}
    subject = "the chosen model" if len(comparison.seeds(variant)) == 1 else "the chosen settings"
    lines = []
    for kind, opening in _OPENINGS.items():
        own = sorted((column for column in aucs if _kind(comparison, column) == kind), key=lambda one: aucs[one].value)
        ends = [f"{with_interval(aucs[column])} on {column.title}" for column in own]
        if ends:
            reach = f"is {ends[0]}" if len(ends) == 1 else f"runs from {ends[0]} to {ends[-1]}"
            lines.append(f"{opening}, the video AUC of {subject if comparison.searched else variant} {reach}.")
    said = comparison.datasets if comparison.searched else []  # the sentences on tuning say it of these
    if near_chance := [column.title for column, auc in aucs.items() if auc.low <= CHANCE and column not in said]:
        lines.append(f"It is not clearly better than chance on {', '.join(near_chance)}.")
    return lines


def _aucs(comparison: Comparison, column: Column) -> dict[str, Interval]:
    """Of the variants that have scores there."""
    aucs = {variant: comparison.auc(variant, column) for variant in comparison.variants}
    return {variant: auc for variant, auc in aucs.items() if not math.isnan(auc.value)}


def _all_near_chance(comparison: Comparison, column: Column) -> bool:
    """False where there is no interval to tell by."""
    return all(auc.low <= CHANCE for auc in _aucs(comparison, column).values())


def _ranking(comparison: Comparison, column: Column) -> str:
    aucs = _aucs(comparison, column)
    if any(math.isnan(auc.low) for auc in aucs.values()):
        return f"{where(column)}, there are too few videos for an interval, so no method is named the best."
    if _all_near_chance(comparison, column):
        return f"{where(column)}, no method is clearly better than chance, so none is named the best."
    top, baseline = max(aucs, key=lambda variant: aucs[variant].value), comparison.baseline
    if len(aucs) == 1:
        return f"{where(column)}, {top} has a video AUC of {with_interval(aucs[top])}."
    text = f"{where(column)}, {top} has the highest video AUC, {with_interval(aucs[top])}."
    if baseline not in aucs:
        return text
    gains = {variant: comparison.difference(variant, baseline, column) for variant in aucs if variant != baseline}
    ahead = ", ".join(variant for variant, gain in gains.items() if gain.low > 0)
    behind = ", ".join(variant for variant, gain in gains.items() if gain.high < 0)
    if ahead or top != baseline:
        text += f" Clearly ahead of {baseline}: {ahead}." if ahead else f" None is clearly ahead of {baseline}."
    return f"{text} Clearly behind it: {behind}." if behind else text


def _several_variants(comparison: Comparison) -> list[str]:
    """Unseen sets come first. Where there are several, their mean speaks for them."""
    unseen = set(comparison.unseen.cells if comparison.unseen else ())
    new = [column for column in comparison.sets if unseen.issuperset(column.cells)]
    others = [column for column in comparison.sets if column not in new]
    if len(new) < 2:
        return [_ranking(comparison, column) for column in [*new, *others]]
    ranked = [comparison.columns[-1], *(column for column in new if column.title == OFF_DIAGONAL), *others]
    lines = [_ranking(comparison, column) for column in ranked]
    near_chance = [column.title for column in new if column not in ranked and _all_near_chance(comparison, column)]
    return [*lines, f"No method is clearly better than chance on {', '.join(near_chance)}."] if near_chance else lines


def verdict(comparison: Comparison, run: Run | None = None) -> list[str]:
    if not comparison.sets:
        return ["No test set has both classes, so there is no AUC. The table has the metrics that exist."]
    if run and comparison.searched:
        return [*tuning_verdict(comparison, run), *_one_variant(comparison)]
    alone = len(comparison.variants) == 1 and not comparison.is_matrix
    return _one_variant(comparison) if alone else _several_variants(comparison)


def _position(value: float, span: Range) -> float:
    """From 0 at the range's low end to 1 at its high end, on the range's own scale."""
    if span.log:
        return math.log(value / span.low) / math.log(span.high / span.low)
    return (value - span.low) / (span.high - span.low)


def _about_the_run(run: Run) -> list[str]:
    lines = []
    unfinished = [name for name, trial in run.trials.items() if trial.stage == "final" and trial.status != COMPLETED]
    if unfinished and run.command == "compare":
        lines.append(f"These trials did not finish, and are in no table: {', '.join(unfinished)}.")
    if run.damaged:
        lines.append(f"These trials have damaged files, and are in no table: {', '.join(run.damaged)}.")
    best = run.chosen().settings
    for key, span in run.info.dimensions.items() if run.command == "tune" else ():
        if not isinstance(span, Range):
            continue
        position = _position(best[key], span)
        if not EDGE < position < 1 - EDGE:
            lines.append(
                f"The best {key}, {best[key]:.3g}, lies at the {'low' if position < 0.5 else 'high'} edge of its "
                f"range, {span.low:.3g} to {span.high:.3g}. Widen the range, if the key allows."
            )
    return lines


def _about_small_sets(comparison: Comparison) -> list[str]:
    columns = [column for column in comparison.sets if column.title not in (DIAGONAL, OFF_DIAGONAL)]
    freedom, lines = {}, []
    for column in [*comparison.manipulations, *columns] if comparison.is_matrix else columns:
        samples = filter(None, (comparison.sample(variant, column) for variant in comparison.variants))
        freedom[column.title] = min((sample.groups.degrees_of_freedom for sample in samples), default=CHECKED_GROUPS)
    if alone := ", ".join(title for title, degrees in freedom.items() if not degrees):
        lines.append(
            f"These have no interval, since one class comes from a single group of related videos: {alone}. "
            "Nor has a mean that includes them."
        )
    if small := ", ".join(title for title, degrees in freedom.items() if 0 < degrees < CHECKED_GROUPS - 1):
        lines.append(f"Few independent groups of videos stand behind these, so their intervals are rough: {small}.")
    return lines


def cautions(comparison: Comparison, run: Run | None) -> list[str]:
    metrics, lines = comparison.results.metrics, []
    tests = metrics[metrics.split != "val"]
    if any(scored.set.crops.store.name.startswith("synthetic") for scored in comparison.results.scored):
        lines.append("Synthetic data shows that the pipeline works, and says nothing about real deepfakes.")
    if not tests[tests.fake > 0].exposure.isin([UNSEEN, UNKNOWN]).any():
        lines.append("No unseen forgery was evaluated, so nothing here shows transfer. Add --eval-data.")
    if comparison.unseen and (outside := ", ".join(tests.variant[tests.transfer == UNKNOWN].unique())):
        lines.append(f"The training data of {outside} is not known, so the unseen sets may not be new to it.")
    lines += _about_small_sets(comparison)
    if comparison.compares_methods and comparison.summary.seeds.min() < 2:
        lines.append("With one seed, the intervals omit the luck of training, which is often the larger part.")
    return lines + (_about_the_run(run) if run else [])
