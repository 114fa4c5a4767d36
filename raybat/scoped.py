"""Changes to the process's global state that end with a block, since the process may be the user's."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

RESEND_SECONDS = 0.1  # by when the finaliser is over


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM acts as Ctrl-C does. Python drops an interrupt that falls into a finaliser, so that is sent again."""
    report = sys.unraisablehook

    def dropped(error: Any) -> None:
        if error.exc_type is KeyboardInterrupt:
            threading.Timer(RESEND_SECONDS, os.kill, (os.getpid(), signal.SIGTERM)).start()
        else:
            report(error)

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with attribute(sys, "unraisablehook", dropped):
            yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def silenced(*loggers: str) -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, loggers)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
