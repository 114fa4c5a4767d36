"""A trial that fails in a fast mode resumes eagerly, and ends with the weights of an eager trial."""

import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file
from support import ROOT
from support.formats import extract_format_fixture
from support.processes import to_set_options
from support.replay import RecordingExecutor, replay_on_cpu
from support.training import CPU, TINY, make_job, train_in_process

import raybat
from raybat.cluster.resources import Allocation
from raybat.cluster.tune_executor import _ErrorCallback
from raybat.search.agenda import Agenda
from raybat.search.dispatch import Dispatcher
from raybat.search.record import Run
from raybat.training.errors import DivergenceError, ExecutionModeError
from raybat.training.execution.fallback import is_eager_required
from raybat.training.execution.mode import ExecutionMode
from raybat.training.execution.probe import compute_probe_key
from raybat.training.loop import train_epochs

VALUES = {"method": "plain", "optimiser": "adamw", "epochs": 3}


def make_graph_job(store, directory, **values):
    job = make_job(store, directory, **VALUES | values)
    return replace(job, execution_modes={compute_probe_key(job.settings, CPU): ExecutionMode(cuda_graph=True)})


def read_checkpoint_weights(directory):
    tensors = load_file(directory / "checkpoint.safetensors")
    return {key: tensor.tolist() for key, tensor in tensors.items() if key.startswith("kept:")}


@pytest.mark.parametrize("fault", ["exception", "nan"])
def test_failed_graph_trial_resumes_eagerly_with_eager_weights(store, tmp_path, fault):
    class FailingExecutor(RecordingExecutor):
        def replay(self):
            super().replay()
            if self.call_count > 12 and fault == "exception":
                raise RuntimeError("an illegal memory access was encountered")
            if self.call_count > 12:
                self.recording.operations[-1][1][0].zero_()  # the step count of the metric sums: no step was finite

    job = make_graph_job(store, tmp_path / "trial")
    with replay_on_cpu(FailingExecutor):
        with pytest.raises(ExecutionModeError, match="Mode cuda_graph failed, so the trial resumes eagerly"):
            list(train_epochs(job, CPU))
        history = list(train_epochs(job, CPU))
        train_in_process(store, tmp_path / "eager", **VALUES)
    assert ["speed/cuda_graph" in epoch.metrics for epoch in history] == [True, False, False]
    assert read_checkpoint_weights(tmp_path / "trial") == read_checkpoint_weights(tmp_path / "eager")


def test_divergence_in_graph_is_confirmed_eagerly(store, tmp_path):
    job = make_graph_job(store, tmp_path, lr=1e12)
    with replay_on_cpu():
        with pytest.raises(ExecutionModeError, match="diverged"):
            list(train_epochs(job, CPU))
        with pytest.raises(DivergenceError):
            list(train_epochs(job, CPU))


@pytest.mark.ray
@pytest.mark.parametrize(
    "command",
    [["train"], ["train", "--runner", "train"], ["tune", "--trials", "1", "--space", "plain"]],
    ids=["in_driver", "ray_train", "tune"],
)
def test_command_finishes_trial_eagerly_after_graph_failure(store, tmp_path, command):
    argv = [sys.executable, "-m", "raybat", *command, "--data", store.place, "--out", tmp_path, "--robustness", "none"]
    argv += ["--plugin", ROOT / "tests/support/failing_graph_plugin.py", *to_set_options(TINY | VALUES)]
    process = subprocess.run(list(map(str, argv)), capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "Mode cuda_graph failed, so the trial resumes eagerly. RuntimeError: CUDA out of memory" in process.stderr
    (trial,) = raybat.status(tmp_path).run.trials.values()
    assert trial.status == "completed"
    assert ["speed/cuda_graph" in epoch.metrics for epoch in trial.history] == [True, False, False]


def test_gpu_trial_that_loses_worker_twice_in_one_epoch_resumes_eagerly(tmp_path):
    run = Run(shutil.copytree(extract_format_fixture(2) / "unfinished", tmp_path / "run"))
    run.trials["trial-001"].status = "running"
    launch = SimpleNamespace(allocation=Allocation(4, 1, 1))
    callback = _ErrorCallback(Dispatcher(Agenda(run, []), []), launch, threading.Event())
    tune_trial = SimpleNamespace(config={"trial": "trial-001"}, error_file=None)
    for expected in (False, True):
        callback.on_trial_error(0, [], tune_trial)
        assert is_eager_required(run.folder("trial-001")) == expected
