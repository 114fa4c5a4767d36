"""Small trees of files, and drawn footage to fill them with."""

import itertools
import sys
from functools import cache

import cv2
import numpy as np
from support.media import write_files

from raybat.data.layouts.reading import read_tree
from raybat.data.layouts.tree import Tree
from raybat.data.media.images import resize
from raybat.data.splits import assign_splits
from raybat.storage import Location


def reading_of(root, media=(), labels=None, source=""):
    """`media` are written as files that cannot be decoded, so that only their names speak."""
    write_files(write_files(root, media), labels or {})
    return read_tree(Tree.scan(Location.of(root / source)))


def read(root, media=(), labels=None, source=""):
    """The layout, the sources by path, and their groups by path."""
    reading = reading_of(root, media, labels, source)
    sources = {source.clip.path: source for source in reading.sources}
    groups = [own.group for own in assign_splits(reading.sources, (60, 20, 20), 0, {})]
    return reading.layout, sources, dict(zip(sources, groups, strict=True))


def facts(sources, *names):
    return [tuple(getattr(source, name) for name in names) for source in sources.values()]


def lines_run(call):
    """The call's result, and the lines of Python that it ran. Unlike time, that is the same on every machine."""
    events = itertools.count()

    def trace(*_):
        next(events)
        return trace

    sys.settrace(trace)
    try:
        return call(), next(events)
    finally:
        sys.settrace(None)


@cache
def _scene(footage):
    rng = np.random.default_rng([7, footage])
    wall = resize(rng.normal(rng.uniform(70, 180, 3), 45, (5, 5, 3)).astype(np.float32), 80, 80)
    cv2.ellipse(wall, (40, 42), (17, 23), 0, 0, 360, (rng.uniform(120, 220) * np.array([1, 0.8, 0.7])).tolist(), -1)
    return wall


def picture(footage, frame=0, fake=False):
    """One frame of a piece of footage, 64 px. The camera drifts, and a fake has its middle tinted."""
    rng = np.random.default_rng([footage, frame, fake])
    top, left = 8 + np.rint(2 * np.sin([frame / 3, frame / 5])).astype(int)
    image = _scene(footage)[top : top + 64, left : left + 64] + rng.normal(0, 3, (64, 64, 1))
    image[26:42, 25:39] += (-6, 0, 6) if fake else 0
    return image.clip(0, 255).astype(np.uint8)


def write_pictures(root, pictures, quality=95, side=64):
    """`pictures` maps each path to the arguments of `picture`."""
    for path, shown in pictures.items():
        image = resize(picture(*shown), side, side)[..., ::-1]
        options = [cv2.IMWRITE_JPEG_QUALITY, quality] if path.endswith(".jpg") else []
        write_files(root, [path], cv2.imencode(path[path.rfind(".") :], image, options)[1].tobytes())
    return root


def random_names(footages, frames, seed=0, folder=""):
    """Reals and fakes of each piece of footage, under names that say nothing."""
    rng = np.random.default_rng(seed)
    return {
        f"{folder}{kind}/{rng.bytes(8).hex()}.jpg": (footage, frame, kind == "fake")
        for footage in footages
        for frame in frames
        for kind in ("real", "fake")
    }


def splits_by(store, key):
    """The splits that the used files of each `key(path)` lie in."""
    return store.manifest.groupby(store.manifest.file.map(key)).split.agg(frozenset).to_dict()
