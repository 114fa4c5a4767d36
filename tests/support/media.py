"""Writes files, images and videos."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from raybat.data.media.images import image_frames, png


def write_files(root, paths, content=b"x"):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(paths[path].encode() if isinstance(paths, dict) else content)
    return root


def write_images(root, paths, side=40):
    """Each image differs from the others, and depends only on its path."""
    for path in paths:
        pixels = np.random.default_rng(list(str(path).encode())).integers(256, size=(side, side, 3), dtype=np.uint8)
        write_files(root, [path], png(pixels))
    return root


def read_image(path):
    """A still, or the first frame of an animation."""
    return next(image_frames(path, 1))[1]


def make_moving_frames(count, height=64, width=96):
    y, x = np.mgrid[:height, :width]
    waves = ([np.sin((x + 3 * n) / 9), np.cos((y - 2 * n) / 7), np.sin((x + y + n) / 15)] for n in range(count))
    return [(127 + 100 * np.stack(wave, -1)).astype(np.uint8) for wave in waves]


def write_video(path, frames, codec="libx264", options=None, times=None, container=None, rotation=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=container or {}) as file:
        height, width = frames[0].shape[:2]
        stream = file.add_stream(codec, rate=25, options=options or {}, height=height, width=width, pix_fmt="yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = times[number] if times else number, Fraction(1, 25)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return str(path)
