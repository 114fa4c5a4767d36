"""Before a run's first trial: the execution mode of each step shape, and how many trials share a GPU."""

import logging
import math
from dataclasses import dataclass, field

import joblib
import torch

from raybat.cluster.profiling_tasks import plan_execution_on_worker
from raybat.cluster.resources import Allocation, Nodes, allocate, cluster_nodes, growing_little, has_uniform_gpus
from raybat.cluster.session import on_cluster
from raybat.cluster.shipping import Shipment
from raybat.commands.datasets import RunData
from raybat.commands.plans import Plan
from raybat.config import Settings
from raybat.data.selection import select
from raybat.device import CPU, has_exclusive_gpu
from raybat.training.execution.mode import ExecutionMode
from raybat.training.execution.probe import get_step_shape
from raybat.training.execution.selection import ExecutionPlan, Workload, needs_probe, plan_execution
from raybat.training.execution.sharing import count_trials_per_gpu

log = logging.getLogger(__name__)

MIN_CORES_PER_SHARING_TRIAL = 4  # one core launches the kernels, and the others load batches
MIN_TRIALS_PER_WORKER = 3  # with more trials at once, the sampler would have few results to learn from


@dataclass(frozen=True)
class RunExecution:
    allocation: Allocation
    plans: dict[str, ExecutionPlan] = field(default_factory=dict)  # by variant; empty if nothing was probed

    @property
    def modes(self) -> dict[str, ExecutionMode]:
        return {plan.probe_key: plan.mode for plan in self.plans.values()}

    def format_lines(self) -> list[str]:
        return [f"Execution mode of {name}: {plan}" for name, plan in self.plans.items()]


def allocate_workers(plan: Plan, in_driver: bool = False, gpus_per_worker: float | None = None) -> Allocation:
    options = plan.request.options
    workers, max_concurrent = options["workers"], options["max_concurrent"]
    nodes = [Nodes(joblib.cpu_count(), torch.cuda.device_count(), 1)] if in_driver else cluster_nodes()
    trial_count = plan.count * (1 + (plan.request.confirm or 0))
    allocation = allocate(nodes, workers, gpus_per_worker or options["gpus_per_worker"], trial_count, max_concurrent)
    # The demo finishes before further nodes would be up.
    return allocation if plan.request.data else growing_little(allocation, workers, max_concurrent or 1)


def _estimate_workloads(
    plan: Plan, data: RunData, worker_count: int, finished_epoch_count: int
) -> dict[str, tuple[Settings, Workload]]:
    """Return what one worker still has to train, by the name of the first variant with each step shape."""
    epoch_counts = [plan.estimate_epoch_count(variant, worker_count) for variant in plan.variants]
    fraction = max(sum(epoch_counts) - finished_epoch_count, 1) / sum(epoch_counts) / worker_count
    max_seconds = 3600 * (plan.request.options["max_hours"] or math.inf)
    names_by_shape: dict[frozenset[tuple[str, object]], str] = {}
    workloads: dict[str, tuple[Settings, Workload]] = {}
    for variant, epoch_count in zip(plan.variants, epoch_counts, strict=True):
        settings = variant.space.base
        name = names_by_shape.setdefault(frozenset(get_step_shape(settings).items()), variant.name)
        _, earlier = workloads.get(name, (settings, Workload(0, 0)))
        steps_per_epoch = select(data.stores, settings, data.select_on).training_crops // settings.batch_size
        step_count = earlier.step_count + fraction * epoch_count * steps_per_epoch
        segment_count = earlier.segment_count + fraction * plan.estimate_segment_count(variant)
        workloads[name] = settings, Workload(step_count, segment_count, max_seconds)
    return workloads


def _limit_trials_per_gpu(plan: Plan, allocation: Allocation) -> int:
    """Return the limit that the options, the search space and the cluster set, whatever the probe measured."""
    options = plan.request.options
    if options["gpus_per_worker"] is not None or options["workers"] > 1 or not has_uniform_gpus():
        return 1
    for space in plan.spaces.values():  # the probe measured the memory of one shape only
        if any(get_step_shape(settings) != get_step_shape(space.base) for settings in space.extremes()):
            return 1
    max_concurrent = options["max_concurrent"] or plan.count // MIN_TRIALS_PER_WORKER
    gpu_count = sum(nodes.gpus * nodes.number for nodes in cluster_nodes())
    # Ray packs fractions, so with fewer trials than slots some GPUs would be shared while others idle.
    return int(min(allocation.cpus // MIN_CORES_PER_SHARING_TRIAL, min(max_concurrent, plan.count) // gpu_count))


def plan_run_execution(
    plan: Plan, data: RunData, plugins: Shipment, in_driver: bool = False, finished_epoch_count: int = 0
) -> RunExecution:
    """Allocate the workers, and run the probes that are needed and not cached. `in_driver` is a run without Ray."""
    allocation, world_size = allocate_workers(plan, in_driver), plan.request.options["workers"]
    on_gpu, settings = bool(allocation.gpus), plan.extremes[0]
    if not on_gpu and settings.cuda_graph is True:
        log.warning("cuda_graph=true has no effect, since the trials have no GPU.")
    if on_gpu and not on_cluster() and not torch.cuda.is_available():  # the first trial will report the cause
        return RunExecution(allocation)
    if not needs_probe(settings, on_gpu, world_size, Workload(math.inf)):
        return RunExecution(allocation)
    workloads = _estimate_workloads(plan, data, allocation.concurrent, finished_epoch_count)
    if not any(needs_probe(settings, on_gpu, world_size, workload) for settings, workload in workloads.values()):
        return RunExecution(allocation)
    log.info("Choosing the execution mode ...")
    if on_cluster():
        plans = plan_execution_on_worker(list(workloads.values()), world_size, allocation, plugins)
    else:  # the probe has a process of its own, so the driver creates no CUDA context
        device = torch.device("cuda", 0) if on_gpu else CPU
        plans = [plan_execution(settings, device, world_size, workload) for settings, workload in workloads.values()]
    if on_gpu and not in_driver and plans:
        trials_per_gpu = min(count_trials_per_gpu(plans), _limit_trials_per_gpu(plan, allocation))
        if trials_per_gpu > 1 and (on_cluster() or not has_exclusive_gpu()):
            allocation = allocate_workers(plan, gpus_per_worker=math.floor(100 / trials_per_gpu) / 100)
    return RunExecution(allocation, dict(zip(workloads, plans, strict=False)))
