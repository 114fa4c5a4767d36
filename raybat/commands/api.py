"""The commands that run on Ray, each as one function. They check their input before they import anything heavy."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack, get_args

from raybat import config
from raybat.commands.options import RunOptions, as_list, documents_options, named_options
from raybat.commands.plans import Plan, plan_run
from raybat.commands.request import Request
from raybat.commands.resuming import earlier_run
from raybat.commands.starting import with_starting_settings
from raybat.commands.variants import methods_by_name, parse_methods
from raybat.config import note_unread, split_names
from raybat.errors import RaybatError, unknown
from raybat.evaluation.conditions import conditions_of
from raybat.plugins import using_plugins
from raybat.search.info import Command, is_run
from raybat.storage import Location, PathLike
from raybat.terminal import resumable

if TYPE_CHECKING:
    from raybat.commands.dry_run import Estimate
    from raybat.commands.evaluations import Evaluation
    from raybat.commands.finishing import RunResult
    from raybat.commands.request import Data
    from raybat.data.store import Store

Values = Mapping[str, Any] | None
_OWN_ARGUMENTS = Request.__dataclass_fields__.keys() - {"command", "data", "options"}


@documents_options
def prepare(
    source: PathLike,
    out: PathLike,
    *,
    frames: int | None = None,
    test_frames: int | None = None,
    splits: PathLike | None = None,
    ratios: Sequence[float] | str | None = None,
    seed: int = 0,
    crop_size: int = config.CROP_SIZE,
    images: str = "auto",
    decoder: str = "pyav",
    face_model: PathLike | None = None,
    time_limit: float = config.FILE_SECONDS,
) -> "Store":
    """Cut a data set's faces into a store. Repeated, it does only what is new.

    Args:
        source: The data set's folder, or a CSV or JSON file that lists it.
        out: The store's folder.
        frames: Frames of each video. By default 10, and 32 of a test video.
        test_frames: Frames of each test video, if not `frames`.
        splits: A folder of train.json, val.json and test.json.
        ratios: The shares of train, val and test, for a set with no splits of its own. By default 60, 20, 20.
        seed: Seeds those splits.
        crop_size: The side of a face crop, in pixels.
        images: "crops" if images are face crops already, "photos" if faces must be found in them, or "auto".
        decoder: The video reader, "pyav" or "decord".
        **options
        time_limit: Seconds after which a file is skipped.

    Returns:
        The store, which `data` takes.
    """
    if splits and ratios:
        raise RaybatError("Give --splits or --ratios, not both.")
    try:
        shares = tuple(map(float, split_names(ratios))) if ratios else config.RATIOS
    except ValueError:
        raise RaybatError(f"--ratios {ratios}: write three numbers, such as 60,20,20.") from None

    from raybat.cluster.preparing import extract_shards
    from raybat.cluster.session import session
    from raybat.data.media.cropping import Cropping
    from raybat.data.preparation import Recipe, prepare_store

    cropping = Cropping(crop_size, images, decoder, _text(face_model), time_limit)
    test_frames = next(count for count in (test_frames, frames, config.TEST_FRAMES) if count is not None)
    frames = config.TRAIN_FRAMES if frames is None else frames
    recipe = Recipe(frames, test_frames, _text(splits), shares, seed, cropping)
    with session(), resumable():
        return prepare_store(Location.of(source), Location.of(out), recipe, extract_shards)


@documents_options
def train(
    data: "Sequence[Data] | Data | None" = None,
    out: PathLike | None = None,
    *,
    settings: Values = None,
    **options: Unpack[RunOptions],
) -> "RunResult":
    """Train one detector, and evaluate it. Repeated, it resumes.

    Args:
        data: A store or a raw data set, or a list of them. Without it, a new run is the synthetic demo.
        out: The run's folder; by default in RAYBAT_STORAGE, or runs/.
        settings: Settings by name, as `--set` gives them. A resumed run takes the others from its record.
        **options

    Returns:
        The path of the `model`, and `trials` and `metrics` as tables.
    """
    with using_plugins(options.get("plugins")):
        return _execute(_request("train", data, out, settings=settings, **options), out)


@documents_options
def tune(
    data: "Sequence[Data] | Data | None" = None,
    out: PathLike | None = None,
    *,
    settings: Values = None,
    space: PathLike | None = None,
    trials: int | None = None,
    top_k: int | None = None,
    confirm: int | None = None,
    start_from: PathLike | None = None,
    **options: Unpack[RunOptions],
) -> "RunResult":
    """Search a space with TPE and ASHA, and evaluate the best trials. Repeated, it resumes.

    Args:
        data: A store or a raw data set, or a list of them. Without it, a new run is the synthetic demo.
        out: The run's folder; by default in RAYBAT_STORAGE, or runs/.
        settings: Settings by name, which are fixed and not searched. A resumed run takes the others from its record.
        space: A YAML file, or a method's name for its own space, which is the default.
        trials: How many trials in all; 24 for a new run. Raise it to extend a run.
        top_k: How many of the best trials are evaluated; 3 for a new run.
        confirm: Train those and the defaults again on this many fresh seeds, and choose by their mean objective.
        start_from: An earlier search, whose best settings are tried first, and whose trials guide the sampler.
        **options

    Returns:
        The path of the chosen `model`, and `trials` and `metrics` as tables.
    """
    own = {"space": space, "trials": trials, "top_k": top_k, "confirm": confirm, "start_from": start_from}
    with using_plugins(options.get("plugins")):
        return _execute(_request("tune", data, out, settings=settings, **own, **options), out)


@documents_options
def compare(
    data: "Sequence[Data] | Data | None" = None,
    out: PathLike | None = None,
    *,
    methods: Sequence[str] | str | None = None,
    seeds: int | None = None,
    settings: Values = None,
    tuned: Sequence[PathLike] = (),
    tune_trials: int | None = None,
    matrix: bool | None = None,
    **options: Unpack[RunOptions],
) -> "RunResult":
    """Train each method with each seed, on the same data for the same epochs, and compare them with `plain`.

    Args:
        data: A store or a raw data set, or a list of them. Without it, a new run is the synthetic demo.
        out: The run's folder; by default in RAYBAT_STORAGE, or runs/. Repeated, the command resumes it.
        methods: Methods, or named variants as `name=method`; plain, vat, two_gen_bat, ct1 and ct2 for a new run.
        seeds: How many seeds each method is trained with; 3 for a new run.
        settings: Settings by name. `ct2.epsilon` is for ct2 alone. A resumed run takes the others from its record.
        tuned: Finished searches. Each gives its winner's settings, and the comparison takes fresh seeds.
        tune_trials: First search each method's settings, and the shared ones, with this many trials.
        matrix: Train on each manipulation in turn, and test on all.
        **options

    Returns:
        The path of the best `model`, and `trials` and `metrics` as tables.
    """
    own = {"methods": methods, "seeds": seeds, "tuned": tuned, "tune_trials": tune_trials, "matrix": matrix}
    with using_plugins(options.get("plugins")):
        return _execute(_request("compare", data, out, settings=settings, **own, **options), out)


def estimate(
    command: Command, data: "Sequence[Data] | Data | None" = None, out: PathLike | None = None, **arguments: Any
) -> "Estimate":
    """What a whole run would cost, from a few timed steps. It is `--dry-run`, and begins no run.

    Args:
        command: "train", "tune" or "compare".
        data: As that function takes it.
        out: As that function takes it. An existing run there gives the settings that are not named.
        **arguments: That function's other arguments.

    Returns:
        The `worker_seconds`, `wall_seconds`, `memory_bytes` and `disk_bytes`.
    """
    if command not in get_args(Command):
        raise unknown("command", command, get_args(Command))
    with using_plugins(arguments.get("plugins")):
        plan = _checked_plan(_request(command, data, out, **arguments), out)

        from raybat.commands.dry_run import estimate_run

        with _session(plan):
            return estimate_run(plan, Location.of(out) if out else None)


@documents_options
def evaluate(
    model: Sequence[PathLike] | PathLike,
    data: "Sequence[Data] | Data",
    out: PathLike,
    *,
    robustness: str = config.ROBUSTNESS,
    faces: bool = True,
    face_model: PathLike | None = None,
    plugins: Sequence[PathLike] = (),
) -> "Evaluation":
    """Evaluate a run's best trials, one model, or another detector's scores. Several are compared in pairs.

    Args:
        model: A run, a model's folder, or a CSV of scores; or a list of them. They are only read.
        data: Stores or raw data sets.
        out: The folder for the scores, the metrics and the report.
        **options

    Returns:
        The `metrics` as a table, and the path of the `report`.
    """
    conditions = conditions_of(robustness)
    if not (sources := [Location.of(source) for source in as_list(model)]):
        raise RaybatError("Give a run, a model folder, or a CSV of scores.")
    for source in as_list(model):
        if not Location.of(source).exists():
            raise RaybatError(f"{source} does not exist. Give a run, a model folder, or a CSV of scores.")

    from raybat.cluster.session import session
    from raybat.commands.datasets import Datasets
    from raybat.commands.evaluations import evaluate_sources

    place = Location.of(out)
    with using_plugins(plugins), session(), resumable():
        return evaluate_sources(sources, as_list(data), Datasets(place, face_model), place, conditions, faces)


def trainable(
    data: "Sequence[Data] | Data",
    out: PathLike,
    *,
    settings: Values = None,
    select_on: "Sequence[Data]" = (),
    workers: int = 1,
    cpus_per_worker: float = 1,
    gpus_per_worker: float = 0,
    plugins: Sequence[PathLike] = (),
) -> Any:
    """raybat's trainable, with its resources, for your own `ray.tune.Tuner`.

    A trial reports `epoch`, `warmup`, `objective` and the other metrics of each epoch. One that diverges ends as an
    error, and the others go on.

    Args:
        data: A store, or a raw data set.
        out: A trial keeps its best model under `out/trials/<trial id>/`.
        settings: Settings by name. A trial's config overrides them, and the defaults follow the trial's own method.
        select_on: Manipulations or data sets whose validation split counts too.
        workers: DDP workers for each trial.
        cpus_per_worker: CPU cores for each of them.
        gpus_per_worker: GPUs for each of them. A fraction lets trials share one.
        plugins: Python files that add backbones, adversaries or loss terms. They travel with the trainable.

    Returns:
        A class to give to the Tuner.
    """
    options = named_options({"select_on": select_on, "workers": workers, "gpus_per_worker": gpus_per_worker})
    if not cpus_per_worker > 0:
        raise RaybatError(f"cpus_per_worker={cpus_per_worker}: must be above 0.")

    from raybat.cluster.resources import Allocation
    from raybat.cluster.session import session
    from raybat.cluster.shipping import pack_plugins
    from raybat.cluster.trainable import TrialLaunchConfig, make_trainable
    from raybat.commands.datasets import Datasets
    from raybat.commands.runs import check_trials
    from raybat.commands.starting import keep_start, starting_model
    from raybat.training.job import TrainingJob

    with using_plugins(plugins), session():
        plan, shipment = _plan(Request("train", _sets(data), settings or {}, options), None), pack_plugins()
        opened = Datasets(Location.of(out), None).for_run(plan.request)
        start = starting_model(plan, Location.of(out))
        check_trials(plan, opened, start)
        opened.pin()
    job = TrainingJob(
        plan.extremes[0],
        opened.stores,
        Location.of(out) / "trials",
        opened.select_on,
        initial_model=keep_start(start, Location.of(out)),
    )
    values = dict(plan.request.settings)
    if "backbone_weights" in values:  # the workers run in other folders
        values["backbone_weights"] = job.settings.backbone_weights
    allocation = Allocation(cpus_per_worker, gpus_per_worker, 1)
    return make_trainable(TrialLaunchConfig(job, values, workers, allocation, workers > 1, shipment))


def _text(path: PathLike | None) -> str | None:
    return None if path is None else os.fspath(path)


def _sets(data: "Sequence[Data] | Data | None") -> "list[Data] | None":
    if data is not None and (not as_list(data) or "" in as_list(data)):  # an unset variable must not start the demo
        raise RaybatError("--data is empty.")
    return None if data is None else as_list(data)


def _request(command: Command, data: "Sequence[Data] | Data | None", out: PathLike | None, **arguments: Any) -> Request:
    """From a function's keywords, of which those that are no field of a request are options."""
    own = {name: arguments.pop(name) for name in list(arguments) if name in _OWN_ARGUMENTS}
    searches, space = as_list(own.pop("tuned", None) or ()), own.pop("space", None)
    if own.get("methods") is not None:
        own["methods"] = parse_methods(own["methods"])
    if own.get("start_from") is not None:
        own["start_from"] = Location.of(own["start_from"]).uri
    own["space"] = os.path.abspath(space) if space and os.path.isfile(space) else _text(space)
    request = Request(command, _sets(data), own.pop("settings", None) or {}, named_options(arguments), **own)
    if not searches:
        return request

    from raybat.commands.tuned import check_still_unseen, searched_settings, tuned_methods, tuned_settings

    complete = _plan(request, out).request
    methods = list(methods_by_name(complete.methods or []).values())
    if out and is_run(Location.of(out)):
        return replace(request, settings={**searched_settings(searches, methods), **request.settings})
    tuned = tuned_settings(searches, methods, request.settings, complete.seeds or 1)
    request = replace(request, settings={**tuned, **request.settings}, tuned=tuned_methods(searches))
    check_still_unseen(searches, _plan(request, out))
    return request


def _plan(request: Request, out: PathLike | None) -> Plan:
    info = earlier_run(Location.of(out), request) if out else None
    plan = plan_run(request if info else with_starting_settings(request), info)
    if plan.prior or not plan.request.start_from:
        return plan

    from raybat.commands.tuned import prior_of

    return replace(plan, prior=prior_of(plan.request.start_from, plan.variants[0].space))


def _checked_plan(request: Request, out: PathLike | None) -> Plan:
    plan = _plan(request, out)
    note_unread(request.settings, [space.base.method for space in plan.spaces.values()])
    for data in filter(None, [*(plan.request.data or ()), *plan.request.options["eval_data"]]):
        if isinstance(data, str | os.PathLike) and not Location.of(data).exists():
            raise RaybatError(f"The data set {data} does not exist.")
    return plan


@contextmanager
def _session(plan: Plan) -> Iterator[None]:
    from raybat.cluster.resources import growing_to
    from raybat.cluster.session import session

    with session(), growing_to(plan.request.options["grow_to"]):
        yield


def _execute(request: Request, out: PathLike | None) -> "RunResult":
    plan = _checked_plan(request, out)

    with _session(plan):
        from raybat.commands.runs import execute

        return execute(plan, Location.of(out) if out else None)
