"""Frame sampling against decord, and how preparing scales: python -m benchmarks.video VIDEO_FOLDER...

The first folder needs real/ and fake/ folders, and RAYBAT_FACE_MODEL or access to the face model's hub.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import decord

from benchmarks.timing import command, in_turn, show
from raybat.data.media.images import evenly_spaced
from raybat.data.media.video import read_frames
from raybat.terminal import table


def with_raybat(paths: list[Path], count: int) -> None:
    for path in paths:
        list(read_frames(str(path), count))


def with_decord(paths: list[Path], count: int) -> None:
    for path in paths:
        reader = decord.VideoReader(str(path), num_threads=1)
        reader.get_batch(evenly_spaced(len(reader), count)).asnumpy()


def scaling(source: Path, videos: int = 20) -> None:
    paths, rows = sorted(source.rglob("*.mp4")), []
    chosen = [paths[index] for index in evenly_spaced(len(paths), videos)]
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            for number, path in enumerate(chosen * copies):
                link = Path(folder, "set", path.parent.name, f"video{number}.mp4")
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path.absolute())
            words = (
                sys.executable,
                "-m",
                "raybat",
                "prepare",
                f"{folder}/set",
                "--out",
                f"{folder}/store",
                "--frames",
                10,
            )
            rows.append([videos * copies, *command(words)])
    print(f"\nraybat prepare\n{table(['videos', 'seconds', 'peak MB'], rows)}")


def main(folders: list[Path]) -> None:
    for folder in folders:
        found = sorted(folder.rglob("*.mp4"))
        paths = [found[index] for index in evenly_spaced(len(found), 12)]
        for count in (10, 32):
            calls = {"raybat": partial(with_raybat, paths, count), "decord": partial(with_decord, paths, count)}
            show(
                f"{count} frames from {len(paths)} videos of {folder.name}, each decoder on one thread",
                in_turn(calls, 3, 1),
            )
    scaling(folders[0])


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
