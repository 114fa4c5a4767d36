"""One training step in each execution mode, and what each optimization gives: python -m benchmarks.step"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.textbook import Textbook
from benchmarks.timing import DEVICE, in_turn, make_checkout_environment, show
from raybat import Settings, pixel_blur
from raybat.device import claim_device
from raybat.training.execution.mode import EAGER, ExecutionMode
from raybat.training.execution.verification import make_step_inputs
from raybat.training.step_runner import StepRunner

ON_GPU = DEVICE.type == "cuda"
BATCH_SIZE = 32 if ON_GPU else 8  # two CPU cores take about 20 s for a textbook step of 32
CALLS_PER_TIMING = 10 if ON_GPU else 1  # on a GPU, consecutive steps overlap their launches with the kernels
# Runs in a checkout of 0.2.0, and takes a number of steps for each line of its input.
BASELINE_SCRIPT = """
import sys, torch
from benchmarks import step
step.claim_device(torch.get_num_threads())
run_step = step.ours()
for line in sys.stdin:
    for _ in range(int(line)):
        run_step()
    if step.ON_GPU:
        torch.cuda.synchronize()
    print(flush=True)
"""


def repeat_step(run_step: Callable[[], object]) -> Callable[[], object]:
    return lambda: [run_step() for _ in range(CALLS_PER_TIMING)]


def make_step(mode: ExecutionMode = EAGER, **values: Any) -> Callable[[], object]:
    settings = Settings(pretrained=False, batch_size=BATCH_SIZE, **values)
    pixels = make_step_inputs(settings, 0).pixels
    runner = StepRunner(settings, DEVICE, mode)
    return repeat_step(partial(runner.run_step, pixels.pin_memory() if ON_GPU else pixels, 1.0, 0.02))


def make_textbook_step(
    channels_last: bool = False, generator: str = "cyclegan", method: str = "ct2", **blur: Any
) -> Callable[[], object]:
    trainer: Any = Textbook(Settings(pretrained=False, generator=generator, method=method), DEVICE, **blur)
    images = torch.rand(BATCH_SIZE, 3, 256, 256, device=DEVICE)
    if channels_last:
        images = images.contiguous(memory_format=torch.channels_last)
        trainer.detector.to(memory_format=torch.channels_last)
        trainer.generators.to(memory_format=torch.channels_last)

    def run_step() -> None:  # raybat disables TF32, which must not slow the baseline
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
            trainer.update(*images.chunk(2))

    return repeat_step(run_step)


@contextmanager
def start_baseline_step(checkout: Path) -> Iterator[Callable[[], object]]:
    argv, environment = [sys.executable, "-c", BASELINE_SCRIPT], make_checkout_environment(checkout)
    with subprocess.Popen(
        argv, cwd=checkout, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:

        def run_steps() -> None:
            assert process.stdin and process.stdout
            os.write(process.stdin.fileno(), f"{CALLS_PER_TIMING}\n".encode())
            if not process.stdout.readline():
                raise SystemExit(f"The step of {checkout} failed.")

        yield run_steps


def make_ablation_steps() -> dict[str, Callable[[], object]]:
    steps = {
        "textbook with compact": make_textbook_step(generator="compact"),
        "textbook with the fused blur": make_textbook_step(blur=pixel_blur),
        "textbook with channels-last": make_textbook_step(channels_last=True),
        "raybat with iterated VAT": make_step(vat_steps=1),
    }
    with patch("raybat.kernels.cpu_layers.use_cpu_layers"):
        steps["raybat with timm's own layers"] = make_step()
    return steps


def main(levers: bool = False, compiled: bool = False, baseline: Path | None = None) -> None:
    claim_device(torch.get_num_threads())  # the allocator's setting helps both sides
    default_mode = ExecutionMode(cuda_graph=ON_GPU)
    for method in ("ct2", "ct1"):
        with ExitStack() as stack:
            steps = {"raybat": make_step(default_mode, method=method), "textbook": make_textbook_step(method=method)}
            steps["raybat with cyclegan"] = make_step(default_mode, method=method, generator="cyclegan")
            if method == "ct2":
                steps["raybat, plain"] = make_step(default_mode, method="plain")
                if ON_GPU:
                    steps["raybat, eager"] = make_step()
                if compiled:
                    steps["raybat, compiled"] = make_step(default_mode._replace(compile=True))
                if baseline:
                    steps["raybat 0.2.0"] = stack.enter_context(start_baseline_step(baseline))
                if levers:
                    steps |= make_ablation_steps()
            title = f"{CALLS_PER_TIMING} × {method} step ({default_mode}), EfficientNet-B0, {BATCH_SIZE} × 256 px"
            show(title, in_turn(steps, rounds=3, warm_ups=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--levers", action="store_true", help="also time each optimization alone")
    parser.add_argument("--compile", action="store_true", dest="compiled")
    parser.add_argument("--baseline", type=Path, help="a checkout of 0.2.0")
    main(**vars(parser.parse_args()))
