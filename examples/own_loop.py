"""`pixel_blur`, and a CT2 step, inside your own PyTorch loop."""

import torch
from torch import nn

from raybat import AdversarialStep, Settings, pixel_blur

torch.manual_seed(0)

# The operator alone: sharp on the left, and a sigma of 3 px on the right.
images = torch.rand(2, 3, 32, 32)
inv_sigma = torch.linspace(10, 1 / 3, 32).expand(2, 1, 32, 32).clone().requires_grad_()
pixel_blur(images, inv_sigma, kernel_size=9).var().backward()

# Any network from RGB in [0, 1] to the two logits of real and fake.
detector = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
)
step = AdversarialStep(detector, Settings(method="ct2", kernel_size=5))
optimiser = torch.optim.Adam(
    [{"params": detector.parameters(), "lr": 2e-2}, {"params": step.generators.parameters(), "maximize": True}]
)
for number in range(40):
    real, fake = torch.rand(4, 3, 32, 32), 0.7 * torch.rand(4, 3, 32, 32)  # your batches, equally many of each
    losses = step(real, fake)  # adds the gradients of both players
    optimiser.step()
    optimiser.zero_grad()
    if number % 13 == 0:
        print({name: round(value.item(), 3) for name, value in losses.items()})
