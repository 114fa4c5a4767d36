"""Optuna's view of a search, rebuilt from its record: which settings mattered, and a study for optuna-dashboard."""

import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from raybat.search.record import Run
from raybat.search.scheduler import standing
from raybat.search.space import Dimension, is_whole
from raybat.search.trial import COMPLETED, FAILED, PRUNED, RUNNING, WAITING

# Importances need this many trials, and this many for each searched setting.
LEAST_TRIALS, LEAST_TRIALS_EACH = 10, 4
_STATES = {
    RUNNING: TrialState.RUNNING,
    WAITING: TrialState.RUNNING,
    COMPLETED: TrialState.COMPLETE,
    PRUNED: TrialState.PRUNED,
    FAILED: TrialState.FAIL,
}


@contextmanager
def quiet() -> Iterator[None]:
    """Optuna announces each study, and warns that the options used here are experimental."""
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(before)


def distributions_of(dimensions: Mapping[str, Dimension]) -> dict[str, BaseDistribution]:
    found: dict[str, BaseDistribution] = {}
    for key, d in dimensions.items():
        if isinstance(d, list):
            found[key] = CategoricalDistribution(d)
        elif is_whole(key) or (d.log and d.step):  # only whole numbers take both; their plugin may not be loaded
            found[key] = IntDistribution(int(d.low), int(d.high), d.log, int(d.step or 1))
        else:
            found[key] = FloatDistribution(d.low, d.high, d.log, d.step)
    return found


def compared_epoch(run: Run) -> int | None:
    """The last rung, or the last epoch, that enough trials have reached to tell which settings matter."""
    trials = run.searched()
    least = max(LEAST_TRIALS, LEAST_TRIALS_EACH * len(run.info.space))
    stops = {*run.pruning.rungs, *(trial.settings["epochs"] for trial in trials)}
    return max((stop for stop in stops if len(standing(trials, stop)) >= least), default=None)


def importances(run: Run) -> dict[str, float]:
    """Each searched key's share in the objective's spread at `compared_epoch` (fANOVA). Empty if there is none."""
    epoch = compared_epoch(run) if run.info.space else None
    trials = standing(run.searched(), epoch) if epoch else []
    if not epoch or len({trial.objective_at(epoch) for trial in trials}) < 3:
        return {}
    distributions = distributions_of(run.info.dimensions)
    with quiet():
        study = optuna.create_study(direction="maximize")
        for trial in trials:
            values = {key: trial.settings[key] for key in distributions}
            study.add_trial(create_trial(value=trial.objective_at(epoch), params=values, distributions=distributions))
        evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0, n_trees=16, max_depth=6)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)


def export_study(run: Run) -> None:
    """Write RUN/optuna.db, for `optuna-dashboard sqlite:///RUN/optuna.db`."""
    distributions = distributions_of(run.info.dimensions)
    with quiet(), tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "optuna.db")
        study = optuna.create_study(study_name="raybat", direction="maximize", storage=f"sqlite:///{file}")
        study.add_trials(
            create_trial(
                state=_STATES[trial.status],
                value=trial.best.objective if trial.has_model and trial.ended else None,
                params={key: trial.settings[key] for key in distributions},
                distributions=distributions,
                intermediate_values={epoch.epoch: epoch.objective for epoch in trial.history if not epoch.warmup},
                user_attrs={"trial_id": trial.trial_id},
            )
            for trial in run.searched()
        )
        (run.place / file.name).write_bytes(file.read_bytes())
