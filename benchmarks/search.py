"""A search against the stock search: python -m benchmarks.search STORE [--stock-trials N --stock-best OBJECTIVE]

Both search CT2's space for 12 trials of up to 4 epochs, on the same crops with 0.1.0's recipe, and fill the
machine. The stock search is the textbook step in a new TorchTrainer for each trial, with Optuna and ASHA as Ray ships
them. It is slow, so it may run only its first trials, for one epoch. Its whole time is then put together from its
measured start-up and epoch, for the epochs that it takes when it runs whole, and its best objective must be given.
"""

import argparse
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import optuna
import ray
import ray.train
import torch
from ray import tune
from ray.tune.integration.ray_train import TuneReportCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

import raybat
from benchmarks.textbook import Textbook
from benchmarks.timing import DEVICE
from raybat.cluster.internals import free_orphaned_groups, trainer_without_cleaner
from raybat.cluster.resources import allocate, cluster_nodes
from raybat.cluster.session import ray_session
from raybat.config import make_settings
from raybat.data.loading.loader import BatchLoader, to_images
from raybat.data.loading.sampler import BatchConfig
from raybat.data.selection import select
from raybat.data.store import MANIFEST, Store
from raybat.evaluation import objective
from raybat.evaluation.scoring import Scorer, score_crops
from raybat.search.earlier import FORMAT_1_VALUES
from raybat.search.record import Run
from raybat.search.space import load_space
from raybat.search.study import distributions_of

ON_GPU = DEVICE.type == "cuda"
TRIALS, TRAINING_CROPS = 12, 14_400 if ON_GPU else 320
STOCK_EPOCHS = 30  # of its whole run
SETTINGS: dict[str, Any] = FORMAT_1_VALUES | {"epochs": 4, "lr": 5e-4}
SETTINGS |= {} if ON_GPU else {"image_size": 128, "batch_size": 16}


