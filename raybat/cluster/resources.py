"""What the cluster has or can grow to, how trials share it, and whether its nodes all see the same files."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
import yaml
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raybat.cluster.internals import is_head
from raybat.cluster.session import connect, on_cluster
from raybat.errors import RaybatError, brief
from raybat.installation import Installation, get_installation
from raybat.scoped import environment
from raybat.storage import Location
from raybat.terminal import counted

if TYPE_CHECKING:
    import torch

GROW_TO = "RAYBAT_GROW_TO"  # the entries of --grow-to with spaces between them, for every command
PREPARES = {"raybat/work": "prepare"}  # the label of the nodes in a cluster file that alone prepare data
UNBOUNDED_NODES = 1000
# More CPU trials than this on a node would each be slow, and leave TPE no results to learn from.
CPU_WORKERS_PER_NODE = 4


class Nodes(NamedTuple):
    cpus: float
    gpus: float
    number: int


@dataclass(frozen=True)
class Allocation:
    """For each worker of a trial, and how many trials run at once."""

    cpus: float
    gpus: float
    concurrent: int
    driver: Installation = field(default_factory=get_installation, compare=False, repr=False)

    @property
    def threads(self) -> int:
        return max(1, int(self.cpus))

    def claim(self) -> "torch.device":
        """In a worker: take up these resources, if it has the driver's software and can use its GPU."""
        from raybat.device import claim_device

        self.driver.check_worker()
        return claim_device(self.threads, bool(self.gpus))

    def __str__(self) -> str:
        cores = counted(self.cpus, "CPU core")
        return f"{counted(self.gpus, 'GPU')} and {cores}" if self.gpus else cores


def _alive() -> list[dict]:
    return [node for node in ray.nodes() if node["Alive"]]


def _as_nodes(node: dict) -> Nodes:
    return Nodes(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0), 1)


def _parse_nodes(entry: str, source: str) -> Nodes:
    pairs = [part.strip().split("=") for part in entry.split(",")]
    with suppress(ValueError):
        given = {key: int(value) for key, value in pairs}
        nodes = Nodes(given.pop("cpus", 0), given.pop("gpus", 0), given.pop("nodes", 0))
        if not given and len(dict(pairs)) == len(pairs) and min(nodes.cpus, nodes.number) >= 1 and nodes.gpus >= 0:
            return nodes
    raise RaybatError(f"{source} {brief(entry)}: give the most nodes and what each has, as in nodes=4,cpus=8,gpus=1.")


@contextmanager
def growing_to(entries: Sequence[str]) -> Iterator[None]:
    """Within the block, count on workers that an autoscaler will add.

    Args:
        entries: what `--grow-to` was given, one for each kind of worker. With none, nothing changes.
    """
    for entry in entries:
        _parse_nodes(entry, "--grow-to")
    if entries and not on_cluster():
        raise RaybatError("--grow-to describes a cluster, and this command is on none. Submit it there, or drop that.")
    with environment({GROW_TO: " ".join("".join(entry.split()) for entry in entries)} if entries else {}):
        yield


def _cluster_file() -> dict[str, Any]:
    """Ray has no API for what a cluster may grow to. But a job runs on the head, where `ray up` leaves this file."""
    file = Path("~/ray_bootstrap_config.yaml").expanduser()
    return (on_cluster() and file.is_file() and yaml.safe_load(file.read_bytes())) or {}


def scalable_nodes(config: dict[str, Any]) -> list[Nodes]:
    """The nodes that a cluster file allows, those with the most GPUs first where `max_workers` cannot hold all."""
    kinds = config.get("available_node_types", {})
    nodes, room = [], config.get("max_workers", UNBOUNDED_NODES)
    for name in sorted(kinds, key=lambda name: -kinds[name].get("resources", {}).get("GPU", 0)):
        resources, heads = kinds[name].get("resources", {}), name == config["head_node_type"]
        number = 1 if heads else min(room, kinds[name].get("max_workers", room))
        room -= 0 if heads else number
        nodes += [Nodes(resources.get("CPU", 0), resources.get("GPU", 0), number)] * bool(number)
    return nodes


def _scalable() -> list[Nodes]:
    """Nothing, for a cluster that is not known to grow."""
    if on_cluster() and (entries := os.environ.get(GROW_TO, "").split()):
        head = [_as_nodes(node) for node in _alive() if is_head(node)]
        return head + [_parse_nodes(entry, GROW_TO) for entry in entries]
    return scalable_nodes(_cluster_file())


def cluster_nodes() -> list[Nodes]:
    """The most that the cluster can be. Workers that scale from zero count before they exist."""
    connect()
    return max(list(map(_as_nodes, _alive())), _scalable(), key=_gpus_and_cpus)


