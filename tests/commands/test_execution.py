"""A run's execution plan on a described GPU cluster. The probe's measurements are given here."""

import logging
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from support.training import TINY

import raybat
from raybat.cluster import resources
from raybat.cluster.resources import Allocation, Nodes
from raybat.commands import execution, runs
from raybat.training.execution.mode import ExecutionMode
from raybat.training.execution.probe import ProbeResult
from raybat.training.execution.selection import ExecutionPlan

GRAPH = ExecutionMode(cuda_graph=True)
# The GPU is busy for 30% of each step, so four trials could share it.
RESULT = ProbeResult(step_seconds=0.05, busy_seconds=0.015, memory_bytes=2**31, device_memory_bytes=80 * 2**30)
SETTINGS = TINY | {"epochs": 100}


class LaunchedError(Exception):
    """Ends the command where its trials would start."""


@pytest.fixture
def cluster(monkeypatch):
    cluster = SimpleNamespace(nodes=[Nodes(16, 1, 1)], gpu_models=["H100"], workloads=[])

    def plan_on_worker(workloads, *_):
        cluster.workloads += [workload for _, workload in workloads]
        return [ExecutionPlan(GRAPH, workload, settings.method, {GRAPH: RESULT}) for settings, workload in workloads]

    def run_trials(dispatcher, launch):
        raise LaunchedError(launch)

    monkeypatch.setattr(execution, "cluster_nodes", lambda: cluster.nodes)
    monkeypatch.setattr(execution, "on_cluster", lambda: True)
    monkeypatch.setattr(execution, "plan_execution_on_worker", plan_on_worker)
    monkeypatch.setattr(
        resources, "_alive", lambda: [{"Resources": {f"accelerator_type:{name}": 1}} for name in cluster.gpu_models]
    )
    monkeypatch.setattr(runs, "run_trials", run_trials)
    monkeypatch.setattr(runs, "check_backbone", lambda *_: None)
    return cluster


def get_launch(command, *arguments, **options):
    with pytest.raises(LaunchedError) as raised:
        command(*arguments, **{"settings": SETTINGS} | options)
    return raised.value.args[0]


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        (Nodes(16, 1, 1), {}, Allocation(4, 0.25, 4)),
        (Nodes(12, 1, 1), {}, Allocation(4, 0.33, 3)),
        (Nodes(4, 1, 1), {}, Allocation(4, 1, 1)),
        (Nodes(16, 1, 1), {"gpus_per_worker": 1}, Allocation(16, 1, 1)),
        (Nodes(16, 1, 1), {"gpus_per_worker": 0.5}, Allocation(8, 0.5, 2)),
        (Nodes(16, 1, 1), {"max_concurrent": 2}, Allocation(8, 0.5, 2)),
        (Nodes(16, 1, 1), {"trials": 5}, Allocation(16, 1, 1)),
        (Nodes(16, 1, 4), {}, Allocation(8, 0.5, 8)),
        (Nodes(16, 1, 8), {}, Allocation(16, 1, 8)),
    ],
)
def test_trials_share_idle_gpu_within_limits(cluster, store, tmp_path, nodes, options, expected):
    cluster.nodes = [nodes]
    assert get_launch(raybat.tune, store, tmp_path, **options).allocation == expected


def test_trials_do_not_share_gpu_whose_memory_need_is_unmeasured(cluster, store, tmp_path):
    (tmp_path / "space.yaml").write_text("image_size: [32, 64]\nlr: {low: 0.001, high: 0.1}")
    settings = {key: value for key, value in SETTINGS.items() if key != "image_size"}
    launch = get_launch(raybat.tune, store, tmp_path / "shapes", space=tmp_path / "space.yaml", settings=settings)
    assert launch.allocation.gpus == 1
    cluster.gpu_models = ["H100", "L4"]
    assert get_launch(raybat.tune, store, tmp_path / "models").allocation.gpus == 1


def test_run_logs_each_mode_and_passes_it_to_trials(cluster, store, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "raybat"):
        launch = get_launch(raybat.compare, store, tmp_path, methods=["plain", "ct2", "other=ct2"], seeds=2)
    assert launch.job.execution_modes == {"plain": GRAPH, "ct2": GRAPH}
    assert caplog.text.count("Execution mode of ct2: cuda_graph (a step takes cuda_graph 50.0 ms)") == 1
    steps_per_trial = 100 * 9
    assert [workload.step_count for workload in cluster.workloads] == [2 * steps_per_trial, 4 * steps_per_trial]


def test_short_run_starts_no_probe(cluster, store, tmp_path):
    launch = get_launch(raybat.tune, store, tmp_path, settings=TINY, trials=4)
    assert cluster.workloads == []
    assert launch.allocation.gpus == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_driver_that_cannot_use_local_gpu_leaves_error_to_trials(cluster, store, tmp_path, monkeypatch):
    monkeypatch.setattr(execution, "on_cluster", lambda: False)
    assert get_launch(raybat.tune, store, tmp_path).job.execution_modes == {}


@pytest.mark.parametrize(("script", "expected"), [("echo Default", 0.25), ("echo Exclusive_Process", 1), ("exit 9", 1)])
def test_trials_share_local_gpu_only_in_default_compute_mode(cluster, store, tmp_path, monkeypatch, script, expected):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(execution, "on_cluster", lambda: False)
    monkeypatch.setattr(execution, "torch", MagicMock())
    monkeypatch.setattr(execution, "plan_execution", lambda *args: ExecutionPlan(GRAPH, args[-1], "", {GRAPH: RESULT}))
    assert get_launch(raybat.tune, store, tmp_path / "run").allocation.gpus == expected
