"""What sharing does to a video. Each takes one video's crops at the model's input size, where no resize can undo it."""

from collections.abc import Callable
from fractions import Fraction

import av
import cv2
import numpy as np

from raybat import config
from raybat.data.media.images import resize, scaled, through_jpeg

Frames = list[np.ndarray]


def jpeg(frames: Frames, quality: float) -> Frames:
    return [through_jpeg(frame, int(quality)) for frame in frames]


def h264(frames: Frames, crf: float) -> Frames:
    """Through x264 and back, as one clip."""
    height, width = (side + side % 2 for side in frames[0].shape[:2])  # 4:2:0 needs even sides
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height, encoder.pix_fmt, encoder.time_base = width, height, "yuv420p", Fraction(1, 25)
    # Its output depends on its threads, and with AVX-512's own algorithms it differs from call to call.
    encoder.options, encoder.thread_count = {"crf": str(crf), "x264-params": "cpu-independent=1"}, 1
    packets = []
    for number, pixels in enumerate(frames):
        frame = av.VideoFrame.from_ndarray(resize(pixels, width, height), "rgb24").reformat(format="yuv420p", threads=1)
        frame.pts = number
        packets += encoder.encode(frame)
    packets += encoder.encode(None)
    decoder = av.CodecContext.create("h264", "r")
    decoder.thread_count = 1
    decoded = [frame for packet in [*packets, None] for frame in decoder.decode(packet)]
    return [frame.reformat(format="rgb24", threads=1).to_ndarray() for frame in decoded]


def downscale(frames: Frames, factor: float) -> Frames:
    return [resize(scaled(frame, 1 / factor), *frame.shape[1::-1]) for frame in frames]


def blur(frames: Frames, sigma: float) -> Frames:
    return [cv2.GaussianBlur(frame, (0, 0), sigma) for frame in frames]


def noise(frames: Frames, std: float) -> Frames:
    """Seeded by the crop's own pixels, so that a score repeats however the work is divided."""
    draws = (np.random.default_rng(int(frame.sum())).standard_normal(frame.shape, np.float32) for frame in frames)
    return [cv2.addWeighted(frame, 1, draw, std, 0, dtype=cv2.CV_8U) for frame, draw in zip(frames, draws, strict=True)]


def degraded(frames: Frames, _: float) -> Frames:
    """The fixed copy that the objective averages with the clean one."""
    return jpeg(downscale(frames, 1 / config.DEGRADED_SCALE), config.DEGRADED_QUALITY)


CORRUPTIONS: dict[str, Callable[[Frames, float], Frames]] = {
    corruption.__name__: corruption for corruption in (jpeg, h264, downscale, blur, noise, degraded)
}
