"""A loss term on the features: raybat train --plugin examples/plugin_loss.py --set compact_weight=0.3"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

import raybat


def compact(clean: Any, settings: raybat.Settings) -> Tensor:
    """Draw the real faces' features together, and leave the fakes free to differ."""
    real = F.normalize(clean.features).chunk(2)[0]
    return (real - real.mean(0)).square().sum(1).mean()


weight = raybat.Setting(
    "compact_weight", 0.1, "Weight of the reals' spread.", ge=0, search={"low": 0.01, "high": 1, "log": True}
)
raybat.register(raybat.LossTerm("compact", compact, weight=weight))
