"""Progress and tables for the terminal, and for the log of a submitted job. Users' text is never read as markup."""

import logging
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

log = logging.getLogger(__name__)

LOG_SECONDS = 15  # between lines of progress, where there is no terminal to redraw
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text that cannot move the cursor or recolour the terminal."""
    return _CONTROL.sub("?", text)


def cell(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    return f"{value:.4g}" if isinstance(value, float) else printable(str(value))


def counted(number: float, noun: str) -> str:
    return f"{number:,g} {noun}{'' if number == 1 else 's'}"


def table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Aligned columns, never wrapped or cut."""
    grid = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        grid.add_row(*map(cell, row))
    console = Console(width=1000, markup=False, emoji=False, color_system=None)
    with console.capture() as captured:
        console.print(grid)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


@contextmanager
def resumable(command: str = "repeat the command.") -> Iterator[None]:
    """Around work that keeps what it has done, so that Ctrl-C loses nothing."""
    try:
        yield
    except KeyboardInterrupt:
        log.warning("Stopped. What is done so far is kept. To go on: %s", command)
        raise


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields the function that counts finished items. It shows a bar with an estimate, or a line now and then."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    drawn = console.is_terminal and log.isEnabledFor(logging.INFO)
    bar = Progress(*columns, console=console, speed_estimate_period=600)
    task = bar.add_task(printable(label), total=total)
    said = time.monotonic()

    def advance(count: int) -> None:
        nonlocal said
        bar.advance(task, count)
        if not drawn and time.monotonic() - said > LOG_SECONDS and (left := bar.tasks[0].time_remaining):
            said = time.monotonic()
            log.info("%s: %d of %d, about %s left", label, bar.tasks[0].completed, total, timedelta(seconds=left))

    if drawn:
        with bar:
            yield advance
    else:
        log.info("%s ...", label)
        yield advance
