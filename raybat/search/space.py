"""A search space: a YAML file of ranges, choices and fixed settings, checked before anything starts."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from raybat.config import (
    METHODS,
    SHARED_KEYS,
    Number,
    Settings,
    check_key,
    explain,
    keys_read,
    make_settings,
    read_yaml,
    type_of,
)
from raybat.config.registry import Setting, loss_terms
from raybat.errors import RaybatError, brief

log = logging.getLogger(__name__)

_LISTS = ("train_on", "data_weights", "objective")  # their values are lists, and not choices
MOST_STEPS = 100_000  # a range with more counts as continuous
_PACKAGE = Path(__file__).parents[1]


class Range(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    low: Number
    high: Number
    log: bool = False
    step: Number | None = None


Dimension = Range | list[Any]  # a list holds choices


def is_whole(key: str) -> bool:
    return type_of(key) is int


def choices_of(key: str, dimension: Dimension) -> Sequence[Any]:
    """Every value that a dimension holds. Empty for a continuous one."""
    if isinstance(dimension, list):
        return dimension
    low, high, step = dimension.low, dimension.high, dimension.step
    if is_whole(key):
        return range(int(low), int(high) + 1, int(step or 1))
    if not step or (high - low) / step > MOST_STEPS:
        return []
    return [min(high, low + step * number) for number in range(int((high - low) / step + 1e-9) + 1)]


@dataclass(frozen=True)
class Space:
    base: Settings  # with each searched key at its first trial's value
    dimensions: dict[str, Dimension]

    @property
    def first(self) -> dict[str, Any]:
        return {key: getattr(self.base, key) for key in self.dimensions}

    @property
    def size(self) -> int:
        """How many different settings it holds, or more than any search tries."""
        return math.prod(len(choices_of(key, one)) or MOST_STEPS for key, one in self.dimensions.items())

    def budget(self, asked: int) -> int:
        """How many of the trials that were asked for a search of it has, since no setting is tried twice."""
        return min(asked, self.size) if self.dimensions else 0

    def settings(self, searched: Mapping[str, Any]) -> Settings:
        return make_settings({**self.base.model_dump(), **searched})

    def extremes(self) -> list[Settings]:
        """The first trial, and each searched key at each end of its range or at each choice."""
        others = [{key: value} for key, dimension in self.dimensions.items() for value in _ends(dimension)]
        return [self.base, *map(self.settings, others)]


class Variant(NamedTuple):
    """One thing that a run trains: a method with its settings, of which some may be searched."""

    name: str
    space: Space


def dump_dimensions(dimensions: Mapping[str, Dimension]) -> dict[str, Any]:
    return {key: d.model_dump(exclude_defaults=True) if isinstance(d, Range) else d for key, d in dimensions.items()}


def load_dimensions(dumped: Mapping[str, Any]) -> dict[str, Dimension]:
    return {key: Range(**entry) if isinstance(entry, dict) else entry for key, entry in dumped.items()}


def _packaged(method: str) -> dict[str, Any]:
    """A built-in method's file: inside the package in a wheel, and beside it in a checkout."""
    paths = [folder / "search_spaces" / f"{method}.yaml" for folder in (_PACKAGE, _PACKAGE.parent)]
    return next((read_yaml(path) for path in paths if path.is_file()), {})


def _declared(settings: Iterable[Setting]) -> dict[str, Any]:
    return {setting.name: setting.search for setting in settings if setting.search is not None}


def own_space(method: str) -> dict[str, Any]:
    """A method's own file, or else what each of its adversaries searches alone; and the loss terms' ranges."""
    entries = _packaged(method)
    for adversary in [] if entries else METHODS[method].adversaries:
        entries |= _packaged(adversary.method or adversary.name) | _declared(adversary.all_settings)
    for term in loss_terms():
        entries |= _declared(term.all_settings)
    return entries | {"method": method}


def _ends(dimension: Dimension) -> list[Any]:
    if isinstance(dimension, list):
        return dimension
    return [dimension.low, dimension.high, *([dimension.low + dimension.step] if dimension.step else [])]


