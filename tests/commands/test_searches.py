"""Whole searches and comparisons with no Ray: the real agenda and record, and epochs whose objective is a formula."""

import math
import random
from statistics import fmean

import pytest
from support import ROOT
from support.media import write_files
from support.training import TINY, unload_plugins_after

import raybat
from raybat import RaybatError
from raybat.cluster.resources import Nodes
from raybat.commands import execution, runs
from raybat.config import keys_read
from raybat.search import failures
from raybat.search.dispatch import WorkerLost
from raybat.search.info import Lesson, write_info
from raybat.search.progress import progress_line
from raybat.search.record import Run
from raybat.search.sampler import suggest
from raybat.search.space import load_space
from raybat.search.study import compared_epoch, importances
from raybat.search.trial import Trial
from raybat.training.errors import DivergenceError, InsufficientMemoryError
from raybat.training.history import EpochResult, write_history
from raybat.training.paths import HEARTBEAT_FILE

SETTINGS = TINY | {"method": "plain", "epochs": 9}


class Workers:
    """In place of Tune. `outcome` gives an epoch's objective, or raises its failure."""

    def __init__(self):
        self.epochs, self.stop_after, self.rng = [], math.inf, random.Random(0)

    def outcome(self, trial, number):
        return 0.9 - abs(math.log(trial.settings["lr"] / 1e-3)) / 20 + number / 1000

    def __call__(self, dispatcher, launch):
        running = []
        while not dispatcher.failures.shared:
            while len(running) < launch.allocation.concurrent and (trial := dispatcher.take()):
                running.append(trial)
            if not running:
                break
            if len(self.epochs) >= self.stop_after:
                raise KeyboardInterrupt
            trial = running.pop(self.rng.randrange(len(running)))
            running += [trial] * self.epoch(dispatcher, trial, trial.judged + 1)
        dispatcher.conclude()

    def epoch(self, dispatcher, trial, number):
        try:
            objective = self.outcome(trial, number)
        except Exception as error:
            dispatcher.failed(trial, error)
            return False
        speed = {"speed/images_per_second": 1, "speed/worker_seconds": 60}
        warmup = number <= trial.settings["warmup_epochs"]
        epoch = EpochResult(epoch=number, started=0, on_gpu=False, objective=objective, warmup=warmup, **speed)
        write_history(dispatcher.run.folder(trial.trial_id), [*trial.history, epoch])
        self.epochs.append((trial.trial_id, number))
        return dispatcher.finished_epoch(trial, epoch)


@pytest.fixture(autouse=True)
def workers(monkeypatch):
    def finish(run, *_):
        run.info.finished = True
        write_info(run.place, run.info)
        return Run(run.place)

    workers = Workers()
    monkeypatch.setattr(execution, "cluster_nodes", lambda: [Nodes(2, 0, 1)])
    monkeypatch.setattr(runs, "run_trials", workers)
    monkeypatch.setattr(runs, "finish", finish)
    monkeypatch.setattr(runs, "check_backbone", lambda *_: None)
    monkeypatch.setattr(runs, "update_board", lambda *_: None)
    monkeypatch.setattr(failures, "PAUSES", (0, 0, 0))
    return workers


def test_a_search_that_is_stopped_with_trials_waiting_trains_no_epoch_twice(store, tmp_path, workers):
    workers.stop_after = 8
    with pytest.raises(KeyboardInterrupt):
        raybat.tune(store, tmp_path, settings=SETTINGS, trials=9)
    assert "waiting" in set(Run(tmp_path).table().status)
    workers.stop_after = math.inf
    run = raybat.tune(out=tmp_path)
    assert len(workers.epochs) == len(set(workers.epochs)) < 9 * 9 * 3 / 4
    assert set(run.table().status) == {"completed", "pruned"} and run.defaults()[0].judged == run.chosen().judged == 9


def test_a_finished_search_that_is_repeated_needs_no_worker(store, tmp_path, monkeypatch):
    first = raybat.tune(store, tmp_path, settings=SETTINGS, trials=4, confirm=1).table()
    monkeypatch.delattr(execution, "cluster_nodes")
    assert raybat.tune(out=tmp_path).table().equals(first)


@pytest.mark.parametrize(
    ("options", "stops"),
    [({}, {2, 6, 9}), ({"first_rung": 1, "prune_factor": 2}, {1, 2, 4, 8, 9}), ({"pruning": False}, {9})],
)
def test_the_rungs_can_be_set_and_are_kept_on_resuming(store, tmp_path, options, stops):
    raybat.tune(store, tmp_path, settings=SETTINGS, trials=3, **options)
    run = raybat.tune(out=tmp_path, trials=9)
    assert {*run.info.rungs, 9} == stops >= set(run.table().epochs) >= {min(stops), 9}


