"""Tune deepfake detectors by blur-adversarial training, and measure them on fakes that they never saw.

Most public names load on first use, so that `import raybat` needs neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raybat import methods as methods  # it registers the built-in methods
from raybat.config import Settings as Settings
from raybat.config.registry import Adversary as Adversary
from raybat.config.registry import BlurAdversary as BlurAdversary
from raybat.config.registry import LossTerm as LossTerm
from raybat.config.registry import Method as Method
from raybat.config.registry import Setting as Setting
from raybat.errors import RaybatError as RaybatError
from raybat.plugins import load_plugins as load_plugins
from raybat.plugins import register as register

if TYPE_CHECKING:
    from raybat.cluster.session import ray_session as ray_session
    from raybat.commands.api import compare as compare
    from raybat.commands.api import estimate as estimate
    from raybat.commands.api import evaluate as evaluate
    from raybat.commands.api import prepare as prepare
    from raybat.commands.api import train as train
    from raybat.commands.api import trainable as trainable
    from raybat.commands.api import tune as tune
    from raybat.commands.doctor import doctor as doctor
    from raybat.commands.status import status as status
    from raybat.data.audit import inspect as inspect
    from raybat.inference.onnx_export import export as export
    from raybat.inference.prediction import predict as predict
    from raybat.kernels.blur.operator import pixel_blur as pixel_blur
    from raybat.methods.step import AdversarialStep as AdversarialStep

_HOMES = {
    "pixel_blur": "kernels.blur.operator",
    **dict.fromkeys(["compare", "estimate", "evaluate", "prepare", "train", "trainable", "tune"], "commands.api"),
    "ray_session": "cluster.session",
    "inspect": "data.audit",
    "export": "inference.onnx_export",
    "predict": "inference.prediction",
    "AdversarialStep": "methods.step",
    "doctor": "commands.doctor",
    "status": "commands.status",
}
__all__ = ["Adversary", "BlurAdversary", "LossTerm", "Method", "RaybatError", "Setting", "Settings"]
__all__ += ["load_plugins", "register", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raybat' has no attribute '{name}'")
    return getattr(import_module(f"raybat.{_HOMES[name]}"), name)
