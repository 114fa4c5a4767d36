"""Mistakes that are easy to make in a plugin: each is harmless, or is refused by name."""

import pytest
import torch
from support import ROOT
from support.training import TINY, train_in_process, unload_plugins_after

from raybat import AdversarialStep, RaybatError, Setting, load_plugins
from raybat.config import make_settings
from raybat.methods.rehearsal import rehearse_plugins
from raybat.models.detector import check_backbone, new_detector
from raybat.models.saved import load_model
from raybat.plugins import naming_plugins

HEADER = "import timm, torch; from torch import nn; import torch.nn.functional as F; from raybat import *\n"
SMALL = TINY | {"backbone": "three_convs", "kernel_size": 3}
NET = "generators=lambda s: nn.Conv2d(3, 1, 1)"
WEIGHT = "weight=Setting('w', 1.0, '')"


@pytest.fixture
def plugin(tmp_path):
    def load(source, name="mine.py"):
        (tmp_path / name).write_text(HEADER + source)
        load_plugins([ROOT / "examples/plugin_backbone.py", tmp_path / name])

    with unload_plugins_after():
        yield load


@pytest.mark.parametrize("blur", [None, "one_generator"])
def test_backward_in_an_adversary_leaves_no_gradient_on_the_weights(plugin, blur):
    plugin(f"""
def textbook(anchor, target, settings):
    images = anchor.images.clone().requires_grad_()
    target.loss(images).backward()
    return (anchor.images + 0.5 / 255 * images.grad.sign()).clamp(0, 1)
register(Adversary("textbook", textbook))
register(Method("mine", {blur!r}, "textbook"))
register(Method("built_in", {blur!r}, "fgsm"))""")
    gradients = []
    for method in ("mine", "built_in"):
        settings = make_settings(SMALL | {"method": method})
        step = AdversarialStep(detector := new_detector(settings), settings)
        step(*torch.rand(2, 2, 3, 32, 32))
        gradients.append([weight.grad for weight in (*detector.parameters(), *step.generators.parameters())])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        ("Adversary('it', lambda a, t, s: 0.03 * a.gradient.sign(), gradient='loss')", "not the change alone"),
        ("Adversary('it', lambda a, t, s: 255 * a.images)", r"values from 63\.\d to 191"),
        ("Adversary('it', lambda a, t, s: a.images / 0)", "not finite"),
        ("Adversary('it', lambda a, t, s: a.images[:, :1])", r"shape \[8, 3, 32, 32\], and returns .*\[8, 1, 32"),
        ("Adversary('it', lambda a, t, s: None)", "returns NoneType"),
        ("Adversary('it', lambda a, t, s: a.images.mul_(0.9))", "in place"),
        ("Adversary('it', lambda a, t, s: a.images + s.epsilon)", r"settings\.epsilon, which it does not declare"),
        ("Adversary('it', lambda a, t, s: a.images + s.xi)", r"settings\.xi, which it does not declare"),
        ("Adversary('it', lambda a, t, s: a.images, gradient=lambda s: True)", "chooses the gradient True"),
        ("Adversary('it', lambda a, t, s: a.images, loss=lambda z, a, s: z[:, 0])", "one loss for the batch"),
        ("Adversary('it', lambda a, t, s: a.images, loss=lambda z, a, s: a.logits.sum())", "no gradient"),
        ("Adversary('it', print, settings=[0.1])", "a Setting for each"),
        ("BlurAdversary('it', lambda x, t, s: -x[:, :1])", "negative"),
        ("BlurAdversary('it', lambda x, t, s: x)", r"shape \[8, 1, 32, 32\]"),
        ("BlurAdversary('it', lambda x, t, s: x.mul_(0.1)[:, :1])", "in place"),
        ("BlurAdversary('it', lambda x, t, s: t.generate(x))", "needs a BlurAdversary with generators"),
        (f"BlurAdversary('it', lambda x, t, s: t.generate(x).exp().detach(), {NET})", "cannot learn"),
        (f"BlurAdversary('it', lambda x, t, s: nn.Conv2d(3, 1, 1)(x).exp(), {NET})", "does not depend on"),
        ("BlurAdversary('it', print, generators=nn.Conv2d(3, 1, 1))", "must be a function, not a Conv2d"),
        ("BlurAdversary('it', print, generators=lambda s: None)", "must get a module"),
        (f"LossTerm('it', lambda c, s: c.logits.sum().item(), {WEIGHT})", "returns float"),
        (f"LossTerm('it', lambda c, s: c.logits.sum().detach(), {WEIGHT})", "no gradient"),
        ("LossTerm('it', print, weight=0.1)", "must be a Setting"),
    ],
)
def test_a_wrong_declaration_or_result_is_refused_by_name(plugin, declaration, cause):
    with pytest.raises(RaybatError, match=f"'it'.*{cause}"):
        plugin(f"register({declaration})")
        rehearse_plugins([make_settings(SMALL | {"method": "plain" if "LossTerm" in declaration else "it"})])


