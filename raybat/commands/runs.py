"""One run from its plan to its last trial: the data, the checks, the record, and the training."""

import logging
import time
from dataclasses import replace

from raybat.cluster.resources import check_shared
from raybat.cluster.session import on_cluster
from raybat.cluster.shipping import Shipment, pack_plugins
from raybat.cluster.trainable import TrialLaunchConfig
from raybat.commands.datasets import Datasets, RunData
from raybat.commands.driving import run_trials
from raybat.commands.execution import plan_run_execution
from raybat.commands.finishing import RunResult, finish
from raybat.commands.options import is_own_process
from raybat.commands.plans import Plan
from raybat.commands.resuming import (
    check_unchanged,
    default_run,
    earlier_run,
    forget_corrected_trials,
    invariants_of,
    pinned_data,
    weights_hashes,
)
from raybat.commands.starting import keep_start, starting_model
from raybat.config import RUNTIME_KEYS
from raybat.data.selection import check_batch, matrix_manipulations, select
from raybat.evaluation.seen import read_seen, without_trained
from raybat.locks import exclusive
from raybat.methods.rehearsal import rehearse_plugins
from raybat.models.detector import check_backbone
from raybat.models.saved import load_model
from raybat.plugins import naming_plugins
from raybat.search.agenda import Agenda
from raybat.search.dispatch import Dispatcher
from raybat.search.info import RUN, RunInfo, is_run, read_info, write_info
from raybat.search.record import Run
from raybat.search.space import dump_dimensions
from raybat.storage import Location, check_free_or_own
from raybat.terminal import counted, resumable
from raybat.tracking.tensorboard import update_board
from raybat.tracking.trackers import check_trackers, tracking
from raybat.training.job import TrainingJob
from raybat.training.paths import STOP_FILE, WARMUP_DIRECTORY

log = logging.getLogger(__name__)


def check_trials(plan: Plan, data: RunData, start: Location | None) -> None:
    """Refuse now what would fail in a trial."""
    for train_on, first in {settings.train_on: settings for settings in reversed(plan.extremes)}.items():
        selection = select(data.stores, first, data.select_on)
        if start:
            without_trained(selection, read_seen(start))
        check_batch(selection, max(one.batch_size for one in plan.extremes if one.train_on == train_on))
    detector = load_model(start).detector if start else None
    networks = {(s.backbone, s.image_size, s.pretrained, s.backbone_weights): s for s in plan.extremes}
    with naming_plugins():
        for settings in networks.values():
            check_backbone(settings, detector)
        rehearse_plugins(plan.extremes, detector)


def open_run(plan: Plan, place: Location | None) -> tuple[Location, Plan, RunData, Location | None]:
    """The run's folder, its plan there, its data, and the model that it starts from, all checked."""
    if place:
        check_free_or_own(place, RUN, "run")
    data = Datasets(place, plan.request.options["face_model"]).for_run(plan.request)
    if not place:
        place, plan = default_run(plan, data)
    latest, data = data, pinned_data(earlier_run(place, plan.request), data)
    for then, now in zip(data.stores, latest.stores, strict=True):
        if then.info != now.info:
            log.info("%s has changed since this run began. The run keeps the data that it began with.", now.name)
    check_unchanged(place, plan, data)
    if plan.request.matrix:
        plan = replace(plan, manipulations=matrix_manipulations(data.stores, plan.extremes[0]))
    start = starting_model(plan, place)
    check_trials(plan, data, start)
    return place, plan, data, start


def _needs_no_ray(plan: Plan) -> bool:
    """One worker's one training, started from the command line on this machine."""
    alone = plan.request.command == "train" and not plan.under_train and plan.request.options["runner"] is None
    return alone and is_own_process.get() and not on_cluster()


def execute(plan: Plan, place: Location | None) -> RunResult:
    started, plugins = time.time(), pack_plugins()
    check_trackers(plan.request.options["log_to"])
    place, plan, data, start = open_run(plan, place)
    with exclusive(place), tracking(plan.request.options["log_to"]) as update_trackers:
        check_unchanged(place, plan, data)  # another command may have come and gone meanwhile
        forget_corrected_trials(place)
        info = _info(place, plan, data)
        run = Run(place, info)
        dispatcher = Dispatcher(Agenda(run, plan.variants), [update_board, update_trackers])
        if dispatcher.has_work():
            _train(dispatcher, plan, data, start, plugins, started)
        else:
            if info.model_dump() != read_info(place).model_dump():
                write_info(place, info)
            dispatcher.catch_up()
        with resumable(info.repeat):
            return finish(run, plan, data, plugins)


def _info(place: Location, plan: Plan, data: RunData) -> RunInfo:
    """The record of a new run, or that of a resumed one, brought up to date."""
    request, spaces = plan.request, {name: dump_dimensions(space.dimensions) for name, space in plan.spaces.items()}
    before = read_info(place) if is_run(place) else None
    return RunInfo(
        invariants=invariants_of(plan, data),
        trials=plan.count,
        space=spaces.popitem()[1] if request.command == "tune" else {},
        spaces=spaces if request.tune_trials else {},
        methods=list(plan.spaces),
        rungs=plan.rungs,
        prune_factor=request.options["prune_factor"],
        confirm=request.confirm or 0,
        prior=plan.prior,
        tuned=list(request.tuned or ()),
        concurrent=before.concurrent if before else 1,
        finished=bool(before and before.finished),
        top_k=request.top_k or plan.count,
        repeat=request.repeat(place),
        runtime=plan.extremes[0].model_dump(mode="json", include=RUNTIME_KEYS),
        weights_sha256=weights_hashes(plan),
    )


def _train(
    dispatcher: Dispatcher, plan: Plan, data: RunData, start: Location | None, plugins: Shipment, started: float
) -> None:
    run, options, in_driver = dispatcher.run, plan.request.options, _needs_no_ray(plan)
    check_shared(run.place / ".lock", "the run")
    finished_epoch_count = sum(len(trial.history) for trial in run.trials.values())
    execution = plan_run_execution(plan, data, plugins, in_driver, finished_epoch_count)
    allocation = execution.allocation
    data.pin()
    run.info.concurrent, run.info.finished = allocation.concurrent, False
    write_info(run.place, run.info)
    job = TrainingJob(
        plan.extremes[0],
        data.stores,
        run.place / "trials",
        data.select_on,
        provenance={"command": run.info.repeat},
        deadline=started + 3600 * (options["max_hours"] or float("inf")),
        initial_model=keep_start(start, run.place),
        warmup_directory=run.place / WARMUP_DIRECTORY if run.planned > 1 else None,
        stop_file=run.place / STOP_FILE,
        rungs=tuple(plan.rungs),
        execution_modes=execution.modes,
    )
    launch = TrialLaunchConfig(
        job, run.info.runtime, options["workers"], allocation, plan.under_train, plugins, in_driver
    )
    log.info("Run %s: %s, %d at a time. %s", run.place, counted(run.planned, "trial"), allocation.concurrent, launch)
    for line in execution.format_lines():
        log.info("%s", line)
    for problem in run.damaged.values():
        log.warning("%s", problem)
    if plan.count < (plan.request.trials or 0):
        log.info("The space holds only %s, and none is tried twice.", counted(plan.count, "setting"))
    if rungs := ", and again after epoch ".join(map(str, plan.rungs)):
        log.info("One trial in %d goes on after epoch %s.", options["prune_factor"], rungs)
    dispatcher.catch_up()
    run_trials(dispatcher, launch)
    if not dispatcher.has_work():
        (run.place / WARMUP_DIRECTORY).remove()
