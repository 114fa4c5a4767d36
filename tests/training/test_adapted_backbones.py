"""LoRA, unit-length features and their losses, and what a frozen weight costs."""

import itertools
import math

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from support.training import CPU, make_job, train_in_process

from raybat import AdversarialStep, RaybatError, Settings
from raybat.config import make_settings
from raybat.methods.feature_losses import alignment, uniformity
from raybat.methods.game import Pass
from raybat.models.backbones import registered
from raybat.models.detector import new_detector
from raybat.models.saved import load_model
from raybat.training.checkpoint import load_checkpoint
from raybat.training.loop import train_epochs
from raybat.training.trainer import build_trainer

VIT = {"backbone": "test_vit", "method": "plain", "optimiser": "adamw", "lr": 1e-3}
GEND = {"unit_features": True, "alignment_weight": 0.1, "uniformity_weight": 0.5}
IMAGES = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def settings_of(**changes):
    return make_job(None, "unused", **VIT | changes).settings


def test_lora_starts_as_the_backbone_was():
    torch.testing.assert_close(*(new_detector(settings_of(train_layers=kind))(IMAGES) for kind in ("all", "lora")))


def test_lora_needs_linear_layers():
    with pytest.raises(RaybatError, match="train_layers=lora: the backbone has no linear layers"):
        new_detector(settings_of(backbone="test_resnet", train_layers="lora"))


@pytest.mark.parametrize("head", [{}, GEND])
def test_a_saved_lora_model_is_a_plain_one_that_computes_the_same(store, tmp_path, head):
    values = {"train_layers": "lora", "lora_rank": 2, "epochs": 1, **head}
    train_in_process(store, tmp_path, **VIT | values | {"method": "ct2"})
    trainer = build_trainer(settings_of(**values, method="ct2"), CPU)
    load_checkpoint(make_job(store, tmp_path).directory / "checkpoint.safetensors", trainer)
    saved = load_model(tmp_path).detector
    torch.testing.assert_close(saved(IMAGES), trainer.ema_model(IMAGES))
    start = new_detector(settings_of()).backbone.state_dict()
    assert saved.backbone.state_dict().keys() == start.keys()
    for name, weight in saved.backbone.state_dict().items():
        if weight.ndim == 2:
            assert torch.linalg.matrix_rank(weight - start[name], rtol=1e-3) == 2
        else:
            assert torch.equal(weight, start[name])


@pytest.mark.parametrize("layers", ["norm", "lora"])
def test_frozen_weights_are_not_copied_or_checkpointed_and_a_run_resumes_without_them(store, tmp_path, layers):
    values = VIT | GEND | {"train_layers": layers}
    trainer = build_trainer(settings_of(**values), CPU)
    for live, averaged in zip(trainer.detector.parameters(), trainer.ema_model.parameters(), strict=True):
        assert (live.data_ptr() != averaged.data_ptr()) == live.requires_grad
    trained = sum(weight.numel() for weight in trainer.detector.parameters() if weight.requires_grad)

    train_in_process(store, tmp_path / "whole", **values)
    next(train_epochs(make_job(store, tmp_path / "broken", **values), CPU))
    train_in_process(store, tmp_path / "broken", **values)
    whole, resumed = (load_file(tmp_path / name / "checkpoint.safetensors") for name in ("whole", "broken"))
    del whole["facts:json"], resumed["facts:json"]
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert sum(tensor.numel() for tensor in whole.values() if tensor.ndim) == 4 * trained  # it, its average, 2 moments


def test_a_run_does_not_resume_on_other_frozen_weights(store, tmp_path):
    file = tmp_path / "vit.safetensors"
    values = VIT | {"train_layers": "norm", "backbone_weights": str(file)}
    save_file(timm.create_model("test_vit", img_size=32).state_dict(), file)
    next(train_epochs(make_job(store, tmp_path / "trial", **values), CPU))
    save_file(timm.create_model("test_vit", img_size=32).state_dict(), file)
    with pytest.raises(RaybatError, match="weights have changed"):
        train_in_process(store, tmp_path / "trial", **values)


def test_the_head_reads_features_of_unit_length():
    detector = new_detector(settings_of(unit_features=True))
    logits, features = detector(IMAGES, with_features=True)
    torch.testing.assert_close(features.norm(dim=1), torch.ones(4))
    torch.testing.assert_close(logits, detector.head(features))


@pytest.mark.parametrize("half", [1, 3])
def test_alignment_and_uniformity_follow_their_definitions(half):
    features = torch.randn(2 * half, 5, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(2 * half) // half
    unit = [row / row.norm() for row in features]
    squared = {
        pair: math.dist(unit[pair[0]], unit[pair[1]]) ** 2 for pair in itertools.combinations(range(2 * half), 2)
    }
    within = [value for (i, j), value in squared.items() if labels[i] == labels[j]] or [0]
    spread = math.log(sum(math.exp(-2 * value) for value in squared.values()) / len(squared))
    clean = Pass(None, labels, None, features)
    assert alignment(clean, None) == pytest.approx(sum(within) / len(within), abs=1e-5)
    assert uniformity(clean, None) == pytest.approx(spread, abs=1e-5)


@pytest.mark.parametrize("term", ["alignment", "uniformity"])
def test_each_term_reaches_the_backbone_and_needs_its_features(term):
    gradients = []
    for weight in (0, 1):
        settings = settings_of(**{f"{term}_weight": weight})
        detector = new_detector(settings)
        assert (f"loss/{term}" in AdversarialStep(detector, settings)(*IMAGES.chunk(2))) == bool(weight)
        gradients.append(detector.backbone.norm.weight.grad)
    assert not torch.allclose(*gradients)
    own = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 2))
    with pytest.raises(RaybatError, match="need the features"):
        AdversarialStep(own, Settings(method="plain", **{f"{term}_weight": 1}))(*IMAGES.chunk(2))


def test_the_foundation_preset_names_a_published_backbone_at_its_own_size():
    settings = make_settings({"preset": "foundation"})
    assert timm.is_model_pretrained(registered(settings.backbone).name)
    assert timm.get_pretrained_cfg(settings.backbone).input_size[1] == settings.image_size
