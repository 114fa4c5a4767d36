"""Loads training batches with processes that outlive a trial, and converts them on the device."""

import gc
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from raybat.data.loading.batches import BalancedBatchDataset
from raybat.data.loading.sampler import BatchConfig
from raybat.data.store import Crops

BatchKey = tuple[BatchConfig, int]  # the second element is the step


class _KeyedBatches(Dataset[Tensor]):
    """The key carries the config, so that a forked process can serve trials that start after the fork."""

    def __init__(self, datasets: Sequence[Crops], rank: int, world_size: int) -> None:
        self._datasets, self._rank, self._world_size = datasets, rank, world_size
        self._batches: BalancedBatchDataset | None = None

    def get_dataset(self, config: BatchConfig) -> BalancedBatchDataset:
        if self._batches is None or self._batches.config != config:
            self._batches = BalancedBatchDataset(self._datasets, config, self._rank, self._world_size)
        return self._batches

    def __getitem__(self, key: BatchKey) -> Tensor:
        config, step = key
        return self.get_dataset(config)[step]


class _KeySampler:
    """A DataLoader cannot change its sampler, so this one is given new keys for each trial."""

    def __init__(self) -> None:
        self.keys: Iterator[BatchKey] = iter(())

    def __iter__(self) -> Iterator[BatchKey]:
        return self.keys


class BatchLoader:
    """Serves one trial at a time. The first batches are cached, since the trials of a search usually share them.

    Args:
        datasets: the training sets.
        device: batches for a GPU are in pinned memory.
        process_count: loader processes. -1 is none on a CPU, where they would take cores from the step.
        cache_bytes: the limit of the cache.
    """

    def __init__(
        self,
        datasets: Sequence[Crops],
        device: torch.device,
        process_count: int = -1,
        cache_bytes: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        on_gpu = device.type == "cuda"
        if process_count < 0:
            process_count = max(1, torch.get_num_threads() - 1) if on_gpu else 0
        self.batches, self._sampler = _KeyedBatches(datasets, rank, world_size), _KeySampler()
        self._loader = create_loader(
            self.batches,
            process_count,
            batch_size=None,
            sampler=self._sampler,
            pin_memory=on_gpu,
            persistent_workers=process_count > 0,
        )
        self._cache_bytes = cache_bytes
        self._cache: dict[int, Tensor] = {}  # by step
        self._cached_config: BatchConfig | None = None

    def iterate_batches(self, config: BatchConfig, steps: range) -> Iterator[Tensor]:
        """Start loading now, and return the uint8 batches of `steps`. This invalidates any earlier iterator."""
        if config != self._cached_config:
            self._cache, self._cached_config = {}, config
        self.batches.get_dataset(config)  # import the augmentation once, before the processes are forked
        cached_steps = set(self._cache)
        self._sampler.keys = ((config, step) for step in steps if step not in cached_steps)
        loaded_batches = iter(self._loader)
        return (self._cache[step] if step in self._cache else self._add(step, next(loaded_batches)) for step in steps)

    def _add(self, step: int, batch: Tensor) -> Tensor:
        # The pinned allocator rounds each block up to a power of two.
        size_bytes = 2 ** (batch.nbytes - 1).bit_length() if self._loader.pin_memory else batch.nbytes
        if (len(self._cache) + 1) * size_bytes <= self._cache_bytes:
            # A batch from a loader process is in shared memory, where it holds a file descriptor.
            self._cache[step] = batch.clone() if self._loader.num_workers and not self._loader.pin_memory else batch
        return batch


def is_loader_process_error(error: BaseException) -> bool:
    """Whether a loader process died, as by the OOM killer. torch raises this from a signal handler, at any line."""
    return isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid")


def _freeze_inherited_objects(worker_index: int) -> None:
    """A forked process aborts if its garbage collector frees a CUDA object that it inherited."""
    gc.freeze()


def create_loader(dataset: Dataset[Tensor], process_count: int, **options: Any) -> DataLoader[Tensor]:
    """Fork the processes. With Python's default start method, each would import torch and the user's script."""
    context = "fork" if process_count and sys.platform == "linux" else None
    return DataLoader(
        dataset,
        num_workers=process_count,
        multiprocessing_context=context,
        worker_init_fn=_freeze_inherited_objects,
        **options,
    )


def to_images(pixels: Tensor, device: torch.device) -> Tensor:
    """Convert uint8 [..., H, W, 3] to float [..., 3, H, W] in [0, 1], on the device and channels-last in memory."""
    return pixels.to(device, non_blocking=True).movedim(-1, -3).float().div_(255)
