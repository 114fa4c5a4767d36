"""Find faces with YuNet and cut them out. Nothing here sees a label, so real and fake are treated alike."""

import hashlib
import os
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import cv2
import numpy as np

from raybat.data.media.images import scaled
from raybat.errors import RaybatError
from raybat.storage import Location

HUB_REPOSITORY, HUB_FILE = "opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx"
HUB_SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
DETECTION_SIDE = 640  # the long side at which faces are sought first
SURE_SIZE = 48  # in px at that side. A smaller face may be missed there, and is sought again in a closer search
CLOSE_SCALE = 2 / 3  # the closer search shrinks an image no further than this
TILE_SIDE = 1280  # it goes by tiles, because YuNet's memory grows with its input
FULL_SCALE_SIDE = 2048  # an image up to this long is searched unshrunk before it is said to have no face
LEAST_SIZE = 20  # in the image's own px. A smaller face has nothing to judge it by
CONFIDENCE = 0.7
MARGIN = 1.3
# Where ArcFace puts the eyes, the nose and the corners of the mouth in a face of 112 px.
TEMPLATE_SIDE = 112
TEMPLATE = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)
# An image this small and square is taken for a crop with no search for a face, so crops need no face model.
CROP_SIDE, CROP_ASPECT = 320, 1.35
# A larger one is a crop if its face spans this share of it.
CROP_FILL = 0.5


class Face(NamedTuple):
    box: tuple[float, float, float, float]  # left, top, width, height
    landmarks: np.ndarray  # [5, 2]

    @property
    def size(self) -> float:
        return max(self.box[2:])

    @property
    def centre(self) -> np.ndarray:
        return np.array(self.box[:2]) + np.array(self.box[2:]) / 2


def given_model(path: str | None) -> str | None:
    return path or os.environ.get("RAYBAT_FACE_MODEL")


def face_model_bytes(path: str | None) -> bytes:
    """The weights from `path` or RAYBAT_FACE_MODEL, or else from their makers' hub repository."""
    if path := given_model(path):
        if not Location.of(path).is_file():
            raise RaybatError(f"The face model {path} does not exist.")
        return Location.of(path).read_bytes()
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(HUB_REPOSITORY, HUB_FILE)
        file = cached if isinstance(cached, str) else hf_hub_download(HUB_REPOSITORY, HUB_FILE)
    except Exception as error:  # the hub client's errors share no base class
        raise RaybatError(
            f"Cannot download the face model ({type(error).__name__}). Get {HUB_FILE} from "
            f"huggingface.co/{HUB_REPOSITORY} and give it as --face-model. Images that are already "
            "face crops need none with --images crops."
        ) from None
    weights = Location.of(file).read_bytes()
    if hashlib.sha256(weights).hexdigest() != HUB_SHA256:
        raise RaybatError(f"{file} does not have the expected SHA-256. Delete it, or give --face-model.")
    return weights


@cache
def load_detector(path: str | None) -> Any:
    weights = np.frombuffer(face_model_bytes(path), np.uint8)
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
    try:
        detector = cv2.FaceDetectorYN.create("onnx", weights, np.empty(0, np.uint8), (32, 32), CONFIDENCE)
        detector.detect(np.zeros((32, 32, 3), np.uint8))
    except cv2.error:
        raise RaybatError(f"The face model {given_model(path)} is not YuNet's ONNX file.") from None
    return detector


