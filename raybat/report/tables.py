"""The detailed tables, and all that an evaluation prints and writes."""

from typing import Any

import pandas as pd

from raybat.evaluation.comparison import Comparison, pooled
from raybat.evaluation.conditions import CLEAN
from raybat.evaluation.intervals import Interval
from raybat.evaluation.protocol import IN_DOMAIN, SELECTED, TRAINED, UNKNOWN, UNSEEN
from raybat.report import formats, paper
from raybat.report.formats import Table, number, with_deviation, with_interval
from raybat.report.tuning import tuning_gain
from raybat.search.record import Run
from raybat.storage import Location

_ROW_NAMES = ["Data set", "Split", "Manipulation", "Transfer"]
_AT_THRESHOLD = {"accuracy": "Accuracy", "precision": "Precision", "recall": "Recall", "f1": "F1"}
_BY_VIDEO = "By video but for frame AUC, with fake as positive"


def _interval(row: Any, name: str, sign: str = "") -> str:
    return with_interval(Interval(row[name], row[f"{name}_low"], row[f"{name}_high"]), sign)


def _spread(row: Any, name: str) -> str:
    return with_deviation(row[name], row[f"{name}_std"])


def transfer(row: Any) -> str:
    """As in `cross-dataset`, with a caveat where the forgery is not plainly new to the model, or plainly known."""
    caveats = {SELECTED: "selected on", UNKNOWN: "unnamed forgery", TRAINED: "same forgery"}
    if (
        row["exposure"] == UNSEEN
        or row["transfer"] == UNKNOWN
        or (row["transfer"], row["exposure"]) == (IN_DOMAIN, TRAINED)
    ):
        return row["transfer"]
    return f"{row['transfer']} ({caveats[row['exposure']]})"


def _row_names(row: Any) -> list[str]:
    return [row["dataset"], row["split"], row["manipulation"], transfer(row)]


def _videos(row: Any) -> str:
    excluded = f" ({row['videos_left_out']} excluded)" if row["videos_left_out"] else ""
    return f"{row['videos_scored']} of {row['videos_listed']}{excluded}"


def _both_levels(rows: pd.DataFrame, *who: str) -> list[tuple[Any, Any]]:
    """Each clean test's row by video, and its row by frame or else that one again."""
    tests: dict[tuple[str, ...], dict[str, Any]] = {}
    for row in rows[rows.condition == CLEAN].to_dict("records"):
        tests.setdefault(tuple(row[key] for key in (*who, "dataset", "split", "manipulation")), {})[row["level"]] = row
    return [(own["video"], own.get("frame", own["video"])) for own in tests.values()]


def cross_dataset(metrics: pd.DataFrame) -> Table:
    header = ["Model", *_ROW_NAMES, "Videos scored", "Frame AUC [95%]", "Video AUC [95%]"]
    rows = []
    for video, frame in _both_levels(metrics, "trial_id"):
        aucs = ["-" if frame is video else _interval(frame, "auc"), _interval(video, "auc")]
        at_threshold = [number(video[name]) for name in _AT_THRESHOLD]
        rows.append([video["trial_id"], *_row_names(video), _videos(video), *aucs, *at_threshold])
    return Table([*header, *_AT_THRESHOLD.values()], rows, _BY_VIDEO)


def at_threshold(metrics: pd.DataFrame) -> Table:
    """Of one model, on each test set."""
    rows = [
        [row["dataset"], row["manipulation"], _videos(row), *(number(row[name]) for name in _AT_THRESHOLD)]
        for row, _ in _both_levels(metrics[metrics.split != "val"])
    ]
    title = f"{metrics.trial_id.iloc[0]} at its threshold, by video, with fake as positive"
    return Table(["Data set", "Manipulation", "Videos scored", *_AT_THRESHOLD.values()], rows, title)


