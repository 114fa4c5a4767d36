"""Peak memory of training and scoring on a simulated GPU: PYTHONPATH=tests python -m support.simulated_gpu.memory"""

import gc
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from raybat.config import make_settings
from raybat.evaluation.scoring import Scorer, compute_margins
from raybat.terminal import table
from raybat.training.trainer import Trainer, build_trainer
from support.simulated_gpu.device import CUDA, Gpu, simulated_gpu

CASES: list[dict[str, Any]] = [
    {},
    {"method": "plain"},
    {"precision": "fp32"},
    {"preset": "paper"},
    {"backbone": "efficientnet_b4"},
    {"preset": "foundation"},
    {"preset": "foundation", "train_layers": "lora"},
]


def update(trainer: Trainer, adversarial: bool = True) -> dict[str, torch.Tensor]:
    settings = trainer.step.settings
    side = settings.image_size
    real, fake = torch.empty(2, settings.batch_size // 2, side, side, 3, device=CUDA).movedim(-1, -3)
    trainer.set_schedule(1.0, 0.1)
    return trainer.train_step(real, fake, adversarial)


def peak_gibibytes(gpu: Gpu, case: Mapping[str, Any]) -> list[float]:
    """Of a step once the optimiser has its state, and of scoring a full batch with and without an attack."""
    gc.collect()
    before, settings, peaks = gpu.used, make_settings({"pretrained": False, **case}), []
    trainer = build_trainer(settings, CUDA)
    for adversarial in (False, True):
        gpu.reset()
        update(trainer, adversarial)
    peaks.append(gpu.peak)
    scorer = Scorer(trainer.ema_model, settings.image_size)
    del trainer
    gc.collect()
    pixels = torch.zeros(scorer.batch_size, settings.image_size, settings.image_size, 3, dtype=torch.uint8)
    for condition in ("clean", "fgsm:1"):
        gpu.reset()
        compute_margins(scorer, pixels, np.zeros(len(pixels), int), condition)
        peaks.append(gpu.peak)
    return [(peak - before) / 2**30 for peak in peaks]


def main() -> None:
    rows = []
    with simulated_gpu() as gpu:
        for case in CASES:
            name = " ".join(f"{key}={value}" for key, value in case.items()) or "the defaults"
            rows.append([name, *(f"{peak:.1f}" for peak in peak_gibibytes(gpu, case))])
    print(table(["Simulated peak, GiB", "Training", "Scoring", "Scoring under FGSM"], rows))


if __name__ == "__main__":
    main()
