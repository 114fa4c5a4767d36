"""How far a run has got and how long it will still take, from its files."""

from collections import defaultdict
from contextlib import suppress
from datetime import timedelta
from statistics import fmean

from pydantic import ValidationError

from raybat.errors import RaybatError
from raybat.search.record import Run
from raybat.search.scheduler import epochs_to_come
from raybat.search.trial import RUNNING, Trial
from raybat.training.history import Heartbeat
from raybat.training.paths import HEARTBEAT_FILE


def _heartbeat(run: Run, trial: Trial) -> Heartbeat | None:
    with suppress(OSError, RaybatError, ValidationError):  # it comes and goes with each epoch
        beat = Heartbeat.model_validate((run.folder(trial.trial_id) / HEARTBEAT_FILE).read_json())
        return beat if beat.epoch == trial.judged + 1 else None
    return None


def _epochs_left(run: Run, epochs: int) -> float:
    searches = defaultdict(list)
    for trial in run.searched():
        searches[trial.variant, tuple(trial.settings["train_on"])].append(trial)
    count = 1 if run.command == "tune" else run.info.trials // (run.budget + run.seeds) * bool(run.budget)
    every = [*searches.values(), *[[]] * (count - len(searches))]
    finals = [trial for trial in run.trials.values() if trial.stage == "final"]
    left = sum(epochs_to_come(trials, run.pruning, run.budget, epochs, run.info.concurrent) for trials in every)
    left += sum(epochs - trial.judged for trial in finals if trial.status == RUNNING)
    return left + epochs * max(0, run.planned - count * run.budget - len(finals))


def progress_line(run: Run) -> str:
    """Where each running trial stands, and the time left for training. Empty if none runs."""
    running = [trial for trial in run.trials.values() if trial.status == RUNNING]
    if not running:
        return ""
    epochs, beats = running[0].settings["epochs"], [_heartbeat(run, trial) for trial in running]
    shares = [beat.share if beat else 0.0 for beat in beats]
    line = "; ".join(
        f"{trial.trial_id} in epoch {trial.judged + 1}/{epochs}" + (f", {share:.0%}" if share else "")
        for trial, share in zip(running, shares, strict=True)
    )
    costs = (epoch.metrics.get("speed/worker_seconds") for trial in run.trials.values() for epoch in trial.history)
    seconds = [cost / run.info.invariants.workers for cost in costs if cost]
    seconds = seconds or [beat.seconds / beat.share for beat in beats if beat]
    if not seconds:
        return f"{line}."
    unpruned = [trial for trial in running if trial.defaults or trial.stage == "final" or not run.pruning.rungs]
    longest = max((epochs - trial.judged - shares[running.index(trial)] for trial in unpruned), default=0)
    left = max(longest, (_epochs_left(run, epochs) - sum(shares)) / run.info.concurrent)
    return f"{line}. About {timedelta(seconds=round(left * fmean(seconds)))} of training left."
