"""Runs training steps in any execution mode, without waiting for their results."""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from raybat.config import Settings
from raybat.data.loading.loader import to_images
from raybat.device import StreamMarker
from raybat.models.detector import Detector
from raybat.training.execution.cuda_graph import GraphExecutor
from raybat.training.execution.mode import EAGER, ExecutionMode
from raybat.training.trainer import build_trainer

DIVERGENCE_THRESHOLD = 1e3  # of the summed losses; an untrained detector's cross-entropy is 0.7
# Enough queued work to cover a pause of the host, and little enough that a stop request takes effect promptly.
MAX_QUEUED_STEPS = 4


class MetricSums(NamedTuple):
    step_count: int
    finite_step_count: int  # steps whose loss was below DIVERGENCE_THRESHOLD
    sums: dict[str, float]  # over those steps


class StepRunner:
    """Owns a trainer, the static input tensor, and the sums of the metrics on the device."""

    def __init__(
        self,
        settings: Settings,
        device: torch.device,
        mode: ExecutionMode = EAGER,
        distributed: bool = False,
        initial_detector: Detector | None = None,
    ) -> None:
        self.mode, self.device = mode, device
        self.trainer = build_trainer(settings.model_copy(update=mode._asdict()), device, distributed, initial_detector)
        self._adversarial: bool | None = None
        self._queued_steps: deque[StreamMarker] = deque()
        self._step_count = 0

    def run_step(self, pixels: Tensor, lr_factor: float, ema_weight: float, adversarial: bool = True) -> None:
        """Enqueue one update.

        Args:
            pixels: uint8 [2, N, S, S, 3], with the reals first. Every step has the same shape.
            lr_factor: multiplies both learning rates.
            ema_weight: the weight of this step in the EMA.
            adversarial: False in the warm-up epochs. Call `read_metrics` before changing it.
        """
        if adversarial != self._adversarial:  # the two phases have different operations and metrics
            self._adversarial = adversarial
            self._pixels = torch.empty_like(pixels, device=self.device)
            self._metric_sums: Tensor | None = None
            self._graph = GraphExecutor(self.device) if self.mode.cuda_graph else None
        self._pixels.copy_(pixels, non_blocking=True)
        self.trainer.set_schedule(lr_factor, ema_weight)
        if self._graph:
            self._graph.run(self._execute_step)
        else:
            self._execute_step()
        self._step_count += 1
        self._queued_steps.append(StreamMarker(self.device))
        if len(self._queued_steps) > MAX_QUEUED_STEPS:
            self._queued_steps.popleft().wait()

    def _execute_step(self) -> None:
        """A CUDA graph captures this method, so everything that changes between steps must be in a device tensor."""
        real, fake = to_images(self._pixels, self.device)
        metrics = self.trainer.train_step(real, fake, bool(self._adversarial))
        total_loss = torch.stack([value.float() for name, value in metrics.items() if name.startswith("loss/")]).sum()
        values = torch.stack([torch.ones_like(total_loss), *(value.float() for value in metrics.values())])
        if self._metric_sums is None:
            self._metric_names, self._metric_sums = list(metrics), torch.zeros_like(values)
        self._metric_sums += torch.where(total_loss.abs() < DIVERGENCE_THRESHOLD, values, 0)  # false for NaN

    def read_metrics(self) -> MetricSums:
        """Wait for the device, and return the sums since the last call. At least one step must have run."""
        assert self._metric_sums is not None
        finite_step_count, *sums = self._metric_sums.tolist()
        self._metric_sums.zero_()
        step_count, self._step_count = self._step_count, 0
        return MetricSums(step_count, round(finite_step_count), dict(zip(self._metric_names, sums, strict=True)))
