"""Scores crops with several detectors under several conditions.

It is a pipeline: threads read and corrupt each crop once, the caller's thread enqueues the forward passes, and the
results are copied from the device some batches later.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from raybat.data.chunks import chunks
from raybat.data.loading.loader import to_images
from raybat.data.media.images import resize
from raybat.data.store import Crops
from raybat.device import CPU, StreamMarker, disable_tf32, is_out_of_memory
from raybat.evaluation.attacks import ATTACKS, target_of
from raybat.evaluation.conditions import DEGRADED, DEGRADED_AS_STORED, parse_condition
from raybat.evaluation.corruptions import CORRUPTIONS
from raybat.models.detector import margin

# Pixels in a batch: enough work for each call, and little enough that an attack on EfficientNet-B0 fits in memory.
BATCH_PIXELS = {"cpu": 16 * 256 * 256, "cuda": 64 * 256 * 256}
MAX_BATCH_SIZE = 256  # queued crops have their stored size, however small the model's input is
MIN_CHUNK_SIZE = 32
MAX_PENDING_RESULTS = 4
# The reduced batch size of each detector that has run out of memory, with and without an attack.
_reduced_batch_sizes: WeakKeyDictionary[nn.Module, dict[bool, int]] = WeakKeyDictionary()


class Scorer(NamedTuple):
    detector: nn.Module  # in eval mode
    image_size: int

    @property
    def device(self) -> torch.device:
        return next(self.detector.parameters()).device

    @property
    def batch_size(self) -> int:
        return min(MAX_BATCH_SIZE, max(1, BATCH_PIXELS[self.device.type] // self.image_size**2))


class InputChunk(NamedTuple):
    """Whole videos under one condition."""

    rows: list[int]
    condition_index: int
    pixels: dict[int, Tensor]  # uint8 [row, S, S, 3], by image size


def stack_crops(crops: Sequence[np.ndarray], size: int) -> Tensor:
    return torch.from_numpy(np.stack([resize(crop, size, size) for crop in crops]))


def _score_batch(scorer: Scorer, pixels: Tensor, labels: Tensor | None, condition: str, batch_size: int) -> Tensor:
    count, device = len(pixels), scorer.device
    pixels = pixels.to(device, non_blocking=True)
    labels = None if labels is None else labels.to(device, non_blocking=True)
    if count < batch_size and device.type == "cuda" and torch.backends.cudnn.benchmark:
        # cuDNN autotunes every convolution again for each new batch size, which takes far longer than the padding.
        padded_rows = torch.arange(batch_size, device=device) % count
        pixels, labels = pixels[padded_rows], None if labels is None else labels[padded_rows]
    images = to_images(pixels, device)
    if labels is not None:
        kind, strength = parse_condition(condition)
        images = ATTACKS[kind](images, target_of(scorer.detector, labels), strength)
    return margin(scorer.detector(images))[:count]


@torch.no_grad()
@disable_tf32()
def enqueue_margins(scorer: Scorer, pixels: Tensor, labels: np.ndarray | None = None, condition: str = "") -> Tensor:
    """Return z on the device for uint8 [N, S, S, 3]. It is always float32, so a score does not depend on the device.

    A batch that does not fit in memory is halved, for this call and for the detector's later calls.
    """
    is_attack = parse_condition(condition)[0] in ATTACKS and labels is not None
    batch_sizes = _reduced_batch_sizes.setdefault(scorer.detector, {})
    results, start = [], 0
    while start < len(pixels):
        batch_size = batch_sizes.get(is_attack, scorer.batch_size)
        rows = slice(start, min(start + batch_size, len(pixels)))
        attacked_labels = torch.tensor(labels[rows]) if is_attack and labels is not None else None
        try:
            results.append(_score_batch(scorer, pixels[rows], attacked_labels, condition, batch_size))
            start = rows.stop
        except (RuntimeError, MemoryError) as error:
            if batch_size == 1 or not is_out_of_memory(error):
                raise
            batch_sizes[is_attack] = max(1, (rows.stop - start) // 2)
    return torch.cat(results)


def compute_margins(
    scorer: Scorer, pixels: Tensor, labels: np.ndarray | None = None, condition: str = ""
) -> np.ndarray:
    """Return the result of `enqueue_margins` on the host."""
    return enqueue_margins(scorer, pixels, labels, condition).cpu().numpy()


def _corrupt_clip(clip: list[np.ndarray], condition: str, size: int) -> list[np.ndarray]:
    kind, strength = parse_condition(condition)
    if kind == DEGRADED_AS_STORED:
        return CORRUPTIONS[DEGRADED](clip, strength)
    return CORRUPTIONS[kind]([resize(crop, size, size) for crop in clip], strength) if kind in CORRUPTIONS else clip


def iterate_inputs(
    scorers: Sequence[Scorer], crops: Crops, conditions: Sequence[str], video_shard: slice = slice(None)
) -> Iterator[InputChunk]:
    """Yield the scorers' inputs for the videos in `video_shard`. Threads prepare a bounded number of them ahead."""
    on_gpu = scorers[0].device.type == "cuda"
    sizes = {scorer.image_size for scorer in scorers}

    def read_clips(videos: list[range]) -> list[list[np.ndarray]]:
        return [[crops[index] for index in video] for video in videos]

    def prepare_chunk(clips: Future[list[list[np.ndarray]]], rows: list[int], condition_index: int) -> InputChunk:
        pixels = {}
        for size in sizes:
            corrupted = [_corrupt_clip(clip, conditions[condition_index], size) for clip in clips.result()]
            stacked = stack_crops([crop for clip in corrupted for crop in clip], size)
            pixels[size] = stacked.pin_memory() if on_gpu else stacked
        return InputChunk(rows, condition_index, pixels)

    thread_count = torch.get_num_threads() if on_gpu else 1
    pending: deque[Future[InputChunk]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for videos in _group_videos(list(crops.by_video())[video_shard], scorers[0].batch_size):
            clips = pool.submit(read_clips, videos)  # tasks start in order, so this precedes those that wait for it
            rows = [index for video in videos for index in video]
            for condition_index in range(len(conditions)):
                pending.append(pool.submit(prepare_chunk, clips, rows, condition_index))
                if len(pending) > thread_count + 1:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _group_videos(videos: Sequence[range], batch_size: int) -> Iterator[list[range]]:
    """Yield groups that fit in one batch where the videos allow it, since a second batch would be mostly padding."""
    longest = max(map(len, videos), default=0)
    return chunks(videos, len, max(MIN_CHUNK_SIZE, batch_size - longest + 1))


def score_crops(
    scorers: Sequence[Scorer], crops: Crops, conditions: Sequence[str], video_shard: slice = slice(None)
) -> np.ndarray:
    """Return z as [scorer, condition, crop]. It is zero for the videos outside `video_shard`."""
    result = np.zeros((len(scorers), len(conditions), len(crops)), np.float32)
    pending: deque[tuple[list[int], int, Tensor, StreamMarker]] = deque()

    def collect_oldest() -> None:
        rows, condition_index, margins, marker = pending.popleft()
        marker.wait()
        result[:, condition_index, rows] = margins.numpy()

    for rows, condition_index, pixels in iterate_inputs(scorers, crops, conditions, video_shard):
        labels, condition, device = crops.labels[rows], conditions[condition_index], scorers[0].device
        pixels = {size: batch.to(device, non_blocking=True) for size, batch in pixels.items()}
        margins = torch.stack(
            [enqueue_margins(scorer, pixels[scorer.image_size], labels, condition) for scorer in scorers]
        )
        pending.append((rows, condition_index, margins.to(CPU, non_blocking=True), StreamMarker(device)))
        if len(pending) > MAX_PENDING_RESULTS:
            collect_oldest()
    while pending:
        collect_oldest()
    return result
