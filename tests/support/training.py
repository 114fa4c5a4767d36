"""Small stores, jobs and batches."""

from contextlib import contextmanager

import torch

from raybat.config import make_settings
from raybat.data.loading.batches import BalancedBatchDataset
from raybat.data.loading.loader import BatchLoader
from raybat.data.loading.sampler import BatchConfig
from raybat.data.preparation import Recipe, prepare_store
from raybat.data.selection import select
from raybat.plugins import loaded_plugins, unload_plugin
from raybat.storage import Location
from raybat.training.job import TrainingJob
from raybat.training.loop import train_epochs

CPU = torch.device("cpu")


TINY = {"preset": "demo", "image_size": 32, "batch_size": 8, "epochs": 2, "objective": "clean,degraded"}


def make_store(source, out, **recipe):
    return prepare_store(Location.of(source), Location.of(out), Recipe(**recipe))


def make_job(store, folder, select_on=(), deadline=float("inf"), **settings):
    return TrainingJob(
        make_settings(TINY | settings), (store,), Location.of(folder), select_on, {"command": "test"}, deadline
    )


def make_batches(store, rank=0, world_size=1, **settings):
    settings = make_job(store, "unused", **settings).settings
    return BalancedBatchDataset(select([store], settings).train, BatchConfig.from_settings(settings), rank, world_size)


def load_batches(batches, step_count, process_count):
    loader = BatchLoader(batches.datasets, CPU, process_count)
    return torch.stack(list(loader.iterate_batches(batches.config, range(step_count))))


def train_in_process(store, folder, **settings):
    return list(train_epochs(make_job(store, folder, **settings), CPU))


@contextmanager
def unload_plugins_after():
    """Plugins that are loaded within the block are forgotten after it."""
    before = loaded_plugins()
    try:
        yield
    finally:
        for plugin in set(loaded_plugins()) - set(before):
            unload_plugin(plugin)
