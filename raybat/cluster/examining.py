"""`raybat doctor`'s checks on each GPU of a cluster, and on each node that has none."""

import os
import socket
import tempfile
import uuid
from collections.abc import Mapping
from typing import Any

import ray
import torch

from raybat.checks.examination import ON_LOOPBACK, Examination, Findings, can_compute, reduce_with_others
from raybat.checks.findings import FAILED, WARNING, Finding
from raybat.checks.machine import has_gpu
from raybat.cluster.resources import allocate, cluster_nodes
from raybat.cluster.session import EMBEDDED, on_cluster, session_folder
from raybat.cluster.waiting import saying_what_is_awaited
from raybat.errors import brief
from raybat.installation import REINSTALL_HINT
from raybat.scoped import environment

ANSWER_SECONDS = 900  # a new node reads torch from a cold disk, and its GPUs probe the execution modes in turn
THIS_MACHINE = "this machine"


@ray.remote(num_cpus=0)
class _Examiner:
    def run(self, examination: Examination, with_gpu: bool, computes: bool) -> Findings:
        return examination.run(with_gpu, computes)

    def meeting_place(self) -> str:
        if EMBEDDED in os.environ:  # torch's TCP rendezvous would listen on every interface
            return f"file://{session_folder()}/ranks-{uuid.uuid4().hex}"
        host = ray.util.get_node_ip_address()
        with socket.create_server((host, 0)) as free:
            return f"tcp://{host}:{free.getsockname()[1]}"

    def reduce(self, address: str, rank: int, count: int, with_gpu: bool) -> Findings:
        return reduce_with_others(address, rank, count, with_gpu)


def _here(examination: Examination) -> Findings:
    with_gpu = has_gpu()
    found = examination.run(with_gpu, computes=True)
    if can_compute(found):
        with tempfile.TemporaryDirectory() as folder, environment(ON_LOOPBACK):
            found |= reduce_with_others(f"file://{folder}/ranks", 0, 1, with_gpu)
    return found


def _answers(calls: Mapping[str, Any], check: str) -> dict[str, Findings]:
    ready, _ = ray.wait(list(calls.values()), num_returns=len(calls), timeout=ANSWER_SECONDS)
    remedy = "If a search holds its GPU, wait for that to end. Or else look at the node with `ray status`."
    found = {name: {check: Finding(FAILED, f"no answer within {ANSWER_SECONDS} s", remedy)} for name in calls}
    for name, call in calls.items():
        try:
            found[name] = ray.get(call) if call in ready else found[name]
        except ray.exceptions.RayError as error:
            found[name] = {check: Finding(FAILED, brief(str(error).strip().splitlines()[-1], 300), REINSTALL_HINT)}
    return found


def _start_workers(count: int) -> None:
    """Ask for what as many trials would, so that an autoscaler starts their nodes."""
    allocation = allocate(cluster_nodes(), count, None, 1, 1)
    group = ray.util.placement_group([{"CPU": allocation.cpus, "GPU": allocation.gpus}] * count)
    try:
        with saying_what_is_awaited():
            while not group.wait(1):
                pass
    finally:
        ray.util.remove_placement_group(group)


def _places() -> dict[str, tuple[dict[str, Any], bool]]:
    """By name, each place's node, and whether it is one of that node's GPUs."""
    places: dict[str, tuple[dict[str, Any], bool]] = {}
    for node in filter(lambda node: node["Alive"], ray.nodes()):
        name, gpus = f"{node['NodeManagerHostname']} ({node['NodeID'][:6]})", int(node["Resources"].get("GPU", 0))
        places |= {f"{name}, GPU {n + 1} of {gpus}": (node, True) for n in range(gpus)} or {name: (node, False)}
    return places


def _on_ray(examination: Examination, workers: int) -> dict[str, Findings]:
    can_have_gpus = any(nodes.gpus for nodes in cluster_nodes())
    if workers:
        _start_workers(workers)
    places, examiners, calls = _places(), {}, {}
    try:
        for name, (node, gpu) in places.items():
            options = {"num_gpus": int(gpu), "label_selector": {"ray.io/node-id": node["NodeID"]}}
            examiners[name] = _Examiner.options(**options).remote()  # type: ignore[attr-defined]
            calls[name] = examiners[name].run.remote(examination, gpu, gpu or "CPU" in node["Resources"])
        found = _answers(calls, "worker")
        trainers = [name for name, (_, gpu) in places.items() if gpu == can_have_gpus]
        if ranks := [name for name in trainers if can_compute(found[name])]:
            address = examiners[ranks[0]].meeting_place.remote()
            calls = {n: examiners[n].reduce.remote(address, r, len(ranks), can_have_gpus) for r, n in enumerate(ranks)}
            for name, more in _answers(calls, "all-reduce").items():
                found[name] |= more
    finally:
        for examiner in examiners.values():
            ray.kill(examiner)
    if not any(places[name][1] or "CPU" in places[name][0]["Resources"] for name in trainers):
        remedy = "Add --workers 2, which starts two and waits for them."
        found["the cluster"] = {"workers": Finding(WARNING, "no node that would train is up", remedy)}
    return found


def examine(examination: Examination, workers: int) -> dict[str, Findings]:
    """The findings of each place. One machine with at most one GPU is examined in this process, without Ray.

    Args:
        examination: what is expected of each.
        workers: first wait until the cluster has room for this many.
    """
    if on_cluster() or workers > 1 or torch.cuda.device_count() > 1:
        return _on_ray(examination, workers)
    return {THIS_MACHINE: _here(examination)}
