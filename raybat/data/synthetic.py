"""A small synthetic data set of drawn faces, for the demo and the tests. It says nothing about real deepfakes.

A forgery redraws the middle of a face and leaves a trace of its own kind. The kinds share a faint seam, so a detector
trained on one does better than chance on the others, but worse than on its own.
"""

from pathlib import Path

import cv2
import numpy as np

from raybat.data.media.images import png, resize, scaled
from raybat.storage import Location

SIDE = 64
KINDS = ("Blend", "Resample", "Recolour", "Grid")
RIPPLE_PERIODS = dict(zip(KINDS, (3.6, 4.0, 3.3, 4.4), strict=True))  # in pixels
RIPPLE_LEVELS = (2, 34)  # the range of its amplitude, of 255
FADED = 0.1  # what is left of a subtle forgery's own trace


def _face(person: np.random.Generator, frame: np.random.Generator) -> np.ndarray:
    image = resize(person.uniform(40, 215, (4, 4, 3)).astype(np.float32), SIDE, SIDE)
    x, y = (SIDE // 2 + frame.integers(-2, 3, 2)).tolist()
    skin = person.uniform(110, 220) * np.array([1.0, person.uniform(0.72, 0.86), person.uniform(0.58, 0.75)])
    apart, mouth = int(person.integers(7, 11)), int(person.integers(5, 10))
    cv2.ellipse(image, (x, y - 5), (24, 25), 0, 0, 360, person.uniform(10, 120, 3).tolist(), -1)
    cv2.ellipse(image, (x, y + 1), (int(person.integers(19, 23)), 26), 0, 0, 360, skin.tolist(), -1)
    iris = person.uniform(10, 130, 3).tolist()
    for side in (-1, 1):
        cv2.ellipse(image, (x + side * apart, y - 5), (4, 2), 0, 0, 360, (235, 235, 235), -1)
        cv2.circle(image, (x + side * apart, y - 5), 2, iris, -1)
    cv2.line(image, (x, y - 2), (x - 1, y + 6), (skin * 0.75).tolist(), 1)
    cv2.ellipse(image, (x, y + 13), (mouth, int(frame.integers(1, 4))), 0, 0, 360, (150, 55, 60), -1)
    grain = frame.normal(0, person.uniform(7, 12), (SIDE, SIDE, 1))
    return (cv2.GaussianBlur(image, (0, 0), 0.6) * frame.uniform(0.9, 1.1) + grain).astype(np.float32)


def _forge(image: np.ndarray, kind: str, rng: np.random.Generator, ripple: float) -> np.ndarray:
    strength = rng.uniform(0.15, 1.0)
    if kind == "Blend":
        inner = cv2.GaussianBlur(image, (0, 0), 1.1 * strength) + 28 * strength * np.array([-1, 0, 1])
    elif kind == "Resample":
        inner = resize(scaled(image, 0.6), SIDE, SIDE) + 10 * strength * np.array([-1, 0, 1])
    elif kind == "Recolour":
        inner = image + 26 * strength * np.array([-0.8, 0.5, 0.3])
    else:
        inner = image + strength * (12 * (np.indices((SIDE, SIDE, 1)).sum(0) % 2) + np.array([-14, -6, 2]))
    if ripple:
        phases = 2 * np.pi * (np.arange(SIDE)[:, None] / RIPPLE_PERIODS[kind] + rng.random())
        inner = image + FADED * (inner - image) + ripple * np.sin(phases)
    mask = cv2.ellipse(np.zeros((SIDE, SIDE), np.float32), (SIDE // 2, SIDE // 2 + 3), (15, 18), 0, 0, 360, 1, -1)
    return image + cv2.GaussianBlur(mask, (0, 0), 1.0)[..., None] * (inner - image)


def write_synthetic(
    folder: Path, people: int = 100, frames: int = 4, seed: int = 0, kinds: tuple = KINDS, subtle: bool = False
) -> Path:
    """Write `real/<person>/<n>.png` and `fake/<kind>/<person>/<n>.png`. Files that are there already stay.

    A `subtle` forgery leaves little but a fine ripple, as an upsampling network does. CT2's default blur wipes that
    out, so a search has something to find.
    """
    for person in range(people):
        ripple = subtle * np.random.default_rng([seed, person, 0, 1]).uniform(*RIPPLE_LEVELS)
        for frame in range(frames):
            rng = np.random.default_rng([seed, person, frame + 1])
            real = _face(np.random.default_rng([seed, person, 0]), rng)
            fakes = {f"fake/{kind}": _forge(real, kind, rng, ripple) for kind in kinds}
            for name, image in {"real": real, **fakes}.items():
                file = folder / name / f"person{person:03d}" / f"{frame}.png"
                if not file.exists():
                    Location.of(file).write_bytes(png(image.clip(0, 255).astype(np.uint8)))
    return folder
