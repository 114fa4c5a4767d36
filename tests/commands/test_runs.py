"""Whole runs on one embedded Ray."""

import json
import logging
import os
import runpy
import shutil
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import optuna
import pandas as pd
import pytest
import ray
from ray import tune
from ray.air.execution._internal import event_manager
from sklearn.metrics import roc_auc_score
from support import ROOT
from support.formats import extract_format_fixture
from support.media import make_moving_frames, write_files, write_video
from support.processes import run_cli, to_set_options, wait_until
from support.training import CPU, TINY
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import api_pb2, metadata

import raybat
from raybat import RaybatError
from raybat.cluster import preparing
from raybat.config import make_settings, read_yaml
from raybat.data.extraction import Task
from raybat.data.media.cropping import Cropping
from raybat.data.sources import Clip
from raybat.data.synthetic import write_synthetic
from raybat.locks import exclusive
from raybat.models.saved import find_model, load_model, read_config
from raybat.search.earlier import FORMAT_1_VALUES
from raybat.search.record import Run
from raybat.storage import Location
from raybat.training.job import TrainingJob
from raybat.training.loop import train_epochs

pytestmark = pytest.mark.ray

SETTINGS = TINY | {"epochs": 3}
QUICK = {"robustness": "none"}


@pytest.fixture(scope="module", autouse=True)
def embedded_ray():
    """With no GPU, so that every machine runs the same trials to the same bytes."""
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            stack.enter_context(raybat.ray_session())
        yield


@pytest.fixture(scope="module")
def search(store, strangers, tmp_path_factory):
    out = tmp_path_factory.mktemp("search")
    raybat.tune(store, out, settings=SETTINGS, trials=6, top_k=2, eval_data=[strangers])
    return out


def no_placement_group_is_left():
    return all(group["state"] == "REMOVED" for group in ray.util.placement_group_table().values())


def test_a_search_starts_at_the_defaults_prunes_and_keeps_its_best(search):
    trials = pd.read_parquet(search / "trials.parquet")
    assert len(trials) == 6 and set(trials.status) == {"completed", "pruned"}
    assert (trials.epochs == trials.status.map({"completed": 3, "pruned": 1})).all()
    defaults = raybat.Settings()
    assert all(trials[key][0] == getattr(defaults, key) for key in ("epsilon", "xi", "kernel_size", "blur_init"))
    best, config = trials.loc[trials.objective.idxmax()], json.loads((search / "best/config.json").read_text())
    assert (config["trial_id"], config["epoch"]) == (best.trial_id, best.best_epoch)
    assert len(list(search.rglob("*.safetensors"))) == 7 and not (search / ".ray").exists()
    study = optuna.load_study(study_name="raybat", storage=f"sqlite:///{search}/optuna.db")
    assert [trial.state.name[:6].lower() for trial in study.trials] == trials.status.str[:6].tolist()
    assert raybat.status(search).state == "finished" and trials.status[0] == "completed"
    assert make_settings(read_yaml(search / "best/settings.yaml")) == make_settings(config["settings"])


def test_the_metrics_follow_from_the_scores(search):
    scores, metrics = (
        pd.read_parquet(search / "evaluation/scores.parquet"),
        pd.read_csv(search / "evaluation/metrics.csv"),
    )
    assert set(scores.trial_id) == {"trial-000", *(trial.trial_id for trial in Run(search).ranked()[:2])}
    assert scores.condition.nunique() == 7 and len(pd.read_csv(search / "evaluation/tuning_gain.csv"))
    for row in metrics.query("manipulation == 'Grid'").itertuples():
        own = scores.query("trial_id == @row.trial_id and dataset == @row.dataset and condition == @row.condition")
        own = own.query("split == 'test' and manipulation != 'Blend'")
        own = own.groupby("video")[["label", "score"]].mean() if row.level == "video" else own
        assert (row.auc, row.real + row.fake) == (pytest.approx(roc_auc_score(own.label, own.score)), len(own))
        assert row.accuracy == pytest.approx(((own.score >= row.threshold) == own.label).mean())
    page = (search / "report.html").read_text()
    assert "On fakes that it never saw" in page and "image/png" in page and 'src="http' not in page
    assert "others" in (search / "best/README.md").read_text()


