"""Image files as upright 8-bit RGB, and the one way in which crops are resized."""

import io
import os
import struct
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np
from PIL import Image, ImageOps

from raybat.data.media.colour import still_to_standard

# 8K video and 50-megapixel photographs fit. One decoded frame then takes at most 200 MB.
MAX_SIDE = 16384
MAX_PIXELS = 8192 * 8192
MAX_BYTES = 1 << 30
# Pillow knows more, and would hand some of them to other programs.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")


class Unreadable(Exception):
    """One file gives no crops. The message is the reason, and follows the file's name."""


class Unreachable(Unreadable):
    """The file's bytes could not be had. That says nothing about its content, so it is worth another try."""


@contextmanager
def reaching() -> Iterator[None]:
    """Turn an error of the disk or the network into `Unreachable`."""
    try:
        yield
    except FileNotFoundError:
        raise Unreachable("does not exist") from None
    except OSError as error:
        raise Unreachable(f"cannot be reached: {error.strerror or error}") from None


def check_frame_size(width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise Unreadable(f"is too large: {width}×{height} exceeds {MAX_SIDE} px a side or {MAX_PIXELS // 10**6} MP")


def evenly_spaced(total: int, count: int) -> list[int]:
    """Up to `count` of `range(total)`, from the first to the last."""
    return np.linspace(0, total - 1, min(total, count)).round().astype(int).tolist()


def image_frames(path: str, count: int, deadline: float = float("inf")) -> Iterator[tuple[int, np.ndarray]]:
    """A still as frame 0, or up to `count` evenly spaced frames of an animation, each with its number."""
    # With the bytes in hand, every later error is the content's: decoders report a failed read as damage.
    with reaching(), open(path, "rb", buffering=0) as stream:
        if os.fstat(stream.fileno()).st_size > MAX_BYTES:
            raise Unreadable(f"is too large: an image's file may take {MAX_BYTES >> 30} GiB")
        content = stream.read()
    with _decoding():
        file = _open(content)
        check_frame_size(*file.size)
        # The further pictures of a JPEG, a TIFF or a HEIC are previews, depth maps and pages.
        total = getattr(file, "n_frames", 1) if file.format in _ANIMATED_FORMATS else 1
        still = _upright_rgb(file) if total == 1 else None
    if still is None:
        yield from _animation_frames(file, total, count, deadline)
    else:
        yield 0, still


def _animation_frames(file: Image.Image, total: int, count: int, deadline: float) -> Iterator[tuple[int, np.ndarray]]:
    first = int(file.info.get("default_image", False))  # an APNG's cover is no part of its animation
    for number in evenly_spaced(total - first, count):
        while file.tell() < first + number:  # each frame is painted over those before it
            if time.monotonic() > deadline:
                raise TimeoutError
            with _decoding():
                file.seek(file.tell() + 1)
                check_frame_size(*file.size)
                file.load()
        with _decoding():
            pixels = _upright_rgb(file.copy())
        yield number, pixels


def _open(content: bytes) -> Image.Image:
    """Pillow reports a truncated file, which OpenCV would fill with grey."""
    try:
        return Image.open(io.BytesIO(content), formats=_FORMATS)
    except Image.UnidentifiedImageError:
        import pillow_heif

        if not pillow_heif.is_supported(content):
            raise Unreadable("cannot be decoded: it is not an image") from None
        return pillow_heif.HeifImageFile(io.BytesIO(content))


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Image.DecompressionBombError:
        raise Unreadable(f"is too large: it exceeds {MAX_PIXELS // 10**6} MP") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, IndexError, TypeError, struct.error) as error:
        raise Unreadable(f"cannot be decoded: {' '.join(str(error).split())}") from None


def _upright_rgb(image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return still_to_standard(image if image.mode == "RGB" else image.convert("RGB"))


def resize(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Scores move with the resizing method, so training, evaluation and prediction all come here."""
    if image.shape[:2] == (height, width):
        return image
    shrinks = image.shape[0] * image.shape[1] > width * height
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def scaled(image: np.ndarray, factor: float) -> np.ndarray:
    return resize(image, max(1, round(image.shape[1] * factor)), max(1, round(image.shape[0] * factor)))


def png(image: np.ndarray) -> bytes:
    return cv2.imencode(".png", image[..., ::-1])[1].tobytes()


def through_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    coded = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return cv2.imdecode(coded, cv2.IMREAD_COLOR_RGB)


def mosaic(rows: list[list[np.ndarray]], side: int) -> np.ndarray:
    """Rows of images as one picture. Short rows end in white."""
    sheet = np.full((len(rows) * side, max(map(len, rows)) * side, 3), 255, np.uint8)
    for y, row in enumerate(rows):
        for x, image in enumerate(row):
            sheet[y * side : (y + 1) * side, x * side : (x + 1) * side] = resize(image, side, side)
    return sheet
