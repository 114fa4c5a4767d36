"""MLflow's and W&B's views of the record: one of their runs for each trial, with its settings, status and curves.

A thread does the sending, so a tracker that is slow or down never holds up a search. Each sending brings a whole trial
up to date, from what the tracker already has. No picture is sent, since pictures show faces from the data.
"""

import logging
import os
import re
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from raybat.errors import RaybatError, brief, unknown
from raybat.scoped import environment
from raybat.search.record import Run
from raybat.search.trial import FAILED, LATEST, RUNNING, Trial
from raybat.storage import Location

log = logging.getLogger(__name__)

PROJECT = "raybat"  # unless MLFLOW_EXPERIMENT_NAME or WANDB_PROJECT names another
RETRY_SECONDS = 30.0
PATIENCE_SECONDS = 60.0  # at the end of a run, for each trial that is still to be sent
HASTY_SECONDS = 3.0  # the same after Ctrl-C or an error
_NOT_IN_MLFLOW = re.compile(r"[^\w./ -]")  # letters that it refuses in a metric's name
# Defaults for as long as raybat uses the libraries. Both would report their own use to their makers.
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # by default, a server that is down is tried for four minutes
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
}


@dataclass(frozen=True)
class _Snapshot:
    """A trial as it was at one moment."""

    trial: Trial
    key: str  # its identity at the tracker
    run: Location
    folder: Location

    @property
    def name(self) -> str:
        return f"{self.run.name}/{self.trial.trial_id}"

    @property
    def notes(self) -> dict[str, str]:
        return {"status": self.trial.status, "reason": self.trial.reason, "run": self.run.uri}


class _Tracker(Protocol):
    def send(self, snapshot: _Snapshot) -> None: ...

    def close(self) -> None: ...


class _MLflow:
    """Writes to the store in MLFLOW_TRACKING_URI, which by MLflow's default is mlflow.db in the current folder."""

    def __init__(self) -> None:
        import mlflow

        self.address = mlflow.get_tracking_uri()
        self.experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT

    def send(self, snapshot: _Snapshot) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Metric, Param, RunTag

        client, trial = MlflowClient(self.address), snapshot.trial
        known = client.get_experiment_by_name(self.experiment)
        experiment = known.experiment_id if known else client.create_experiment(self.experiment)
        found = client.search_runs([experiment], f"tags.raybat_key = '{snapshot.key}'")
        run = found[0] if found else client.create_run(experiment, None, {"raybat_key": snapshot.key}, snapshot.name)
        run_id = run.info.run_id
        settings = [Param(key, str(value)) for key, value in trial.settings.items() if key not in run.data.params]
        client.log_batch(run_id, params=settings, tags=[RunTag(*note) for note in snapshot.notes.items()])
        present = {point.step for point in client.get_metric_history(run_id, LATEST)}
        for epoch in trial.history:
            if epoch.epoch not in present:
                when, values = int(1000 * epoch.started), trial.curves(epoch.epoch)
                points = [Metric(_NOT_IN_MLFLOW.sub("_", name), values[name], when, epoch.epoch) for name in values]
                client.log_batch(run_id, points)
        if ended := {"completed": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}.get(trial.status):
            if run.info.status != ended:
                client.set_terminated(run_id, ended)
        else:
            client.update_run(run_id, "RUNNING" if trial.status == RUNNING else "SCHEDULED")

    def close(self) -> None:
        """Nothing stays open."""


class _WandB:
    """Keeps a W&B run open while its trial runs, and opens it again when a trial that waited goes on."""

    def __init__(self) -> None:
        import wandb

        self.settings = wandb.setup().settings
        self.offline = self.settings.mode in ("offline", "dryrun", "disabled")
        self.project = self.settings.project or PROJECT
        self.open: dict[str, Any] = {}
        try:
            logged_in = self.offline or wandb.run or wandb.login(verify=False, prompt=False)
        except wandb.Error as error:
            raise RaybatError(f"--log-to wandb cannot log in: {brief(error, 200)}") from None
        if not logged_in:
            raise RaybatError("--log-to wandb needs `wandb login`, WANDB_API_KEY, or WANDB_MODE=offline.")

    def send(self, snapshot: _Snapshot) -> None:
        trial, receipt = snapshot.trial, snapshot.folder / "wandb.json"
        # Opening a run takes seconds, so a resumed search passes over those that were delivered as they are.
        target = self.settings.wandb_dir if self.offline else self.settings.base_url
        state = [target, self.settings.mode, self.settings.entity, self.project, trial.status, len(trial.history)]
        if snapshot.key not in self.open:
            with suppress(FileNotFoundError, RaybatError):
                if receipt.read_json() == state:
                    return
            receipt.remove()
            self.open[snapshot.key] = self._begin(snapshot)
        run = self.open[snapshot.key]
        for number in range(max(run.step, 1), len(trial.history) + 1):
            run.log(snapshot.trial.curves(number), step=number, commit=True)
        run.summary.update(snapshot.notes)
        if trial.status != RUNNING:
            self.open.pop(snapshot.key).finish(exit_code=int(trial.status == FAILED))
            receipt.write_json(state)

    def _begin(self, snapshot: _Snapshot) -> Any:
        import wandb

        if self.offline:  # with no server to tell how far the run had come, its folder is written anew
            for earlier in Path(self.settings.wandb_dir).glob(f"offline-run-*-{snapshot.key}*"):
                shutil.rmtree(earlier)
        return wandb.init(
            project=self.project,
            id=snapshot.key,
            name=snapshot.name,
            group=snapshot.run.name,
            config=snapshot.trial.settings,
            resume=None if self.offline else "allow",
            reinit="create_new",
            settings=wandb.Settings(
                # The driver's output, machine and code say nothing about one trial.
                console="off",
                save_code=False,
                disable_git=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
                init_timeout=PATIENCE_SECONDS / 2,
                finish_timeout=PATIENCE_SECONDS / 2,
                finish_timeout_raises=True,
            ),
        )

    def close(self) -> None:
        while self.open:
            self.open.popitem()[1].finish(exit_code=255)  # which W&B shows as killed


