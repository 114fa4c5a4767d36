"""Bring HDR and wide-gamut pictures to the ordinary colours that detectors are trained on."""

import io
import threading
from functools import cache, lru_cache
from typing import Any

import numpy as np
from PIL import Image

# Transfer functions and primaries, by their numbers in ITU-T H.273.
BT709, BT2020, DCI_P3, DISPLAY_P3 = 1, 9, 11, 12
SRGB, PQ, HLG = 13, 16, 18
_WIDE_PRIMARIES = (BT2020, DCI_P3, DISPLAY_P3)
_BLOCK_SIDE = 256
_mapping = threading.Lock()  # the mappers are shared, and FFmpeg runs without the GIL


def needs_mapping(transfer: int, primaries: int) -> bool:
    return transfer in (PQ, HLG) or primaries in _WIDE_PRIMARIES


@cache
def _mapper(transfer: int, primaries: int) -> Any:
    """One for each kind of source, because swscale takes seconds to build its table."""
    from av.video.reformatter import VideoReformatter

    return VideoReformatter()


def to_standard(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """16-bit RGB [H, W, 3] as 8-bit BT.709. HDR's reference white (203 nits) becomes white; brighter light clips."""
    from av import VideoFrame

    if transfer not in (PQ, HLG, SRGB):
        transfer = BT709  # BT.2020's own curve is the same, and players assume it where none is named
    if primaries not in (BT709, *_WIDE_PRIMARIES):
        primaries = BT2020  # HDR's own
    target = {"dst_color_trc": SRGB if transfer == SRGB else BT709, "dst_color_primaries": BT709}
    source = signal.reshape(-1, 3)
    result = np.empty(source.shape, np.uint8)
    # swscale builds its table anew for each size of frame, so the pixels go through in blocks of one size.
    block = np.zeros((_BLOCK_SIDE**2, 3), np.uint16)
    for start in range(0, len(source), len(block)):
        part = source[start : start + len(block)]
        block[: len(part)] = part
        frame = VideoFrame.from_ndarray(block.reshape(_BLOCK_SIDE, _BLOCK_SIDE, 3), format="rgb48le")
        frame.color_trc, frame.color_primaries = transfer, primaries
        with _mapping:
            mapped = _mapper(transfer, primaries).reformat(frame, format="rgb48le", threads=1, **target)
        result[start : start + len(part)] = mapped.to_ndarray().reshape(-1, 3)[: len(part)] >> 8
    return result.reshape(signal.shape)


@lru_cache(maxsize=16)
def _profile_transform(profile: bytes) -> Any:
    """From an ICC profile to sRGB. None if that is where it is already, or if it is no RGB profile."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "RGB", "RGB")
    except ImageCms.PyCMSError:  # viewers ignore such a profile too
        return None
    colours = np.array([[[200, 80, 80], [80, 200, 80], [80, 80, 200], [128, 128, 128]]], np.uint8)
    moved = np.abs(np.asarray(transform.apply(Image.fromarray(colours)), int) - colours).max()
    return transform if moved > 3 else None  # sRGB has many profiles, which differ by their rounding


def still_to_standard(image: Image.Image) -> np.ndarray:
    """The pixels of an RGB image, by the colours that its file declares."""
    if profile := image.info.get("icc_profile"):
        transform = _profile_transform(profile) if isinstance(profile, bytes) else None
        return np.array(transform.apply(image) if transform else image)
    if declared := image.info.get("nclx_profile"):  # HEIC
        transfer, primaries = declared["transfer_characteristics"], declared["color_primaries"]
        if needs_mapping(transfer, primaries):
            return to_standard(np.asarray(image, np.uint16) * 257, transfer, primaries)
    return np.array(image)
