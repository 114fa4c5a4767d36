import subprocess
import sys

import pytest
from support import ROOT
from support.processes import run_cli

from raybat import RaybatError
from raybat.config import METHODS, gather, make_settings
from raybat.search.space import Range, load_space


def test_epsilon_takes_its_default_from_the_adversary():
    assert [make_settings({}, name).epsilon for name in ("ct2", "ct1", "sat")] == [1, 0.5 / 255, 0.25]
    assert [make_settings({"ct2.epsilon": 2}, name).epsilon for name in ("ct2", "vat")] == [2, 1]


def test_the_papers_preset_gives_way_to_other_settings():
    settings = make_settings({"preset": "paper", "epochs": 3})
    assert (settings.generator, settings.train_on, settings.eval_frames) == ("cyclegan", ("Face2Face",), 3)
    assert settings.vat_steps and settings.epochs == 3


@pytest.mark.parametrize(
    "content",
    [
        b"method: ct1\nlr: 1e-4\nepsilon: 2/255\n",
        b"\xef\xbb\xbfmethod: ct1\r\n\r\nlr: 1e-4\r\nepsilon: 2/255\r\n",
        b"Method: CT1\n\nLR: 0.0001  # a comment\nEpsilon: '2 / 255'",
        "method: ct1\nlr: 1E-4\nepsilon: 2/255\n".encode("utf-16"),
    ],
)
def test_a_settings_file_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "s.yaml").write_bytes(content)
    expected = make_settings({"method": "ct1", "lr": 0.0001, "epsilon": 2 / 255, "seed": 4})
    assert make_settings(gather(tmp_path / "s.yaml", ["Seed = 4"])) == expected


@pytest.mark.parametrize("method", METHODS)
def test_each_method_has_a_space_whose_first_trial_is_the_defaults(method):
    assert load_space(None, {"method": method}).base == make_settings({}, method)


def test_the_main_spaces_hold_what_their_methods_read():
    shared = {"epsilon", "kernel_size", "generator_lr", "blur_init"}
    assert load_space("ct1", {}).dimensions.keys() == shared
    assert load_space("ct2", {}).dimensions.keys() == shared | {"xi"}
    assert load_space("ct2", {}).dimensions["generator_lr"] == Range(low=1e-4, high=1e-2, log=True)


def test_setting_a_searched_key_fixes_it():
    space = load_space("ct2", {"kernel_size": "21"})
    assert "kernel_size" not in space.dimensions and space.settings({"xi": 0.01}).kernel_size == 21


