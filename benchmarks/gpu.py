"""Every GPU timing, with no network: python -m benchmarks.gpu [--baseline CHECKOUT] [PART ...]"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import torch

from benchmarks import blur, scoring, step
from benchmarks.fixtures import drawn_store
from benchmarks.timing import make_checkout_environment
from raybat.config import TRIALS
from raybat.search.record import Run
from raybat.terminal import table

PARTS = ("step", "blur", "scoring", "search")
SEARCH_CROP_COUNT = 3200  # about 1,900 are for training, which gives 60 steps an epoch
UTILIZATION_COMMAND = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]


def measure_search(checkout: Path, store: str, directory: Path) -> list[object]:
    """Run a default search, and time it from the command's start, with a cold probe cache, to its last epoch's end."""
    argv = [sys.executable, "jobs/tune_ct2.py", "--data", store, "--out", str(directory / "run")]
    argv += ["--robustness", "none", "--set", "pretrained=false"]
    environment = make_checkout_environment(checkout) | {"RAYBAT_CACHE": str(directory / "cache")}
    start_time, samples = time.time(), []
    with subprocess.Popen(argv, cwd=checkout, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            samples.append((time.time(), float(subprocess.check_output(UTILIZATION_COMMAND))))
            time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"The search of {checkout} failed.")
    run = Run(directory / "run")
    epochs = [epoch for trial in run.trials.values() for epoch in trial.history]
    first_epoch_time = min(epoch.started for epoch in epochs)
    end_time = os.path.getmtime(directory / "run/trials.parquet")
    utilization = fmean(percent for sample_time, percent in samples if first_epoch_time <= sample_time <= end_time)
    seconds = end_time - start_time
    return [
        checkout,
        len(epochs),
        run.info.concurrent,
        seconds,
        first_epoch_time - start_time,
        3600 * TRIALS / seconds,
        utilization,
    ]


def time_searches(baseline: Path | None) -> None:
    checkouts = [Path(__file__).parents[1], *([baseline] if baseline else [])]
    with tempfile.TemporaryDirectory() as directory:
        store = drawn_store(Path(directory), SEARCH_CROP_COUNT).place.uri
        rows = [
            measure_search(checkout, store, Path(directory, str(index))) for index, checkout in enumerate(checkouts)
        ]
    header = ["search", "epochs", "at once", "seconds", "of which start-up", "trials an hour", "GPU busy after it, %"]
    print(table(header, rows), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--baseline", type=Path, help="a checkout of 0.2.0, to time beside this one")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("There is no GPU. For the CPU's timings, run: python -m benchmarks")
    benchmarks = {
        "step": lambda: step.main(compiled=True, baseline=arguments.baseline),
        "blur": blur.main,
        "scoring": scoring.main,
        "search": lambda: time_searches(arguments.baseline),
    }
    for part in arguments.parts or PARTS:
        if part not in PARTS:
            parser.error(f"unknown part {part}")
        benchmarks[part]()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