def trimmed(store: Store, folder: Path) -> Store:
    """A copy with TRAINING_CROPS to train on, and as few test crops as the evaluation after a search will take."""
    copy = Store(shutil.copytree(store.place.uri, folder))
    rows = store.manifest
    limit = rows.split.map({"train": TRAINING_CROPS // 2, "val": TRAINING_CROPS // 6, "test": 4})
    (copy.place / MANIFEST).write_table(rows[rows.groupby(["split", "label"]).cumcount() < limit])
    return copy


def seconds_to_reach(objective: float, run: Run, start: float) -> float | None:
    """On the clock, until the search first had a model that good."""
    epochs = (epoch for trial in run.trials.values() for epoch in trial.history if epoch.objective >= objective)
    return min((epoch.started + epoch.metrics["speed/worker_seconds"] - start for epoch in epochs), default=None)


def stock_worker(given: dict[str, Any]) -> None:
    """It borrows raybat's loading and validation, which can only flatter it."""
    torch.set_num_threads(given["threads"])
    settings, device = make_settings(given["settings"]), torch.device(DEVICE.type)
    data, trainer = select([given["store"]], settings), Textbook(settings, device)
    sets, steps_per_epoch = (
        objective.validation_sets(data, settings.objective),
        data.training_crops // settings.batch_size,
    )
    loader = BatchLoader(data.train, device, 3 if ON_GPU else 0)
    batches = loader.iterate_batches(BatchConfig.from_settings(settings), range(settings.epochs * steps_per_epoch))
    for epoch in range(1, settings.epochs + 1):
        start = time.time()
        trainer.detector.train()
        for _ in range(steps_per_epoch):
            trainer.update(*to_images(next(batches), device).contiguous())
        scorer = Scorer(trainer.detector.eval(), settings.image_size)
        scores = [score_crops([scorer], part.stored, part.conditions)[0] for part in sets]
        margins = [objective.Margins(clean, degraded, np.empty(0)) for clean, degraded in scores]
        metrics = objective.validation_metrics(sets, margins, settings.objective)
        ray.train.report({"epoch": epoch, "objective": metrics["objective"], "seconds": time.time() - start})


@contextmanager
def freeing_groups() -> Iterator[None]:
    """With no dashboard, Train's cleaner is slow and a stopped trial keeps its CPUs. The baseline is spared both."""
    ended = threading.Event()

    def free() -> None:
        while not ended.wait(1):
            free_orphaned_groups()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(free)
        try:
            yield
        finally:
            ended.set()


@freeing_groups()
def stock_search(store: Store, folder: str, generator: str, trials: int, epochs: int) -> dict[str, Any]:
    allocation, space = allocate(cluster_nodes(), 1, None, TRIALS, None), load_space("ct2", SETTINGS)

    def trial(searched: dict[str, Any]) -> None:
        settings = SETTINGS | searched | {"generator": generator, "epochs": epochs}
        trainer_without_cleaner(
            stock_worker,
            train_loop_config={"store": store, "threads": allocation.threads, "settings": settings},
            scaling_config=ray.train.ScalingConfig(
                num_workers=1, use_gpu=ON_GPU, resources_per_worker={"CPU": allocation.cpus, "GPU": allocation.gpus}
            ),
            run_config=ray.train.RunConfig(
                name=tune.get_context().get_trial_id(), storage_path=folder, callbacks=[TuneReportCallback()]
            ),
        ).fit()

    sampler = optuna.samplers.TPESampler(seed=0)
    searcher = OptunaSearch(distributions_of(space.dimensions), "objective", "max", [space.first], sampler)
    asha = ASHAScheduler("epoch", "objective", "max", 5, grace_period=2, reduction_factor=3)
    start = time.time()
    results = tune.Tuner(
        tune.with_resources(trial, {"memory": 1e6}),
        tune_config=tune.TuneConfig(
            search_alg=searcher, scheduler=asha, num_samples=trials, max_concurrent_trials=allocation.concurrent
        ),
        run_config=tune.RunConfig(storage_path=folder, verbose=0),
    ).fit()
    runs = [result.metrics_dataframe for result in results]
    return {
        "wall": time.time() - start,
        "epoch": median(np.concatenate([run.seconds for run in runs])),
        "start-up": median(run.time_total_s.iloc[0] - run.seconds.iloc[0] for run in runs),
        "concurrent": allocation.concurrent,
        "epochs": sum(map(len, runs)),
        "objectives": [run.objective.max() for run in runs],
    }


def best_three(objectives: list[float]) -> str:
    return ", ".join(f"{objective:.3f}" for objective in sorted(objectives, reverse=True)[:3])


def two_workers(store: Store, folder: str) -> None:
    """The second epoch of one training, as one worker with all the cores, and as two DDP workers."""
    for workers in (1, 2):
        settings = SETTINGS | {"epochs": 2}
        run = raybat.train(store, f"{folder}/{workers}", settings=settings, workers=workers, robustness="none").run
        print(
            f"{workers} × worker: {run.ranked()[0].history[-1].metrics['speed/images_per_second']:.1f} images/s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--stock-trials", type=int, default=TRIALS)
    parser.add_argument("--stock-best", type=float, help="from a whole run, where --stock-trials cuts this one short")
    parser.add_argument("--generator", default="cyclegan", help="of the stock search")
    parser.add_argument("--ddp", action="store_true", help="only time two DDP workers against one")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        store = trimmed(Store(given.store), Path(folder, "store"))
        if given.ddp:
            return two_workers(store, folder)
        with ray_session():  # neither side's time includes starting Ray
            start = time.time()
            run = raybat.tune(store, f"{folder}/run", settings=SETTINGS, trials=TRIALS, top_k=1, robustness="none").run
            wall = Path(folder, "run/trials.parquet").stat().st_mtime - start  # the stock search evaluates nothing
        epochs = [epoch for trial in run.trials.values() for epoch in trial.history]
        waiting = median(epoch.metrics["speed/data_wait_share"] for epoch in epochs)
        best = best_three([trial.best.objective for trial in run.ranked()])
        print(f"\nraybat: {wall:.0f} s, {len(epochs)} epochs, best objectives {best}, {waiting:.1%} waiting for data")
        whole = given.stock_trials == TRIALS
        with ray_session():  # a new Ray, so that it inherits no workers
            found = stock_search(store, folder, given.generator, given.stock_trials, SETTINGS["epochs"] if whole else 1)
    composed = (TRIALS * found["start-up"] + STOCK_EPOCHS * found["epoch"]) / found["concurrent"]
    seconds, goal = (found["wall"], max(found["objectives"])) if whole else (composed, given.stock_best)
    basis = f"{found['epochs']} epochs, best objectives {best_three(found['objectives'])}" if whole else "put together"
    print(f"Stock: {seconds:.0f} s, {basis}; start-up {found['start-up']:.0f} s, epoch {found['epoch']:.0f} s")
    print(f"Trials an hour: {seconds / wall:.1f} times the stock search's")
    if goal:
        reached = seconds_to_reach(goal, run, start)
        share = f"after {reached:.0f} s, 1/{seconds / reached:.1f} of its worker-seconds" if reached else "never"
        print(f"raybat reached the stock search's best objective, {goal:.3f}, {share}")


if __name__ == "__main__":
    main()
