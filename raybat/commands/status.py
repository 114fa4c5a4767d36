"""`raybat status`."""

from dataclasses import dataclass
from typing import Literal

import pandas as pd

from raybat.locks import is_held
from raybat.search.progress import progress_line
from raybat.search.record import Run
from raybat.search.trial import RUNNING, WAITING
from raybat.storage import PathLike
from raybat.terminal import printable


@dataclass
class Status:
    """`str()` gives what `raybat status` prints."""

    run: Run
    state: Literal["live", "interrupted", "finished"]

    @property
    def trials(self) -> pd.DataFrame:
        return self.run.table()

    def __str__(self) -> str:
        run = self.run
        parts = [f"{run.place}: {self.state}; {run.ended} of {run.planned} trials have ended", run.text()]
        if self.state == "live" and (line := progress_line(run)):
            parts.append(line)
        if ranked := run.ranked():
            parts.append(f"Best so far: {ranked[0].trial_id}, objective {ranked[0].best.objective:.4f}")
        if self.state == "interrupted":
            parts.append(f"To go on: {run.info.repeat}")
        return printable("\n\n".join(parts))


def status(run: PathLike) -> Status:
    """Show a live or finished run, from its files alone. It writes nothing, and needs neither Ray nor a plugin.

    Args:
        run: The run's folder.

    Returns:
        Its `state`, and its `trials` as a table.
    """
    opened = Run(run)
    if opened.info.finished:
        return Status(opened, "finished")
    if is_held(opened.place):
        return Status(opened, "live")
    for trial in opened.trials.values():
        if trial.status == RUNNING:  # as its record was left
            trial.status, trial.reason = WAITING, "interrupted"
    return Status(opened, "interrupted")
