"""Runs a run's trials under Ray Tune. The run's own files are the only state.

Tune's own snapshots lose ASHA's rungs and are pickles, so they are never read. To Tune, each segment of a trial between
two rungs is a separate trial, so that a waiting trial holds no actor.
"""

import threading
import time
import uuid
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray import tune
from ray.exceptions import RayError
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from raybat.cluster.internals import any_loss_is_an_actors
from raybat.cluster.trainable import TRIAL_KEY, RecordedTrialRunner, TrialLaunchConfig, make_trainable, make_tune_config
from raybat.cluster.waiting import saying_what_is_awaited
from raybat.errors import RaybatError
from raybat.locks import check_held
from raybat.scoped import environment, silenced
from raybat.search.dispatch import Dispatcher, WorkerLost
from raybat.search.trial import RUNNING
from raybat.training.errors import ExecutionModeError, InsufficientMemoryError
from raybat.training.execution.fallback import require_eager
from raybat.training.history import EpochResult
from raybat.training.paths import RAY_DIRECTORY

OVERTIME_SECONDS = 120  # for trials to checkpoint after the deadline, before Tune ends them
_TUNE_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints its banner at any verbosity
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # Tune itself ranks nothing, and is told no metric
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # its handler waits for running epochs; the record is whole at any moment
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "0",
}


class _Stateless:
    """Tune pickles its parts into snapshots that nothing reads. Their threads could not be pickled."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Scheduler(_Stateless, FIFOScheduler):
    """Passes on what each trial reports, and tells Tune whether it keeps its actor."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.dispatcher = dispatcher

    def on_trial_result(self, controller: Any, tune_trial: Any, result: dict[str, Any]) -> str:
        trial, report = self.dispatcher.run.trials[tune_trial.config[TRIAL_KEY]], result["report"]
        if isinstance(report, EpochResult):
            return self.CONTINUE if self.dispatcher.finished_epoch(trial, report) else self.STOP
        if report is not None:  # else it has checkpointed, as it was asked to
            self.dispatcher.failed(trial, report)
        return self.STOP


class _Searcher(_Stateless, Searcher):
    def __init__(self, dispatcher: Dispatcher, deadline: float, stopping: threading.Event) -> None:
        super().__init__("objective", "max")
        self.dispatcher, self.deadline, self.stopping = dispatcher, deadline, stopping

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if time.time() > self.deadline or self.stopping.is_set() or self.dispatcher.failures.shared:
            return self.FINISHED
        if trial := self.dispatcher.take():
            return make_tune_config(trial)
        return None if self.dispatcher.busy else self.FINISHED  # a running trial may yet make room for others

    def on_trial_complete(self, *args: Any, **kwargs: Any) -> None:
        """The dispatcher has recorded it."""

    def save(self, path: str) -> None:
        """The record is the state."""


class _ErrorCallback(_Stateless, tune.Callback):
    """Reports Tune's trial errors to the dispatcher, and stops a driver that has lost the run's lock."""

    def __init__(self, dispatcher: Dispatcher, launch: TrialLaunchConfig, stopping: threading.Event) -> None:
        self.dispatcher, self.stopping = dispatcher, stopping
        self.may_use_fast_mode = bool(launch.allocation.gpus) or launch.job.settings.compile is True

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        check_held(self.dispatcher.run.place)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        lost_trial = self.dispatcher.run.trials[trial.config[TRIAL_KEY]]
        if lost_trial.status != RUNNING or self.stopping.is_set():
            return
        # get_error() looks in the run's storage, where the file arrives only later.
        text = Path(trial.error_file).read_text() if trial.error_file else ""
        cause = next((line for line in reversed(text.splitlines()) if line.strip()), "its worker was lost")[:300]
        error: Exception = WorkerLost(cause)
        if reason := cause.partition(f"{ExecutionModeError.__name__}: ")[2]:
            error = ExecutionModeError(reason)
        elif "OutOfMemoryError" in text or "running low on memory" in text:  # Ray's memory monitor killed it
            error = InsufficientMemoryError()
        elif self.may_use_fast_mode and self.dispatcher.failures.has_failed_in_epoch(lost_trial):
            # A crash in a fast mode cannot report itself. A single loss is more likely a preempted node.
            with suppress(OSError):
                require_eager(self.dispatcher.run.folder(lost_trial.trial_id), f"Its worker was lost twice: {cause}")
        self.dispatcher.failed(lost_trial, error)


def _fit(dispatcher: Dispatcher, launch: TrialLaunchConfig, stopping: threading.Event) -> None:
    ray_directory = dispatcher.run.place / RAY_DIRECTORY
    remaining_seconds = launch.job.deadline - time.time()
    tuner = tune.Tuner(
        make_trainable(launch, RecordedTrialRunner),
        tune_config=tune.TuneConfig(
            search_alg=_Searcher(dispatcher, launch.job.deadline, stopping),
            scheduler=_Scheduler(dispatcher),
            num_samples=-1,
            max_concurrent_trials=launch.allocation.concurrent,
            reuse_actors=True,
            time_budget_s=max(remaining_seconds, 0) + OVERTIME_SECONDS if remaining_seconds < float("inf") else None,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name=uuid.uuid4().hex[:8],
            storage_path=ray_directory.path,
            storage_filesystem=ray_directory.filesystem,
            callbacks=[_ErrorCallback(dispatcher, launch, stopping)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    )
    try:
        with saying_what_is_awaited():
            tuner.fit()
    except (tune.TuneError, RayError) as error:
        raise RaybatError(f"The search stopped: {str(error).strip().splitlines()[-1]}") from error
    ray_directory.remove()


def run_under_tune(dispatcher: Dispatcher, launch: TrialLaunchConfig, stopping: threading.Event) -> None:
    with (
        environment(_TUNE_ENVIRONMENT),
        silenced("ray", "ray.tune", "ray.train", "ray.air"),
        warnings.catch_warnings(action="ignore"),
        any_loss_is_an_actors(),
    ):
        _fit(dispatcher, launch, stopping)
