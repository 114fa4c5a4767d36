"""The training loop. It runs alone or as one rank of a process group, and does not depend on Ray."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

import numpy as np
import torch
from torch import Tensor

from raybat.data.loading.loader import is_loader_process_error
from raybat.data.loading.sampler import derive_seed
from raybat.device import fork_rng, is_out_of_memory, seed_rng
from raybat.errors import brief
from raybat.evaluation.objective import validation_metrics
from raybat.models.saved import snapshot_model
from raybat.plugins import naming_plugins
from raybat.training.checkpoint import Progress, load_checkpoint, snapshot_checkpoint
from raybat.training.distributed import DistributedContext, get_distributed_context
from raybat.training.errors import DivergenceError, ExecutionModeError, InsufficientMemoryError
from raybat.training.execution.fallback import can_mode_cause, is_eager_required, require_eager
from raybat.training.execution.mode import EAGER, ExecutionMode
from raybat.training.execution.selection import select_trial_mode
from raybat.training.history import EpochResult, Heartbeat, find_best_epoch
from raybat.training.job import TrainingJob, compute_warmup_key
from raybat.training.optimizer import compute_ema_weight, compute_lr_factor
from raybat.training.paths import CHECKPOINT_FILE, HEARTBEAT_FILE
from raybat.training.previews import inspect_blur
from raybat.training.step_runner import StepRunner
from raybat.training.worker_cache import TrialData, WorkerCache
from raybat.training.writer import Snapshot, TrialWriter, commit_history

# Reading the metrics makes the host wait for the device, so it happens only this often.
METRIC_INTERVAL_STEPS = 20
POLL_INTERVAL_SECONDS = 1.0  # of the stop file
HEARTBEAT_INTERVAL_SECONDS = 10.0
MAX_MARGIN = 1e15  # calibration squares a margin, and the square must fit in a float32


def train_epochs(job: TrainingJob, device: torch.device, cache: WorkerCache | None = None) -> Generator[EpochResult]:
    """Train, from the checkpoint in `job.directory` if there is one, and yield each epoch once it is in storage.

    A resumed training first yields its last finished epoch again, since the caller may never have received it.
    At `job.deadline`, it writes a checkpoint and returns.

    Raises:
        ExecutionModeError: if it failed in a mode other than eager. Calling this function again resumes eagerly.
    """
    context, cache = get_distributed_context(device), cache or WorkerCache()
    with translate_training_errors():
        data = cache.load_trial_data(job, context)
        mode = select_trial_mode(job, context, data.steps_per_epoch)
        if mode != EAGER and is_eager_required(job.directory):
            mode = EAGER
        try:
            yield from _train_in_mode(job, context, data, mode)
            return
        except Exception as error:
            if is_loader_process_error(error):
                cache.clear()
                raise ChildProcessError(brief(error, 200)) from None  # as an OSError, it is retried
            if not can_mode_cause(mode, error):
                raise
            reason = f"Mode {mode} failed, so the trial resumes eagerly. {type(error).__name__}: {brief(error, 200)}"
    # Outside the handler, so that no traceback keeps the failed attempt's device memory.
    require_eager(job.directory, reason)
    raise ExecutionModeError(reason)


def _train_in_mode(
    job: TrainingJob, context: DistributedContext, data: TrialData, mode: ExecutionMode
) -> Generator[EpochResult]:
    with fork_rng(context.device):
        loop = _TrainingLoop(job, context, data, mode)
    with closing(loop.writer), closing(loop.run_epochs()) as epochs:
        while True:
            with fork_rng(context.device):  # the caller's code runs between two epochs
                epoch = next(epochs, None)
            if epoch is None:
                return
            yield epoch


@contextmanager
def translate_training_errors() -> Iterator[None]:
    """Convert an error in a plugin, or an out-of-memory error, to one with a message for the user."""
    try:
        with naming_plugins():
            yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        on_host = isinstance(error, MemoryError) or "can't allocate memory" in str(error)  # torch's CPU allocator
        raise InsufficientMemoryError("memory" if on_host else "GPU memory") from None


class _TrainingLoop:
    def __init__(self, job: TrainingJob, context: DistributedContext, data: TrialData, mode: ExecutionMode) -> None:
        self.job, self.context, self.data = job, context, data
        self.runner = StepRunner(job.settings, context.device, mode, context.world_size > 1, data.initial_detector)
        self.writer = TrialWriter(job, data, context)
        warmup_key, warmup_directory = compute_warmup_key(job.settings), job.warmup_directory
        self._warmup_path = warmup_directory / f"{warmup_key}.safetensors" if warmup_key and warmup_directory else None
        self.progress = self._load_progress()
        self._unreported_epoch: EpochResult | None = None  # finished, and perhaps still being written
        self._last_poll_time = 0.0

    def _load_progress(self) -> Progress:
        """Resume from the trial's checkpoint, or else from the end of another trial's warm-up."""
        checkpoint_path, trainer = self.job.directory / CHECKPOINT_FILE, self.runner.trainer
        if checkpoint_path.exists():
            return load_checkpoint(checkpoint_path, trainer)
        # The shared file can appear at any time, so all ranks must agree that it exists.
        if not self._warmup_path or self.context.count_ranks(self._warmup_path.exists()) != [self.context.world_size]:
            return Progress()
        progress = load_checkpoint(self._warmup_path, trainer, with_generators=False)
        for epoch in progress.history:
            epoch.metrics["speed/worker_seconds"] = 0.0
        return progress

    def run_epochs(self) -> Generator[EpochResult]:
        job, data, progress = self.job, self.data, self.progress
        steps = range(progress.step, job.settings.epochs * data.steps_per_epoch)
        batches = data.loader.iterate_batches(data.batch_config, steps)
        if progress.history:
            if self.context.rank == 0:
                commit_history(job.directory, progress.history)
            yield progress.history[-1]
        try:
            for epoch in range(len(progress.history) + 1, job.settings.epochs + 1):
                start_time = time.time()
                yield from self._run_steps(batches, epoch)
                yield from self._flush_writer()
                if progress.step < epoch * data.steps_per_epoch:
                    return
                self._finish_epoch(epoch, start_time)
                if job.may_stop_after(epoch):  # further steps could be wasted
                    yield from self._flush_writer()
        except DivergenceError:
            yield from self._flush_writer()
            raise

    def _flush_writer(self) -> Iterator[EpochResult]:
        """Wait for the write in progress, and yield the epoch that it belongs to."""
        self.writer.wait()
        epoch, self._unreported_epoch = self._unreported_epoch, None
        if epoch:
            yield epoch

    def _run_steps(self, batches: Iterator[Tensor], epoch: int) -> Iterator[EpochResult]:
        """Run this epoch's remaining steps until a stop is requested. Yield the previous epoch once it is written."""
        progress, end_step = self.progress, epoch * self.data.steps_per_epoch
        read_time = checkpoint_time = heartbeat_time = time.monotonic()
        while progress.step < end_step:
            self._run_step(batches, adversarial=epoch > self.job.settings.epochs_of_warmup)
            is_read_step = progress.step % METRIC_INTERVAL_STEPS == 0 or progress.step == end_step
            if self.context.world_size > 1 and not is_read_step:  # ranks can agree only through an all-reduce
                continue
            should_stop, is_writing = self.context.count_ranks(self._should_stop(), self.writer.is_writing)
            if not is_writing:
                yield from self._flush_writer()
            if not (is_read_step or should_stop):
                continue
            self._read_metrics(epoch)
            now = time.monotonic()
            progress.add_totals({"seconds": now - read_time})
            read_time = now
            if progress.step == end_step:
                return
            if self.context.rank == 0 and (should_stop or now - checkpoint_time > self.job.settings.checkpoint_seconds):
                self.writer.submit(Snapshot(snapshot_checkpoint(self.runner.trainer, progress)))
                checkpoint_time = now
            if should_stop:
                return
            if self.context.rank == 0 and now - heartbeat_time > HEARTBEAT_INTERVAL_SECONDS:
                fraction = 1 - (end_step - progress.step) / self.data.steps_per_epoch
                heartbeat = Heartbeat(epoch=epoch, share=fraction, seconds=progress.totals["seconds"])
                (self.job.directory / HEARTBEAT_FILE).write_json(heartbeat.model_dump())
                heartbeat_time = now

    def _run_step(self, batches: Iterator[Tensor], adversarial: bool) -> None:
        settings, step, steps_per_epoch = self.job.settings, self.progress.step, self.data.steps_per_epoch
        request_time = time.monotonic()
        pixels = next(batches)
        self.progress.add_totals({"waited": time.monotonic() - request_time})
        seed_rng(derive_seed(settings.seed, step, self.context.rank), self.context.device)
        lr_factor = compute_lr_factor(settings, step, steps_per_epoch)
        self.runner.run_step(pixels, lr_factor, compute_ema_weight(settings, step, steps_per_epoch), adversarial)
        self.progress.step += 1

    def _should_stop(self) -> bool:
        if self.job.stop_file and time.monotonic() - self._last_poll_time > POLL_INTERVAL_SECONDS:
            if self.job.stop_file.exists():
                return True
            self._last_poll_time = time.monotonic()
        return time.time() > self.job.deadline

    def _read_metrics(self, epoch: int) -> None:
        """Add the mean over the ranks to the epoch's totals, or raise DivergenceError on every rank."""
        step_count, finite_step_count, sums = self.runner.read_metrics()
        totals = {"steps": finite_step_count, **sums}
        summed = self.context.all_reduce_sum(torch.tensor(list(totals.values()), dtype=torch.float64))
        totals = dict(zip(totals, (summed / self.context.world_size).tolist(), strict=True))
        if self.runner.trainer.scaler.is_enabled():  # an overflow is a skipped step, unless every step overflows
            has_diverged = totals["steps"] == 0 and step_count == METRIC_INTERVAL_STEPS
        else:
            has_diverged = totals["steps"] < step_count
        if has_diverged:
            raise DivergenceError(f"the loss diverged in epoch {epoch}; lower lr or generator_lr")
        self.progress.add_totals(totals)

    def _finish_epoch(self, epoch: int, start_time: float) -> None:
        """Validate, add the epoch to the history, and start writing its files."""
        settings, context, trainer, progress = self.job.settings, self.context, self.runner.trainer, self.progress
        validation_start = time.monotonic()
        context.broadcast_buffers(trainer.detector, trainer.ema_model)
        margins = self.data.validator.compute_margins(trainer.ema_model)
        if not all((np.abs(np.concatenate(set_margins)) < MAX_MARGIN).all() for set_margins in margins):  # NaN too
            raise DivergenceError(f"the scores diverged in epoch {epoch}; lower lr")
        validation_seconds = time.monotonic() - validation_start
        totals, progress.totals = progress.totals, {}
        step_count, seconds, wait_seconds = (totals.pop(name) for name in ("steps", "seconds", "waited"))
        metrics = {
            **validation_metrics(self.data.validator.sets, margins, settings.objective),
            **{name: total / max(step_count, 1) for name, total in totals.items()},
            "speed/images_per_second": self.data.steps_per_epoch * settings.batch_size / seconds,
            "speed/data_wait_share": wait_seconds / seconds,
            "speed/validation_share": validation_seconds / (seconds + validation_seconds),
            **{f"speed/{name}": 1.0 for name, enabled in self.runner.mode._asdict().items() if enabled},
        }
        is_warmup, on_gpu = epoch <= settings.epochs_of_warmup, context.device.type == "cuda"
        result = EpochResult(epoch=epoch, started=start_time, on_gpu=on_gpu, warmup=is_warmup, **metrics)
        progress.history.append(result)
        self._unreported_epoch = result
        if context.rank > 0:
            return
        blur_preview = None
        if trainer.step.blur and not is_warmup:
            pair_count = settings.batch_size // context.world_size // 2
            blur_metrics, blur_preview = inspect_blur(trainer, self.data.preview_pixels, pair_count)
            result.metrics.update(blur_metrics)
        result.metrics["speed/worker_seconds"] = (seconds + time.monotonic() - validation_start) * context.world_size
        is_best = find_best_epoch(progress.history) is result
        snapshot = Snapshot(
            model=snapshot_model(trainer.ema_model, settings) if is_best else None,
            checkpoint=snapshot_checkpoint(trainer, progress),
            history=list(progress.history),
            margins=margins,
            blur_preview=blur_preview,
            shared_checkpoint_path=self._warmup_path if epoch == settings.epochs_of_warmup else None,
        )
        self.writer.submit(snapshot)
