"""The variants of a comparison: methods, or named versions of one, each with its settings."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from raybat.config import METHODS, epsilon_reader, make_settings, split_names
from raybat.errors import RaybatError, brief

Values = Mapping[str, Any]


def parse_methods(given: Sequence[str] | str) -> list[str]:
    """Each entry of `--methods`, as `METHOD` or `NAME=METHOD`."""
    entries: dict[str, str] = {}
    for entry in split_names(given):
        name, _, method = (part.strip().lower() for part in entry.rpartition("="))
        method = make_settings({}, method or "''").method
        if name and name != method and (name in METHODS or not re.fullmatch(r"[a-z0-9_+-]{1,40}", name)):
            raise RaybatError(
                f"--methods {brief(entry)}: a variant's name has only letters, digits, _, + and -, and is no method's."
            )
        if entries.setdefault(name or method, method) != method:
            raise RaybatError(f"--methods names {name} twice.")
    if not entries:
        raise RaybatError("--methods needs at least one method.")
    return [method if name == method else f"{name}={method}" for name, method in entries.items()]


def methods_by_name(entries: Sequence[str]) -> dict[str, str]:
    return {entry.partition("=")[0]: entry.rpartition("=")[2] for entry in entries}


def check_named(methods: Mapping[str, str], named: Values) -> None:
    if "method" in named:
        raise RaybatError("A comparison takes its methods from --methods. Remove the setting method.")
    if "epsilon" in named and len({epsilon_reader(method) for method in methods.values()} - {None}) > 1:
        example = next(method for method in methods.values() if epsilon_reader(method))
        raise RaybatError(f"epsilon has another unit in each adversary. Set it for each method: {example}.epsilon=...")


def values_of(name: str, methods: Mapping[str, str], named: Values) -> dict[str, Any]:
    """The named settings as one variant sees them: `NAME.key` comes before `METHOD.key`, and that before `key`."""
    others, own = {}, {}
    for dotted, value in named.items():
        owner, _, key = dotted.rpartition(".")
        if owner == name:
            own[f"{methods[name]}.{key}"] = value
        elif owner not in methods or owner in METHODS:
            others[dotted] = value
    return others | own
