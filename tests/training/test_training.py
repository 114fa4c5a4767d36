import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.training import CPU, load_batches, make_batches, make_job, train_in_process

from raybat import RaybatError
from raybat.data.loading.batches import BalancedBatchDataset
from raybat.data.sampling.augmentation import transforms
from raybat.data.store import Crops, Store
from raybat.models.detector import check_backbone
from raybat.models.saved import load_model
from raybat.storage import Location
from raybat.training import loop
from raybat.training.errors import DivergenceError, InsufficientMemoryError
from raybat.training.history import read_history
from raybat.training.loop import train_epochs
from raybat.training.trainer import Trainer


def learned(history):
    return [{key: value for key, value in epoch if not key.startswith(("speed/", "started"))} for epoch in history]


def weights(folder):
    return next(folder.glob("epoch-*/model.safetensors")).read_bytes()


def test_it_learns(model):
    assert load_model(model).config.validation["val/auc_clean"] > 0.75


@pytest.mark.parametrize(("method", "optimiser"), [("ct2", "radam"), ("ct2", "adamw"), ("pgd", "adamw")])
def test_a_resumed_training_ends_with_the_same_weights(store, tmp_path, monkeypatch, method, optimiser):
    monkeypatch.setattr(loop, "METRIC_INTERVAL_STEPS", 4)
    settings = {"method": method, "optimiser": optimiser, "epochs": 3, "pgd_steps": 1}
    whole = train_in_process(store, tmp_path / "whole", **settings)
    assert train_in_process(store, tmp_path / "broken", deadline=0, **settings) == []  # it stops inside the first epoch
    epochs = loop.train_epochs(make_job(store, tmp_path / "broken", **settings), CPU)
    next(epochs), next(epochs), epochs.close()
    rest = train_in_process(store, tmp_path / "broken", **settings)
    assert learned(rest) == learned(whole[1:])
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


def test_training_and_loading_leave_the_callers_random_numbers_and_flags_alone(store, tmp_path):
    torch.manual_seed(5)
    expected, flags = torch.rand(4).tolist(), (torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark)
    torch.manual_seed(5)
    job = make_job(store, tmp_path, method="random_blur")
    check_backbone(job.settings)
    drawn = [torch.rand(1).item(), *(torch.rand(1).item() for _ in loop.train_epochs(job, CPU))]
    load_model(tmp_path)
    assert [*drawn, torch.rand(1).item()] == expected
    assert (torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark) == flags


def test_a_checkpoint_keeps_the_names_that_the_first_release_wrote(store, tmp_path):
    train_in_process(store, tmp_path, epochs=1)
    names = load_file(tmp_path / "checkpoint.safetensors").keys()
    parts = {"detector:head.bias", "kept:backbone.bn1.running_mean", "generators:members.1.layers.1.weight"}
    assert parts | {"0:step", "0:exp_avg", "0:exp_avg_sq", "facts:json"} <= names


def test_a_long_epoch_checkpoints_by_time(store, tmp_path, monkeypatch):
    saved = []
    monkeypatch.setattr(loop, "METRIC_INTERVAL_STEPS", 4)
    monkeypatch.setattr(loop, "snapshot_checkpoint", lambda trainer, progress: saved.append(progress.step) or {})
    train_in_process(store, tmp_path, method="plain", epochs=1, checkpoint_seconds=1e-9)
    assert saved[:2] == [4, 8] and len(saved) == 3


def test_divergence_is_reported(store, tmp_path):
    with pytest.raises(DivergenceError, match="diverged in epoch"):
        train_in_process(store, tmp_path, lr=1e12)


def test_running_out_of_memory_gives_advice(store, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "train_step", lambda *_, **__: torch.empty(2**58))
    with pytest.raises(InsufficientMemoryError, match="lower batch_size"):
        train_in_process(store, tmp_path)


def test_training_never_reads_a_test_crop(store, tmp_path, monkeypatch):
    read, original = set(), Crops.__getitem__
    monkeypatch.setattr(Crops, "__getitem__", lambda crops, i: read.add(crops.rows.split[i]) or original(crops, i))
    train_in_process(store, tmp_path, epochs=1, select_on=("Grid",))
    assert read == {"train", "val"}


def test_what_is_selected_on_counts_in_the_objective(store, strangers, tmp_path):
    (epoch,) = train_in_process(store, tmp_path, method="plain", epochs=1, select_on=("Grid", strangers))
    aucs = {key: value for key, value in epoch.metrics.items() if key.startswith("val/")}
    assert len(aucs) == 6 and {"val/auc_clean/Grid", "val/auc_degraded/others"} < aucs.keys()
    assert epoch.objective == pytest.approx(np.mean(list(aucs.values())))


