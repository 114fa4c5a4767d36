"""`--dry-run`: what a whole run would cost, from a few timed steps of some of its trials."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import cycle, islice
from statistics import fmean
from typing import NamedTuple

from rich.filesize import decimal

from raybat.cluster.profiling_tasks import profile_trials
from raybat.cluster.resources import Allocation
from raybat.cluster.session import connect
from raybat.cluster.shipping import pack_plugins
from raybat.commands.datasets import RunData
from raybat.commands.execution import RunExecution, plan_run_execution
from raybat.commands.plans import Plan
from raybat.commands.runs import open_run
from raybat.config import Settings
from raybat.evaluation.attacks import PASSES
from raybat.evaluation.conditions import conditions_of, parse_condition
from raybat.search.sampler import random_values
from raybat.search.scheduler import most_checkpoints
from raybat.search.space import Variant
from raybat.storage import Location
from raybat.terminal import counted
from raybat.training.job import TrainingJob
from raybat.training.profiling import TrialProfile
from raybat.training.worker_cache import BATCH_CACHE_BYTES

log = logging.getLogger(__name__)

SAMPLED_TRIAL_COUNT = 3  # profiled beside the defaults, since a space's settings differ in cost
MAX_CONCURRENT_PROFILES = 4  # enough to measure contention on one machine, without starting a whole cluster
PREVIEW_BYTES = 400_000  # in TensorBoard's events, for each epoch
TRAIN_PROCESS_STARTS = 3  # under Ray Train, the trial's actor, a controller and the workers start in turn


@dataclass(frozen=True)
class Estimate:
    """`str()` gives what `--dry-run` prints. The times are those of training and of the evaluation together."""

    trials: int
    epochs: float
    allocation: Allocation
    worker_seconds: float
    wall_seconds: float
    memory_bytes: int  # one worker's peak, on its GPU if it has one
    disk_bytes: int  # the peak size of the run's directory
    execution: tuple[str, ...] = ()  # a line for each step shape, with its execution mode

    def __str__(self) -> str:
        concurrent, memory = self.allocation.concurrent, "GPU memory" if self.allocation.gpus else "memory"
        return (
            f"About {self.epochs:.0f} epochs in {counted(self.trials, 'trial')}, {concurrent} at a time. "
            f"Each worker has {self.allocation}.\n"
            f"{'\n'.join(self.execution) or 'Execution mode: eager'}\n"
            f"Worker-hours: {self.worker_seconds / 3600:.3g}\n"
            f"Wall time: {timedelta(seconds=round(self.wall_seconds))}\n"
            f"Peak {memory}: {decimal(self.memory_bytes)} for each worker\n"
            f"Peak disk: {decimal(self.disk_bytes)}"
        )


class _TrainingCost(NamedTuple):
    epoch_count: float
    seconds: float
    trial_seconds: float  # of one trial that is not pruned


def _sample_settings(variant: Variant, command: str) -> list[Settings]:
    draws = islice(random_values(variant.space, seed=0), SAMPLED_TRIAL_COUNT if command == "tune" else 0)
    return [variant.space.base, *map(variant.space.settings, draws)]


def _count_evaluation_passes(plan: Plan, data: RunData) -> float:
    """Return one model's forward passes of single crops. An attack counts as several."""
    conditions = conditions_of(plan.request.options["robustness"])
    passes_per_crop = sum(PASSES.get(parse_condition(condition)[0], 1) for condition in conditions)
    pass_count = 0.0
    for store in data.evaluated:
        splits, is_validated_on = store.manifest.split, store in (*data.stores, *data.select_on)
        test_count = (splits == "test").sum() if is_validated_on or store.info.official_splits else len(splits)
        pass_count += passes_per_crop * test_count
        if is_validated_on:
            pass_count += (splits == "val").sum()
    return pass_count


