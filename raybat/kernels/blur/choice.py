"""Which kernels a device gets. Triton builds its own at their first launch, with a C compiler and Python's headers."""

import logging
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from raybat.errors import brief
from raybat.kernels.blur import fallback

log = logging.getLogger(__name__)

PROBE_SHAPE, PROBE_RADIUS = (2, 3, 19, 45), 4  # over several tiles, with ragged edges
PROBE_TOLERANCE = 1e-3


def _probe(kernels: Any, device: torch.device) -> list[Tensor]:
    """The result of each kernel. It draws no random numbers, since it runs within a step."""
    ramp = torch.arange(torch.Size(PROBE_SHAPE).numel(), dtype=torch.float32, device=device).view(PROBE_SHAPE)
    images, grad, inv_sigma = ramp.sin().abs(), (3 * ramp).cos(), 1 + (7 * ramp[:, :1]).sin()
    out, slope, for_images, for_map = map(torch.zeros_like, (images, images, images, inv_sigma))
    kernels.forward(images, inv_sigma, PROBE_RADIUS, out, slope)
    kernels.image_gradient(grad, inv_sigma, PROBE_RADIUS, for_images)
    kernels.map_gradient(grad, slope, inv_sigma, for_map)
    return [out, for_images, for_map]


@cache
def kernel_fault(name: str, device: torch.device) -> str:
    """Why the kernels of this module cannot be used on this device. Empty if they give the definition's results."""
    try:
        found = _probe(import_module(f"raybat.kernels.blur.{name}"), device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, its compiler and the driver share no base class
        return f"{type(error).__name__}: {brief(error, 300)}"
    pairs = zip(found, _probe(fallback, device), strict=True)
    alike = all(torch.allclose(ours, exact, PROBE_TOLERANCE, PROBE_TOLERANCE) for ours, exact in pairs)
    return "" if alike else "its results differ from the definition's"


@cache
def gpu_kernels(device: torch.device) -> Any:
    if fault := kernel_fault("cuda", device):
        log.warning("The blur runs in plain torch, which is slower, since Triton's kernel failed: %s", fault)
        return fallback
    return import_module("raybat.kernels.blur.cuda")


def kernels_for(device: torch.device) -> Any:
    return import_module("raybat.kernels.blur.cpu") if device.type == "cpu" else gpu_kernels(device)
