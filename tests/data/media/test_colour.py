import struct

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms
from support.media import make_moving_frames, read_image

from raybat.data.media.colour import BT709, BT2020, HLG, PQ
from raybat.data.media.video import read_frames

SCENE = make_moving_frames(1, 256, 320)[0] // 2 + 64
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


def signal_of(transfer):
    """The scene as 16-bit RGB, by BT.2100, with its white at 203 nits."""
    light = (SCENE / 255) ** 2.4 @ TO_BT2020.T
    if transfer == PQ:
        power = (light * 203 / 10000) ** (2610 / 16384)
        signal = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    elif transfer == HLG:
        shown = light * 203 / 1000
        scene = shown * (shown @ [0.2627, 0.6780, 0.0593])[..., None] ** (1 / 1.2 - 1)
        upper = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    else:
        signal = light ** (1 / 2.4)
    return (signal * 65535).round().astype(np.uint16)


def error_of(pixels):
    return np.abs(pixels.astype(int) - SCENE).mean()


@pytest.mark.parametrize("decoder", ["pyav", "decord"])
@pytest.mark.parametrize(("transfer", "depth"), [(HLG, "10le"), (PQ, "10le"), (BT709, "")])
def test_hdr_and_wide_gamut_video_shows_the_same_scene(tmp_path, transfer, depth, decoder):
    if decoder == "decord":
        pytest.importorskip("decord")
    path = str(tmp_path / "a.mov")
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 25, {"qp": "1"}, width=320, height=256, pix_fmt=f"yuv420p{depth}")
        codec = stream.codec_context
        codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range = 9, BT2020, transfer, 1
        frame = av.VideoFrame.from_ndarray(signal_of(transfer), format="rgb48le")
        frame = frame.reformat(format=codec.pix_fmt, dst_colorspace="BT2020", dst_color_range="MPEG")
        file.mux([*stream.encode(frame), *stream.encode()])
    with av.open(path) as file:
        assert error_of(next(file.decode()).to_ndarray(format="rgb24")) > 6
    ((_, pixels),) = read_frames(path, 1, decoder)
    assert error_of(pixels) < 3


def test_an_hdr_photograph_shows_the_same_scene(tmp_path):
    file = pillow_heif.from_bytes("RGB;16", (320, 256), signal_of(HLG).tobytes())
    file.save(tmp_path / "a.hif", quality=95, transfer_characteristics=HLG, color_primaries=BT2020)
    assert error_of(read_image(str(tmp_path / "a.hif"))) < 3


def test_a_colour_profile_is_obeyed_and_srgb_changes_nothing(tmp_path):
    standard = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # The same profile, with the red and the blue primary exchanged.
    exchanged = bytearray(standard)
    for entry in range(132, 132 + 12 * struct.unpack_from(">I", standard, 128)[0], 12):
        tag = standard[entry : entry + 4]
        exchanged[entry : entry + 4] = {b"rXYZ": b"bXYZ", b"bXYZ": b"rXYZ"}.get(tag, tag)
    cases = {standard: (SCENE, 0), b"no profile": (SCENE, 0), bytes(exchanged): (SCENE[..., ::-1], 1)}
    for profile, (stored, tolerance) in cases.items():
        Image.fromarray(stored).save(tmp_path / "a.png", icc_profile=profile)
        assert error_of(read_image(str(tmp_path / "a.png"))) <= tolerance
