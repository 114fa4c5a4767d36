"""Ctrl-C and SIGTERM during training: the trials get a moment to checkpoint, and then the command ends."""

import _thread
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

GRACE_SECONDS = 20.0  # SLURM and Kubernetes kill after 30


@contextmanager
def stopping_gently(ask: Callable[[], None] = lambda: None) -> Iterator[threading.Event]:
    """A signal sets the event and calls `ask` in another thread. The block then ends in KeyboardInterrupt.

    It is interrupted if it takes too long over that, or by a second Ctrl-C.
    """
    asked, ended, overdue = threading.Event(), threading.Event(), threading.Event()
    owner = os.getpid()

    def watch() -> None:
        with suppress(OSError):
            ask()
        if not ended.wait(GRACE_SECONDS):
            overdue.set()
            _thread.interrupt_main(signal.SIGTERM)

    def handle(number: int, _: Any) -> None:
        if os.getpid() != owner:  # a forked loader, which must serve the trial until that has checkpointed
            return
        if overdue.is_set() or (asked.is_set() and number == signal.SIGINT):
            raise KeyboardInterrupt
        if not asked.is_set():
            asked.set()
            threading.Thread(target=watch, daemon=True).start()

    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, handle) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    try:
        yield asked
    except Exception:
        if not asked.is_set():  # else it only tells that the signal has reached Ray's own processes too
            raise
    finally:
        ended.set()
        for number, handler in before.items():
            signal.signal(number, handler)
    if asked.is_set():
        raise KeyboardInterrupt
