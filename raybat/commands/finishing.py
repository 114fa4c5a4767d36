"""The end of a run: the choice of its model, and the evaluation. A run that is repeated does neither again."""

import shlex
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from statistics import fmean
from typing import Any

import pandas as pd
import yaml

from raybat.cluster.shipping import Shipment
from raybat.commands.datasets import RunData
from raybat.commands.evaluations import score_models, write_evaluation
from raybat.commands.mending import mend_models
from raybat.commands.plans import Plan
from raybat.commands.starting import START
from raybat.config import keys_read
from raybat.errors import RaybatError
from raybat.evaluation.conditions import conditions_of
from raybat.evaluation.score_cache import SCORE_CACHE
from raybat.models.saved import copy_model
from raybat.report.card import model_card
from raybat.search.info import write_info
from raybat.search.record import Run
from raybat.search.study import export_study
from raybat.search.trial import FAILED
from raybat.terminal import cell, counted, printable

# What the last evaluation was of, and what it printed; and its metrics.
RECEIPT, METRICS = "evaluation/.finished.json", "evaluation/.finished.parquet"


@dataclass
class RunResult:
    """A finished run. `str()` gives what the command prints."""

    run: Run
    metrics: pd.DataFrame
    summary: str  # of the evaluation

    @property
    def model(self) -> str:
        return (self.run.place / "best").uri

    @property
    def trials(self) -> pd.DataFrame:
        return self.run.table()

    def __str__(self) -> str:
        run, best = self.run, self.run.chosen()
        shown = {key: value for key, value in run.shown(best).items() if value is not None and key != "repeats"}
        settings = " ".join(f"{key}={cell(value)}" for key, value in shown.items())
        seeds = "".join(
            f"{name}{' (the defaults)' * run.trials[name].defaults}: mean objective "
            f"{fmean(trial.best.objective for trial in own):.4f} over {counted(len(own), 'fresh seed')}\n"
            for name, own in run.confirmed().items()
        )
        return printable(
            f"\n{run.text()}\n\n{seeds}Best settings by validation: {settings}\n"
            f"({best.trial_id}, epoch {best.best.epoch}, objective {best.best.objective:.4f})\n\n"
            f"{self.summary}\nModel: {self.model}\nTensorBoard: tensorboard --logdir {shlex.quote(run.place.uri)}"
        )


def _keep_best(run: Run) -> None:
    chosen, best = run.chosen(), run.place / "best"
    copy_model(run.model(chosen), best)
    read = keys_read(chosen.settings["method"])
    settings = {key: value for key, value in chosen.settings.items() if key in read}
    if settings["init_from"]:  # the original may change or go
        settings["init_from"] = (run.place / START).uri
    (best / "settings.yaml").write_bytes(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())


def _no_model(run: Run) -> RaybatError:
    failed = [trial for trial in run.trials.values() if trial.status == FAILED]
    if failed and len(failed) == len(run.trials):
        return RaybatError(f"Every trial failed. The first, {failed[0].trial_id}: {failed[0].reason}")
    if run.damaged:
        return RaybatError(next(iter(run.damaged.values())))
    return RaybatError("No trial got far enough within --max-hours. Repeat the command, with more, to go on.")


def _files(run: Run) -> list[str]:
    found = [f"{folder}/{name}" for folder in ("best", "evaluation") for name in (run.place / folder).names()]
    return sorted(name for name in [*found, *run.place.names()] if not name.rpartition("/")[2].startswith("."))


def _earlier_result(run: Run, subject: dict[str, Any]) -> RunResult | None:
    with suppress(OSError, RaybatError, KeyError, TypeError):  # whatever is wrong with it, evaluating again mends
        receipt = (run.place / RECEIPT).read_json()
        if run.info.finished and receipt["subject"] == subject and set(receipt["files"]) <= set(_files(run)):
            return RunResult(run, (run.place / METRICS).read_table(), receipt["summary"])
    return None


def _subject(run: Run, plan: Plan, data: RunData) -> dict[str, Any]:
    """All that an evaluation depends on."""
    return {
        "models": [run.model(trial).uri for trial in run.evaluated()],
        "trials": list(run.trials),
        "data": [store.info.fingerprint for store in data.evaluated],
        "conditions": conditions_of(plan.request.options["robustness"]),
        "faces": plan.request.options["faces"],
        "version": version("raybat"),
    }


def finish(run: Run, plan: Plan, data: RunData, plugins: Shipment) -> RunResult:
    """The choice is made from the record. Only then is any test crop read."""
    if earlier := _earlier_result(run, _subject(run, plan, data)):
        return earlier
    mend_models(run)
    if not (folders := list(map(run.model, run.evaluated()))):
        raise _no_model(run)
    options, tables, subject = plan.request.options, run.place / "evaluation", _subject(run, plan, data)
    (run.place / RECEIPT).remove()
    _keep_best(run)
    if run.info.space:
        export_study(run)
    gpus = options["gpus_per_worker"]
    scored, configs = score_models(folders, data.evaluated, subject["conditions"], gpus, plugins, tables / SCORE_CACHE)
    evaluation = write_evaluation(scored, configs, run, tables, run.place / "report.html", options["faces"])
    (run.place / "best/README.md").write_bytes(model_card(run.place / "best", evaluation.results).encode())
    (run.place / METRICS).write_table(evaluation.metrics)
    (run.place / RECEIPT).write_json({"subject": subject, "files": _files(run), "summary": str(evaluation)})
    run.info.finished = True
    write_info(run.place, run.info)
    return RunResult(run, evaluation.metrics, str(evaluation))
