"""How many trials share a GPU by default. One trial's kernels fill the time in which another prepares its own."""

import math
from collections.abc import Sequence

from raybat.training.execution.selection import ExecutionPlan, estimate_seconds
from raybat.training.validation import MAX_GPU_MEMORY_FRACTION

MAX_TRIALS_PER_GPU = 4
MIN_IDLE_FRACTION = 0.05  # below this, sharing cannot repay its context switches
WORKER_OVERHEAD_BYTES = 3 * 2**30  # the CUDA context, and the activations of validation
USABLE_MEMORY_FRACTION = 0.9


def count_trials_per_gpu(plans: Sequence[ExecutionPlan]) -> int:
    """Return the fewest trials that keep the GPU busy, limited by its memory. `plans` has each step shape of a run."""
    if not all(plan.mode in plan.results and not plan.results[plan.mode].rejection for plan in plans):
        return 1
    results = [(plan.results[plan.mode], plan.workload) for plan in plans]
    busy_seconds = sum(workload.step_count * result.busy_seconds for result, workload in results)
    total_seconds = sum(estimate_seconds(result, workload) for result, workload in results)
    useful_count = math.ceil((1 - MIN_IDLE_FRACTION) * total_seconds / busy_seconds)
    total_memory_bytes = results[0][0].device_memory_bytes
    trial_bytes = max(result.memory_bytes for result, _ in results) + WORKER_OVERHEAD_BYTES
    trial_bytes += round(MAX_GPU_MEMORY_FRACTION * total_memory_bytes)  # the validation inputs
    fitting_count = int(USABLE_MEMORY_FRACTION * total_memory_bytes // trial_bytes)
    return max(1, min(useful_count, fitting_count, MAX_TRIALS_PER_GPU))
