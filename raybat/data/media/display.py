"""A decoded frame as a player shows it: upright, with square pixels, in ordinary colours."""

from fractions import Fraction
from typing import Any

import cv2
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import Interpolation, VideoReformatter

from raybat.data.media.colour import needs_mapping, to_standard
from raybat.data.media.images import check_frame_size


def _orientation(frame: Any) -> tuple[bool, bool, bool]:
    """Whether to transpose the frame, then to reverse its rows, and its columns. `frame.rotation` omits mirroring."""
    # frame.side_data would make a reference cycle, which keeps the pixels in memory.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # (x, y) is shown at (ax + cy, bx + dy)
    return (True, b < 0, c < 0) if abs(b) > abs(a) else (False, d < 0, a < 0)


def is_shown_as_stored(frame: Any, aspect: Fraction | None) -> bool:
    return not (any(_orientation(frame)) or (aspect or 1) != 1 or needs_mapping(frame.color_trc, frame.color_primaries))


def displayed(frame: Any, aspect: Fraction | None, converter: VideoReformatter) -> np.ndarray:
    """RGB [H, W, 3]. `aspect` is the width of a stored pixel over its height."""
    check_frame_size(frame.width, frame.height)
    if needs_mapping(frame.color_trc, frame.color_primaries):
        exact = Interpolation.BILINEAR | Interpolation.ACCURATE_RND
        signal = converter.reformat(frame, format="rgb48le", interpolation=exact, threads=1).to_ndarray()
        pixels = to_standard(signal, frame.color_trc, frame.color_primaries)
    else:
        pixels = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
    if aspect and aspect != 1:
        width = max(1, round(frame.width * aspect))
        check_frame_size(width, frame.height)
        pixels = cv2.resize(pixels, (width, frame.height))
    transpose, reverse_rows, reverse_columns = _orientation(frame)
    if transpose:
        pixels = pixels.swapaxes(0, 1)
    return np.ascontiguousarray(pixels[:: -1 if reverse_rows else 1, :: -1 if reverse_columns else 1])
