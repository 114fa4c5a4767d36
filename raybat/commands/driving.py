"""From a run's first trial to its last: under Tune, or in this process where Ray would only add its start-up."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

from raybat.cluster.resources import allocate, cluster_nodes
from raybat.cluster.stopping import stopping_gently
from raybat.cluster.tasks import FAILURES
from raybat.cluster.trainable import TrialLaunchConfig, make_tune_config
from raybat.cluster.tune_executor import run_under_tune
from raybat.search.dispatch import Dispatcher
from raybat.search.progress import progress_line
from raybat.terminal import LOG_SECONDS
from raybat.training.errors import ExecutionModeError
from raybat.training.loop import train_epochs
from raybat.training.worker_cache import WorkerCache

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1


@contextmanager
def _telling_progress(dispatcher: Dispatcher, stopping: threading.Event) -> Iterator[None]:
    ended = threading.Event()

    def tell() -> None:
        while not ended.wait(LOG_SECONDS) and not stopping.is_set():
            if line := progress_line(dispatcher.run):
                log.info("Progress: %s", line)

    threading.Thread(target=tell, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _run_in_driver(dispatcher: Dispatcher, launch: TrialLaunchConfig, stopping: threading.Event) -> None:
    device, cache = launch.allocation.claim(), WorkerCache()
    while dispatcher.has_work() and not stopping.is_set() and time.time() < launch.job.deadline:
        if not (trial := dispatcher.take()):  # it waits for a fault to pass
            time.sleep(POLL_SECONDS)
            continue
        try:
            job = launch.make_job(make_tune_config(trial), trial.trial_id)
            with closing(train_epochs(job, device, cache)) as epochs:
                for epoch in epochs:
                    if not dispatcher.finished_epoch(trial, epoch):
                        break
        except FAILURES as failure:
            dispatcher.failed(trial, failure)
        except ExecutionModeError as failure:  # this process's CUDA context may be unusable now
            dispatcher.failed(trial, failure)
            cache.clear()
            allocation = allocate(cluster_nodes(), 1, launch.allocation.gpus, 1, 1)
            run_under_tune(dispatcher, replace(launch, allocation=allocation, in_driver=False), stopping)
            return


def run_trials(dispatcher: Dispatcher, launch: TrialLaunchConfig) -> None:
    """Return when all the run's trials have ended, or the deadline has passed."""
    stop = launch.job.stop_file
    assert stop is not None

    def ask_to_stop() -> None:
        # Said at once, since `ray job stop` waits only three seconds.
        log.warning("Stopping, once the running trials have checkpointed. To go on: %s", dispatcher.run.info.repeat)
        stop.write_bytes(b"")

    stop.remove()  # a kill may have left it
    try:
        with stopping_gently(ask_to_stop) as stopping, _telling_progress(dispatcher, stopping):
            (_run_in_driver if launch.in_driver else run_under_tune)(dispatcher, launch, stopping)
    finally:
        with suppress(OSError):
            stop.remove()
    dispatcher.conclude()
