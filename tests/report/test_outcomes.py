"""What the tables and sentences say of scores whose truth is known, for each kind of run."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support.formats import extract_format_fixture
from support.processes import run_cli
from support.training import train_in_process

from raybat import RaybatError
from raybat.commands import evaluations
from raybat.commands.datasets import Datasets
from raybat.commands.evaluations import evaluate_sources, source_names, write_evaluation
from raybat.data.store import Crops
from raybat.evaluation.comparison import Comparison
from raybat.evaluation.protocol import plan_sets, sets_of
from raybat.evaluation.results import ModelInfo, Scored, tabulate
from raybat.evaluation.seen import read_seen
from raybat.models.saved import read_config
from raybat.report import formats, paper
from raybat.report.verdict import cautions, verdict
from raybat.search.record import Run
from raybat.search.trial import trial_name
from raybat.storage import Location
from raybat.training.history import write_history


@pytest.fixture(scope="module")
def sets(store, strangers, model):
    """Blend is trained on. Grid, and the whole of `others`, are unseen."""
    return plan_sets([store, strangers], read_seen(Location.of(model)))


@pytest.fixture(scope="module")
def grid_model(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    train_in_process(store, folder, method="plain", epochs=1, train_on="Grid")
    return next(folder.glob("epoch-*"))


@pytest.fixture
def no_page(monkeypatch):
    """Drawing it takes most of the time."""
    monkeypatch.setattr(evaluations, "write_report", lambda *_: None)


def scores_of(sets, variant, skill, seed=0, trial_id=None):
    """Noise that depends only on the seed, with the fakes raised by `skill`."""
    info, rng = ModelInfo(trial_id or f"{variant}{seed}", "ct2", seed, 0.5, variant), np.random.default_rng(seed)
    noise = [0.3 + 0.3 * rng.random(len(part.crops)) for part in sets]
    return [Scored(info, part, "clean", own + skill * part.crops.labels) for part, own in zip(sets, noise, strict=True)]


def video_auc(scored, dataset, kind):
    (entry,) = (entry for entry in scored if entry.set.name == dataset and entry.set.split != "val")
    rows = entry.set.crops.rows.assign(score=entry.scores).query("manipulation in ['real', @kind]")
    videos = rows.groupby("video")[["label", "score"]].mean()
    return roc_auc_score(videos.label, videos.score)


def make_run(place, command, trials, top_k=1, **options):
    """A released run's record, with these trials. Each is its objective, its model, and what else differs."""
    shutil.copytree(extract_format_fixture(1) / "run", place, ignore=shutil.ignore_patterns("evaluation", "best"))
    (first,) = Run(place).trials.values()
    shutil.rmtree(place / "trials")
    info = json.loads((place / "run.json").read_text())
    info["identity"] |= {"command": command} | {f"--{name}": value for name, value in options.items()}
    space = (
        {"lr": {"low": 1e-5, "high": 1.0, "log": True}, "xi": {"low": 1e-3, "high": 0.1}} if command == "tune" else {}
    )
    (place / "run.json").write_text(json.dumps(info | {"space": space, "top_k": top_k, "trials": len(trials)}))
    run = Run(place)
    for number, (objective, model, changes) in enumerate(trials):
        config = json.loads((model / "config.json").read_text())
        config["trial_id"] = trial_name(number)
        config["settings"] |= changes.get("settings", {})
        history = [first.history[0].model_copy(update={"objective": objective})]
        stage = "search" if command == "tune" else "final"
        facts = {"stage": stage, "judged": 1, "defaults": number == 0, **changes, "history": history} | {
            key: config[key] for key in ("trial_id", "settings")
        }
        trial = first.model_copy(update=facts)
        write_history(run.folder(trial.trial_id), history)
        folder = shutil.copytree(model, run.model(trial).uri)
        (Location.of(folder) / "config.json").write_json(config)
        run.save(trial)
    return run


def evaluate_search(run, sets, skills):
    configs = list(map(read_config, map(run.model, run.evaluated())))
    scored = [
        entry
        for config in configs
        for entry in scores_of(sets, "ct2", skills[int(config.trial_id[-3:])], config.settings["seed"], config.trial_id)
    ]
    evaluation = write_evaluation(scored, configs, run, run.place / "evaluation", run.place / "report.html", True)
    return " ".join(str(evaluation).split()), pd.read_csv(f"{run.place}/evaluation/tuning_gain.csv")


