"""Workers that probe, profile or score must exit when they are done, since a live process keeps its GPU memory."""

import psutil
import pytest
from support.processes import wait_until
from support.training import make_job

import raybat
from raybat.cluster import scoring_tasks
from raybat.cluster.profiling_tasks import plan_execution_on_worker, profile_trials
from raybat.cluster.resources import Allocation
from raybat.cluster.shipping import pack_plugins
from raybat.data.store import Crops
from raybat.storage import Location
from raybat.training.execution.mode import EAGER
from raybat.training.execution.selection import Workload


@pytest.mark.ray
def test_probing_profiling_and_scoring_workers_exit(store, model, tmp_path, monkeypatch):
    pid_path, plugin_path = tmp_path / "pids", tmp_path / "log_pid.py"
    plugin_path.write_text(f"import os\nwith open({str(pid_path)!r}, 'a') as file: print(os.getpid(), file=file)")
    raybat.load_plugins(plugin_path)
    job, allocation, plugins = make_job(store, "unused", method="plain"), Allocation(1, 0, 1), pack_plugins()
    monkeypatch.setattr(scoring_tasks, "SMALL_PASSES", 0)
    work = [(Crops(store, store.manifest[:20]), ["clean"])]
    calls = [
        lambda: plan_execution_on_worker([(job.settings, Workload(1))], 1, allocation, plugins)[0].mode == EAGER,
        lambda: profile_trials([[job]], 1, allocation, plugins)[0][0].epoch_seconds > 0,
        lambda: scoring_tasks.score_sets([Location.of(model)], work, 0, plugins)[0].shape == (1, 1, 20),
    ]
    with raybat.ray_session():
        for call in calls:
            pid_path.write_text("")
            assert call()
            pids = [int(line) for line in pid_path.read_text().split()]
            assert pids
            wait_until(lambda pids=pids: not any(map(psutil.pid_exists, pids)), 60)
