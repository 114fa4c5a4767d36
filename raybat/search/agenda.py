"""Which trial a free worker takes next. It follows from the run's record alone, so a resumed run decides alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from raybat.config import Settings
from raybat.search import scheduler
from raybat.search.record import Run
from raybat.search.sampler import suggest
from raybat.search.space import Variant
from raybat.search.trial import RUNNING, WAITING, Trial, trial_name
from raybat.training.job import compute_warmup_key


def _owns(variant: Variant, trial: Trial) -> bool:
    """A matrix has a variant of one name for each manipulation."""
    return trial.variant == variant.name and tuple(trial.settings["train_on"]) == variant.space.base.train_on


def _is_warming_up(trial: Trial) -> bool:
    return trial.status == RUNNING and trial.judged < trial.settings["warmup_epochs"]


class _Final(NamedTuple):
    variant: Variant
    repeats: Trial | None
    seed: int


@dataclass(frozen=True)
class Agenda:
    run: Run
    variants: Sequence[Variant]

    def next(self) -> Trial | None:
        """A waiting trial that goes on, or a new one. None if a running trial must end first, or all is done."""
        return next((trial for trial in self._choices() if not self._follows_a_warmup(trial)), None)

    def goes_straight_on(self, trial: Trial) -> bool:
        """Whether a trial that has just begun to wait is next in its search, and so need not leave its worker."""
        variant = next(variant for variant in self.variants if _owns(variant, trial))
        return any(first is trial for first in self._promoted(variant)[:1])

    def to_prune(self, concurrent: int) -> list[Trial]:
        """The waiting trials that will never go on."""
        found = []
        for variant in self.variants:
            trials = self._searched(variant)
            if self._search_is_over(variant):
                found += [trial for trial in trials if trial.status == WAITING]
            else:
                found += scheduler.hopeless(trials, self.run.pruning, self._budget(variant), concurrent)
        return found

    def _choices(self) -> Iterator[Trial]:
        rungs = self.run.pruning.rungs
        for variant in self.variants:
            yield from self._promoted(variant)
        for variant in sorted(filter(self._to_begin, self.variants), key=lambda one: len(self._searched(one))):
            trials, number = self._searched(variant), self._free_number()
            is_first = not any(trial.defaults for trial in trials)
            values = variant.space.first if is_first else suggest(variant.space, trials, rungs, self.run.info.prior)
            yield self._new(number, variant, variant.space.settings(values), defaults=is_first)
        for variant, repeats, seed in self._finals():
            values = {key: repeats.settings[key] for key in variant.space.dimensions} if repeats else {}
            settings = variant.space.settings(values | {"seed": seed})
            yield self._new(self._free_number(), variant, settings, stage="final", repeats=repeats and repeats.trial_id)
        for variant in self.variants:
            if not self._to_begin(variant):
                yield from scheduler.fillers(self._searched(variant), self.run.pruning)

    def _new(self, number: int, variant: Variant, settings: Settings, **role: Any) -> Trial:
        role = {key: value for key, value in role.items() if value}
        return Trial(trial_id=trial_name(number), settings=settings.model_dump(mode="json"), name=variant.name, **role)

    def _free_number(self) -> int:
        taken = self.run.trials.keys() | self.run.damaged.keys()
        return next(number for number in count() if trial_name(number) not in taken)

    def _searched(self, variant: Variant) -> list[Trial]:
        return [trial for trial in self.run.trials.values() if trial.stage == "search" and _owns(variant, trial)]

    def _budget(self, variant: Variant) -> int:
        return variant.space.budget(self.run.budget)

    def _to_begin(self, variant: Variant) -> bool:
        """A search's damaged trial has used up its share. A final one is simply trained again."""
        damaged = len(self.run.damaged) if self.run.command == "tune" else 0
        return len(self._searched(variant)) + damaged < self._budget(variant)

    def _promoted(self, variant: Variant) -> list[Trial]:
        return scheduler.promoted(self._searched(variant), self.run.pruning, all_begun=not self._to_begin(variant))

    def _search_is_over(self, variant: Variant) -> bool:
        running = any(trial.status == RUNNING for trial in self._searched(variant))
        return not (running or self._to_begin(variant) or self._promoted(variant))

    def _repeated(self, variant: Variant) -> Sequence[Trial | None]:
        """The search's trials whose settings get fresh seeds. None stands for the variant's own settings."""
        if not variant.space.dimensions:
            return [None]
        over = self._search_is_over(variant)
        if self.run.command == "tune":  # the defaults are sure to be among them, so they need not wait
            return [trial for trial in self.run.candidates() if over or trial.defaults]
        usable = [trial for trial in self._searched(variant) if trial.has_model]
        return [max(usable, key=lambda trial: trial.best.objective)] if over and usable else []

    def _finals(self) -> Iterator[_Final]:
        """Those still to begin, seed by seed, so that a run that is cut short has compared all on some."""
        finals = [trial for trial in self.run.trials.values() if trial.stage == "final"]
        repeated = [(variant, self._repeated(variant)) for variant in self.variants if self.run.seeds]
        for offset in range(self.run.seeds):
            for variant, sources in repeated:
                seed = variant.space.base.seed + offset + bool(variant.space.dimensions)  # the search had the first
                begun = {trial.repeats for trial in finals if _owns(variant, trial) and trial.settings["seed"] == seed}
                yield from (_Final(variant, one, seed) for one in sources if (one.trial_id if one else "") not in begun)

    def _follows_a_warmup(self, trial: Trial) -> bool:
        """A new trial does not start while another is training the warm-up that it can then take over."""
        warming = (Settings(**other.settings) for other in self.run.trials.values() if _is_warming_up(other))
        keys = set(map(compute_warmup_key, warming)) - {""}
        return bool(keys) and trial.status != WAITING and compute_warmup_key(Settings(**trial.settings)) in keys
