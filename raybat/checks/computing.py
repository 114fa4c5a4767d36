"""Checks of what a device computes: the blur's kernel, a step in mixed precision, and an all-reduce."""

import copy
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from raybat.checks.findings import FAILED, OK, WARNING, Finding
from raybat.checks.machine import INSTALL_COMPILER
from raybat.config import Settings, make_settings
from raybat.device import disable_tf32, fork_rng, resolve_autocast_dtype, seed_rng
from raybat.kernels.blur.choice import kernel_fault
from raybat.methods.step import AdversarialStep
from raybat.models.detector import new_detector
from raybat.storage import cache_folder
from raybat.training.execution.selection import Workload, plan_execution

LOSS_SCALE = 1024.0
LOSS_TOLERANCE, LEAST_COSINE = 0.05, 0.9
MEETING_SECONDS = 30
DEFAULT_WORKLOAD = Workload(step_count=5000, segment_count=35)  # a default search on about 1,500 training crops


def kernel(device: torch.device) -> Finding:
    if not (fault := kernel_fault(device.type, device)):
        return Finding(OK, "the blur and its gradients match the definition")
    if device.type == "cpu":
        return Finding(FAILED, fault, "Install numba again, and delete the __pycache__ folders in raybat/kernels.")
    remedy = f"Training goes on with the slower blur in plain torch. {INSTALL_COMPILER} Triton may not support a T4."
    return Finding(WARNING, fault, remedy)


def _step(detector: nn.Module, settings: Settings, images: Tensor, dtype: torch.dtype) -> tuple[float, Tensor]:
    """The sum of the losses, and the detector's gradient."""
    seed_rng(settings.seed, images.device)
    detector = copy.deepcopy(detector)
    metrics = AdversarialStep(detector, settings, dtype, lambda loss: LOSS_SCALE * loss)(*images)
    loss = sum(float(value) for name, value in metrics.items() if name.startswith("loss/"))
    return loss, torch.cat([weight.grad.flatten() for weight in detector.parameters() if weight.grad is not None])


def mixed_precision(device: torch.device) -> Finding:
    """One step of the default method on a small EfficientNet. A CPU trains in float32, and is tried in bfloat16."""
    dtype = resolve_autocast_dtype("auto" if device.type == "cuda" else "bf16", device)
    settings = make_settings({"preset": "demo"})
    with fork_rng(device), disable_tf32():
        detector = new_detector(settings).to(device).train()  # the CPU's own layers would take a minute to compile
        images = F.interpolate(torch.rand(16, 3, 6, 6), settings.image_size, mode="bilinear").unflatten(0, (2, -1))
        (exact, direction), (loss, gradient) = (
            _step(detector, settings, images.to(device), one) for one in (torch.float32, dtype)
        )
    error, cosine = abs(loss / exact - 1), float(F.cosine_similarity(gradient, direction, 0))
    name = str(dtype).removeprefix("torch.")
    detail = f"{name} against float32: loss off by {error:.2%}, gradient's cosine {cosine:.3f}"
    if error < LOSS_TOLERANCE and cosine > LEAST_COSINE:
        return Finding(OK, detail)
    return Finding(FAILED, detail, "Set precision=fp32. If that diverges too, replace the GPU or its driver.")


def check_execution_mode(device: torch.device) -> Finding:
    """Probe the default step, or read its cached result. A later search on this node reuses it."""
    plan = plan_execution(Settings(), device, 1, DEFAULT_WORKLOAD)
    if any(result.rejection for result in plan.results.values()):
        remedy = f"Training continues in a slower mode. To probe again, delete {cache_folder() / 'probes'}."
        return Finding(WARNING, str(plan), remedy)
    return Finding(OK, str(plan))


def all_reduce(address: str, rank: int, count: int, device: torch.device) -> Finding:
    """Join a process group at `address`, as DDP's workers do, and add up 4 MB."""
    if dist.is_initialized():
        return Finding(WARNING, "this process is in a process group already", "Run raybat doctor by itself.")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, address, timedelta(seconds=MEETING_SECONDS), count, rank)
    try:
        values = torch.full((2**20,), rank + 1.0, device=device)
        dist.all_reduce(values)
        if not (values == count * (count + 1) / 2).all():
            raise ArithmeticError("the sum is wrong")
    finally:
        dist.destroy_process_group()
    return Finding(OK, f"{backend}, rank {rank + 1} of {count}")
