"""`report.html`: one page that needs no other file, no script and no network."""

import base64
import math
from collections.abc import Sequence
from typing import Any

import cv2
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from raybat.config import keys_read
from raybat.data.media.images import resize
from raybat.evaluation.comparison import Comparison
from raybat.evaluation.metrics import LEAST_REAL_VIDEOS
from raybat.evaluation.results import Scored
from raybat.models.saved import ModelConfig
from raybat.report import paper, plots, tables
from raybat.report.formats import Table, number
from raybat.report.verdict import cautions, verdict
from raybat.search.record import Run
from raybat.search.study import compared_epoch, importances
from raybat.search.trial import COMPLETED
from raybat.storage import Location
from raybat.terminal import cell, printable
from raybat.training.paths import BLUR_PREVIEW_FILE

MISTAKES, MISTAKE_SIDE = 8, 128  # of each class, in each set


def _embedded(content: bytes, kind: str = "svg+xml") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}" if content else ""


def _mistakes(scored: Scored, videos: pd.DataFrame, faces: bool) -> list[list[dict[str, Any]]]:
    """The reals and the fakes that were scored most wrongly, worst first. Each is shown by its worst crop."""
    wrong = videos[(videos.trial_id == scored.model.trial_id) & (videos.dataset == scored.set.name) & ~videos.correct]
    crops = scored.set.crops
    errors = (crops.rows.label - scored.scores).abs()

    def picture(video: str) -> str:
        crop = resize(crops[errors[crops.rows.sequence == video].idxmax()], MISTAKE_SIDE, MISTAKE_SIDE)
        return _embedded(cv2.imencode(".jpg", crop[..., ::-1])[1].tobytes(), "jpeg")

    return [
        [row | {"image": picture(row["video"]) if faces else ""} for row in own.head(MISTAKES).to_dict("records")]
        for _, own in wrong.groupby("label")
    ]


def _previews(run: Run) -> list[tuple[str, str]]:
    """The sigma maps of each variant's best trial."""
    trials = run.ranked() if run.command == "compare" else [run.chosen()]
    best = {trial.variant: trial for trial in reversed(trials)}
    files = {f"{name}, {trial.trial_id}": run.model(trial) / BLUR_PREVIEW_FILE for name, trial in sorted(best.items())}
    return [(title, _embedded(file.read_bytes(), "png")) for title, file in files.items() if file.exists()]


def _compute(run: Run) -> Table:
    trials = run.table().assign(variant=[trial.variant for trial in run.trials.values()])
    finished = [trial.stage == "final" and trial.status == COMPLETED for trial in run.trials.values()]
    seconds = trials[finished].groupby("variant", sort=False).worker_seconds.mean()
    rows = [[str(name), f"{own / 60:.1f}", f"{own / seconds.iloc[0]:.2f}"] for name, own in seconds.items()]
    return Table(["Method", "Worker minutes for one model", f"Against {seconds.index[0]}"], rows)


def _settings(comparison: Comparison, configs: Sequence[ModelConfig]) -> Table:
    """The settings of each variant, but for those in which its models differ."""
    variants = {scored.model.trial_id: scored.model.variant for scored in comparison.results.scored}
    shown: dict[str, dict[str, Any]] = {}
    for config in configs:
        own = {key: value for key, value in config.settings.items() if key in keys_read(config.settings["method"])}
        before = shown.get(variants[config.trial_id], own)
        shown[variants[config.trial_id]] = {key: value for key, value in own.items() if before.get(key) == value}
    rows = []
    for key in dict.fromkeys(key for own in shown.values() for key in own):
        values = [own.get(key) for own in shown.values()]
        if any(value not in (None, "", []) for value in values):
            rows.append([key, *(", ".join(map(cell, one)) if isinstance(one, list) else cell(one) for one in values)])
    return Table(["Setting", *shown], rows)


def _validation(configs: Sequence[ModelConfig]) -> Table:
    """The objective of each model in the tables, and whatever else validation measured."""
    names = list(dict.fromkeys(name for config in configs for name in config.validation))
    rows = [
        [config.trial_id, str(config.epoch), *(number(config.validation.get(name, math.nan)) for name in names)]
        for config in configs
    ]
    return Table(["Model", "Epoch", *names], rows)


def _search(run: Run, comparison: Comparison) -> dict[str, Any]:
    weighed = comparison.searched and len(run.info.space) > 1
    shares = importances(run) if weighed else {}
    return {
        "trials": Table(*run.cells()),
        "history": _embedded(plots.history(run, comparison.variants)),
        "weighed": weighed,
        "epoch": compared_epoch(run) if shares else None,
        "importance": _embedded(plots.importance(shares)) if shares else "",
        "slices": _embedded(plots.slices(run)) if comparison.searched else "",
        "compute": _compute(run) if run.command == "compare" else None,
    }


def _title(comparison: Comparison) -> str:
    metrics = comparison.results.metrics
    names = f"A search of {metrics.method.iloc[0]}" if comparison.searched else ", ".join(comparison.variants)
    return f"{names} on {metrics.dataset.iloc[0]}"


def write_report(
    file: Location,
    comparison: Comparison,
    chosen: str,
    configs: Sequence[ModelConfig],
    methods: str,
    run: Run | None,
    faces: bool,
) -> None:
    """The model `chosen` is shown in detail. Without `faces`, the page holds no picture made from the data."""
    results, compared = comparison.results, comparison.compares_methods
    own = [scored for scored in results.scored if scored.model.trial_id == chosen]
    own_metrics = results.metrics[results.metrics.trial_id == chosen]
    commands = [run.info.repeat] if run else [config.provenance.get("command") for config in configs]
    matrices = paper.matrix_tables(comparison, comparison.levels)
    template = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    with plots.styled():
        page = template.get_template("page.html").render(
            title=_title(comparison),
            chosen=chosen,
            variant=own[0].model.variant,
            threshold=own[0].model.threshold,
            compared=compared,
            paper=paper.paper_tables(comparison),
            notes=paper.paper_notes(comparison),
            verdict=verdict(comparison, run),
            cautions=cautions(comparison, run),
            differences=paper.against_baseline(comparison),
            intervals=_embedded(plots.intervals(comparison)),
            matrices=matrices,
            heat_maps=_embedded(plots.heat_maps(comparison)) if matrices else "",
            details=tables.methods(comparison) if compared else tables.cross_dataset(own_metrics),
            all_models=tables.cross_dataset(results.metrics) if len(own) < len(results.scored) else None,
            operating_points=tables.operating_points(own_metrics),
            least_reals=LEAST_REAL_VIDEOS,
            roc=_embedded(plots.roc_curves(results.scored if compared else own, compared)),
            robustness=[(name, _embedded(plot)) for name, plot in plots.robustness_curves(comparison)],
            robustness_table=tables.robustness(comparison),
            search=_search(run, comparison) if run else None,
            validation=_validation(configs),
            previews=_previews(run) if run and faces else [],
            mistakes=[(one.set.name, _mistakes(one, results.videos, faces)) for one in own if one.is_clean_test],
            methods=methods,
            stores={scored.set.name: scored.set.crops.store for scored in results.scored},
            settings=_settings(comparison, configs) if configs else None,
            commands=list(filter(None, dict.fromkeys(commands))),
        )
    file.write_bytes(printable(page).encode())