@pytest.mark.parametrize("rung", [2, 9])
def test_a_first_rung_in_the_warm_up_or_at_the_end_is_refused(store, tmp_path, rung):
    with pytest.raises(RaybatError, match=f"--first-rung {rung}: it must lie after the warm-up's 2"):
        raybat.tune(store, tmp_path, settings=TINY | {"epochs": 9, "warmup_epochs": 2}, first_rung=rung)


def test_no_setting_is_tried_twice(store, tmp_path):
    text = "method: plain\nlr: {low: 0.001, high: 0.004, step: 0.001}\naugment: [true, false]"
    space = write_files(tmp_path, {"s.yaml": text}) / "s.yaml"
    trials = raybat.tune(store, tmp_path / "run", settings=SETTINGS, space=space, trials=20).table()
    assert len(trials) == len(trials.round(9).drop_duplicates(["lr", "augment"])) == 8


def test_confirming_chooses_by_the_mean_of_fresh_seeds_and_not_by_luck(store, tmp_path, workers):
    def outcome(trial, number):
        is_lucky = trial.trial_id == "trial-002"
        return 0.99 if is_lucky else 0.6 if trial.repeats == "trial-002" else 0.8 - 0.1 * trial.settings["lr"]

    workers.outcome = outcome
    run = raybat.tune(store, tmp_path, settings=SETTINGS | {"seed": 5}, trials=6, top_k=2, confirm=3)
    first, second = run.ranked()[:2]
    assert first.trial_id == "trial-002" and list(run.confirmed()) == [second.trial_id, "trial-000", "trial-002"]
    for trials, source in ((run.winners(), second), (run.defaults(), run.trials["trial-000"])):
        assert [trial.settings for trial in trials] == [source.settings | {"seed": seed} for seed in (6, 7, 8)]
    assert run.chosen() in run.winners() and len(run.trials) == run.planned == 6 + 3 * 3


def test_a_finished_search_can_be_confirmed_later(store, tmp_path):
    searched = raybat.tune(store, tmp_path, settings=SETTINGS, trials=4, top_k=1).table()
    run = raybat.tune(out=tmp_path, confirm=2)
    assert run.table()[:4][searched.columns].equals(searched) and len(run.winners()) == len(run.defaults()) == 2


def test_a_search_starts_from_what_another_learned_though_that_is_gone(store, tmp_path):
    earlier = raybat.tune(store, tmp_path / "a", settings=SETTINGS, trials=16)
    best = earlier.ranked()[0].settings["lr"]
    raybat.tune(store, tmp_path / "b", settings=SETTINGS | {"seed": 1}, trials=2, start_from=tmp_path / "a")
    with pytest.raises(RaybatError, match="it searched plain, and this search is of ct2"):
        raybat.tune(store, tmp_path / "c", settings=TINY, start_from=tmp_path / "a")
    (tmp_path / "a").rename(tmp_path / "gone")
    run = raybat.tune(out=tmp_path / "b", trials=3)
    assert run.table().lr[1] == best and len(run.info.prior) == 16


def test_what_was_learned_guides_the_sampler():
    def miss(lr):
        return abs(math.log(lr / 3e-4))

    def mean_miss(prior):
        spaces = (load_space("plain", {"seed": seed}) for seed in range(20))
        tried = [Trial(trial_id="", settings=lesson.settings | {"epochs": 1}) for lesson in lessons[:2]]
        return fmean(miss(suggest(space, tried, [], prior)["lr"]) for space in spaces)

    rates = sorted((1e-4 * 1.16**power for power in range(20)), key=miss)
    lessons = [Lesson(settings={"lr": lr, "weight_decay": 0.01}, rank=place / 20) for place, lr in enumerate(rates)]
    assert mean_miss(lessons) < 0.6 * mean_miss([])


def test_importances_need_enough_trials_at_one_epoch(store, tmp_path):
    assert importances(raybat.tune(store, tmp_path, settings=SETTINGS, trials=9)) == {}
    run = raybat.tune(out=tmp_path, trials=14)
    assert compared_epoch(run) == 2 and importances(run)["lr"] > 0.6


def test_a_trial_does_not_begin_while_another_trains_the_warm_up_that_it_can_take(store, tmp_path, workers):
    raybat.tune(store, tmp_path, settings=TINY | {"epochs": 6, "warmup_epochs": 3}, trials=3)
    assert workers.epochs[:3] == [("trial-000", 1), ("trial-000", 2), ("trial-000", 3)]


