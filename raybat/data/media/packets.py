"""Open a video, and list its packets without decoding them."""

import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from io import FileIO
from typing import Any

import av

from raybat.data.media.images import Unreadable, check_frame_size, reaching

_FORMATS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,flv,ogg,mxf,dv,yuv4mpegpipe,h264,hevc,gif"
# A file that is really a playlist must not make FFmpeg open other files or addresses.
_THIS_FILE_ONLY = {"protocol_whitelist": "none", "format_whitelist": _FORMATS}


@dataclass
class Index:
    """A video's packets in decoding order."""

    times: list[Any] = field(default_factory=list)
    keyframes: list[bool] = field(default_factory=list)
    shown: list[int] = field(default_factory=list)  # positions of the packets that become frames, in display order
    start: int = 0  # the first keyframe. A recording that joined a stream late has packets before it
    timed: bool = True  # whether each frame is one packet, with a display time of its own
    interlaced: bool = False
    aspect: Fraction | None = None  # of a pixel
    container: str = ""
    codec: str = ""


class _WatchedFile:
    """Keeps a failed read for later. FFmpeg takes one for the end of the file, and reports some damage as EIO."""

    def __init__(self, file: FileIO) -> None:
        self.file, self.name, self.tell = file, file.name, file.tell
        self.failure: OSError | None = None

    def read(self, size: int) -> bytes:
        try:
            return self.file.read(size)
        except OSError as error:
            self.failure = error
            return b""

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self.file.seek(offset, whence)
        except OSError as error:
            if error.errno != errno.EINVAL:  # which is for an absurd offset, from a damaged header
                self.failure = error
            return -errno.EINVAL


@contextmanager
def open_video(path: str) -> Iterator[Any]:
    """The file's video stream. Raises `Unreachable` if any read failed, whatever FFmpeg made of that."""
    with reaching():
        file = _WatchedFile(FileIO(path))
    try:
        with av.open(file, "r", container_options=_THIS_FILE_ONLY) as container:
            yield _video_stream(container)
    except av.FFmpegError as error:
        raise Unreadable(f"cannot be decoded: {error.strerror}") from None
    finally:
        with reaching():
            file.file.close()
            if file.failure:
                raise file.failure


def _video_stream(container: Any) -> Any:
    for stream in container.streams.video:
        if not stream.disposition & stream.disposition.attached_pic and stream.codec_context:  # cover art
            stream.codec_context.thread_count = 1  # videos, not frames, are spread over the cores
            return stream
    raise Unreadable("has no video stream")


def read_packets(container: Any, deadline: float, *streams: Any) -> Iterator[Any]:
    for packet in container.demux(*streams):
        if time.monotonic() > deadline:
            raise TimeoutError
        if packet.size:
            yield packet


def _check_late_start(stream: Any, index: Index, keyframe: Any) -> None:
    """A wiped keyframe loses its flag, as if the stream had been joined late. The container's own list still has it."""
    if index.container in ("mov", "matroska", "avi") and keyframe.dts is not None:
        listed = next((entry for entry in stream.index_entries if entry.is_keyframe), None)
        if listed is not None and listed.timestamp < keyframe.dts:
            raise Unreadable("is damaged: its first keyframe could not be decoded")


def scan(stream: Any, deadline: float) -> Index:
    """Count the packets. A header's frame count can be wrong, and a trimmed file holds frames that are not shown."""
    container, codec = stream.container, stream.codec_context
    check_frame_size(codec.width, codec.height)
    index = Index(aspect=stream.sample_aspect_ratio, container=container.format.name.split(",")[0], codec=codec.name)
    index.interlaced = codec.field_order > 1  # 0 is unknown, and 1 progressive
    ends: dict[int, int] = {}
    started = False
    for packet in read_packets(container, deadline):
        own, stamp = packet.stream_index, packet.dts if packet.pts is None else packet.pts
        ends[own] = max(ends.get(own, 0), (stamp or 0) + (packet.duration or 0))
        if own == stream.index:
            if packet.is_corrupt:
                raise Unreadable(f"is truncated: it breaks off in frame {len(index.times)}")
            if packet.is_keyframe and index.times and not started:
                _check_late_start(stream, index, packet)
                index.start = len(index.times)
            started = started or packet.is_keyframe
            if not packet.is_discard:
                index.shown.append(len(index.times))
            index.times.append(packet.pts)
            index.keyframes.append(packet.is_keyframe)
    index.shown = [position for position in index.shown if position >= index.start]
    if not index.shown:
        raise Unreadable("has no frames")
    held = max(float(end * (container.streams[own].time_base or 0)) for own, end in ends.items())
    promised = (container.duration or 0) / av.time_base
    if held < 0.95 * promised - 0.25:
        raise Unreadable(f"is truncated: it holds {held:.1f} of {promised:.1f} seconds")
    times = index.times[index.start :]
    distinct = None not in times and len(set(times)) == len(times)
    # AVI stores no display times: those that FFmpeg makes up are in decoding order.
    index.timed = distinct and index.container != "avi"
    if index.timed:
        index.shown.sort(key=index.times.__getitem__)
    return index
