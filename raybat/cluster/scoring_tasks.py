"""Computes an evaluation's missing scores: on Ray actors, or in this process if that is faster than starting Ray."""

from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import ray
import torch

from raybat.cluster.resources import Allocation, allocate, cluster_nodes, growing_little
from raybat.cluster.session import on_cluster
from raybat.cluster.shipping import Shipment
from raybat.cluster.tasks import LOST, result_of
from raybat.data.chunks import chunks
from raybat.data.store import Crops
from raybat.device import CPU, get_default_device, translate_scoring_memory_errors
from raybat.errors import RaybatError
from raybat.evaluation.attacks import PASSES
from raybat.evaluation.conditions import parse_condition
from raybat.evaluation.score_cache import ScoreCache, ScoreRequest
from raybat.evaluation.scoring import Scorer, score_crops
from raybat.models.saved import WEIGHTS, Model, load_model, read_config
from raybat.storage import Location
from raybat.terminal import counted, progress

MAX_TASK_SCORES = 50_000  # a task has fewer if that keeps every worker busy
TASKS_PER_WORKER = 8
# An evaluation is small up to this many forward passes of EfficientNet-B0, with this input size and weights file.
SMALL_PASSES, B0_IMAGE_SIZE, B0_BYTES = 4000, 256, 16e6
# As fractions of such a pass: reading and corrupting a crop, once for all models, and a call of the smallest model.
READ_COST, MIN_PASS_COST = 0.04, 0.01


class _Task(NamedTuple):
    request: ScoreRequest
    rows: list[int]  # of complete videos
    conditions: list[str]

    @property
    def crops(self) -> Crops:
        return Crops(self.request.crops.store, self.request.crops.rows.iloc[self.rows])

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.conditions)