def test_status_tells_the_time_left(store, tmp_path, workers):
    workers.stop_after = 3
    with pytest.raises(KeyboardInterrupt):
        raybat.train(store, tmp_path, settings=SETTINGS)
    run = Run(tmp_path)
    (run.folder("trial-000") / HEARTBEAT_FILE).write_json({"epoch": 4, "share": 0.5, "seconds": 30})
    assert progress_line(run) == "trial-000 in epoch 4/9, 50%. About 0:05:30 of training left."


@pytest.mark.parametrize(
    "error", [OSError("no route"), RaybatError("a shard is missing"), InsufficientMemoryError()], ids=str
)
def test_a_fault_that_all_trials_share_stops_the_search_before_it_draws_blind(store, tmp_path, workers, error):
    def fail(trial, number):
        raise error

    workers.outcome = fail
    with pytest.raises(RaybatError, match=rf"trials failed in a row.*{error}.*go on with: raybat tune"):
        raybat.tune(store, tmp_path, settings=SETTINGS, trials=40)
    assert len(Run(tmp_path).trials) <= 4
    del workers.outcome
    assert set(raybat.tune(out=tmp_path, trials=5).table().status) <= {"completed", "pruned"}


@pytest.mark.parametrize("error", [OSError("no route"), WorkerLost()], ids=repr)
def test_a_fault_that_passes_costs_no_trial(store, tmp_path, workers, error):
    errors, sound = [error] * 3, workers.outcome

    def outcome(trial, number):
        if errors and len(workers.epochs) > 2:
            raise errors.pop()
        return sound(trial, number)

    workers.outcome = outcome
    assert "failed" not in set(raybat.tune(store, tmp_path, settings=SETTINGS, trials=5).table().status)


def test_trials_that_diverge_do_not_stop_a_search(store, tmp_path, workers):
    def outcome(trial, number):
        if trial.trial_id < "trial-005":
            raise DivergenceError("diverged")
        return 0.5

    workers.outcome = outcome
    assert raybat.tune(store, tmp_path, settings=SETTINGS, trials=6).chosen().trial_id == "trial-005"


def test_a_tuned_comparison_takes_all_of_the_winners_settings_and_fresh_seeds(store, tmp_path):
    settings = TINY | {"image_size": 40, "epochs": 3, "vat_weight": 2, "augment": False, "uniformity_weight": 0.5}
    search = raybat.tune(store, tmp_path / "a", settings=settings, trials=3, confirm=2)
    how = {"methods": "plain,ct2", "seeds": 2, "tuned": [tmp_path / "a"]}
    run = raybat.compare(store, tmp_path / "b", **how)
    plain, ct2, *_ = (trial.settings for trial in run.trials.values())
    assert ct2 == search.chosen().settings | {"seed": 3} and run.table().seed.tolist() == [3, 3, 4, 4]
    assert all(plain[key] == ct2[key] for key in keys_read("plain") - {"method"})
    assert raybat.compare(store, tmp_path / "b", **how).table().equals(run.table())
    assert raybat.compare(store, tmp_path / "c", settings={"epochs": 4}, **how).table().epochs.tolist() == [4] * 4
    with pytest.raises(RaybatError, match="seed 2 chose the winner"):
        raybat.compare(store, tmp_path / "d", settings={"seed": 2}, **how)


def test_a_winner_is_not_trained_without_the_loss_term_of_its_plugin(store, tmp_path):
    with unload_plugins_after():
        raybat.tune(store, tmp_path / "a", settings=TINY, trials=1, plugins=[ROOT / "examples/plugin_loss.py"])
    with pytest.raises(RaybatError, match="which a plugin declares"):
        raybat.compare(store, tmp_path / "b", methods="plain,ct2", tuned=tmp_path / "a")


def test_an_untuned_method_gets_the_rate_that_the_search_began_with(store, tmp_path, caplog):
    search = raybat.tune(store, tmp_path / "a", settings=TINY | {"method": "plain"}, trials=6)
    run = raybat.compare(store, tmp_path / "b", methods="plain,vat", seeds=1, tuned=tmp_path / "a")
    rates = [trial.settings["lr"] for trial in (search.chosen(), search.defaults()[0])]
    assert [trial.settings["lr"] for trial in run.trials.values()] == rates and rates[1] != raybat.Settings().lr
    assert "at a disadvantage: vat" in caplog.text and raybat.compare(out=tmp_path / "b").info.tuned == ["plain"]