def find_faces(image: np.ndarray, model: str | None, every: bool = False) -> list[Face]:
    """The faces in an RGB image, largest first. Small ones are sought if there is no other, or if `every` is wanted."""
    long_side = max(image.shape[:2])
    factor = min(1.0, DETECTION_SIDE / long_side)
    found = _detect(image, model, factor)
    if not found:  # YuNet misses a face that fills its input
        found = _detect(image, model, min(1.0, DETECTION_SIDE / 4 / long_side), border=DETECTION_SIDE // 16)
    for closer in _closer_scales(long_side):
        if found and not every:
            break
        every = False  # a second closer search is the last resort
        for face in sorted(_small_faces(image, model, closer), key=_area, reverse=True):
            if not any(_lies_in(face, other) for other in found):
                found.append(face)
    return sorted(found, key=_area, reverse=True)


def _closer_scales(long_side: int) -> list[float]:
    """The scales at which small faces are sought. The cost grows with their square."""
    if long_side <= 1.25 * DETECTION_SIDE:
        return []
    if long_side <= TILE_SIDE:
        return [1.0]
    closer = max(CLOSE_SCALE, TILE_SIDE / long_side)
    return [closer, 1.0] if long_side <= FULL_SCALE_SIDE else [closer]


def _area(face: Face) -> float:
    return face.box[2] * face.box[3]


def _lies_in(face: Face, other: Face) -> bool:
    return bool((np.abs(face.centre - other.centre) <= np.array(other.box[2:]) / 2).all())


def _small_faces(image: np.ndarray, model: str | None, factor: float) -> Iterator[Face]:
    """Those that shrinking to DETECTION_SIDE may have lost. One near the edge of a tile can come twice."""
    height, width = image.shape[:2]
    largest = round(SURE_SIZE * max(height, width) / DETECTION_SIDE)
    step = round(TILE_SIDE / factor)
    for top, left in product(range(0, height, step), range(0, width, step)):
        x, y = max(0, left - largest), max(0, top - largest)
        tile = image[y : top + step + largest, x : left + step + largest]
        middle = np.array([left, top]) + step / 2
        for seen in _detect(tile, model, factor):
            face = Face((seen.box[0] + x, seen.box[1] + y, *seen.box[2:]), seen.landmarks + np.array([x, y]))
            whole = np.abs(face.centre - middle).max() <= (step + largest) / 2  # or else another tile has all of it
            if whole and LEAST_SIZE <= face.size <= largest:
                yield face


def _detect(image: np.ndarray, model: str | None, factor: float, border: int = 0) -> list[Face]:
    """Search the image at `factor` times its size, within a black border. The faces are in the image's own pixels."""
    small = cv2.cvtColor(scaled(image, factor), cv2.COLOR_RGB2BGR)
    small = cv2.copyMakeBorder(small, *[border] * 4, cv2.BORDER_CONSTANT)
    detector = load_detector(model)
    detector.setInputSize(small.shape[1::-1])
    rows = detector.detect(small)[1]
    if rows is None:
        return []
    rows = (rows[:, :14].astype(np.float64) - border * np.array([1, 1, 0, 0] + [1] * 10)) / factor
    return [Face(tuple(row[:4].tolist()), row[4:].reshape(5, 2)) for row in rows]


def template_landmarks(size: int) -> np.ndarray:
    """Where `align` aims the five landmarks in a crop of this side, [5, 2]."""
    return ((TEMPLATE / TEMPLATE_SIDE - 0.5) / MARGIN + 0.5) * size


def _template(size: int) -> np.ndarray:
    """Points are complex numbers, x + iy, so that turning and scaling are one product."""
    return template_landmarks(size) @ [1, 1j]


def _turn(points: np.ndarray, target: np.ndarray) -> complex:
    """By least squares."""
    centred = points - points.mean()
    return complex(np.vdot(centred, target - target.mean()) / np.vdot(centred, centred))


def aligned_landmarks(face: Face, size: int) -> np.ndarray:
    """Where `align` puts the face's own landmarks, [5, 2]."""
    points, target = face.landmarks @ [1, 1j], _template(size)
    moved = (points - points.mean()) * _turn(points, target) + target.mean()
    return np.stack([moved.real, moved.imag], 1)


def align(image: np.ndarray, face: Face, size: int) -> np.ndarray:
    """Turn, scale and shift the five landmarks onto the template, in a square of MARGIN times the face."""
    points, target = face.landmarks @ [1, 1j], _template(size)
    turn = _turn(points, target)
    if abs(turn) < 0.5:  # warpAffine does not filter, so a large face would alias
        image, points, turn = scaled(image, abs(turn)), (points + 0.5 + 0.5j) * abs(turn) - 0.5 - 0.5j, turn / abs(turn)
    shift = target.mean() - turn * points.mean()
    matrix = np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]])
    return cv2.warpAffine(image, matrix, (size, size), flags=cv2.INTER_LINEAR)


def is_crop_shaped(image: np.ndarray) -> bool:
    short, long = sorted(image.shape[:2])
    return long <= CROP_SIDE and long <= CROP_ASPECT * short


def fills(image: np.ndarray, face: Face) -> bool:
    short, long = sorted(image.shape[:2])
    return face.size >= CROP_FILL * long and long <= CROP_ASPECT * short


def keep_as_crop(image: np.ndarray, size: int) -> np.ndarray:
    """An image that is already a crop keeps its pixels, unless it is larger than the store's crops."""
    return scaled(image, min(1.0, size / max(image.shape[:2])))
