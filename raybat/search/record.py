"""A run's durable record. Resuming, `raybat status`, evaluation and the report read this, and none of Ray's files."""

import re
from statistics import fmean
from typing import Any

import pandas as pd

from raybat import terminal
from raybat.errors import RaybatError
from raybat.search.info import RunInfo, read_info, validated
from raybat.search.scheduler import Pruning
from raybat.search.trial import COMPLETED, FAILED, Trial, trial_name
from raybat.storage import PARTIAL, Location, PathLike
from raybat.training.history import read_history
from raybat.training.paths import CHECKPOINT_FILE, HEARTBEAT_FILE, HISTORY_FILE, get_model_directory

TRIAL = "trial.json"


def _in_order(name: str) -> tuple[int, str]:
    return len(name), name  # trial-1000 follows trial-999


class Run:
    """Opening a run writes nothing. A trial whose files cannot be read is in `damaged`, and hides no other."""

    def __init__(self, place: PathLike | Location, info: RunInfo | None = None) -> None:
        self.place = Location.of(place)
        self.info = info or read_info(self.place)
        self.trials: dict[str, Trial] = {}
        self.damaged: dict[str, str] = {}  # what is wrong with each, and the remedy
        for name in sorted((self.place / "trials").names(), key=_in_order):
            folder = self.folder(name)
            if re.fullmatch(r"trial-\d+", name) and not all(file.endswith(PARTIAL) for file in folder.names()):
                try:
                    self.trials[name] = self._read_trial(folder)
                except (RaybatError, FileNotFoundError) as error:
                    self.pass_over(name, error, is_replaced=self.command != "tune")

    def pass_over(self, trial_id: str, error: Exception, is_replaced: bool = False) -> None:
        """Count a trial as damaged, for as long as the run is open."""
        folder = self.folder(trial_id)
        remedy = "Another trial takes its place." if is_replaced else f"Delete {folder} to run that trial again."
        self.trials.pop(trial_id, None)
        self.damaged[trial_id] = f"{str(error).rstrip('.')}. {remedy}"

    def _read_trial(self, folder: Location) -> Trial:
        trial = validated(Trial, (folder / TRIAL).read_json(), folder / TRIAL)
        if trial.trial_id != folder.name or not trial.settings.keys() >= {"method", "epochs", *self.varied}:
            raise RaybatError(f"{folder / TRIAL} is damaged: it does not describe this trial.")
        if "stage" not in trial.model_fields_set:  # format 1
            trial.stage = "search" if self.command == "tune" else "final"
            trial.defaults = self.command == "tune" and trial.trial_id == trial_name(0)
        trial.history = read_history(folder)
        if not trial.unfinished and len(trial.history) < trial.judged:
            raise RaybatError(
                f"{folder / HISTORY_FILE} is damaged: it holds {len(trial.history)} of {trial.judged} epochs."
            )
        return trial

    @property
    def command(self) -> str:
        return self.info.invariants.command

    @property
    def varied(self) -> list[str]:
        """The settings in which trials differ."""
        if self.command == "tune":
            return [*self.info.space, *["seed"] * bool(self.info.confirm)]
        searched = dict.fromkeys(key for space in self.info.spaces.values() for key in space)
        return ["method", "seed", *["train_on"] * bool(self.info.invariants.matrix), *searched]

    @property
    def pruning(self) -> Pruning:
        return Pruning(self.info.rungs, self.info.prune_factor)

    @property
    def budget(self) -> int:
        """The trials of its search, or of each variant's."""
        return self.info.trials if self.command == "tune" else self.info.invariants.tune_trials or 0

    @property
    def seeds(self) -> int:
        """How often each chosen setting is trained to its end, beside any search."""
        return self.info.confirm if self.command == "tune" else self.info.invariants.seeds or 1

    @property
    def planned(self) -> int:
        """All its trials. While a search runs, it is not known whether the defaults are among the best few."""
        begun = len(self.trials) + len(self.damaged)
        searching = len(self.searched()) < self.info.trials or not all(trial.ended for trial in self.searched())
        candidates = min(self.info.top_k + 1, self.info.trials) if searching else len(self.candidates())
        return begun if self.info.finished else max(begun, self.info.trials + self.info.confirm * candidates)

    @property
    def ended(self) -> int:
        return sum(trial.ended for trial in self.trials.values())

    @property
    def has_epochs(self) -> bool:
        return bool(self.damaged) or any(trial.history for trial in self.trials.values())

    def folder(self, trial_id: str) -> Location:
        return self.place / f"trials/{trial_id}"

    def model(self, trial: Trial) -> Location:
        return get_model_directory(self.folder(trial.trial_id), trial.best.epoch)

    def save(self, trial: Trial) -> None:
        trials = {**self.trials, trial.trial_id: trial}
        self.trials = {name: trials[name] for name in sorted(trials, key=_in_order)}
        (self.folder(trial.trial_id) / TRIAL).write_json(trial.model_dump())
        self.save_table()
        self.tidy(trial)

    def save_table(self) -> None:
        if self.trials:
            (self.place / "trials.parquet").write_table(self.table())

    def tidy(self, trial: Trial) -> None:
        """Of a finished trial, evaluation needs only the best model."""
        if not trial.unfinished:
            folder = self.folder(trial.trial_id)
            for name in folder.names():
                unneeded_model = trial.status == FAILED and name.startswith("epoch-")
                if name in (CHECKPOINT_FILE, HEARTBEAT_FILE) or name.endswith(PARTIAL) or unneeded_model:
                    (folder / name).remove()

    def searched(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.stage == "search"]

    def ranked(self) -> list[Trial]:
        """A search's own trials, or any other run's final ones, that have a model, best first by validation."""
        stage = "search" if self.command == "tune" else "final"
        usable = [trial for trial in self.trials.values() if trial.has_model and trial.stage == stage]
        return sorted(usable, key=lambda trial: -trial.best.objective)

    def candidates(self) -> list[Trial]:
        """The trials that `--confirm` trains again: the best few, and the defaults."""
        return [trial for place, trial in enumerate(self.ranked()) if place < self.info.top_k or trial.defaults]

    def confirmed(self) -> dict[str, list[Trial]]:
        """The fresh seeds of each candidate that finished them all, best first by their mean objective.

        It is empty until every candidate's seeds have ended, so that none wins by coming first.
        """
        seeds: dict[str, list[Trial]] = {trial.trial_id: [] for trial in self.candidates()}
        for trial in self.trials.values():
            if trial.repeats in seeds and not trial.unfinished:
                seeds[trial.repeats].append(trial)
        if not self.info.confirm or any(len(own) < self.info.confirm for own in seeds.values()):
            return {}
        whole = {name: own for name, own in seeds.items() if all(trial.status == COMPLETED for trial in own)}
        return dict(sorted(whole.items(), key=lambda entry: -fmean(trial.best.objective for trial in entry[1])))

    def winners(self) -> list[Trial]:
        """The trials that stand for the chosen settings: their fresh seeds, or else the best trial."""
        return next(iter(self.confirmed().values()), self.ranked()[:1])

    def defaults(self) -> list[Trial]:
        """Of a search: the trials that stand for the default settings, on the winners' seeds."""
        first, confirmed = [trial for trial in self.ranked() if trial.defaults][:1], self.confirmed()
        return confirmed.get(first[0].trial_id, []) if first and confirmed else first

    def chosen(self) -> Trial:
        """The trial whose model is RUN/best."""
        return max(self.winners(), key=lambda trial: trial.best.objective)

    def evaluated(self) -> list[Trial]:
        """A comparison's finished trials. Of a search: the chosen one, its other seeds, the defaults, the `--top-k`."""
        if self.command == "compare":
            return [trial for trial in self.trials.values() if trial.status == COMPLETED and trial.stage == "final"]
        if not self.ranked():
            return []
        trials = [self.chosen(), *self.winners(), *self.defaults(), *self.ranked()[: self.info.top_k]]
        return list({trial.trial_id: trial for trial in trials}.values())

    def shown(self, trial: Trial) -> dict[str, Any]:
        """What tells a trial from the others. A setting that its method does not search is None."""
        own = self.info.spaces.get(trial.variant, {})
        searched = {key for space in self.info.spaces.values() for key in space}
        shown = {key: None if key in searched and key not in own else trial.settings[key] for key in self.varied}
        if "train_on" in shown:
            shown["train_on"] = ",".join(trial.settings["train_on"])
        if any("=" in entry for entry in self.info.invariants.methods or ()):
            shown = {"variant": trial.variant, **shown}
        return shown | ({"repeats": trial.repeats} if self.info.confirm or self.info.spaces else {})

    def table(self) -> pd.DataFrame:
        rows = [
            {
                "trial_id": trial.trial_id,
                "status": trial.status,
                "objective": trial.best.objective if trial.has_model else None,
                "best_epoch": trial.best.epoch if trial.has_model else None,
                "epochs": len(trial.history),
                **self.shown(trial),
                "worker_seconds": sum(epoch.metrics.get("speed/worker_seconds", 0) for epoch in trial.history),
                "reason": trial.reason,
            }
            for trial in self.trials.values()
        ]
        return pd.DataFrame(rows).astype({"objective": float, "best_epoch": "Int64"}) if rows else pd.DataFrame()

    def cells(self) -> tuple[list[str], list[list[str]]]:
        """The table's header and rows, as text to show."""
        rows = self.table()
        rows = rows.drop(columns=["worker_seconds"] + ([] if rows.reason.any() else ["reason"]))
        values = rows.astype(object).where(rows.notna(), None).to_numpy()
        return list(rows.columns), [list(map(terminal.cell, row)) for row in values]

    def text(self) -> str:
        table = [terminal.table(*self.cells())] if self.trials else []
        return "\n".join([*table, *self.damaged.values()]) or "No trial has started."
