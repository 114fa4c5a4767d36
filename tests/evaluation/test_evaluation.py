import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from support.media import write_files, write_images
from support.training import make_store, train_in_process

import raybat
from raybat import RaybatError
from raybat.data.media.images import resize
from raybat.data.store import Crops
from raybat.evaluation import metrics, objective
from raybat.evaluation.conditions import KINDS, conditions_of
from raybat.evaluation.corruptions import CORRUPTIONS
from raybat.evaluation.outside import outside_scores
from raybat.evaluation.protocol import plan_sets
from raybat.evaluation.scoring import Scorer, score_crops
from raybat.evaluation.seen import read_seen
from raybat.models.saved import calibrated, load_model
from raybat.storage import Location


def scikit_learn(scores, labels, threshold):
    said = scores >= threshold
    false_rate, true_rate, _ = sk.roc_curve(labels, scores, drop_intermediate=False)
    bins = np.minimum(scores * 10, 9).astype(int)
    return [
        sk.roc_auc_score(labels, scores),
        sk.average_precision_score(labels, scores),
        np.interp(0, false_rate + true_rate - 1, false_rate),
        *(true_rate[false_rate <= limit].max() for limit in (0.01, 0.05)),
        sk.accuracy_score(labels, said),
        sk.balanced_accuracy_score(labels, said),
        *np.ravel(
            sk.precision_recall_fscore_support(labels, said, labels=[1, 0], average=None, zero_division=0)[:3],
            order="F",
        ),
        sum(abs((labels - scores)[bins == number].sum()) for number in range(10)) / len(labels),
    ]


@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(40, 300))
def test_figures_agree_with_scikit_learn_for_the_data_and_for_a_draw(seed, decimals, count):
    rng = np.random.default_rng(seed)
    labels, groups = np.arange(count) % 2, np.arange(count) // 4
    scores = (0.7 * rng.random(count) + 0.3 * labels).round(decimals)  # with ties
    weights = metrics.bootstrap_weights(groups[-1] + 1)[:2]
    for found, weight in zip(metrics.measure(scores, labels, groups, weights, 0.6), weights, strict=True):
        drawn = np.repeat(np.arange(count), weight[groups])
        assert found == pytest.approx(scikit_learn(scores[drawn], labels[drawn], 0.6))


def test_one_class_gets_the_figures_that_exist():
    (found,) = metrics.measure(np.array([0.2, 0.9]), np.ones(2), np.zeros(2), metrics.bootstrap_weights(1), 0.5)
    assert pd.Series(found, metrics.NAMES).dropna().to_dict() == {"accuracy": 0.5, "recall": 0.5}


def test_calibration_recovers_true_probabilities_and_never_flips_the_order():
    rng = np.random.default_rng(0)
    labels = np.arange(4000) % 2
    z = 5 * rng.normal(2 * labels - 1) + 3  # the true log odds are 0.4 · z - 1.2
    calibration = objective.fit_calibration(z, labels)
    assert calibration == pytest.approx((0.4, -1.2), rel=0.1)
    assert objective.best_threshold(calibrated(z, calibration), labels) == pytest.approx(0.5, abs=0.1)
    assert objective.fit_calibration(-z, labels)[0] > 0


@pytest.mark.parametrize("kind", sorted(KINDS.keys() & CORRUPTIONS.keys()))
def test_each_corruption_grows_with_its_strength(store, kind):
    crops = Crops(store, store.manifest)
    clip = [crops[0], crops[1]]
    harm = [np.abs(np.array(CORRUPTIONS[kind](clip, s), float) - clip).mean() for s in KINDS[kind][1]]
    assert harm == sorted(harm) and harm[0] > 0.5


