"""What a worker keeps between rungs and trials: the data selection, the loader and the validation inputs."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor

from raybat.data.loading.loader import BatchLoader
from raybat.data.loading.sampler import BatchConfig
from raybat.data.selection import Selection, check_batch, select
from raybat.data.store import check_room
from raybat.evaluation.objective import validation_sets
from raybat.evaluation.seen import Seen, read_seen, seen_in, without_trained
from raybat.models.detector import Detector
from raybat.models.saved import load_model
from raybat.training.distributed import DistributedContext
from raybat.training.job import TrainingJob
from raybat.training.previews import load_preview_crops, render_blend_preview
from raybat.training.validation import Validator

BATCH_CACHE_BYTES = 2**30  # for a worker that runs several trials


class TrialData(NamedTuple):
    selection: Selection
    seen: Seen
    initial_detector: Detector | None
    loader: BatchLoader
    batch_config: BatchConfig
    steps_per_epoch: int
    validator: Validator
    preview_pixels: Tensor
    blend_preview: bytes  # empty without self-blending


class WorkerCache:
    """Holds the latest value of each kind, so its memory does not grow with the number of trials."""

    def __init__(self, batch_cache_bytes: int = 0) -> None:
        self._batch_cache_bytes = batch_cache_bytes
        self._entries: dict[str, tuple[Hashable, Any]] = {}

    def clear(self) -> None:
        """Release the loader processes and the device memory."""
        self._entries.clear()

    def _get_or_build[Value](self, kind: str, key: Hashable, build: Callable[[], Value]) -> Value:
        if kind not in self._entries or self._entries[kind][0] != key:
            self._entries.pop(kind, None)  # free the old value's memory first
            self._entries[kind] = key, build()
        return self._entries[kind][1]

    def load_trial_data(self, job: TrainingJob, context: DistributedContext) -> TrialData:
        settings, batch_config = job.settings, BatchConfig.from_settings(job.settings)
        selection_settings = (
            settings.train_on,
            settings.compression,
            settings.self_blend < 1,
            len(settings.data_weights),
        )
        data_key = job.stores, job.select_on, job.initial_model, selection_settings, context
        selection, seen = self._get_or_build("selection", data_key, lambda: _select_data(job))
        check_batch(selection, settings.batch_size)

        def build_loader() -> BatchLoader:
            shard = context.rank, context.world_size
            return BatchLoader(
                selection.train, context.device, settings.loader_workers, self._batch_cache_bytes, *shard
            )

        def build_validation() -> tuple[Validator, Tensor]:
            validator = Validator(validation_sets(selection, settings.objective), settings.image_size, context)
            return validator, load_preview_crops(next(iter(selection.validation.values())), settings.image_size)

        def load_initial_detector() -> Detector | None:
            return load_model(job.initial_model).detector if job.initial_model else None

        def render_blends() -> bytes:
            return render_blend_preview(loader.batches.get_dataset(batch_config)) if settings.self_blend else b""

        loader = self._get_or_build("loader", (data_key, settings.loader_workers), build_loader)
        validation_key = data_key, settings.objective, settings.image_size
        validator, preview_pixels = self._get_or_build("validation", validation_key, build_validation)
        return TrialData(
            selection=selection,
            seen=seen,
            initial_detector=self._get_or_build("initial_detector", job.initial_model, load_initial_detector),
            loader=loader,
            batch_config=batch_config,
            steps_per_epoch=selection.training_crops // settings.batch_size,
            validator=validator,
            preview_pixels=preview_pixels,
            blend_preview=self._get_or_build("blend_preview", (data_key, batch_config), render_blends),
        )


def _select_data(job: TrainingJob) -> tuple[Selection, Seen]:
    selection = select(job.stores, job.settings, job.select_on)
    inherited = read_seen(job.initial_model) if job.initial_model else None
    if inherited:
        selection = without_trained(selection, inherited)
    check_room([*selection.train, *selection.validation.values()])
    return selection, seen_in(selection, inherited)