def _range(key: str, entry: dict[str, Any]) -> Range:
    if type_of(key) not in (int, float):
        raise RaybatError(f"{key} is not a number, so give it a list of choices.")
    if is_whole(key):  # kernel sizes are odd, and batch sizes even
        entry = {"step": 2 if key in ("kernel_size", "batch_size") else 1, **entry}
    try:
        span = Range(**entry)
    except ValidationError as error:
        raise RaybatError(f"{key} takes low, high, and perhaps log or step. {explain(error)}") from None
    if span.low >= span.high:
        raise RaybatError(f"the range of {key} is empty: low {span.low:g} is not below high {span.high:g}.")
    if span.step is not None and not 0 < span.step <= span.high - span.low:
        raise RaybatError(f"the step of {key} must be above 0 and fit its range.")
    if span.log and (span.low <= 0 or span.step != (1 if is_whole(key) else None)):
        raise RaybatError(f"{key} has log: true, which needs low above 0 and no step.")
    return span


def nearest(dimension: Dimension, value: Any) -> Any:
    if isinstance(dimension, list):
        return value if value in dimension else dimension[0]
    value = min(max(value, dimension.low), dimension.high)
    if dimension.step:
        return dimension.low + dimension.step * int((value - dimension.low) / dimension.step + 1e-9)
    return value


def load_space(name: str | Path | None, values: Mapping[str, Any]) -> Space:
    """The space in a file, or the method's own. A key in `values` is fixed, and no longer searched."""
    if name and (name not in METHODS or Path(name).is_file()):
        path, entries = str(name), read_yaml(name)
    else:
        method = str(name or make_settings(values).method)
        path, entries = f"The space {method}", own_space(method)
    space = _space(path, entries, values)
    if not space.dimensions:
        raise RaybatError(f"{path}: nothing is left to search. To train one setting, use raybat train.")
    return space


def fair_space(method: str, values: Mapping[str, Any]) -> Space:
    """For a comparison: the method's own settings, and those that all methods share, which are `plain`'s."""
    return _space(f"The space {method}", own_space("plain") | own_space(method), {**values, "method": method})


def space_around(defaults: Settings, dimensions: Mapping[str, Dimension]) -> Space:
    """Its first trial is the defaults, or the nearest settings that it holds."""
    first = {key: nearest(dimension, getattr(defaults, key)) for key, dimension in dimensions.items()}
    first = {key: round(value) if is_whole(key) else value for key, value in first.items()}
    return Space(make_settings(defaults.model_dump() | first), dict(dimensions))


def _space(path: str, entries: Mapping[str, Any], values: Mapping[str, Any]) -> Space:
    searched = {key: entry for key, entry in entries.items() if isinstance(entry, dict | list) and key not in _LISTS}
    fixed = {key: entry for key, entry in entries.items() if key not in searched}
    named = {brief(given["method"]).strip().lower() for given in (fixed, values) if "method" in given}
    if len(named) > 1:
        raise RaybatError(f"{path} is a space for {brief(fixed['method'])}, but method is {brief(values['method'])}.")
    try:
        method = make_settings(fixed, *named).method
        if "preset" in searched:
            raise RaybatError("preset cannot be searched. Search its settings.")
        for key in entries.keys() - {"preset"}:
            check_key(key)
            if key not in keys_read(method):
                raise RaybatError(f"{method} does not read {key}, so it does not belong in its space.")
            if key in searched and key in SHARED_KEYS:
                raise RaybatError(f"{key} cannot be searched: trials that differ in it are not comparable.")
    except RaybatError as error:
        raise RaybatError(f"{path}: {error}") from None
    defaults = make_settings({**fixed, **values})
    given = defaults.model_dump()
    dimensions: dict[str, Dimension] = {}
    try:
        for key, entry in searched.items():
            if not entry:
                raise RaybatError(f"the range of {key} is empty.")
            dimension = _range(key, entry) if isinstance(entry, dict) else entry
            checked = [getattr(make_settings({**given, key: value}), key) for value in _ends(dimension)]
            if key not in values and f"{method}.{key}" not in values:
                dimensions[key] = dimension if isinstance(dimension, Range) else list(dict.fromkeys(checked))
    except RaybatError as error:
        raise RaybatError(f"{path}: {error}") from None
    space = space_around(defaults, dimensions)
    for key, value in space.first.items():
        if value != getattr(defaults, key):
            log.warning("%s lacks the default %s, so the trial called the defaults has %s=%s.", path, key, key, value)
    return space
