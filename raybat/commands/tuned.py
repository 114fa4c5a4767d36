"""What a new run takes from an earlier search: `compare --tuned` its winner, and `tune --start-from` its lessons."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from raybat.commands.plans import Plan, preset_name
from raybat.commands.request import address
from raybat.config import PRESETS, RUNTIME_KEYS, Settings, all_keys, keys_read
from raybat.errors import RaybatError
from raybat.search.info import Lesson, read_info
from raybat.search.record import Run
from raybat.search.space import Space
from raybat.storage import Location, PathLike

log = logging.getLogger(__name__)

Values = Mapping[str, Any]


def _search(option: str, place: PathLike) -> Run:
    run = Run(place)
    if run.command != "tune" or not run.ranked():
        raise RaybatError(f"{option} {place}: that is not a search with a result.")
    return run


def prior_of(place: PathLike, space: Space) -> list[Lesson]:
    """Its trials' values of the keys that are searched now, whether it searched them or fixed them."""
    from raybat.search.sampler import lessons_of

    run = _search("--start-from", place)
    if (method := run.ranked()[0].settings["method"]) != space.base.method:
        raise RaybatError(f"--start-from {place}: it searched {method}, and this search is of {space.base.method}.")
    if space.dimensions.keys().isdisjoint(run.info.space):
        raise RaybatError(f"--start-from {place}: it searched none of {', '.join(space.dimensions)}.")
    keys = [key for key in space.dimensions if key in run.ranked()[0].settings]
    lessons = lessons_of(run.searched(), keys, run.pruning.rungs)
    return [Lesson(settings=space.first | lesson.settings, rank=lesson.rank) for lesson in lessons]


def _winner(place: PathLike, methods: Sequence[str]) -> Run:
    run = _search("--tuned", place)
    if run.damaged:
        raise RaybatError(f"--tuned {place}: {next(iter(run.damaged.values()))}")
    if not run.info.finished:
        raise RaybatError(f"--tuned {place}: that search is not finished.")
    if (method := run.chosen().settings["method"]) not in methods:
        raise RaybatError(f"--tuned {place}: it tuned {method}, which is not among --methods.")
    if missing := sorted(run.info.invariants.settings.keys() - set(all_keys())):
        raise RaybatError(f"--tuned {place}: it set {missing[0]}, which a plugin declares. Add that --plugin.")
    return run


def tuned_settings(searches: Sequence[PathLike], methods: Sequence[str], named: Values, seeds: int) -> dict[str, Any]:
    """A winner's method gets its searched and its own settings, and every method the rest, such as the loss terms.

    The command's `named` settings come before those that a search only fixed. The seeds are fresh.
    """
    runs = [_winner(place, methods) for place in searches]
    given = {**PRESETS.get(preset_name(named), {}), **named}
    shared = {*Settings.model_fields, *keys_read("plain")}  # the loss terms too
    found: dict[str, Any] = {}
    untuned: dict[str, Any] = {}  # where a search began, for the methods that it did not tune
    for place, run in zip(searches, runs, strict=True):
        best, space = run.chosen().settings, run.info.space
        method, first = best["method"], run.searched()[0].settings
        if any(key.startswith(f"{method}.") for key in found):
            raise RaybatError(f"--tuned {place}: another --tuned has given {method} its settings already.")
        for key in (key for key in best if key in keys_read(method) - RUNTIME_KEYS - {"method", "seed"}):
            if key in space:
                found[f"{method}.{key}"] = best[key]
                if key in shared and key not in given:
                    untuned.setdefault(key, first[key])
            elif key in given:
                if _differs(best, key, given[key]):
                    log.info("%s was tuned with %s=%s, which this comparison changes.", method, key, best[key])
            elif key not in shared:
                found[f"{method}.{key}"] = best[key]
            elif found.setdefault(key, best[key]) != best[key]:
                raise RaybatError(
                    f"--tuned {place} had {key}={best[key]}, and another search {found[key]}. Choose with --set."
                )
    tuned = {run.info.methods[0] for run in runs}
    if others := [method for method in dict.fromkeys(methods) if method not in tuned]:
        log.warning("Not tuned, and so at a disadvantage: %s. --tune-trials tunes all alike.", ", ".join(others))
    used = {trial.settings["seed"] for run in runs for trial in run.trials.values()}
    seed = Settings(seed=named.get("seed", max(used) + 1)).seed
    if replayed := used & set(range(seed, seed + seeds)):
        raise RaybatError(
            f"Setting seed={seed}: seed {min(replayed)} chose the winner of --tuned, and would flatter it. "
            f"Take {max(used) + 1} or more."
        )
    return untuned | found | {"seed": seed}


def tuned_methods(searches: Sequence[PathLike]) -> list[str]:
    return [read_info(Location.of(place)).methods[0] for place in searches]


def check_still_unseen(searches: Sequence[PathLike], plan: Plan) -> None:
    """What chose a winner's settings must not be reported as unseen, so the comparison trains or selects on it too."""
    request, train_on = plan.request, {name.lower() for name in plan.extremes[0].train_on}
    if request.matrix:
        raise RaybatError("--tuned chose its settings on forgeries that a --matrix calls unseen. Use --tune-trials.")
    used = [*(request.data or ()), *request.options["select_on"]]
    known = {*map(address, used), *(entry.lower() for entry in used if isinstance(entry, str))}
    tested = set(map(address, request.options["eval_data"])) - known
    for place in searches:
        run = Run(place)
        selected, trained = run.info.named("--select-on"), run.chosen().settings["train_on"]
        if train_on and not trained:
            raise RaybatError(f"--tuned {place} chose its settings on every manipulation. Remove train_on.")
        names = [name for name in (*trained, *selected) if not Location.of(name).exists()]
        hidden = [name for name in names if train_on and name.lower() not in train_on | known]
        hidden += [data for data in (*run.info.named("--data"), *selected) if data in tested]
        if hidden:
            raise RaybatError(
                f"--tuned {place} chose its settings on {hidden[0]}, which this comparison would call unseen. "
                f"Add --select-on {hidden[0]}."
            )


def _differs(best: Values, key: str, value: Any) -> bool:
    parsed = Settings(**{**best, "warmup_epochs": 0, key: value})
    return parsed.model_dump(mode="json")[key] != best[key]


def searched_settings(searches: Sequence[PathLike], methods: Sequence[str]) -> dict[str, Any]:
    """For a comparison that resumes: it has the rest on record, and these show whether the winners are the same."""
    winners = [(run.chosen().settings, run.info.space) for run in (_winner(place, methods) for place in searches)]
    return {f"{best['method']}.{key}": best[key] for best, space in winners for key in space}
