"""Each outcome of the probe, in real probe processes."""

import shutil
import subprocess
import sys

import psutil
import pytest
from support.processes import wait_until
from support.training import CPU, TINY

from raybat.config import make_settings
from raybat.training.execution import probe, selection
from raybat.training.execution.mode import EAGER, ExecutionMode
from raybat.training.execution.probe import Prober, ProbeResult, compute_probe_key
from raybat.training.execution.selection import Workload, plan_execution

GRAPH = ExecutionMode(cuda_graph=True)
VALUES = TINY | {"method": "plain", "optimiser": "adamw", "compile": False}
SETTINGS = make_settings(VALUES)


def use_fault(monkeypatch, fault):
    monkeypatch.setattr(probe, "PROBE_COMMAND", [sys.executable, "-m", "support.faulty_probe", fault])


@pytest.fixture(scope="module")
def eager_cache(tmp_path_factory):
    """A cache that holds the eager probe's result."""
    directory = tmp_path_factory.mktemp("probes")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RAYBAT_CACHE", str(directory))
        use_fault(monkeypatch, "none")
        assert Prober(SETTINGS, CPU).probe(EAGER).step_seconds == pytest.approx(0.04)
    return directory


@pytest.fixture
def plan_with_fault(eager_cache, monkeypatch, tmp_path):
    monkeypatch.setenv("RAYBAT_CACHE", str(shutil.copytree(eager_cache, tmp_path / "cache")))
    monkeypatch.setattr(selection, "_find_graph_obstacle", lambda *_: "")
    monkeypatch.setattr(selection, "needs_probe", lambda *_: True)

    def plan(fault):
        use_fault(monkeypatch, fault)
        return plan_execution(SETTINGS, CPU, 1, Workload(1000))

    return plan


def test_probe_chooses_faster_mode_and_caches_it(plan_with_fault):
    plan = plan_with_fault("none")
    assert plan.mode == GRAPH
    assert str(plan) == "cuda_graph (a step takes eager 40.0 ms, cuda_graph 10.0 ms)"
    assert plan_with_fault("raising") == plan


def test_probe_keeps_eager_if_mode_is_slower(plan_with_fault):
    assert str(plan_with_fault("slower")) == "eager (a step takes eager 40.0 ms, cuda_graph 80.0 ms)"


def test_probe_rejects_wrong_mode(plan_with_fault):
    plan = plan_with_fault("wrong")
    assert plan.mode == EAGER
    assert "cuda_graph is rejected: its detector weights differ from eager by" in str(plan)


def test_probe_rejects_raising_mode_and_caches_it(plan_with_fault):
    plan = plan_with_fault("raising")
    assert plan.mode == EAGER
    assert "rejected: it raised RuntimeError: operation not permitted when stream is capturing" in str(plan)
    assert plan_with_fault("none") == plan


def test_probe_rejects_hanging_mode_and_kills_it(plan_with_fault, monkeypatch):
    monkeypatch.setattr(probe, "TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(selection, "TIMEOUT_PER_EAGER_PROBE", 1.5)
    children = set(psutil.Process().children())
    plan = plan_with_fault("hanging")
    assert plan.mode == EAGER
    assert "cuda_graph is rejected: it did not finish in" in str(plan)
    assert set(psutil.Process().children()) <= children


def test_probe_rejects_killed_mode_without_caching_it(plan_with_fault):
    plan = plan_with_fault("killed")
    assert plan.mode == EAGER
    assert "cuda_graph is rejected: it was killed by signal 9" in str(plan)
    assert Prober(SETTINGS, CPU).read_cached_result(GRAPH) is None


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import os; os.abort()", "it was killed by signal 6"),
        ("raise SystemExit('no driver')", "it exited with status 1: no driver"),
        ("pass", "it exited with status 0: "),
    ],
)
def test_probe_reports_process_without_result(code, expected, monkeypatch, tmp_path):
    monkeypatch.setenv("RAYBAT_CACHE", str(tmp_path))
    no_core_dump = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    monkeypatch.setattr(probe, "PROBE_COMMAND", [sys.executable, "-c", no_core_dump + code])
    assert Prober(SETTINGS, CPU).probe(GRAPH).rejection == expected


def test_probe_process_exits_when_parent_closes_pipe():
    code = "from raybat.training.execution.probe_process import _exit_with_parent; _exit_with_parent()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, process_group=0) as process:
        process.stdin.close()
        wait_until(lambda: process.poll() is not None)
    assert process.returncode == -9


@pytest.mark.parametrize("problem", ["corrupt", "unwritable"])
def test_probe_runs_despite_unusable_cache(problem, monkeypatch, tmp_path):
    monkeypatch.setenv("RAYBAT_CACHE", str(tmp_path))
    monkeypatch.setattr(Prober, "_run_probe", lambda *_: ProbeResult(step_seconds=1))
    if problem == "corrupt":
        Prober(SETTINGS, CPU).probe(EAGER)
        next(tmp_path.glob("probes/*.json")).write_text("{")
    else:
        (tmp_path / "probes").touch()
    assert Prober(SETTINGS, CPU).probe(EAGER).step_seconds == 1


def test_probe_key_follows_step_shape_and_not_searched_values():
    def compute_key(**values):
        return compute_probe_key(make_settings(VALUES | {"method": "ct2"} | values), CPU)

    searched = {"epsilon": 3, "xi": 0.01, "kernel_size": 15, "generator_lr": 0.1, "blur_init": 2, "lr": 0.1, "seed": 9}
    assert compute_key(**searched) == compute_key()
    changes = [
        {"warmup_epochs": 1},
        {"method": "ct1"},
        {"image_size": 64},
        {"batch_size": 2},
        {"vat_steps": 1},
        {"pair_weight": 1},
    ]
    changes += [{"generator": "compact"}, {"backbone": "test_vit"}, {"precision": "bf16"}, {"train_layers": "norm"}, {}]
    assert len({compute_key(**change) for change in changes}) == len(changes)