def test_tensorboard_holds_every_trial_with_its_status(search):
    trials = pd.read_parquet(search / "trials.parquet")
    assert sorted(os.listdir(search / "tensorboard")) == (trials.trial_id + "." + trials.status).tolist()
    for trial in trials.itertuples():
        events = EventAccumulator(str(search / f"tensorboard/{trial.trial_id}.{trial.status}")).Reload()
        content = events.PluginTagToContent("hparams")
        start = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
        end = metadata.parse_session_end_info_plugin_data(content[metadata.SESSION_END_INFO_TAG])
        assert (start.hparams["status"].string_value, start.hparams["xi"].number_value) == (trial.status, trial.xi)
        assert (end.status == api_pb2.STATUS_SUCCESS) == (trial.status == "completed")
        for tag in (
            "loss/vat",
            "sigma/fake",
            "val/auc_degraded",
            "speed/images_per_second",
            "blur/crop, sigma map, blurred crop",
        ):
            assert [event.step for event in events.Tensors(tag)] == list(range(1, trial.epochs + 1))


def test_evaluation_alone_repeats_the_metrics_and_only_reads_the_run(search, store, strangers, tmp_path, capsys):
    def files():
        return {file: file.stat().st_mtime_ns for file in [search, *search.rglob("*")]}

    before = files()
    words = "evaluate", search, "--data", store.place, strangers.place, "--out", tmp_path, "--no-faces"
    assert run_cli(capsys, *words)[0] == 0 and files() == before
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "metrics.csv"), pd.read_csv(search / "evaluation/metrics.csv"))
    assert not any(kind in (tmp_path / "report.html").read_text() for kind in ("image/png", "image/jpeg"))


def test_a_finished_search_that_is_repeated_writes_nothing_unless_a_result_is_missing(search):
    def files():
        return {file: file.stat().st_mtime_ns for file in search.rglob("*") if file.is_file() and file.name != ".lock"}

    before = files()
    repeated = raybat.tune(out=search)
    assert files() == before and "tuning" in str(repeated)
    (search / "report.html").unlink()
    pd.testing.assert_frame_equal(raybat.tune(out=search).metrics, repeated.metrics)
    assert files().keys() == before.keys()


def test_a_run_is_extended_but_never_overwritten(search, store, tmp_path):
    out = shutil.copytree(search, tmp_path / "run")
    with exclusive(Location.of(out)), pytest.raises(RaybatError, match="Another raybat command"):
        raybat.tune(store, out, settings=SETTINGS)
    with pytest.raises(RaybatError, match="this cluster can have at most 0"):
        raybat.tune(store, out, settings=SETTINGS, trials=7, gpus_per_worker=1)
    (out / "trials/trial-005/trial.json").write_text("{")
    levels = [logging.getLogger(name).level for name in ("ray", "ray.tune", "optuna")]
    result = raybat.tune(out=out, trials=7, top_k=1, **QUICK)
    pd.testing.assert_frame_equal(result.trials[:5], pd.read_parquet(search / "trials.parquet")[:5])
    assert result.trials.trial_id[5:].tolist() == ["trial-006"] and result.trials.xi.is_unique
    assert "trial-005/trial.json" in str(result) and "damaged files" in (out / "report.html").read_text()
    assert levels == [logging.getLogger(name).level for name in ("ray", "ray.tune", "optuna")]


