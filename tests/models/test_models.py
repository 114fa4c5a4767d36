import json
import shutil

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from support.media import write_files
from support.training import TINY, train_in_process
from timm.layers import DropPath
from torch import nn
from torchvision.ops import StochasticDepth

from raybat import RaybatError
from raybat.config import make_settings
from raybat.methods.step import AdversarialStep
from raybat.models.converters import remove_dropout
from raybat.models.detector import check_backbone, margin, new_detector
from raybat.models.generators import Generator, _ToOneChannel
from raybat.models.saved import find_model, load_model, serialize_tensors


@pytest.mark.parametrize("architecture", ["smooth", "compact", "cyclegan"])
def test_generators_start_at_zero_for_any_size(architecture):
    out = Generator(architecture)(torch.rand(2, 3, 34, 37))
    assert out.shape == (2, 1, 34, 37) and not out.any()


def test_the_last_cyclegan_layer_is_a_padded_convolution():
    layer, x = _ToOneChannel(5), torch.randn(2, 5, 12, 15)
    torch.testing.assert_close(layer(x), F.conv2d(F.pad(x, [3] * 4, mode="reflect"), layer.weight, layer.bias))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_eighth_of_xi_survives_mixed_precision(model, device):
    """Pixels are set where bfloat16 rounds the change away, so only a float32 first layer can see it."""
    detector = load_model(model, torch.device(device)).detector
    normalised = (1.25 + torch.rand(64, 3, 32, 32, device=device) / 2).bfloat16().float()
    images = (normalised * detector.std + detector.mean).requires_grad_()
    change = make_settings({}).xi / 8 * torch.autograd.grad(margin(detector(images)).sum(), images)[0].sign()
    assert torch.equal(((images + change - detector.mean) / detector.std).bfloat16().float(), normalised)

    def effect():
        return (margin(detector(images + change)) - margin(detector(images))).mean().item()

    exact = effect()
    with torch.autocast(device, torch.bfloat16):
        assert effect() == pytest.approx(exact, rel=0.3)


@pytest.mark.parametrize("name", ["test_vit", "vit_small_patch14_dinov2", "vit_xsmall_patch16_clip_224"])
def test_transformers_can_train_their_norms_and_head_alone(name):
    settings = make_settings(TINY | {"backbone": name, "train_layers": "norm"})
    detector = new_detector(settings)
    AdversarialStep(detector, settings)(*torch.rand(2, 2, 3, 32, 32))
    trained = [name for name, parameter in detector.named_parameters() if parameter.grad is not None]
    assert "head.weight" in trained and len(trained) > 4
    assert all("norm" in name or name.startswith("head.") for name in trained)


def test_two_passes_agree_whatever_dropout_a_backbone_has():
    backbone = nn.Sequential(nn.Dropout(), nn.Dropout2d(), DropPath(0.5), StochasticDepth(0.5, "row"))
    remove_dropout(backbone)
    images = torch.rand(8, 3, 4, 4)
    assert torch.equal(backbone(images), images)


def from_file(folder, weights, **settings):
    (folder / "w.safetensors").write_bytes(serialize_tensors(weights))
    return new_detector(make_settings(TINY | {"backbone_weights": str(folder / "w.safetensors"), **settings}))


def weights_of(name, prefix="", **options):
    return {prefix + key: value + 1 for key, value in timm.create_model(name, **options).state_dict().items()}


@pytest.mark.parametrize("prefix", ["", "module.", "model.encoder.", "_orig_mod."])
def test_weights_come_whole_from_a_file_with_any_prefix(tmp_path, prefix):
    weights = weights_of("test_efficientnet", prefix) | ({"criterion.weight": torch.ones(2)} if prefix else {})
    detector = from_file(tmp_path, weights)
    assert all(torch.equal(value, weights[prefix + key]) for key, value in detector.backbone.state_dict().items())
    assert detector.head.weight.std() < 0.02


def test_a_models_own_file_gives_a_backbone(model):
    detector = new_detector(make_settings(TINY | {"backbone_weights": str(model / "model.safetensors")}))
    torch.testing.assert_close(detector.backbone.state_dict(), load_model(model).detector.backbone.state_dict())


def test_a_position_embedding_from_a_file_is_fitted_to_the_image_size(tmp_path):
    weights = weights_of("test_vit")
    backbone = from_file(tmp_path, weights, backbone="test_vit").backbone
    assert backbone.pos_embed.shape[1] == 5 < weights["pos_embed"].shape[1]
    assert torch.equal(backbone.pos_embed[:, 0], weights["pos_embed"][:, 0])


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (lambda whole: weights_of("test_resnet"), "tensors are missing"),
        (lambda whole: dict(list(whole.items())[1:]), "1 of .* missing, such as conv_stem.weight"),
        (lambda whole: whole | {"blocks.9.conv.weight": torch.ones(1)}, "has no blocks.9.conv.weight"),
        (lambda whole: whole | {"bn1.bias": torch.ones(3)}, r"bn1.bias has the shape \[3\]"),
        (lambda whole: {f"{a}.{key}": whole[key].clone() for a in ("ema", "net") for key in whole}, "several networks"),
    ],
)
def test_weights_that_do_not_fill_the_backbone_are_refused(tmp_path, weights, cause):
    with pytest.raises(RaybatError, match=rf"backbone_weights=.*w\.safetensors: .*{cause}"):
        from_file(tmp_path, weights(weights_of("test_efficientnet")))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"backbone": "eficientnet"}, "timm has no such model"),
        ({"backbone": "EfficientNet-B0"}, "Similar names: efficientnet_b0,"),
        ({"backbone": "resnet_50"}, "Similar names: resnet50,"),
        ({"backbone": "my_own_model"}, "needs --plugin"),
        ({"backbone": "owner/net"}, "write hf_hub:owner/net"),
        ({"backbone": "hf_hub:owner/absent"}, "Cannot load backbone=hf_hub:owner/absent"),
        ({"backbone": "resnet18.absent"}, "Invalid pretrained tag"),
        ({"backbone_weights": "w.pth"}, "only .safetensors"),
        ({"backbone_weights": "absent.safetensors"}, "absent.safetensors: No such file"),
        ({"backbone": "inception_v3"}, "cannot take image_size=32"),
    ],
)
def test_a_bad_backbone_is_named(settings, cause):
    with pytest.raises(RaybatError, match=cause):
        check_backbone(make_settings(TINY | settings))


