"""Score videos and images with a trained detector."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raybat import config, terminal
from raybat.data.media import faces
from raybat.data.media.cropping import NO_FACE, Cropping, check_frames, crops_of, file_frames
from raybat.data.media.images import Unreachable, Unreadable
from raybat.data.media.kinds import is_image, is_no_sample, is_video
from raybat.data.sources import natural_order
from raybat.device import get_default_device, translate_scoring_memory_errors
from raybat.errors import RaybatError
from raybat.evaluation.scoring import Scorer, compute_margins, stack_crops
from raybat.inference.tracks import Detection, Track, follow
from raybat.models.saved import Model, load_model
from raybat.plugins import using_plugins
from raybat.storage import Location, PathLike

MOST_FACES = 32  # in one frame, largest first
UNREADABLE = "unreadable"


@dataclass
class Prediction:
    file: str
    verdict: str  # fake, real, no face found, or unreadable
    threshold: float
    probability: float | None = None  # of the most suspicious face, averaged over its frames
    faces: list[Track] = field(default_factory=list)  # most suspicious first
    error: str | None = None
    explanation: str | None = None

    def as_dict(self) -> dict[str, Any]:
        tracks = [track.as_dict() for track in self.faces]
        return {**vars(self), "frames": tracks[0]["frames"] if tracks else [], "faces": tracks}


def as_table(predictions: Sequence[Prediction]) -> str:
    rows = []
    for found in predictions:
        probability = "-" if found.probability is None else f"{found.probability:.3f}"
        frames = len(found.faces[0].detections) if found.faces else 0
        rows.append(
            [found.file, found.verdict, probability, len(found.faces), frames, found.error or found.explanation or ""]
        )
    header = ["File", "Verdict", "P(fake)", "Faces", "Frames", "Note"]
    columns = 6 if any(row[-1] for row in rows) else 5
    table = terminal.table(header[:columns], [row[:columns] for row in rows])
    return f"{table}\nThreshold {predictions[0].threshold:.3f}. A score is evidence, not proof."


def _files(paths: Sequence[PathLike]) -> Iterator[Location]:
    """A folder's files of unknown kind are tried too, so that each one is either scored or reported."""
    for place in map(Location.of, paths):
        if not place.is_folder():
            yield place
            continue
        found = [file.path for file in place.walk() if not is_no_sample(file.path)]
        if not found:
            raise RaybatError(f"{place} holds no videos or images.")
        yield from (place / path for path in sorted(found, key=natural_order))


def _probabilities(model: Model, crops: Sequence[np.ndarray]) -> list[float]:
    scorer = Scorer(model.detector, model.config.image_size)
    found = compute_margins(scorer, stack_crops(crops, scorer.image_size))
    if np.isfinite(found).all():
        probabilities = model.probability(found)
        if np.isfinite([*probabilities, model.config.threshold]).all():
            return probabilities.tolist()
    raise FloatingPointError


def _detections(model: Model, file: Location, frames: int, cropping: Cropping, keep: bool) -> Iterator[list[Detection]]:
    """The scored faces of each frame, cut and resized by the functions that a store's crops went through."""
    video = is_video(file.name)
    for number, image in file_frames(file, frames, cropping):
        crops = crops_of(image, cropping, video, MOST_FACES)
        # A store takes a small square image for a face on trust. A verdict must not.
        if cropping.images == "auto" and not video and faces.is_crop_shaped(image):
            crops = crops if faces.find_faces(image, cropping.face_model) else []
        if crops:
            scores = _probabilities(model, [crop.pixels for crop in crops])
            whole = (0.0, 0.0, float(image.shape[1]), float(image.shape[0]))
            yield [
                Detection(number, score, crop.face.box if crop.face else whole, crop.pixels if keep else None)
                for crop, score in zip(crops, scores, strict=True)
            ]


def _predict_file(model: Model, file: Location, frames: int, cropping: Cropping, keep: bool) -> Prediction:
    threshold = model.config.threshold
    try:
        tracks = follow(list(_detections(model, file, frames, cropping, keep)))
    except TimeoutError:
        return Prediction(file.uri, UNREADABLE, threshold, error="took too long")
    except (Unreadable, OSError) as error:
        known = is_video(file.name) or is_image(file.name) or isinstance(error, Unreachable)
        reason = str(error) if known else f"is not named like a video or an image, and {error}"
        return Prediction(file.uri, UNREADABLE, threshold, error=reason)
    if not tracks:
        return Prediction(file.uri, NO_FACE, threshold)
    probability = tracks[0].probability
    return Prediction(file.uri, "fake" if probability >= threshold else "real", threshold, probability, tracks)


def _explain(model: Model, prediction: Prediction, name: str, target: Location) -> None:
    """Write the picture, and let go of the crops that were kept for it."""
    from raybat.inference.explanation import picture

    target.write_bytes(picture(model, name, prediction.faces))
    prediction.explanation = target.uri
    for track in prediction.faces:
        track.detections = [detection._replace(pixels=None) for detection in track.detections]


def predict(
    model: PathLike,
    paths: PathLike | Sequence[PathLike],
    *,
    frames: int = config.TEST_FRAMES,
    images: str = "auto",
    explain: PathLike | None = None,
    face_model: PathLike | None = None,
    plugins: Sequence[PathLike] = (),
) -> list[Prediction]:
    """Say of each video and image whether its faces are fake. A bad file stops no other.

    Args:
        model: a run, or a model's folder.
        paths: one or several files or folders, local, `s3://` or `gs://`. A folder stands for every file below it,
            except hidden files and those that are no pictures by their suffix, such as text, tables and audio.
        frames: how many evenly spaced frames of a video or an animation are scored.
        images: `crops` takes each image for a face crop, and needs no face model; `photos` always cuts faces out;
            `auto` cuts them out unless one face fills the image.
        explain: a folder for one picture a file: its score over time, and heat maps of its most suspicious faces.
        face_model: YuNet's ONNX file. By default it is the one that RAYBAT_FACE_MODEL names, or else a download.
        plugins: Python files to load first. A model needs the one that gave its backbone.

    Returns:
        A prediction for each file, in the order given. One that could not be read has the verdict `unreadable`, and
        the reason as its `error`.

    Raises:
        RaybatError: if the model cannot be loaded or scores NaN or infinity, or if a folder holds nothing to score.
    """
    check_frames(frames, "--frames")
    with using_plugins(plugins), translate_scoring_memory_errors():
        loaded = load_model(model, get_default_device())
    cropping = Cropping(loaded.config.crop_size, images, face_model=str(face_model) if face_model else None)
    files = list(_files(paths if isinstance(paths, list | tuple) else [paths]))  # type: ignore[list-item]
    predictions = []
    with terminal.progress("Scoring", len(files)) as advance, translate_scoring_memory_errors():
        for number, file in enumerate(files):
            try:
                prediction = _predict_file(loaded, file, frames, cropping, keep=bool(explain))
            except FloatingPointError:
                raise RaybatError(f"The model {model} is damaged: it gives NaN or infinity for {file}.") from None
            if prediction.faces and explain:
                # The number is there because names recur across folders.
                _explain(loaded, prediction, file.name, Location.of(explain) / f"{number:04d}-{file.name[-100:]}.png")
            predictions.append(prediction)
            advance(1)
    return predictions