TRACKERS: dict[str, Callable[[], _Tracker]] = {"mlflow": _MLflow, "wandb": _WandB}


class _Sender(threading.Thread):
    """Sends the latest snapshot of each trial, and tries again later what it could not."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.tracker = TRACKERS[name]()
        self.unsent: dict[str, _Snapshot] = {}
        self.changed = threading.Condition()
        self.closing = False
        self.down = False

    def add(self, snapshot: _Snapshot) -> None:
        with self.changed:
            self.unsent[snapshot.key] = snapshot
            self.changed.notify()

    def run(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.unsent or self.closing)
                snapshots, last = list(self.unsent.values()), self.closing
            failures = (not self._send(snapshot) for snapshot in snapshots)
            if last:
                any(failures)  # at the end, the first failure is enough
                break
            if sum(failures):
                with self.changed:
                    self.changed.wait_for(lambda: self.closing, RETRY_SECONDS)
        with suppress(Exception):
            self.tracker.close()

    def _send(self, snapshot: _Snapshot) -> bool:
        try:
            self.tracker.send(snapshot)
        except Exception as error:  # whatever a tracker does, the search goes on
            if not self.down:
                log.warning("Cannot log to %s, and will try again: %s", self.name, brief(error, 200) or repr(error))
            self.down = True
            return False
        with self.changed:
            if self.unsent[snapshot.key] is snapshot:
                del self.unsent[snapshot.key]
            self.down = self.down and bool(self.unsent)
        return True

    def close(self, kind: type[BaseException] | None, *_: Any) -> None:
        """Wait for as long as trials get through."""
        with self.changed:
            self.closing = True
            self.changed.notify()
        left = float("inf")
        while self.is_alive() and len(self.unsent) < left:
            left = len(self.unsent)
            self.join(HASTY_SECONDS if kind else PATIENCE_SECONDS)
        if self.unsent:
            log.warning("%s is behind on %d of the trials. Repeat the command to send them.", self.name, left)


def _quiet_libraries() -> AbstractContextManager[None]:
    return environment({name: value for name, value in _ENVIRONMENT.items() if name not in os.environ})


def _key_of(folder: Location) -> str:
    """It lies with the trial, so a run that is moved keeps its curves, and a trial that is deleted begins anew."""
    file = folder / "tracking-key"
    key = file.read_bytes().decode(errors="replace") if file.exists() else ""
    if not re.fullmatch("[0-9a-f]{32}", key):
        key = uuid.uuid4().hex
        file.write_bytes(key.encode())
    return key


def check_trackers(names: Sequence[str]) -> None:
    """Refuse a tracker that is unknown, not installed, or not logged in. No server is asked.

    Args:
        names: what `--log-to` was given.
    """
    for name in names:
        if name not in TRACKERS:
            raise unknown("--log-to", name, TRACKERS)
        if not find_spec(name):
            raise RaybatError(f"--log-to {name} needs its extra. In raybat's checkout: pip install -e '.[{name}]'")
        with _quiet_libraries():
            TRACKERS[name]()


@contextmanager
def tracking(names: Sequence[str]) -> Iterator[Callable[[Run, Trial], None]]:
    """Yield `update(run, trial)`, which brings a saved trial up to date at the trackers, in the background.

    It can be repeated after any interruption. The end of the block waits for what is still to be sent.

    Args:
        names: of the trackers. With none, `update` does nothing.
    """
    with ExitStack() as stack:
        if names:
            stack.enter_context(_quiet_libraries())
        senders = [_Sender(name) for name in dict.fromkeys(names)]
        for sender in senders:
            sender.start()
            stack.push(sender.close)

        def update(run: Run, trial: Trial) -> None:
            folder = run.folder(trial.trial_id)
            for sender in senders:
                sender.add(_Snapshot(trial.model_copy(deep=True), _key_of(folder), run.place, folder))

        yield update
