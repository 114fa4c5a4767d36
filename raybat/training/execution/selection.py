"""Chooses, among the modes that the probe verifies, the one that finishes a run soonest."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from raybat.config import METHODS, Settings
from raybat.config.registry import active_loss_terms
from raybat.device import resolve_autocast_dtype
from raybat.methods import BUILT_IN
from raybat.models.backbones import plugins_behind, registered
from raybat.training.distributed import DistributedContext
from raybat.training.execution.mode import EAGER, ExecutionMode
from raybat.training.execution.probe import Prober, ProbeResult, compute_probe_key
from raybat.training.job import TrainingJob

MIN_PROBED_STEPS = 500  # a shorter run would not repay the start-up of the probe's processes
# Whether compilation is worth probing must be decided before its cost and its gain are known. These are assumptions.
ASSUMED_COMPILE_SECONDS = 180.0
ASSUMED_COMPILE_SAVING = 0.3  # as a fraction of a step
TIMEOUT_PER_EAGER_PROBE = 5  # a candidate's timeout grows by this many times the duration of the eager probe


class Workload(NamedTuple):
    """What one worker will train of one step shape."""

    step_count: float
    segment_count: float = 1  # a trial starts a segment, and so does each resume after a rung
    max_seconds: float = math.inf


@dataclass(frozen=True)
class ExecutionPlan:
    mode: ExecutionMode = EAGER
    workload: Workload = field(default=Workload(0))
    probe_key: str = ""
    results: dict[ExecutionMode, ProbeResult] = field(default_factory=dict)  # empty if nothing was probed
    notes: tuple[str, ...] = ()  # why a mode was not considered

    def __str__(self) -> str:
        timings = [f"{mode} {1000 * r.step_seconds:.1f} ms" for mode, r in self.results.items() if not r.rejection]
        details = [f"a step takes {', '.join(timings)}"] if timings else []
        details += [f"{mode} is rejected: {r.rejection}" for mode, r in self.results.items() if r.rejection]
        details += self.notes
        return f"{self.mode} ({'; '.join(details)})" if details else str(self.mode)


def estimate_seconds(result: ProbeResult, workload: Workload) -> float:
    setup_seconds = result.process_setup_seconds + workload.segment_count * result.segment_setup_seconds
    return setup_seconds + workload.step_count * result.step_seconds


def needs_probe(settings: Settings, on_gpu: bool, world_size: int, workload: Workload) -> bool:
    """`true` is always verified. `auto` probes only on a GPU, without DDP, for a run that can repay the probe."""
    if settings.compile is True or (settings.cuda_graph is True and on_gpu):
        return True
    return on_gpu and world_size == 1 and workload.step_count >= MIN_PROBED_STEPS


def _uses_plugin(settings: Settings) -> bool:
    parts = [*METHODS[settings.method].adversaries, *active_loss_terms(settings)]
    architecture = registered(settings.backbone)
    return any(part.name not in BUILT_IN for part in parts) or bool(architecture and plugins_behind(architecture))


def _find_graph_obstacle(settings: Settings, device: torch.device, world_size: int) -> str:
    if device.type != "cuda":
        return "cuda_graph needs a GPU"
    if world_size > 1:
        return "cuda_graph does not support DDP"
    if settings.optimiser != "adamw":
        return f"cuda_graph does not support optimiser={settings.optimiser}"
    if resolve_autocast_dtype(settings.precision, device) == torch.float16:
        return "cuda_graph does not support fp16"
    if settings.cuda_graph == "auto" and _uses_plugin(settings):  # no probe can see that its code changes later on
        return "a plugin is replayed only with cuda_graph=true"
    return ""


def _get_rank_settings(settings: Settings, world_size: int) -> Settings:
    return settings.model_copy(update={"batch_size": settings.batch_size // world_size})


def plan_execution(settings: Settings, device: torch.device, world_size: int, workload: Workload) -> ExecutionPlan:
    """Probe the modes that `settings` allow, unless their results are cached, and choose one."""
    rank_settings = _get_rank_settings(settings, world_size)
    obstacle = "" if settings.cuda_graph is False else _find_graph_obstacle(settings, device, world_size)
    notes = (obstacle,) if obstacle else ()
    if not needs_probe(settings, device.type == "cuda", world_size, workload):
        return ExecutionPlan(probe_key=compute_probe_key(rank_settings, device), notes=notes)
    prober = Prober(rank_settings, device)
    results = {EAGER: prober.probe(EAGER)}
    if not results[EAGER].rejection:
        step_count = min(workload.step_count, workload.max_seconds / results[EAGER].step_seconds)
        workload = workload._replace(step_count=step_count)
        allows_graph = settings.cuda_graph is not False and not obstacle
        allows_compile = settings.compile is True or (settings.compile == "auto" and world_size == 1)
        _probe_candidates(prober, results, workload, allows_graph, allows_compile, settings.compile is True)

    def rank_mode(mode: ExecutionMode) -> tuple[int, float]:
        unmet_count = sum(getattr(settings, name) is True and not enabled for name, enabled in mode._asdict().items())
        return unmet_count, estimate_seconds(results[mode], workload)

    mode = min((mode for mode in results if not results[mode].rejection), key=rank_mode, default=EAGER)
    return ExecutionPlan(mode, workload, compute_probe_key(rank_settings, device), results, notes)


def _probe_candidates(
    prober: Prober,
    results: dict[ExecutionMode, ProbeResult],
    workload: Workload,
    allows_graph: bool,
    allows_compile: bool,
    requires_compile: bool,
) -> None:
    """Add to `results`, which holds eager's. Compilation is tried with a graph if that works, and else without."""
    extra_timeout = TIMEOUT_PER_EAGER_PROBE * results[EAGER].probe_seconds
    candidates = [ExecutionMode(compile=True)] if allows_compile else []
    if allows_graph:
        graph = ExecutionMode(cuda_graph=True)
        results[graph] = prober.probe(graph, extra_timeout)
        if allows_compile and not results[graph].rejection:
            candidates.insert(0, ExecutionMode(compile=True, cuda_graph=True))
    step_seconds = min(result.step_seconds for result in results.values() if not result.rejection)
    # The probe compiles once, and the worker once more.
    can_repay = workload.step_count * step_seconds * ASSUMED_COMPILE_SAVING > 2 * ASSUMED_COMPILE_SECONDS
    for mode in candidates:
        result = prober.probe(mode, extra_timeout) if requires_compile or can_repay else prober.read_cached_result(mode)
        if result:
            results[mode] = result
            if not result.rejection:
                return


def select_trial_mode(job: TrainingJob, context: DistributedContext, steps_per_epoch: int) -> ExecutionMode:
    """Return the driver's choice if it was made for this GPU model and step shape, or else plan for this trial."""
    if job.execution_modes:
        probe_key = compute_probe_key(_get_rank_settings(job.settings, context.world_size), context.device)
        if probe_key in job.execution_modes:
            return job.execution_modes[probe_key]
    workload = Workload(job.settings.epochs * steps_per_epoch)
    if not needs_probe(job.settings, context.device.type == "cuda", context.world_size, workload):
        return EAGER
    return plan_execution(job.settings, context.device, context.world_size, workload).mode
