"""Hands out a run's trials, and writes down what becomes of them. The record is its only lasting state."""

import logging
import time
from collections.abc import Callable, Sequence

from raybat.errors import RaybatError
from raybat.search.agenda import Agenda
from raybat.search.failures import Failures
from raybat.search.record import Run
from raybat.search.scheduler import must_wait
from raybat.search.trial import COMPLETED, FAILED, PRUNED, RUNNING, WAITING, Trial
from raybat.terminal import cell
from raybat.training.errors import DivergenceError, ExecutionModeError, InsufficientMemoryError
from raybat.training.history import EpochResult, read_history

log = logging.getLogger(__name__)

OUT_OF_TIME = "stopped by --max-hours"

Watcher = Callable[[Run, Trial], None]


class WorkerLost(Exception):
    """A trial's process ended without a word."""


class Dispatcher:
    """`watchers` are told of each change to a trial. One that loses its worker is simply handed out again."""

    def __init__(self, agenda: Agenda, watchers: Sequence[Watcher]) -> None:
        self.agenda, self.run, self.watchers = agenda, agenda.run, watchers
        trials = self.run.trials.values()
        self.failures = Failures({trial.trial_id for trial in trials if trial.status == FAILED})
        self._to_resume = [(0.0, trial) for trial in trials if trial.unfinished and trial.status != WAITING]
        self._idle = False  # the agenda had nothing, and the record has not changed since
        for _, trial in self._to_resume:
            trial.status, trial.reason, trial.resumable = RUNNING, "", False

    def catch_up(self) -> None:
        """A kill may have left a change half written."""
        if not self.run.info.finished:
            self.run.save_table()
        for trial in self.run.trials.values():
            self.run.tidy(trial)
            for watcher in self.watchers:
                watcher(self.run, trial)
        self._prune()

    @property
    def busy(self) -> bool:
        return any(trial.status == RUNNING for trial in self.run.trials.values())

    def has_work(self) -> bool:
        return self.busy or self.agenda.next() is not None

    def take(self) -> Trial | None:
        """The trial for a free worker, if there is one now. None begins while another waits for a fault to pass."""
        if self._to_resume:
            self._to_resume.sort(key=lambda entry: entry[0])
            trial = self._to_resume.pop(0)[1] if self._to_resume[0][0] <= time.monotonic() else None
        else:
            trial = None if self._idle else self.agenda.next()
            self._idle = trial is None
        if trial:
            verb = "is promoted" if trial.status == WAITING else "resumes" if trial.history else "starts"
            trial.status = RUNNING
            self._record(trial)
            shown = (f"{key}={cell(value)}" for key, value in self.run.shown(trial).items() if value not in (None, ""))
            log.info("%s %s: %s", trial.trial_id, verb, ", ".join(shown))
        return trial

    def finished_epoch(self, trial: Trial, epoch: EpochResult) -> bool:
        """Whether the trial keeps its worker."""
        number, last = epoch.epoch, trial.settings["epochs"]
        if len(trial.history) < number - 1:  # the checkpoint knew of more epochs than the record
            trial.history = read_history(self.run.folder(trial.trial_id))
        trial.history[number - 1 :] = [epoch]
        is_new, trial.judged = number > trial.judged, number  # a resumed trial reports its last epoch again
        if is_new:
            self.failures.saw_an_epoch()
            aucs = (f"{name[8:]} {auc:.3f}" for name, auc in epoch.metrics.items() if name.startswith("val/auc_"))
            log.info(
                "%s epoch %d/%d%s: objective %.4f (%s), %.0f images/s",
                *(trial.trial_id, number, last, ", warm-up" * epoch.warmup, epoch.objective, ", ".join(aucs)),
                epoch.metrics["speed/images_per_second"],
            )
        if number == last:
            trial.status = COMPLETED
        elif is_new and must_wait(trial, self.run.pruning):
            trial.status = WAITING
            if self.agenda.goes_straight_on(trial):
                trial.status = RUNNING
        self._record(trial)
        self._prune()
        return trial.status == RUNNING

    def failed(self, trial: Trial, error: BaseException) -> None:
        pause = self.failures.pause(trial) if isinstance(error, OSError | WorkerLost | ExecutionModeError) else None
        if pause is not None:
            log.warning("%s was interrupted, and will go on from its checkpoint: %.300s", trial.trial_id, error)
            self._to_resume.append((time.monotonic() + pause, trial))
            return
        trial.status, trial.reason, trial.resumable = FAILED, str(error), not isinstance(error, DivergenceError)
        # Where other settings have fitted, a lack of memory is this trial's own fault.
        if trial.resumable and not (isinstance(error, InsufficientMemoryError) and self.run.has_epochs):
            self.failures.gave_up(trial)
        self._record(trial)
        self._prune()

    def conclude(self) -> None:
        """After the last worker has stopped. Trials that still count as running were ended by the deadline."""
        if self.failures.shared:
            first, *others = self.failures.in_a_row
            raise RaybatError(
                f"The run stopped, since {1 + len(others)} trials failed in a row. The first, {first.trial_id}: "
                f"{first.reason.rstrip('.')}. Mend that, and go on with: {self.run.info.repeat}"
            )
        for trial in self.run.trials.values():
            if trial.status == RUNNING:
                trial.history = read_history(self.run.folder(trial.trial_id))
                trial.status, trial.reason, trial.resumable = PRUNED, OUT_OF_TIME, True
                self._record(trial)

    def _prune(self) -> None:
        for trial in self.agenda.to_prune(self.run.info.concurrent):
            trial.status = PRUNED
            self._record(trial)

    def _record(self, trial: Trial) -> None:
        self._idle = False
        self.run.save(trial)
        for watcher in self.watchers:
            watcher(self.run, trial)
        if trial.ended:
            cause = f": {trial.reason}" if trial.reason else ""
            log.info("%s %s%s [%d of %d]", trial.trial_id, trial.status, cause, self.run.ended, self.run.planned)
