"""Scores the validation sets after each epoch. Their inputs are built once, and the ranks divide the videos."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from raybat.data.store import Crops
from raybat.evaluation.conditions import CLEAN
from raybat.evaluation.objective import Margins, ValidationSet
from raybat.evaluation.scoring import Scorer, enqueue_margins, iterate_inputs, score_crops
from raybat.training.distributed import DistributedContext

MAX_GPU_MEMORY_FRACTION = 0.1  # of the free memory
MAX_HOST_BYTES = 2**30


class Validator:
    """Inputs stay on the GPU if they fit there, or else on the host. Larger sets are read again in each epoch."""

    def __init__(self, sets: Sequence[ValidationSet], image_size: int, context: DistributedContext) -> None:
        self.sets, self.image_size, self._context = sets, image_size, context
        self._video_shard = slice(context.rank, None, context.world_size)
        self._sources: list[tuple[Crops, Sequence[str]]] = []
        for validation_set in sets:
            self._sources.append((validation_set.stored, validation_set.conditions))
            if validation_set.made_up:
                self._sources.append((validation_set.made_up, [CLEAN]))
        # All margins are one vector: each source in turn, as [condition, crop].
        self._offsets = np.cumsum([0, *(len(crops) * len(conditions) for crops, conditions in self._sources)])
        self.input_count = int(self._offsets[-1])
        self._inputs: tuple[Tensor, np.ndarray] | None = None  # uint8 pixels, and their positions in that vector

    def compute_margins(self, detector: torch.nn.Module) -> list[Margins]:
        """Return z for each set. The result is the same on every rank."""
        margins = self._score_shard(Scorer(detector, self.image_size))
        margins = self._context.all_reduce_sum(torch.from_numpy(margins)).numpy()
        by_source = iter(np.split(margins, self._offsets[1:-1]))
        results = []
        for validation_set in self.sets:
            clean, degraded = next(by_source).reshape(2, -1)
            results.append(Margins(clean, degraded, next(by_source) if validation_set.made_up else np.empty(0)))
        return results

    def _score_shard(self, scorer: Scorer) -> np.ndarray:
        self._inputs = self._inputs or self._build_inputs(scorer)
        if self._inputs is None:
            by_source = [score_crops([scorer], *source, self._video_shard) for source in self._sources]
            return np.concatenate([margins.ravel() for margins in by_source])
        pixels, positions = self._inputs
        margins = np.zeros(self.input_count, np.float32)
        if len(pixels):  # a rank has no videos if there are fewer than ranks
            margins[positions] = enqueue_margins(scorer, pixels).cpu().numpy()
        return margins

    def _build_inputs(self, scorer: Scorer) -> tuple[Tensor, np.ndarray] | None:
        """Return None if they fit neither on the device nor on the host."""
        count = sum(
            len(video) * len(conditions)
            for crops, conditions in self._sources
            for video in list(crops.by_video())[self._video_shard]
        )
        size_bytes, device = count * self.image_size**2 * 3, self._context.device
        if device.type != "cuda" or size_bytes > MAX_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]:
            if size_bytes > MAX_HOST_BYTES:
                return None
            device = torch.device("cpu")
        pixels = torch.empty(count, self.image_size, self.image_size, 3, dtype=torch.uint8, device=device)
        positions: list[int] = []
        for (crops, conditions), offset in zip(self._sources, self._offsets, strict=False):
            for chunk in iterate_inputs([scorer], crops, conditions, self._video_shard):
                start = len(positions)
                positions += [offset + chunk.condition_index * len(crops) + row for row in chunk.rows]
                pixels[start : len(positions)].copy_(chunk.pixels[self.image_size], non_blocking=True)
        return pixels, np.array(positions, int)
