"""TensorBoard's event files, written from the record.

Each epoch is one whole file, so a remote run can be followed, and a resumed one neither repeats nor rewinds an epoch.
A running TensorBoard never rereads a trial's hyperparameters, so a trial's folder takes a new name with each status.
"""

import struct
import time
from collections.abc import Iterable
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2

from raybat.search.record import Run
from raybat.search.trial import COMPLETED, FAILED, LATEST, PRUNED, RUNNING, WAITING, Trial
from raybat.storage import Location
from raybat.tracking.tfrecord import encode_record
from raybat.training.paths import BLEND_PREVIEW_FILE, BLUR_PREVIEW_FILE

_PREFIX = "events.out.tfevents."
_METRICS = ("objective/best", LATEST, "val/auc_clean", "val/auc_degraded")
# TensorBoard has no status for a pruned trial. The `status` column tells it from the others.
_STATUSES = {
    RUNNING: api_pb2.STATUS_RUNNING,
    WAITING: api_pb2.STATUS_RUNNING,
    COMPLETED: api_pb2.STATUS_SUCCESS,
    PRUNED: api_pb2.STATUS_UNKNOWN,
    FAILED: api_pb2.STATUS_FAILURE,
}


def _write(folder: Location, step: int, values: Iterable[Any]) -> None:
    now = time.time()
    events = [Event(wall_time=now, file_version="brain.Event:2")]
    events += [Event(wall_time=now, step=step, summary=Summary(value=[value])) for value in values]
    content = b"".join(encode_record(event.SerializeToString()) for event in events)
    (folder / f"{_PREFIX}{step:04d}").write_bytes(content)


def _hparams(tag: str, **content: Any) -> Any:
    data = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(**content))
    return Summary.Value(tag=tag, metadata=data, tensor=metadata.NULL_TENSOR)


def _domain(run: Run, key: str) -> list[str]:
    """TensorBoard reads one trial's header, and hides the trials whose text is not in it. An empty list hides none."""
    methods = [entry.rpartition("=")[2] for entry in run.info.invariants.methods or run.info.methods]
    known = {"status": _STATUSES, "variant": run.info.methods, "method": methods}
    return list(dict.fromkeys(map(str, known.get(key) or run.info.space.get(key) or ())))


def _header(run: Run, trial: Trial) -> list[Any]:
    shown = {"status": trial.status, **run.shown(trial)}
    # The table opens with five columns, those that "differ" first. So the status shows in the trial's name as well.
    start = plugin_data_pb2.SessionStartInfo(group_name=f"{trial.trial_id} ({trial.status})")
    experiment = api_pb2.Experiment(metric_infos=[api_pb2.MetricInfo(name={"tag": tag}) for tag in _METRICS])
    for key, value in shown.items():
        if value is None:
            continue
        if isinstance(value, str | bool):
            start.hparams[key].string_value = str(value)
            column = experiment.hparam_infos.add(name=key, type=api_pb2.DATA_TYPE_STRING, differs=key != "status")
            column.domain_discrete.extend(_domain(run, key))
        else:
            start.hparams[key].number_value = value
            experiment.hparam_infos.add(name=key, type=api_pb2.DATA_TYPE_FLOAT64, differs=True)
    return [
        _hparams(metadata.EXPERIMENT_TAG, experiment=experiment),
        _hparams(metadata.SESSION_START_INFO_TAG, session_start_info=start),
        _hparams(metadata.SESSION_END_INFO_TAG, session_end_info={"status": _STATUSES[trial.status]}),
    ]


def _picture(tag: str, file: Location) -> list[Any]:
    if not file.exists():
        return []
    picture = file.read_bytes()
    width, height = struct.unpack(">II", picture[16:24])  # from the PNG's header
    image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=picture)
    return [Summary.Value(tag=tag, image=image)]


def _epoch(run: Run, trial: Trial, number: int) -> list[Any]:
    values = [Summary.Value(tag=tag, simple_value=value) for tag, value in trial.curves(number).items()]
    folder = run.folder(trial.trial_id)
    if number == len(trial.history):
        values += _picture("blur/crop, sigma map, blurred crop", folder / BLUR_PREVIEW_FILE)
    if number == 1:
        values += _picture("self_blend/real, fake, difference", folder / BLEND_PREVIEW_FILE)
    return values


def update_board(run: Run, trial: Trial) -> None:
    """Bring one trial's events up to date. It can be repeated after any interruption."""
    folders = {status: run.place / f"tensorboard/{trial.trial_id}.{status}" for status in _STATUSES}
    folder = folders.pop(trial.status)
    if not (folder / f"{_PREFIX}0000").exists():
        _write(folder, 0, _header(run, trial))
    for old in folders.values():
        for name in old.names():
            if name.startswith(_PREFIX) and name != f"{_PREFIX}0000":
                (old / name).move(folder / name)
        old.remove()
    present = set(folder.names())
    for number in range(1, len(trial.history) + 1):
        if f"{_PREFIX}{number:04d}" not in present:
            _write(folder, number, _epoch(run, trial, number))
