"""From a request to its trials' settings, checked before Ray or torch is imported.

A new run takes what its command does not name from the defaults, and a resumed run from its own record.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from raybat.commands.options import check_counts, check_options
from raybat.commands.request import Request, default_request, recorded_request
from raybat.commands.variants import check_named, methods_by_name, values_of
from raybat.config import METHODS, PRESETS, RUNTIME_KEYS, Settings, keys_read, make_settings, read_yaml
from raybat.errors import RaybatError
from raybat.search import scheduler
from raybat.search.earlier import FORMAT_1_VALUES
from raybat.search.info import Lesson, RunInfo
from raybat.search.space import Space, Variant, dump_dimensions, fair_space, load_dimensions, load_space, space_around

Values = Mapping[str, Any]


@dataclass(frozen=True)
class Plan:
    request: Request  # complete
    spaces: dict[str, Space]  # by each variant's name; one that searches nothing has no dimensions
    rungs: list[int]
    prior: list[Lesson]
    manipulations: tuple[str, ...] = ()  # that a matrix trains on in turn; known once the data is open

    @cached_property
    def variants(self) -> list[Variant]:
        return [
            Variant(name, Space(space.settings(own), space.dimensions))
            for own in [{"train_on": manipulation} for manipulation in self.manipulations] or [{}]
            for name, space in self.spaces.items()
        ]

    def budget(self, variant: Variant) -> int:
        """The trials of this variant's search."""
        return variant.space.budget(self.request.trials or self.request.tune_trials or 0)

    @property
    def count(self) -> int:
        """All trials but those of `--confirm`."""
        seeds = 0 if self.request.command == "tune" else self.request.seeds or 1
        return sum(self.budget(variant) + seeds for variant in self.variants)

    @property
    def final_trial_count(self) -> int:
        """The trials of each variant that train fixed settings to the last epoch."""
        if self.request.command != "tune":
            return self.request.seeds or 1
        return (self.request.confirm or 0) * min((self.request.top_k or 0) + 1, self.count)

    def estimate_epoch_count(self, variant: Variant, concurrent: int) -> float:
        epochs = variant.space.base.epochs
        search_epochs = scheduler.epochs_to_come([], self.pruning, self.budget(variant), epochs, concurrent)
        return search_epochs + self.final_trial_count * epochs

    def estimate_segment_count(self, variant: Variant) -> float:
        """Return how often one of the variant's trials starts, or resumes after a rung."""
        promoted_fractions = [self.pruning.factor**-index for index in range(len(self.rungs) + 1)]
        return self.budget(variant) * sum(promoted_fractions) + self.final_trial_count

    @cached_property
    def extremes(self) -> list[Settings]:
        """Settings that stand for all trials in a check. The first is the first trial's."""
        return [settings for variant in self.variants for settings in variant.space.extremes()]

    @property
    def pruning(self) -> scheduler.Pruning:
        return scheduler.Pruning(self.rungs, self.request.options["prune_factor"])

    @property
    def under_train(self) -> bool:
        return self.request.options["workers"] > 1 or self.request.options["runner"] == "train"

    def deciding_settings(self) -> dict[str, Any]:
        """The settings that decide what the trials learn, as `Invariants.settings` holds them."""
        found: dict[str, Any] = {}
        for name, space in self.spaces.items():
            prefix = f"{name}." if self.request.command == "compare" else ""
            read = keys_read(space.base.method) - RUNTIME_KEYS
            own = space.base.model_dump(mode="json") | dump_dimensions(space.dimensions)
            found |= {prefix + key: value for key, value in own.items() if key in read}
        return found


