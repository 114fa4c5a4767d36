"""Checks that a mode computes what eager execution does."""

import math
from collections import defaultdict
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raybat.config import Settings
from raybat.data.loading.loader import to_images
from raybat.device import resolve_autocast_dtype, seed_rng
from raybat.training.execution.cuda_graph import EAGER_CALL_COUNT
from raybat.training.step_runner import StepRunner

VERIFIED_STEP_COUNT = EAGER_CALL_COUNT + 3
# Two runs' distances from eager are two draws of the same noise, so one may exceed the other by chance.
NOISE_MARGIN = 2.0
MIN_TOLERANCE = 1e-3
# bfloat16 alone can move a gradient by a third of its norm, so a wider margin would accept a gradient of zero.
MIXED_PRECISION_MARGIN = 1.5
MIXED_PRECISION_ULPS = 8
FP16_LOSS_SCALE = 256.0  # at the scaler's initial 65536, the first steps overflow and change nothing


class StepInputs(NamedTuple):
    pixels: Tensor
    lr_factor: float
    ema_weight: float
    adversarial: bool = True


def make_step_inputs(settings: Settings, step: int) -> StepInputs:
    """Return smooth, noisy images. Both scalars differ widely between steps, so that a stale one shows."""
    generator, size = torch.Generator().manual_seed(step), settings.image_size
    images = F.interpolate(torch.rand(settings.batch_size, 3, 8, 8, generator=generator), size, mode="bilinear")
    images += 0.05 * torch.randn(images.shape, generator=generator)
    pixels = images.clamp(0, 1).mul(255).byte().movedim(1, -1).contiguous().unflatten(0, (2, -1))
    return StepInputs(pixels, lr_factor=0.01 * 4 ** (step % 3), ema_weight=0.9 / 4 ** (step % 3))


def _get_state(runner: StepRunner) -> dict[str, list[Tensor]]:
    """Return every floating-point tensor that a step changes, in groups that are compared separately."""
    trainer = runner.trainer
    groups: dict[str, list[Any]] = {
        "detector weights": [weight for weight in trainer.detector.parameters() if weight.requires_grad],
        "running statistics": list(trainer.detector.buffers()),
        "generator weights": list(trainer.step.generators.state_dict().values()),
        "EMA weights": list(trainer.get_mutable_state(trainer.ema_model).values()),
    }
    for name, group in zip(("detector", "generator"), trainer.optimizer.param_groups, strict=True):
        states = [trainer.optimizer.state.get(weight) for weight in group["params"]]
        groups[f"{name} gradients"] = [state["exp_avg"] for state in states if state]
        groups[f"{name} second moments"] = [state["exp_avg_sq"] for state in states if state]
    return {name: [t.detach() for t in tensors if t.is_floating_point()] for name, tensors in groups.items()}


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors]).cpu() if tensors else torch.zeros(0)


def _measure_step(runner: StepRunner, inputs: StepInputs, seed: int) -> dict[str, Tensor]:
    """Run one step, and return its metrics and its change to each group of the state."""
    before = {name: _flatten(tensors) for name, tensors in _get_state(runner).items()}
    seed_rng(seed, runner.device)
    runner.run_step(*inputs)
    changes = {"metrics": torch.tensor(list(runner.read_metrics().sums.values()))}
    for name, tensors in _get_state(runner).items():
        after = _flatten(tensors)
        changes[name] = after - before[name] if len(before[name]) else after  # the optimizer's state is lazy
    return changes


def _copy_state(source: StepRunner, target: StepRunner) -> None:
    for sources, targets in zip(_get_state(source).values(), _get_state(target).values(), strict=True):
        for source_tensor, target_tensor in zip(sources, targets, strict=True):
            target_tensor.copy_(source_tensor)


def find_numerical_mismatch(settings: Settings, candidate: StepRunner, adversarial: bool = True) -> str:
    """Return how a new runner's steps differ from eager steps by more than those differ from each other, if they do.

    Every step starts from the same state in all runners, so that differences do not compound. Compiled kernels round
    differently, so for them the two eager runs must differ by rounding too. In mixed precision the reference then runs
    in float32, and in float32 the second run has its weights perturbed in the last bit.
    """
    device = candidate.device
    dtype, is_compiled = resolve_autocast_dtype(settings.precision, device), candidate.mode.compile
    reference_settings, noise_margin, min_tolerance = settings, NOISE_MARGIN, MIN_TOLERANCE
    if is_compiled and dtype != torch.float32:
        reference_settings = settings.model_copy(update={"precision": "fp32"})
        noise_margin, min_tolerance = MIXED_PRECISION_MARGIN, MIXED_PRECISION_ULPS * torch.finfo(dtype).eps
    reference, repeat = StepRunner(reference_settings, device), StepRunner(settings, device)
    rounding_error = torch.finfo(torch.float32).eps
    for scaler in (runner.trainer.scaler for runner in (reference, repeat, candidate)):
        scaler.load_state_dict(scaler.state_dict() | {"scale": FP16_LOSS_SCALE})
    squared_sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(3, dtype=torch.float64))
    for step in range(VERIFIED_STEP_COUNT):
        _copy_state(reference, repeat)
        _copy_state(reference, candidate)
        if is_compiled and dtype == torch.float32:
            for weight in repeat.trainer.detector.parameters():
                weight.detach().mul_(torch.empty_like(weight).uniform_(1 - rounding_error, 1 + rounding_error))
        inputs = make_step_inputs(settings, step)._replace(adversarial=adversarial)
        expected, repeated, actual = (_measure_step(runner, inputs, step) for runner in (reference, repeat, candidate))
        for name, change in expected.items():
            differences = torch.stack([change, repeated[name] - change, actual[name] - change])
            squared_sums[name] += differences.double().square().sum(1)
    for name, sums in squared_sums.items():
        norm, noise, distance = sums.sqrt().tolist()
        if not distance <= max(noise_margin * noise, min_tolerance * norm):  # NaN too
            norm = norm or math.nan
            return f"its {name} differ from eager by {distance / norm:.1%}, and two eager runs by {noise / norm:.1%}"
    return ""


class _OperationTrace(TorchDispatchMode):
    """Records what a CUDA graph freezes: each operation, with its shapes and the values that come from the host."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.operations: list[tuple[Any, str]] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = [self._describe_argument(argument) for argument in tree_leaves((args, kwargs))]
        self.operations.append((operation, repr(arguments)))
        return operation(*args, **(kwargs or {}))

    def _describe_argument(self, argument: object) -> object:
        if isinstance(argument, Tensor):
            return argument.shape if argument.device == self._device else hash(tuple(argument.flatten().tolist()))
        return argument if isinstance(argument, int | float | str) else None


def find_replay_hazard(settings: Settings, device: torch.device) -> str:
    """Return the first operation that differs between eager steps, if any. A replay would repeat its first form."""
    trainer, traces = StepRunner(settings, device).trainer, []
    for step in range(VERIFIED_STEP_COUNT):
        pixels, lr_factor, ema_weight, _ = make_step_inputs(settings, step)
        real, fake = to_images(pixels, device)
        trainer.set_schedule(lr_factor, ema_weight)
        with _OperationTrace(device) as trace:
            trainer.train_step(real, fake)
        traces.append(trace.operations)
    captured, *replayed = traces[EAGER_CALL_COUNT:]
    for operations in replayed:
        for expected, actual in zip_longest(captured, operations, fillvalue=("count", "")):
            if expected != actual:
                return f"the operation {actual[0]} changes between steps, so it cannot be replayed"
    return ""
