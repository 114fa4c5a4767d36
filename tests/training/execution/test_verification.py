import itertools
import random

import pytest
import torch
from support.replay import RecordingExecutor, replay_on_cpu
from support.training import CPU, TINY

import raybat
from raybat.config import make_settings
from raybat.config.registry import METHODS, PARTS
from raybat.training.execution.mode import ExecutionMode
from raybat.training.execution.verification import find_numerical_mismatch, find_replay_hazard
from raybat.training.step_runner import StepRunner

GRAPH = ExecutionMode(cuda_graph=True)
VALUES = TINY | {"optimiser": "adamw", "batch_size": 4}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_verification_accepts_correct_replay(precision):
    settings = make_settings(VALUES | {"precision": precision})
    with replay_on_cpu():
        assert find_replay_hazard(settings, CPU) == ""
        assert find_numerical_mismatch(settings, StepRunner(settings, CPU, GRAPH)) == ""
        assert find_numerical_mismatch(settings, StepRunner(settings, CPU, GRAPH), adversarial=False) == ""


@pytest.mark.parametrize(
    ("skipped_operation", "group"),
    [("_foreach_mul_", "EMA weights"), ("pixel_blur_map_gradient", "generator"), ("_to_copy", "metrics")],
)
def test_verification_rejects_replay_without_one_operation(skipped_operation, group):
    class SkippingExecutor(RecordingExecutor):
        def replay(self):
            operations = self.recording.operations
            operations[:] = [entry for entry in operations if entry[0].overloadpacket.__name__ != skipped_operation]
            super().replay()

    settings = make_settings(VALUES)
    with replay_on_cpu(SkippingExecutor):
        assert group in find_numerical_mismatch(settings, StepRunner(settings, CPU, GRAPH))


@pytest.mark.parametrize(("gradient_factor", "is_accepted"), [(1 + 1e-7, True), (1.05, False), (float("nan"), False)])
def test_verification_of_compiled_mode_allows_only_rounding(gradient_factor, is_accepted, monkeypatch):
    def compile_with_error(detector, **options):
        detector.head.weight.register_hook(lambda gradient: gradient * gradient_factor)
        return detector

    monkeypatch.setattr(torch, "compile", compile_with_error)
    settings = make_settings(VALUES | {"method": "plain"})
    mismatch = find_numerical_mismatch(settings, StepRunner(settings, CPU, ExecutionMode(compile=True)))
    assert (mismatch == "") == is_accepted, mismatch


@pytest.mark.parametrize(("gradient_factor", "is_accepted"), [(1.0, True), (0.0, False), (2.0, False)])
def test_verification_in_bf16_rejects_wrong_backbone_gradient(gradient_factor, is_accepted, monkeypatch):
    def compile_with_error(detector, **options):
        for weight in detector.backbone.parameters():
            weight.register_hook(lambda gradient: gradient * gradient_factor)
        return detector

    monkeypatch.setattr(torch, "compile", compile_with_error)
    settings = make_settings(VALUES | {"method": "plain", "precision": "bf16"})
    mismatch = find_numerical_mismatch(settings, StepRunner(settings, CPU, ExecutionMode(compile=True)))
    assert (mismatch == "") == is_accepted, mismatch


@pytest.mark.parametrize("source", ["random", "counter", "branch"])
def test_replay_hazard_finds_python_state_in_plugin(source, monkeypatch):
    counter, generator = itertools.count(), random.Random(0)

    def perturb(anchor, target, settings):
        if source == "branch":
            return anchor.images.flip(3) if next(counter) % 2 else anchor.images.flip(2).clone()
        return anchor.images * (1 - 1e-9 * (generator.random() if source == "random" else next(counter)))

    for registry in (PARTS, METHODS):
        monkeypatch.setitem(registry, "stateful", None)  # restores the registry afterwards
        del registry["stateful"]
    raybat.register(raybat.Adversary("stateful", perturb))
    with replay_on_cpu():
        assert "changes between steps" in find_replay_hazard(make_settings(VALUES | {"method": "stateful"}), CPU)
