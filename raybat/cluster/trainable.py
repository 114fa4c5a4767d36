"""The Tune trainable. One Tune step is one epoch, which runs in this actor or on Ray Train's workers."""

from collections.abc import Generator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import ray
from ray import tune

from raybat.cluster.resources import Allocation
from raybat.cluster.shipping import Shipment
from raybat.cluster.tasks import FAILURES
from raybat.config import RUNTIME_KEYS, make_settings
from raybat.search.trial import Trial
from raybat.training.errors import ExecutionModeError
from raybat.training.history import EpochResult
from raybat.training.job import TrainingJob

if TYPE_CHECKING:
    from raybat.training.worker_cache import WorkerCache

TRIAL_KEY = "trial"  # the config's key for the name of the trial's directory; the default is Tune's trial id


@dataclass(frozen=True)
class TrialLaunchConfig:
    """What all trials share."""

    job: TrainingJob  # each trial replaces its settings, and takes a subdirectory of its directory
    values: Mapping[str, Any]  # settings as the user gave them, so that the defaults follow each trial's method
    workers: int
    allocation: Allocation
    under_train: bool
    plugins: Shipment
    in_driver: bool = False  # the run has one trial, which does not need Ray

    def make_job(self, config: Mapping[str, Any], trial_id: str) -> TrainingJob:
        """`config` overrides `values`, including a value that is given for a single method."""
        values = {key: value for key, value in self.values.items() if key.rpartition(".")[2] not in config} | {**config}
        directory = self.job.directory / values.pop(TRIAL_KEY, trial_id)
        return replace(self.job, settings=make_settings(values), directory=directory)

    def __str__(self) -> str:
        if self.workers > 1:
            return f"A trial has {self.workers} DDP workers, each with {self.allocation}."
        return f"A trial has {self.allocation}{', under Ray Train' if self.under_train else ''}."


def make_tune_config(trial: Trial) -> dict[str, Any]:
    settings = {key: value for key, value in trial.settings.items() if key not in RUNTIME_KEYS}
    return {TRIAL_KEY: trial.trial_id, **settings}


class TrialRunner(tune.Trainable):
    """Reports each epoch's metrics. A failure is raised, so that Tune ends this trial with an error and continues."""

    def setup(self, config: dict[str, Any], launch: TrialLaunchConfig) -> None:
        self.launch = launch
        self._cache: WorkerCache | None = None
        self._epochs = self._iterate_epochs(config)

    def reset_config(self, config: dict[str, Any]) -> bool:
        """A reused actor keeps its imports, its compiled code, the backbone's weights and its WorkerCache."""
        self._close_trial()
        self._epochs = self._iterate_epochs(config)
        return True

    def _iterate_epochs(self, config: dict[str, Any]) -> Generator[EpochResult]:
        self.launch.plugins.load()
        self._reported_epoch = 0
        self.job = self.launch.make_job(config, self.trial_id)
        yield from self._train()

    def _train(self) -> Generator[EpochResult]:
        launch = self.launch
        if launch.under_train:
            from raybat.cluster.ddp import epochs_under_train

            return epochs_under_train(self.job, launch.workers, launch.allocation, launch.plugins)
        from raybat.training.loop import train_epochs
        from raybat.training.worker_cache import BATCH_CACHE_BYTES, WorkerCache

        if self._cache is None:
            self._device, self._cache = launch.allocation.claim(), WorkerCache(BATCH_CACHE_BYTES)
        return train_epochs(self.job, self._device, self._cache)

    def _fetch_epoch(self) -> EpochResult | None:
        """Return None if the deadline came first."""
        epoch = next(self._epochs, None)
        if epoch and epoch.epoch == self.job.settings.epochs:
            self._epochs.close()
        return epoch

    def step(self) -> dict[str, Any]:
        try:
            epoch = self._fetch_epoch()
        except ExecutionModeError:
            self._epochs = (epoch for epoch in self._train() if epoch.epoch > self._reported_epoch)
            epoch = self._fetch_epoch()
        if epoch is None:
            return {"done": True}
        self._reported_epoch = epoch.epoch
        return {**epoch.model_dump(), "done": epoch.epoch == self.job.settings.epochs}

    def _close_trial(self) -> None:
        self._epochs.close()

    def cleanup(self) -> None:
        self._close_trial()
        if self._cache:
            self._cache.clear()


class RecordedTrialRunner(TrialRunner):
    """For a run's own scheduler, which stops a trial only at a rung or after its last epoch.

    Between those, a thread trains on while the driver records the previous epoch. An expected failure is reported,
    which keeps the actor. ExecutionModeError is raised, so that the trial resumes in a new CUDA context.
    """

    def setup(self, config: dict[str, Any], launch: TrialLaunchConfig) -> None:
        super().setup(config, launch)
        self._executor = ThreadPoolExecutor(1, "raybat-training")
        self._next_epoch: Future[EpochResult | None] | None = None

    def step(self) -> dict[str, Any]:
        future, self._next_epoch = self._next_epoch or self._executor.submit(self._fetch_epoch), None
        try:
            epoch = future.result()
        except FAILURES as failure:
            return {"report": failure.with_traceback(None)}
        if epoch and not self.job.may_stop_after(epoch.epoch):
            self._next_epoch = self._executor.submit(self._fetch_epoch)
        return {"report": epoch}

    def _close_trial(self) -> None:
        self._next_epoch = None
        self._executor.submit(self._epochs.close).result()


def _make_driver_placement(config: dict[str, Any]) -> Any:
    """Under Train, the actor only coordinates. A CPU could starve its workers, and this node outlives theirs."""
    label = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return tune.PlacementGroupFactory([{"memory": 1e6}], bundle_label_selector=[label])


def make_trainable(launch: TrialLaunchConfig, runner: type[TrialRunner] = TrialRunner) -> Any:
    worker_placement = tune.PlacementGroupFactory([{"CPU": launch.allocation.cpus, "GPU": launch.allocation.gpus}])
    trainable = tune.with_parameters(runner, launch=launch)
    return tune.with_resources(trainable, _make_driver_placement if launch.under_train else worker_placement)
