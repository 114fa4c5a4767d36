"""What raybat works around in Ray, and what a session leaves behind.

`on_loopback`, `without_api_server` and `file_rendezvous` are tested by test_the_embedded_ray_stays_on_loopback, and
`any_loss_is_an_actors` by test_a_trial_that_rays_memory_monitor_kills_fails_alone.
"""

import logging
import os
import re
import signal
import subprocess
import sys
import warnings

import psutil
import pytest
import ray
from ray._private import worker
from ray._private.runtime_env import uv_runtime_env_hook
from ray.train.torch import TorchTrainer
from support import ROOT
from support.processes import get_process_title, wait_until

import raybat
from raybat.cluster import internals, waiting


def test_rays_private_names_are_in_one_file_and_the_product_mocks_nothing():
    private = re.compile(r"\bray[\w.]*\.(_[a-z]|core\.generated)|from ray\S* import .*\b_[A-Za-z]|__internal|unittest")
    files = [file.name for file in (ROOT / "raybat").rglob("*.py") if private.search(file.read_text())]
    assert files == ["internals.py"]


def test_importing_raybats_cluster_sets_no_variable():
    code = "import os, ray; before = dict(os.environ); import raybat.cluster.session; assert os.environ == before"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_under_uv_run_nothing_is_uploaded(monkeypatch):
    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run"])
    monkeypatch.setattr(uv_runtime_env_hook, "hook", lambda environment: "uploaded")
    with internals.without_uv_upload():
        assert worker._maybe_modify_runtime_env(None, False) is None
    assert worker._maybe_modify_runtime_env(None, False) == "uploaded"


@pytest.mark.ray
class TestInASession:
    @pytest.fixture(scope="class")
    @staticmethod
    def inside():
        """The process's state within a session. After it, the state must be as it was before."""

        def state():
            variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
            level, handler = logging.getLogger("ray").level, signal.getsignal(signal.SIGTERM)
            return {"variables": variables, "level": level, "filters": warnings.filters[:], "sigterm": handler}

        before = state()
        with raybat.ray_session():
            yield before, state()
        assert state()["variables"] == before["variables"]

    def test_a_sigterm_is_the_callers_and_does_not_reach_rays_servers(self, inside):
        before, within = inside
        servers = [
            child for child in psutil.Process().children() if re.search("raylet|gcs_server", get_process_title(child))
        ]
        assert within["sigterm"] == before["sigterm"] and len(servers) == 2
        assert os.getpgid(0) not in [os.getpgid(server.pid) for server in servers]

    def test_the_only_node_is_the_head(self, inside):
        assert list(map(internals.is_head, ray.nodes())) == [True]

    def test_the_users_warnings_and_rays_log_are_not_hidden(self, inside):
        before, within = inside
        assert (within["filters"], within["level"]) == (before["filters"], before["level"])

    def test_trains_cleaner_is_the_only_callback_left_off(self, inside):
        stock, own = (
            {type(callback).__name__ for callback in make(print)._create_default_callbacks()}
            for make in (TorchTrainer, internals.trainer_without_cleaner)
        )
        assert stock - own == {"PlacementGroupCleanerCallback"}

    def test_a_killed_actors_placement_group_is_freed_and_the_drivers_is_not(self, inside):
        @ray.remote(num_cpus=0)
        class Owner:
            def reserve(self):
                group = ray.util.placement_group([{"memory": 1e6}])
                group.wait(60)
                return group

        def states():
            return [ray.util.placement_group_table(group)["state"] for group in groups]

        owner = Owner.remote()
        groups = [ray.get(owner.reserve.remote()), ray.util.placement_group([{"memory": 1e6}])]
        groups[1].wait(60)
        ray.kill(owner)
        with pytest.raises(ray.exceptions.RayActorError):
            wait_until(lambda: not ray.get(owner.reserve.remote()))
        assert states() == ["CREATED", "CREATED"]
        wait_until(lambda: internals.free_orphaned_groups() or states() == ["REMOVED", "CREATED"], 60)

    def test_a_wait_for_workers_is_named(self, inside, monkeypatch, caplog):
        monkeypatch.setattr(waiting, "LOOK_SECONDS", 0.05)
        monkeypatch.setattr(waiting, "FIRST_SECONDS", 0)
        with waiting.saying_what_is_awaited():
            group = ray.util.placement_group([{"CPU": 4, "GPU": 1}] * 99)
            wait_until(lambda: "Waiting for 99 workers with 1 GPU and 4 CPU cores" in caplog.text, 60)
            ray.util.remove_placement_group(group)
        wait_until(lambda: not internals.pending_bundles(), 60)
