"""What the real trainer does to the weights, as seen through torch's own hook on optimisers."""

import copy
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file
from support.training import CPU, make_job, train_in_process
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from raybat import AdversarialStep, Settings
from raybat.config import METHODS
from raybat.models.saved import load_model
from raybat.training.execution.mode import ExecutionMode
from raybat.training.execution.probe import compute_probe_key
from raybat.training.loop import train_epochs
from raybat.training.optimizer import compute_lr_factor


class Player(NamedTuple):
    rate: float
    weights: torch.Tensor
    gradient: torch.Tensor


@pytest.fixture
def updates():
    """For each update: the detector and the generators before it, and the two after it."""
    seen = []

    def flat(tensors):
        return torch.cat([torch.zeros(0), *(tensor.detach().flatten() for tensor in tensors if tensor is not None)])

    def players(optimiser):
        groups = optimiser.param_groups
        return [Player(float(g["lr"]), flat(g["params"]), flat(p.grad for p in g["params"])) for g in groups]

    with (
        register_optimizer_step_pre_hook(lambda optimiser, *_: seen.append(players(optimiser))),
        register_optimizer_step_post_hook(lambda optimiser, *_: seen[-1].extend(players(optimiser))),
    ):
        yield seen


def test_the_detector_descends_the_loss_and_the_generators_climb_it(separable_store, tmp_path, updates):
    train_in_process(separable_store, tmp_path, method="ct2", epochs=1)
    detector, generators, detector_after, generators_after = updates[0]
    assert torch.cosine_similarity(detector_after.weights - detector.weights, detector.gradient, 0) < -0.99
    assert torch.cosine_similarity(generators_after.weights - generators.weights, generators.gradient, 0) > 0.99


@pytest.mark.parametrize(
    ("settings", "cuts"),
    [
        ({"epochs": 5, "lr_step_epochs": 2}, [0, 0, 1, 1, 2]),
        ({"epochs": 6}, [0] * 5 + [1]),
        ({"epochs": 16}, [0] * 6 + [1] * 6 + [2] * 4),
    ],
)
def test_both_rates_fall_tenfold_on_schedule(separable_store, tmp_path, updates, settings, cuts):
    train_in_process(separable_store, tmp_path, method="plain", batch_size=22, lr=0.01, generator_lr=0.003, **settings)
    steps = len(updates) // len(cuts)
    assert steps == 2
    for player, rate in enumerate([0.01, 0.003]):
        expected = [rate / 10**cut for cut in cuts for _ in range(steps)]
        assert [update[player].rate for update in updates] == pytest.approx(expected)