def plan_run(request: Request, info: RunInfo | None = None) -> Plan:
    """With `info`, the plan resumes that run. Whether it may is for `resuming.check_unchanged` to say."""
    check_counts(vars(request))
    base = recorded_request(info) if info else default_request(request.command, demo=request.data is None)
    complete = request.over(base)
    if complete.matrix and not info and preset_name(complete.settings):  # a preset may name one manipulation
        complete = replace(complete, settings={"train_on": "", **complete.settings})
    check_options(complete.options)
    if info and (complete.confirm or 0) < info.confirm:
        raise RaybatError(f"--confirm {complete.confirm}: the run has {info.confirm} seeds, and none can be dropped.")
    if request.command == "compare":
        spaces = _comparison(request, complete, info)
    else:
        space = _resumed_space(request, info) if info else _new_space(complete)
        spaces = {space.base.method: space}
    extremes = [settings for space in spaces.values() for settings in space.extremes()]
    workers = complete.options["workers"]
    for settings in extremes:
        if settings.batch_size % (2 * workers):
            raise RaybatError(
                f"Setting batch_size={settings.batch_size}: each of {workers} workers needs as many real as "
                f"fake crops, so it must be a multiple of {2 * workers}."
            )
    make_settings({"seed": extremes[0].seed + (complete.seeds or complete.confirm or 0)})  # the last must be valid too
    is_as_recorded = info and not request.options.keys() & {"pruning", "first_rung", "prune_factor"}
    rungs = info.rungs if info and is_as_recorded else _rungs(complete, extremes)
    searches = any(space.dimensions for space in spaces.values())
    rungs = [rung for rung in rungs if searches and rung < extremes[0].epochs]
    return Plan(complete, spaces, rungs, info.prior if info else [])


def _rungs(request: Request, extremes: list[Settings]) -> list[int]:
    options, epochs, first = request.options, extremes[0].epochs, request.options["first_rung"]
    warmup = max(settings.epochs_of_warmup for settings in extremes)
    if first and not warmup < first < epochs:
        after = f"after the warm-up's {warmup} and " if warmup else ""
        raise RaybatError(f"--first-rung {first}: it must lie {after}before the last of the {epochs} epochs.")
    return scheduler.rungs(epochs, warmup, first, options["prune_factor"]) if options["pruning"] else []


def _new_space(request: Request) -> Space:
    if request.command == "tune":
        return load_space(request.space, request.settings)
    return Space(make_settings(request.settings), {})


def _comparison(request: Request, complete: Request, info: RunInfo | None) -> dict[str, Space]:
    methods, named = methods_by_name(complete.methods or []), request.settings if info else complete.settings
    check_named(methods, named)
    spaces = {}
    for name, method in methods.items():
        own = values_of(name, methods, named)
        if info and name in info.methods:
            defaults = make_settings({**_kept_values(request, info, name), **own}, method)
            spaces[name] = _still_searched(defaults, info.spaces.get(name, {}), own)
        else:
            spaces[name] = fair_space(method, own) if complete.tune_trials else Space(make_settings(own, method), {})
    if complete.tune_trials and not info and (bare := [name for name in spaces if not spaces[name].dimensions]):
        raise RaybatError(f"--tune-trials: the settings leave {bare[0]} nothing to search.")
    return spaces


def _recorded_values(info: RunInfo, name: str) -> dict[str, Any]:
    """The value that the run gave each setting that it did not search."""
    given = recorded_request(info).settings
    # Format 1 recorded only those that its command named, and its default for `compile` was false.
    runtime = {"compile": False} | {key: given[key] for key in RUNTIME_KEYS if key in given} | info.runtime
    recorded = {}
    for dotted, value in info.invariants.settings.items():
        owner, _, key = dotted.rpartition(".")
        if owner in ("", name) and key not in info.spaces.get(name, info.space):
            recorded[key] = value
    return {**FORMAT_1_VALUES, **runtime, **recorded}


def preset_name(values: Values) -> str:
    return str(values.get("preset", "")).strip().lower()


def _without(values: Values, keys: Values) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _kept_values(request: Request, info: RunInfo, name: str) -> dict[str, Any]:
    # The run's own preset names nothing, since its values may have changed with a release. Another names all of its.
    named = preset_name(request.settings)
    preset = {} if named == preset_name(recorded_request(info).settings) else PRESETS.get(named, {})
    return _without(_recorded_values(info, name), preset)


def _still_searched(defaults: Settings, recorded: Values, named: Values) -> Space:
    fixed = {key.removeprefix(f"{defaults.method}."): value for key, value in named.items()}
    return space_around(defaults, _without(load_dimensions(recorded), fixed))


def _resumed_space(request: Request, info: RunInfo) -> Space:
    values, named = _kept_values(request, info, info.methods[0]), request.settings
    if request.space and request.space not in METHODS:
        entries = read_yaml(request.space)
        return load_space(request.space, {**_without(values, entries | PRESETS.get(preset_name(entries), {})), **named})
    # A method's own space may have changed with a release too, so its name stands only for the method.
    defaults = make_settings({**values, **({"method": request.space} if request.space else {}), **named})
    return _still_searched(defaults, info.space, named)
