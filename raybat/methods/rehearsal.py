"""One step on made-up images before a run, to check the values that a plugin returns. A real step never reads them."""

from collections.abc import Iterable

import torch

from raybat.config import METHODS, Settings
from raybat.config.registry import active_loss_terms
from raybat.device import fork_rng
from raybat.errors import RaybatError, brief
from raybat.methods import BUILT_IN
from raybat.methods.step import AdversarialStep
from raybat.models.detector import Detector, new_detector

MOST_IMAGES = 8


class _Rehearsal(AdversarialStep):
    _reads_values = True


def rehearse_plugins(trials: Iterable[Settings], start: Detector | None = None) -> None:
    """A step on the CPU for each combination of adversaries and loss terms that has a plugin's among them."""
    firsts: dict[tuple[str, ...], Settings] = {}
    for settings in trials:
        names = tuple(part.name for part in [*METHODS[settings.method].adversaries, *active_loss_terms(settings)])
        if not BUILT_IN.issuperset(names):
            firsts.setdefault(names, settings)
    for settings in firsts.values():
        try:
            with fork_rng():
                _rehearse(settings, start)
        except RaybatError:
            raise
        except Exception as error:  # a plugin's code may raise anything
            cause = f"{type(error).__name__}: {brief(error, 200)}"
            raise RaybatError(f"A first step of method={settings.method} failed with {cause}") from error


def _rehearse(settings: Settings, start: Detector | None) -> None:
    step = _Rehearsal(new_detector(settings, start).train(), settings.model_copy(update={"compile": False}))
    count, side = min(settings.batch_size, MOST_IMAGES), settings.image_size
    real, fake = torch.empty(count, 3, side, side).uniform_(0.25, 0.75).chunk(2)
    step(real, fake)
    trained = [weight for weight in step.generators.parameters() if weight.requires_grad]
    if step.blur and trained and all(weight.grad is None for weight in trained):
        raise RaybatError(f"The adversary '{step.blur.name}' has generators that its map does not depend on.")