def test_a_search_says_that_tuning_helped(sets, model, tmp_path):
    run = make_run(
        tmp_path / "run", "tune", [(0.6, model, {}), (0.8, model, {}), (0.9, model, {}), (0.7, model, {})], 2
    )
    assert [trial.trial_id for trial in run.evaluated()] == ["trial-002", "trial-000", "trial-001"]
    text, gains = evaluate_search(run, sets, [-0.03, 0.1, 0.35])
    row = gains.query("dataset == 'others' and level == 'video'").iloc[0]
    defaults = video_auc(scores_of(sets, "", -0.03), "others", "Recolour")
    assert (row.auc_tuned, row.auc_defaults, row.auc_gain) == pytest.approx((1, defaults, 1 - defaults))
    assert 0 < row.auc_gain_low < row.auc_gain < row.auc_gain_high
    sentence = "On others, tuning helped: video AUC 1.000 against the defaults"
    page = (tmp_path / "run/report.html").read_text()
    assert sentence in text and sentence in page and sentence in row.verdict and "--confirm" in text
    assert "Few independent groups" in text and "Few independent groups" in page
    assert "Too few trials are comparable" in page
    assert set(gains.dataset) == {"drawn", "others", "unseen mean"}
    assert pd.read_csv(tmp_path / "run/evaluation/table.csv").variant.tolist() == ["tuned", "defaults"] * 2
    assert not (tmp_path / "run/evaluation/comparison.csv").exists()
    methods = (tmp_path / "run/evaluation/methods.txt").read_text()
    tested = "all of others (10 real and 10 fake videos)", "sampled frames, of which there were up to 2."
    for fact in ("in 4 trials", "lr (1e-05 to 1, on a log scale)", *tested):
        assert fact in methods and fact in page


@pytest.mark.parametrize(
    ("objective", "defaults", "skills", "said", "gain"),
    [
        (
            0.9,
            {},
            [0, 0.3],
            ["On others, tuning gained nothing: the defaults won", "not clearly better than chance"],
            0,
        ),
        (0.5, {}, [0.35, -0.1], ["On others, tuning did harm", "is not clearly better than chance"], -1),
        (0.5, {}, [0.1, 0.1], ["On others, tuning made no clear difference"], 0),
        (0.5, {"status": "pruned"}, [0, 0.35], ["(trial-000) were stopped after 1 of 20 epochs"], 1),
        (0.5, {"status": "failed"}, [0, 0.35], ["no telling whether tuning helped"], np.nan),
    ],
    ids=["defaults won", "harm", "alike", "pruned", "failed"],
)
def test_a_search_owns_up(sets, model, tmp_path, no_page, objective, defaults, skills, said, gain):
    run = make_run(tmp_path / "run", "tune", [(objective, model, defaults), (0.8, model, {})], 2)
    text, gains = evaluate_search(run, sets, skills)
    row = gains.query("dataset == 'others'").iloc[0]
    assert all(words in text and words in row.verdict for words in said), text
    assert np.sign(row.auc_gain) == pytest.approx(gain, nan_ok=True)


