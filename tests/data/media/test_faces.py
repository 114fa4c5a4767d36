import numpy as np
import pytest
from drawn_faces import LANDMARKS, draw_face
from hypothesis import given, settings
from hypothesis import strategies as st
from support.media import read_image

from raybat.data.media import faces
from raybat.data.media.images import resize, scaled
from raybat.data.media.video import read_frames

TARGET = ((faces.TEMPLATE / 112 - 0.5) / 1.3 + 0.5) * 256


def blank(width, height):
    return np.full((height, width, 3), 110, np.uint8)


def boxes(found):
    return np.array([face.box[:3] for face in found])


@pytest.mark.parametrize(
    ("size", "place"),
    [
        ((128, 96), (30, 20, 48)),
        ((300, 300), (10, 10, 280)),  # it fills the image
        ((1920, 1080), (900, 300, 400)),
        ((960, 540), (700, 400, 24)),
        ((1920, 1080), (700, 500, 48)),
        ((1080, 1920), (500, 1700, 24)),  # only the unshrunk search finds it
        ((3840, 2160), (3700, 2000, 60)),
    ],
)
def test_a_face_of_any_size_is_found_where_it_is(face_model, size, place):
    (face,) = faces.find_faces(draw_face(blank(*size), *place), face_model)
    left, top, side = place
    assert face.box == pytest.approx((left, top, side, side), abs=3)
    expected = complex(left + side / 2, top + side / 2) + side * LANDMARKS
    assert np.abs(face.landmarks @ [1, 1j] - expected).max() < 3


@settings(max_examples=15)
@given(left=st.integers(1780, 1960), side=st.integers(36, 160))
def test_a_face_on_the_seam_of_two_tiles_is_found_once(face_model, left, side):
    found = faces.find_faces(draw_face(blank(3840, 240), left, 40, side), face_model, every=True)
    np.testing.assert_allclose(boxes(found), [(left, 40, side)], atol=6)


def test_a_small_face_beside_a_large_one_is_sought_only_if_every_face_is_wanted(face_model):
    image = draw_face(draw_face(blank(1920, 1080), 300, 300, 400), 1500, 200, 40)
    np.testing.assert_allclose(boxes(faces.find_faces(image, face_model)), [(300, 300, 400)], atol=3)
    every = faces.find_faces(image, face_model, every=True)
    np.testing.assert_allclose(boxes(every), [(300, 300, 400), (1500, 200, 40)], atol=3)


@pytest.mark.parametrize(("side", "tilt"), [(60, 0), (100, 25), (600, -15)])
def test_alignment_undoes_place_size_and_tilt(face_model, side, tilt):
    image = draw_face(blank(3 * side, 2 * side), side, side // 2, side, tilt)
    crop = faces.align(image, faces.find_faces(image, face_model)[0], 256)
    (found,) = faces.find_faces(crop, face_model)
    assert np.abs(found.landmarks - TARGET).max() < 4 and faces.fills(crop, found)


@pytest.mark.parametrize("factor", [1, 4])
def test_alignment_puts_yunets_landmarks_on_the_template(samples, yunet, factor):
    ((_, frame),) = read_frames(str(samples / "ffpp_c40_videos/Real/000.mp4"), 1)
    frame = scaled(frame, factor)
    crop = faces.align(frame, faces.find_faces(frame, yunet)[0], 256)
    found = faces.find_faces(crop, yunet)[0]
    assert np.abs(found.landmarks - TARGET).max() < 10 and faces.fills(crop, found)


@pytest.mark.parametrize(("size", "side"), [((3840, 2160), 130), ((1920, 1080), 64)])
def test_yunet_finds_a_small_head_alone_and_beside_a_large_one(samples, yunet, size, side):
    for path in sorted(samples.glob("ffpp_deepfakes_faces/real/*/0.jpg"))[:3]:
        image, head = blank(*size), read_image(str(path))
        image[500 : 500 + side, 700 : 700 + side] = resize(head, side, side)
        (alone,) = faces.find_faces(image, yunet)
        assert np.abs(alone.centre - [700 + side / 2, 500 + side / 2]).max() < side / 4
        image[300:800, 1200:1700] = resize(head, 500, 500)
        large, small = faces.find_faces(image, yunet, every=True)
        assert large.size > 250 and small.box == pytest.approx(alone.box, abs=2)