def test_the_first_trial_stays_inside_the_space(tmp_path):
    (tmp_path / "s.yaml").write_text("kernel_size: {low: 11, high: 15}\nlr: [1e-2, 1e-1]\nepochs: 2")
    space = load_space(tmp_path / "s.yaml", {})
    assert space.first == {"kernel_size": 11, "lr": 0.01} and space.base.epochs == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("epsilom: {low: 1, high: 2}", "Did you mean 'epsilon'"),
        ("method: ct1\nxi: {low: 0.01, high: 0.02}", "ct1 does not read xi"),
        ("kernel_size: [3, 4]", "kernel_size=4: must be odd"),
        ("kernel_size: {low: 3, high: 9, step: 1}", "must be odd"),
        ("xi: {low: 0.02, high: 0.01}", "range of xi is empty"),
        ("xi: []", "range of xi is empty"),
        ("epsilon: {low: 0, high: 1, log: true}", "needs low above 0"),
        ("xi: {min: 0.01, max: 0.02}", "takes low, high"),
        ("epochs: [1, 2]", "cannot be searched"),
        ("preset: [demo, paper]", "cannot be searched"),
        ("xi: [0.1]\nXI: [0.2]", "line 2: 'xi' is given twice"),
        ("xi: [0.1", "line 1"),
        ("xi=0.1", "key: value"),
        ("epochs: 3", "nothing is left to search"),
    ],
)
def test_a_bad_space_is_refused_by_name(tmp_path, content, cause):
    (tmp_path / "space.yaml").write_text(content)
    with pytest.raises(RaybatError, match=rf"space\.yaml.*{cause}"):
        load_space(tmp_path / "space.yaml", {})


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train --set epoch=3", "Did you mean 'epochs'"),
        ("train --set epochs", "KEY=VALUE"),
        ("train --set lr=nan", "lr=nan"),
        ("train --set lr=1/0", "division by zero"),
        ("train --set method=ct3", "Unknown method 'ct3'"),
        ("train --set batch_size=6 --workers 2", "multiple of 4"),
        ("train --config nowhere.yaml", "Cannot read nowhere.yaml"),
        ("train --data nowhere", "nowhere does not exist"),
        ("train --data http://example.org/x", "only local paths"),
        ("tune --trials 0", "--trials 0"),
        ("tune --workers 2 --runner actor", "needs --runner train"),
        ("tune --space ct2 --set method=ct1", "is a space for ct2"),
        ("tune --robustness jpg", "Did you mean 'jpeg'"),
        ("compare --methods ct1,ct2 --set epsilon=1", "ct1.epsilon="),
        ("compare --set ct2.epochs=1", "same for every method"),
        ("prepare . --out x --ratios 60,40", "three shares"),
        ("inspect nowhere", "is not a store"),
        ("status nowhere", "is not a run"),
        ("predict nowhere x.mp4", "nowhere does not exist"),
    ],
)
def test_a_mistake_gets_one_line(capsys, words, cause):
    status, printed = run_cli(capsys, *words.split())
    assert status == 1 and cause in printed and printed.count("\n") == 1


ALIASES = ["&a0 [1, 1, 1, 1, 1, 1, 1, 1, 1]", *(f"&a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(12))]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"lr: [{', '.join(ALIASES)}]", "line 1: this is nested too deeply"),
        ("\n".join(f"key{n}: {level}" for n, level in enumerate(ALIASES)), "line 2: this is nested too deeply"),
        ("lr: " + "[" * 600 + "]" * 600, "nested too deeply"),
        ("lr: &a [*a]", "nested too deeply"),
        ("&a {lr: *a}", "recursive"),
        ("? [a, b]\n: 1", "nested too deeply"),
        ("seed: 2024-13-45", "no valid timestamp"),
        ("lr: !!float abc", "no valid float"),
        ("augment: !!bool perhaps", "no valid bool"),
        ("lr: !!map [1]", "no valid map"),
        ("seed: " + "9" * 5000, "is too long"),
        ("seed: " + "9" * 900, "seed=999"),
        ("lr: " + "9" * 900, "lr=999"),
        ("xi: [" + "1, " * 500 + "]", "xi=[1, 1,"),
        ("x" * 900 + ": 1", "Unknown setting 'xxx"),
        ('method: "ct\\e[2J\\n"', "Unknown method 'ct\\x1b[2j\\n'"),
        ("loader_workers: 100000", "loader_workers=100000"),
        ("batch_size: 1000000000", "batch_size=1000000000"),
    ],
    ids=lambda text: text[:20],
)
def test_an_absurd_settings_file_gets_one_short_line(tmp_path, content, cause):
    (tmp_path / "s.yaml").write_text(content)
    with pytest.raises(RaybatError) as raised:
        make_settings(gather(tmp_path / "s.yaml", []))
    message = str(raised.value).replace(str(tmp_path), "")
    assert cause in message and len(message) < 600 and message.isprintable()


def test_an_alias_may_repeat_a_range(tmp_path):
    (tmp_path / "s.yaml").write_text("lr: &rates {low: 1e-4, high: 1e-2}\ngenerator_lr: *rates")
    assert load_space(tmp_path / "s.yaml", {}).dimensions["generator_lr"] == Range(low=1e-4, high=1e-2)


@pytest.mark.parametrize("words", [["--help"], ["tune", "--set", "kernel_size=4"]])
def test_help_and_a_refusal_import_nothing_heavy(words):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "raybat", *words], capture_output=True, cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert "typer" in imported and imported.isdisjoint({"torch", "ray", "pandas", "numpy"})
