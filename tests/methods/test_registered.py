"""Plugins within one process: what they declare, and what a model remembers of them."""

import hashlib
import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from support import ROOT
from support.training import CPU, TINY, train_in_process

import raybat
from raybat import AdversarialStep, RaybatError, Settings, load_plugins
from raybat.config import METHODS, keys_read, make_settings
from raybat.models.detector import check_backbone, new_detector
from raybat.models.saved import load_model
from raybat.plugins import loaded_plugins, unload_plugin
from raybat.search.space import Range, load_space

ADVERSARY, LOSS, BACKBONE = (ROOT / f"examples/plugin_{kind}.py" for kind in ("adversary", "loss", "backbone"))
HEADER = "from raybat import *\n"
TIMM = "from timm.models import register_model\nfrom torch import nn\n"


def plugin(folder, source, name="mine.py"):
    (folder / name).write_text(source)
    return load_plugins(folder / name)[0]


@pytest.mark.parametrize("example", [ADVERSARY, LOSS, BACKBONE], ids=lambda path: path.name)
def test_an_example_is_short_and_loads_once(example):
    (first,), (again,) = load_plugins([example]), load_plugins(example)
    assert loaded_plugins().count(first) == 1 and first == again
    assert (first.name, first.sha256) == (example.name, hashlib.sha256(example.read_bytes()).hexdigest())
    assert len(example.read_text().splitlines()) < 30


def test_the_examples_train_together_and_are_logged(store, tmp_path):
    load_plugins([ADVERSARY, LOSS, BACKBONE])
    (epoch,) = train_in_process(store, tmp_path, method="ct_tint", backbone="three_convs", tint_levels="8", epochs=1)
    losses = {key for key in epoch.metrics if key.startswith("loss/")}
    assert losses == {"loss/clean", "loss/compact", "loss/blurred", "loss/tint"}
    config = load_model(tmp_path).config
    assert config.settings["tint_levels"] == 8 and list(config.plugins) == [BACKBONE.name]


def test_a_plugins_adversary_and_loss_term_give_the_gradients_of_their_equations():
    load_plugins([ADVERSARY, LOSS])
    settings = make_settings(TINY | {"method": "tint", "tint_levels": 20, "compact_weight": 3})
    detector, labels = new_detector(settings).place(CPU), torch.tensor([0, 0, 0, 1, 1, 1])
    images = torch.rand(6, 3, 32, 32, requires_grad=True)
    logits, features = detector(images, with_features=True)
    loss = F.cross_entropy(logits, labels) + 3 * F.normalize(features[:3]).var(0, correction=0).sum()
    direction = torch.autograd.grad(loss, images, retain_graph=True)[0].sum((2, 3), keepdim=True).sign()
    loss = loss + F.cross_entropy(detector((images.detach() + 20 / 255 * direction).clamp(0, 1)), labels)
    expected = torch.autograd.grad(loss, list(detector.parameters()))
    AdversarialStep(detector, settings)(*images.detach().chunk(2))
    torch.testing.assert_close([p.grad for p in detector.parameters()], list(expected), atol=1e-4, rtol=1e-3)
    off = AdversarialStep(detector, make_settings({"method": "plain", "compact_weight": 0, "pair_weight": 0}))
    assert off(*images.detach().chunk(2)).keys() == {"loss/clean"}


def test_a_plugins_generator_learns(store, tmp_path):
    source = """from torch import nn
def draw(images, target, settings):
    return target.generate(images).sigmoid() + 0.5
register(BlurAdversary("linear", draw, generators=lambda settings: nn.Conv2d(3, 1, 1)))"""
    plugin(tmp_path, HEADER + source)
    first, second = train_in_process(store, tmp_path / "trial", method="linear", generator_lr=30)
    assert abs(first.metrics["sigma/real"] - second.metrics["sigma/real"]) > 0.05
    assert {"kernel_size", "generator_lr"} < keys_read("linear")


def test_a_plugins_settings_are_checked_and_searched_like_raybats_own():
    load_plugins([ADVERSARY, LOSS])
    assert "tint_levels" in keys_read("ct_tint") - keys_read("ct2") and "compact_weight" in keys_read("plain")
    assert make_settings({"tint.tint_levels": "1/2"}, "tint").tint_levels == 0.5
    with pytest.raises(RaybatError, match="tint_levels=100: should be less than or equal to 64"):
        make_settings({"method": "tint", "tint_levels": 100})
    space = load_space(None, {"method": "ct_tint"})
    assert space.dimensions.keys() == {"kernel_size", "generator_lr", "blur_init", "tint_levels", "compact_weight"}
    assert space.dimensions["tint_levels"] == Range(low=1, high=16) and space.first["tint_levels"] == 4
    assert space.settings({"tint_levels": 2.5}).tint_levels == 2.5
    assert load_space("tint", {"compact_weight": 0}).dimensions.keys() == {"tint_levels"}


