"""A step must be replayable: its recorded operations, run again, must give the eager weights."""

import gc
import weakref

import pytest
import torch
from support.recipes import STEP_CASES, format_case
from support.replay import RecordingExecutor, replay_on_cpu
from support.training import CPU, TINY

from raybat.config import make_settings
from raybat.device import seed_rng
from raybat.models.backbones import Architecture
from raybat.models.detector import build_detector
from raybat.training.checkpoint import Progress, snapshot_checkpoint
from raybat.training.execution.mode import EAGER, ExecutionMode
from raybat.training.execution.verification import make_step_inputs
from raybat.training.step_runner import StepRunner
from raybat.training.trainer import Trainer

GRAPH = ExecutionMode(cuda_graph=True)
REPLAYABLE = TINY | {"optimiser": "adamw", "batch_size": 4}


def train_steps(case, mode, phases=(True,) * 6):
    """Return every tensor of the checkpoint, and the sums of the metrics."""
    settings = make_settings(REPLAYABLE | case)
    with replay_on_cpu():
        runner = StepRunner(settings, CPU, mode)
        for step, adversarial in enumerate(phases):
            seed_rng(step)
            runner.run_step(*make_step_inputs(settings, step)._replace(adversarial=adversarial))
    return snapshot_checkpoint(runner.trainer, Progress()), runner.read_metrics().sums


def assert_replay_matches_eager(case, **options):
    torch.testing.assert_close(train_steps(case, GRAPH, **options), train_steps(case, EAGER, **options), rtol=0, atol=0)


@pytest.mark.parametrize("case", [*STEP_CASES, {"precision": "bf16"}], ids=format_case)
def test_replay_gives_eager_weights(case, monkeypatch):
    python_calls, train_step = [], Trainer.train_step
    monkeypatch.setattr(Trainer, "train_step", lambda *arguments: python_calls.append(1) or train_step(*arguments))
    assert_replay_matches_eager(case)
    assert len(python_calls) == 3 + 6  # the last three steps of the graph ran no Python code


def test_replay_records_again_after_warmup():
    assert_replay_matches_eager({}, phases=(False,) * 5 + (True,) * 5)


def test_replay_fails_with_python_float_learning_rate(monkeypatch):
    def set_float_learning_rates(optimizer, lr_factor):
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * lr_factor

    monkeypatch.setattr("raybat.training.trainer.set_learning_rates", set_float_learning_rates)
    with pytest.raises(AssertionError, match="Tensor-likes are not equal"):
        assert_replay_matches_eager({})


def test_replay_fails_with_python_float_ema_weight(monkeypatch):
    set_schedule = Trainer.set_schedule

    def set_float_decay(trainer, lr_factor, ema_weight):
        trainer._ema_decay = torch.zeros(())
        set_schedule(trainer, lr_factor, ema_weight)
        trainer._ema_decay = 1 - ema_weight

    monkeypatch.setattr(Trainer, "set_schedule", set_float_decay)
    with pytest.raises(AssertionError, match="kept:"):
        assert_replay_matches_eager({"method": "plain"})


def test_worker_compiles_every_step_shape(monkeypatch):
    """Each shape needs three graphs, so Dynamo's default limit would leave the third shape partly eager."""
    executed_graphs = []

    def count_executions(graph, inputs):
        return lambda *arguments: executed_graphs.append(graph) or graph(*arguments)

    def build_small_detector(*_):
        return build_detector(
            torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)), architecture, 32, *ones
        )

    architecture, ones = Architecture(name="small"), [(1.0, 1.0, 1.0)] * 2
    monkeypatch.setattr("raybat.training.trainer.new_detector", build_small_detector)
    torch.compiler.reset()
    with torch.compiler.set_stance("default", force_backend=count_executions):
        for image_size in (32, 36, 40, 44):
            settings = make_settings(REPLAYABLE | {"image_size": image_size})
            StepRunner(settings, CPU, ExecutionMode(compile=True)).run_step(*make_step_inputs(settings, 0))
    assert len(executed_graphs) == 4 * 3


def test_recording_rejects_host_read():
    executor = RecordingExecutor(CPU)
    with pytest.raises(RuntimeError, match="reads the device"):
        for _ in range(3):
            executor.run(lambda: torch.ones(()).item())


def test_read_metrics_sums_finite_steps_and_resets(monkeypatch):
    losses = iter([1.0, float("nan"), 2.0, 5e3, 4.0])
    monkeypatch.setattr(Trainer, "train_step", lambda *_: {"loss/clean": torch.tensor(next(losses))})
    settings = make_settings(REPLAYABLE | {"method": "plain"})
    runner, inputs = StepRunner(settings, CPU), make_step_inputs(settings, 0)
    for _ in range(4):
        runner.run_step(*inputs)
    assert runner.read_metrics() == (4, 2, {"loss/clean": 3.0})
    runner.run_step(*inputs)
    assert runner.read_metrics() == (1, 1, {"loss/clean": 4.0})


def test_step_runner_frees_graph_without_garbage_collection():
    settings = make_settings(REPLAYABLE | {"method": "plain"})
    gc.disable()
    try:
        with replay_on_cpu():
            runner = StepRunner(settings, CPU, GRAPH)
            runner.run_step(*make_step_inputs(settings, 0))
        executor = weakref.ref(runner._graph)
        del runner
        assert executor() is None
    finally:
        gc.enable()
