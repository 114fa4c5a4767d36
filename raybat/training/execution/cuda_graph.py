"""Captures a function as a CUDA graph, and replays it."""

from collections.abc import Callable
from functools import cache

import torch

# cuDNN autotuning, Triton compilation and the optimizer's lazy state must all precede the capture. These calls are
# real training steps, so no state has to be restored after them.
EAGER_CALL_COUNT = 2


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """All graphs share one stream, since cuBLAS keeps a workspace for each stream until the process exits."""
    return torch.cuda.Stream(device)


class GraphExecutor:
    """Runs the same function on each call: eagerly at first, and then by replaying its kernels.

    The function must read its inputs from tensors at fixed addresses, and write its results to such tensors. It is an
    argument of `run` because storing a bound method would make a reference cycle, which keeps the graph's memory.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = _get_capture_stream(device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._call_count = 0

    def run(self, function: Callable[[], None]) -> None:
        self._call_count += 1
        if self._call_count <= EAGER_CALL_COUNT:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                function()
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        if self._graph is None:
            self._graph = self._capture(function)
        self._graph.replay()

    def _capture(self, function: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """`torch.cuda.graph` would also free the cached pinned memory, which every checkpoint's snapshot reuses."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the graph has its own pool, and cannot reuse the blocks of the eager calls
        with torch.cuda.stream(self._stream):
            # The loader's pin-memory thread allocates during the capture, which the global error mode forbids.
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                function()
            finally:
                graph.capture_end()
        return graph