def has_uniform_gpus() -> bool:
    """Whether all GPU nodes, present and future, are known to have the same GPU model."""
    models = {name for node in _alive() for name in node["Resources"] if name.startswith("accelerator_type:")}
    return len(models) <= 1 and sum(1 for nodes in _scalable() if nodes.gpus) <= 1


def room_to_prepare() -> tuple[dict[str, str], float]:
    """The labels that one-core tasks ask for, and how many may be out at once, so that they start no GPU node.

    The autoscaler prefers nodes without a GPU, but starts every other too while tasks are left waiting.
    """
    for kind in _cluster_file().get("available_node_types", {}).values():
        if kind.get("max_workers", 1) and kind.get("labels", {}).items() >= PREPARES.items():
            return PREPARES, math.inf
    if not any(nodes.gpus for nodes in _scalable()):
        return {}, math.inf
    without_gpus = sum(nodes.cpus * nodes.number for nodes in _scalable() if not nodes.gpus)
    return {}, max(1, without_gpus or min(nodes.cpus for nodes in _scalable() if nodes.gpus))


def _gpus_and_cpus(nodes: Sequence[Nodes]) -> tuple[float, float]:
    return sum(node.gpus * node.number for node in nodes), sum(node.cpus * node.number for node in nodes)


def allocate(nodes: Sequence[Nodes], workers: int, gpus: float | None, trials: int, most: int | None) -> Allocation:
    """Use GPUs if there are or can be any, and refuse a trial that could never be placed."""
    if gpus is None:
        gpus = float(any(node.gpus for node in nodes))
    if gpus:
        slots = [(node, int(node.gpus) * int(1 / gpus + 1e-9)) for node in nodes if node.gpus and node.cpus]
    else:
        slots = [(node, int(node.cpus)) for node in nodes if node.cpus >= 1]
    room = sum(count * node.number for node, count in slots)
    if room < workers:
        unit, have = ("GPU", _gpus_and_cpus(nodes)[0]) if gpus else ("CPU core", room)
        raise RaybatError(
            f"A trial needs {counted(workers * (gpus or 1), unit)}, and this cluster can have at most {have:g}. "
            f"Lower --workers{', or change --gpus-per-worker' if gpus else ''}."
        )
    if gpus:
        concurrent = min(room // workers, trials, most or trials)
        cpus = min(node.cpus / count for node, count in slots)
        return Allocation(math.floor(cpus) or math.floor(cpus * 100) / 100, gpus, concurrent)
    usual = max(1, CPU_WORKERS_PER_NODE * sum(node.number for node, _ in slots) // workers)
    concurrent = min(room // workers, trials, most or usual)
    fitting = (
        cpus
        for cpus in range(max(count for _, count in slots), 0, -1)
        if sum(count // cpus * node.number for node, count in slots) >= concurrent * workers
    )
    return Allocation(next(fitting), 0, concurrent)


def growing_little(allocation: Allocation, workers: int, worth: int) -> Allocation:
    """For work that is too short to start every node for: run no more at once than the nodes that are up can hold.

    Args:
        allocation: what the whole cluster could take.
        workers: of each trial or task.
        worth: this many run at once all the same, and never fewer than one.
    """
    if not _scalable():
        return allocation
    places = (
        min(node.cpus / allocation.cpus, node.gpus / allocation.gpus if allocation.gpus else math.inf)
        for node in map(_as_nodes, _alive())
    )
    up = sum(int(count + 1e-9) for count in places) // workers
    return replace(allocation, concurrent=min(allocation.concurrent, max(up, worth, 1)))


def spans_machines() -> bool:
    if not on_cluster():
        return False
    connect()
    return len(_alive()) > 1 or sum(nodes.number for nodes in _scalable()) > 1


def check_shared(place: Location, what: str) -> None:
    """Refuse an existing local path that another node cannot see."""
    if place.remote or not spans_machines():
        return
    exists = ray.remote(num_cpus=0)(lambda path: os.path.exists(path))
    others = [node["NodeID"] for node in _alive() if node["NodeID"] != ray.get_runtime_context().get_node_id()]
    asked = [
        exists.options(scheduling_strategy=NodeAffinitySchedulingStrategy(n, True)).remote(place.uri) for n in others
    ]
    # With no worker up yet there is none to ask, but the head's own root disk is surely not theirs.
    if not (all(ray.get(asked)) if asked else os.stat(place.uri).st_dev != os.stat("/").st_dev):
        raise RaybatError(
            f"The cluster's other nodes cannot see {what}, {place}. "
            "Use an s3:// or gs:// address, or a folder that is mounted on every node."
        )
