"""A network of your own: raybat train --plugin examples/plugin_backbone.py --set backbone=three_convs"""

from typing import Any

from timm.models import register_model
from torch import nn


@register_model
def three_convs(**options: Any) -> nn.Module:
    """Any module from normalised images to features, [N, C] or [N, C, H, W]. raybat adds the head."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU()]
    return nn.Sequential(*layers)
