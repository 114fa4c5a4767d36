"""The evaluation job: score models on the cluster, and write the scores, the metrics and the report."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from raybat.cluster.resources import check_shared
from raybat.cluster.scoring_tasks import score_sets
from raybat.cluster.shipping import Shipment, pack_plugins
from raybat.commands.datasets import Datasets
from raybat.commands.mending import check_model, whole_models
from raybat.data.store import Store
from raybat.errors import RaybatError
from raybat.evaluation.comparison import DEFAULTS, TUNED, Comparison
from raybat.evaluation.conditions import CLEAN
from raybat.evaluation.outside import outside_scores
from raybat.evaluation.pairing import on_common_videos
from raybat.evaluation.protocol import plan_sets
from raybat.evaluation.results import ModelInfo, Results, Scored, tabulate
from raybat.evaluation.score_cache import SCORE_CACHE
from raybat.evaluation.seen import read_seen
from raybat.locks import exclusive
from raybat.models.saved import ModelConfig, find_model, read_config
from raybat.report.formats import paragraphs
from raybat.report.methods import methods_paragraph
from raybat.report.page import write_report
from raybat.report.tables import terminal_tables, write_tables
from raybat.report.verdict import cautions, verdict
from raybat.search.info import is_run
from raybat.search.record import Run
from raybat.storage import Location, PathLike, check_free_or_own
from raybat.terminal import printable

log = logging.getLogger(__name__)

MARKER = "evaluation.json"


@dataclass
class Evaluation:
    """`str()` gives the table that papers print, and what it supports."""

    folder: Location  # of the scores and the tables
    report: Location
    results: Results
    summary: str

    @property
    def metrics(self) -> pd.DataFrame:
        return self.results.metrics

    def __str__(self) -> str:
        return printable(f"{self.summary}\n\nTables: {self.folder}\nReport: {self.report}")


def _in_run(model: ModelInfo, run: Run) -> ModelInfo:
    """With the rows that its run gives it."""
    trial = run.trials[model.trial_id]
    if run.command == "tune":
        variants = {own.trial_id: TUNED for own in run.winners()} | {own.trial_id: DEFAULTS for own in run.defaults()}
        return model._replace(variant=variants.get(trial.trial_id, ""))
    train_on = ", ".join(trial.settings["train_on"]) if run.info.invariants.matrix else ""
    return model._replace(variant=trial.variant, train_on=train_on)


def _score_each(
    folders: Sequence[Location],
    stores: Sequence[Store],
    conditions: list[str],
    gpus: float | None,
    plugins: Shipment,
    keep: Location | None,
    same_frames: bool = False,
) -> list[tuple[ModelConfig, list[Scored]]]:
    """Each model is scored on what is new to it. Those that have seen the same are scored together."""
    configs = [read_config(folder) for folder in folders]
    counts = [config.settings["eval_frames"] for config in configs]
    if same_frames and len(set(counts)) > 1:
        counts = [0] * len(counts)
    alike: dict[tuple[str, int], list[int]] = {}
    for number, config in enumerate(configs):
        alike.setdefault((config.exposure.model_dump_json(), counts[number]), []).append(number)
    plans = [(own, plan_sets(stores, read_seen(folders[own[0]]), frames)) for (_, frames), own in alike.items()]
    scored: list[list[Scored]] = [[] for _ in folders]
    for numbers, sets in plans:
        work = [(part.crops, [CLEAN] if part.split == "val" else conditions) for part in sets]
        probabilities = score_sets([folders[number] for number in numbers], work, gpus, plugins, keep)
        for at, number in enumerate(numbers):
            config, method = configs[number], configs[number].settings["method"]
            model = ModelInfo(config.trial_id, method, config.settings["seed"], config.threshold, variant=method)
            for part, (_, names), scores in zip(sets, work, probabilities, strict=True):
                scored[number] += [Scored(model, part, name, own) for name, own in zip(names, scores[at], strict=True)]
    return list(zip(configs, scored, strict=True))


def score_models(
    folders: Sequence[Location],
    stores: Sequence[Store],
    conditions: list[str],
    gpus: float | None,
    plugins: Shipment,
    keep: Location | None = None,
) -> tuple[list[Scored], list[ModelConfig]]:
    """Scores are written to the folder `keep` as they come, and what it holds is not scored again."""
    found = _score_each(folders, stores, conditions, gpus, plugins, keep)
    return [entry for _, own in found for entry in own], [config for config, _ in found]


def write_evaluation(
    scored: list[Scored], configs: list[ModelConfig], run: Run | None, folder: Location, report: Location, faces: bool
) -> Evaluation:
    if run:
        models = {model: _in_run(model, run) for model in {entry.model for entry in scored}}
        scored = [entry._replace(model=models[entry.model]) for entry in scored]
    results = tabulate(on_common_videos(scored))
    comparison = Comparison(results, searched=bool(run and run.command == "tune"))
    variants = dict(zip(results.metrics.trial_id, results.metrics.variant, strict=True))
    chosen = run.chosen().trial_id if run and run.chosen().trial_id in variants else next(iter(variants))
    configs = [config for config in configs if variants.get(config.trial_id)]
    methods = methods_paragraph(comparison, configs, run)
    (folder / "scores.parquet").write_table(results.scores())
    (folder / "methods.txt").write_bytes(f"{methods}\n".encode())
    write_tables(comparison, run, folder)
    write_report(report, comparison, chosen, configs, methods, run, faces)
    sentences = filter(None, [verdict(comparison, run), cautions(comparison, run)])
    summary = "\n\n".join([*terminal_tables(comparison, chosen), *map(paragraphs, sentences)])
    return Evaluation(folder, report, results, summary)


@dataclass
class _Source:
    """A run, a model, or a CSV of another detector's scores, which has no `folders`."""

    place: Location
    run: Run | None
    folders: list[Location]

    @staticmethod
    def at(place: Location, is_one_of_several: bool) -> "_Source":
        if place.name.lower().endswith(".csv") and place.is_file():
            return _Source(place, None, [])
        if not is_run(place):
            check_model(folder := find_model(place))
            return _Source(place, None, [folder])
        run = Run(place)
        models = whole_models(run)
        for problem in run.damaged.values():
            log.warning("%s", problem)
        if not (trials := run.evaluated()):
            raise RaybatError(f"The run {place} has no model yet. Repeat its command to finish it.")
        if is_one_of_several and run.command == "tune":
            trials = sorted(run.winners(), key=lambda trial: trial is not run.chosen())
        return _Source(place, run, [models[trial.trial_id] for trial in trials])

    def renamed(self, model: ModelInfo, name: str) -> ModelInfo:
        """Beside other sources, its models go by this name."""
        variant = name
        if self.run and self.run.command == "compare":
            own = _in_run(model, self.run)
            variant = f"{name}/{own.variant}" + (f" on {own.train_on}" if own.train_on else "")
        return model._replace(trial_id=f"{name}/{model.trial_id}" if self.run else name, variant=variant)


