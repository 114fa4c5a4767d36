"""Ray tasks that probe execution modes and profile trials, with the resources that a trial gets.

Each task's process exits with it (`max_calls=1`), which releases its GPU memory.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ray

from raybat.cluster.resources import Allocation
from raybat.cluster.shipping import Shipment
from raybat.cluster.tasks import LOST, result_of
from raybat.cluster.waiting import saying_what_is_awaited
from raybat.config import Settings
from raybat.errors import RaybatError
from raybat.training.errors import InsufficientMemoryError
from raybat.training.execution.selection import ExecutionPlan, Workload, plan_execution
from raybat.training.job import TrainingJob

if TYPE_CHECKING:
    from raybat.training.profiling import TrialProfile


def _configure_task(task: Any, allocation: Allocation, plugins: Shipment) -> Any:
    return task.options(num_cpus=allocation.cpus, num_gpus=allocation.gpus, runtime_env=plugins.runtime_env)


@ray.remote(max_calls=1, max_retries=2)
def _plan_execution(
    workloads: Sequence[tuple[Settings, Workload]], world_size: int, allocation: Allocation, plugins: Shipment
) -> list[ExecutionPlan]:
    plugins.load()
    device = allocation.claim()
    return [plan_execution(settings, device, world_size, workload) for settings, workload in workloads]


def plan_execution_on_worker(
    workloads: Sequence[tuple[Settings, Workload]],
    world_size: int,
    allocation: Allocation,
    plugins: Shipment,
) -> list[ExecutionPlan]:
    """Return a plan for each workload, or none if the worker is lost: each trial then plans for itself.

    There is a task for each of the run's workers, and the first result counts. That makes an
    autoscaler start all nodes at once, and not one for the probe and the others after it.
    """
    task = _configure_task(_plan_execution, allocation, plugins)
    task_count = allocation.concurrent * world_size
    references = [task.remote(workloads, world_size, allocation, plugins) for _ in range(task_count)]
    try:
        with saying_what_is_awaited():
            (first_reference,), _ = ray.wait(references)
        return result_of(first_reference)
    except LOST:
        return []
    finally:
        for reference in references:
            ray.cancel(reference, force=True)


@ray.remote(max_calls=1, max_retries=0)
def _profile_trials(
    jobs: Sequence[TrainingJob], world_size: int, allocation: Allocation, plugins: Shipment
) -> list["TrialProfile"]:
    from raybat.training.profiling import profile_trial

    plugins.load()
    device = allocation.claim()
    return [profile_trial(job, world_size, device) for job in jobs]


def profile_trials(
    jobs_by_worker: Sequence[Sequence[TrainingJob]], world_size: int, allocation: Allocation, plugins: Shipment
) -> list[list["TrialProfile"]]:
    """The workers run concurrently, as a run's trials do."""
    task = _configure_task(_profile_trials, allocation, plugins)
    references = [task.remote(jobs, world_size, allocation, plugins) for jobs in jobs_by_worker]
    try:
        return [result_of(reference) for reference in references]
    except InsufficientMemoryError, ray.exceptions.OutOfMemoryError:
        raise RaybatError(f"A trial would run {InsufficientMemoryError()}.") from None
    except LOST as error:
        raise RaybatError(f"A trial lost its worker while it was timed: {str(error).splitlines()[0]}") from None
