"""The report's plots, each as an SVG image."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter
from sklearn.metrics import roc_curve

from raybat.evaluation.comparison import OFF_DIAGONAL, Comparison
from raybat.evaluation.conditions import CLEAN, KINDS, parse_condition
from raybat.evaluation.results import Scored
from raybat.report.paper import CHANCE, heading, matrix
from raybat.report.tables import aucs_by_condition
from raybat.search.record import Run
from raybat.search.space import Range
from raybat.search.trial import COMPLETED
from raybat.terminal import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart, and four more for a comparison of all methods.
COLOURS = [
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#222",
    "#882255",
    "#999933",
    "#888",
    "#328",
]
_STYLE = {
    "text.parse_math": False,  # a $ in a user's name is only a character
    "svg.fonttype": "none",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 8,
}
ROC_POINTS = 200


@contextmanager
def styled() -> Iterator[None]:
    """The browser draws the text, so a glyph that matplotlib's own font lacks is no cause for a warning."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield


def _panels(count: int, across: int = 4, width: float = 2.9, height: float = 2.7, **shared: Any) -> tuple[Any, Any]:
    across = min(count, across)
    down = math.ceil(count / across)
    figure = Figure((width * across + 0.6, height * down), layout="constrained")
    axes = figure.subplots(down, across, squeeze=False, **shared).ravel()
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def _svg(figure: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return printable(buffer.getvalue().decode()).encode()  # XML allows no control character, even in a user's name


def _colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def intervals(comparison: Comparison) -> bytes:
    """Each column of the paper's table, with its intervals."""
    columns, names = comparison.distinct_columns, comparison.variants
    if not columns:
        return b""
    figure, (axis,) = _panels(1, width=9, height=0.8 + len(columns) * (0.2 + 0.09 * len(names)))
    for number, name in enumerate(names):
        auc, low, high = zip(*(comparison.auc(name, column) for column in columns), strict=True)
        y = np.arange(len(columns)) + 0.7 * ((number + 0.5) / len(names) - 0.5)
        axis.hlines(y, low, high, color=_colour(number), linewidth=1.3)
        axis.plot(auc, y, "o", color=_colour(number), markersize=4)
    axis.axvline(CHANCE, color="#999", linestyle=":")
    axis.set_yticks(range(len(columns)), [heading(comparison, column) for column in columns])
    axis.set(ylim=(len(columns) - 0.5, -0.5), xlabel="video AUC, with its 95% interval")
    axis.grid(axis="y", visible=False)
    figure.legend(axis.lines[: len(names)], names, loc="outside right upper")
    return _svg(figure)


def heat_maps(comparison: Comparison) -> bytes:
    """Each variant's matrix, on one scale with chance in its middle."""
    tested = [column.title for column in comparison.manipulations]
    side = 1.5 + 0.5 * len(tested)
    figure, axes = _panels(len(comparison.variants), 3, side + 0.4, side)
    for axis, variant in zip(axes, comparison.variants, strict=True):
        rows = matrix(comparison, variant, "video")
        overall = rows.pop(OFF_DIAGONAL)[OFF_DIAGONAL]
        aucs = np.array([[one.mean if (one := own[name]) else np.nan for name in tested] for own in rows.values()])
        mesh = axis.pcolormesh(aucs, cmap="RdBu", vmin=0, vmax=1, edgecolors="white")
        for (y, x), auc in np.ndenumerate(aucs):
            colour = "white" if abs(auc - CHANCE) > 0.3 else "black"
            axis.text(x + 0.5, y + 0.5, "-" if np.isnan(auc) else f"{auc:.2f}", ha="center", va="center", color=colour)
        axis.set_xticks(np.arange(len(tested)) + 0.5, tested, rotation=35, ha="right", rotation_mode="anchor")
        axis.set_yticks(np.arange(len(rows)) + 0.5, list(rows))
        title = f"{variant}: {overall.mean:.3f} off the diagonal" if overall else variant
        axis.set(title=title, xlabel="tested on", ylabel="trained on", ylim=(len(rows), 0))
        axis.grid(visible=False)
    figure.colorbar(mesh, ax=list(axes), label="video AUC", shrink=0.8)
    return _svg(figure)


def roc_curves(scored: Sequence[Scored], by_variant: bool) -> bytes:
    """A panel for each test set. A line is a manipulation of one model, or a variant averaged over its models."""
    grid = np.linspace(0, 1, ROC_POINTS + 1)
    curves: dict[str, dict[str, list[np.ndarray]]] = {}
    for model, part, _, scores, _ in (entry for entry in scored if entry.is_clean_test):
        rows = part.crops.rows[["label", "manipulation"]].assign(score=scores).dropna(subset="score")
        if rows.label.nunique() < 2:
            continue
        for name in [model.variant] if by_variant else sorted(set(rows.manipulation[rows.label == 1])):
            own = rows if by_variant else rows[(rows.label == 0) | (rows.manipulation == name)]
            false_rate, true_rate, _ = roc_curve(own.label, own.score)
            curves.setdefault(part.name, {}).setdefault(name, []).append(np.interp(grid, false_rate, true_rate))
    if not curves:
        return b""
    figure, axes = _panels(len(curves), 3, 3.3, 3.3)
    for axis, (title, lines) in zip(axes, curves.items(), strict=True):
        drawn = [
            axis.plot([0, *grid], [0, *np.mean(each, 0)], color=_colour(n))[0] for n, each in enumerate(lines.values())
        ]
        axis.plot([0, 1], [0, 1], ":", color="#999")
        axis.set(title=title, xlabel="false-positive rate", ylabel="true-positive rate", aspect=1)
        axis.legend(drawn, list(lines), loc="lower right")
    return _svg(figure)


def robustness_curves(comparison: Comparison) -> list[tuple[str, bytes]]:
    """For each held-out set, a panel for each kind of damage."""
    plots = []
    for dataset, own in aucs_by_condition(comparison).groupby("dataset", sort=False):
        own = own.droplevel("dataset").dropna(axis=1, how="all")
        kinds: dict[str, list[str]] = {}
        for condition in own.columns.drop(CLEAN):
            kinds.setdefault(parse_condition(condition)[0], [CLEAN]).append(condition)
        if not kinds:
            continue
        figure, axes = _panels(
            len(kinds), 6 if len(kinds) <= 6 else 4, 1.7 if len(kinds) == 6 else 2.5, 2.3, sharey=True
        )
        names = list(own.index)
        for axis, (kind, conditions) in zip(axes, kinds.items(), strict=True):
            ticks = [condition.rpartition(":")[2] for condition in conditions]
            for name in names:
                colour = _colour(comparison.variants.index(name))
                axis.plot(ticks, own.loc[name, conditions].to_numpy(), "o-", color=colour, markersize=3)
            axis.axhline(CHANCE, color="#999", linestyle=":")
            axis.set_xlabel(KINDS[kind][0])
            axis.margins(x=0.15)
        axes[0].set_ylabel("frame AUC")
        figure.legend(axes[0].lines[: len(names)], names, loc="outside right upper")
        plots.append((str(dataset), _svg(figure)))
    return plots


def _roles(run: Run) -> dict[str, tuple[str, str]]:
    """By id, what a search's plots call each trial, and its colour. The winners may be its repeats on fresh seeds."""
    roles = {}
    named = [(run.winners(), "chosen", COLOURS[0]), (run.defaults(), "defaults", COLOURS[1])]
    for trial in run.ranked():
        alike = (
            (label, colour)
            for trials, label, colour in named
            if trials and all(trial.settings[key] == trials[0].settings[key] for key in run.info.space)
        )
        others = (COMPLETED, COLOURS[2]) if trial.status == COMPLETED else ("stopped early", "#aaa")
        roles[trial.trial_id] = next(alike, others)
    return roles


def history(run: Run, variants: Sequence[str]) -> bytes:
    """Each trial's objective by epoch; and for a search, its best by the order of trials."""
    searched = run.command == "tune"
    figure, axes = _panels(2 if searched else 1, 2, 5, 3)
    shown, roles = {}, _roles(run)
    for trial in reversed(run.ranked()):
        if searched:
            label, colour = roles[trial.trial_id]
            axes[1].plot(list(run.trials).index(trial.trial_id), trial.best.objective, "o", color=colour)
        elif trial.variant in variants:
            label, colour = trial.variant, _colour(variants.index(trial.variant))
        else:
            continue
        curve = [epoch.objective for epoch in trial.history]
        (shown[label],) = axes[0].plot(range(1, len(curve) + 1), curve, ".-", color=colour, linewidth=1)
    axes[0].set(xlabel="epoch", ylabel="validation objective")
    labels = list(shown)[::-1] if searched else [variant for variant in variants if variant in shown]
    figure.legend([shown[label] for label in labels], labels, loc="outside right upper")
    if searched:
        best = run.table().objective[[trial.stage == "search" for trial in run.trials.values()]].cummax().ffill()
        axes[1].plot(best, drawstyle="steps-post", color="#444", linewidth=1, zorder=1)
        axes[1].set(xlabel="trial", ylabel="best objective")
    for axis in axes:
        axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _svg(figure)


def importance(shares: dict[str, float]) -> bytes:
    figure, (axis,) = _panels(1, width=4.5, height=0.7 + 0.28 * len(shares))
    axis.barh(list(shares)[::-1], list(shares.values())[::-1], color=COLOURS[0], height=0.6)
    axis.set_xlabel("share of the objective's variance")
    axis.grid(axis="y", visible=False)
    return _svg(figure)


def slices(run: Run) -> bytes:
    figure, axes = _panels(len(run.info.dimensions), 5, 2.1, 2.4, sharey=True)
    ranked = run.ranked()[::-1]
    colours = [colour for _, colour in reversed(_roles(run).values())]
    for axis, (key, span) in zip(axes, run.info.dimensions.items(), strict=True):
        values = [trial.settings[key] if isinstance(span, Range) else str(trial.settings[key]) for trial in ranked]
        axis.scatter(values, [trial.best.objective for trial in ranked], c=colours, s=18)
        axis.set_xlabel(key)
        if isinstance(span, Range):
            axis.set_xscale("log" if span.log else "linear")
            axis.set_xticks((np.geomspace if span.log else np.linspace)(span.low, span.high, 3))
            axis.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.2g}"))
            axis.xaxis.set_minor_formatter(NullFormatter())
    axes[0].set_ylabel("best objective")
    return _svg(figure)
