"""Time several things in turn, so that a slow spell of the machine falls on all of them alike."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from raybat.terminal import table

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Timing(NamedTuple):
    median: float
    least: float
    most: float

    def __str__(self) -> str:
        return f"{1000 * self.median:.1f} ({1000 * self.least:.1f} to {1000 * self.most:.1f})"


def _seconds(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def in_turn(calls: Mapping[str, Callable[[], object]], rounds: int = 5, warm_ups: int = 2) -> dict[str, Timing]:
    """Seconds for one call. A fast call is repeated within a round, to last about 50 ms."""
    repeats = {}
    for name, call in calls.items():
        repeats[name] = max(1, int(0.05 / min(_seconds(call, 1) for _ in range(warm_ups))))
    times = [{name: _seconds(call, repeats[name]) for name, call in calls.items()} for _ in range(rounds)]
    return {name: Timing(*(f([one[name] for one in times]) for f in (statistics.median, min, max))) for name in calls}


def show(title: str, timings: Mapping[str, Timing], against: str = "raybat") -> None:
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    rows = [[name, timing, f"{timing.median / timings[against].median:.2f}"] for name, timing in timings.items()]
    print(f"\n{title} ({hardware})\n{table(['', 'ms: median (range)', f'time against {against}'], rows)}", flush=True)


def make_checkout_environment(checkout: Path) -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(checkout.absolute()), os.environ.get("PYTHONPATH", "")])}


def command(words: Sequence[object]) -> tuple[float, float]:
    """A command's seconds, and the peak of its processes' summed private memory in MB (not mapped files)."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while True:
        with suppress(psutil.Error):
            usages = [one.memory_info() for one in (process, *process.children(recursive=True))]
            peak = max(peak, sum(usage.rss - usage.shared for usage in usages))
        with suppress(psutil.TimeoutExpired):
            if process.wait(0.2):
                raise SystemExit(f"Failed: {' '.join(map(str, words))}")
            return time.perf_counter() - start, peak / 2**20
