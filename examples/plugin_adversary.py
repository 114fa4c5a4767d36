"""An adversary that needs a gradient: raybat tune --plugin examples/plugin_adversary.py --set method=ct_tint"""

from typing import Any

from torch import Tensor

import raybat


def tint(anchor: Any, target: Any, settings: raybat.Settings) -> Tensor:
    """Shift each colour channel as a whole, the way that raises the loss."""
    direction = anchor.gradient.sum((2, 3), keepdim=True).sign()
    return (anchor.images + settings.tint_levels / 255 * direction).clamp(0, 1)


levels = raybat.Setting(
    "tint_levels", 4.0, "The shift of a channel.", unit="levels of 255", gt=0, le=64, search={"low": 1, "high": 16}
)
raybat.register(raybat.Adversary("tint", tint, gradient="loss", settings=[levels]))  # now method=tint works

# The same adversary after CT2's blur, in place of VAT.
raybat.register(raybat.Method("ct_tint", blur="two_generators", second="tint"))
