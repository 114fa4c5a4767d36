"""What a worker keeps between trials must save work, and must never change a result."""

from collections import Counter

import numpy as np
import psutil
import pytest
import torch
from support.training import CPU, make_job, train_in_process
from torch.optim.optimizer import register_optimizer_step_pre_hook

from raybat.data.loading.loader import BatchLoader
from raybat.data.loading.sampler import BatchConfig
from raybat.data.store import Crops
from raybat.models.saved import load_model
from raybat.training import validation
from raybat.training.distributed import DistributedContext
from raybat.training.loop import train_epochs
from raybat.training.worker_cache import WorkerCache

BASE = {"method": "plain", "epochs": 1, "batch_size": 24, "self_blend": 0.5, "objective": "clean,degraded,warp"}
CHANGES = [
    {},
    {"lr": 0.02},
    {"seed": 1},
    {"image_size": 40},
    {"batch_size": 16},
    {"self_blend": 1},
    {"augmentation": "strong"},
    {"train_on": "Grid"},
    {"objective": "mouth"},
    {},
]


def summarize_model(directory):
    config = load_model(directory).config
    return config.weights_sha256, config.validation, config.exposure, config.calibration


def test_reused_cache_gives_results_of_new_cache(store, tmp_path):
    cache = WorkerCache(2**30)
    for index, change in enumerate(CHANGES):
        list(train_epochs(make_job(store, tmp_path / f"reused{index}", **BASE | change), CPU, cache))
        train_in_process(store, tmp_path / f"new{index}", **BASE | change)
        assert summarize_model(tmp_path / f"reused{index}") == summarize_model(tmp_path / f"new{index}"), change


def test_later_epochs_and_trials_read_no_crop_again(store, tmp_path, monkeypatch):
    reads, read_crop = Counter(), Crops.__getitem__
    monkeypatch.setattr(
        Crops, "__getitem__", lambda crops, i: reads.update([crops.rows.split[i]]) or read_crop(crops, i)
    )
    cache = WorkerCache(2**30)
    epochs = train_epochs(make_job(store, tmp_path / "first", **BASE | {"epochs": 3}), CPU, cache)
    next(epochs)
    validation_reads = reads["val"]
    list(epochs)
    assert reads["val"] == validation_reads > 0
    reads.clear()
    list(train_epochs(make_job(store, tmp_path / "second", **BASE | {"epochs": 3, "lr": 0.02}), CPU, cache))
    assert not reads


def test_loader_processes_outlive_trials_and_end_with_cache(store, tmp_path):
    def list_children():
        return {child.pid for child in psutil.Process().children()} - earlier_children

    earlier_children = set()
    earlier_children, cache, children = list_children(), WorkerCache(), []
    for seed in range(2):
        epochs = train_epochs(make_job(store, tmp_path / str(seed), loader_workers=2, seed=seed), CPU, cache)
        next(epochs)
        epochs.close()  # as at a rung, with batches still prefetched
        children.append(list_children())
    assert len(children[0]) == 2
    assert children[0] == children[1]
    del epochs
    cache.clear()
    assert not list_children()


def test_killed_loader_process_gives_retryable_error_and_new_loader(store, tmp_path):
    earlier_children, cache = set(psutil.Process().children()), WorkerCache()
    job = make_job(store, tmp_path, method="plain", epochs=3, loader_workers=1)
    epochs = train_epochs(job, CPU, cache)
    next(epochs)
    (loader_process,) = set(psutil.Process().children()) - earlier_children
    kill_once = [loader_process.kill]
    hook = register_optimizer_step_pre_hook(lambda *_: kill_once.pop()() if kill_once else None)
    with hook, pytest.raises(ChildProcessError, match="DataLoader worker"):
        list(epochs)
    assert list(train_epochs(job, CPU, cache))[-1].epoch == 3


@pytest.mark.parametrize(("process_count", "cached_batch_count"), [(0, 3), (2, 0), (2, 3)])
def test_loader_gives_each_step_its_batch_after_interruptions(store, process_count, cached_batch_count):
    datasets = [Crops(store, store.manifest)]
    configs = [BatchConfig.from_settings(make_job(store, "unused", seed=seed).settings) for seed in (0, 1)]
    loader = BatchLoader(datasets, CPU, process_count, cached_batch_count * 8 * 32 * 32 * 3)
    rng = np.random.default_rng(0)
    for config_index in [0, 0, 0, 1, 1, 0, 0, 0]:
        config, steps = configs[config_index], range(rng.integers(4), 12)
        batches = loader.iterate_batches(config, steps)
        for step in steps[: rng.integers(1, 8)]:
            assert torch.equal(next(batches), loader.batches.get_dataset(config)[step])
        assert len(loader._cache) <= cached_batch_count


def test_validator_gives_same_margins_resident_streamed_and_sharded(store, model, monkeypatch):
    detector = load_model(model).detector
    data = WorkerCache().load_trial_data(make_job(store, "unused", ("Grid",), **BASE), DistributedContext(0, 1, CPU))

    def compute_margins(rank=0, world_size=1):
        validator = validation.Validator(data.validator.sets, 32, DistributedContext(rank, world_size, CPU))
        return np.concatenate([np.concatenate(margins) for margins in validator.compute_margins(detector)])

    resident = compute_margins()
    assert resident.all()
    monkeypatch.setattr(DistributedContext, "all_reduce_sum", lambda context, values: values)
    for world_size in (2, 20):  # 20 leaves some ranks without a video
        total = sum(compute_margins(rank, world_size) for rank in range(world_size))
        np.testing.assert_allclose(total, resident, atol=1e-4)
    monkeypatch.setattr(validation, "MAX_HOST_BYTES", 0)
    np.testing.assert_allclose(compute_margins(), resident, atol=1e-4)
