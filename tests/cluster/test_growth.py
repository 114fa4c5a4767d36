"""Which nodes a command makes the autoscaler start. Ray's own scheduler decides, and no Ray runs."""

import sys
from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import ray
import yaml
from ray.autoscaler._private.util import prepare_config
from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated.common_pb2 import LabelSelectorOperator
from support import ROOT
from support.formats import extract_format_fixture
from support.processes import run_in_background, wait_until

from raybat import RaybatError
from raybat.cluster import preparing, resources, scoring_tasks
from raybat.cluster.resources import Nodes, allocate, cluster_nodes
from raybat.cluster.shipping import Shipment
from raybat.commands.execution import allocate_workers
from raybat.commands.plans import plan_run
from raybat.commands.request import Request
from raybat.data.media.cropping import Cropping
from raybat.data.store import Crops
from raybat.storage import Location

HEAD = {"Alive": True, "NodeID": "head", "Resources": {"node:__internal_head__": 1}}
GPU_NODE = {"Alive": True, "NodeID": "worker", "Resources": {"CPU": 8, "GPU": 1}}


@pytest.fixture
def nodes(monkeypatch, tmp_path):
    """Those that are up, of a cluster that this process is the driver of."""
    up = [HEAD]
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:9")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "nodes", lambda: up)
    context = SimpleNamespace(gcs_address="127.0.0.1:9", get_worker_id=lambda: str(tmp_path))
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    return up


@pytest.fixture
def recipe():
    return prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))


def ray_up(config, home):
    (home / "ray_bootstrap_config.yaml").write_text(yaml.safe_dump(config))


def started_for(config, demands):
    """How many nodes of each kind the autoscaler starts for these pairs of resources and labels."""
    kinds = {
        name: NodeTypeConfig(name, 0, kind["max_workers"], resources=kind["resources"], labels=kind.get("labels", {}))
        for name, kind in config["available_node_types"].items()
    }
    is_in = LabelSelectorOperator.LABEL_OPERATOR_IN
    requests = [
        ResourceRequestUtil.make(needs, label_selectors=[[(key, is_in, [value]) for key, value in labels.items()]])
        for needs, labels in demands
    ]
    asked = SchedulingRequest(True, kinds, config["max_workers"])
    asked.resource_requests = ResourceRequestUtil.group_by_count(requests)
    return Counter({each.instance_type: each.count for each in ResourceDemandScheduler().schedule(asked).to_launch})


def demands_of(monkeypatch, module, name, call):
    """Those of this module's task that are out when the driver first waits."""
    demands = []

    def task(label_selector=None, num_cpus=1, num_gpus=0, runtime_env=None):
        needs = {"CPU": num_cpus} | ({"GPU": num_gpus} if num_gpus else {})
        return SimpleNamespace(remote=lambda *_: demands.append((needs, label_selector or {})) or MagicMock())

    def wait(running):
        raise InterruptedError

    monkeypatch.setattr(module, name, SimpleNamespace(options=task, remote=task().remote))
    monkeypatch.setattr(ray, "wait", wait)
    with pytest.raises(InterruptedError):
        call()
    return demands


def demands_of_preparing(monkeypatch, shards):
    monkeypatch.setattr(preparing, "cost_of", lambda task: preparing.INLINE_IMAGES)
    work, place = [[SimpleNamespace(clip=SimpleNamespace(files=["a.png"]))]] * shards, Location("s3://bucket/data")
    results = preparing.extract_shards(place, work, Cropping(), place)
    return demands_of(monkeypatch, preparing, "_extract", lambda: next(results))


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda kinds: None, {"cpu": 2}),
        (lambda kinds: kinds["cpu"].pop("labels", None), {"cpu": 2}),
        (lambda kinds: kinds["cpu"].update(max_workers=0), {"one_gpu": 1}),
    ],
    ids=["as shipped", "with no label", "with no CPU nodes"],
)
def test_preparing_starts_no_gpu_node_that_it_can_do_without(nodes, recipe, edit, expected, monkeypatch, tmp_path):
    edit(recipe["available_node_types"])
    ray_up(recipe, tmp_path)
    assert started_for(recipe, demands_of_preparing(monkeypatch, 1000)) == expected


