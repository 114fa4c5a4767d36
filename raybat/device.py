"""The device, precision and random state of a process, and copies between the device and the host."""

import ctypes
import platform
import re
import subprocess
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import cv2
import torch
from torch import Tensor

from raybat.errors import RaybatError, brief

CPU = torch.device("cpu")
MIN_DRIVER_VERSIONS = {"12": 525, "13": 580}  # by CUDA's major release
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_OUT_OF_MEMORY_PATTERN = re.compile("can't allocate memory|out of memory|ALLOC_FAILED")


def keep_freed_memory() -> None:
    """Stop glibc from unmapping large freed blocks, which makes each step page-fault all its activations."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def get_default_device() -> torch.device:
    """Return the current GPU, or the CPU if CUDA is unavailable. This has no side effects."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else CPU


def _try_gpu() -> None:
    """`is_available` is true also for a GPU that this torch has no code for, or whose cuDNN does not load."""
    torch.cuda.init()
    ones = torch.ones(1, 1, 4, 4, device="cuda")
    (torch.conv2d(ones, ones) @ ones[..., :1, :]).sum().item()


def diagnose_gpu() -> str:
    """Return the reason why this process cannot use a GPU, with a remedy, or an empty string if it can."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA. Install its CUDA build."
    try:
        with warnings.catch_warnings(action="ignore"):
            _try_gpu()
    except (RuntimeError, AssertionError) as error:
        if is_out_of_memory(error):
            return "its memory is full. End the processes that nvidia-smi lists."
        cuda = torch.version.cuda or ""
        driver = MIN_DRIVER_VERSIONS.get(cuda.partition(".")[0])
        needs = f"needs NVIDIA's driver {driver} or later" if driver else "needs a driver for it"
        return (
            f"{brief(error, 200).rstrip('.')}. This torch is built for CUDA {cuda}, and {needs}. Check nvidia-smi, and "
            "that the container or the job was given the GPU."
        )
    return ""


def has_exclusive_gpu() -> bool:
    """Whether a local GPU admits only one process, or that is unknown. torch does not report the compute mode."""
    try:
        modes = subprocess.check_output(["nvidia-smi", "--query-gpu=compute_mode", "--format=csv,noheader"], text=True)
    except OSError, subprocess.CalledProcessError:
        return True
    return set(modes.split()) != {"Default"}


def claim_device(threads: int, gpu: bool | None = None) -> torch.device:
    """Configure the threads, the allocator and the GPU of a process that runs only raybat's code.

    Args:
        threads: torch's intra-op thread count.
        gpu: whether the process was assigned a GPU. None uses one if it is available.

    Raises:
        RaybatError: if it cannot use its GPU. On the CPU a trial would take days, while the GPU is paid for.
    """
    torch.set_num_threads(threads)
    cv2.setNumThreads(1)  # crops are small, and are already spread over threads or processes
    if not (torch.cuda.is_available() if gpu is None else gpu):  # Ray hides no GPU from a worker that asked for none
        keep_freed_memory()
        return CPU
    if problem := diagnose_gpu():
        raise RaybatError(f"A worker on {platform.node()} was given a GPU and cannot use it: {problem}")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # it would round the pixels that the first layer reads in float32
    return torch.device("cuda", torch.cuda.current_device())


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Run convolutions and matrix products in full float32, and restore the caller's flags afterwards."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        try:
            allowed, precision = backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
        except RuntimeError:  # torch has two sets of flags, and refuses the older once the newer has been used
            for kind in (backends.cudnn.conv, backends.cuda.matmul):
                stack.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
                kind.fp32_precision = "ieee"
        else:
            stack.callback(setattr, backends.cudnn, "allow_tf32", allowed)
            backends.cudnn.allow_tf32 = False
            if precision != "highest":
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        yield


def is_out_of_memory(error: BaseException) -> bool:
    """Only the CUDA allocator has an exception class. The CPU allocator, the driver and cuDNN raise RuntimeError."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


@contextmanager
def translate_scoring_memory_errors() -> Iterator[None]:
    """Raise RaybatError for an out-of-memory error, which scoring lets through only at a batch size of 1."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RaybatError(
            f"Scoring is out of memory on {platform.node()}, even one crop at a time. End other processes on its "
            "device, or score fewer models at once, or leave the attacks out of --robustness."
        ) from None


def fork_rng(device: torch.device = CPU) -> AbstractContextManager[None]:
    """Restore the random state of the CPU and of `device` when the block exits."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")


def seed_rng(seed: int, device: torch.device = CPU) -> None:
    """Seed only the generators that `fork_rng` restores. torch.manual_seed would seed every GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def resolve_autocast_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype that the networks compute in. float32 means no autocast."""
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "auto":
        precision = "fp32" if device.type != "cuda" else "bf16" if has_bf16 else "fp16"
    if precision == "bf16" and not has_bf16:
        raise RaybatError(f"Setting precision=bf16: the {torch.cuda.get_device_name(device)} lacks it. Use auto.")
    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class StreamMarker:
    """A position in the device's stream, which any thread can wait for. On the CPU, there is nothing to wait for."""

    def __init__(self, device: torch.device) -> None:
        # A blocking event sleeps in `synchronize`. The default one spins, and takes a core from the data loader.
        self._event = torch.cuda.Event(blocking=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()


def copy_to_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Start copying without blocking. The copies are valid once a StreamMarker created after this call is reached."""
    return {name: tensor.detach().to(CPU, non_blocking=True, copy=True) for name, tensor in tensors.items()}