def test_a_cosine_schedule_ramps_up_and_then_falls_to_nothing(separable_store, tmp_path, updates):
    values = {"optimiser": "adamw", "lr_schedule": "cosine", "lr": 0.01, "generator_lr": 0.003}
    train_in_process(separable_store, tmp_path, method="plain", epochs=4, batch_size=2, **values)
    factors = [update[0].rate / 0.01 for update in updates]
    assert [update[1].rate / 0.003 for update in updates] == pytest.approx(factors)
    peak = len(factors) // 20
    assert factors[: peak + 1] == sorted(factors[: peak + 1]) and factors[peak:] == sorted(factors[peak:])[::-1]
    assert factors[0] < 0.25 and factors[peak] > 0.98 and 0 < factors[-1] < 0.001
    assert factors[len(factors) // 2] == pytest.approx(0.5)


def test_adamw_moves_each_weight_by_the_rate_and_decays_the_detector_alone(separable_store, tmp_path, updates):
    train_in_process(separable_store, tmp_path, method="gen_bat", epochs=1, optimiser="adamw", weight_decay=0.5)
    detector, generators, detector_after, generators_after = updates[0]
    for before, after, sign, decay in [(detector, detector_after, -1, 0.5), (generators, generators_after, 1, 0)]:
        direction = sign * before.gradient / (before.gradient.abs() + 1e-8)
        torch.testing.assert_close(after.weights, before.weights + before.rate * (direction - decay * before.weights))


def test_epochs_between_cuts_select_the_step_schedule():
    halfway = [{}, {"lr_step_epochs": 2}, {"lr_step_epochs": 2, "lr_schedule": "cosine"}]
    assert [compute_lr_factor(Settings(epochs=4, **values), 20, 10) for values in halfway] == pytest.approx(
        [0.5, 0.1, 0.5]
    )


@pytest.mark.parametrize("span", [0, 0.25, 100])
def test_the_saved_model_is_the_moving_average_of_the_weights(separable_store, tmp_path, updates, span):
    train_in_process(separable_store, tmp_path, method="plain", epochs=1, batch_size=4, average_epochs=span)
    average = None
    for number, (_, _, detector, _) in enumerate(updates, 1):
        steps = min(span * len(updates), number / 3)
        average = average + (detector.weights - average) / steps if steps > 1 else detector.weights
    saved = torch.cat([weight.flatten() for weight in load_model(tmp_path / "epoch-0001").detector.parameters()])
    torch.testing.assert_close(saved, average)
    assert torch.allclose(saved, detector.weights) == (span == 0)


def test_the_warm_up_is_plain_training_and_gives_no_model(separable_store, tmp_path, updates):
    (plain,) = train_in_process(separable_store, tmp_path / "plain", method="plain", epochs=1)
    alone = copy.copy(updates)
    updates.clear()
    warm, game = train_in_process(separable_store, tmp_path / "ct2", method="ct2", warmup_epochs=1)
    _, generators, detector_after, generators_after = updates[len(alone) - 1]
    assert torch.equal(detector_after.weights, alone[-1][2].weights)
    assert torch.equal(generators_after.weights, updates[0][1].weights)
    assert not torch.equal(updates[-1][3].weights, generators.weights)
    assert "loss/vat" not in warm.metrics and "loss/vat" in game.metrics
    assert [epoch.warmup for epoch in (plain, warm, game)] == [False, True, False]


def test_an_epoch_of_the_warm_up_is_not_chosen_though_it_is_the_best(separable_store, tmp_path, monkeypatch):
    aucs = iter([1.0, 1.0, 0.6, 0.6])
    monkeypatch.setattr("raybat.evaluation.objective.compute_auc", lambda *_: next(aucs))
    warm, game = train_in_process(separable_store, tmp_path, method="aat", warmup_epochs=1)
    assert warm.objective > game.objective
    assert [folder.name for folder in tmp_path.glob("epoch-*")] == ["epoch-0002"]


LEARNING = {"epochs": 3, "lr": 0.05, "augment": False, "pgd_steps": 1}


def assert_learned(history):
    """An untrained detector's loss is 0.69, whatever its AUC happens to be."""
    assert history[-1].metrics["loss/clean"] < 0.35 and history[-1].metrics["val/auc_clean"] > 0.95


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns(separable_store, tmp_path, method):
    *_, epoch = history = train_in_process(separable_store, tmp_path, method=method, **LEARNING)
    assert_learned(history)
    blur, second = METHODS[method].blur, METHODS[method].second
    terms = {"loss/clean", *["loss/blurred"] * bool(blur), *[f"loss/{second}"] * bool(second)}
    assert {key for key in epoch.metrics if key.startswith("loss/")} == terms
    assert max(epoch.metrics[term] for term in terms) < 0.5
    assert epoch.objective == pytest.approx((epoch.metrics["val/auc_clean"] + epoch.metrics["val/auc_degraded"]) / 2)
    assert ("sigma/fake" in epoch.metrics) == (tmp_path / "preview.png").exists() == bool(blur)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_learns(separable_store, tmp_path, precision, dtype):
    computed = set()
    with register_module_forward_hook(lambda module, inputs, out: computed.add(out.dtype)):
        assert_learned(train_in_process(separable_store, tmp_path, method="ct2", precision=precision, **LEARNING))
    assert computed == {torch.float32, dtype}


def test_a_graph_that_one_method_compiled_serves_another():
    """As in a reused actor. Compiled for aat's one backward pass, torch would refuse vat's two."""
    detector = nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    halves = torch.rand(2, 2, 3, 8, 8)
    with torch.compiler.set_stance("default", force_backend="aot_eager"):
        AdversarialStep(detector, Settings(method="aat", compile=True))(*halves)
        compiled = AdversarialStep(detector, Settings(method="vat", compile=True))(*halves)
    torch.testing.assert_close(compiled, AdversarialStep(detector, Settings(method="vat"))(*halves))


def test_a_compiled_detector_trains_to_the_same_weights(separable_store, tmp_path):
    """Through Dynamo and the compiled backward pass. Inductor's C++ would take minutes, and needs a compiler."""
    from torch._dynamo.backends.debugging import aot_eager

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return aot_eager(graph, inputs)

    settings = {"method": "ct2", "epochs": 1, "backbone": "test_resnet"}
    train_in_process(separable_store, tmp_path / "eager", **settings)
    with torch.compiler.set_stance("default", force_backend=backend):
        job = make_job(separable_store, tmp_path / "compiled", compile=True, **settings)
        modes = {compute_probe_key(job.settings, CPU): ExecutionMode(compile=True)}  # the probe would use Inductor
        list(train_epochs(replace(job, execution_modes=modes), CPU))
    assert graphs
    eager, compiled = (load_file(tmp_path / name / "epoch-0001/model.safetensors") for name in ("eager", "compiled"))
    torch.testing.assert_close(compiled, eager, atol=1e-3, rtol=1e-3)