def test_preparing_fills_a_cluster_that_cannot_grow(nodes, monkeypatch):
    nodes += [GPU_NODE] * 4
    assert demands_of_preparing(monkeypatch, 100) == [({"CPU": 1}, {})] * 100


@pytest.mark.parametrize(
    ("up", "workers", "worth", "expected"), [(0, 1, 0, 1), (3, 1, 0, 3), (4, 2, 0, 2), (1, 1, 99, 8)]
)
def test_short_work_takes_the_nodes_that_are_up_or_one(nodes, recipe, up, workers, worth, expected, tmp_path):
    ray_up(recipe, tmp_path)
    nodes += [GPU_NODE] * up
    allocation = allocate(cluster_nodes(), workers, None, 40, None)
    assert resources.growing_little(allocation, workers, worth).concurrent == expected


@pytest.mark.parametrize(("data", "gpus"), [(None, 1), (["s3://bucket/store"], 8)], ids=["demo", "real data"])
def test_the_demo_starts_one_gpu_and_a_real_search_all(nodes, recipe, data, gpus, tmp_path):
    ray_up(recipe, tmp_path)
    allocation = allocate_workers(plan_run(Request("tune", data, space="ct2")))
    started = started_for(recipe, [({"CPU": allocation.cpus, "GPU": allocation.gpus}, {})] * allocation.concurrent)
    assert started["one_gpu"] + 4 * started["four_gpus"] == gpus


def test_a_small_evaluation_starts_one_gpu(nodes, recipe, store, monkeypatch, tmp_path):
    ray_up(recipe, tmp_path)
    models = [Location.of(extract_format_fixture(1) / "run/best")]
    work = [(Crops(store, store.manifest), ["clean", "jpeg:50", "jpeg:90"])]
    monkeypatch.setattr(ray, "kill", lambda actor: None)
    score = partial(scoring_tasks.score_sets, models, work, None, Shipment())
    demands = demands_of(monkeypatch, scoring_tasks, "_ScoringActor", score)
    assert started_for(recipe, demands) == {"one_gpu": 1}


def test_options_say_how_far_a_cluster_grows_and_win_over_its_file(nodes, recipe, tmp_path, monkeypatch):
    del recipe["available_node_types"]["cpu"]["labels"]
    ray_up(recipe, tmp_path)
    with resources.growing_to(["nodes=3,cpus=8,gpus=2", "cpus=16, nodes=1"]):
        assert cluster_nodes() == [Nodes(0, 0, 1), Nodes(8, 2, 3), Nodes(16, 0, 1)]
        assert resources.spans_machines() and len(demands_of_preparing(monkeypatch, 100)) == 16
    assert allocate(cluster_nodes(), 1, None, 40, None).concurrent == 8
    monkeypatch.setenv("RAYBAT_GROW_TO", "nodes=2,cpus=4,gpus=1")
    assert allocate(cluster_nodes(), 1, None, 40, None).concurrent == 2


@pytest.mark.parametrize(
    "entry",
    ["", "4", "nodes=4", "nodes=0,cpus=1", "nodes=1,cpus=1,gpu=1", "nodes=1,cpus=1,gpus=-1", "nodes=1,nodes=2,cpus=1"],
)
def test_a_senseless_size_is_refused(nodes, entry):
    with pytest.raises(RaybatError, match=r"--grow-to .*nodes=4,cpus=8,gpus=1"), resources.growing_to([entry]):
        pass


def test_a_size_with_no_cluster_is_refused():
    with pytest.raises(RaybatError, match="is on none"), resources.growing_to(["nodes=1,cpus=1"]):
        pass


def test_another_process_has_no_say(nodes, recipe, tmp_path):
    (tmp_path / "other.yaml").write_text(yaml.safe_dump(recipe))
    words = [sys.executable, "-uc", "print(1); import time; time.sleep(99)", "--gcs-address=127.0.0.1:9"]
    with run_in_background([*words, f"--autoscaling-config={tmp_path}/other.yaml"], tmp_path / "log"):
        wait_until((tmp_path / "log").read_text)
        assert cluster_nodes() == [Nodes(0, 0, 1)]
