"""What a command takes from its words, from the defaults and from an earlier run's record. No trial runs here."""

import hashlib
import inspect
import json
import re
import shlex
import shutil
from contextlib import nullcontext

import pytest
from support import ROOT
from support.formats import extract_format_fixture
from support.media import write_files
from support.processes import run_cli
from support.training import TINY, unload_plugins_after

import raybat
from raybat import RaybatError
from raybat.cluster.resources import Nodes
from raybat.commands import execution, runs
from raybat.commands.options import LEAST, LIMITS, OPTIONS, flag
from raybat.config import PRESETS, RUNTIME_KEYS, keys_read, make_settings
from raybat.config.registry import METHODS
from raybat.models.detector import new_detector
from raybat.models.saved import serialize_tensors
from raybat.plugins import loaded_plugins
from raybat.search import space as spaces
from raybat.search.earlier import FORMAT_1_VALUES
from raybat.search.record import Run
from raybat.search.trial import Trial
from raybat.training.history import EpochResult, write_history


@pytest.fixture(autouse=True)
def no_trials(monkeypatch):
    """A command writes its record, and returns its plan."""
    monkeypatch.setattr(execution, "cluster_nodes", lambda: [Nodes(4, 0, 1)])
    monkeypatch.setattr(runs, "run_trials", lambda *_: None)
    monkeypatch.setattr(runs, "finish", lambda run, plan, *_: plan)


def change_the_defaults(monkeypatch):
    """As a later release might."""
    monkeypatch.setitem(PRESETS, "demo", PRESETS["demo"] | {"lr": 0.5, "weight_decay": 0.5, "blur_range": 2.0})
    monkeypatch.setattr(spaces, "own_space", lambda method: {"method": method, "lr": [0.1, 0.2]})


def edit_record(place, change):
    record = json.loads((place / "run.json").read_text())
    change(record)
    (place / "run.json").write_text(json.dumps(record))


COMMANDS = {
    "train": {"settings": TINY | {"method": "ct1", "xi": 0.1, "checkpoint_seconds": 7}},
    "tune": {"settings": TINY | {"kernel_size": 5}, "trials": 5, "top_k": 2},
    "compare": {"settings": TINY | {"seed": 3, "ct2.epsilon": 2}, "methods": "ct1,ct2", "seeds": 2},
}


def facts(plan):
    return plan.deciding_settings(), plan.count, [(one.seed, one.checkpoint_seconds) for one in plan.extremes]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_resumed_run_takes_what_is_not_named_from_its_record(command, store, strangers, tmp_path, monkeypatch):
    options = {"workers": 2, "select_on": "Grid", "eval_data": strangers, "robustness": "none", "faces": False}
    run, given = getattr(raybat, command), COMMANDS[command] | options
    first = run(store, tmp_path, **given)
    record = (tmp_path / "run.json").read_text()
    change_the_defaults(monkeypatch)
    assert facts(run(store, tmp_path, **given)) == facts(run(out=tmp_path)) == facts(first)
    assert (tmp_path / "run.json").read_text() == record  # so its command line still repeats the run from nothing
    assert run(out=tmp_path, settings={"loader_workers": 2}).extremes[-1].loader_workers == 2
    assert run(out=tmp_path).extremes[-1].loader_workers == 2


@pytest.mark.parametrize(
    ("command", "change", "cause"),
    [
        ("train", {"settings": {"epochs": 3}}, "settings: epochs was 2 and is now 3. "),
        ("train", {"settings": {"ct1.epsilon": 1}}, "settings: epsilon was 0.00196"),
        ("train", {"settings": {"preset": "paper"}}, "epochs was 2 and is now 100"),
        ("train", {"workers": 2}, "--workers was 1 and is now 2"),
        ("train", {"select_on": ["Grid"]}, "--select-on was"),
        ("tune", {"settings": {"xi": 0.01}}, "settings: xi was {'low'"),
        ("tune", {"space": "ct1"}, "method was ct2 and is now ct1"),
        ("compare", {"settings": {"ct1.lr": 1}}, "settings: ct1.lr was 0.01 and is now 1.0. "),
        ("compare", {"seeds": 3}, "settings: --seeds was 2 and is now 3. "),
        ("compare", {"methods": "ct2,plain"}, "--methods was ['ct1', 'ct2'] and is now ['ct2', 'plain']. "),
    ],
)
def test_what_is_named_and_differs_is_refused_by_name(command, change, cause, store, tmp_path):
    getattr(raybat, command)(store, tmp_path, **COMMANDS[command])
    with pytest.raises(RaybatError, match=re.escape(cause)):
        getattr(raybat, command)(store, tmp_path, **change)


def test_other_data_or_another_command_is_refused(store, strangers, tmp_path):
    raybat.tune(store, tmp_path, settings=TINY)
    with pytest.raises(RaybatError, match="--data was"):
        raybat.tune(strangers, tmp_path)
    with pytest.raises(RaybatError, match="holds a run of raybat tune"):
        raybat.train(store, tmp_path)