def test_sound_plugins_pass_the_rehearsal_with_their_own_epsilon(plugin):
    plugin(f"""
def unclamped(anchor, target, settings):
    assert (settings.epsilon, settings.image_size) == (0.1, 32)
    return anchor.images + settings.epsilon * torch.randn_like(anchor.images)
register(Adversary("noise", unclamped, settings=[Setting("epsilon", 0.1, "")]))
register(BlurAdversary("net", lambda x, t, s: t.generate(x).exp() / s.blur_init, {NET}))
register(Method("both", "net", "noise"))""")
    load_plugins(ROOT / "examples/plugin_loss.py")
    state = torch.get_rng_state()
    rehearse_plugins([make_settings(SMALL | {"method": "both"})])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("typo", "cause"), [("s.strenght", "settings.strenght"), ("tourch", "NameError")])
def test_an_error_in_a_plugin_is_named_with_its_line_before_and_in_training(plugin, store, tmp_path, typo, cause):
    plugin(f"register(Adversary('it', lambda a, t, s: {typo}))")
    message = rf"^Plugin mine\.py, line 2: .*{cause}"
    with pytest.raises(RaybatError, match=message), naming_plugins():
        rehearse_plugins([make_settings(SMALL | {"method": "it"})])
    with pytest.raises(RaybatError, match=message):
        train_in_process(store, tmp_path / "trial", **SMALL, method="it")


@pytest.mark.parametrize(("name", "features"), [("unsaved", "x * self.gain"), ("dropping", "F.dropout(x)")])
def test_a_backbone_that_does_not_reproduce_is_refused_before_training_and_on_loading(
    plugin, store, tmp_path, name, features
):
    source = f"""
class Net(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 16, 8, 8)
        self.gain = torch.randn(16, 1, 1)
    def forward(self, images):
        x = 10 * super().forward(images)
        return {features}
@timm.models.register_model
def {name}(**options):
    return Net()"""
    plugin(source, f"{name}.py")
    check_backbone(make_settings(SMALL | {"train_layers": "norm"}))
    with pytest.raises(RaybatError, match=f"backbone={name} .* the same weights give other features"):
        check_backbone(make_settings(TINY | {"backbone": name}))
    train_in_process(store, tmp_path / "trial", method="plain", backbone=name, epochs=1)
    with torch.random.fork_rng([]), pytest.raises(RaybatError, match="scores differently than in training"):
        torch.manual_seed(1)
        load_model(tmp_path / "trial")


def test_a_check_accepts_or_refuses_and_never_converts():
    def raising(value):
        if value <= 0:
            raise ValueError("too low")

    for check, cause in ((lambda value: value > 0, "its check refuses it"), (raising, "too low")):
        setting = Setting("size", 0.02, "", check=check)
        assert setting.parse("0.05") == 0.05
        with pytest.raises(ValueError, match=f"size=-1: {cause}"):
            setting.parse(-1)


def test_each_choice_can_be_given_as_text():
    letters, numbers = Setting("letter", "a", "", choices=["a", "B"]), Setting("number", 3, "", choices=[3, 5])
    assert [letters.parse(text) for text in "aABb"] == ["a", "a", "B", "B"] and numbers.parse("5") == 5
    with pytest.raises(ValueError, match="number=4: should be 3 or 5"):
        numbers.parse("4")
