"""Samplers and schedulers, replayed on the recorded curves: python -m benchmarks.replay [SEEDS]

A proposal gets the curve of the nearest recorded settings that the search has not used yet. Every search begins with
the defaults and has two workers, and an epoch takes each the same time. Its result is its best objective.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import optuna
from optuna.samplers import GPSampler, RandomSampler, TPESampler
from ray.tune.schedulers import ASHAScheduler

from benchmarks.curves import SETTINGS, read_curves
from raybat.config import PRUNE_FACTOR
from raybat.scoped import attribute
from raybat.search import sampler, scheduler
from raybat.search.agenda import Agenda
from raybat.search.info import Invariants, RunInfo
from raybat.search.record import Run
from raybat.search.space import Range, Space, Variant, dump_dimensions, load_space
from raybat.search.study import distributions_of, quiet
from raybat.search.trial import COMPLETED, RUNNING, WAITING, Trial
from raybat.terminal import table
from raybat.training.history import EpochResult

WORKERS, SEEDS, BUDGETS = 2, 40, (4, 8, 12, 16)
SPACE = load_space("ct2", SETTINGS)
RECORDS = [record | {"settings": sampler.inside(SPACE, record["settings"])} for record in read_curves()]
EPOCHS = SPACE.base.epochs

Search = Callable[[int, int], tuple[int, float]]  # from its trials and its seed to its epochs and its result


def in_unit_cube(values: dict[str, Any]) -> np.ndarray:
    spans = [(values[key], span) for key, span in SPACE.dimensions.items() if isinstance(span, Range)]
    ends = np.array([(np.log if span.log else np.array)([value, span.low, span.high]) for value, span in spans])
    return (ends[:, 0] - ends[:, 1]) / (ends[:, 2] - ends[:, 1])


PLACES = np.array([in_unit_cube(record["settings"]) for record in RECORDS])


def take_nearest(values: dict[str, Any], unused: list[int]) -> dict[str, Any]:
    number = unused.pop(int(np.argmin(((PLACES[unused] - in_unit_cube(values)) ** 2).sum(1))))
    return RECORDS[number]


def stock(kind: Any, asha: dict[str, int] | None, trials: int, seed: int) -> tuple[int, float]:
    """As Tune's OptunaSearch does it, a stopped trial is told to Optuna with its last objective."""
    study, distributions = (
        optuna.create_study(direction="maximize", sampler=kind(seed=seed)),
        distributions_of(SPACE.dimensions),
    )
    judge = ASHAScheduler("epoch", "objective", "max", EPOCHS, **asha) if asha else None
    unused, seen = list(range(len(RECORDS))), []
    running: list[SimpleNamespace] = []
    while running or len(RECORDS) - len(unused) < trials:
        while len(running) < WORKERS and (begun := len(RECORDS) - len(unused)) < trials:
            record = take_nearest(study.ask(distributions).params if begun else SPACE.first, unused)
            running.append(SimpleNamespace(trial_id=begun, record=record, epoch=0))
            if judge:
                judge.on_trial_add(None, running[-1])
        for trial in list(running):
            seen.append(trial.record["curves"]["objective"][trial.epoch])
            trial.epoch += 1
            result = {"epoch": trial.epoch, "objective": seen[-1]}
            if trial.epoch == EPOCHS or (judge and judge.on_trial_result(None, trial, result) == judge.STOP):
                running.remove(trial)
                values = trial.record["settings"]
                study.add_trial(optuna.trial.create_trial(value=seen[-1], params=values, distributions=distributions))
    return len(seen), max(seen)


def raybat(trials: int, seed: int, first_rung: int | None = None) -> tuple[int, float]:
    """The product's own agenda, on a record that is never written."""
    fixed = Invariants(command="tune", workers=1, data="", select_on=[], settings={})
    pruning: dict[str, Any] = {
        "rungs": scheduler.rungs(EPOCHS, 0, first_rung, PRUNE_FACTOR),
        "prune_factor": PRUNE_FACTOR,
    }
    info = RunInfo(
        invariants=fixed,
        trials=trials,
        space=dump_dimensions(SPACE.dimensions),
        methods=["ct2"],
        top_k=1,
        repeat="",
        **pruning,
    )
    run, unused, curves = Run("never-written", info), list(range(len(RECORDS))), {}
    agenda = Agenda(run, [Variant("ct2", Space(SPACE.settings({"seed": seed}), SPACE.dimensions))])
    running: list[Trial] = []
    while True:
        while len(running) < WORKERS and (trial := agenda.next()):
            if trial.trial_id not in curves:
                record = take_nearest(trial.settings, unused)
                trial.settings |= record["settings"]
                run.trials[trial.trial_id], curves[trial.trial_id] = trial, record["curves"]["objective"]
            trial.status = RUNNING
            running.append(trial)
        if not running:
            return sum(one.judged for one in run.trials.values()), run.chosen().best.objective
        for trial in running:
            trial.judged += 1
            objective = curves[trial.trial_id][trial.judged - 1]
            trial.history.append(EpochResult(epoch=trial.judged, started=0, on_gpu=False, objective=objective))
            trial.status = (
                COMPLETED if trial.judged == EPOCHS else WAITING if scheduler.must_wait(trial, run.pruning) else RUNNING
            )
        running = [trial for trial in running if trial.status == RUNNING]


def raybat_with(kind: Any, trials: int, seed: int) -> tuple[int, float]:
    """raybat's scheduler under another of Optuna's samplers."""
    with attribute(sampler, "_sampler", lambda seed: kind(seed=seed)):
        return raybat(trials, seed)


BASELINE = "TPE, stock ASHA"
SEARCHES: dict[str, Search] = {
    "random": partial(stock, RandomSampler, None),
    "TPE": partial(stock, TPESampler, None),
    "GP": partial(stock, GPSampler, None),
    BASELINE: partial(stock, TPESampler, {"grace_period": 1, "reduction_factor": 4}),  # Ray's defaults
    "TPE, stock ASHA from epoch 2, by 3": partial(stock, TPESampler, {"grace_period": 2, "reduction_factor": 3}),
    "raybat": raybat,
    "raybat's scheduler, random": partial(raybat_with, RandomSampler),
    "raybat's scheduler, GP": partial(raybat_with, partial(GPSampler, n_startup_trials=sampler.RANDOM_TRIALS)),
    "raybat, --first-rung 1": partial(raybat, first_rung=1),
}


def epochs_to_reach(result: float, points: Sequence[np.ndarray]) -> float | None:
    epochs, results = np.transpose(points)
    return float(np.interp(result, np.maximum.accumulate(results), epochs)) if results.max() >= result else None


def main(seeds: int = SEEDS) -> None:
    means = {}
    with quiet():
        for name, search in SEARCHES.items():
            own = range(seeds // 4 if "GP" in name else seeds)  # a GP takes many times as long to ask
            means[name] = [np.mean([search(trials, seed) for seed in own], axis=0) for trials in BUDGETS]
            print(name, "is done", file=sys.stderr, flush=True)
    goal = means[BASELINE][-1][1]
    rows = [
        [name, *(f"{result:.4f} in {epochs:.0f}" for epochs, result in own), epochs_to_reach(goal, own)]
        for name, own in means.items()
    ]
    finals = [max(record["curves"]["objective"]) for record in RECORDS]
    print(f"{len(RECORDS)} curves, from {min(finals):.4f} to {max(finals):.4f}. The defaults reach {finals[0]:.4f}.")
    print(
        table(["Mean result, and epochs", *(f"{trials} trials" for trials in BUDGETS), f"Epochs to {goal:.4f}"], rows)
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
