"""Measures the time and memory that one worker of a trial needs, over a few steps."""

import resource
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from raybat.data.store import Crops
from raybat.device import synchronize_device
from raybat.evaluation.scoring import Scorer, score_crops
from raybat.training.checkpoint import Progress, snapshot_checkpoint
from raybat.training.distributed import DistributedContext
from raybat.training.execution.cuda_graph import EAGER_CALL_COUNT
from raybat.training.execution.selection import select_trial_mode
from raybat.training.job import TrainingJob
from raybat.training.loop import translate_training_errors
from raybat.training.step_runner import StepRunner
from raybat.training.worker_cache import WorkerCache

MIN_TIMED_CALLS = 3
MIN_TIMED_SECONDS = 1.5
SCORED_CROP_COUNT = 64
SMALL_FACTOR = 1e-3  # the learning-rate factor and the EMA weight of the timed steps


class TrialProfile(NamedTuple):
    started: float  # by time.time(), when the first step had finished
    epoch_seconds: float  # including validation
    warmup_seconds: float  # of an epoch without the adversaries
    score_seconds: float  # of one crop under one condition
    memory_bytes: int  # on the GPU, if there is one
    batch_bytes: int  # of all the trial's batches
    checkpoint_bytes: int
    model_bytes: int


def _time_calls(function: Callable[[], object], device: torch.device, untimed_count: int) -> float:
    """Return the seconds of one call. Kernels are compiled, tuned and captured in the untimed calls."""
    for _ in range(untimed_count):
        function()
    synchronize_device(device)
    start_time, call_count = time.monotonic(), 0
    while call_count < MIN_TIMED_CALLS or time.monotonic() - start_time < MIN_TIMED_SECONDS:
        function()
        call_count += 1
    synchronize_device(device)
    return (time.monotonic() - start_time) / call_count


def _get_peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def profile_trial(job: TrainingJob, world_size: int, device: torch.device) -> TrialProfile:
    """One of `world_size` workers runs alone, so the all-reduce of the gradients is not included."""
    settings, context = job.settings, DistributedContext(0, world_size, device)
    with translate_training_errors():
        data = WorkerCache().load_trial_data(job, context)
        mode = select_trial_mode(job, context, data.steps_per_epoch)
        runner = StepRunner(settings, device, mode, initial_detector=data.initial_detector)
        batches = data.loader.iterate_batches(data.batch_config, range(sys.maxsize))

        def run_step(adversarial: bool = True) -> None:
            runner.run_step(next(batches), SMALL_FACTOR, SMALL_FACTOR, adversarial)

        run_step()
        start_time = time.time()
        step_seconds = warmup_step_seconds = _time_calls(run_step, device, EAGER_CALL_COUNT)
        if settings.epochs_of_warmup:
            warmup_step_seconds = _time_calls(lambda: run_step(False), device, EAGER_CALL_COUNT + 1)
        first_set, scorer = data.validator.sets[0], Scorer(runner.trainer.ema_model, settings.image_size)
        crops = Crops(first_set.stored.store, first_set.stored.rows.iloc[:SCORED_CROP_COUNT])
        score_seconds = _time_calls(lambda: score_crops([scorer], crops, first_set.conditions), device, 1)
        score_seconds /= len(first_set.conditions) * len(crops)
    score_count = data.validator.input_count / world_size + SCORED_CROP_COUNT  # the blur preview scores as many
    epoch_seconds, warmup_seconds = (
        seconds * data.steps_per_epoch + score_count * score_seconds for seconds in (step_seconds, warmup_step_seconds)
    )
    return TrialProfile(
        started=start_time,
        epoch_seconds=epoch_seconds,
        warmup_seconds=warmup_seconds,
        score_seconds=score_seconds,
        memory_bytes=_get_peak_memory(device),
        batch_bytes=next(batches).nbytes * data.steps_per_epoch * settings.epochs,
        checkpoint_bytes=sum(tensor.nbytes for tensor in snapshot_checkpoint(runner.trainer, Progress()).values()),
        model_bytes=sum(tensor.nbytes for tensor in runner.trainer.ema_model.state_dict().values()),
    )
