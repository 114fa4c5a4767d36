"""Which run a command goes on with, and whether it may."""

import hashlib
import json
import os
import re
from contextlib import suppress
from typing import TYPE_CHECKING

from raybat.commands.plans import Plan, plan_run
from raybat.commands.request import Request, recorded_request
from raybat.config import METHODS, RUNTIME_KEYS
from raybat.errors import RaybatError, check_same
from raybat.plugins import loaded_plugins
from raybat.search.info import Invariants, RunInfo, is_run, read_info
from raybat.storage import Location
from raybat.training.paths import WARMUP_DIRECTORY

if TYPE_CHECKING:
    from raybat.commands.datasets import RunData

_DATA = "data with the fingerprint "


def earlier_run(place: Location, request: Request) -> RunInfo | None:
    """The run in this folder, if there is one. It must be of the same command, with the same plugins.

    Until an epoch has finished, those may be corrected.
    """
    if not is_run(place):
        return None
    info = read_info(place)
    if info.invariants.command != request.command:
        raise RaybatError(f"{place} holds a run of raybat {info.invariants.command}. Choose another --out.")
    before, now = info.invariants.plugins or {}, _plugin_hashes()
    if set(before.values()) != set(now.values()) and (before.keys() != now.keys() or _has_epochs(place)):
        raise RaybatError(
            f"The run {place} was begun with {_describe(before)}, and now has {_describe(now)}. "
            "Give --plugin the same files as then, or choose another --out."
        )
    return info


def _has_epochs(place: Location) -> bool:
    from raybat.search.record import Run

    return Run(place).has_epochs


def forget_corrected_trials(place: Location) -> None:
    """What a plugin began before it was corrected is of no use: neither a checkpoint nor a verdict of divergence."""
    if is_run(place) and set((read_info(place).invariants.plugins or {}).values()) != set(_plugin_hashes().values()):
        for name in ("trials", "trials.parquet", "tensorboard", WARMUP_DIRECTORY):
            (place / name).remove()


def weights_hashes(plan: Plan) -> dict[str, str]:
    """A file that cannot be read is left for the check of the backbone to name."""
    hashes = {}
    for path in sorted({settings.backbone_weights for settings in plan.extremes} - {""}):
        with suppress(OSError), open(path, "rb") as file:
            hashes[path] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def _plugin_hashes() -> dict[str, str]:
    return {plugin.name: plugin.sha256 for plugin in loaded_plugins()}


def _describe(plugins: dict[str, str]) -> str:
    return " and ".join(f"the plugin {name} (SHA-256 {sha[:12]})" for name, sha in plugins.items()) or "no plugin"


def invariants_of(plan: Plan, data: "RunData") -> Invariants:
    request = plan.request
    return Invariants(
        command=request.command,
        workers=request.options["workers"],
        data=_DATA + "+".join(store.info.fingerprint for store in data.stores),
        select_on=[entry if isinstance(entry, str) else entry.info.fingerprint for entry in data.select_on],
        methods=list(request.methods) if request.methods else None,
        seeds=request.seeds,
        start_from=request.start_from,
        matrix=request.matrix or None,
        tune_trials=request.tune_trials,
        plugins=_plugin_hashes() or None,
        settings=plan.deciding_settings(),
    )


def pinned_data(info: RunInfo | None, data: "RunData") -> "RunData":
    """A run keeps the contents that its stores had when it began."""
    if info is None:
        return data
    return data.as_they_were(info.invariants.data.removeprefix(_DATA).split("+"), info.invariants.select_on)


def check_unchanged(place: Location, plan: Plan, data: "RunData") -> None:
    """Refuse, by name, whatever the plan changes about the run in this folder."""
    if info := earlier_run(place, plan.request):
        now = invariants_of(plan, data)
        # Other methods would make every setting differ, so the options come first.
        options = [
            fixed.model_copy(update={"settings": {}, "plugins": None}).model_dump() for fixed in (info.invariants, now)
        ]
        check_same(options[0], options[1], f"The run {place}")
        # Read through a plan, the record has today's keys, whichever release wrote it.
        recorded = plan_run(Request(plan.request.command), info)
        check_same(recorded.deciding_settings(), now.settings, f"The run {place}")
        for path, sha256 in weights_hashes(plan).items():
            if (before := info.weights_sha256.get(path, sha256)) != sha256:
                raise RaybatError(
                    f"Setting backbone_weights={path}: the file has changed since the run {place} began "
                    f"(SHA-256 {before[:12]}, now {sha256[:12]}). Put that one back, or choose another --out."
                )


def default_run(plan: Plan, data: "RunData") -> tuple[Location, Plan]:
    """The folder of a command with no --out, and its plan there.

    A new folder is named by a digest of the settings, which changes with the defaults. So a run that was begun by the
    same command comes first, whatever its name. What a user's space file named then is not on record.
    Data that has grown since starts a new run, unless the old one is unfinished.
    """
    request = plan.request
    root = Location.of(os.environ.get("RAYBAT_STORAGE") or "runs")
    kind = "demo" if request.data is None else request.command
    digest = hashlib.sha256(json.dumps(invariants_of(plan, data).model_dump(), sort_keys=True).encode()).hexdigest()
    new = root / f"{kind}-{plan.extremes[0].method}-{digest[:8]}"
    if not is_run(new) and request.space in (None, *METHODS):
        for place in (root / name for name in root.names() if _is_default_name(name, kind)):
            with suppress(RaybatError):  # another command's run
                info = earlier_run(place, request)
                if info and _names_the_same(request, recorded_request(info)):
                    resumed = plan_run(request, info)
                    check_unchanged(place, resumed, data if info.finished else pinned_data(info, data))
                    return place, resumed
    return new, plan


def _is_default_name(name: str, kind: str) -> bool:
    return bool(re.fullmatch(rf"{kind}-.+-[0-9a-f]{{8}}", name))


def _names_the_same(one: Request, other: Request) -> bool:
    same = (one.space, one.start_from) == (other.space, other.start_from)
    return same and one.settings.keys() ^ other.settings.keys() <= RUNTIME_KEYS