def _profile_variants(
    plan: Plan, data: RunData, initial_model: Location | None, execution: RunExecution
) -> list[list[TrialProfile]]:
    world_size, allocation = plan.request.options["workers"], execution.allocation
    max_worker_count = int(1 / allocation.gpus) if allocation.gpus else MAX_CONCURRENT_PROFILES
    worker_count = min(allocation.concurrent * world_size, max_worker_count)
    samples = [
        (variant_index, settings)
        for variant_index, variant in enumerate(plan.variants)
        for settings in _sample_settings(variant, plan.request.command)
    ]
    # Every worker gets equally many, so that none is timed without contention.
    samples = list(islice(cycle(samples), worker_count * math.ceil(len(samples) / worker_count)))
    job = TrainingJob(plan.extremes[0], data.stores, Location("unused"), data.select_on, initial_model=initial_model)
    jobs = [replace(job, settings=settings, execution_modes=execution.modes) for _, settings in samples]
    log.info("Timing a few steps of %s ...", counted(len(jobs), "trial"))
    jobs_by_worker = [jobs[worker_index::worker_count] for worker_index in range(worker_count)]
    profiles_by_worker = profile_trials(jobs_by_worker, world_size, allocation, pack_plugins())
    profiles: list[list[TrialProfile]] = [[] for _ in plan.variants]
    for index, (variant_index, _) in enumerate(samples):
        profiles[variant_index].append(profiles_by_worker[index % worker_count][index // worker_count])
    return profiles


def _estimate_training(
    plan: Plan, variant: Variant, profiles: Sequence[TrialProfile], concurrent: int
) -> _TrainingCost:
    settings, search_count, final_count = variant.space.base, plan.budget(variant), plan.final_trial_count
    epoch_seconds = fmean(profile.epoch_seconds for profile in profiles)
    warmup_epochs = settings.epochs_of_warmup
    warmup_seconds = warmup_epochs * fmean(profile.warmup_seconds for profile in profiles)
    if variant.space.dimensions.keys().isdisjoint(Settings.model_fields):  # trials with one seed share a warm-up
        warmup_count = min(search_count, 1) + min(final_count, plan.request.confirm or final_count)
    else:
        warmup_count = search_count + final_count
    adversarial_epochs = plan.estimate_epoch_count(variant, concurrent) - warmup_epochs * (search_count + final_count)
    return _TrainingCost(
        epoch_count=adversarial_epochs + warmup_count * warmup_epochs,
        seconds=adversarial_epochs * epoch_seconds + warmup_count * warmup_seconds,
        trial_seconds=(settings.epochs - warmup_epochs) * epoch_seconds + warmup_seconds,
    )


def estimate_run(plan: Plan, run_directory: Location | None) -> Estimate:
    _, plan, data, initial_model = open_run(plan, run_directory)
    connect_time = time.time()
    connect()
    ray_start_seconds = time.time() - connect_time
    execution = plan_run_execution(plan, data, pack_plugins())  # not counted: the run will find its probes cached
    allocation, submit_time = execution.allocation, time.time()
    profiles_by_variant = _profile_variants(plan, data, initial_model, execution)
    profiles = [profile for variant_profiles in profiles_by_variant for profile in variant_profiles]
    worker_start_seconds = min(profile.started for profile in profiles) - submit_time

    request, world_size, concurrent = plan.request, plan.request.options["workers"], allocation.concurrent
    costs = [
        _estimate_training(plan, variant, variant_profiles, concurrent)
        for variant, variant_profiles in zip(plan.variants, profiles_by_variant, strict=True)
    ]
    epoch_count = sum(cost.epoch_count for cost in costs)
    search_count, final_count = sum(map(plan.budget, plan.variants)), plan.final_trial_count * len(plan.variants)
    trial_count = search_count + final_count
    training_seconds = sum(cost.seconds for cost in costs)
    if plan.under_train:
        training_seconds += TRAIN_PROCESS_STARTS * worker_start_seconds * trial_count
    training_wall_seconds = max(training_seconds / concurrent, *(cost.trial_seconds for cost in costs))

    model_count = final_count
    if request.command == "tune":
        model_count = min(trial_count, (request.top_k or 0) + 1 + 2 * (request.confirm or 0))
    pass_seconds = fmean(profile.score_seconds for profile in profiles)
    scoring_seconds = model_count * _count_evaluation_passes(plan, data) * pass_seconds
    startup_seconds = ray_start_seconds + 2 * worker_start_seconds  # the driver imports what a worker does

    checkpoint_count = min(trial_count, most_checkpoints(plan.pruning, search_count, concurrent))
    model_bytes = (trial_count + 1) * fmean(profile.model_bytes for profile in profiles)
    checkpoint_bytes = checkpoint_count * fmean(profile.checkpoint_bytes for profile in profiles)
    memory_bytes = max(profile.memory_bytes for profile in profiles)
    if not allocation.gpus:
        memory_bytes += min(BATCH_CACHE_BYTES, max(profile.batch_bytes for profile in profiles))
    return Estimate(
        trials=trial_count,
        epochs=epoch_count,
        allocation=allocation,
        worker_seconds=training_seconds * world_size + scoring_seconds,
        wall_seconds=startup_seconds + training_wall_seconds + scoring_seconds / (concurrent * world_size),
        memory_bytes=memory_bytes,
        disk_bytes=round(model_bytes + checkpoint_bytes + PREVIEW_BYTES * epoch_count),
        execution=tuple(execution.format_lines()),
    )
