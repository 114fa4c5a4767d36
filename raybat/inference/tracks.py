"""Follow each face from frame to frame, so that one small fake is not averaged away among several people."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

# A face that is seen in a smaller share of the frames cannot decide a video: it may be a false detection, and the
# highest of many brief scores would be high by chance.
LEAST_SHARE = 0.2


class Detection(NamedTuple):
    frame: int
    probability: float
    box: tuple[float, ...]  # left, top, width, height
    pixels: np.ndarray | None


@dataclass
class Track:
    detections: list[Detection]

    @property
    def probability(self) -> float:
        return float(np.mean([detection.probability for detection in self.detections]))

    def as_dict(self) -> dict[str, Any]:
        frames = [
            {"frame": seen.frame, "probability": seen.probability, "box": [round(side) for side in seen.box]}
            for seen in self.detections
        ]
        return {"probability": self.probability, "frames": frames}


def _distance(a: Detection, b: Detection) -> float:
    """How far a face moved, in face widths, plus how much its size changed."""
    centres = [(left + width / 2, top + height / 2) for left, top, width, height in (a.box, b.box)]
    return math.dist(*centres) / max(a.box[2], b.box[2]) + abs(math.log(a.box[2] / b.box[2]))


def follow(frames: Sequence[Sequence[Detection]]) -> list[Track]:
    """The tracks, the deciding one first. There are as many as the fullest frame has faces.

    So a video of one person has one track, and its score is the mean over its frames, as in evaluation.
    """
    tracks: list[Track] = []
    for seen in sorted(frames, key=lambda seen: seen[0].frame):
        costs = np.array([[_distance(face, track.detections[-1]) for track in tracks] for face in seen])
        matches = dict(zip(*linear_sum_assignment(costs), strict=True))
        for number, face in enumerate(seen):
            if number in matches:
                tracks[matches[number]].detections.append(face)
            else:
                tracks.append(Track([face]))
    return sorted(tracks, key=lambda track: (len(track.detections) < LEAST_SHARE * len(frames), -track.probability))
