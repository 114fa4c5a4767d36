"""A CUDA graph's stand-in on the CPU: it records one step's operations, and replays them without its Python code."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from raybat.training.execution.cuda_graph import EAGER_CALL_COUNT

HOST_READS = {torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero, torch.ops.aten.equal}


class Recording(TorchDispatchMode):
    """As in a CUDA graph, each operation keeps its scalars and reads and writes the same memory in every replay."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket in HOST_READS:
            raise RuntimeError(f"{operation} reads the device during a capture")
        frozen_arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            outputs = [leaf.detach() if isinstance(leaf, torch.Tensor) else None for leaf in tree_leaves(result)]
            self.operations.append((operation, *frozen_arguments, outputs))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, outputs in self.operations:
            for output, value in zip(outputs, tree_leaves(operation(*args, **kwargs)), strict=True):
                if output is not None and output.data_ptr() != value.data_ptr():
                    output.copy_(value)


class RecordingExecutor:
    """Has GraphExecutor's interface. Recording also executes, so it stands for the capture and the first replay."""

    def __init__(self, device):
        self.call_count, self.recording = 0, None

    def run(self, function):
        self.call_count += 1
        if self.recording:
            self.replay()
        elif self.call_count <= EAGER_CALL_COUNT:
            function()
        else:
            with Recording() as self.recording:
                function()

    def replay(self):
        self.recording.replay()


@contextmanager
def replay_on_cpu(executor_class=RecordingExecutor):
    """Make `cuda_graph` replay on the CPU, with a GPU's layers: the CPU's Numba layers bypass torch's dispatcher."""
    with (
        patch("raybat.training.step_runner.GraphExecutor", executor_class),
        patch("raybat.kernels.cpu_layers.use_cpu_layers", lambda backbone: None),
    ):
        yield
