"""Interrupt searches at seeded moments, and see each end whole: python tests/faults.py [SEARCHES] [FIRST_SEED]

Too slow for the test suite. A search takes two faults: a worker is killed, or the driver is killed or gets SIGTERM,
in training or in the evaluation. Every third search lies on a local stand-in for S3, and every tenth has DDP trials.
"""

import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from support.aws import start_mock_aws
from support.processes import find_marked_processes, find_workers, run_in_background, to_set_options, wait_until
from support.training import TINY, make_store

import raybat
from raybat.data.synthetic import write_synthetic
from raybat.storage import Location

SIGNALS = {"killed": signal.SIGKILL, "terminated": signal.SIGTERM}
TRIALS, EPOCHS = 6, 5


def faults_of(rng, ddp):
    """Each is its victim, what happens to it, and the words in the log after which it does."""
    worker = "rank" if ddp else "trial"
    in_training = [(worker, "killed", " epoch "), *(("driver", how, " epoch ") for how in SIGNALS)]
    return [rng.choice(in_training), rng.choice([*in_training, *(("driver", how, "Scoring with") for how in SIGNALS)])]


def check_whole(out, trials, earlier):
    run = raybat.status(out).run
    assert len(run.trials) == trials and not run.damaged and run.info.finished
    for trial in run.trials.values():
        assert trial.status in ("completed", "pruned"), trial
        assert [epoch.epoch for epoch in trial.history] == list(range(1, trial.judged + 1))
        assert trial.judged in ([EPOCHS] if trial.status == "completed" else run.info.rungs)
        before = earlier.get(trial.trial_id, [])
        assert trial.history[: len(before)] == before  # with their timestamps, so none was trained again
        assert len((out / f"tensorboard/{trial.trial_id}.{trial.status}").names()) == 1 + trial.judged
    scores = (out / "evaluation/scores.parquet").read_table()
    assert run.chosen().trial_id in set(scores.trial_id) and scores.groupby("trial_id").size().nunique() == 1


def one_search(store, out, log, seed):
    """The faults that hit. A moment is a seeded time after new progress, so it falls in steps and in writes alike."""
    rng, ddp = random.Random(seed), seed % 10 == 7
    trials = 2 if ddp else TRIALS
    words = [sys.executable, "jobs/tune_ct2.py", "--data", store.place, "--out", out, "--trials", trials]
    words += ["--workers", 1 + ddp, "--gpus-per-worker", 0, *to_set_options(TINY | {"epochs": EPOCHS, "seed": seed})]
    faults, hit, earlier = faults_of(rng, ddp), [], {}
    while True:
        with run_in_background(words, log) as driver:
            sent = None
            while faults and not sent and driver.poll() is None:
                victim, how, cue = faults[0]
                wanted = log.read_text().count(cue) + (rng.randint(1, 2 if ddp else 5) if cue == " epoch " else 1)
                wait_until(lambda cue=cue, n=wanted: log.read_text().count(cue) >= n or driver.poll() is not None, 600)
                time.sleep(rng.uniform(0, 0.5))
                targets = [driver] if victim == "driver" else find_workers(log, victim)
                if targets and driver.poll() is None:
                    rng.choice(targets).send_signal(SIGNALS[how])
                    sent = how if victim == "driver" else None
                    hit.append(f"{victim} {how} in {'training' if cue == ' epoch ' else 'evaluation'}")
                    faults.pop(0)
            status = driver.wait(600)
            wait_until(lambda: not find_marked_processes(str(log)), 60)  # nothing is left running
        said = log.read_text()
        assert "Traceback" not in said and "SIGABRT" not in said and (sent or status == 0), said
        if status == 0:
            check_whole(out, trials, earlier)
            return hit
        assert sent == "killed" or "To go on: raybat tune" in said.rpartition("unofficial splits")[2], said
        stopped = raybat.status(out).run.trials.values()
        earlier = {trial.trial_id: trial.history for trial in stopped}
        hit += ["(with trials waiting)"] * any(trial.status == "waiting" for trial in stopped)


def main(searches=30, first=0):
    with tempfile.TemporaryDirectory() as name, start_mock_aws():
        folder, counts = Path(name), Counter()
        store = make_store(write_synthetic(folder / "drawn", 30, 2, kinds=("Blend",)), folder / "store")
        for seed in range(first, first + searches):
            out = Location.of(f"s3://bucket/run{seed}" if seed % 3 == 2 else folder / f"run{seed}")
            hit = one_search(store, out, folder / f"{seed}.log", seed)
            counts.update(hit)
            print(f"Search {seed}{' on S3' * out.remote} ended whole after: {', '.join(hit)}", flush=True)
    print(f"{searches} of {searches} searches ended whole: {dict(counts)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
