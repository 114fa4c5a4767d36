"""What `train`, `tune` or `compare` was asked to do, and the command line that says it again."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from raybat import config
from raybat.commands.options import DEFAULTS, RunOptions, as_words
from raybat.plugins import loaded_plugins
from raybat.search.info import Command, RunInfo
from raybat.storage import Location, PathLike

if TYPE_CHECKING:
    from raybat.data.store import Store

    Data = PathLike | Store


@dataclass(frozen=True)
class Request:
    """None, or a missing key, is what the command did not name."""

    command: Command
    data: "Sequence[Data] | None" = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    options: RunOptions = field(default_factory=RunOptions)
    space: str | None = None  # a file's absolute path, or a method for its own space
    trials: int | None = None
    top_k: int | None = None
    confirm: int | None = None
    start_from: str | None = None
    methods: Sequence[str] | None = None  # each a method, or `name=method`
    seeds: int | None = None
    tune_trials: int | None = None
    matrix: bool | None = None
    tuned: Sequence[str] | None = None  # the methods whose settings are an earlier search's

    def over(self, base: "Request") -> "Request":
        """This request, with what it does not name taken from `base`."""
        named = {name: value for name, value in vars(self).items() if value is not None}
        named["settings"] = {**base.settings, **self.settings}
        named["options"] = {**base.options, **self.options}
        return replace(base, **named)

    def repeat(self, out: Location) -> str:
        """The command line of a complete request."""
        arguments = {
            "data": self.data and [address(data) for data in self.data],
            "out": out,
            "space": self.space,
            "trials": self.trials,
            "top_k": self.top_k,
            "confirm": self.confirm or None,
            "start_from": self.start_from,
            "methods": self.methods and ",".join(self.methods),
            "seeds": self.seeds,
            "tune_trials": self.tune_trials,
            "matrix": self.matrix or None,
            **self.options,
            "eval_data": [address(data) for data in self.options["eval_data"]],
            "select_on": [_name_or_address(entry) for entry in self.options["select_on"]],
            "plugins": [plugin.path for plugin in loaded_plugins()],
            "set": [f"{key}={_as_text(value)}" for key, value in self.settings.items()],
        }
        return shlex.join(["raybat", self.command, *as_words(arguments)])


def default_request(command: Command, demo: bool) -> Request:
    """What a new run takes for all that its command does not name."""
    request = Request(command, None, {"preset": "demo"} if demo else {}, DEFAULTS)
    if command == "tune":
        return replace(request, trials=config.DEMO_TRIALS if demo else config.TRIALS, top_k=config.TOP_K)
    if command == "compare":
        return replace(request, methods=config.split_names(config.COMPARED_METHODS), seeds=config.SEEDS)
    return request


def recorded_request(info: RunInfo) -> Request:
    """What a resumed run takes instead. The options for resources and time are each command's own."""
    fixed = info.invariants
    options: RunOptions = {
        **DEFAULTS,
        "workers": fixed.workers,
        "select_on": info.named("--select-on"),
        "eval_data": [data for data in info.named("--eval-data") if Location.of(data).exists()],
        "log_to": info.named("--log-to"),
        "pruning": "--no-pruning" not in shlex.split(info.repeat),
        "first_rung": next(map(int, filter(str.isdecimal, info.named("--first-rung"))), None),
        "prune_factor": info.prune_factor,
        "robustness": next(iter(info.named("--robustness")), DEFAULTS["robustness"]),
        "faces": "--no-faces" not in shlex.split(info.repeat),
        "face_model": next(filter(os.path.isfile, info.named("--face-model")), None),
    }
    request = Request(
        fixed.command,
        data=info.named("--data") or None,
        settings=dict(assignment.partition("=")[::2] for assignment in info.named("--set")),
        options=options,
        space=next(iter(info.named("--space")), None),
        methods=fixed.methods,
        seeds=fixed.seeds,
        tune_trials=fixed.tune_trials,
        matrix=fixed.matrix,
        tuned=info.tuned,
    )
    if fixed.command != "tune":
        return request
    return replace(request, trials=info.trials, top_k=info.top_k, confirm=info.confirm, start_from=fixed.start_from)


def address(data: "Data") -> str:
    return Location.of(getattr(data, "place", data)).uri  # type: ignore[arg-type]


def _name_or_address(entry: "Data") -> str:
    is_manipulation = isinstance(entry, str) and not Location.of(entry).exists()
    return str(entry) if is_manipulation else address(entry)


def _as_text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
