"""CT1 and CT2 as a competent researcher would first write them: fp32, eager, straight from the paper."""

from collections.abc import Callable
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raybat.config import Settings
from raybat.kernels.blur.definition import pixel_blur_definition as tap_loop
from raybat.methods.blurs import bounded_map
from raybat.methods.game import unit_rms
from raybat.methods.perturbations import kl_divergence
from raybat.models.generators import Generator


def unfolded(images: Tensor, inv_sigma: Tensor, size: int) -> Tensor:
    count, channels, height, width = images.shape
    offsets = (torch.arange(size, device=images.device) - size // 2) ** 2
    weights = (-(offsets[:, None] + offsets).view(1, -1, 1, 1) * inv_sigma**2 / 2).softmax(1)
    taps = F.unfold(F.pad(images, [size // 2] * 4, mode="reflect"), size).view(count, channels, -1, height, width)
    return (taps * weights[:, None]).sum(2)


def factored(images: Tensor, inv_sigma: Tensor, size: int) -> Tensor:
    """The form that raybat's kernels compute, in plain torch, for `torch.compile` to fuse."""
    radius, (height, width) = size // 2, images.shape[2:]
    padded = F.pad(images, [radius] * 4, mode="reflect")
    factors = [torch.exp(-(u * u) / 2 * inv_sigma**2) for u in range(1, radius + 1)]

    def along(taps: Callable[[int], Tensor]) -> Any:
        return taps(0) + sum(factor * (taps(-u) + taps(u)) for u, factor in enumerate(factors, 1))

    def row(u: int) -> Tensor:
        return along(lambda v: padded[..., radius + u : radius + u + height, radius + v : radius + v + width])

    return along(row) / (1 + 2 * sum(factors)) ** 2


def _block(*layers: nn.Module) -> list[nn.Module]:
    return [*layers, nn.InstanceNorm2d(getattr(layers[-1], "out_channels", 0)), nn.ReLU(inplace=True)]


class _Residual(nn.Sequential):
    def __init__(self) -> None:
        first, second = (_block(nn.ReflectionPad2d(1), nn.Conv2d(256, 256, 3)) for _ in range(2))
        super().__init__(*first, *second[:-1])

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def cyclegan() -> nn.Module:
    last = nn.Conv2d(64, 1, 7)
    for parameter in last.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(
        *_block(nn.ReflectionPad2d(3), nn.Conv2d(3, 64, 7)),
        *_block(nn.Conv2d(64, 128, 3, 2, 1)),
        *_block(nn.Conv2d(128, 256, 3, 2, 1)),
        *(_Residual() for _ in range(3)),
        *_block(nn.ConvTranspose2d(256, 128, 3, 2, 1, 1)),
        *_block(nn.ConvTranspose2d(128, 64, 3, 2, 1, 1)),
        nn.ReflectionPad2d(3),
        last,
    )


def detector(settings: Settings) -> nn.Module:
    """timm's model as it comes, behind the usual normalisation, with a head that starts small."""
    from torchvision.transforms import Normalize

    network = timm.create_model(settings.backbone, pretrained=settings.pretrained, num_classes=2)
    nn.init.normal_(network.get_classifier().weight, std=0.01)
    return nn.Sequential(Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]), network)


class Textbook:
    """A generator update and then a detector update, with VAT by one power iteration."""

    def __init__(self, settings: Settings, device: torch.device, blur: Callable[..., Tensor] = tap_loop) -> None:
        self.settings, self.blur, self.detector = settings, blur, detector(settings).to(device)
        pair = [cyclegan() if settings.generator == "cyclegan" else Generator("compact") for _ in range(2)]
        self.generators = nn.ModuleList(pair).to(device)
        self.detector_optimiser = torch.optim.RAdam(
            self.detector.parameters(), settings.lr, weight_decay=settings.weight_decay, decoupled_weight_decay=True
        )
        self.generator_optimiser = torch.optim.RAdam(self.generators.parameters(), settings.generator_lr)

    def blurred(self, real: Tensor, fake: Tensor) -> Tensor:
        raw = torch.cat([self.generators[0](real), self.generators[1](fake)])
        return self.blur(torch.cat([real, fake]), bounded_map(raw, self.settings), self.settings.kernel_size)

    def update(self, real: Tensor, fake: Tensor) -> None:
        f, settings, images = self.detector, self.settings, torch.cat([real, fake])
        labels = torch.arange(len(images), device=images.device) // len(real)

        self.generator_optimiser.zero_grad()
        (-F.cross_entropy(f(self.blurred(real, fake)), labels)).backward(inputs=list(self.generators.parameters()))
        self.generator_optimiser.step()

        self.detector_optimiser.zero_grad()
        with torch.no_grad():
            blurred = self.blurred(real, fake)
        F.cross_entropy(f(images), labels).backward()
        logits = f(blurred.requires_grad_(settings.method == "ct1"))
        F.cross_entropy(logits, labels).backward()
        if blurred.grad is not None:
            F.cross_entropy(
                f((blurred.detach() + settings.epsilon * blurred.grad.sign()).clamp(0, 1)), labels
            ).backward()
        else:

            def divergence(r: Tensor) -> Tensor:
                return kl_divergence(f((blurred + settings.xi * r.tanh()).clamp(0, 1)), logits)

            r = torch.empty_like(images).uniform_(-settings.epsilon, settings.epsilon).requires_grad_()
            divergence(settings.epsilon * unit_rms(torch.autograd.grad(divergence(r), r)[0])).backward()
        self.detector_optimiser.step()
