"""`init_from`: the model that a run starts from. The run keeps a copy, so that every trial and resume has the same."""

from dataclasses import replace

from raybat.commands.plans import Plan
from raybat.commands.request import Request
from raybat.errors import RaybatError
from raybat.storage import Location

START = "init_from"


def with_starting_settings(request: Request) -> Request:
    """A new run takes the model's network, and its input size unless it names another."""
    if not (path := request.settings.get(START)):
        return request
    from raybat.models.saved import find_model, read_config

    config = read_config(find_model(path))
    inherited = {"backbone": config.backbone, "image_size": config.image_size, "unit_features": config.unit_features}
    return replace(request, settings={**inherited, **request.settings})


def starting_model(plan: Plan, run: Location) -> Location | None:
    """The run's copy, or else the folder that the setting names."""
    if not (path := plan.extremes[0].init_from):
        return None
    from raybat.evaluation.seen import read_seen
    from raybat.models.saved import CONFIG, find_model, read_config

    folder = run / START if (run / f"{START}/{CONFIG}").exists() else find_model(path)
    backbone = read_config(folder).backbone
    for settings in plan.extremes:
        if settings.backbone_weights:
            raise RaybatError("Settings init_from and backbone_weights both give the weights. Keep one.")
        if settings.backbone != backbone:
            raise RaybatError(f"Setting backbone={settings.backbone}: the model of init_from has {backbone}.")
    read_seen(folder)  # it must be whole, since the new model inherits it
    return folder


def keep_start(model: Location | None, run: Location) -> Location | None:
    from raybat.models.saved import copy_model

    if model and model != run / START:
        copy_model(model, run / START)
    return model and run / START
