import errno
import io
import os
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from support.media import make_moving_frames, write_video

from raybat.data.media import display, packets, video
from raybat.data.media.images import Unreachable, Unreadable, evenly_spaced
from raybat.data.media.kinds import is_video
from raybat.data.media.video import read_frames

FRAMES = make_moving_frames(60)
ORDINARY = {"g": "12", "bf": "3"}
TRIMMED = {"options": ORDINARY, "times": range(-7, 53)}  # the muxer hides the first seven behind an edit list
VIDEOS = {
    "h264.mp4": {"options": ORDINARY},
    "open-gop.mp4": {"options": {"x264-params": "keyint=8:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}},
    "trimmed.mp4": TRIMMED,
    "variable-rate.mkv": {"times": [n + n * n // 20 for n in range(60)]},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": "keyint=12:log-level=none"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "12"}},
    "av1.mp4": {"codec": "libsvtav1", "options": {"g": "12"}},
    "b-frames.avi": {"options": ORDINARY},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "mpeg2.m2v": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "mpeg2.mxf": {"codec": "mpeg2video"},
    "phone.3gp": {"codec": "mpeg4"},
    "phone.3g2": {"codec": "mpeg4"},
    "camcorder.MTS": {"options": ORDINARY},
    "interlaced.m2ts": {"options": {"x264-params": "keyint=12:tff=1"}},
    "broadcast.ts": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "vp8.ogv": {"codec": "libvpx", "options": {"g": "12"}},
    "raw.h264": {"options": ORDINARY},
    "raw.y4m": {"codec": "rawvideo"},
    "windows.wmv": {"codec": "wmv2"},
}
INTRA_REFRESH = "libx264", {"x264-params": "intra-refresh=1:keyint=10:bframes=0"}
GOP = "keyint=12:min-keyint=12:open-gop=1:bframes=4:b-adapt=0:scenecut=0"
H264, HEVC = ("libx264", {"x264-params": GOP}), ("libx265", {"x265-params": f"{GOP}:log-level=none"})


@pytest.fixture(params=["pyav", "decord"])
def decoder(request):
    if request.param == "decord":
        pytest.importorskip("decord")
    return request.param


def as_played(path):
    """Every frame that plain decoding gives."""
    with av.open(str(path)) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


def assert_exact(path, every, decoder):
    for count in (1, 2, 8, 32, 100):
        found = list(read_frames(str(path), count, decoder))
        assert [number for number, _ in found] == evenly_spaced(len(every), count)
        assert all(np.array_equal(pixels, every[number]) for number, pixels in found)


def write_stream(path, frames, codec="libx264", options=None, change=list, setup=lambda stream: None):
    """`change` gets the packets before they are written, and `setup` the stream before it encodes."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 25, options, height=frames[0].shape[0], width=frames[0].shape[1])
        setup(stream)
        encoded = [part for frame in frames for part in stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24"))]
        file.mux(change(encoded + stream.encode()))
    return str(path)


@pytest.mark.parametrize("name", ["a.avi", "a.mkv"])
def test_a_title_that_is_not_utf8_changes_nothing(tmp_path, name):
    path = tmp_path / name

    def titled(stream):
        stream.metadata["title"] = stream.container.metadata["title"] = "cafe noir"

    every = as_played(write_stream(path, FRAMES, setup=titled))
    assert path.read_bytes().count(b"cafe noir") == 2
    path.write_bytes(path.read_bytes().replace(b"cafe noir", "café noir".encode("latin-1")))
    assert_exact(path, every, "pyav")


@pytest.mark.parametrize("name", VIDEOS)
def test_frames_are_exact_and_evenly_spaced(tmp_path, name, decoder):
    every = as_played(write_video(tmp_path / name, FRAMES, **VIDEOS[name]))
    assert is_video(name) and len(every) == (53 if name == "trimmed.mp4" else 60)
    assert_exact(tmp_path / name, every, decoder)


def test_eight_of_thirty_two_are_not_the_first_eight():
    assert evenly_spaced(32, 8) == [0, 4, 9, 13, 18, 22, 27, 31]


def from_second_keyframe(encoded):
    return encoded[[number for number, packet in enumerate(encoded) if packet.is_keyframe][1] :]


def joined_late(encoded):
    return encoded[4:]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize(
    ("coding", "change"),
    [(INTRA_REFRESH, list), (INTRA_REFRESH, from_second_keyframe)]
    + [
        (coding, cut)
        for coding in (H264, HEVC, ("mpeg2video", {"bf": "2"}))
        for cut in (from_second_keyframe, joined_late)
    ],
)
def test_streams_and_lossless_cuts_give_what_a_player_shows(tmp_path, suffix, coding, change, decoder):
    every = as_played(write_stream(tmp_path / f"a.{suffix}", FRAMES, *coding, change))
    assert len(every) >= 40
    assert_exact(tmp_path / f"a.{suffix}", every, decoder)


@pytest.mark.parametrize("name", ["a.avi", "a.h264"])
def test_a_cut_without_display_times_is_counted_by_decoding(tmp_path, name):
    every = as_played(write_stream(tmp_path / name, FRAMES, *H264, from_second_keyframe))
    assert len(every) == 48
    assert_exact(tmp_path / name, every, "pyav")


def field_coded(levels):
    """H.264 with each frame as two uncompressed fields of one grey. Camcorders code fields apart, and x264 cannot."""

    def golomb(*numbers):
        return "".join(f"{number + 1:b}".zfill(2 * (number + 1).bit_length() - 1) for number in numbers)

    def unit(kind, bits, samples=b""):
        bits += "" if samples else "1"
        bits += "0" * (-len(bits) % 8)
        return bytes([0, 0, 0, 1, 0x60 | kind]) + int(bits, 2).to_bytes(len(bits) // 8) + samples

    sequence = f"{77:08b}{0:08b}{30:08b}" + golomb(0, 0, 2, 1) + "0" + golomb(0, 0) + "00100"
    picture = golomb(0, 0) + "00" + golomb(0, 0, 0) + "000" + golomb(0, 0, 0) + "000"
    for number, level in enumerate(levels):
        samples = bytes([level] * 256 + [128] * 128 + [0x80])
        top = golomb(0, 7, 0) + "0000" + "10" + golomb(number) + "00" + golomb(0, 25)
        bottom = golomb(0, 7, 0) + "0000" + "11" + "0" + golomb(0, 25)
        yield unit(7, sequence) + unit(8, picture) + unit(5, top, samples)
        yield unit(1, bottom, samples)


def test_two_fields_are_one_frame(tmp_path):
    path = str(tmp_path / "a.mts")
    with av.open(path, "w") as file:
        stream = file.add_mux_stream("h264", 50, width=16, height=32)
        for number, content in enumerate(field_coded(range(30, 230, 10))):
            packet = av.Packet(content)
            packet.stream, packet.time_base, packet.pts, packet.dts = stream, Fraction(1, 50), number, number
            file.mux(packet)
    with av.open(path) as file:
        assert sum(packet.size > 0 for packet in file.demux()) == 40
    assert len({frame.mean() for frame in as_played(path)}) == 20
    assert_exact(path, as_played(path), "pyav")


def test_an_ordinary_video_is_read_by_jumping_or_by_decord(tmp_path, decoder, monkeypatch):
    monkeypatch.setattr(video, {"pyav": "_decode", "decord": "_pyav"}[decoder], None)
    path = write_video(tmp_path / "a.mp4", FRAMES, options=ORDINARY)
    assert_exact(path, as_played(path), decoder)


def test_decord_by_itself_misreads_a_trimmed_video(tmp_path):
    decord = pytest.importorskip("decord")
    path = write_video(tmp_path / "a.mp4", FRAMES, **TRIMMED)
    assert len(decord.VideoReader(path)) != len(as_played(path))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_all_eight_orientations_come_out_upright(tmp_path, turns, mirrored, decoder):
    stored = np.ascontiguousarray(np.rot90(FRAMES[0][:, ::-1] if mirrored else FRAMES[0], -turns))
    path = write_stream(tmp_path / "a.mp4", [stored], setup=lambda s: s.set_display_rotation(90 * turns, mirrored))
    ((_, pixels),) = read_frames(path, 1, decoder)
    assert np.abs(pixels.astype(int) - FRAMES[0]).mean() < 6


def test_reading_the_orientation_does_not_keep_a_frame_alive():
    frame = av.VideoFrame(16, 16)
    references = sys.getrefcount(frame)
    assert display.is_shown_as_stored(frame, None) and sys.getrefcount(frame) == references
    assert not frame.side_data and sys.getrefcount(frame) > references


@pytest.mark.parametrize("turns", [0, 1])
def test_wide_pixels_are_made_square_before_turning(tmp_path, turns, decoder):
    def setup(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90 * turns)

    ((_, pixels),) = read_frames(write_stream(tmp_path / "a.mp4", [FRAMES[0][:, ::2].copy()], setup=setup), 1, decoder)
    assert np.abs(pixels.astype(int) - np.rot90(FRAMES[0], turns)).mean() < 8


@pytest.mark.parametrize("limits", [1, 2], ids=["limited", "full"])
@pytest.mark.parametrize("matrix", [1, 6], ids=["bt709", "bt601"])
def test_both_decoders_obey_the_matrix_and_the_range(tmp_path, matrix, limits, decoder):
    def setup(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, limits

    path = write_stream(tmp_path / "a.mp4", FRAMES[:3], setup=setup)
    assert_exact(path, as_played(path), decoder)


@pytest.mark.parametrize("name", ["index-first.mp4", "index-last.mp4", "cut.mkv"])
def test_a_header_that_overstates_the_length_is_found_out(tmp_path, name):
    write_video(tmp_path / name, FRAMES, container={"movflags": "faststart"} if "first" in name else None)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: len(content) * 2 // 3])
    with pytest.raises(Unreadable, match=r"truncated|cannot be decoded") as caught:
        list(read_frames(str(tmp_path / name), 10))
    assert not isinstance(caught.value, Unreachable)


@pytest.mark.parametrize("coding", [H264, HEVC, INTRA_REFRESH], ids=["h264", "hevc", "intra-refresh"])
@pytest.mark.parametrize("keyframe", [0, 2])
def test_a_wiped_keyframe_is_not_taken_for_a_cut(tmp_path, coding, keyframe):
    path = tmp_path / "a.mp4"
    with av.open(write_stream(path, FRAMES, *coding)) as file:
        packet = [packet for packet in file.demux() if packet.is_keyframe][keyframe]
    with path.open("r+b") as file:
        file.seek(packet.pos)
        file.write(bytes(packet.size))
    with pytest.raises(Unreadable, match=r"damaged|cannot be decoded"):
        list(read_frames(str(path), 32))


def test_a_failed_read_at_any_point_is_not_called_damage(tmp_path, monkeypatch, capfd):
    path, reads = write_video(tmp_path / "a.mkv", FRAMES, options={"qp": "0"}), []

    class Failing(io.FileIO):
        def read(self, size):
            reads.append(size)
            if len(reads) == failing:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return super().read(size)

    monkeypatch.setattr(packets, "FileIO", Failing)
    failing = 0
    assert len(list(read_frames(path, 5))) == 5 and len(reads) > 4
    for failing in range(1, len(reads) + 1):  # noqa: B007
        reads.clear()
        with pytest.raises(Unreachable, match="cannot be reached: Input/output error"):
            list(read_frames(path, 5))
    assert not capfd.readouterr().err


def test_audio_a_playlist_and_a_slow_file_are_refused(tmp_path):
    with av.open(str(tmp_path / "audio.mp4"), "w") as file:
        stream, frame = (
            file.add_stream("aac", 8000),
            av.AudioFrame.from_ndarray(np.zeros((1, 4096), "f"), "fltp", "mono"),
        )
        frame.sample_rate = 8000
        file.mux([*stream.encode(frame), *stream.encode()])
    with pytest.raises(Unreadable, match="no video stream"):
        list(read_frames(str(tmp_path / "audio.mp4"), 1))
    path = write_video(tmp_path / "a.mp4", FRAMES)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with pytest.raises(Unreadable, match="cannot be decoded"):
        list(read_frames(str(tmp_path / "list.mp4"), 1))
    with pytest.raises(TimeoutError):
        list(read_frames(path, 1, deadline=0))
