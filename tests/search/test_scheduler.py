import math
import random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raybat.search.scheduler import (
    Pruning,
    epochs_to_come,
    fillers,
    hopeless,
    most_checkpoints,
    must_wait,
    promoted,
    rungs,
)
from raybat.search.trial import Trial
from raybat.training.history import EpochResult


def trial_of(objectives, judged=0, status="running", warmup=0, name="trial", **role):
    history = [
        EpochResult(epoch=number, started=0, on_gpu=False, warmup=number <= warmup, objective=objective)
        for number, objective in enumerate(objectives, 1)
    ]
    settings = {"epochs": len(objectives)}
    return Trial(trial_id=name, settings=settings, history=history, judged=judged, status=status, **role)


def play(curves, pruning, workers, rng, watch=lambda trials: None):
    """A whole search, in which the workers finish their epochs in any order. The first curve is the defaults'."""
    to_begin = [trial_of(curve, name=str(number), defaults=not number) for number, curve in enumerate(curves)]
    trials = []
    while True:
        while sum(trial.status == "running" for trial in trials) < workers:
            if chosen := promoted(trials, pruning, not to_begin) or ([] if to_begin else fillers(trials, pruning)):
                chosen[0].status = "running"
            elif to_begin:
                trials.append(to_begin.pop(0))
            else:
                break
        if not (running := [trial for trial in trials if trial.status == "running"]):
            return trials
        trial = rng.choice(running)
        trial.judged += 1
        if trial.judged == len(trial.history):
            trial.status = "completed"
        elif must_wait(trial, pruning):
            trial.status = "waiting"
        for beaten in hopeless(trials, pruning, len(curves), workers):
            beaten.status = "pruned"
        watch(trials)


def test_rungs_follow_from_the_epochs_and_the_warm_up():
    assert [rungs(epochs, 0, None, 3) for epochs in (1, 4, 5, 15, 100)] == [[], [1, 3], [2], [2, 6], [12, 36]]
    assert rungs(15, 6, None, 3) == [8, 12] and rungs(15, 2, 4, 2) == [4, 6, 10]


@given(st.randoms(use_true_random=False), st.integers(1, 20), st.integers(1, 4), st.integers(2, 4))
def test_in_any_order_of_arrival_the_best_go_on_and_the_defaults_end(rng, count, workers, factor):
    levels = rng.sample(range(100), count)
    pruning = Pruning(rungs(9, 0, None, factor), factor)
    trials = play([[level / 100] * 9 for level in levels], pruning, workers, rng)
    best = sorted(trials, key=lambda trial: -trial.history[0].objective)
    assert len(trials) == count and trials[0].status == best[0].status == "completed"
    assert all(trial.judged > pruning.rungs[0] for trial in best[: math.ceil(count / factor)])
    assert all(trial.judged in (*pruning.rungs, 9) for trial in trials)


def test_a_weak_trial_gains_nothing_by_arriving_first():
    curves = [[level] * 6 for level in (0.5, 0.1, 0.6, 0.7, 0.8, 0.9)]
    assert [trial.judged for trial in play(curves, Pruning([2], 3), 1, random.Random(0))][:2] == [6, 2]


def test_a_worker_that_would_idle_takes_a_runner_up_but_never_prolongs_the_search():
    def filling(judged):
        first = trial_of([0.9] * 6, judged, name="first")
        others = [trial_of([level] * 6, 2, "waiting", name=str(level)) for level in (0.5, 0.7)]
        return [trial.trial_id for trial in fillers([first, *others], Pruning([2], 3))]

    assert filling(2) == ["0.7", "0.5"] and filling(3) == []
    filler = trial_of([0.7] * 6, 2, name="filler")
    others = [trial_of([0.9] * 6, 6, "completed"), trial_of([0.5] * 6, 2, "waiting")]
    assert fillers([filler, *others], Pruning([2], 3)) == []


def test_a_warm_up_is_compared_with_nothing():
    assert not must_wait(trial_of([0.1] * 6, 2, warmup=2), Pruning([2], 3))
    assert must_wait(trial_of([0.1] * 6, 2, warmup=1), Pruning([2], 3))


def test_without_pruning_a_waiting_trial_goes_on():
    trial = trial_of([0.1] * 6, 2, "waiting")
    assert promoted([trial], Pruning([], 3), all_begun=False) == [trial]


@pytest.mark.parametrize(("count", "epochs", "workers"), [(8, 6, 2), (24, 15, 1), (24, 15, 4), (60, 9, 2)])
def test_the_epochs_and_checkpoints_to_come_are_about_those_of_a_simulated_search(count, epochs, workers):
    pruning, rng, totals = Pruning(rungs(epochs, 0, None, 3), 3), random.Random(0), []
    held = []

    def watch(trials):
        held[-1] = max(held[-1], sum(trial.judged > 0 and not trial.ended for trial in trials))

    for _ in range(8):
        held.append(0)
        curves = [[level + rng.gauss(0, 0.1) for _ in range(epochs)] for level in rng.sample(range(count), count)]
        trials = play(curves, pruning, workers, rng, watch)
        totals.append(sum(trial.judged for trial in trials))
    assert epochs_to_come([], pruning, count, epochs, workers) == pytest.approx(fmean(totals), rel=0.15)
    assert most_checkpoints(pruning, count, workers) == pytest.approx(fmean(held), rel=0.2)
