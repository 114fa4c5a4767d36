"""Self-blended fakes: their masks, their place in a batch, and that only the blend tells them from their reals."""

import itertools

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from support.training import CPU, TINY, load_batches, make_batches, make_job, make_store, train_in_process
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import raybat
from raybat import RaybatError
from raybat.config import METHODS
from raybat.data.loading.loader import to_images
from raybat.data.media.faces import template_landmarks
from raybat.data.sampling import self_blend as blending
from raybat.data.sampling.masks import REGIONS, draw_mask
from raybat.data.sampling.self_blend import blend_pair, self_blend
from raybat.data.selection import select
from raybat.data.store import Crops
from raybat.data.synthetic import write_synthetic
from raybat.models.detector import margin
from raybat.models.saved import load_model

SEEDS = st.integers(0, 2**32 - 1)
EYES, NOSE, MOUTH = [0, 1], [2], [3, 4]
COVERED = {"mouth": MOUTH, "eyes": EYES, "lower_face": NOSE + MOUTH}


def noise(height, width):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


def batches(store, rank=0, ranks=1, **changes):
    return make_batches(store, rank, ranks, **{"self_blend": 0.75, "augmentation": "strong"} | changes)


@pytest.fixture
def empty_masks(monkeypatch):
    monkeypatch.setattr(blending, "random_mask", lambda side, *_: np.zeros((side, side), np.float32))


@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize("moved", [False, True])
def test_a_mask_covers_its_part_of_the_face_and_no_other(region, moved):
    landmarks = template_landmarks(128)
    if moved:  # a small face, turned, in a corner
        landmarks = cv2.transform(landmarks[None], cv2.getRotationMatrix2D((10, 110), 20, 0.6))[0]
    mean = np.mean([draw_mask(REGIONS[region], 128, landmarks, np.random.default_rng(seed)) for seed in range(20)], 0)
    x, y = landmarks.round().astype(int).T
    assert np.flatnonzero(mean[y, x] > 0.5).tolist() == COVERED.get(region, EYES + NOSE + MOUTH)
    assert mean[0, -1] == 0


def test_a_mask_turns_with_the_head():
    """When the nose points right, the cheeks lie to the left of the eyes and the mouth."""
    straight, turned = template_landmarks(128), template_landmarks(128)
    turned[2, 0] += 10
    masks = (draw_mask(REGIONS["face"], 128, points, np.random.default_rng(0)) for points in (straight, turned))
    ahead, right = (np.average(np.arange(128), weights=mask.sum(0)) for mask in masks)
    assert right < ahead - 2


@given(SEEDS)
def test_a_pair_differs_under_its_mask_and_nowhere_else(seed):
    mask = np.zeros((32, 32), np.float32)
    mask[8:20, 4:16] = 1
    real, fake = blend_pair(noise(32, 32), mask, np.random.default_rng(seed))
    differs = (real != fake).any(2)
    assert not differs[mask == 0].any() and differs[mask == 1].mean() > 0.9


@given(
    st.integers(1, 80), st.integers(1, 80), SEEDS, st.sampled_from([None, np.zeros((5, 2)), template_landmarks(900)])
)
def test_any_crop_gives_a_square_pair_that_its_seed_decides(height, width, seed, landmarks):
    first, again = (np.stack(self_blend(noise(height, width), landmarks, seed)) for _ in range(2))
    assert first.shape == (2, max(height, width), max(height, width), 3) and first.dtype == np.uint8
    assert np.array_equal(first, again)


def test_a_batch_is_blended_where_the_stores_landmarks_say(store, monkeypatch):
    monkeypatch.setattr(Crops, "landmarks", lambda *_: template_landmarks(24))
    source = batches(store, self_blend=1, augment=False, image_size=64)
    real, fake = torch.cat([source[step] for step in range(4)], 1)
    rows, columns = (real != fake).any(3).any(0).nonzero().T
    assert 15 < rows.max() < 30 and 15 < columns.max() < 30


@pytest.mark.parametrize("augmentation", [{"augment": False}, {"augmentation": "mild"}, {"augmentation": "strong"}])
def test_with_an_empty_mask_a_pair_is_one_image_twice(store, empty_masks, augmentation):
    source = batches(store, self_blend=1, **augmentation)
    assert all(torch.equal(*source[step]) for step in range(20))


def auc_on_new_pairs(store, folder):
    settings = {"self_blend": 1, "augment": False, "image_size": 64}
    train_in_process(
        store, folder, method="plain", epochs=40, optimiser="adamw", lr_schedule="cosine", lr=3e-3, **settings
    )
    source = batches(store, seed=1, **settings)
    pixels = torch.cat([source[step] for step in range(40)], 1)
    z = margin(load_model(folder).detector(to_images(pixels.flatten(0, 1), CPU)))
    return roc_auc_score(np.repeat([0, 1], pixels.shape[1]), z)


