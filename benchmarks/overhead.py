"""A search's time outside steps and validation forward passes: python -m benchmarks.overhead STORE CHECKOUT...

The network is tiny, so that everything else dominates. Each worker's time counts from the first step of its second
epoch, which leaves out start-up, to its last forward pass. The checkouts run in turn.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.timing import make_checkout_environment

SETTINGS = {"backbone": "test_efficientnet", "pretrained": False, "image_size": 32, "batch_size": 32, "epochs": 9}
PLUGIN_PATH = Path(__file__).with_name("overhead_plugin.py")


def measure_worker(intervals: pd.DataFrame) -> pd.Series:
    is_step = intervals.kind == "step"
    has_validated = (~is_step).cummax()
    intervals = intervals[(is_step & has_validated).cummax()]
    seconds = (intervals.end - intervals.start).groupby(intervals.kind).sum()
    seconds["other"] = intervals.end.max() - intervals.start.min() - seconds.sum()
    return seconds


def measure_search(checkout: Path, store: Path, options: list[str]) -> pd.Series:
    with tempfile.TemporaryDirectory() as directory:
        log_path, run_directory = Path(directory, "intervals.csv"), Path(directory, "run")
        argv = [sys.executable, "-m", "raybat", "tune", "--data", store, "--out", run_directory]
        argv += ["--plugin", PLUGIN_PATH, "--trials", "12", "--top-k", "1", "--robustness", "none"]
        argv += [f"--set={key}={value}" for key, value in SETTINGS.items()]
        environment = make_checkout_environment(checkout) | {"RAYBAT_INTERVAL_LOG": str(log_path)}
        subprocess.run(list(map(str, argv + options)), cwd=checkout, env=environment, check=True, capture_output=True)
        intervals = pd.read_csv(log_path, names=["kind", "pid", "start", "end"])
        epoch_count = pd.read_parquet(run_directory / "trials.parquet").epochs.sum()
    seconds = pd.DataFrame([measure_worker(worker) for _, worker in intervals.groupby("pid")]).sum()
    seconds["epochs"] = epoch_count - intervals.pid.nunique()
    seconds["other per epoch"] = seconds["other"] / seconds["epochs"]
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options are passed to raybat tune.")
    parser.add_argument("store", type=Path)
    parser.add_argument("checkouts", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, options = parser.parse_known_args()
    rows = [
        measure_search(checkout.absolute(), arguments.store.absolute(), options).rename(str(checkout))
        for _ in range(arguments.rounds)
        for checkout in arguments.checkouts
    ]
    print(pd.DataFrame(rows).sort_index().round(3).to_string())


if __name__ == "__main__":
    main()
