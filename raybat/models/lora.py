"""LoRA (Hu et al., 2021): each linear layer's weight is frozen, and a low-rank change of it trains."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from raybat.errors import RaybatError


class _LowRankChange(nn.Module):
    """W + up · down. It changes the weight itself, since some of timm's blocks read it and never call the layer."""

    def __init__(self, layer: nn.Linear, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(rank, layer.in_features, generator=generator) / layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.up @ self.down


def add_lora(backbone: nn.Module, rank: int, seed: int) -> None:
    layers = [module for module in backbone.modules() if isinstance(module, nn.Linear)]
    if not layers:
        raise RaybatError("Setting train_layers=lora: the backbone has no linear layers. Use a transformer, or norm.")
    backbone.requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for layer in layers:
        parametrize.register_parametrization(layer, "weight", _LowRankChange(layer, rank, generator))


@torch.no_grad()
def merged_state(network: nn.Module) -> dict[str, Tensor]:
    """The state of the same network without LoRA, which computes the same."""
    state = network.state_dict()
    for name, module in network.named_modules():
        if isinstance(module, _LowRankChange):
            layer = name.rpartition(".parametrizations.")[0]
            state = {key: value for key, value in state.items() if not key.startswith(f"{layer}.parametrizations.")}
            state[f"{layer}.weight"] = network.get_submodule(layer).weight
    return state
