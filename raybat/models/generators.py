"""Networks that draw a blur map for an image: [N, 3, H, W] in [0, 1] to an unbounded [N, 1, H, W]."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _InstanceNorm(nn.Module):
    """Instance norm that keeps the channels-last layout, which nn.InstanceNorm2d copies out of."""

    def forward(self, x: Tensor) -> Tensor:
        return F.group_norm(x, x.shape[1])


def _stage(*layers: nn.Module) -> list[nn.Module]:
    return [*layers, _InstanceNorm(), nn.ReLU(inplace=True)]


def _conv(inputs: int, outputs: int, size: int = 3, stride: int = 1, padding: str = "zeros") -> nn.Conv2d:
    # No bias: the norm that follows would take it out again.
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False, padding_mode=padding)  # type: ignore[arg-type]


class _Residual(nn.Module):
    def __init__(self, channels: int, padding: str) -> None:
        super().__init__()
        first, second = (_conv(channels, channels, padding=padding) for _ in range(2))
        self.body = nn.Sequential(*_stage(first), second, _InstanceNorm())

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


class _ToOneChannel(nn.Conv2d):
    """A padded 7×7 convolution to one channel, as a 1×1 convolution to 49 channels that are shifted and added.

    It is the same function. Convolution libraries vectorise over output channels, and waste most lanes on just one.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(channels, 1, 7)

    def forward(self, x: Tensor) -> Tensor:
        taps = F.conv2d(x, self.weight[0].flip(1, 2).flatten(1).T[:, :, None, None])
        taps = F.pad(taps.float().contiguous(), [3] * 4, mode="reflect")
        assert self.bias is not None
        return F.fold(taps.flatten(2), x.shape[2:], 7, padding=6) + self.bias


def _at_a_quarter() -> list[nn.Module]:
    return [
        *_stage(nn.PixelUnshuffle(2), _conv(12, 16)),
        *_stage(_conv(16, 32, stride=2)),
        *(_Residual(32, "zeros") for _ in range(2)),
    ]


def _smooth() -> list[nn.Module]:
    """Neighbouring pixels get nearly the same sigma, so the blur can take a texture away but cannot draw one."""
    return [*_at_a_quarter(), nn.Conv2d(32, 1, 3, padding=1), nn.Upsample(scale_factor=4, mode="bilinear")]


def _compact() -> list[nn.Module]:
    return [*_at_a_quarter(), nn.Conv2d(32, 16, 3, padding=1), nn.PixelShuffle(4)]


def _cyclegan() -> list[nn.Module]:
    return [
        *_stage(_conv(3, 64, 7, padding="reflect")),
        *_stage(_conv(64, 128, stride=2)),
        *_stage(_conv(128, 256, stride=2)),
        *(_Residual(256, "reflect") for _ in range(3)),
        *_stage(nn.ConvTranspose2d(256, 128, 3, 2, 1, 1, bias=False)),
        *_stage(nn.ConvTranspose2d(128, 64, 3, 2, 1, 1, bias=False)),
        _ToOneChannel(64),
    ]


class Generator(nn.Module):
    """Its last layer starts at zero, so that training starts from a uniform blur."""

    def __init__(self, architecture: str) -> None:
        super().__init__()
        self.layers = nn.Sequential(*{"smooth": _smooth, "compact": _compact, "cyclegan": _cyclegan}[architecture]())
        for parameter in [layer for layer in self.layers if isinstance(layer, nn.Conv2d)][-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        x = 2 * images - 1
        if height % 4 or width % 4:  # all architectures work at a quarter of the size
            x = F.pad(x, [0, -width % 4, 0, -height % 4], mode="replicate")
        return self.layers(x.contiguous(memory_format=torch.channels_last))[..., :height, :width].float()


class Generators(nn.Module):
    """One or two generators. Of two, the first serves a batch's real half and the second its fake half."""

    def __init__(self, architecture: str, count: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(Generator(architecture) for _ in range(count))

    def forward(self, images: Tensor) -> Tensor:
        parts = images.chunk(len(self.members))
        return torch.cat([member(part) for member, part in zip(self.members, parts, strict=True)])
