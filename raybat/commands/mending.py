"""A run's models are checked before any is chosen. For a damaged one RUN/best stands in, or it is passed over."""

import logging
from contextlib import suppress

from raybat.errors import RaybatError
from raybat.evaluation.seen import read_seen
from raybat.models.saved import ModelConfig, copy_model, read_config, read_weights
from raybat.search.record import Run
from raybat.search.trial import Trial
from raybat.storage import Location

log = logging.getLogger(__name__)

_DAMAGE = (RaybatError, FileNotFoundError)


def check_model(folder: Location) -> ModelConfig:
    """Its config holds the hashes of its other files. Once those match, the config alone names the model."""
    config = read_config(folder)
    read_weights(folder, config)
    read_seen(folder)
    return config


def _is_kept_in_best(run: Run, trial: Trial) -> bool:
    with suppress(*_DAMAGE):
        copy = check_model(run.place / "best")
        is_its_own = (copy.trial_id, copy.epoch) == (trial.trial_id, trial.best.epoch)
        return is_its_own and copy.validation["objective"] == trial.best.objective  # a deleted trial's id is used again
    return False


def whole_models(run: Run) -> dict[str, Location]:
    """A whole model for each trial that the run evaluates, once those with none are passed over. It writes nothing."""
    found: dict[str, Location] = {}
    while trial := next((trial for trial in run.evaluated() if trial.trial_id not in found), None):
        try:
            check_model(run.model(trial))
            found[trial.trial_id] = run.model(trial)
        except _DAMAGE as error:
            if _is_kept_in_best(run, trial):
                log.warning("%s is damaged, so its copy in best/ takes its place.", run.model(trial))
                found[trial.trial_id] = run.place / "best"
            else:
                run.pass_over(trial.trial_id, error)
    return found


def mend_models(run: Run) -> None:
    """Afterwards each trial that the run evaluates has a whole model in its own folder."""
    for trial_id, folder in whole_models(run).items():
        if folder != (own := run.model(run.trials[trial_id])):
            copy_model(folder, own)