def _iterate_tasks(requests: Sequence[ScoreRequest], size: int) -> Iterator[_Task]:
    """Yield the scores that any model is missing, in tasks of about `size` scores for each model."""
    for request in requests:
        is_missing, videos_by_conditions = np.isnan(request.scores).any(0), defaultdict(list)
        for video in request.crops.by_video():
            if (indices := np.flatnonzero(is_missing[:, video.start : video.stop].any(1))).size:
                videos_by_conditions[tuple(request.conditions[index] for index in indices)].append(video)
        for conditions, videos in videos_by_conditions.items():
            for chunk in chunks(videos, len, size // len(conditions)):
                yield _Task(request, [row for video in chunk for row in video], list(conditions))


def _split_work(requests: Sequence[ScoreRequest], model_count: int, score_count: int, worker_count: int) -> list[_Task]:
    size = min(MAX_TASK_SCORES // model_count, score_count // (TASKS_PER_WORKER * worker_count))
    return list(_iterate_tasks(requests, max(64, size)))


def _is_small(model_directories: Sequence[Location], tasks: Sequence[_Task]) -> bool:
    pass_cost = READ_COST
    for directory in model_directories:
        relative_area = (read_config(directory).image_size / B0_IMAGE_SIZE) ** 2
        pass_cost += max(MIN_PASS_COST, relative_area * (directory / WEIGHTS).size() / B0_BYTES)
    pass_count = sum(
        len(task.rows) * PASSES.get(parse_condition(condition)[0], 1) for task in tasks for condition in task.conditions
    )
    return pass_count * pass_cost <= SMALL_PASSES


def _compute_probabilities(models: Sequence[Model], crops: Crops, conditions: list[str]) -> np.ndarray:
    margins = score_crops([Scorer(model.detector, model.config.image_size) for model in models], crops, conditions)
    return np.stack([model.probability(z) for model, z in zip(models, margins, strict=True)])


def _score_in_process(
    model_directories: Sequence[Location], tasks: Sequence[_Task], gpus: float | None
) -> Generator[tuple[_Task, np.ndarray]]:
    device = CPU if gpus == 0 else get_default_device()
    with translate_scoring_memory_errors():
        models = [load_model(directory, device) for directory in model_directories]
        for task in tasks:
            yield task, _compute_probabilities(models, task.crops, task.conditions)
    del models
    torch.cuda.empty_cache()  # trials may follow on this GPU


@ray.remote(max_restarts=5, max_task_retries=5)
class _ScoringActor:
    """Keeps the models between tasks. Unlike a task's worker, it exits when it is done, which frees its GPU memory."""

    def __init__(self, model_directories: Sequence[Location], allocation: Allocation, plugins: Shipment) -> None:
        self._model_directories, self._allocation, self._plugins = model_directories, allocation, plugins
        self._models: list[Model] = []

    def load_models(self) -> None:
        if not self._models:
            self._plugins.load()
            device = self._allocation.claim()
            with translate_scoring_memory_errors():
                self._models = [load_model(directory, device) for directory in self._model_directories]

    def score(self, crops: Crops, conditions: list[str]) -> np.ndarray:
        self.load_models()  # the actor may have been restarted
        with translate_scoring_memory_errors():
            return _compute_probabilities(self._models, crops, conditions)


def _score_on_actors(
    model_directories: Sequence[Location], tasks: Sequence[_Task], allocation: Allocation, plugins: Shipment
) -> Generator[tuple[_Task, np.ndarray]]:
    """An actor gets a task only once it has started, so no task waits for a node that may never come."""
    resources = {"num_cpus": allocation.cpus, "num_gpus": allocation.gpus, "runtime_env": plugins.runtime_env}
    actor_class = _ScoringActor.options(**resources)  # type: ignore[attr-defined]
    actor_count = min(allocation.concurrent, len(tasks))
    actors = [actor_class.remote(model_directories, allocation, plugins) for _ in range(actor_count)]
    running: dict[Any, tuple[Any, _Task | None]] = {actor.load_models.remote(): (actor, None) for actor in actors}
    queue = deque(tasks)
    try:
        while queue or any(task for _, task in running.values()):
            (reference,), _ = ray.wait(list(running))
            actor, task = running.pop(reference)
            scores = result_of(reference)
            if queue:
                next_task = queue.popleft()
                running[actor.score.remote(next_task.crops, next_task.conditions)] = actor, next_task
            else:
                ray.kill(actor)
            if task:
                yield task, scores
    except LOST as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise RaybatError(f"Scoring lost its worker for good: {cause} Repeat the command to go on.") from None
    finally:
        for actor in actors:
            ray.kill(actor)


def score_sets(
    model_directories: Sequence[Location],
    work: Sequence[tuple[Crops, list[str]]],
    gpus: float | None,
    plugins: Shipment,
    cache_directory: Location | None = None,
) -> list[np.ndarray]:
    """The probabilities of each set of crops under its conditions, [model, condition, crop].

    Args:
        model_directories: the models.
        work: each set of crops, with its conditions.
        gpus: 0 scores on CPUs. None takes GPUs if there are any.
        plugins: for workers. This process has loaded them already.
        cache_directory: scores are written there as they are computed, and are not computed again.
    """
    cache = ScoreCache(cache_directory, model_directories, work)
    model_indices = [
        index
        for index in range(len(model_directories))
        if any(np.isnan(request.scores[index]).any() for request in cache.sets)
    ]
    if model_indices:
        directories = [model_directories[index] for index in model_indices]
        tasks = list(_iterate_tasks(cache.sets, MAX_TASK_SCORES))
        score_count, model_count = sum(task.size for task in tasks), len(directories)
        if not on_cluster() and _is_small(directories, tasks):
            results = _score_in_process(directories, _split_work(cache.sets, model_count, score_count, 1), gpus)
        else:
            gpus_per_worker = 1.0 if gpus else gpus  # scoring fills a GPU, so workers never share one
            allocation = allocate(cluster_nodes(), 1, gpus_per_worker, score_count, score_count)
            allocation = growing_little(allocation, 1, score_count * model_count // MAX_TASK_SCORES)
            tasks = _split_work(cache.sets, model_count, score_count, allocation.concurrent)
            results = _score_on_actors(directories, tasks, allocation, plugins)
        with closing(results), progress(f"Scoring with {counted(model_count, 'model')}", score_count) as advance:
            for task, scores in results:
                cache.add(task.request.keys[task.rows], model_indices, task.conditions, scores)
                advance(task.size)
    return [request.scores for request in cache.sets]
