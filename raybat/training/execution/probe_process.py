"""The disposable process that verifies and times one mode. A failed capture can leave a CUDA context unusable."""

import os
import signal
import sys
import threading
import time

import torch
from torch.profiler import ProfilerActivity, profile

from raybat.config import Settings
from raybat.device import claim_device, is_out_of_memory, synchronize_device
from raybat.errors import brief
from raybat.plugins import load_plugins
from raybat.training.execution.cuda_graph import EAGER_CALL_COUNT
from raybat.training.execution.mode import EAGER, ExecutionMode
from raybat.training.execution.probe import ProbeRequest, ProbeResult
from raybat.training.execution.verification import (
    StepInputs,
    find_numerical_mismatch,
    find_replay_hazard,
    make_step_inputs,
)
from raybat.training.step_runner import StepRunner

SETUP_STEP_COUNT = EAGER_CALL_COUNT + 1
TIMED_STEP_COUNT = 5
TIMED_ROUND_COUNT = 3


def _time_steps(runner: StepRunner, inputs: StepInputs, step_count: int) -> float:
    start_time = time.perf_counter()
    for _ in range(step_count):
        runner.run_step(*inputs)
    synchronize_device(runner.device)
    return time.perf_counter() - start_time


def _start_runner(
    settings: Settings, device: torch.device, mode: ExecutionMode, inputs: StepInputs
) -> tuple[StepRunner, float]:
    """Return a runner that has done its set-up steps, and the seconds that it took to get there."""
    start_time = time.perf_counter()
    runner = StepRunner(settings, device, mode)
    _time_steps(runner, inputs, SETUP_STEP_COUNT)
    return runner, time.perf_counter() - start_time


def _measure_kernel_seconds(runner: StepRunner, inputs: StepInputs) -> float:
    """Return 0 where the profiler has no access to the GPU."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        _time_steps(runner, inputs, 1)
    return sum(event.self_device_time_total for event in profiler.key_averages()) / 1e6


def measure_mode(settings: Settings, device: torch.device, mode: ExecutionMode) -> ProbeResult:
    on_gpu = device.type == "cuda"
    settings = settings.model_copy(update={"pretrained": False, "backbone_weights": ""})  # they launch the same kernels
    inputs = make_step_inputs(settings, 0)
    if on_gpu:
        inputs = inputs._replace(pixels=inputs.pixels.pin_memory())
    _start_runner(settings, device, EAGER, inputs)  # autotuning and Triton's builds cost every mode the same
    if mode.cuda_graph and (hazard := find_replay_hazard(settings, device)):
        return ProbeResult(rejection=hazard)
    first_setup_seconds = _start_runner(settings, device, mode, inputs)[1] if mode.compile else 0.0
    if mode != EAGER:
        for adversarial in (True, False) if settings.epochs_of_warmup else (True,):  # a warm-up has its own graph
            if mismatch := find_numerical_mismatch(settings, StepRunner(settings, device, mode), adversarial):
                return ProbeResult(rejection=mismatch)
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    runner, setup_seconds = _start_runner(settings, device, mode, inputs)
    step_seconds = min(_time_steps(runner, inputs, TIMED_STEP_COUNT) for _ in range(TIMED_ROUND_COUNT))
    step_seconds /= TIMED_STEP_COUNT
    kernel_seconds = _measure_kernel_seconds(runner, inputs) if on_gpu and not mode.cuda_graph else 0.0
    return ProbeResult(
        step_seconds=step_seconds,
        busy_seconds=min(kernel_seconds or step_seconds, step_seconds),
        process_setup_seconds=max(0.0, first_setup_seconds - setup_seconds),
        segment_setup_seconds=max(0.0, setup_seconds - SETUP_STEP_COUNT * step_seconds),
        memory_bytes=torch.cuda.max_memory_reserved(device) if on_gpu else 0,
        device_memory_bytes=torch.cuda.mem_get_info(device)[1] if on_gpu else 0,
    )


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # the parent never writes, so this returns only when its end of the pipe closes
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    request = ProbeRequest.model_validate_json(sys.argv[1])
    try:
        load_plugins(request.plugin_paths)
        device = torch.device(request.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        claim_device(request.thread_count, device.type == "cuda")
        result = measure_mode(Settings(**request.settings), device, request.mode)
    except Exception as error:  # the compiler, the driver and plugins share no base class
        is_transient = request.mode == EAGER or is_out_of_memory(error)
        result = ProbeResult(
            rejection=f"it raised {type(error).__name__}: {brief(error, 200)}", is_transient=is_transient
        )
    request.result_path.write_text(result.model_dump_json())
    os._exit(0)  # after a CUDA error, the destructors can crash or hang


if __name__ == "__main__":
    main()