def test_a_damaged_checkpoint_or_shard_is_named(store, tmp_path):
    (tmp_path / "checkpoint.safetensors").write_bytes(b"half")
    with pytest.raises(RaybatError, match=r"checkpoint\.safetensors is damaged"):
        train_in_process(store, tmp_path)
    copy = shutil.copytree(store.place.uri, tmp_path / "store")
    for shard in copy.glob("crops/*.rgb"):
        shard.write_bytes(b"short")
    with pytest.raises(RaybatError, match="missing or cut short"):
        train_in_process(Store(copy), tmp_path / "other")


def test_batches_are_balanced_and_use_all_of_the_larger_class(store):
    source = make_batches(store, augment=False, image_size=64, train_on="")
    (crops,) = source.datasets
    labels = {crops[index].tobytes(): label for index, label in enumerate(crops.labels)}
    drawn = torch.cat([source[step] for step in range(2 * (len(crops) // 8))], 1).numpy()
    assert [{labels[crop.tobytes()] for crop in half} for half in drawn] == [{0}, {1}]
    assert {crop.tobytes() for half in drawn for crop in half} == labels.keys()


def test_ranks_divide_one_batch(store):
    shards = [make_batches(store, rank, 2)[3] for rank in (0, 1)]
    assert torch.equal(torch.stack(shards, 2).flatten(1, 2), make_batches(store)[3])


def test_loader_processes_are_forked(store, monkeypatch):
    monkeypatch.setattr(BalancedBatchDataset, "__getitem__", lambda self, step: torch.tensor(os.getpid()))
    (process_id,) = load_batches(make_batches(store), 1, 1).tolist()  # a spawned process would not have the patch
    assert process_id != os.getpid()


def test_order_and_augmentation_change_each_epoch_and_not_with_loader_processes(store):
    steps_per_epoch = 9
    in_process, forked = (load_batches(make_batches(store), 2 * steps_per_epoch, count) for count in (0, 2))
    assert torch.equal(in_process, forked)
    first, second = ({crop.numpy().tobytes() for crop in epoch.flatten(0, 2)} for epoch in in_process.chunk(2))
    assert len(first & second) < len(first) / 3
    plain = make_batches(store, augment=False)
    assert not torch.equal(plain[0], plain[steps_per_epoch])


@pytest.mark.parametrize("transform", transforms()[1:], ids=lambda transform: type(transform).__name__)
def test_each_augmentation_has_a_mild_but_real_effect(store, transform):
    image = np.array(Crops(store, store.manifest)[0])
    transform.set_random_seed(0)
    changes = [transform(image=image, force_apply=True)["image"] - image.astype(float) for _ in range(20)]
    assert 1 < np.sqrt(np.mean(np.square(changes))) < 35


def test_a_shared_warm_up_gives_the_weights_of_ones_own_and_is_not_trained_again(store, tmp_path):
    def train(name, warmups, **settings):
        job = make_job(store, tmp_path / name, epochs=3, warmup_epochs=2, **settings)
        list(train_epochs(replace(job, warmup_directory=warmups and Location.of(tmp_path / warmups)), CPU))
        weights = (tmp_path / name / "epoch-0003/model.safetensors").read_bytes()
        return weights, [epoch.metrics["speed/worker_seconds"] > 0 for epoch in read_history(job.directory)]

    other = {"xi": 0.02, "generator": "compact", "blur_init": 1.5, "generator_lr": 1e-3, "kernel_size": 5}
    first, alone = train("first", "shared"), train("alone", None, **other)
    assert train("second", "shared", **other) == (alone[0], [False, False, True]) and alone[0] != first[0]
    assert train("faster", "shared", lr=0.02)[1] == [True] * 3


def test_the_stop_file_ends_training_with_a_checkpoint_inside_the_epoch(store, tmp_path):
    job = replace(make_job(store, tmp_path / "trial"), stop_file=Location.of(tmp_path / "stop"))
    (tmp_path / "stop").touch()
    assert list(train_epochs(job, CPU)) == [] and (tmp_path / "trial/checkpoint.safetensors").exists()
    (tmp_path / "stop").unlink()
    resumed, unbroken = list(train_epochs(job, CPU)), train_in_process(store, tmp_path / "unbroken")
    assert [epoch.objective for epoch in resumed] == [epoch.objective for epoch in unbroken]


def test_a_manipulation_that_the_data_lacks_is_traced_to_its_setting(strangers, tmp_path):
    with pytest.raises(RaybatError, match=r"Setting train_on, which a preset.*'Blend'.*Recolour"):
        train_in_process(strangers, tmp_path)