def test_a_space_file_names_what_it_holds_and_need_not_be_named(store, tmp_path, monkeypatch):
    space, out = tmp_path / "space.yaml", tmp_path / "run"
    space.write_text("method: vat\nvat_weight: 2\ncompile: true\nxi: [0.1, 0.2]")
    first = raybat.tune(store, out, settings=TINY, space=space).spaces
    change_the_defaults(monkeypatch)
    assert raybat.tune(store, out, space=space).spaces == first
    for content, cause in {"vat_weight: 3\nxi: [0.1, 0.2]": "vat_weight was 2", "xi: [0.1, 0.3]": "xi was"}.items():
        space.write_text(content)
        with pytest.raises(RaybatError, match=cause):
            raybat.tune(store, out, space=space)
    space.unlink()
    assert raybat.tune(store, out).spaces == first


@pytest.mark.parametrize("command", COMMANDS)
def test_a_setting_that_the_record_lacks_is_as_the_first_release_had_it(command, store, tmp_path, monkeypatch):
    def forget(record):
        record["identity"] = {key: value for key, value in record["identity"].items() if "weight_decay" not in key}

    run = getattr(raybat, command)
    run(store, tmp_path, **COMMANDS[command])
    edit_record(tmp_path, forget)
    monkeypatch.setitem(FORMAT_1_VALUES, "weight_decay", 0.0)
    with pytest.raises(RaybatError, match=r"weight_decay was 0\.0 and is now 0\.002"):
        run(store, tmp_path, settings={"weight_decay": 0.002})
    assert {settings.weight_decay for settings in run(store, tmp_path, **COMMANDS[command]).extremes} == {0}


def test_an_older_trial_takes_those_values_too(monkeypatch):
    monkeypatch.setitem(FORMAT_1_VALUES, "new_setting", 0)
    assert Run(extract_format_fixture(1) / "unfinished").trials["trial-000"].settings["new_setting"] == 0


def test_every_setting_that_is_newer_than_the_first_release_has_such_a_value():
    then = json.loads((extract_format_fixture(1) / "run/trials/trial-000/trial.json").read_text())["settings"]
    methods = [path.stem for path in (ROOT / "search_spaces").iterdir() if path.stem in METHODS]
    assert set().union(*map(keys_read, methods)) - RUNTIME_KEYS - then.keys() <= FORMAT_1_VALUES.keys()