def source_names(places: Sequence[Location]) -> list[str]:
    """The shortest end of each path that tells it from the others, and says more than `best`."""
    paths = [place.uri.split("/") for place in places]
    names = []
    for path in paths:
        ends = (path[-count:] for count in range(1, len(path) + 1))
        unique = (end for end in ends if sum(other[-len(end) :] == end for other in paths) == 1)
        telling = (end for end in unique if not re.fullmatch(r"best|epoch-\d+|config\.json|model\.safetensors", end[0]))
        names.append("/".join(next(telling, path)))
    short = [re.sub(r"(?i)\.csv$", "", name) for name in names]
    return short if len(set(short)) == len(short) else names


def _score_sources(
    sources: Sequence[_Source], stores: Sequence[Store], conditions: list[str], plugins: Shipment, keep: Location
) -> tuple[list[Scored], list[ModelConfig]]:
    files = {source.place: outside_scores(source.place, stores) for source in sources if not source.folders}
    folders = [folder for source in sources for folder in source.folders]
    found = dict(
        zip(folders, _score_each(folders, stores, conditions, None, plugins, keep, len(sources) > 1), strict=True)
    )
    scored, configs = [], []
    for source, name in zip(sources, source_names([source.place for source in sources]), strict=True):
        models: list[tuple[ModelConfig | None, list[Scored]]] = [found[folder] for folder in source.folders]
        for config, own in models or [(None, files[source.place])]:
            model = source.renamed(own[0].model, name) if len(sources) > 1 else own[0].model
            scored += [entry._replace(model=model) for entry in own]
            configs += [config.model_copy(update={"trial_id": model.trial_id})] if config else []
    return scored, configs


def evaluate_sources(
    places: Sequence[Location],
    data: Sequence[PathLike | Store],
    datasets: Datasets,
    out: Location,
    conditions: list[str],
    faces: bool,
) -> Evaluation:
    """Each of `places` is a run, a model, or a CSV of another detector's scores."""
    plugins, places = pack_plugins(), list(dict.fromkeys(places))
    check_free_or_own(out, MARKER, "evaluation")
    sources = [_Source.at(place, len(places) > 1) for place in places]
    named = " and ".join(sorted(place.uri for place in places))
    if (out / MARKER).exists() and (before := (out / MARKER).read_json()["source"]) != named:
        raise RaybatError(f"{out} holds the evaluation of {before}. Choose another --out.")
    stores = [datasets.open(entry, for_testing=True) for entry in data]
    with exclusive(out):
        for source in sources:
            for folder in source.folders[:1]:
                check_shared(folder, "the model")
        scored, configs = _score_sources(sources, stores, conditions, plugins, out / SCORE_CACHE)
        (out / MARKER).write_json({"source": named})
        run = sources[0].run if len(sources) == 1 else None
        return write_evaluation(scored, configs, run, out, out / "report.html", faces)
