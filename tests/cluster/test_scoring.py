"""`score_sets` in the driver's own process. The tests with several nodes score through Ray."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raybat.cluster import scoring_tasks
from raybat.cluster.scoring_tasks import score_sets
from raybat.cluster.shipping import Shipment
from raybat.data.store import Crops
from raybat.evaluation.scoring import Scorer, score_crops
from raybat.models.saved import load_model
from raybat.storage import Location

CONDITIONS = ["clean", "jpeg:50", "fgsm:1"]


class RayWasStarted(Exception):
    pass


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    def refuse():
        raise RayWasStarted

    monkeypatch.setattr(scoring_tasks, "cluster_nodes", refuse)
    monkeypatch.setattr(scoring_tasks, "on_cluster", lambda: False)


@pytest.fixture
def counts(monkeypatch):
    """The number of scores that each task computed."""
    found = []

    def counting(scorers, crops, conditions):
        found.append(len(scorers) * len(crops) * len(conditions))
        return score_crops(scorers, crops, conditions)

    monkeypatch.setattr(scoring_tasks, "score_crops", counting)
    return found


@pytest.fixture(scope="module")
def crops(store):
    return Crops(store, store.manifest[:60])


@pytest.fixture(scope="module")
def expected(model, crops):
    loaded = load_model(model)
    return loaded.probability(score_crops([Scorer(loaded.detector, 32)], crops, CONDITIONS)[0])


def scored(models, crops, keep, conditions=CONDITIONS):
    return score_sets([*map(Location.of, models)], [(crops, conditions)], None, Shipment(), Location.of(keep))[0]


def test_an_interrupted_evaluation_goes_on_and_a_finished_one_scores_nothing(model, crops, expected, counts, tmp_path):
    counting = scoring_tasks.score_crops

    def interrupted(*arguments):
        if len(counts) == 2:
            raise KeyboardInterrupt
        return counting(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(scoring_tasks, "score_crops", interrupted)
        scored([model], crops, tmp_path)
    assert 0 < sum(counts) < expected.size
    resumed, repeated = (scored([model], crops, tmp_path) for _ in range(2))
    assert sum(counts) == expected.size
    np.testing.assert_allclose(resumed[0], expected, atol=1e-5)
    np.testing.assert_array_equal(repeated, resumed)


def test_only_what_has_changed_is_scored_again(model, crops, counts, tmp_path):
    def work(models, rows, conditions):
        counts.clear()
        scored(models, Crops(crops.store, rows), tmp_path / "scores", conditions)
        return sum(counts)

    copy, rows = shutil.copytree(model, tmp_path / "copy"), crops.rows
    assert work([model], rows, ["clean"]) == 60
    assert work([copy], rows, ["clean"]) == 0
    assert work([model], rows, ["clean", "noise:4"]) == 60
    assert work([model], rows[1:], ["clean"]) == 1  # the first video has lost one of its two frames
    assert work([model], rows.assign(label=1 - rows.label), ["clean"]) == 60
    assert work([model], rows.assign(digest=["other", *rows.digest[1:]]), ["clean"]) == 2
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"calibration": [2, 1]}))
    assert work([model, copy], rows, ["clean"]) == 60
    for file in (tmp_path / "scores").iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    assert work([model], rows, ["clean"]) == 60


def test_whatever_was_kept_the_scores_are_those_of_one_go(model, crops, expected, tmp_path):
    @settings(max_examples=6)
    @given(st.sets(st.integers(0, 29), min_size=1), st.lists(st.integers(0, 2), min_size=1, unique=True))
    def check(videos, numbers):
        rows = [2 * video + frame for video in sorted(videos) for frame in (0, 1)]
        found = scored([model], Crops(crops.store, crops.rows.iloc[rows]), tmp_path, [CONDITIONS[n] for n in numbers])
        np.testing.assert_allclose(found[0], expected[numbers][:, rows], atol=1e-5)

    check()


@pytest.mark.parametrize("change", [("on_cluster", lambda: True), ("SMALL_PASSES", 10)])
def test_a_large_evaluation_and_one_on_a_cluster_go_to_ray(model, crops, change, monkeypatch, tmp_path):
    scored([model], crops, tmp_path, ["clean"])
    monkeypatch.setattr(scoring_tasks, *change)
    scored([model], crops, tmp_path, ["clean"])
    with pytest.raises(RayWasStarted):
        scored([model], crops, tmp_path)
