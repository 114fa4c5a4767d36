import errno
import io
import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.media import make_moving_frames, read_image

from raybat.data.media import images
from raybat.data.media.images import Unreachable, Unreadable, image_frames
from raybat.data.media.kinds import is_image

FRAMES = make_moving_frames(9)
PICTURES = [Image.fromarray(frame) for frame in FRAMES]
STILLS = ("jpg", "jfif", "png", "gif", "webp", "bmp", "tif", "avif", "heic", "HEIF", "jp2", "ppm")


def save(path, pictures, **options):
    if path.suffix.lower() in (".heic", ".heif"):
        file = pillow_heif.from_pillow(pictures[0])
        for picture in pictures[1:]:
            file.add_from_pillow(picture)
        file.save(path, quality=95, **options)
    else:
        first, *rest = (picture.copy() for picture in pictures)  # saving leaves its options on an image
        first.save(path, save_all=bool(rest), append_images=rest, quality=95, **options)
    return str(path)


def nearest(pixels):
    errors = [np.abs(pixels.astype(int) - frame).mean() for frame in FRAMES]
    assert min(errors) < 10
    return int(np.argmin(errors))


@pytest.mark.parametrize("suffix", STILLS)
def test_a_still_is_one_frame(tmp_path, suffix):
    path = save(tmp_path / f"a.{suffix}", PICTURES[3:4])
    assert is_image(path) and [(number, nearest(pixels)) for number, pixels in image_frames(path, 5)] == [(0, 3)]


@pytest.mark.parametrize("suffix", ["gif", "webp", "png", "apng", "avif"])
def test_an_animation_gives_evenly_spaced_frames(tmp_path, suffix):
    path = save(tmp_path / f"a.{suffix}", PICTURES)
    assert [(number, nearest(pixels)) for number, pixels in image_frames(path, 3)] == [(0, 0), (4, 4), (8, 8)]
    assert len(list(image_frames(path, 32))) == 9
    with pytest.raises(TimeoutError):
        list(image_frames(path, 3, deadline=0))


def test_the_cover_of_an_animation_is_not_one_of_its_frames(tmp_path):
    path = save(tmp_path / "a.png", PICTURES[::4], default_image=True)
    assert [(number, nearest(pixels)) for number, pixels in image_frames(path, 5)] == [(0, 4), (1, 8)]


@pytest.mark.parametrize(
    ("name", "options", "main"),
    [("a.jpg", {"format": "MPO"}, 0), ("a.tif", {}, 0), ("a.heic", {"primary_index": 1}, 4)],
)
def test_further_pictures_of_a_photograph_are_no_animation(tmp_path, name, options, main):
    path = save(tmp_path / name, PICTURES[::4], **options)
    assert [nearest(pixels) for _, pixels in image_frames(path, 5)] == [main]


@pytest.mark.parametrize("suffix", ["png", "jpg", "heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_all_eight_orientations_come_out_upright(tmp_path, suffix, orientation):
    turns, mirrored = {1: (0, 0), 2: (0, 1), 3: (2, 0), 4: (2, 1), 5: (1, 1), 6: (1, 0), 7: (3, 1), 8: (3, 0)}[
        orientation
    ]
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(np.rot90(FRAMES[0][:, ::-1] if mirrored else FRAMES[0], turns))
    assert nearest(read_image(save(tmp_path / f"a.{suffix}", [stored], exif=exif.tobytes()))) == 0


def test_alpha_grey_and_sixteen_bits_come_out_as_rgb(tmp_path):
    colour, grey = FRAMES[0], FRAMES[0][..., 0]
    Image.fromarray(colour).convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(grey).save(tmp_path / "grey.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for name, expected in {"alpha": colour, "grey": grey[..., None], "deep": grey[..., None]}.items():
        found = read_image(str(tmp_path / f"{name}.png"))
        np.testing.assert_array_equal(found, np.broadcast_to(expected, colour.shape))


@pytest.mark.parametrize("suffix", ["jpg", "png", "gif", "webp", "heic", "avif"])
def test_a_truncated_image_is_refused_for_its_content(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    save(path, PICTURES[:1] if suffix == "jpg" else PICTURES)
    path.write_bytes(path.read_bytes()[: 900 if suffix == "heic" else -300])
    with pytest.raises(Unreadable, match="cannot be decoded") as caught:
        list(image_frames(str(path), 3))
    assert not isinstance(caught.value, Unreachable)


@pytest.mark.parametrize("suffix", ["jpg", "png", "gif", "webp", "tif", "heic"])
def test_any_changed_byte_gives_frames_or_a_fault_of_content(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    save(path, PICTURES[:1] if suffix == "jpg" else PICTURES[:3])
    content = path.read_bytes()

    @given(st.integers(0, 600), st.integers(0, 255))
    def check(position, value):
        path.write_bytes(content[:position] + bytes([value]) + content[position + 1 :])
        try:
            assert all(pixels.shape[2:] == (3,) for _, pixels in image_frames(str(path), 3))
        except Unreadable as error:
            assert not isinstance(error, Unreachable) and "\n" not in str(error)

    check()


def test_a_huge_image_is_refused(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "a.png")
    with pytest.raises(Unreadable, match="too large: 9000×9000"):
        read_image(str(tmp_path / "a.png"))


def test_a_failed_read_is_not_called_damage(tmp_path, monkeypatch):
    class Failing(io.FileIO):
        def read(self):
            raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(images, "open", lambda path, *_, **__: Failing(path), raising=False)
    with pytest.raises(Unreachable, match="cannot be reached: Stale file handle"):
        read_image(save(tmp_path / "a.png", PICTURES[:1]))


def test_an_ordinary_image_needs_no_further_library(tmp_path):
    code = (
        "import sys; from raybat.data.media.images import image_frames; list(image_frames(sys.argv[1], 1));"
        "assert not {'av', 'pillow_heif', 'PIL.ImageCms', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, save(tmp_path / "a.jpg", PICTURES[:1])], check=True)