@pytest.mark.parametrize("command", COMMANDS)
def test_the_same_command_finds_its_default_folder_after_the_defaults_change(command, store, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYBAT_STORAGE", str(tmp_path))
    run, given = getattr(raybat, command), COMMANDS[command]
    first = run(store, **given)
    change_the_defaults(monkeypatch)
    assert facts(run(store, **given)) == facts(first) and len(list(tmp_path.iterdir())) == 1
    fewer = {key: value for key, value in given["settings"].items() if key != "epochs"}
    for settings in (fewer, fewer | {"epochs": 3}):
        run(store, **given | {"settings": settings})
    assert len(list(tmp_path.iterdir())) == 3


def test_it_finds_that_of_the_first_release_too(tmp_path, tmp_path_factory, monkeypatch, capsys):
    monkeypatch.setenv("RAYBAT_STORAGE", str(tmp_path))
    monkeypatch.chdir(
        shutil.copytree(extract_format_fixture(1) / "store", tmp_path_factory.mktemp("work") / "store").parent
    )
    place = shutil.copytree(extract_format_fixture(1) / "unfinished", tmp_path / "tune-ct2-0123abcd")
    words = shlex.split(Run(place).info.repeat.replace("--out unfinished", ""))
    assert run_cli(capsys, *words[1:])[0] == 0
    assert list(tmp_path.iterdir()) == [place] and str(place) in Run(place).info.repeat


def record_a_trial(place, epochs):
    run = Run(place)
    history = [EpochResult(epoch=number + 1, started=0, on_gpu=False, objective=0.5) for number in range(epochs)]
    run.save(Trial(trial_id="trial-000", settings=dict.fromkeys(["method", "epochs", *run.varied], 1), history=history))
    write_history(run.folder("trial-000"), history)
    return run


def test_a_run_keeps_to_its_plugins_and_a_command_leaves_none_loaded(store, tmp_path):
    plugin, out = shutil.copy(ROOT / "examples/plugin_loss.py", tmp_path), tmp_path / "run"
    assert "compact_weight" in raybat.tune(store, out, settings=TINY, plugins=[plugin]).spaces["ct2"].dimensions
    assert not loaded_plugins() and raybat.status(out).state == "interrupted"
    with pytest.raises(RaybatError, match=r"begun with the plugin plugin_loss\.py .* and now has no plugin"):
        raybat.tune(store, out)
    assert (
        "compact_weight"
        in raybat.tune(store, out, plugins=shutil.copy(plugin, tmp_path / "renamed.py")).spaces["ct2"].dimensions
    )
    record_a_trial(out, epochs=1)
    with unload_plugins_after():
        raybat.load_plugins(plugin)
        write_files(tmp_path, {"plugin_loss.py": "# edited"})
        with pytest.raises(RaybatError, match="has changed since it was loaded"):
            raybat.tune(store, out)
    with pytest.raises(RaybatError, match=r"and now has the plugin plugin_loss\.py"):
        raybat.tune(store, out, plugins=[plugin])


def test_a_plugin_is_tried_before_the_run_and_may_be_corrected_until_an_epoch_has_finished(store, tmp_path):
    def train(result, *data):
        source = f"from raybat import *\nregister(Adversary('mine', lambda anchor, *_: {result}))"
        plugin = write_files(tmp_path, {"mine.py": source}) / "mine.py"
        return raybat.train(*data, out=tmp_path / "run", settings=TINY | {"method": "mine"}, plugins=[plugin])

    with pytest.raises(RaybatError, match=r"Plugin mine\.py, line 2: .*no attribute 'image'"):
        train("anchor.image", store)
    train("anchor.images", store)
    before = record_a_trial(tmp_path / "run", epochs=0).info.invariants
    train("anchor.images / 2")
    run = Run(tmp_path / "run")
    assert not run.trials and run.info.invariants.plugins != before.plugins and run.info.invariants.data == before.data


def test_no_setting_can_take_the_name_of_a_column_of_the_trials(store, tmp_path):
    raybat.train(store, tmp_path, settings=TINY)
    for column in record_a_trial(tmp_path, epochs=1).table():
        with pytest.raises(RaybatError, match=f"setting '{column}' exists already"):
            raybat.register(raybat.Adversary("new", print, settings=[raybat.Setting(column, 1, "")]))


def test_a_run_keeps_to_the_content_of_its_backbone_weights(store, tmp_path):
    file, out = tmp_path / "start.safetensors", tmp_path / "run"
    first, second = (
        serialize_tensors(new_detector(make_settings(TINY | {"seed": seed})).state_dict()) for seed in (0, 1)
    )
    file.write_bytes(first)
    raybat.train(store, out, settings=TINY | {"backbone_weights": str(file)})
    raybat.train(out=out)
    file.write_bytes(second)
    with pytest.raises(RaybatError, match=r"backbone_weights=.*start\.safetensors: the file has changed since"):
        raybat.train(out=out)
    edit_record(out, lambda record: record.pop("weights_sha256"))  # as 0.1.0 wrote it
    raybat.train(out=out)
    assert Run(out).info.weights_sha256 == {str(file): hashlib.sha256(second).hexdigest()}


def test_the_repeat_command_says_every_option_again(store, strangers, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("raybat.cluster.resources.growing_to", nullcontext)
    monkeypatch.setattr(runs, "check_trackers", lambda names: None)
    monkeypatch.setattr(runs, "tracking", lambda names: nullcontext(print))
    options = {
        "eval_data": [strangers.place.uri],
        "select_on": ["Grid"],
        "workers": 2,
        "runner": "train",
        "gpus_per_worker": 0.0,
        "max_concurrent": 1,
        "grow_to": ["nodes=2,cpus=4"],
        "max_hours": 1.5,
        "pruning": False,
        "first_rung": 1,
        "prune_factor": 2,
        "robustness": "none",
        "faces": False,
        "log_to": ["mlflow"],
        "face_model": "a b.onnx",
        "plugins": [str(ROOT / "examples/plugin_loss.py")],
    }
    assert options.keys() == OPTIONS.keys()
    assert raybat.tune(store, tmp_path / "a", settings=TINY, **options).request.options == options
    repeat = Run(tmp_path / "a").info.repeat
    assert all(flag(name) in repeat for name in options.keys() - {"faces", "pruning"})
    assert "--no-faces" in repeat and "--no-pruning" in repeat
    assert run_cli(capsys, *shlex.split(repeat.replace(f"{tmp_path}/a", f"{tmp_path}/b"))[1:])[0] == 0
    assert Run(tmp_path / "b").info.repeat == repeat.replace(f"{tmp_path}/a", f"{tmp_path}/b")


@pytest.mark.parametrize("name", LIMITS)
def test_an_absurd_count_is_refused_before_the_data_is_looked_at(name):
    run = raybat.compare if name in ("seeds", "tune_trials") else raybat.tune
    for count in (-1, LEAST.get(name, 1) - 1, LIMITS[name] + 1, 10**30, 1.5):
        with pytest.raises(RaybatError, match=rf"^{flag(name)} \S+: must be a whole number from . to {LIMITS[name]}"):
            run("absent", **{name: count})


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(TypeError, match="Did you mean 'workers'"):
        raybat.train(worker=2)


@pytest.mark.parametrize("name", ["prepare", "train", "tune", "compare", "evaluate", "trainable", "status"])
def test_each_argument_is_documented(name):
    function = getattr(raybat, name)
    parameters = set(inspect.signature(function).parameters)
    if "options" in parameters:
        parameters = parameters - {"options"} | OPTIONS.keys()
    assert set(re.findall(r"^    (\w+): ", inspect.getdoc(function), re.MULTILINE)) == parameters
