import os
from pathlib import Path

import numpy as np
import pytest
from drawn_faces import draw_face
from PIL import Image
from support.media import make_moving_frames, write_video

from raybat.data.media import kinds
from raybat.data.media.cropping import Cropping, crops_of, file_frames
from raybat.data.media.images import Unreachable, Unreadable, png
from raybat.storage import Location

FRAMES = make_moving_frames(5)


def numbers(file):
    return [number for number, _ in file_frames(Location.of(file), 3, Cropping())]


def refusal(file):
    with pytest.raises(Unreadable) as caught:
        numbers(file)
    return type(caught.value), str(caught.value)


def test_each_name_is_of_at_most_one_kind():
    tests = {"video": kinds.is_video, "image": kinds.is_image, "no sample": kinds.is_no_sample}
    expected = {
        "video": ["a.3gp", "a/b.MTS", "a.m2ts", "a.txt.mp4"],
        "image": ["a.HEIC", "a.jfif", "a.gif", "a.webp"],
        "no sample": ["a/Thumbs.db", "a/README", "a.tar.gz", "a.mp4.json", "a.npy", "a.wav"],
        "": ["a.cr2", "readme/a", "a.mp4.part"],
    }
    for kind, names in expected.items():
        assert all(" ".join(key for key, test in tests.items() if test(name)) == kind for name in names)
    assert list(filter(kinds.can_be_animated, expected["image"])) == ["a.gif", "a.webp"]


def test_videos_animations_and_stills_are_read_here_and_from_a_bucket(tmp_path, aws):
    write_video(tmp_path / "a.3gp", FRAMES)
    first, *rest = map(Image.fromarray, FRAMES)
    first.save(tmp_path / "a.gif", append_images=rest)
    (tmp_path / "a.png").write_bytes(png(FRAMES[0]))
    for name, expected in {"a.3gp": [0, 2, 4], "a.gif": [0, 2, 4], "a.png": [0]}.items():
        Location(f"s3://bucket/{name}").write_bytes((tmp_path / name).read_bytes())
        assert numbers(tmp_path / name) == numbers(f"s3://bucket/{name}") == expected
    assert refusal("s3://bucket/gone.mp4") == (Unreachable, "does not exist")


@pytest.mark.parametrize("suffix", ["mp4", "png"])
@pytest.mark.parametrize(
    ("make", "kind", "reason"),
    [
        (lambda path: None, Unreachable, "does not exist"),
        (lambda path: path.symlink_to("nowhere"), Unreachable, "is a broken link"),
        (lambda path: path.symlink_to(path), Unreachable, "is a broken link"),
        (Path.touch, Unreadable, "is empty"),
        (os.mkfifo, Unreadable, "is not a regular file"),
        (lambda path: path.write_text("some words"), Unreadable, "cannot be decoded"),
    ],
)
def test_what_cannot_be_reached_is_told_from_what_is_bad(tmp_path, suffix, make, kind, reason):
    make(tmp_path / f"a.{suffix}")
    found, message = refusal(tmp_path / f"a.{suffix}")
    assert found is kind and message.startswith(reason)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read anything")
@pytest.mark.parametrize("name", ["a.mp4", "a.png"])
def test_a_forbidden_file_cannot_be_reached(tmp_path, name):
    (tmp_path / name).write_text("x")
    (tmp_path / name).chmod(0)
    assert refusal(tmp_path / name) == (Unreachable, "cannot be reached: Permission denied")


def test_an_image_that_its_face_fills_is_kept_but_a_frame_is_aligned(face_model):
    image, cropping = draw_face(np.zeros((512, 512, 3), np.uint8), 60, 60, 400), Cropping(face_model=face_model)
    (kept,), (aligned,) = crops_of(image, cropping, from_video=False), crops_of(image, cropping, from_video=True)
    assert kept.face is None and np.array_equal(kept.pixels[40:, 40:200][0], image[80, 80:400:2])
    assert aligned.face.size == pytest.approx(400, abs=4) and aligned.pixels.shape == (256, 256, 3)