def test_what_a_search_chose_on_is_never_called_unseen(store, strangers, tmp_path):
    raybat.tune(store, tmp_path / "a", settings=TINY, trials=1, select_on=["Grid", strangers], confirm=2)
    how = {"methods": "ct2", "seeds": 1, "tuned": tmp_path / "a"}
    for cause, change in {
        "Add --select-on Grid": {},
        "Add --select-on Blend": {"settings": {"train_on": "Grid"}},
        "Add --select-on .*store": {"select_on": "grid", "eval_data": strangers},
        "Use --tune-trials": {"matrix": True, "settings": {"train_on": ""}},
    }.items():
        with pytest.raises(RaybatError, match=cause):
            raybat.compare(store, tmp_path / "b", **how, **change)
    assert raybat.compare(store, tmp_path / "b", **how, select_on=["Grid", strangers], eval_data=strangers).trials
    with pytest.raises(RaybatError, match="the run has 2 seeds"):
        raybat.tune(out=tmp_path / "a", confirm=0)


def test_searches_that_disagree_about_what_all_methods_share_are_refused(store, tmp_path):
    raybat.tune(store, tmp_path / "a", settings=TINY, trials=1)
    raybat.tune(store, tmp_path / "b", settings=TINY | {"method": "plain", "image_size": 48}, trials=1)
    how = {"methods": "plain,ct2", "seeds": 1, "tuned": [tmp_path / "a", tmp_path / "b"]}
    with pytest.raises(RaybatError, match="had image_size=48, and another search 32"):
        raybat.compare(store, tmp_path / "c", **how)
    assert len(raybat.compare(store, tmp_path / "c", settings={"image_size": 32}, **how).trials) == 2


def test_every_method_gets_the_same_budget_and_the_shared_settings_and_then_fresh_seeds(store, tmp_path, workers):
    workers.stop_after = 9
    with pytest.raises(KeyboardInterrupt):
        raybat.compare(store, tmp_path, methods="plain,ct2", seeds=2, settings=TINY | {"epochs": 3}, tune_trials=5)
    workers.stop_after = math.inf
    run = raybat.compare(out=tmp_path)
    assert run.info.spaces["ct2"].keys() > run.info.spaces["plain"].keys() == {"lr", "weight_decay"}
    for method in ("plain", "ct2"):
        searched = [trial for trial in run.searched() if trial.variant == method]
        best = max(searched, key=lambda trial: trial.best.objective)
        finals = [trial for trial in run.trials.values() if trial.stage == "final" and trial.variant == method]
        assert len({trial.settings["lr"] for trial in searched}) == len(searched) == 5
        assert [trial.settings for trial in finals] == [best.settings | {"seed": seed} for seed in (1, 2)]


def test_variants_of_one_method_differ_in_what_is_named(store, tmp_path):
    settings = TINY | {"ct2.xi": 0.01, "no_swap.generator_swap": 0, "wide.xi": 0.02}
    raybat.compare(store, tmp_path, methods="ct2, No_Swap=ct2, wide=ct2", seeds=1, settings=settings)
    found = raybat.compare(out=tmp_path).trials.values()
    assert [(one.variant, one.settings["xi"], one.settings["generator_swap"]) for one in found] == [
        ("ct2", 0.01, 0.5),
        ("no_swap", 0.01, 0),
        ("wide", 0.02, 0.5),
    ]


@pytest.mark.parametrize("methods", ["plain=ct2", "a=ct1,a=ct2", "a.b=ct2", "a=", "a=b"])
def test_a_variant_that_could_be_mistaken_is_refused(store, tmp_path, methods):
    with pytest.raises(RaybatError, match="method"):
        raybat.compare(store, tmp_path, methods=methods, settings=TINY)


def test_a_matrix_trains_each_method_on_each_manipulation_with_each_seed(store, tmp_path, workers):
    how = {"methods": "plain,ct2", "seeds": 2, "matrix": True}
    with pytest.raises(RaybatError, match="train_on names only Blend"):
        raybat.compare(store, tmp_path, settings=TINY | {"train_on": "Blend"}, **how)
    workers.stop_after = 5
    with pytest.raises(KeyboardInterrupt):
        raybat.compare(store, tmp_path, settings=TINY, **how)  # whose preset trains on Blend alone
    workers.stop_after = math.inf
    trials = raybat.compare(out=tmp_path).table()
    assert len(trials) == len(trials.drop_duplicates(["method", "seed", "train_on"])) == 8
    assert set(trials.train_on) == {"Blend", "Grid"} and set(trials.status) == {"completed"}
