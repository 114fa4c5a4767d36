"""Images and metrics that show what the blur adversary and self-blending do to crops."""

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from raybat.config import Settings
from raybat.data.loading.batches import BalancedBatchDataset
from raybat.data.loading.loader import to_images
from raybat.data.media.images import evenly_spaced, mosaic, png
from raybat.data.store import Crops
from raybat.evaluation.objective import compute_auc
from raybat.evaluation.scoring import stack_crops
from raybat.kernels.blur.operator import pixel_blur
from raybat.models.detector import margin
from raybat.training.trainer import Trainer

SCORED_CROPS_PER_CLASS = 16
PREVIEW_CROPS_PER_CLASS = 3
PREVIEW_PAIR_COUNT = 8
TILE_SIZE = 128
DIFFERENCE_GAIN = 6
COLOR_BAR_WIDTH = 84  # including its labels


class BlurPreview(NamedTuple):
    """uint8 images, with the reals first."""

    crops: list[np.ndarray]
    sigma_levels: list[np.ndarray]  # 0 at the lowest sigma and 255 at the highest, on a log scale
    blurred_crops: list[np.ndarray]


def render_blend_preview(batches: BalancedBatchDataset) -> bytes:
    """Return a PNG with rows of reals, their self-blends as the detector gets them, and the amplified difference."""
    pairs = [batches.make_blended_pair(draw) for draw in range(PREVIEW_PAIR_COUNT)]
    differences = [cv2.convertScaleAbs(cv2.absdiff(real, fake), alpha=DIFFERENCE_GAIN) for real, fake in pairs]
    return png(mosaic([[real for real, _ in pairs], [fake for _, fake in pairs], differences], TILE_SIZE))


def render_blur_preview(preview: BlurPreview, settings: Settings) -> bytes:
    """Return a PNG with rows of crops, sigma maps and blurred crops."""
    sigma_maps = [_apply_colormap(levels) for levels in preview.sigma_levels]
    tiles = mosaic([preview.crops, sigma_maps, preview.blurred_crops], TILE_SIZE)
    return png(np.hstack([tiles, draw_color_bar(settings.blur_init, settings.blur_range)]))


def _apply_colormap(levels: np.ndarray) -> np.ndarray:
    return cv2.applyColorMap(levels, cv2.COLORMAP_VIRIDIS)[..., ::-1]


def draw_color_bar(middle: float, factor: float) -> np.ndarray:
    """Return a strip three tiles high. Beside the second tile, sigma runs from middle / factor to middle · factor."""
    strip = np.full((3 * TILE_SIZE, COLOR_BAR_WIDTH, 3), 255, np.uint8)
    strip[TILE_SIZE : 2 * TILE_SIZE, 8:22] = _apply_colormap(np.linspace(255, 0, TILE_SIZE).astype(np.uint8)[:, None])
    labels = [
        ("sigma, px", (6, TILE_SIZE - 9)),
        (f"{middle * factor:.3g}", (27, TILE_SIZE + 11)),
        (f"{middle:.3g}", (27, 3 * TILE_SIZE // 2 + 5)),
        (f"{middle / factor:.3g}", (27, 2 * TILE_SIZE - 1)),
    ]
    for text, corner in labels:
        cv2.putText(strip, text, corner, cv2.FONT_HERSHEY_SIMPLEX, 0.45, (0, 0, 0), 1, cv2.LINE_AA)
    return strip


def load_preview_crops(crops: Crops, image_size: int) -> Tensor:
    """Return uint8 [2, N, S, S, 3]: evenly spaced reals, and as many fakes."""
    classes = [np.flatnonzero(crops.labels == label) for label in (0, 1)]
    count = min(SCORED_CROPS_PER_CLASS, *map(len, classes))
    selected_rows = [rows[evenly_spaced(len(rows), count)] for rows in classes]
    return torch.stack([stack_crops([crops[row] for row in rows], image_size) for rows in selected_rows])


def _to_pixels(images: Tensor) -> list[np.ndarray]:
    return list(images.mul(255).round().byte().movedim(1, -1).contiguous().cpu().numpy())


@torch.no_grad()
def inspect_blur(trainer: Trainer, pixels: Tensor, max_pair_count: int) -> tuple[dict[str, float], BlurPreview]:
    """Blur the result of `load_preview_crops`, and return the metrics and the images to preview.

    Two generators could leak the label through their styles. The AUC with the two swapped would then be far below the
    AUC with each on its own class. Other adversaries get at most `max_pair_count` pairs, as they do in training.
    """
    step, settings = trainer.step, trainer.step.settings
    has_two_generators = len(getattr(step.generators, "members", ())) == 2
    if not has_two_generators:
        pixels = pixels[:, evenly_spaced(pixels.shape[1], min(max_pair_count, PREVIEW_CROPS_PER_CLASS))]
    real, fake = to_images(pixels, trainer.device)
    count = len(real)
    images, inv_sigma = torch.cat([real, fake]), step.blur_map(real, fake)
    blurred = pixel_blur(images, inv_sigma, settings.kernel_size)
    metrics = {}
    if has_two_generators:
        swapped = pixel_blur(images, step.blur_map(fake, real).roll(count, 0), settings.kernel_size)
        margins = margin(trainer.ema_model(torch.cat([blurred, swapped]))).view(2, 2, count).cpu().numpy()
        for name, (real_margins, fake_margins) in zip(("blurred", "blurred_swapped"), margins, strict=True):
            if np.isfinite([real_margins, fake_margins]).all():
                metrics[f"blur/auc_{name}"] = compute_auc(real_margins, fake_margins)
    rows = [start + index for start in (0, count) for index in evenly_spaced(count, PREVIEW_CROPS_PER_CLASS)]
    levels = 0.5 - (inv_sigma[rows] * settings.blur_init).log() / (2 * math.log(settings.blur_range))
    return metrics, BlurPreview(_to_pixels(images[rows]), _to_pixels(levels.clamp(0, 1)), _to_pixels(blurred[rows]))
