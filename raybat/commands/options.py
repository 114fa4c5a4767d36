"""The options that runs share. The command line, the Python keywords and the repeat command are all made from these."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from numbers import Integral
from typing import Annotated, Any, NamedTuple, TypedDict, cast, get_args

from raybat import config
from raybat.config import flag
from raybat.errors import RaybatError, unknown
from raybat.evaluation.conditions import conditions_of
from raybat.storage import PathLike

# Past these, a count is surely a slip of the hand.
LIMITS = {"trials": 10_000, "top_k": 1_000, "seeds": 100, "workers": 1_024, "max_concurrent": 10_000}
LIMITS |= {"tune_trials": 10_000, "confirm": 100, "first_rung": 10_000, "prune_factor": 100}
LEAST = {"confirm": 0, "prune_factor": 2}
FOR_SEVERAL_TRIALS = ("max_concurrent", "pruning", "first_rung", "prune_factor")


class Option(NamedTuple):
    kind: type  # of a word on the command line
    default: Any  # () for an option that can be repeated
    metavar: str | None
    help: str


class RunOptions(TypedDict, total=False):
    eval_data: Annotated[Sequence[Any], Option(str, (), "D", "Data sets to evaluate on.")]
    select_on: Annotated[
        Sequence[Any], Option(str, (), "NAME", "Manipulations or data sets whose validation split counts too.")
    ]
    workers: Annotated[int, Option(int, 1, "N", "DDP workers for each trial.")]
    runner: Annotated[str | None, Option(str, None, "train|actor", "Run a one-worker trial under Ray Train, or not.")]
    gpus_per_worker: Annotated[
        float | None, Option(float, None, "N", "A fraction shares a GPU, and 0 uses none. By default, a probe decides.")
    ]
    max_concurrent: Annotated[int | None, Option(int, None, "N", "The most trials that run at once.")]
    grow_to: Annotated[
        Sequence[str], Option(str, (), "nodes=N,cpus=N,gpus=N", "Workers that an autoscaler can add, and their size.")
    ]
    max_hours: Annotated[
        float | None, Option(float, None, "H", "Stop training after this long, and evaluate the best so far.")
    ]
    pruning: Annotated[bool, Option(bool, True, None, "Whether a search stops weak trials early.")]
    first_rung: Annotated[
        int | None, Option(int, None, "EPOCH", "When trials are first compared. By default it follows from epochs.")
    ]
    prune_factor: Annotated[int, Option(int, config.PRUNE_FACTOR, "N", "One in this many trials goes on at a rung.")]
    robustness: Annotated[str, Option(str, config.ROBUSTNESS, "SET", "none, quick, full, or kinds such as h264,pgd.")]
    faces: Annotated[bool, Option(bool, True, None, "Whether the report shows pictures from the data.")]
    face_model: Annotated[PathLike | None, Option(str, None, "FILE", "YuNet's ONNX file, in place of downloading it.")]
    log_to: Annotated[Sequence[str], Option(str, (), "mlflow|wandb", "Also send the trials and their curves there.")]
    plugins: Annotated[
        Sequence[PathLike], Option(str, (), "FILE.py", "Python files that add backbones, adversaries or loss terms.")
    ]


OPTIONS: dict[str, Option] = {name: get_args(hint)[1] for name, hint in RunOptions.__annotations__.items()}
DEFAULTS = cast(RunOptions, {name: option.default for name, option in OPTIONS.items()})


# Whether this process is the `raybat` command itself. Only then may a training take over its threads and allocator.
is_own_process = ContextVar("is_own_process", default=False)


def as_list(given: Any) -> list[Any]:
    """One path is a list of one, and not of its letters."""
    return list(given) if isinstance(given, list | tuple) else [given]


def named_options(given: Mapping[str, Any]) -> RunOptions:
    """The options that a caller named. None names nothing."""
    for name in given.keys() - OPTIONS.keys():
        raise TypeError(unknown("keyword argument", name, OPTIONS))
    named = {name: value for name, value in given.items() if value is not None}
    lists = {name: as_list(value) for name, value in named.items() if OPTIONS[name].default == ()}
    return cast(RunOptions, named | lists)


def check_counts(values: Mapping[str, Any]) -> None:
    for name, limit in LIMITS.items():
        count, least = values.get(name), LEAST.get(name, 1)
        if count is not None and not (isinstance(count, Integral) and least <= int(count) <= limit):
            raise RaybatError(f"{flag(name)} {count}: must be a whole number from {least} to {limit}.")


def check_options(options: RunOptions) -> None:
    """Check a complete set of options."""
    check_counts(options)
    workers, runner = options["workers"], options["runner"]
    gpus, hours = options["gpus_per_worker"], options["max_hours"]
    if hours is not None and not hours > 0:
        raise RaybatError(f"--max-hours {hours}: must be above 0.")
    if runner not in (None, "actor", "train"):
        raise unknown("--runner", str(runner), ("actor", "train"))
    if runner == "actor" and workers > 1:
        raise RaybatError(f"--runner actor runs one worker, and --workers {workers} needs --runner train.")
    if gpus and not 0.01 <= gpus <= 1:
        raise RaybatError(f"--gpus-per-worker {gpus:g}: must be 0, or from 0.01 to 1. For more, raise --workers.")
    if gpus and gpus < 1 and workers > 1:
        raise RaybatError("--gpus-per-worker below 1 needs --workers 1: NCCL cannot put two ranks on one GPU.")
    conditions_of(options["robustness"])


def as_words(options: Mapping[str, Any]) -> list[str]:
    """The command line's words for options, without those at their defaults."""
    words = []
    for name, value in options.items():
        if value is None or (name in OPTIONS and value == OPTIONS[name].default):
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
            continue
        for entry in as_list(value):
            words += [flag(name), os.fspath(entry) if isinstance(entry, os.PathLike) else str(entry)]
    return words


def documents_options[Function: Callable[..., Any]](function: Function) -> Function:
    """Write the options into a docstring, in place of its line `**options`, or those of them that it takes by name."""
    parameters = inspect.signature(function).parameters
    names = [name for name in OPTIONS if "options" in parameters or name in parameters]
    lines = "\n    ".join(f"{name}: {OPTIONS[name].help}" for name in names)
    function.__doc__ = inspect.cleandoc(function.__doc__ or "").replace("**options", lines)
    return function