@pytest.mark.parametrize(
    ("name", "repository", "arguments"),
    [
        ("hf_hub:Owner/Net", "Owner/Net", {"depth": 2}),
        ("timm/not_in_the_registry", "timm/not_in_the_registry", {"depth": 1}),
        ("timm/test_vit.r160_in1k", "timm/test_vit.r160_in1k", {}),
    ],
)
def test_a_backbone_from_the_hub_trains_and_its_model_needs_no_hub(
    store, tmp_path, monkeypatch, name, repository, arguments
):
    """The tests are offline, so the hub's client serves the repository from a cache that is written here."""
    cached = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
    write_files(cached, {"refs/main": "0" * 40})
    published = timm.create_model("test_vit", **arguments)
    timm.models.save_for_hf(published, cached / "snapshots" / ("0" * 40), model_args=arguments, safe_serialization=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    train_in_process(
        store, tmp_path / "trial", backbone=name, pretrained=True, train_layers="norm", method="plain", epochs=1
    )
    shutil.rmtree(cached)
    backbone = load_model(tmp_path / "trial").detector.backbone
    assert len(backbone.blocks) == len(published.blocks)
    assert torch.equal(backbone.blocks[-1].mlp.fc1.weight, published.blocks[-1].mlp.fc1.weight)


def edited(model, folder, change):
    copy = shutil.copytree(model, folder / "copy")
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | change))
    return copy


NAN = float("nan")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"backbone": "test_resnet"}, "does not fit the backbone"),
        ({"backbone": "hf_hub:owner/net"}, "timm has no such model"),
        ({"architecture": {"name": "test_vit", "arguments": {"checkpoint_path": "x"}}}, "no part of an architecture"),
        ({"format": 3}, "format version 3"),
        ({"weights_sha256": "0"}, "is damaged"),
        ({"std": [0, 0, 0]}, "std.0=0"),
        ({"mean": [0.5]}, "mean.1 is missing"),
        ({"calibration": [NAN, 0]}, "calibration.0=nan"),
        ({"calibration": [-1, 0]}, "calibration.0=-1"),
        ({"settings": {}}, "the method and the seed"),
        *(({"threshold": value}, f"threshold={value}") for value in (NAN, 50, "x")),
        *(({"image_size": value}, f"image_size={value}") for value in (0, -5, 50000)),
        ({"crop_size": 1}, "crop_size=1"),
    ],
    ids=str,
)
def test_an_edited_config_is_refused_by_name(model, tmp_path, change, cause):
    with pytest.raises(RaybatError, match=rf"copy.*{cause}"):
        load_model(edited(model, tmp_path, change))


def test_missing_weights_are_an_error(model, tmp_path):
    (edited(model, tmp_path, {}) / "model.safetensors").unlink()
    with pytest.raises(RaybatError, match="is missing"):
        load_model(tmp_path / "copy")


def test_no_probability_comes_from_an_output_that_is_not_a_number(model, tmp_path):
    overflowing = load_model(edited(model, tmp_path, {"std": [1e-44] * 3}))
    for z in (margin(overflowing.detector(torch.rand(2, 3, 32, 32))).numpy(), np.array([0, np.inf])):
        with pytest.raises(RaybatError, match="not a number"):
            overflowing.probability(z)


def test_a_trials_folder_stands_for_its_best_model(model, tmp_path):
    trial = tmp_path / "run/trials/trial-001"
    write_files(trial, ["epochs.json"])
    with pytest.raises(RaybatError, match="trial-001 has no model"):
        find_model(trial)
    for name in ("epoch-0002", "epoch-0010"):
        shutil.copytree(model, trial / name)
    write_files(trial, ["epoch-0011/model.safetensors"])  # cut off before its config.json
    for path in (trial, f"{trial}/", trial / "epoch-0010", trial / "epoch-0010/config.json"):
        assert find_model(path).uri == str(trial / "epoch-0010")


@pytest.mark.parametrize(("architecture", "smooth"), [("smooth", True), ("compact", False)])
def test_a_smooth_generator_cannot_draw_a_checkerboard(architecture, smooth):
    torch.manual_seed(0)
    generator = Generator(architecture)
    for weight in generator.parameters():
        torch.nn.init.normal_(weight)
    drawn = generator(torch.rand(2, 3, 30, 33))
    assert drawn.shape == (2, 1, 30, 33)
    assert (drawn.diff(n=2).std() < 0.5 * drawn.std()) == smooth
