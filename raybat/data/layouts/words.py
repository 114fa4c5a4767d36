"""What one name of a folder, a class, a list or a cell says: a label, a split, a compression, a method."""

import re
from functools import lru_cache
from typing import NamedTuple

from raybat.data.csv_files import parse_decimal
from raybat.errors import RaybatError

FACEFORENSICS, DFD, CELEB_DF = "FaceForensics++", "DFD", "Celeb-DF"
FOLDERS = "folders"  # the layout of a user's own tree
DEEPER_FORENSICS, FAKE_AV_CELEB = "DeeperForensics", "FakeAVCeleb"
FACEFORENSICS_METHODS = ("Deepfakes", "Face2Face", "FaceSwap", "NeuralTextures", "FaceShifter")
DFD_METHOD = "DeepFakeDetection"
# Some sets call their test split `eval`, and others their validation split. The rest of the set tells which.
EVALUATION = "eval"

_CLASSES = {"real": 0, "reals": 0, "fake": 1, "fakes": 1}
_CLASS_SYNONYMS = {
    **dict.fromkeys(("original", "originals", "authentic", "genuine", "pristine"), 0),
    **dict.fromkeys(("deepfake", "manipulated", "forged", "forgery", "forgeries", "synthetic", "generated"), 1),
}
_LABELS = _CLASSES | _CLASS_SYNONYMS
_SPLITS = {
    **dict.fromkeys(("train", "training", "trn", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "validating", "dev", "devel", "development"), "val"),
    **dict.fromkeys(("test", "tests", "testing", "tst", "holdout", "heldout"), "test"),
    **dict.fromkeys(("eval", "evaluation"), EVALUATION),
}
_COMPRESSIONS = ("raw", "c0", "c23", "c40")
_TELLING = {*_LABELS, *_SPLITS, *_COMPRESSIONS}
_NEGATIONS = {"not", "non", "no", "un", "semi", "half", "pseudo", "anti", "vs", "or", "and", "maybe"}
# These say what a folder holds, and nothing of where it came from.
CONTAINERS = {
    *("video", "videos", "clips", "image", "images", "img", "imgs", "photos", "pictures", "frame", "frames"),
    *("face", "faces", "crops", "cropped", "aligned", "extracted", "data", "dataset", "set", "split", "sequences"),
    *("samples", "files", "list", "labels", "part", "batch", "chunk", "shard", "fold", "rgb", "png", "jpg"),
}
_WORD = re.compile(r"[cC](?:0|23|40)(?!\d)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\da-zA-Z_]+")
_RUN_TOGETHER = re.compile(r"(?i)(?<![a-z])(train|training|val|valid|validation|dev|test|real|fake)(set|data)(?![a-z])")
_TWO_PART_WORD = re.compile(r"(?i)(deep|hold|held)[ _-]?(fake|out)")


class Meaning(NamedTuple):
    label: int | None = None
    plain_label: bool = False  # `real` or `fake` itself, with no word beside it that could change its sense
    split: str | None = None
    compression: str = ""
    rest: str = ""  # what is left: perhaps a method, a video or a person
    layout: str = ""  # the public data set that uses this name


_PUBLIC_FOLDERS = {
    **{name: Meaning(0, layout=FACEFORENSICS) for name in ("originalsequences", "youtube")},
    "manipulatedsequences": Meaning(1, layout=FACEFORENSICS),
    **{name.lower(): Meaning(1, rest=name, layout=FACEFORENSICS) for name in FACEFORENSICS_METHODS},
    **{name: Meaning(0, layout=DFD) for name in ("actors", "dfdoriginalsequences")},
    **{name: Meaning(1, rest=DFD_METHOD, layout=DFD) for name in ("deepfakedetection", "dfdmanipulatedsequences")},
    **{name: Meaning(0, layout=CELEB_DF) for name in ("celebreal", "youtubereal")},
    "celebsynthesis": Meaning(1, layout=CELEB_DF),
    # Only the picture is judged, so a real video with a faked voice is real.
    **{f"realvideo{sound}audio": Meaning(0, layout=FAKE_AV_CELEB) for sound in ("real", "fake")},
    **{f"fakevideo{sound}audio": Meaning(1, layout=FAKE_AV_CELEB) for sound in ("real", "fake")},
}


def words_of(name: str) -> list[str]:
    """`TestSet`, `test_set` and `testset` are all test and set."""
    name = _RUN_TOGETHER.sub(r"\1 \2", _TWO_PART_WORD.sub(lambda found: f" {found[1]}{found[2]}".lower(), name))
    return [word.lower() for word in _WORD.findall(name)]


@lru_cache(maxsize=4096)
def meaning_of(name: str) -> Meaning:
    if public := _PUBLIC_FOLDERS.get(re.sub(r"[ _-]", "", name.lower())):
        return public
    words = words_of(name)
    labels = {label for word in words if (label := _LABELS.get(word)) is not None}
    splits = {_SPLITS[word] for word in words if word in _SPLITS}
    compression = next((word for word in re.split(r"[ _.-]", name.lower()) if word in _COMPRESSIONS), "")
    others = [word for word in words if word not in _TELLING and word not in CONTAINERS]
    if all(map(str.isdigit, others)) and others != words and _numbers_nothing(words, others, labels):
        rest = ""
    elif labels or splits or compression:
        rest = _without(name, _TELLING)
    else:
        rest = name
    label = labels.pop() if len(labels) == 1 and _NEGATIONS.isdisjoint(words) else None
    plain = label is not None and not rest and not _CLASSES.keys().isdisjoint(words)
    return Meaning(label, plain, splits.pop() if len(splits) == 1 else None, compression, rest)


def _numbers_nothing(words: list[str], numbers: list[str], labels: set[int]) -> bool:
    """`part_3`, `faces_224` and `0_real` are arrangement. `video_3` and `0042_fake` each name one video."""
    if labels:
        return all(len(number) == 1 for number in numbers)
    return not numbers or {"video", "face", "image", "img", "frame"}.isdisjoint(words)


def _without(name: str, words: set[str]) -> str:
    parts = [part for part in re.split(r"[ _-]+", name) if part.lower() not in words]
    return "_".join(parts)


def mentions_class(name: str) -> bool:
    return bool(re.search("real|fake", name, re.IGNORECASE))


def split_named(name: str) -> str | None:
    """The split that a name stands for, if it stands for nothing else."""
    meaning = meaning_of(name.strip())
    return None if meaning.rest or meaning.label is not None else meaning.split


def parse_label(value: object, where: str, one_is: int = 1) -> int:
    """A word for real or fake in any case, or 0 and 1, where data sets disagree on what 1 means."""
    word = str(value).strip().lower()
    if (label := _LABELS.get(word)) is not None:
        return label
    try:
        return {1: one_is, 0: 1 - one_is}[parse_decimal(word)]  # type: ignore[index]
    except ValueError, KeyError:
        raise RaybatError(f"{where}: the label '{str(value)[:50]}' is not real, fake, 0 or 1.") from None
