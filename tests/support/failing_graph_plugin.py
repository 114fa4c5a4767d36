"""A plugin that makes every trial choose `cuda_graph`, whose replay fails in the second epoch."""

from raybat.kernels import cpu_layers
from raybat.training import loop, step_runner
from raybat.training.execution.mode import ExecutionMode
from support.replay import RecordingExecutor


class FailingExecutor(RecordingExecutor):
    def replay(self):
        if self.call_count > 12:
            raise RuntimeError("CUDA out of memory: OutOfMemoryError")
        super().replay()


step_runner.GraphExecutor = FailingExecutor
cpu_layers.use_cpu_layers = lambda backbone: None
loop.select_trial_mode = lambda *_: ExecutionMode(cuda_graph=True)
