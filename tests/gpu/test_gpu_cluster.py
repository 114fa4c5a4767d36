"""The doctor, Ray Train with NCCL, and a submitted search."""

import sys

import pytest
import torch
from support.processes import (
    find_free_port,
    make_offline_ray_environment,
    run_in_background,
    to_set_options,
    wait_until,
)
from support.training import TINY

import raybat

pytestmark = [pytest.mark.gpu, pytest.mark.ray]

RAY_COMMAND = [sys.executable, "-m", "ray.scripts.scripts"]
SETTINGS = TINY | {"optimiser": "adamw", "lr": 3e-3}


def test_doctor_finds_no_problem(tmp_path):
    """A warning fails too, or a blur that has fallen back to plain torch would be timed as Triton's."""
    for findings in raybat.doctor(storage=tmp_path).findings.values():
        findings.pop("face model", None)  # it is a warning until it is downloaded
        assert {check: finding.detail for check, finding in findings.items() if finding.result != "ok"} == {}


def test_ray_train_trains_with_nccl(store, tmp_path):
    worker_count = min(2, torch.cuda.device_count())  # NCCL cannot put two ranks on one GPU
    run = raybat.train(store, tmp_path, settings=SETTINGS, workers=worker_count, runner="train", robustness="none").run
    (trial,) = run.trials.values()
    assert [epoch.on_gpu for epoch in trial.history] == [True, True]


def test_submitted_search_shares_gpu_and_replays_graphs(store, tmp_path):
    dashboard_port, ray_log, job_log = find_free_port(), tmp_path / "ray.log", tmp_path / "job.log"
    environment = make_offline_ray_environment(tmp_path / "home")
    environment["RAY_API_SERVER_ADDRESS"] = f"http://127.0.0.1:{dashboard_port}"
    start = ["start", "--head", "--block", f"--port={find_free_port()}", f"--dashboard-port={dashboard_port}"]
    submit = [
        "job",
        "submit",
        "--",
        sys.executable,
        "jobs/tune_ct2.py",
        "--data",
        store.place,
        "--out",
        tmp_path / "run",
    ]
    submit += ["--trials", 4, "--gpus-per-worker", 0.5]
    submit += to_set_options(SETTINGS | {"epochs": 4, "cuda_graph": True, "precision": "fp32"})
    with run_in_background([*RAY_COMMAND, *start], ray_log, **environment):
        wait_until(lambda: "Ray runtime started" in ray_log.read_text())
        with run_in_background([*RAY_COMMAND, *submit], job_log, **environment) as job:
            assert job.wait(900) == 0, job_log.read_text()
    assert "Execution mode of ct2: cuda_graph (" in job_log.read_text()
    assert (tmp_path / "run/report.html").exists()
    for trial in raybat.status(tmp_path / "run").run.trials.values():
        assert trial.status in ("completed", "pruned")
        assert all("speed/cuda_graph" in epoch.metrics for epoch in trial.history)