def operating_points(metrics: pd.DataFrame) -> Table:
    names = {
        "average_precision": "AP",
        "eer": "EER",
        "tpr_at_1pct_fpr": "TPR at 1% FPR",
        "tpr_at_5pct_fpr": "TPR at 5% FPR",
        "balanced_accuracy": "Balanced accuracy",
        "f1_real": "F1, real as positive",
        "calibration_error": "Calibration error",
    }
    rows = [[*_row_names(row), *(number(row[name]) for name in names)] for _, row in _both_levels(metrics)]
    return Table([*_ROW_NAMES, *names.values()], rows, "By frame, where frames were scored")


def methods(comparison: Comparison) -> Table:
    gain = f"Minus {comparison.baseline} [95%]"
    header = ["Method", *_ROW_NAMES, "Videos scored", "Frame AUC ± sd", "Video AUC ± sd", gain]
    rows = []
    for video, frame in _both_levels(comparison.summary, "variant", "train_on"):
        name = " on ".join(filter(None, [video["variant"], video["train_on"]]))
        aucs = [
            "-" if frame is video else _spread(frame, "auc"),
            _spread(video, "auc"),
            _interval(video, "auc_gain", "+"),
        ]
        rows.append([name, *_row_names(video), _videos(video), *aucs, _spread(video, "accuracy"), _spread(video, "f1")])
    return Table([*header, "Accuracy ± sd", "F1 ± sd"], rows, _BY_VIDEO)


def aucs_by_condition(comparison: Comparison) -> pd.DataFrame:
    """Frame AUC over all of a test set's manipulations, with a row for each set and variant."""
    rows = pooled(comparison.summary.query("split != 'val' and level == 'frame'"))
    return rows.pivot_table("auc", ["dataset", "variant"], "condition", sort=False)


def robustness(comparison: Comparison) -> Table:
    aucs = aucs_by_condition(comparison)
    rows = [[variant, dataset, *map(number, own)] for (dataset, variant), own in aucs.iterrows()]
    return Table(["Method", "Data set", *aucs.columns], rows, "Frame AUC")


def terminal_tables(comparison: Comparison, chosen: str) -> list[str]:
    """The table that papers print, and what must be read with it."""
    parts = list(map(formats.text, paper.paper_tables(comparison)))
    if parts:
        parts.append(formats.paragraphs(paper.paper_notes(comparison, bold="A star")))
    tables = paper.matrix_tables(comparison, ["video"])
    if comparison.compares_methods and parts:
        tables += filter(None, [paper.against_baseline(comparison)])
    else:
        metrics = comparison.results.metrics
        tables.append(at_threshold(metrics[metrics.trial_id == chosen]))
    return [*filter(None, parts), *map(formats.text, tables)]


def write_tables(comparison: Comparison, run: Run | None, folder: Location) -> None:
    results = comparison.results
    numbers = {"metrics": results.metrics, "videos": results.videos}
    latex = {"metrics": [cross_dataset(results.metrics)], "robustness": [robustness(comparison)]}
    if comparison.compares_methods:
        numbers |= {"comparison": comparison.summary, "differences": comparison.differences()}
        latex["comparison"] = [methods(comparison)]
    if run and comparison.searched:
        numbers["tuning_gain"] = tuning_gain(comparison, run)
    for name, tables, numbers_of, notes in [
        ("table", paper.paper_tables(comparison), paper.paper_numbers, paper.paper_notes(comparison)),
        ("matrix", paper.matrix_tables(comparison, comparison.levels), paper.matrix_numbers, []),
    ]:
        if tables:
            numbers[name], latex[name] = numbers_of(comparison), tables
            (folder / f"{name}.md").write_bytes(formats.markdown(tables, notes).encode())
    for name, rows in numbers.items():
        (folder / f"{name}.csv").write_bytes(formats.spreadsheet(rows))
    for name, tables in latex.items():
        (folder / f"{name}.tex").write_bytes(formats.latex(*tables).encode())
