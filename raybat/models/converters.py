"""Converters. Each changes a backbone in place, and a saved model keeps the names of the backbone's weights."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torchvision.ops import StochasticDepth

from raybat.config import Settings
from raybat.models.lora import add_lora

Converter = Callable[[nn.Module], None]


def remove_dropout(backbone: nn.Module) -> None:
    """Dropout that differs between two passes would drown VAT's KL."""
    for module in backbone.modules():
        if isinstance(module, nn.Dropout | nn.Dropout1d | nn.Dropout2d | StochasticDepth):
            module.p = 0.0
        elif isinstance(module, DropPath):
            module.drop_prob = 0.0


def in_float32(layer: Any, x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return type(layer).forward(layer, x.float())


def keep_first_layer_in_float32(backbone: nn.Module) -> None:
    """Autocast would round the first layer's input to 8 bits, and an adversary's change with it."""
    if first := next((module for module in backbone.modules() if isinstance(module, nn.Conv2d | nn.Linear)), None):
        first.forward = MethodType(in_float32, first)  # type: ignore[method-assign]


def train_only_norms(backbone: nn.Module) -> None:
    for module in backbone.modules():
        is_norm = any("Norm" in kind.__name__ for kind in type(module).__mro__)
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(is_norm)


def silu_out_of_place(backbone: nn.Module) -> None:
    """SiLU's gradient needs its input, so autograd copies that before it is overwritten: one more pass over memory."""
    for module in backbone.modules():
        if isinstance(module, nn.SiLU):
            module.inplace = False


ALWAYS: list[Converter] = [remove_dropout, keep_first_layer_in_float32]


def training_converters(settings: Settings) -> list[Converter]:
    by_layers: dict[str, list[Converter]] = {
        "all": [],
        "norm": [train_only_norms],
        "lora": [partial(add_lora, rank=settings.lora_rank, seed=settings.seed)],
    }
    return by_layers[settings.train_layers]


def device_converters(device: torch.device) -> list[Converter]:
    if device.type != "cpu":
        return [silu_out_of_place]
    from raybat.kernels.cpu_layers import use_cpu_layers  # it loads Numba

    return [use_cpu_layers]
