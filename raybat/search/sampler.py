"""The settings of a search's next trial. The sampler is built anew from the record each time, so it has no state."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import optuna
from optuna.trial import TrialState, create_trial

from raybat.search.info import Lesson
from raybat.search.space import Space, choices_of, nearest
from raybat.search.study import distributions_of, quiet
from raybat.search.trial import FAILED, Trial

RANDOM_TRIALS = 6  # before TPE has enough to model; Optuna's 10 would take most of a small search
RETRIED_LESSONS = 2  # the best of an earlier search, which follow the defaults

Values = dict[str, Any]


def lessons_of(trials: Sequence[Trial], keys: Sequence[str], rungs: Sequence[int]) -> list[Lesson]:
    """What these trials teach: their order, by the last rung that each reached and its objective there, best first.

    Ranks, and not objectives, so that trials of different lengths and of different searches can stand together.
    """

    def merit(trial: Trial) -> tuple[int, float]:
        if trial.status == FAILED:
            return 0, 0.0
        stops = (stop for stop in (*rungs, trial.settings["epochs"]) if trial.objective_at(stop) is not None)
        return (stop, trial.objective_at(stop) or 0) if (stop := max(stops, default=0)) else (-1, 0.0)

    # A trial that failed for a cause outside itself, or has reached no rung, teaches nothing.
    judged = [trial for trial in trials if merit(trial)[0] >= 0 and not (trial.status == FAILED and trial.resumable)]
    return [
        Lesson(settings={key: trial.settings[key] for key in keys}, rank=(place + 0.5) / len(judged))
        for place, trial in enumerate(sorted(judged, key=merit, reverse=True))
    ]


def inside(space: Space, values: Mapping[str, Any]) -> Values:
    """The nearest values that the space holds."""
    moved = {key: nearest(dimension, values[key]) for key, dimension in space.dimensions.items()}
    return {key: value for key, value in space.settings(moved).model_dump(mode="json").items() if key in moved}


def _sampler(seed: int) -> optuna.samplers.BaseSampler:
    return optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS, multivariate=True, constant_liar=True)


def _modelled(space: Space, lessons: Sequence[Lesson], pending: Sequence[Values], seed: int) -> Values:
    distributions = distributions_of(space.dimensions)
    with quiet():
        study = optuna.create_study(direction="minimize", sampler=_sampler(seed))
        for lesson in lessons:
            study.add_trial(create_trial(value=lesson.rank, params=lesson.settings, distributions=distributions))
        for values in pending:
            study.add_trial(create_trial(state=TrialState.RUNNING, params=values, distributions=distributions))
        return study.ask(distributions).params


def random_values(space: Space, seed: int) -> Iterator[Values]:
    rng = random.Random(seed)
    grids = [choices_of(key, dimension) for key, dimension in space.dimensions.items()]
    for attempt in itertools.count(1):
        if all(grids):
            yield {key: rng.choice(grid) for key, grid in zip(space.dimensions, grids, strict=True)}
        else:
            yield _modelled(space, [], [], (seed + attempt) % 2**32)


def suggest(space: Space, trials: Sequence[Trial], rungs: Sequence[int], prior: Sequence[Lesson] = ()) -> Values:
    """Searched values that none of `trials` has. The space must hold such."""
    keys = list(space.dimensions)
    tried = [{key: trial.settings[key] for key in keys} for trial in trials]
    seed = (space.base.seed * 100_003 + len(trials)) % 2**32

    def proposals() -> Iterator[Values]:
        earlier = [Lesson(settings=inside(space, lesson.settings), rank=lesson.rank) for lesson in prior]
        yield from (lesson.settings for lesson in earlier[:RETRIED_LESSONS])
        own = lessons_of(trials, keys, rungs)
        taught = [lesson.settings for lesson in own]
        yield _modelled(space, [*earlier, *own], [values for values in tried if values not in taught], seed)
        yield from random_values(space, seed)

    def is_new(values: Values) -> bool:
        return not any(all(_same(values[key], other[key]) for key in keys) for other in tried)

    return next(filter(is_new, proposals()))


def _same(one: Any, other: Any) -> bool:
    """Two ways to a point of a grid can round differently."""
    return one == other or (isinstance(one, float) and abs(one - other) <= 1e-9 * abs(one))
