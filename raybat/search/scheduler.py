"""Asynchronous successive halving (ASHA) with promotion, as pure functions of one search's trials.

A trial waits at a rung, and goes on once it is among the best that have reached it. So one that arrives early gains
nothing by it, and one that arrives late is not turned away by a bar that it would have met.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from raybat.search.trial import FAILED, RUNNING, WAITING, Trial

SHORT_EPOCHS = 4
# Promoting before all have arrived lets about this × √n more of n trials go on. A test holds it to a simulation.
EARLY_PROMOTIONS = 0.25
FILLERS = 0.4  # and so many for each further worker, at the end
CHECKPOINTS_EACH = 1.4  # that each further worker adds: its own trial's, and those of the runners-up kept for it


class Pruning(NamedTuple):
    rungs: Sequence[int]  # the epochs after which trials are compared
    factor: int  # one in this many goes on


def rungs(epochs: int, warmup: int, first: int | None, factor: int) -> list[int]:
    """They count from the end of the warm-up. By default the first is two steps of the factor before the last epoch.

    One epoch says little, so only a very short training is judged after it.
    """
    usual = max(math.ceil((epochs - warmup) / factor**2), 2 if epochs - warmup > SHORT_EPOCHS else 1)
    found, span = [], first - warmup if first else usual
    while warmup + span < epochs:
        found.append(warmup + span)
        span *= factor
    return found


def standing(trials: Sequence[Trial], rung: int) -> list[Trial]:
    """The trials that have reached a rung, best first by what they had then."""
    reached = [trial for trial in trials if trial.status != FAILED and trial.objective_at(rung) is not None]
    return sorted(reached, key=lambda trial: -(trial.objective_at(rung) or 0))


def must_wait(trial: Trial, pruning: Pruning) -> bool:
    """Whether the epoch that it has just finished ends at a rung. The defaults never wait, and nor does a warm-up."""
    compared = trial.stage == "search" and not trial.defaults and trial.objective_at(trial.judged) is not None
    return compared and trial.judged in pruning.rungs and trial.judged < trial.settings["epochs"]


def promoted(trials: Sequence[Trial], pruning: Pruning, all_begun: bool) -> list[Trial]:
    """The waiting trials that have earned more epochs, in the order in which they should get them.

    Once all trials have begun, the share rounds up and not down, so that at least one goes on at each rung. The low
    rungs then come first, since their trials have the longest way to go.
    """
    found = [trial for trial in trials if trial.status == WAITING and trial.judged not in pruning.rungs]
    for rung in pruning.rungs if all_begun else reversed(pruning.rungs):
        ranked = standing(trials, rung)
        places = math.ceil(len(ranked) / pruning.factor) if all_begun else len(ranked) // pruning.factor
        found += [trial for trial in ranked[:places] if trial.status == WAITING and trial.judged == rung]
    return found


def _epochs_to_next_stop(trial: Trial, pruning: Pruning) -> int:
    stops = [] if trial.defaults else [rung for rung in pruning.rungs if rung > trial.judged]
    return min([*stops, trial.settings["epochs"]]) - trial.judged


def fillers(trials: Sequence[Trial], pruning: Pruning) -> list[Trial]:
    """For a worker that would idle at the end: runners-up whose next stretch ends before an earned one does."""
    spare, waiting = {trial.trial_id: trial for trial in trials if trial.status == RUNNING}, []
    for rung in reversed(pruning.rungs):
        ranked = standing(trials, rung)
        waiting += [trial for trial in ranked if trial.status == WAITING and trial.judged == rung]
        for trial in ranked[math.ceil(len(ranked) / pruning.factor) :]:
            if not trial.defaults:  # it fills in itself, so it is no reason for another
                spare.pop(trial.trial_id, None)
    longest = max((_epochs_to_next_stop(trial, pruning) for trial in spare.values()), default=0)
    return [trial for trial in waiting if _epochs_to_next_stop(trial, pruning) <= longest]


def hopeless(trials: Sequence[Trial], pruning: Pruning, budget: int, concurrent: int) -> list[Trial]:
    """The waiting trials that so many have beaten that they can never go on. Their checkpoints can go."""
    places = math.ceil(budget / pruning.factor) + concurrent - 1
    beaten = ((trial, rung) for rung in pruning.rungs for trial in standing(trials, rung)[places:])
    return [trial for trial, rung in beaten if trial.status == WAITING and trial.judged == rung]


def epochs_to_come(trials: Sequence[Trial], pruning: Pruning, budget: int, epochs: int, concurrent: int) -> float:
    """About how many more epochs a search of `budget` trials will train, with `concurrent` of them at a time."""
    stops = [*(rung for rung in pruning.rungs if rung < epochs), epochs]
    left, passing = 0.0, float(budget)
    for start, stop in zip([0, *stops], stops, strict=False):
        begun = [
            trial for trial in trials if trial.judged > start or (trial.judged == start and trial.status == RUNNING)
        ]
        passing = max(passing, len(begun))
        left += (passing - len(begun)) * (stop - start)
        left += sum(max(0, stop - trial.judged) for trial in begun if trial.status == RUNNING)
        defaults = 1 - 1 / pruning.factor  # they go on even when they are not among the best
        early, filling = EARLY_PROMOTIONS * math.sqrt(passing), FILLERS * (concurrent - 1)
        passing = min(passing, passing / pruning.factor + early + defaults + filling)
    return left


def most_checkpoints(pruning: Pruning, budget: int, concurrent: int) -> float:
    """About how many trials hold a checkpoint at once, at the most."""
    waiting = budget / pruning.factor + CHECKPOINTS_EACH * (concurrent - 1) if pruning.rungs else 0
    return max(concurrent, waiting)
