"""A real MLflow store on disk, and W&B's real service, offline."""

import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading

import pytest
from support.formats import extract_format_fixture
from support.processes import wait_until
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from raybat import RaybatError
from raybat.search.record import Run
from raybat.tracking import trackers
from raybat.tracking.tensorboard import update_board
from raybat.tracking.trackers import check_trackers, tracking


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    """Both libraries read their environment once in a process."""
    home = tmp_path_factory.mktemp("trackers")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_", "XDG_", "NETRC"))]:
            patch.delenv(name)
        patch.setenv("HOME", str(home))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_DIR", str(home))
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home}/mlflow.db")
        patch.chdir(home)
        yield home
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


@pytest.fixture
def run(tmp_path):
    return Run(shutil.copytree(extract_format_fixture(1) / "run", tmp_path / tmp_path.name))


def trial_at(run, number, epochs, status):
    first = Run(run.place).trials["trial-000"]
    history = [first.history[0].model_copy(update={"epoch": n, "objective": n % 3 / 4}) for n in range(1, epochs + 1)]
    return first.model_copy(update={"trial_id": f"trial-{number:03d}", "history": history, "status": status})


def warned(caplog):
    return [record.getMessage() for record in caplog.records if record.name == trackers.__name__]


def in_mlflow(run, home):
    """Each of this run's trials at the tracker: its name, status, settings and curves."""
    with trackers._quiet_libraries():
        from mlflow import MlflowClient

        client = MlflowClient()
        for found in client.search_runs([client.get_experiment_by_name("raybat").experiment_id]):
            if found.data.tags["run"] == run.place.uri:
                history = {name: client.get_metric_history(found.info.run_id, name) for name in found.data.metrics}
                curves = {name: sorted((p.step, p.value) for p in points) for name, points in history.items()}
                status = found.data.tags["status"]
                states = {"completed": "FINISHED", "pruned": "KILLED", "waiting": "SCHEDULED"}
                assert found.info.status == states.get(status, status.upper())
                yield found.info.run_name, status, found.data.params, curves


def wandb_records(file):
    """A .wandb file is in LevelDB's log format, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pieces, at = pieces + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(pieces)
            pieces = b""
        at += -at % 32768 if -at % 32768 < 7 else 0


def in_wandb(run, home):
    def values(items):
        return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}

    for file in home.glob("wandb/offline-run-*/*.wandb"):
        name, settings, summary, curves = None, {}, {}, {}
        for record in wandb_records(file):
            if record.HasField("run"):
                name, settings = record.run.display_name, values(record.run.config.update)
            summary |= values(record.summary.update)
            for key, value in values(record.history.item).items():
                if not key.startswith("_"):
                    curves.setdefault(key, []).append((record.history.step.num, value))
        if summary["run"] == run.place.uri:
            yield name, summary["status"], {key: str(value) for key, value in settings.items()}, curves


@pytest.mark.parametrize(("name", "read"), [("mlflow", in_mlflow), ("wandb", in_wandb)])
def test_trials_that_wait_and_are_interrupted_arrive_once_as_tensorboard_has_them(name, read, run, home, caplog):
    check_trackers([name])
    commands = [
        [(0, 0, "running"), (1, 1, "running"), (2, 2, "waiting"), (3, 0, "failed")],
        [(0, 2, "running"), (0, 2, "running"), (1, 2, "pruned"), (2, 2, "waiting")],
        [(0, 3, "waiting"), (2, 3, "running"), (2, 4, "completed"), (1, 2, "pruned")],
    ]
    environment = dict(os.environ)
    for updates in commands:
        with tracking([name]) as update:
            for state in updates:
                update(run, trial_at(run, *state))
    assert not warned(caplog) and os.environ.keys() - environment.keys() <= {"WANDB_SERVICE"}

    sent = sorted(read(run, home), key=lambda trial: trial[0])
    statuses = ["waiting", "pruned", "completed", "failed"]
    assert [trial[:2] for trial in sent] == [(f"{run.place.name}/trial-00{n}", s) for n, s in enumerate(statuses)]
    assert [[step for step, _ in trial[3].get("objective/latest", [])] for trial in sent] == [
        [1, 2, 3],
        [1, 2],
        [1, 2, 3, 4],
        [],
    ]
    _, _, settings, curves = sent[2]
    trial = trial_at(run, 2, 4, "completed")
    assert settings.items() >= {key: str(trial.settings[key]) for key in run.varied}.items()
    update_board(run, trial)
    board = EventAccumulator(f"{run.place}/tensorboard/trial-002.completed").Reload()
    shown = {tag: [(e.step, pytest.approx(e.value)) for e in board.Scalars(tag)] for tag in board.Tags()["scalars"]}
    assert curves == shown and "objective/best" in curves


def test_a_store_that_is_down_gets_what_it_missed(run, home, monkeypatch, caplog):
    send, up = trackers._MLflow.send, threading.Event()

    def unreliable(self, snapshot):
        if not up.is_set():
            raise ConnectionError("down")
        send(self, snapshot)

    monkeypatch.setattr(trackers._MLflow, "send", unreliable)
    monkeypatch.setattr(trackers, "RETRY_SECONDS", 0.01)
    with tracking(["mlflow"]) as update:
        update(run, trial_at(run, 0, 2, "pruned"))
        wait_until(lambda: warned(caplog))
        up.set()
    assert warned(caplog) == ["Cannot log to mlflow, and will try again: down"]
    assert [(status, len(curves["objective/latest"])) for _, status, _, curves in in_mlflow(run, home)] == [
        ("pruned", 2)
    ]


def test_a_server_that_never_answers_does_not_hold_up_the_search(run, monkeypatch, caplog):
    monkeypatch.setattr(trackers, "PATIENCE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with tracking(["mlflow"]) as update:
            update(run, trial_at(run, 0, 1, "running"))
            connection, _ = silent.accept()
            update(run, trial_at(run, 1, 1, "running"))
            (sender,) = (thread for thread in threading.enumerate() if thread.name == "mlflow")
        assert warned(caplog) == ["mlflow is behind on 2 of the trials. Repeat the command to send them."]
    with trackers._quiet_libraries():
        connection.close()
        sender.join()


def test_a_missing_extra_or_a_misspelt_name_is_refused(monkeypatch):
    with pytest.raises(RaybatError, match="Did you mean 'wandb'"):
        check_trackers(["wanb"])
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(RaybatError, match=r"pip install -e '\.\[mlflow\]'"):
        check_trackers(["mlflow"])


def test_wandb_with_no_login_is_refused_and_not_prompted_for():
    code = "from raybat.tracking.trackers import check_trackers; check_trackers(['wandb'])"
    online = {"WANDB_MODE": "online", "WANDB_BASE_URL": "http://127.0.0.1:9", "WANDB_SERVICE": ""}
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | online, capture_output=True, text=True)
    assert "RaybatError: --log-to wandb needs `wandb login`" in done.stderr
