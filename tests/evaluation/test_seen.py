"""What is called unseen is unseen."""

import json
import shutil

import cv2
import numpy as np
import pytest
from support.media import read_image, write_files, write_images
from support.training import make_store
from trees import random_names, write_pictures

from raybat import RaybatError
from raybat.config import make_settings
from raybat.data.media.images import resize
from raybat.data.selection import select
from raybat.evaluation.outside import outside_scores
from raybat.evaluation.protocol import plan_sets
from raybat.evaluation.results import ModelInfo, Scored, tabulate
from raybat.evaluation.seen import read_seen, seen_in
from raybat.storage import Location


def seen_of(store, select_on=()):
    return seen_in(select([store], make_settings({}), select_on))


def scored_files(store, seen):
    return {file for part in plan_sets([store], seen) if part.split != "val" for file in part.crops.rows.file}


@pytest.fixture(scope="module")
def pictures():
    return random_names(range(30), range(3))


@pytest.fixture(scope="module")
def own(pictures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    return make_store(write_pictures(folder / "set", pictures), folder / "store")


def footage_in(store, pictures, *splits):
    return {pictures[file][0] for file in store.manifest.file[store.manifest.split.isin(splits)]}


def test_seen_footage_is_excluded_when_renamed_resized_and_recompressed(own, pictures, tmp_path):
    others = random_names(range(40), [1, 4], seed=1)
    store = make_store(write_pictures(tmp_path / "set", others, quality=35, side=44), tmp_path / "store")
    scored = {others[file][0] for file in scored_files(store, seen_of(own))}
    assert scored == set(range(40)) - footage_in(own, pictures, "train", "val")


def test_seen_footage_is_excluded_when_it_joins_the_test_split_later(tmp_path):
    pictures = random_names(range(12), [0], 1, "train/") | random_names(range(12, 16), [0], 2, "test/")
    seen = seen_of(make_store(write_pictures(tmp_path / "set", pictures), tmp_path / "store"))
    late = random_names([0, 50], [1], 3, "test/")
    grown = make_store(write_pictures(tmp_path / "set", late), tmp_path / "store")
    assert {(pictures | late)[file][0] for file in scored_files(grown, seen)} == {12, 13, 14, 15, 50}


def test_a_new_fake_of_trained_and_tested_footage_is_not_scored(tmp_path):
    source = write_images(
        tmp_path / "set", [path for n in range(20) for path in (f"real/p{n}.png", f"fake/p{n}_x.png")]
    )
    store = make_store(source, tmp_path / "store")
    seen, before = seen_of(store), scored_files(store, seen_of(store))
    trained, tested = (store.videos.group[store.videos.split == split].iloc[0] for split in ("train", "test"))
    write_images(source, [f"fake/{trained}_{tested}.png"])
    assert scored_files(make_store(source, tmp_path / "store"), seen) == before


def test_another_set_selects_on_nothing_that_is_trained_or_tested_on(own, pictures, tmp_path):
    others = random_names(range(60), [4], seed=2)
    other = make_store(write_pictures(tmp_path / "other", others), tmp_path / "store")
    selected = {others[file][0] for file in select([own], make_settings({}), [other]).validation["other"].rows.file}
    assert selected == footage_in(other, others, "val") - footage_in(own, pictures, "train", "test")


def test_the_record_is_small_beside_the_model_and_never_silently_missing(model, store, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    (seen,) = read_seen(Location.of(copy)).parts
    assert len(json.dumps(json.loads((copy / "config.json").read_text())["exposure"])) < 400
    assert 0 < (copy / "seen.npz").stat().st_size < 600 + 36 * len(seen.descriptors)
    assert (
        np.abs(
            seen.descriptors - seen_in(select([store], make_settings({"train_on": "Blend"}))).parts[0].descriptors
        ).max()
        <= 1
    )
    (copy / "seen.npz").write_bytes(b"cut")
    with pytest.raises(RaybatError, match=r"seen\.npz is damaged"):
        read_seen(Location.of(copy))
    (copy / "seen.npz").unlink()
    with pytest.raises(RaybatError, match=r"seen\.npz is missing"):
        read_seen(Location.of(copy))


def test_a_forgery_with_no_name_is_unknown_and_names_match_in_any_case(own, model, tmp_path):
    paths = ["real/a.png", "fake/b.png", "fake/BLEND/c.png", "fake/Other/d.png"]
    store = make_store(write_images(tmp_path / "set", paths), tmp_path / "store")
    (part,) = plan_sets([store], read_seen(Location.of(model)))
    assert part.exposures == {"fake": "unknown", "BLEND": "trained on", "Other": "unseen"}
    assert part.transfer(["BLEND"]) == "cross-dataset"
    assert set(plan_sets([store], seen_of(own))[0].exposures.values()) == {"unknown"}


def test_in_domain_and_cross_manipulation(store, model):
    part = plan_sets([store], read_seen(Location.of(model)))[1]
    assert [part.transfer([name]) for name in ("Blend", "Grid")] == ["in-domain", "cross-manipulation"]
    assert part.transfer(["real"]) == "in-domain" and part.transfer(["real", "Grid"]) == "cross-manipulation"


def video_row(part, scores):
    rows = tabulate(
        [Scored(ModelInfo("t", "plain", 0, 0.5, "plain"), part, "clean", np.asarray(scores, float))]
    ).metrics
    return rows[rows.level == "video"].iloc[0]


def test_stills_of_one_video_count_once_in_the_video_auc(own):
    part = plan_sets([own], seen_of(own))[1]
    row = video_row(part, part.crops.labels)
    assert row.videos_scored == row.videos_listed == len(part.crops) / 3


def test_a_frame_with_several_faces_takes_the_highest_score(own):
    part = plan_sets([own], seen_of(own))[1]
    part.crops.rows = part.crops.rows.loc[part.crops.rows.index.repeat(3)].reset_index(drop=True)
    scores = np.where(part.crops.rows.label, np.resize([0.1, 0.9, 0.1], len(part.crops.rows)), 0.45)
    assert video_row(part, scores).auc == 1


@pytest.mark.parametrize("separator", [";", "\t"])
def test_outside_scores_with_decimal_commas_and_by_file(store, tmp_path, separator):
    rows = store.manifest.query("split == 'test'")
    table = "\n".join([f"video{separator}score", *(rows.file + f"{separator}0,8" + rows.frame.astype(str))])
    (found,) = outside_scores(Location.of(write_files(tmp_path, {"s.csv": table}) / "s.csv"), [store])
    assert found.levels == ("frame", "video") and found.scores == pytest.approx(0.8 + rows.frame / 100)


def test_decimal_commas_between_commas_are_refused(store, tmp_path):
    with pytest.raises(RaybatError, match="line 2 has 3 cells"):
        outside_scores(Location.of(write_files(tmp_path, {"s.csv": "video,score\na,0,875"}) / "s.csv"), [store])


def test_real_training_footage_is_excluded_and_other_footage_is_not(samples, tmp_path):
    store = make_store(samples / "ffpp_deepfakes_faces", tmp_path / "store")
    rng, is_seen = np.random.default_rng(0), {}
    for row in store.manifest.itertuples():
        path = f"{row.file[:4]}/{rng.bytes(8).hex()}.jpg"
        image = resize(read_image(str(samples / "ffpp_deepfakes_faces" / row.file)), 160, 160)[..., ::-1]
        write_files(tmp_path / "set", [path], cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 40])[1].tobytes())
        is_seen[path] = row.split != "test"
    scored = scored_files(make_store(tmp_path / "set", tmp_path / "copy"), seen_of(store))
    excluded = [np.mean([path not in scored for path in is_seen if is_seen[path] == seen]) for seen in (True, False)]
    assert excluded[0] >= 0.95 and excluded[1] <= 0.05
