"""Tensors on `cuda:0` are torch's fake tensors, which have a shape and a type and no values. The CPU's stay real.

So a wrong device or type fails as it would on a GPU, under CUDA's own autocast, and reads and memory can be counted.
Numerics, cuDNN and its workspace, Triton's launches, NCCL and streams are not simulated.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.simulated_gpu import DEVICE_COUNT

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
BLOCK_BYTES = 512  # what the CUDA allocator rounds to


class _Fakes(FakeTensorMode):
    avoid_device_init = True


class Gpu(TorchDispatchMode):
    """What has been asked of the GPU since `reset`. What the host reads from it is zero, or one in a list."""

    def __init__(self) -> None:
        super().__init__()
        self.capacity, self.has_bf16 = float("inf"), True
        self._fakes, self._live, self.used = _Fakes(allow_non_fake_inputs=True), set[int](), 0
        self.reset()

    def reset(self) -> None:
        self.peak, self.reads, self.uploads = self.used, 0, 0
        self.operations: Counter[tuple[str, torch.dtype | None]] = Counter()  # by name and first result's type

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = kwargs.get("device")
        if operation is torch.ops.prim.device.default:
            return args[0].fake_device
        if not (target and target.type == "cuda") and not any(map(_on_gpu, tree_leaves((args, kwargs)))):
            return operation(*args, **kwargs)
        if operation is aten._local_scalar_dense.default:
            self.reads += 1
            return torch.zeros((), dtype=args[0].dtype).item()
        if operation is aten._to_copy.default and target and target.type == "cpu":
            self.reads += 1
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if operation is aten.copy_.default and not _on_gpu(args[0]):
            self.reads += 1
            return args[0].zero_()
        if operation in (aten._to_copy.default, aten.copy_.default):
            self.uploads += not _on_gpu(args[operation is aten.copy_.default])
        with self._fakes:
            result = operation(*args, **kwargs)
        tensors = [*filter(_on_gpu, tree_leaves(result))]
        self.operations[operation.overloadpacket.__name__, tensors[0].dtype if tensors else None] += 1
        for tensor in tensors:
            self._count(tensor.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if storage._cdata not in self._live:
            size = -(-storage.nbytes() // BLOCK_BYTES) * BLOCK_BYTES
            if self.used + size > self.capacity:
                raise torch.OutOfMemoryError("The simulated GPU is full.")
            self._live.add(storage._cdata)
            self.used += size
            self.peak = max(self.peak, self.used)
            weakref.finalize(storage, self._free, storage._cdata, size)

    def _free(self, key: int, size: int) -> None:
        self._live.remove(key)
        self.used -= size


def _on_gpu(value: object) -> bool:
    return isinstance(value, FakeTensor)


def _replace_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """In place of `Module._apply`, which would swap each weight's data. A fake tensor cannot be swapped."""
    for own in module.modules():
        for name, weight in own._parameters.items():
            if weight is not None:
                own._parameters[name] = nn.Parameter(convert(weight.detach()), weight.requires_grad)
        own._buffers.update({name: convert(buffer) for name, buffer in own._buffers.items() if buffer is not None})
    return module


def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    """The choice among CUDA's kernels needs a real device. Like all but the last resort, this one keeps no matrix."""
    if not _on_gpu(query):
        return aten.scaled_dot_product_attention(query, key, value, attn_mask, **options)
    return aten._scaled_dot_product_efficient_attention(query, key, value, attn_mask, True, **options)[0]


@contextmanager
def simulated_gpu() -> Iterator[Gpu]:
    gpu = Gpu()
    answers: dict[str, Any] = {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "device": lambda device: nullcontext(),
        "get_device_name": lambda device=None: "simulated GPU",
        "is_bf16_supported": lambda including_emulation=True: gpu.has_bf16,
        "is_current_stream_capturing": lambda: False,
        "get_rng_state": lambda device: None,
        "set_rng_state": lambda state, device: None,
        "manual_seed": lambda seed: None,
        "mem_get_info": lambda device=None: (2**36, 2**36),
        "Event": lambda blocking: SimpleNamespace(record=lambda: None, synchronize=lambda: None),
    }
    torch._C._ensureCUDADeviceGuardSet()  # it installs a guard that does nothing, but only while there is no device
    DEVICE_COUNT.value = 8  # as many as that guard claims
    torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor(..., device=CUDA)` would go round the mode
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **answers))
        stack.enter_context(patch.object(nn.Module, "_apply", _replace_tensors))
        # A model's normalisation is saved as lists, and may not be zero.
        stack.enter_context(patch.object(FakeTensor, "tolist", lambda tensor: tensor.cpu().fill_(1).tolist()))
        stack.enter_context(patch.object(Tensor, "pin_memory", lambda tensor: tensor))
        stack.enter_context(patch.object(nn.functional, "scaled_dot_product_attention", _attention))
        stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(gpu)
        yield gpu