def test_a_detector_learns_to_tell_pairs_apart(store, tmp_path):
    assert auc_on_new_pairs(store, tmp_path) > 0.65


def test_a_detector_cannot_tell_pairs_apart_when_the_mask_is_empty(store, tmp_path, empty_masks):
    assert auc_on_new_pairs(store, tmp_path) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.75, 1])
def test_the_share_holds_in_every_slot_and_no_stored_fake_is_left_out(store, empty_masks, share):
    source = batches(store, self_blend=share, augment=False, image_size=64)
    real, fake = torch.stack([source[step] for step in range(100)], 1)  # [step, slot, H, W, 3]
    blended = (real == fake).flatten(2).all(2).float()
    assert (blended.sum(1) - 4 * share).abs().max() < 1
    assert blended.mean() == pytest.approx(share, abs=0.005)
    assert blended.mean(0) == pytest.approx(share, abs=0.15)
    stored = {source.datasets[0][index].tobytes() for index in np.flatnonzero(source.datasets[0].labels)}
    first_lap = list(itertools.islice(fake[blended == 0], len(stored)))
    assert {crop.numpy().tobytes() for crop in first_lap} == (stored if share < 1 else set())


def test_a_batch_depends_on_the_seed_and_the_step_alone(store):
    whole = batches(store)[3]
    assert torch.equal(torch.stack([batches(store, rank, 2)[3] for rank in (0, 1)], 2).flatten(1, 2), whole)
    assert not torch.equal(batches(store, seed=1)[3], whole)
    here, forked = (load_batches(batches(store), 18, workers) for workers in (0, 2))
    assert torch.equal(here, forked)
    fakes = here[:, 1].flatten(0, 1)
    assert len(fakes.unique(dim=0)) == len(fakes)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_on_self_blends(store, tmp_path, method):
    shared = {"method": method, "epochs": 1, "batch_size": 32, "pgd_steps": 1}
    (stored,), (blended,) = (
        train_in_process(store, tmp_path / str(share), self_blend=share, **shared) for share in (0, 0.5)
    )
    assert 0 < blended.metrics["loss/clean"] != stored.metrics["loss/clean"]


@pytest.fixture(scope="module")
def only_reals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("only_reals")
    return make_store(write_synthetic(folder / "drawn", people=20, frames=2, kinds=()), folder / "store")


def test_real_faces_alone_need_a_share_of_one(only_reals):
    with pytest.raises(RaybatError, match=r"no fake crops.*--set self_blend=1"):
        batches(only_reals, train_on="")


def test_real_faces_alone_are_validated_on_fixed_pairs_of_validation_reals(only_reals):
    first, other = (
        select([only_reals], make_job(only_reals, "unused", self_blend=1, train_on="", seed=seed).settings)
        for seed in (0, 1)
    )
    (crops,), (again,) = first.validation.values(), other.validation.values()
    count = (only_reals.manifest.split == "val").sum()
    assert crops.labels.tolist() == [0] * count + [1] * count and set(crops.rows.split) == {"val"}
    assert all(np.array_equal(crops[index], again[index]) for index in range(len(crops)))
    for index in range(count):
        differs = (crops[index] != crops[index + count]).any(2)
        assert differs.any() and not differs[0, 0]


def test_stored_fakes_that_only_validated_do_not_count_as_trained_on(store, tmp_path):
    for share, trained in [(0.9, ["Blend"]), (1, [])]:
        train_in_process(store, tmp_path / str(share), method="plain", epochs=1, self_blend=share)
        exposure = load_model(tmp_path / str(share)).config.exposure
        assert exposure.trained_manipulations == trained and exposure.selected == {store.id: ["Blend"]}


@pytest.mark.ray
def test_a_folder_of_real_faces_is_enough_for_a_whole_run(only_reals, strangers, tmp_path):
    settings = TINY | {"self_blend": 1, "train_on": ""}
    raybat.train(only_reals, tmp_path / "run", settings=settings, eval_data=[strangers], robustness="none")
    metrics = pd.read_csv(tmp_path / "run/evaluation/metrics.csv")
    assert metrics[metrics.dataset == strangers.name].auc.between(0, 1).all() and strangers.name in set(metrics.dataset)
    assert set(metrics.transfer[metrics.dataset == only_reals.name]) == {"in-domain"}
    (events,) = (tmp_path / "run/tensorboard").iterdir()
    assert "self_blend/real, fake, difference" in EventAccumulator(str(events)).Reload().Tags()["images"]
