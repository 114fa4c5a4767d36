"""Writes a trial's files in a background thread, from snapshots, while training continues."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from torch import Tensor

from raybat.device import StreamMarker
from raybat.evaluation.objective import Margins
from raybat.models.saved import ModelSnapshot, save_model, serialize_tensors
from raybat.storage import Location
from raybat.training import paths
from raybat.training.distributed import DistributedContext
from raybat.training.history import EpochResult, find_best_epoch, write_history
from raybat.training.job import TrainingJob
from raybat.training.model_config import build_model_config
from raybat.training.previews import BlurPreview, render_blur_preview
from raybat.training.worker_cache import TrialData


@dataclass
class Snapshot:
    """Copies of everything that one write needs. Inside an epoch, it has only the checkpoint."""

    checkpoint: dict[str, Tensor]
    history: Sequence[EpochResult] = ()
    margins: Sequence[Margins] = ()
    model: ModelSnapshot | None = None  # only of a best epoch
    blur_preview: BlurPreview | None = None
    shared_checkpoint_path: Location | None = None  # at the end of a warm-up that other trials can reuse


class TrialWriter:
    """At most one write is in progress, which bounds the memory of the snapshots."""

    def __init__(self, job: TrainingJob, data: TrialData, context: DistributedContext) -> None:
        self._job, self._data, self._context = job, data, context
        self._executor = ThreadPoolExecutor(1, "raybat-writer")
        self._write: Future[None] | None = None

    @property
    def is_writing(self) -> bool:
        return self._write is not None and not self._write.done()

    def submit(self, snapshot: Snapshot) -> None:
        self.wait()
        self._write = self._executor.submit(self._write_snapshot, snapshot, StreamMarker(self._context.device))

    def wait(self) -> None:
        """Return when the last snapshot is in storage, or raise the error of its write."""
        write, self._write = self._write, None
        if write:
            write.result()

    def close(self) -> None:
        """Wait for the write in progress, since another worker may take over the trial next."""
        self._executor.shutdown()

    def _write_snapshot(self, snapshot: Snapshot, copies_done: StreamMarker) -> None:
        """Write order matters: a checkpoint is valid only if its best model exists, and the history only if both do."""
        directory = self._job.directory
        copies_done.wait()
        if len(snapshot.history) == 1 and self._data.blend_preview:
            (directory / paths.BLEND_PREVIEW_FILE).write_bytes(self._data.blend_preview)
        preview = render_blur_preview(snapshot.blur_preview, self._job.settings) if snapshot.blur_preview else b""
        if preview:
            (directory / paths.BLUR_PREVIEW_FILE).write_bytes(preview)
        if snapshot.model:
            epoch = snapshot.history[-1]
            model_directory = paths.get_model_directory(directory, epoch.epoch)
            config = build_model_config(self._job, self._data, self._context, snapshot.model, epoch, snapshot.margins)
            save_model(model_directory, snapshot.model.weights, config, self._data.seen.packed)
            if preview:
                (model_directory / paths.BLUR_PREVIEW_FILE).write_bytes(preview)
        checkpoint = serialize_tensors(snapshot.checkpoint)
        if snapshot.shared_checkpoint_path:
            snapshot.shared_checkpoint_path.write_bytes(checkpoint)
        (directory / paths.CHECKPOINT_FILE).write_bytes(checkpoint)
        if snapshot.history:
            commit_history(directory, snapshot.history)


def commit_history(trial_directory: Location, history: Sequence[EpochResult]) -> None:
    """Write the history that the checkpoint holds, and then delete the models of all but the best epoch."""
    write_history(trial_directory, history)
    best_epoch = find_best_epoch(history)
    best_name = paths.get_model_directory(trial_directory, best_epoch.epoch).name if best_epoch else None
    for name in trial_directory.names():
        is_obsolete_model = name.startswith(paths.MODEL_PREFIX) and name != best_name
        if is_obsolete_model or name == paths.HEARTBEAT_FILE:
            (trial_directory / name).remove()