@pytest.mark.parametrize("side", [32, 224])
def test_h264_gives_the_same_pixels_each_time(store, side):
    """With x264's own choice of algorithms, this fails on a CPU with AVX-512."""
    crops, rng = Crops(store, store.manifest), np.random.default_rng(0)
    for start in range(0, 24, 6):
        clip, found = [resize(crops[index], side, side) for index in range(start, start + 6)], set()
        for _ in range(4):
            [rng.bytes(size) for size in rng.integers(100, 300_000, 30)]  # so that freed memory differs
            found.add(np.array(CORRUPTIONS["h264"](clip, 32)).tobytes())
        assert len(found) == 1


@pytest.fixture(scope="module")
def scorer(model):
    return Scorer(load_model(model).detector, 32)


def test_attacks_push_scores_the_wrong_way_and_all_scores_repeat(store, scorer):
    crops, conditions = Crops(store, store.manifest.iloc[::9]), conditions_of("full")
    (found,) = score_crops([scorer], crops, conditions)
    wrongness = dict(zip(conditions, (found * (1 - 2 * crops.labels)).mean(1), strict=True))
    assert wrongness["clean"] < wrongness["fgsm:0.25"] < wrongness["fgsm:1"] <= wrongness["pgd:1"] + 1e-3
    assert wrongness["clean"] < wrongness["blur_attack:2"]
    quick = conditions_of("quick")
    halves = sum(score_crops([scorer], crops, quick, slice(rank, None, 2))[0] for rank in (0, 1))
    np.testing.assert_allclose(halves, found[[conditions.index(name) for name in quick]], atol=1e-3)


def test_each_crop_is_read_once_for_all_models(store, scorer, monkeypatch):
    reads, original = [], Crops.__getitem__
    monkeypatch.setattr(Crops, "__getitem__", lambda crops, index: reads.append(index) or original(crops, index))
    score_crops([scorer, scorer._replace(image_size=48), scorer], Crops(store, store.manifest), ["clean", "jpeg:50"])
    assert sorted(reads) == list(range(len(store.manifest)))


def test_memory_does_not_grow_with_the_set(store, scorer):
    peaks = []
    for copies in (8, 24):
        rows = pd.concat(store.manifest.assign(video=store.manifest.video + str(n)) for n in range(copies))
        crops = Crops(store, rows)
        tracemalloc.start()
        score_crops([scorer], crops, ["clean"])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_a_reloaded_model_repeats_its_validation_figure(store, model, scorer):
    config = load_model(model).config
    crops = plan_sets([store], read_seen(Location.of(model)))[0].crops
    assert (
        sk.roc_auc_score(crops.labels, score_crops([scorer], crops, ["clean"])[0, 0])
        == config.validation["val/auc_clean"]
    )


def test_each_set_says_what_the_model_had_met(store, strangers, model):
    sets = plan_sets([store, strangers], read_seen(Location.of(model)), frames=1)
    assert [(part.name, part.split, part.exposures) for part in sets] == [
        ("drawn", "val", {"Blend": "selected on"}),
        ("drawn", "test", {"Blend": "trained on", "Grid": "unseen"}),
        ("others", "all", {"Recolour": "unseen"}),
    ]
    assert len(sets[2].crops) == 20


def test_people_and_footage_that_were_trained_on_are_excluded(tmp_path, caplog):
    def named(numbers, frame):
        return [f"{folder}/{frame}.png" for n in numbers for folder in (f"real/{n:03d}", f"fake/{n:03d}_{n + 500}")]

    first = make_store(write_images(tmp_path / "a", named(range(15), 0)), tmp_path / "a-store")
    train_in_process(first, tmp_path / "trial", method="plain", epochs=1, train_on="")
    met = read_seen(Location.of(next((tmp_path / "trial").glob("epoch-*"))))
    seen = first.videos[first.videos.split != "test"]
    write_files(
        write_images(tmp_path / "b", named(range(20), 1)),
        ["fake/100_600/0.png"],
        (tmp_path / "a" / seen.video.iloc[0] / "0.png").read_bytes(),
    )
    (part,) = plan_sets([make_store(tmp_path / "b", tmp_path / "b-store")], met)
    assert set(part.listed.video[part.listed.excluded]) == {*seen.video, "fake/100_600"}
    assert len(part.crops) == 40 - len(seen) and f"{len(seen) + 1} of 41 videos are excluded" in caplog.text