def test_a_damaged_model_is_mended_from_its_copy_or_passed_over_and_never_copied(search, store, tmp_path):
    out = shutil.copytree(search, tmp_path / "run")
    run, weights = Run(out), (out / "best/model.safetensors").read_bytes()
    for trial in run.ranked()[:2]:
        (run.model(trial) / "model.safetensors").write_bytes(weights[:1000])
    chosen, second, third = run.ranked()[:3]
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    alone = raybat.evaluate(out, store, tmp_path / "tables", robustness="none")
    assert {chosen.trial_id, third.trial_id} <= set(alone.metrics.trial_id) - {second.trial_id}
    assert before == {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    result = raybat.tune(out=out, **QUICK)
    assert (
        (out / "best/model.safetensors").read_bytes()
        == (run.model(chosen) / "model.safetensors").read_bytes()
        == weights
    )
    assert {chosen.trial_id, third.trial_id} <= set(result.metrics.trial_id) - {second.trial_id}
    assert list(result.run.damaged) == [second.trial_id] and f"Delete {run.folder(second.trial_id)}" in str(result)


def test_an_unfinished_search_of_the_first_release_goes_on(tmp_path):
    released = shutil.copytree(extract_format_fixture(1), tmp_path / "copy")
    then = Run(released / "unfinished").trials["trial-000"]
    run = raybat.tune(released / "store", released / "unfinished", **QUICK).run
    first, second = run.trials.values()
    assert first.status == "completed" and first.history[:3] == then.history  # with their times: none ran again
    assert {key for key, value in then.settings.items() if second.settings[key] != value} <= set(run.varied)
    assert read_config(run.model(second)).settings.items() >= FORMAT_1_VALUES.items()


@pytest.mark.parametrize("prepared", [True, False], ids=["store", "raw"])
def test_an_extended_search_keeps_its_data_after_that_has_grown_and_changed(tmp_path, prepared):
    def data(people, seed):
        shutil.rmtree(tmp_path / "raw/real/person000", ignore_errors=True)
        source = write_synthetic(tmp_path / "raw", people, frames=1, seed=seed, kinds=("Blend",))
        return raybat.prepare(source, tmp_path / "store").place if prepared else source

    how = {"settings": TINY | {"method": "plain", "epochs": 1}, "top_k": 2, **QUICK}
    before = raybat.tune(data(15, 0), tmp_path / "run", trials=1, **how)
    after = raybat.tune(data(30, 1), tmp_path / "run", trials=2, **how)
    facts = [read_config(after.run.model(trial)).provenance for trial in after.run.trials.values()]
    assert len(facts) == 2 and len({(own["fingerprint"], own["training_crops"]) for own in facts}) == 1
    first = after.metrics[after.metrics.trial_id == "trial-000"].reset_index(drop=True)
    pd.testing.assert_frame_equal(first, before.metrics)


def test_a_search_on_two_sets_from_a_model_that_is_gone_when_it_is_extended(model, store, strangers, tmp_path, capsys):
    start, run = shutil.copytree(model, tmp_path / "start"), tmp_path / "run"
    settings = to_set_options(
        {"init_from": start, "method": "plain", "epochs": 1, "batch_size": 8, "data_weights": "1,2"}
    )
    data = "--data", store.place, "--data", strangers.place
    status, printed = run_cli(capsys, "tune", *data, "--out", run, "--trials", 1, "--robustness", "none", *settings)
    assert status == 0, printed
    shutil.rmtree(start)
    result = raybat.tune(out=run, trials=2)
    assert result.trials.status.tolist() == ["completed"] * 2 and load_model(run).config.backbone == "test_efficientnet"
    tested = result.metrics.query("split == 'test'")
    assert set(tested.dataset) == {"drawn", "others"} and set(tested.transfer) == {"in-domain"}


def test_a_model_whose_file_has_changed_is_not_scored_from_a_cache(search, store, tmp_path):
    for number, source in enumerate(sorted(search.glob("trials/*/epoch-*"))[:2]):
        shutil.copytree(source, tmp_path / "model", dirs_exist_ok=True)
        raybat.evaluate(tmp_path / "model", store, tmp_path / f"{number}", **QUICK)
    raybat.evaluate(source, store, tmp_path / "fresh", **QUICK)
    first, second, fresh = (pd.read_parquet(tmp_path / name / "scores.parquet").score for name in ("0", "1", "fresh"))
    assert second.equals(fresh) and not second.equals(first)


def test_a_search_over_a_plugin_runs_in_one_reused_actor(store, tmp_path, capsys):
    plugin, imports, out = tmp_path / "mine.py", tmp_path / "imports", tmp_path / "run"
    note = f"import ray; print(ray.get_runtime_context().get_actor_id(), file=open({str(imports)!r}, 'a'))\n"
    plugin.write_text((ROOT / "tests/searched_plugin.py").read_text() + note)
    settings = TINY | {"method": "darken", "backbone": "shipped_net", "epochs": 1}
    result = raybat.tune(store, out, settings=settings, trials=3, max_concurrent=1, plugins=[plugin], **QUICK)
    assert set(result.trials.status) == {"completed"} and result.trials.dark_levels.nunique() > 1
    assert len([actor for actor in imports.read_text().split() if actor != "None"]) == 1
    events = EventAccumulator(str(out / "tensorboard/trial-000.completed")).Reload()
    start = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert metadata.parse_session_start_info_plugin_data(start).hparams["dark_levels"].number_value == 4
    assert events.Tensors("loss/darken") and "dark_levels" in run_cli(capsys, "status", out)[1]
    words = "evaluate", out, "--data", store.place, "--out", tmp_path / "again", "--robustness", "none"
    assert run_cli(capsys, *words, "--plugin", plugin)[0] == 0


def test_flipping_every_test_label_changes_no_choice(raw, store, tmp_path):
    chosen, paths = [], [f"clips/{number}" for number in range(len(store.videos))]
    (tmp_path / "clips").mkdir()
    for path, video in zip(paths, store.videos.video, strict=True):  # a list may not contradict real/ and fake/
        (tmp_path / path).symlink_to(raw / video)
    for flip in (0, 1):
        rows = store.videos.assign(label=store.videos.label ^ (flip * (store.videos.split == "test")))
        rows.assign(path=paths)[["path", "label", "split", "group"]].to_csv(tmp_path / f"{flip}.csv")
        settings = TINY | {"train_on": "", "batch_size": 32}
        result = raybat.tune(tmp_path / f"{flip}.csv", tmp_path / f"run{flip}", settings=settings, trials=2, **QUICK)
        config = json.loads(Location.of(f"{result.model}/config.json").read_bytes())
        auc = result.metrics.query("split == 'test'").auc.iloc[0]
        chosen.append(([config[key] for key in ("trial_id", "epoch", "threshold", "weights_sha256")], auc))
    assert chosen[0][0] == chosen[1][0] and chosen[0][1] == pytest.approx(1 - chosen[1][1])


def test_a_diverged_trial_fails_alone_and_all_failing_is_an_error(store, tmp_path):
    space = write_files(tmp_path, {"s.yaml": "method: plain\nlr: [0.01, 1e12]"}) / "s.yaml"
    trials = raybat.tune(store, tmp_path / "a", settings=TINY, space=space, trials=5, **QUICK).trials
    assert set(zip(trials.status, trials.lr, strict=True)) == {("completed", 0.01), ("failed", 1e12)}
    with pytest.raises(RaybatError, match=r"Every trial failed.*diverged"):
        raybat.tune(store, tmp_path / "b", settings=TINY | {"lr": 1e12}, trials=2)


def test_a_trial_that_rays_memory_monitor_kills_fails_alone(store, tmp_path, monkeypatch):
    """The first epoch's result is replaced by the monitor's error, since a real kill depends on the machine."""
    errors = [ray.exceptions.OutOfMemoryError("1 worker(s) were killed due to the node running low on memory.")]

    def get(future):
        result = ray.get(future)
        if errors and isinstance(result, dict) and "report" in result:
            raise errors.pop()
        return result

    monkeypatch.setattr(event_manager, "ray", SimpleNamespace(get=get, wait=ray.wait))
    trials = raybat.tune(store, tmp_path, settings=TINY, trials=2, max_concurrent=1, **QUICK).trials
    assert trials.status.tolist() == ["failed", "completed"] and "lower batch_size" in trials.reason[0]


def test_max_hours_ends_a_search_that_then_evaluates_its_best(store, tmp_path):
    settings = TINY | {"method": "plain", "epochs": 9999}
    result = raybat.tune(store, tmp_path, settings=settings, trials=1, max_hours=25 / 3600, **QUICK)
    assert result.trials.reason.tolist() == ["stopped by --max-hours"] and len(result.metrics)
    assert (tmp_path / "trials/trial-000/checkpoint.safetensors").exists()


def test_ddp_trials_are_pruned_and_leave_nothing_behind(store, tmp_path):
    # A learning rate that learns nothing is sure to be pruned.
    space = write_files(tmp_path, {"s.yaml": "lr: {low: 1e-12, high: 1e-2, log: true}"}) / "s.yaml"
    result = raybat.tune(store, tmp_path / "run", settings=SETTINGS, space=space, trials=2, workers=2, **QUICK)
    assert result.trials[["status", "epochs"]].to_numpy().tolist() == [["completed", 3], ["pruned", 1]]
    assert wait_until(no_placement_group_is_left, 10)


def test_train_gives_the_same_weights_under_ray_train_as_in_an_actor(store, tmp_path):
    for runner in (None, "train"):
        raybat.train(store, tmp_path / str(runner), settings=TINY | {"epochs": 1}, runner=runner, **QUICK)
    assert len({file.read_bytes() for file in tmp_path.glob("*/best/model.safetensors")}) == 1
    assert wait_until(no_placement_group_is_left, 10)


def test_a_comparison_takes_a_methods_values_from_a_search(search, store, tmp_path):
    settings = TINY | {"epochs": 1}
    result = raybat.compare(store, tmp_path, methods="plain,ct2", seeds=2, settings=settings, tuned=[search], **QUICK)
    assert result.trials.method.tolist() == ["plain", "ct2"] * 2 and result.trials.seed.tolist() == [1, 1, 2, 2]
    assert result.run.trials["trial-003"].settings["xi"] == Run(search).ranked()[0].settings["xi"]
    table = pd.read_csv(tmp_path / "evaluation/comparison.csv")
    assert (table.seeds == 2).all() and (table.auc_gain.notna() == (table.method == "ct2")).all()
    assert "Minus plain" in str(result) and "Worker minutes" in (tmp_path / "report.html").read_text()


def test_a_promoted_trial_ends_like_one_that_never_waited(search, store, tmp_path):
    run = Run(search)
    last = [trial for trial in run.ranked() if trial.status == "completed" and not trial.defaults][-1]
    list(train_epochs(TrainingJob(make_settings(last.settings), (store,), Location.of(tmp_path)), CPU))
    assert read_config(find_model(tmp_path)).validation == pytest.approx(read_config(run.model(last)).validation)


def test_a_dry_run_begins_no_run(store, tmp_path, capsys):
    status, printed = run_cli(
        capsys, "tune", "--data", store.place, "--out", tmp_path, "--dry-run", *to_set_options(SETTINGS)
    )
    assert status == 0 and all(word in printed for word in ("24 trials", "Worker-hours", "Wall time", "memory", "disk"))
    assert not any(tmp_path.iterdir())


def test_the_example_of_a_tuner_of_ones_own(store, tmp_path, monkeypatch, capsys):
    settings = [f"{key}={value}" for key, value in (TINY | {"epochs": 1}).items()]
    monkeypatch.setattr(sys, "argv", ["own_tuner.py", store.place.uri, str(tmp_path), *settings])
    runpy.run_path(str(ROOT / "examples/own_tuner.py"))
    printed = capsys.readouterr().out
    assert "Best: {'blur_init'" in printed and load_model(printed.split("Its model is in ")[1].split()[0])
    assert len(list(tmp_path.glob("trials/*/epoch-0001/model.safetensors"))) == 2


def test_in_a_tuner_of_ones_own_defaults_follow_the_method_and_a_diverged_trial_fails_alone(store, tmp_path):
    plugins = [shutil.copy(ROOT / "tests/searched_plugin.py", tmp_path / "mine.py")]
    settings = TINY | {"epochs": 1, "ct1.lr": 0.005}
    tuner = tune.Tuner(
        raybat.trainable(store, tmp_path, settings=settings, plugins=plugins),
        param_space={"method": tune.grid_search(["ct1", "darken"]), "lr": tune.grid_search([0.02, 1e12])},
        tune_config=tune.TuneConfig(metric="val/auc_clean", mode="max", reuse_actors=True, max_concurrent_trials=1),
        run_config=tune.RunConfig(
            storage_path=str(tmp_path), checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False)
        ),
    )
    os.remove(plugins[0])
    results = tuner.fit()
    assert results.get_best_result().config["lr"] == 0.02
    assert ["diverged" in str(error) for error in results.errors] == [True, True]
    trained = [read_config(Location.of(model)).settings for model in tmp_path.glob("trials/*/epoch-0001")]
    assert sorted((one["method"], one["lr"]) for one in trained) == [("ct1", 0.02), ("darken", 0.02)]
    assert [one["epsilon"] for one in trained if one["method"] == "ct1"] == [0.5 / 255]


def test_a_file_that_hangs_its_decoder_costs_only_itself(face_model, tmp_path, monkeypatch):
    class Stuck(Location):
        """Reading one of its files blocks in C, where no deadline is looked at."""

        def __truediv__(self, name):
            if "stuck" in name:
                os.read(os.pipe()[0], 1)
            return super().__truediv__(name)

    for name in ("fine", "stuck"):
        write_video(tmp_path / f"{name}.mp4", make_moving_frames(2))
    monkeypatch.setattr(preparing, "GRACE_SECONDS", 1)
    shard = [Task(Clip(name, (name,)), 1, "") for name in ("fine.mp4", "stuck.mp4")]
    cropping = Cropping(face_model=face_model, seconds=1)
    found = preparing.extract_shards(Stuck(str(tmp_path)), [shard], cropping, Location.of(tmp_path / "store"))
    reasons = {entry["video"]: entry["reason"] for results in found for entry in results}
    assert reasons == {"fine.mp4": "no face found", "stuck.mp4": "crashed or hung the decoder"}
