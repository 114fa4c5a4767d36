"""What follows when a trial fails for a cause outside its settings: another attempt, or the end of the search."""

from collections import Counter
from dataclasses import dataclass, field

from raybat.search.trial import Trial

PAUSES = (0.0, 5.0, 20.0)  # seconds before each further attempt at the same epoch
SHARED_AFTER = 3  # trials that fail in a row, while none finishes an epoch


@dataclass
class Failures:
    known: set[str]  # the trials that had failed before this command; they must not stop it again
    attempts: Counter[tuple[str, int]] = field(default_factory=Counter)
    in_a_row: list[Trial] = field(default_factory=list)

    def pause(self, trial: Trial) -> float | None:
        """For a fault that may pass: how long to wait before the next attempt, or None to give the trial up."""
        attempt = self.attempts[trial.trial_id, trial.judged]
        self.attempts[trial.trial_id, trial.judged] += 1
        outlasted = bool(self.in_a_row)  # another trial has waited for it in vain
        return PAUSES[attempt] if attempt < (1 if outlasted else len(PAUSES)) else None

    def has_failed_in_epoch(self, trial: Trial) -> bool:
        return self.attempts[trial.trial_id, trial.judged] > 0

    def gave_up(self, trial: Trial) -> None:
        if trial.trial_id not in self.known:
            self.in_a_row.append(trial)

    def saw_an_epoch(self) -> None:
        if not self.shared:
            self.in_a_row.clear()

    @property
    def shared(self) -> bool:
        """Going on would draw every other trial's settings blind, only for it to fail too."""
        return len(self.in_a_row) >= SHARED_AFTER
