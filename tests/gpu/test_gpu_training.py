"""Every method and recipe, each execution mode against eager, and resuming in each mode."""

import gc
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support.recipes import STEP_CASES, format_case
from support.training import TINY, make_job

from raybat.config import make_settings
from raybat.training.execution.mode import EAGER, ExecutionMode
from raybat.training.execution.probe import compute_probe_key
from raybat.training.execution.selection import Workload, plan_execution
from raybat.training.execution.verification import find_numerical_mismatch, make_step_inputs
from raybat.training.loop import train_epochs
from raybat.training.step_runner import StepRunner

pytestmark = pytest.mark.gpu

GRAPH = ExecutionMode(cuda_graph=True)
MODES = [EAGER, GRAPH, ExecutionMode(compile=True), ExecutionMode(compile=True, cuda_graph=True)]
REPLAYABLE = {"optimiser": "adamw", "lr": 3e-3, "lr_schedule": "cosine", "loader_workers": 1}


def make_job_in_mode(store, directory, device, mode, **values):
    job = make_job(store, directory, **REPLAYABLE | values)
    return replace(job, execution_modes={compute_probe_key(job.settings, device): mode})


@pytest.fixture
def graph_precision(gpu):
    """A precision in which CUDA graphs are used."""
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


@pytest.mark.parametrize("case", STEP_CASES, ids=format_case)
def test_cuda_graph_matches_eager(gpu, graph_precision, case):
    settings = make_settings(TINY | REPLAYABLE | {"precision": graph_precision} | case)
    assert find_numerical_mismatch(settings, StepRunner(settings, gpu, GRAPH)) == ""


@pytest.mark.parametrize("mode", MODES[2:], ids=str)
def test_compiled_mode_matches_eager(gpu, graph_precision, mode):
    settings = make_settings(TINY | REPLAYABLE | {"precision": graph_precision})
    assert find_numerical_mismatch(settings, StepRunner(settings, gpu, mode)) == ""


@pytest.mark.parametrize("mode", [EAGER, GRAPH], ids=str)
@pytest.mark.parametrize("case", STEP_CASES, ids=format_case)
def test_method_learns(gpu, graph_precision, separable_store, tmp_path, case, mode):
    values = {"epochs": 8, "lr": 1e-2, "augment": False, "precision": graph_precision} | case
    first, *_, last = train_epochs(make_job_in_mode(separable_store, tmp_path, gpu, mode, **values), gpu)
    assert last.on_gpu
    assert ("speed/cuda_graph" in last.metrics) == mode.cuda_graph
    assert last.metrics["loss/clean"] < first.metrics["loss/clean"]
    assert last.metrics["val/auc_clean"] > 0.9


@pytest.mark.parametrize(
    "values", [{"precision": "fp16"}, {"precision": "fp32"}, {"optimiser": "radam"}], ids=format_case
)
def test_eager_only_recipe_learns(gpu, separable_store, tmp_path, values):
    job = make_job(separable_store, tmp_path, **REPLAYABLE | {"epochs": 8, "lr": 1e-2, "augment": False} | values)
    *_, last = train_epochs(job, gpu)
    assert last.metrics["val/auc_clean"] > 0.9


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_resumed_trial_matches_uninterrupted_trial(gpu, store, tmp_path, mode):
    """With deterministic kernels, a replay and an eager call before the capture give the same result."""
    values = {"method": "vat", "epochs": 3, "warmup_epochs": 1, "precision": "fp32"}
    resumed_job, other_job = (make_job_in_mode(store, tmp_path / name, gpu, mode, **values) for name in "ab")
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False):
        list(train_epochs(other_job, gpu))
        epochs = train_epochs(resumed_job, gpu)
        assert [next(epochs).epoch, next(epochs).epoch] == [1, 2]
        epochs.close()
        assert [epoch.epoch for epoch in train_epochs(resumed_job, gpu)] == [2, 3]
    resumed, expected = (load_file(tmp_path / name / "checkpoint.safetensors") for name in "ab")
    del resumed["facts:json"], expected["facts:json"]  # they hold timings
    torch.testing.assert_close(resumed, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("mode", [EAGER, GRAPH], ids=str)
def test_step_does_not_synchronize(gpu, graph_precision, mode):
    settings = make_settings(TINY | REPLAYABLE | {"precision": graph_precision})
    runner, inputs = StepRunner(settings, gpu, mode), make_step_inputs(settings, 0)
    inputs = inputs._replace(pixels=inputs.pixels.pin_memory())
    for _ in range(3):
        runner.run_step(*inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        runner.run_step(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert runner.read_metrics().finite_step_count == 4


def test_trials_in_graph_mode_release_memory(gpu, graph_precision, store, tmp_path):
    allocated_bytes = []
    for index in range(3):
        job = make_job_in_mode(store, tmp_path / str(index), gpu, GRAPH, epochs=1, precision=graph_precision)
        list(train_epochs(job, gpu))
        gc.collect()
        allocated_bytes.append(torch.cuda.memory_allocated(gpu))
    assert allocated_bytes[2] <= allocated_bytes[1]


def test_probe_verifies_graph_of_default_step(gpu, graph_precision):
    plan = plan_execution(make_settings({"precision": graph_precision}), gpu, 1, Workload(2000))
    assert {str(mode): result.rejection for mode, result in plan.results.items()} == {"eager": "", "cuda_graph": ""}
