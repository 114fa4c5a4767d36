"""Files are written in the background, with the guarantees of a synchronous write."""

import errno
import threading
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support.training import CPU, make_job, train_in_process

from raybat.models.saved import load_model
from raybat.storage import Location
from raybat.training.history import read_history
from raybat.training.loop import train_epochs
from raybat.training.step_runner import StepRunner
from raybat.training.writer import TrialWriter

STEPS_PER_EPOCH = 9


@pytest.fixture
def step_count(monkeypatch):
    """A list with one entry for each step so far. Each write starts only after 3 further steps, or after 2 s."""
    steps, condition = [], threading.Condition()
    run_step, submit, write_snapshot = StepRunner.run_step, TrialWriter.submit, TrialWriter._write_snapshot

    def count_step(*arguments):
        run_step(*arguments)
        with condition:
            steps.append(None)
            condition.notify()

    def submit_with_step(writer, snapshot):
        snapshot.step = len(steps)
        submit(writer, snapshot)

    def write_late(writer, snapshot, marker):
        with condition:
            may_stop = writer._job.may_stop_after(len(snapshot.history))
            assert condition.wait_for(lambda: len(steps) >= snapshot.step + 3, 0.3 if may_stop else 60) != may_stop
        write_snapshot(writer, snapshot, marker)

    monkeypatch.setattr(StepRunner, "run_step", count_step)
    monkeypatch.setattr(TrialWriter, "submit", submit_with_step)
    monkeypatch.setattr(TrialWriter, "_write_snapshot", write_late)
    return steps


def test_late_write_holds_state_of_its_epoch(store, tmp_path, step_count):
    states = []
    for name, rungs in [("overlapped", ()), ("paused", (1,))]:
        step_count.clear()
        job = replace(make_job(store, tmp_path / name, optimiser="adamw"), rungs=rungs)
        epochs = train_epochs(job, CPU)
        first_epoch = next(epochs)
        assert (len(step_count) > STEPS_PER_EPOCH) == (name == "overlapped")
        assert read_history(job.directory) == [first_epoch]  # it is in storage before it is reported
        epochs.close()
        checkpoint = load_file(tmp_path / name / "checkpoint.safetensors")
        del checkpoint["facts:json"]  # it holds timings
        states.append((checkpoint, load_model(job.directory).detector.state_dict()))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "checkpoint.safetensors", "epochs.json"])
def test_failed_write_is_raised_and_trial_resumes_to_same_weights(store, tmp_path, monkeypatch, name):
    values, write_once, reported = {"method": "plain", "epochs": 3}, Location.write_once, []
    expected = train_in_process(store, tmp_path / "expected", **values)

    def fail_after_first_epoch(path, content):
        if path.name == name and (reported or name in ("model.safetensors", "config.json")):
            raise OSError(errno.ENOSPC, "No space left on device")
        write_once(path, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(Location, "write_once", fail_after_first_epoch)
        reported.extend(train_epochs(make_job(store, tmp_path / "trial", **values), CPU))
    assert read_history(Location.of(tmp_path / "trial")) == reported
    train_in_process(store, tmp_path / "trial", **values)
    history = read_history(Location.of(tmp_path / "trial"))
    assert [epoch.objective for epoch in history] == [epoch.objective for epoch in expected]
    assert (
        load_model(tmp_path / "trial").config.weights_sha256 == load_model(tmp_path / "expected").config.weights_sha256
    )
