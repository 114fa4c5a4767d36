"""The picture behind a verdict: each face's score over time, and where the detector looked."""

import io
import warnings
from collections.abc import Sequence

import cv2
import matplotlib
import numpy as np
import torch
from matplotlib.figure import Figure

from raybat.data.loading.loader import to_images
from raybat.device import disable_tf32
from raybat.evaluation.scoring import stack_crops
from raybat.inference.tracks import Track
from raybat.methods.game import gradient_of
from raybat.models.detector import margin
from raybat.models.saved import Model

SHOWN = 4
SMOOTHING = 1 / 24  # of the crop's side


@disable_tf32()
def heat_maps(model: Model, crops: Sequence[np.ndarray]) -> np.ndarray:
    """How much the score depends on each region, in [0, 1]: the smoothed size of its gradient. It fits any backbone."""
    size = model.config.image_size
    images = to_images(stack_crops(crops, size), next(model.detector.parameters()).device)
    gradient = gradient_of(lambda point: margin(model.detector(point)).sum(), images)
    maps = np.stack([cv2.GaussianBlur(one, (0, 0), SMOOTHING * size) for one in gradient.norm(dim=1).cpu().numpy()])
    maps -= maps.min((1, 2), keepdims=True)
    return maps / maps.max((1, 2), keepdims=True).clip(torch.finfo().tiny)


def picture(model: Model, name: str, tracks: Sequence[Track]) -> bytes:
    seen = [(detection, number) for number, track in enumerate(tracks, 1) for detection in track.detections]
    worst = sorted(seen, key=lambda pair: -pair[0].probability)[:SHOWN]
    crops = [detection.pixels for detection, _ in worst if detection.pixels is not None]
    buffer = io.BytesIO()
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings(action="ignore"):
        figure = Figure((9, 7), layout="constrained")
        grid = figure.add_gridspec(3, SHOWN)
        axis = figure.add_subplot(grid[0, :])
        for number, track in enumerate(tracks, 1):
            frames, scores = zip(*((seen.frame, seen.probability) for seen in track.detections), strict=True)
            axis.plot(frames, scores, ".-", label=f"face {number}: mean {track.probability:.2f}")
        axis.axhline(model.config.threshold, color="grey", linestyle=":", label="threshold")
        axis.set(title=name, xlabel="frame", ylabel="probability of fake", ylim=(-0.03, 1.03))
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
        for column, ((detection, number), crop, heat) in enumerate(
            zip(worst, crops, heat_maps(model, crops), strict=True)
        ):
            plain, marked = (figure.add_subplot(grid[row, column], xticks=[], yticks=[]) for row in (1, 2))
            plain.set_title(f"face {number}, frame {detection.frame}: {detection.probability:.2f}", fontsize=9)
            for panel in (plain, marked):
                panel.imshow(crop, extent=(0, 1, 0, 1))
            marked.imshow(heat, cmap="inferno", alpha=0.55, extent=(0, 1, 0, 1))
        figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()
