"""Data of a real set's size, for timings that do not depend on what the pixels show."""

from pathlib import Path

import cv2

from raybat.data.media.images import resize
from raybat.data.preparation import Recipe, prepare_store
from raybat.data.store import Store
from raybat.data.synthetic import write_synthetic
from raybat.storage import Location

FRAMES = 10


def drawn_folder(folder: Path, crops: int, side: int = 256) -> Path:
    """Synthetic faces as JPEG files, half of them fake."""
    source = write_synthetic(folder / "drawn", crops // (2 * FRAMES), FRAMES, kinds=("Blend",))
    for file in list(source.rglob("*.png")):
        cv2.imwrite(str(file.with_suffix(".jpg")), resize(cv2.imread(str(file)), side, side))
        file.unlink()
    return source


def drawn_store(folder: Path, crops: int) -> Store:
    return prepare_store(Location.of(drawn_folder(folder, crops)), Location.of(folder / "store"), Recipe())
