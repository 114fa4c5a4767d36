"""Exact, evenly spaced frames of a video, decoding no more of it than they need."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from time import monotonic
from typing import Any

import numpy as np
from av.video.reformatter import VideoReformatter

from raybat.data.media.display import displayed, is_shown_as_stored
from raybat.data.media.images import Unreadable, evenly_spaced
from raybat.data.media.packets import Index, open_video, read_packets, scan
from raybat.errors import RaybatError

TRIAL_PACKETS = 6  # enough to meet a second field, or a frame that leans on one from before a cut


@dataclass(frozen=True)
class _Video:
    path: str
    index: Index
    deadline: float


def read_frames(
    path: str, count: int, decoder: str = "pyav", deadline: float = float("inf")
) -> Iterator[tuple[int, np.ndarray]]:
    """Up to `count` frames from the first to the last, as their number and upright RGB pixels [H, W, 3].

    Raises `Unreadable` for a damaged file, `Unreachable` if reading it fails, and `TimeoutError` once
    `time.monotonic()` passes `deadline`.
    """
    with open_video(path) as stream:
        video = _Video(path, scan(stream, deadline), deadline)
    if decoder == "decord" and _suits_decord(video):
        yield from _decord(video, count)
        return
    converter = VideoReformatter()  # a frame's own would be set up anew each time
    for number, frame in _pyav(video, count):
        yield number, displayed(frame, video.index.aspect, converter)


def _pyav(video: _Video, count: int) -> Iterator[tuple[int, Any]]:
    """Trust the index, and jump between keyframes, for as long as the decoder bears that out."""
    if not video.index.timed or video.index.interlaced:
        video = _recounted(video)
    wanted = evenly_spaced(len(video.index.shown), count)
    jumps = _by_jumping(video, wanted)
    first = next(jumps, None)
    if first is None and video.index.timed:
        video = _from_first_whole_frame(video)
        wanted = evenly_spaced(len(video.index.shown), count)
        jumps = _by_jumping(video, wanted)
    found = 0
    for pair in chain([first] if first else [], jumps):
        found += 1
        yield pair
    if found < len(wanted):
        for pair in _in_order(video, wanted[found:]):
            found += 1
            yield pair
    if found < len(wanted):
        raise Unreadable(f"is damaged: {found} of {len(wanted)} frames could be decoded")


def _decode(video: _Video, packets: int | None = None) -> Iterator[Any]:
    """Every frame that a player would show, or those of the first few `packets`."""
    with open_video(video.path) as stream:
        usable = islice(read_packets(stream.container, video.deadline, stream), video.index.start, None)
        for packet in chain(islice(usable, packets), [None]):
            for frame in stream.codec_context.decode(packet):
                if frame.is_corrupt:
                    raise Unreadable("is damaged: the decoder had to guess at part of a frame")
                yield frame


def _recounted(video: _Video) -> _Video:
    """Count by decoding, if the first packets are not a frame each. Camcorders store a frame as two fields."""
    index = video.index
    expected = sum(position < index.start + TRIAL_PACKETS for position in index.shown)
    if sum(1 for _ in _decode(video, TRIAL_PACKETS)) == expected:
        return video
    total = sum(1 for _ in _decode(video))
    if not total:
        raise Unreadable("is damaged: no frame could be decoded")
    return replace(video, index=replace(index, shown=index.shown[:total], timed=False))


def _from_first_whole_frame(video: _Video) -> _Video:
    """Leave out the first frames of a cut, which lean on frames that were cut away. No player shows them."""
    index, first = video.index, next(_decode(video), None)
    if first is None or first.pts is None:
        raise Unreadable("is damaged: no frame could be decoded")
    shown = [position for position in index.shown if index.times[position] >= first.pts]
    if not shown or (first.key_frame and any(index.keyframes[position] for position in {*index.shown} - {*shown})):
        raise Unreadable("is damaged: its first keyframe could not be decoded")
    return replace(video, index=replace(index, shown=shown))


def _in_order(video: _Video, wanted: Sequence[int]) -> Iterator[tuple[int, Any]]:
    index = video.index
    numbers = {index.times[index.shown[number]] if index.timed else number: number for number in wanted}
    for counted, frame in enumerate(_decode(video)):
        number = numbers.pop(frame.pts if index.timed else counted, None)
        if number is not None:
            yield number, frame


def _needed(index: Index, targets: Sequence[int]) -> list[bool]:
    """The packets from each target back to its keyframe. The rest of each GOP is never decoded."""
    needed = [False] * len(index.times)
    for target in targets:
        position = target
        # In an open GOP, a frame that is shown before its keyframe also leans on the GOP before.
        while position > index.start and not (
            index.keyframes[position] and index.times[position] <= index.times[target]
        ):
            position -= 1
        needed[position : target + 1] = [True] * (target + 1 - position)
    return needed


def _decode_needed(video: _Video, targets: Sequence[int]) -> Iterator[Any]:
    """Ends early at a corrupt frame, or at a keyframe that is no whole picture, as with intra refresh."""
    needed, keep = [*_needed(video.index, targets), False], set(targets)
    jumped = False
    with open_video(video.path) as stream:
        codec, packets = stream.codec_context, read_packets(stream.container, video.deadline, stream)
        for position, packet in enumerate(islice(packets, max(targets) + 1)):
            if not needed[position]:
                continue
            if codec.name == "h264":  # HEVC's "non-reference" frames may still serve a higher temporal layer
                codec.skip_frame = "DEFAULT" if position in keep else "NONREF"
            frames = codec.decode(packet)
            if not needed[position + 1]:
                frames += codec.decode(None)
            for frame in frames:
                if frame.is_corrupt or (jumped and not frame.key_frame):
                    return
                jumped = False
                yield frame
            if not needed[position + 1]:
                codec.flush_buffers()
                jumped = True


def _by_jumping(video: _Video, wanted: Sequence[int]) -> Iterator[tuple[int, Any]]:
    """The wanted frames in order, up to the first that cannot be had from its keyframe."""
    index = video.index
    if not index.timed:
        return
    targets, found = [index.shown[number] for number in wanted], 0
    for frame in _decode_needed(video, targets):
        if found < len(wanted) and frame.pts == index.times[targets[found]]:
            yield wanted[found], frame
            found += 1


def _import_decord() -> Any:
    try:
        import decord
    except ImportError:
        raise RaybatError("--decoder decord needs the decord extra: pip install '.[decord]'") from None
    return decord


def _suits_decord(video: _Video) -> bool:
    """Whether this is plain H.264. On other video decord gives wrong frames with no error, so PyAV reads that."""
    _import_decord()
    index = video.index
    if index.codec != "h264" or index.container not in ("mov", "matroska") or index.interlaced:
        return False
    keyframes = [number for number, position in enumerate(index.shown) if index.keyframes[position]]
    open_gop = any(index.shown[number] != number for number in keyframes)
    if open_gop or len(index.shown) != len(index.times):
        return False
    trial = sorted({0, *keyframes[-1:]})  # the last keyframe is no whole picture under intra refresh
    frames = [frame for _, frame in _by_jumping(video, trial)]
    return len(frames) == len(trial) and all(
        frame.key_frame and frame.format.name == "yuv420p" and is_shown_as_stored(frame, index.aspect)
        for frame in frames
    )


def _decord(video: _Video, count: int) -> Iterator[tuple[int, np.ndarray]]:
    decord = _import_decord()
    try:
        reader = decord.VideoReader(video.path, num_threads=1)
        for number in evenly_spaced(len(video.index.shown), count):
            if monotonic() > video.deadline:
                raise TimeoutError
            yield number, reader[number].asnumpy()
    except decord.DECORDError, RuntimeError, IndexError:
        raise Unreadable("cannot be decoded by decord: use --decoder pyav") from None