def test_an_adversary_that_declares_no_gradient_is_told_so(tmp_path):
    plugin(tmp_path, HEADER + 'register(Adversary("forgetful", lambda anchor, *_: anchor.images + anchor.gradient))')
    settings = make_settings(TINY | {"method": "forgetful"})
    with pytest.raises(RaybatError, match='Give it gradient="loss"'):
        AdversarialStep(new_detector(settings), settings)(*torch.rand(2, 2, 3, 32, 32))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("def broken(:", "invalid syntax"),
        ("import absent_module", "ModuleNotFoundError: No module named 'absent_module'"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("raise ValueError('long ' * 999 + '\\nand more')", "ValueError: long long"),
        ("register(Adversary('vat', print))", "'vat' exists already"),
        ("register(Adversary('new', print, method='ct2'))", "method 'ct2' exists already"),
        ("register(Adversary('My Name', print))", "lower-case letters"),
        ("register(Adversary('new', print, gradient='los'))", "Did you mean 'loss'"),
        ("register(Adversary('new', print, settings=[Setting('lr', 1.0, '')]))", "setting 'lr' exists already"),
        ("register(Adversary('new', print, settings=[Setting('xi', 1.0, '')]))", "setting 'xi' exists already"),
        ("register(Adversary('new', print, settings=[Setting('size', 0, '', gt=0)]))", "default size=0: should be"),
        ("register(LossTerm('clean', print, weight=Setting('w', 1.0, '')))", "'clean' exists already"),
        ("register(LossTerm('new', print, weight=Setting('epsilon', 1.0, '')))", "'epsilon' exists already"),
        ("register(Method('new', blur='fgsm'))", "Unknown BlurAdversary 'fgsm'"),
        ("register(Method('new', 'gradient', 'fgsm'))", "both read epsilon"),
        ("register(print)", "register takes an Adversary"),
        ("import timm; timm.models.register_model(timm.models.resnet18)", "backbone 'resnet18' exists already"),
    ],
)
def test_a_broken_plugin_is_named_with_its_line_and_leaves_nothing(tmp_path, line, cause):
    before = dict(METHODS), Settings(), loaded_plugins()
    with pytest.raises(RaybatError, match=r"mine\.py, line 3: ") as raised:
        plugin(tmp_path, f"{HEADER}register(Adversary('fine', print, settings=[Setting('fine', 1, '')]))\n{line}")
    message = str(raised.value).replace(str(tmp_path), "")
    assert cause in message and len(message) < 300 and message.isprintable()
    assert (dict(METHODS), Settings(), loaded_plugins()) == before


def test_a_missing_plugin_and_two_of_one_name_are_refused(tmp_path):
    with pytest.raises(RaybatError, match=r"absent\.py: No such file"):
        load_plugins([tmp_path / "absent.py"])
    (tmp_path / LOSS.name).write_text("")
    with pytest.raises(RaybatError, match="have the same name"):
        load_plugins([LOSS, tmp_path / LOSS.name])


def test_an_edited_plugin_takes_its_own_place(tmp_path):
    for default in (1, 2):
        loaded = plugin(tmp_path, f"{HEADER}register(Adversary('new', print, settings=[Setting('n', {default}, '')]))")
    assert Settings(method="new").n == 2 and loaded_plugins()[-1:] == [loaded]


def test_a_model_needs_no_plugin_that_gave_only_its_method(store, raw, tmp_path):
    (loaded,) = load_plugins(ADVERSARY)
    train_in_process(store, tmp_path, method="tint", epochs=1)
    unload_plugin(loaded)
    assert raybat.predict(tmp_path, raw / "real/person000/0.png", images="crops")[0].verdict in ("real", "fake")
    assert load_model(tmp_path).config.provenance["plugins"][ADVERSARY.name] == loaded.sha256


def test_a_model_names_the_plugin_of_its_backbone_and_never_runs_one_from_its_folder(store, tmp_path):
    load_plugins(BACKBONE)
    train_in_process(store, tmp_path, method="plain", backbone="three_convs", epochs=1)
    folder = tmp_path / "epoch-0001"
    assert raybat.export(folder, tmp_path / "d.onnx", plugins=[BACKBONE]) == str(tmp_path / "d.onnx")
    # timm cannot forget a name, so the model gets one that this process has never seen.
    config = json.loads((folder / "config.json").read_text()) | {"backbone": "renamed_convs"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / BACKBONE.name).write_text(BACKBONE.read_text().replace("three_convs", "renamed_convs"))
    with pytest.raises(RaybatError, match=r"needs the backbone renamed_convs\. Add --plugin plugin_backbone\.py"):
        load_model(folder)
    shutil.move(folder / BACKBONE.name, tmp_path / "moved.py")
    load_plugins(tmp_path / "moved.py")
    assert load_model(folder).config.backbone == "renamed_convs"


def test_a_model_accepts_an_edit_of_its_plugin_only_if_the_backbone_computes_the_same(store, tmp_path):
    source = BACKBONE.read_text().replace("three_convs", "EditedConvs")
    plugin(tmp_path, source, "edited.py")
    train_in_process(store, tmp_path / "trial", method="plain", backbone="EditedConvs", epochs=1)
    plugin(tmp_path, source + "# a comment\n", "edited.py")
    load_model(tmp_path / "trial")
    plugin(tmp_path, source.replace("SiLU", "ReLU"), "edited.py")
    with pytest.raises(RaybatError, match=r"has changed since it was trained\. It needs edited\.py \(sha256"):
        load_model(tmp_path / "trial")


def test_a_plugins_backbone_starts_from_each_seeds_own_weights():
    load_plugins(BACKBONE)
    first, second, again = (
        new_detector(Settings(backbone="three_convs", seed=seed)).backbone[0].weight for seed in (0, 1, 0)
    )
    assert torch.equal(first, again) and not torch.equal(first, second)


def test_a_backbone_that_returns_no_features_is_refused(tmp_path):
    plugin(tmp_path, f"{TIMM}@register_model\ndef tokens(**options):\n    return nn.Flatten(2)", "tokens.py")
    with pytest.raises(RaybatError, match=r"backbone=tokens .* must return features, .* returns \[1, 3, 1024\]"):
        check_backbone(make_settings(TINY | {"backbone": "tokens"}))
