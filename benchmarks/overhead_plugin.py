"""A plugin for `benchmarks.overhead`. It logs the interval of each training step and each validation forward pass.

It runs inside the checkout that is measured, so it patches whichever step function that checkout has.
"""

import functools
import importlib.util
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from raybat.models.detector import Detector

LOG_DESCRIPTOR = os.open(os.environ["RAYBAT_INTERVAL_LOG"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def is_validating() -> bool:
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith("training/validation.py"):
        frame = frame.f_back
    return frame is not None


def log_intervals(owner: Any, method_name: str, kind: str, condition: Callable[[], bool] = lambda: True) -> None:
    method = getattr(owner, method_name)

    @functools.wraps(method)
    def call_method(*args: Any, **kwargs: Any) -> Any:
        start = time.time()
        result = method(*args, **kwargs)
        end = time.time()
        if condition():
            os.write(LOG_DESCRIPTOR, f"{kind},{os.getpid()},{start},{end}\n".encode())
        return result

    setattr(owner, method_name, call_method)


log_intervals(Detector, "forward", "validation", is_validating)
if importlib.util.find_spec("raybat.training.step_runner"):
    log_intervals(importlib.import_module("raybat.training.step_runner").StepRunner, "run_step", "step")
else:
    log_intervals(importlib.import_module("raybat.training.trainer").Trainer, "update", "step")
