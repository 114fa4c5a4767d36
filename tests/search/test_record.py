import json
import logging
import shutil

import pytest
from support.formats import extract_format_fixture
from support.processes import run_cli

import raybat
from raybat import RaybatError
from raybat.commands.plans import plan_run
from raybat.commands.request import Request
from raybat.locks import exclusive
from raybat.search.agenda import Agenda
from raybat.search.record import Run
from raybat.search.study import export_study
from raybat.search.trial import trial_name
from raybat.tracking.tensorboard import update_board
from raybat.training.history import write_history

DAMAGE = ["", "{}", "[]", "null", "[{}]", '{"format": 1}', '"\\u001b[31m"']


@pytest.fixture
def place(tmp_path):
    """A released run, with a second trial."""
    place = shutil.copytree(extract_format_fixture(1) / "run", tmp_path / "run")
    run = Run(place)
    add_trial(run, 1)
    return place


def add_trial(run, number):
    trial = run.trials["trial-000"].model_copy(update={"trial_id": trial_name(number)}, deep=True)
    write_history(run.folder(trial.trial_id), trial.history)
    run.save(trial)
    return trial


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_format_1_is_written_back_as_it_was_read(place):
    run = Run(place)
    assert run.info.model_dump(exclude_unset=True) == json.loads((place / "run.json").read_text())
    for epoch, entry in zip(
        run.trials["trial-000"].history, json.loads((place / "trials/trial-000/epochs.json").read_text()), strict=True
    ):
        assert epoch.model_dump() == entry | {"warmup": False}


@pytest.mark.parametrize("content", DAMAGE)
def test_a_damaged_run_json_is_named(place, content):
    (place / "run.json").write_text(content)
    with pytest.raises(RaybatError, match=r"run/run\.json"):
        raybat.status(place)


@pytest.mark.parametrize(
    "change", [{"space": {"xi": 3}}, {"space": {"xi": {"low": 1}}}, {"repeat": "'"}, {"trials": 0}]
)
def test_so_is_one_with_a_senseless_value(place, change):
    edit(place / "run.json", **change)
    with pytest.raises(RaybatError, match=rf"run\.json is damaged: {next(iter(change))}"):
        raybat.status(place)


@pytest.mark.parametrize("content", [*DAMAGE, None])
@pytest.mark.parametrize("name", ["trial.json", "epochs.json"])
def test_a_damaged_trial_is_named_and_hides_no_other(place, name, content):
    file = place / "trials/trial-000" / name
    file.unlink() if content is None else file.write_text(content)
    status = raybat.status(place)
    assert status.trials.trial_id.tolist() == ["trial-001"] and str(file) in str(status)


def test_a_damaged_trial_keeps_its_number_until_it_is_deleted(place):
    def following():
        return Agenda(Run(place), plan_run(Request("tune"), Run(place).info).variants).next().trial_id

    edit(place / "run.json", trials=3)
    edit(place / "trials/trial-000/trial.json", settings={})
    assert following() == "trial-002"
    shutil.rmtree(place / "trials/trial-000")
    assert following() == "trial-000"


def test_trials_stay_in_order_past_a_thousand(place):
    for number in (1000, 101):
        add_trial(Run(place), number)
    assert list(Run(place).trials) == ["trial-000", "trial-001", "trial-101", "trial-1000"]


def test_a_trial_in_its_warm_up_has_no_model(place):
    run = Run(place)
    trial = run.trials["trial-001"]
    trial.status = "pruned"  # as by --max-hours
    for epoch in trial.history:
        epoch.warmup = True
    update_board(run, trial)
    export_study(run)
    assert [one.trial_id for one in run.ranked()] == ["trial-000"] and run.table().objective.isna().tolist() == [0, 1]


def test_status_writes_nothing_and_still_sees_a_writer(place):
    def files():
        return {file: file.stat().st_mtime_ns for file in [place, *place.rglob("*")]}

    edit(place / "run.json", finished=False)
    for _ in ("with no lock file", "with one"):
        before = files()
        assert raybat.status(place).state == "interrupted" and files() == before
        with exclusive(Run(place).place):
            assert raybat.status(place).state == "live"


def test_no_trial_of_an_interrupted_run_is_shown_as_running(place):
    edit(place / "run.json", finished=False)
    edit(place / "trials/trial-001/trial.json", status="running")
    assert raybat.status(place).trials.loc[1, ["status", "reason"]].tolist() == ["waiting", "interrupted"]
    with exclusive(Run(place).place):
        assert raybat.status(place).trials.status[1] == "running"


def test_status_prints_no_control_character(place, capsys):
    edit(place / "run.json", finished=False, repeat="raybat \x1b[2J")
    edit(place / "trials/trial-001/trial.json", reason="\x1b[31m")
    status, printed = run_cli(capsys, "status", place)
    assert status == 0 and "raybat ?[2J" in printed and "\x1b" not in printed


def test_optunas_log_level_is_left_as_it_was(place, caplog):
    with caplog.at_level(logging.DEBUG, "optuna"):
        export_study(Run(place))
        assert logging.getLogger("optuna").level == logging.DEBUG
