"""The detector: a backbone with a new two-logit head, which normalises its own input."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from raybat.config import Settings
from raybat.device import fork_rng, seed_rng
from raybat.errors import RaybatError, brief
from raybat.models.backbones import Architecture, build_backbone, new_backbone, plugins_behind
from raybat.models.converters import ALWAYS, Converter, device_converters, in_float32, training_converters
from raybat.models.lora import merged_state
from raybat.models.weights import load_whole

# timm would start a two-class EfficientNet head at 0.42, which learns much more slowly.
HEAD_STD = 0.01
HOW_TO_REPRODUCE = "Keep every tensor in a parameter or a buffer, and draw no random numbers in eval mode."


class Detector(nn.Module):
    """Maps RGB images in [0, 1], [N, 3, S, S], to the logits of real and fake, [N, 2]."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        architecture: Architecture,
        width: int,
        mean: Sequence[float],
        std: Sequence[float],
        unit_features: bool,
    ) -> None:
        super().__init__()
        self.backbone, self.architecture = backbone, architecture
        self.unit_features = unit_features
        self.head = nn.Linear(width, 2)
        self.register_buffer("mean", torch.tensor(mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(1, 3, 1, 1), persistent=False)

    def forward(self, images: Tensor, with_features: bool = False) -> Any:
        normalised = (images - self.mean).div_(self.std).contiguous(memory_format=torch.channels_last)
        features = _pooled(self.backbone(normalised)).float()
        if self.unit_features:
            features = F.normalize(features)
        logits = in_float32(self.head, features)
        return (logits, features) if with_features else logits

    def place(self, device: torch.device) -> "Detector":
        """Move it to the device that it will stay on, with the layers that suit that device."""
        for convert in device_converters(device):
            convert(self.backbone)
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _pooled(features: Any) -> Tensor:
    if not isinstance(features, Tensor) or features.ndim not in (2, 4):
        found = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise RuntimeError(f"it must return features, [N, C] or [N, C, H, W], and returns {found}")
    return features.mean((2, 3)) if features.ndim == 4 else features


def margin(logits: Tensor) -> Tensor:
    """z: the fake logit minus the real one."""
    return logits[:, 1] - logits[:, 0]


def _feature_count(backbone: nn.Module, name: str, image_size: int) -> int:
    """By trying it, which also refuses an image size that it cannot take."""
    modes = {module: module.training for module in backbone.modules()}
    try:
        with torch.no_grad():
            return _pooled(backbone.eval()(torch.zeros(1, 3, image_size, image_size))).shape[1]
    except Exception as error:  # a plugin's code may raise anything
        raise RaybatError(f"backbone={name} cannot take image_size={image_size}: {brief(error, 300)}") from None
    finally:
        for module, training in modes.items():
            module.training = training


def build_detector(
    backbone: nn.Module,
    architecture: Architecture,
    image_size: int,
    mean: Sequence[float],
    std: Sequence[float],
    unit_features: bool = False,
    converters: Sequence[Converter] = (),
) -> Detector:
    """The one way to a detector, for training and for a saved model alike."""
    width = _feature_count(backbone, architecture.name, image_size)
    for convert in (*ALWAYS, *converters):
        convert(backbone)
    return Detector(backbone, architecture, width, mean, std, unit_features)


def new_detector(settings: Settings, start: Detector | None = None) -> Detector:
    """The detector that training starts from, with the weights of `start` if there is one.

    It seeds torch, so the same settings give the same weights.
    """
    seed_rng(settings.seed)
    if start:
        backbone, architecture = _backbone_of(start, settings), start.architecture
        mean, std = start.mean.flatten().tolist(), start.std.flatten().tolist()
    else:
        pretrained = settings.pretrained and not settings.backbone_weights
        backbone, architecture = new_backbone(settings.backbone, settings.image_size, pretrained)
        if settings.backbone_weights:
            load_whole(backbone, settings.backbone_weights)
        published = getattr(backbone, "pretrained_cfg", {})
        mean, std = published.get("mean", IMAGENET_DEFAULT_MEAN), published.get("std", IMAGENET_DEFAULT_STD)
    converters = training_converters(settings)
    detector = build_detector(
        backbone, architecture, settings.image_size, mean, std, settings.unit_features, converters
    )
    seed_rng(settings.seed)  # whether or not the backbone was built just now
    nn.init.normal_(detector.head.weight, std=HEAD_STD)
    nn.init.zeros_(detector.head.bias)
    if start and start.unit_features == settings.unit_features:  # or else its head reads other features
        detector.head.load_state_dict(start.head.state_dict())
    return detector


def _backbone_of(start: Detector, settings: Settings) -> nn.Module:
    backbone = build_backbone(start.architecture, settings.image_size)
    try:
        backbone.load_state_dict(start.backbone.state_dict())
    except RuntimeError:
        raise RaybatError(
            f"Setting image_size={settings.image_size}: the weights of init_from need their own."
        ) from None
    return backbone


def check_backbone(settings: Settings, start: Detector | None = None) -> None:
    """Fetch the weights once, and refuse a backbone that cannot be built or run, before any trial starts."""
    with fork_rng():
        detector = new_detector(settings, start)
        if plugins_behind(detector.architecture):
            _check_reproduces(detector, settings)


@torch.no_grad()
def _check_reproduces(detector: Detector, settings: Settings) -> None:
    """Built again as a saved model is, under another seed, it must give the same features from the same weights."""
    seed_rng(settings.seed + 1)
    architecture, size = detector.architecture, settings.image_size
    mean, std = detector.mean.flatten().tolist(), detector.std.flatten().tolist()
    twin = build_detector(build_backbone(architecture, size), architecture, size, mean, std, settings.unit_features)
    fault = f"backbone={settings.backbone} could not be saved and loaded"
    try:
        twin.load_state_dict(merged_state(detector))
    except RuntimeError:
        raise RaybatError(f"{fault}: built again, with pretrained=False, it has other layers.") from None
    images = torch.rand(2, 3, size, size)
    first, second = (network.eval()(images, with_features=True)[1] for network in (detector, twin))
    if (first - second).norm() > 1e-4 * first.norm():
        raise RaybatError(f"{fault}: the same weights give other features. {HOW_TO_REPRODUCE}")