def test_the_training_data_is_known_again_when_prepared_with_other_frames(raw, model, tmp_path):
    sets = plan_sets([make_store(raw, tmp_path, frames=1)], read_seen(Location.of(model)))
    assert [part.split for part in sets] == ["val", "test"]


def test_outside_scores_follow_the_protocol_and_names_stay_text(raw, tmp_path):
    nasty = "=<b>&_$x$"
    source = shutil.copytree(raw, tmp_path / "set")
    (source / "fake/Grid").rename(source / "fake" / nasty)
    store = make_store(source, tmp_path / "store")
    rows = store.manifest.query("split != 'train'")
    rows = rows.assign(score=0.1 + 0.2 * rows.label + np.linspace(0, 0.01, len(rows)))
    skipped = rows.query("split == 'test' and manipulation == 'Blend'").video.iloc[0]
    rows[rows.video != skipped][["video", "frame", "score"]].to_csv(tmp_path / "theirs.csv", index=False)
    raybat.evaluate(tmp_path / "theirs.csv", store, tmp_path / "out", faces=False)
    table = pd.read_csv(tmp_path / "out/metrics.csv").query("split == 'test' and level == 'video'")
    assert table.manipulation.tolist() == ["all", f"'{nasty}", "Blend"]
    assert (table.videos_listed - table.videos_scored).tolist() == [1, 0, 1]
    assert (table.accuracy == 1).all() and table.threshold.between(0.11, 0.3).all()
    page = (tmp_path / "out/report.html").read_text()
    assert "=&lt;b&gt;&amp;_$x$" in page and nasty not in page and "image/jpeg" not in page
    assert r"{=\textless{}b\textgreater{}\&\_\$x\$}" in (tmp_path / "out/metrics.tex").read_text()


@pytest.mark.parametrize(
    ("frames", "by_frame", "mean"),
    [([0, 115, 231], False, 0.4), ([7], False, 0.1), ([0], True, 0.1), ([0, 1, 2], True, 0.25)],
)
def test_a_file_that_sampled_its_own_frames_is_scored_on_all_of_them(store, tmp_path, frames, by_frame, mean):
    """The store holds frames 0 and 1."""
    rows = [(video, frame, 0.1 + 0.3 * at) for video in store.videos.video for at, frame in enumerate(frames)]
    pd.DataFrame(rows, columns=["video", "frame", "score"]).to_csv(tmp_path / "theirs.csv", index=False)
    (scored,) = outside_scores(Location.of(tmp_path / "theirs.csv"), [store])
    assert ("frame" in scored.levels) == by_frame and np.nanmean(scored.scores) == pytest.approx(mean)


def test_frame_files_that_the_store_did_not_keep_count_for_their_video(store, tmp_path):
    first = store.manifest.query("frame == 0").file
    files = [first, *(first.str.replace(r"\d+(?=\.)", number, regex=True) for number in ("77", "99"))]
    rows = pd.DataFrame({"video": np.hstack(files), "score": np.repeat([0.1, 0.4, 0.7], len(first))})
    rows.to_csv(tmp_path / "theirs.csv", index=False)
    (scored,) = outside_scores(Location.of(tmp_path / "theirs.csv"), [store])
    assert scored.levels == ("video",) and scored.scores == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("table", "cause"),
    [("video,score\na,7", "line 2: score must be"), ("video,score\na,0.1", "scores no validation or test video")],
)
def test_bad_outside_scores_are_refused(store, tmp_path, table, cause):
    with pytest.raises(RaybatError, match=cause):
        raybat.evaluate(write_files(tmp_path, {"s.csv": table}) / "s.csv", store, tmp_path / "out")