def test_a_gain_that_shows_only_by_frame_is_said(sets, model, tmp_path, no_page):
    run = make_run(tmp_path / "run", "tune", [(0.6, model, {}), (0.9, model, {})])
    scored = scores_of(sets[2:], "ct2", 0.35, trial_id="trial-001")
    frames = sets[2].crops.rows.groupby("video").cumcount().to_numpy()
    swings = np.where(frames, 0.29, -0.29) * np.random.default_rng(0).random(len(frames) // 2).repeat(2)
    defaults = scored[0]._replace(model=scored[0].model._replace(trial_id="trial-000"))
    scored.append(defaults._replace(scores=0.4 + 0.02 * sets[2].crops.labels + swings))  # they cancel in a video
    text = " ".join(str(write_evaluation(scored, [], run, run.place / "out", run.place / "page", False)).split())
    assert "tuning made no clear difference: video AUC 1.000" in text and "By frame it helped: +0." in text


def test_a_confirmed_gain_is_across_fresh_seeds(sets, model, tmp_path, no_page):
    repeats = [
        (
            objective + seed / 100,
            model,
            {"stage": "final", "repeats": name, "defaults": False, "settings": {"seed": seed}},
        )
        for name, objective in (("trial-000", 0.6), ("trial-001", 0.7))
        for seed in (1, 2, 3)
    ]
    run = make_run(tmp_path / "run", "tune", [(0.6, model, {}), (0.9, model, {}), *repeats])
    run.info.confirm = 3
    assert [trial.trial_id[-1] for trial in run.evaluated()] == list("7562341")
    skills = [0, 0.35, 0, 0, 0, 0, 0.05, 0.35]
    text, gains = evaluate_search(run, sets, skills)
    row = gains.query("dataset == 'others' and level == 'video'").iloc[0]
    aucs = [video_auc(scores_of(sets, "", skills[n], (n - 2) % 3 + 1), "others", "Recolour") for n in range(2, 8)]
    assert (row.seeds, row.auc_gain) == (3, pytest.approx(np.mean(aucs[3:]) - np.mean(aucs[:3])))
    assert row.auc_gain_low < 0 < row.auc_gain and "means over 3 fresh seeds" in text


@pytest.fixture(scope="module")
def methods(sets):
    skills = {"vat": lambda _: 0.03, "plain": lambda _: 0.03, "ct2": lambda _: 0.35, "ct1": lambda seed: 0.1 * seed}
    return {
        (name, seed): scores_of(sets, name, skill(seed), seed) for seed in range(3) for name, skill in skills.items()
    }


@pytest.fixture(scope="module")
def comparison(methods):
    return Comparison(tabulate([entry for own in methods.values() for entry in own]))


def test_a_comparison_is_paired_and_counts_the_seeds(comparison):
    rows = comparison.summary.query("manipulation == 'all' and level == 'frame'").set_index("variant")
    assert rows.loc["vat", ["auc_gain_low", "auc_gain_high"]].tolist() == [0, 0] and np.isnan(rows.auc_gain["plain"])
    assert rows.auc_gain["ct2"] == pytest.approx(rows.auc["ct2"] - rows.auc["plain"])
    assert rows.auc_gain["ct1"] > 0 > rows.auc_gain_low["ct1"]
    assert len(comparison.differences().groupby(["variant", "minus"])) == 6


def test_an_unnamed_forgery_in_the_unseen_mean_is_pointed_out(sets, comparison):
    unnamed = [replace(part, exposures={"Recolour": "unknown"}) if part.name == "others" else part for part in sets]
    notes = paper.paper_notes(Comparison(tabulate(scores_of(unnamed, "ct2", 0.1))))
    assert notes[-1].startswith("The unseen mean counts others, which may hold")
    assert not any("may hold" in note for note in paper.paper_notes(comparison))


def test_the_papers_table_follows_from_the_scores(methods, comparison):
    video, frame = paper.paper_tables(comparison)
    assert video.header == frame.header == ["Method", "Blend†", "Grid", "others", "Unseen mean"]
    tests = [("drawn", "Blend"), ("drawn", "Grid"), ("others", "Recolour")]
    aucs = np.array([[video_auc(methods["ct1", seed], *test) for test in tests] for seed in range(3)])
    by_seed = [*aucs.T, aucs[:, 1:].mean(1)]
    assert video.rows[3] == ["ct1", *(f"{own.mean():.3f} ± {own.std(ddof=1):.3f}" for own in by_seed)]
    assert video.bold == {(2, column) for column in range(1, 5)}
    assert r"{ct2} & {\textbf{1.000 $\pm$ 0.000}}" in formats.latex(video, frame)
    assert "| ct2 | **1.000 ± 0.000** |" in formats.markdown([video], [])
    assert paper.paper_numbers(comparison)["Unseen mean"][3] == pytest.approx(by_seed[-1].mean())
    assert verdict(comparison)[0].startswith("Over the unseen sets, ct2 has the highest video AUC, 1.000")


def test_a_wide_table_goes_on_below():
    header, row = ([f"{word}-{number:02d}-of-thirty" for number in range(30)] for word in ("head", "cell"))
    text = formats.text(formats.Table(header, [row], bold=frozenset({(0, 29)})))
    assert max(map(len, text.splitlines())) <= formats.WIDTH and text.endswith("*")
    assert all(text.count(cell) == 1 for cell in row[1:]) and text.count(row[0]) == text.count(header[0]) > 1


def test_nothing_below_chance_is_named_the_best(sets):
    comparison = Comparison(tabulate([*scores_of(sets, "plain", -0.25), *scores_of(sets, "ct2", -0.1)]))
    assert all("no method is clearly better than chance" in line.lower() for line in verdict(comparison))
    assert not any(table.bold for table in paper.paper_tables(comparison))


def test_a_set_too_small_for_an_interval_is_not_called_near_chance(sets):
    crops = sets[1].crops
    one_group = crops.rows[(crops.rows.manipulation != "Grid") | (crops.rows.group == crops.rows.group.iloc[0])]
    small = [replace(sets[1], crops=Crops(crops.store, one_group))]
    for variants in (["ct2"], ["plain", "ct2"]):
        comparison = Comparison(tabulate([entry for name in variants for entry in scores_of(small, name, 0.35)]))
        assert "chance" not in " ".join(verdict(comparison))
        assert "single group of related videos: Grid. Nor" in " ".join(cautions(comparison, None))
    assert verdict(comparison)[0].startswith("On Grid, there are too few videos for an interval")


def test_one_models_verdict_leads_with_unseen_fakes_and_owns_up_to_chance(sets):
    scores = np.where(sets[1].crops.rows.manipulation == "Blend", 0.9, 0.1)
    assert verdict(Comparison(tabulate([Scored(ModelInfo("m", "ct2", 0, 0.5, "ct2"), sets[1], "clean", scores)]))) == [
        "On fakes that it never saw, the video AUC of ct2 is 0.500 [0.500, 0.500] on Grid.",
        "On new videos that include a forgery it trained on, the video AUC of ct2 is 1.000 [0.541, 1.000] on Blend.",
        "It is not clearly better than chance on Grid.",
    ]


def test_a_rate_at_few_false_positives_needs_enough_real_videos(store):
    for split, given in (("test", [False, False]), ("all", [False, True])):  # 6 and 30 real videos
        rows = tabulate(scores_of(sets_of(store, "drawn", [split], None), "a", 0.1)).metrics
        for end in ("", "_low", "_high"):
            assert (rows[[f"tpr_at_1pct_fpr{end}", f"tpr_at_5pct_fpr{end}"]].notna() == given).all(axis=None)


@pytest.mark.parametrize("variants", [["plain"], ["plain", "ct2"]])
def test_a_set_of_fakes_alone_gets_its_recall(sets, tmp_path, variants):
    part, out = sets[2], Location.of(tmp_path)
    fakes = replace(part, crops=Crops(part.crops.store, part.crops.rows.query("label == 1")))
    scored = [entry for variant in variants for entry in scores_of([fakes], variant, 0.35)]
    text = str(write_evaluation(scored, [], None, out, out / "report.html", faces=True))
    assert "no AUC" in text and "1.000 - 1.000 -" in " ".join(text.split()) and not (out / "table.tex").exists()


def test_videos_come_worst_first_in_the_list_and_in_the_gallery(sets, tmp_path):
    scored, out = scores_of(sets[2:], "a", -0.05), Location.of(tmp_path)
    write_evaluation(scored, [], None, out, out / "report.html", faces=True)
    videos = pd.read_csv(tmp_path / "videos.csv")
    truth = sets[2].crops.rows.assign(score=scored[0].scores).groupby("video")[["label", "score"]].mean()
    assert videos.video.tolist() == (truth.label - truth.score).abs().sort_values(ascending=False).index.tolist()
    assert (videos.correct == ((videos.score >= 0.5) == videos.label)).all()
    page, missed = (tmp_path / "report.html").read_text(), videos.query("label == 1 and not correct").video[:8]
    places = [page.index(f"<br>{video}<") for video in missed]
    assert len(places) > 3 and places == sorted(places)
    assert not any(f"<br>{video}<" in page for video in videos.video[videos.correct])


def evaluate(places, stores, out):
    out = Location.of(out)
    return evaluate_sources(list(map(Location.of, places)), stores, Datasets(out, None), out, ["clean"], True)


def test_a_matrix_knows_what_each_model_has_seen(store, strangers, model, grid_model, tmp_path):
    trials = [
        (0.7, folder, {"name": name, "settings": {"seed": seed}})
        for seed in range(2)
        for folder in (grid_model, model)
        for name in ("plain", "=mine")
    ]
    run = make_run(tmp_path / "run", "compare", [(0.9, model, {"stage": "search"}), *trials], matrix=True)
    evaluation = evaluate([run.place], [store, strangers], tmp_path / "out")
    assert "trial-000" not in set(evaluation.metrics.trial_id)
    tests = evaluation.metrics.query("dataset == 'drawn' and split == 'test' and manipulation != 'all'")
    assert ((tests.transfer == "in-domain") == (tests.train_on == tests.manipulation)).all()
    aucs = tests.query("level == 'video'").pivot_table("auc", "train_on", "manipulation").to_numpy()
    off = (aucs[0, 1] + aucs[1, 0]) / 2
    matrix = pd.read_csv(tmp_path / "out/matrix.csv").query("level == 'video' and variant == \"'=mine\"")
    assert matrix.train_on.tolist() == ["Blend", "Grid", "Off diagonal"]
    expected = [[*aucs[0], aucs[0, 1]], [*aucs[1], aucs[1, 0]], [aucs[1, 0], aucs[0, 1], off]]
    assert matrix[["Blend", "Grid", "Off diagonal"]].to_numpy() == pytest.approx(np.array(expected))
    table = pd.read_csv(tmp_path / "out/table.csv").iloc[0]
    assert (table["Diagonal"], table["Off diagonal"], table.seeds) == pytest.approx((aucs.trace() / 2, off, 2))
    assert "Trained on" in str(evaluation) and "Across manipulations" in (tmp_path / "out/report.html").read_text()


def test_several_sources_are_compared_on_the_videos_that_all_may_be_scored_on(store, strangers, model, tmp_path):
    """One model has trained on `others`, so only its test split counts, and a file lacks one video of that."""
    train_in_process(strangers, tmp_path / "inside", method="plain", epochs=1, train_on="", eval_frames=1)
    run = make_run(tmp_path / "search", "tune", [(0.6, model, {}), (0.8, model, {})], 2)
    tested = strangers.videos.query("split == 'test'")
    tested[["video"]].assign(dataset="others", score=0.1 + 0.8 * tested.label)[1:].to_csv(tmp_path / "theirs.csv")
    places = [run.place, tmp_path / "inside", tmp_path / "theirs.csv"]
    evaluation = evaluate(places, [store, strangers], tmp_path / "out")
    videos = evaluation.results.videos.query("dataset == 'others'").groupby("trial_id").video.agg(set)
    assert videos.to_dict() == {name: set(tested.video[1:]) for name in ("search/trial-001", "inside", "theirs")}
    rows = evaluation.metrics.query("dataset == 'others' and split == 'test' and level == 'video'").set_index("variant")
    assert rows.transfer.to_dict() == {"search": "cross-dataset", "inside": "in-domain", "theirs": "unknown"}
    gaps = pd.read_csv(tmp_path / "out/differences.csv").query("dataset == 'others' and level == 'video'")
    assert gaps.auc_gain.tolist() == pytest.approx(rows.auc[gaps.variant].to_numpy() - rows.auc[gaps.minus].to_numpy())
    assert len(gaps) == 3 and "others†" in str(evaluation)
    assert set(evaluation.results.scores().query("trial_id == 'inside' and split == 'test'").frame) == {0, 1}
    methods = (tmp_path / "out/methods.txt").read_text()
    assert "Blend (search) or Recolour (inside)" in methods and "for 20 (search) or 1 (inside) epochs" in methods


def test_a_damaged_model_is_refused_though_its_scores_are_kept(store, model, tmp_path, no_page):
    copy = shutil.copytree(model, tmp_path / "copy")
    evaluate([copy], [store], tmp_path / "out")
    (copy / "model.safetensors").write_bytes(b"")
    with pytest.raises(RaybatError, match="safetensors is damaged"):
        evaluate([copy], [store], tmp_path / "out")


def test_the_command_tells_sources_from_data_sets(store, strangers, tmp_path, capsys, no_page):
    rows = pd.concat(own.videos.query("split == 'test'").assign(dataset=own.name) for own in (store, strangers))
    for name, skill in (("good", 0.8), ("blind", 0)):
        rows.assign(score=0.1 + skill * rows.label)[["dataset", "video", "score"]].to_csv(tmp_path / f"{name}.csv")
    files, out = (tmp_path / "blind.csv", tmp_path / "good.csv"), ("--out", tmp_path / "out")
    status, printed = run_cli(capsys, "evaluate", *files, "--data", store.place, strangers.place, *out)
    assert status == 0 and "On drawn, good has the highest video AUC" in printed and "On others" in printed
    status, printed = run_cli(capsys, "evaluate", files[0], "--data", store.place, *out)
    assert status == 1 and "holds the evaluation of" in printed


def test_sources_get_short_names_of_their_own():
    places = ["/a/run", "/b/run", "/c/best", "/c/trials/trial-001/epoch-0002", "/d/theirs.csv"]
    assert source_names(list(map(Location, places))) == ["a/run", "b/run", "c/best", "trial-001/epoch-0002", "theirs"]
