"""Runs `probe_process` for one mode, and caches its result for the GPU model, the software and the step shape."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from pydantic import BaseModel, ValidationError

from raybat.config import Settings
from raybat.config.registry import declared_settings
from raybat.errors import brief
from raybat.installation import get_installation, get_package_version
from raybat.plugins import loaded_plugins
from raybat.storage import Location, cache_folder
from raybat.training.execution.mode import ExecutionMode

PROBE_COMMAND = [sys.executable, "-m", "raybat.training.execution.probe_process"]
TIMEOUT_SECONDS = 300.0
COMPILE_TIMEOUT_SECONDS = 1800.0
# With the method's own settings, these decide which kernels a step launches.
STEP_SHAPE_KEYS = (
    *("method", "backbone", "image_size", "batch_size", "train_layers", "lora_rank", "unit_features"),
    *("optimiser", "precision"),
)
_DRIVER_VERSION_FILE = Path("/proc/driver/nvidia/version")


class ProbeRequest(BaseModel):
    settings: dict[str, Any]  # with one rank's batch size; they can be validated only once the plugins are loaded
    mode: ExecutionMode
    device: str
    thread_count: int
    plugin_paths: list[str]
    result_path: Path


class ProbeResult(BaseModel):
    rejection: str = ""  # why the mode must not be used; empty if it is verified
    is_transient: bool = False  # the rejection may be due to other processes, so it is not cached
    step_seconds: float = 0.0
    busy_seconds: float = 0.0  # the part of a step in which the device runs kernels
    process_setup_seconds: float = 0.0  # compilation, once for each worker
    segment_setup_seconds: float = 0.0  # building the trainer and capturing, whenever a trial starts or resumes
    memory_bytes: int = 0
    device_memory_bytes: int = 0
    probe_seconds: float = 0.0


def get_step_shape(settings: Settings) -> dict[str, object]:
    """Return the settings that decide a step's kernels. A float only scales a kernel's result, unless it is 0."""
    shape = {key: getattr(settings, key) for key in STEP_SHAPE_KEYS}
    shape["has_warmup"] = settings.epochs_of_warmup > 0
    for key in declared_settings(settings.method).keys() - {"kernel_size"}:  # an argument of the same blur kernel
        value = getattr(settings, key)
        shape[key] = value != 0 if isinstance(value, float) else value
    return shape


def compute_probe_key(settings: Settings, device: torch.device) -> str:
    content: dict[str, object] = {
        "step_shape": get_step_shape(settings),
        "plugins": [plugin.sha256 for plugin in loaded_plugins()],
        "packages": [get_installation().versions, torch.__version__, get_package_version("triton")],
        "has_compiler": bool(shutil.which("cc")),
        "device": "cpu",
    }
    if device.type == "cuda":
        content["device"] = torch.cuda.get_device_name(device)
        content["cudnn"] = torch.backends.cudnn.version()
        content["driver"] = _DRIVER_VERSION_FILE.read_text() if _DRIVER_VERSION_FILE.exists() else ""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:20]


class Prober:
    """Probes the modes of one step shape on one device."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._settings, self._device = settings, device
        self._key = compute_probe_key(settings, device)

    def _get_cache_path(self, mode: ExecutionMode) -> Path:
        return cache_folder() / "probes" / f"{self._key}-{mode}.json"

    def read_cached_result(self, mode: ExecutionMode) -> ProbeResult | None:
        try:
            return ProbeResult.model_validate_json(self._get_cache_path(mode).read_bytes())
        except OSError, ValidationError:
            return None

    def probe(self, mode: ExecutionMode, extra_timeout_seconds: float = 0.0) -> ProbeResult:
        """Return the cached result, or run the probe. A node runs one probe at a time, so that timings are valid."""
        if result := self.read_cached_result(mode):
            return result
        cache_path = self._get_cache_path(mode)
        with ExitStack() as stack:
            with suppress(OSError):  # a read-only cache only costs another probe in the next run
                cache_path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(cache_path.with_name("probes.lock")))
            if result := self.read_cached_result(mode):
                return result
            timeout = extra_timeout_seconds + (COMPILE_TIMEOUT_SECONDS if mode.compile else TIMEOUT_SECONDS)
            result = self._run_probe(mode, timeout)
            if not result.is_transient:
                with suppress(OSError):
                    Location.of(cache_path).write_json(result.model_dump())
        return result

    def _run_probe(self, mode: ExecutionMode, timeout: float) -> ProbeResult:
        start_time = time.monotonic()
        with tempfile.TemporaryDirectory() as directory:
            request = ProbeRequest(
                settings=self._settings.model_dump(mode="json"),
                mode=mode,
                device=str(self._device),
                thread_count=torch.get_num_threads(),
                plugin_paths=[plugin.path for plugin in loaded_plugins()],
                result_path=Path(directory, "result.json"),
            )
            log_path = Path(directory, "output.log")
            exit_code = _run_process([*PROBE_COMMAND, request.model_dump_json()], log_path, timeout)
            if exit_code == 0 and request.result_path.exists():
                result = ProbeResult.model_validate_json(request.result_path.read_bytes())
            elif exit_code is None:
                result = ProbeResult(rejection=f"it did not finish in {timeout:.0f} s")
            elif exit_code < 0:
                is_external = -exit_code in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
                result = ProbeResult(rejection=f"it was killed by signal {-exit_code}", is_transient=is_external)
            else:
                last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
                result = ProbeResult(rejection=f"it exited with status {exit_code}: {brief(last_line, 200)}")
        result.probe_seconds = time.monotonic() - start_time
        return result


def _run_process(argv: list[str], log_path: Path, timeout: float) -> int | None:
    """Return the exit code, or None at the timeout. The process exits when its stdin closes, as when this one dies."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with (
        log_path.open("wb") as log,
        subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, process_group=0
        ) as child,
    ):
        try:
            return child.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)  # the group includes the compiler's worker processes
