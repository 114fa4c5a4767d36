"""The real probe process, with the CPU's stand-in for a CUDA graph: python -m support.faulty_probe FAULT REQUEST

Its clock advances only by fixed costs, so that its timings are exact.
"""

import os
import signal
import sys
import time
from types import SimpleNamespace

import torch

from raybat.training.execution import probe_process
from raybat.training.trainer import Trainer
from support.replay import RecordingExecutor, replay_on_cpu

EAGER_STEP_SECONDS = 0.04
FAULT = sys.argv.pop(1)
clock = SimpleNamespace(seconds=0.0)


class FaultyExecutor(RecordingExecutor):
    def replay(self):
        clock.seconds += 0.08 if FAULT == "slower" else 0.01
        if FAULT == "raising":
            raise RuntimeError("operation not permitted when stream is capturing")
        if FAULT == "hanging":
            time.sleep(3600)
        if FAULT == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if FAULT == "wrong":  # a replay that skips the optimizer's kernel
            operations = self.recording.operations
            operations[:] = [entry for entry in operations if entry[0].overloadpacket != torch.ops.aten._fused_adamw_]
        super().replay()


def train_step_with_cost(*arguments, train_step=Trainer.train_step):
    clock.seconds += EAGER_STEP_SECONDS
    return train_step(*arguments)


Trainer.train_step = train_step_with_cost
probe_process.time = SimpleNamespace(perf_counter=lambda: clock.seconds)
with replay_on_cpu(FaultyExecutor):
    probe_process.main()
