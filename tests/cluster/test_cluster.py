"""Several nodes on this machine, with storage on a local stand-in for S3."""

import os
import shutil
import signal
import sys

import pytest
import yaml
from support import ROOT
from support.processes import make_offline_ray_environment, run_in_background, to_set_options, wait_until
from support.training import TINY

import raybat
from raybat import RaybatError
from raybat.cluster.resources import Allocation, Nodes, allocate, scalable_nodes
from raybat.storage import Location

GPUS = scalable_nodes(yaml.safe_load((ROOT / "cluster.yaml").read_text()))


@pytest.mark.parametrize(
    ("nodes", "workers", "gpus", "trials", "expected"),
    [
        ([Nodes(2, 0, 1)], 1, None, 9, Allocation(1, 0, 2)),
        ([Nodes(2, 0, 1)], 1, None, 1, Allocation(2, 0, 1)),
        ([Nodes(2, 0, 1)], 2, None, 9, Allocation(1, 0, 1)),
        ([Nodes(64, 0, 1)], 1, None, 99, Allocation(16, 0, 4)),
        (GPUS, 1, None, 99, Allocation(8, 1, 8)),
        (GPUS, 4, None, 99, Allocation(8, 1, 2)),
        (GPUS, 1, 0.5, 99, Allocation(4, 0.5, 16)),
        ([Nodes(2, 1, 1)], 1, 0.25, 99, Allocation(0.5, 0.25, 4)),
    ],
)
def test_trials_share_out_the_cluster(nodes, workers, gpus, trials, expected):
    assert allocate(nodes, workers, gpus, trials, None) == expected


def test_a_request_that_can_never_be_met_is_refused():
    with pytest.raises(RaybatError, match="needs 9 GPUs, and this cluster can have at most 8"):
        allocate(GPUS, 9, None, 1, None)


@pytest.mark.ray
def test_three_nodes_prepare_search_and_evaluate_and_wait_for_a_lost_ones_successor(aws, raw, tmp_path):
    for file in Location.of(raw).walk():
        Location.of(f"s3://bucket/drawn/{file.path}").write_bytes((raw / file.path).read_bytes())
    environment = make_offline_ray_environment(tmp_path / "home")
    environment |= {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "0.5", "RAY_worker_niceness": "0"}
    plugin = shutil.copy(ROOT / "tests/searched_plugin.py", tmp_path)
    with run_in_background([sys.executable, __file__, plugin], tmp_path / "log", **environment) as scenario:
        assert scenario.wait(900) == 0, (tmp_path / "log").read_text()
    status = raybat.status("s3://bucket/run")
    trials = status.trials[["status", "epochs"]].to_numpy().tolist()
    assert status.state == "finished" and trials[0] == ["completed", 12]
    assert trials[1:] in ([["completed", 12]], [["pruned", 2]], [["pruned", 6]])
    assert {"best", "evaluation", "report.html", "tensorboard"} < set(status.run.place.names())
    assert status.trials.dark_levels.is_unique
    assert "was interrupted, and will go on" in (tmp_path / "log").read_text()
    assert "After ten of Train's timeouts the workers' group is PENDING" in (tmp_path / "log").read_text()


def three_nodes(plugin):
    """In a process of its own, since Ray reads its environment as it is imported."""
    import threading
    import time

    import ray
    from ray.cluster_utils import Cluster

    from raybat.cli import main
    from raybat.cluster import preparing

    small = {"num_gpus": 0, "object_store_memory": 10**8}
    head = {"num_cpus": 1, "include_dashboard": False, **small}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    second = cluster.add_node(num_cpus=1, **small)
    os.environ["RAY_ADDRESS"] = cluster.address
    ray.init(log_to_driver=False)
    preparing.INLINE_IMAGES = 0
    raybat.prepare("s3://bucket/drawn", "s3://bucket/store")
    with pytest.raises(RaybatError, match="cannot see the run"):  # /proc/self is another folder in each process
        from raybat.cluster.resources import check_shared

        check_shared(Location(f"/proc/self/task/{os.getpid()}"), "the run")
    diagnosis = raybat.doctor(storage="s3://bucket", data="s3://bucket/store", workers=2)
    reduced = {found["all-reduce"].detail for found in diagnosis.findings.values() if "storage" in found}
    assert diagnosis.passed and reduced == {"gloo, rank 1 of 2", "gloo, rank 2 of 2"}, diagnosis

    def groups(state):
        table = ray.util.placement_group_table()
        return [key for key, group in table.items() if len(group["bundles"]) == 2 and group["state"] == state]

    def replace_a_busy_node():
        wait_until(Location.of("s3://bucket/run/run.json").exists)
        os.remove(plugin)  # no worker has started, so none can have read it
        wait_until(Location.of("s3://bucket/run/trials/trial-000/epochs.json").exists, 400)
        cluster.remove_node(second, allow_graceful=False)
        waiting, *_ = wait_until(lambda: groups("PENDING"))
        time.sleep(5)
        state = ray.util.placement_group_table()[waiting]["state"]
        print(f"After ten of Train's timeouts the workers' group is {state}", flush=True)
        os.kill(os.getpid(), signal.SIGUSR2)

    signal.signal(signal.SIGUSR2, lambda *_: cluster.add_node(num_cpus=1, **small))  # only the main thread can
    threading.Thread(target=replace_a_busy_node, daemon=True).start()
    words = "tune --data s3://bucket/store --out s3://bucket/run --trials 2 --workers 2 --robustness none"
    settings = TINY | {"epochs": 12, "method": "darken", "backbone": "shipped_net"}
    try:
        main([*words.split(), "--plugin", plugin, *to_set_options(settings)])
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    three_nodes(sys.argv[1])
