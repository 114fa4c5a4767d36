"""One piece of footage lies in one split, whatever its files are called."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.media import write_files, write_images
from support.training import make_store
from trees import picture, random_names, splits_by, write_pictures

import raybat
from raybat.data import footage
from raybat.data.descriptors import describe, thumbnail
from raybat.data.media.images import png


def test_descriptors_never_change():
    """Stores and models hold them."""
    y, x = np.indices((64, 64))
    (found,) = describe([thumbnail(np.stack([3 * x, 2 * y + 40, 200 - x - y], -1).astype(np.uint8))])
    assert found[::6].tolist() == pytest.approx([0, 0, 0, -1, 0, -1, 0, -10, -15, 0, 0], abs=1)


@settings(max_examples=6)
@given(st.integers(0, 10**6), st.integers(8, 30), st.integers(1, 20))
def test_footage_under_random_names_lies_in_one_split(seed, count, frames):
    pictures = random_names(range(seed, seed + count), range(frames), seed)
    with tempfile.TemporaryDirectory() as folder:
        store = make_store(write_pictures(Path(folder, "set"), pictures), Path(folder, "store"))
        assert all(len(splits) == 1 for splits in splits_by(store, lambda path: pictures[path][0]).values())
        assert store.manifest.groupby("split").label.nunique().tolist() == [2, 2, 2]
        assert store.manifest.sequence.nunique() == 2 * count


def test_the_search_for_large_sets_finds_what_the_exact_one_does(tmp_path, monkeypatch):
    monkeypatch.setattr(footage, "_EXACT_CROPS", 50)
    pictures = random_names(range(60), range(3))
    store = make_store(write_pictures(tmp_path / "set", pictures), tmp_path / "store")
    assert store.manifest.groupby(store.manifest.file.map(lambda path: pictures[path][0])).footage.nunique().max() == 1
    assert store.manifest.footage.nunique() == 60


@pytest.mark.parametrize("side", [40, 300])
def test_unrelated_stills_stay_apart(tmp_path, side):
    source = write_images(
        tmp_path / "set", [f"{split}/real/{n}.png" for split in ("train", "test") for n in range(25)], side
    )
    manifest = make_store(source, tmp_path / "store").manifest
    assert len(manifest) == manifest.footage.nunique() == manifest.sequence.nunique() == 50


def test_training_copies_of_test_footage_are_excluded_and_counted(tmp_path, caplog):
    test, train = random_names(range(5), [0, 1], 1, "test/"), random_names(range(5, 20), [0, 1], 2, "train/")
    copies = random_names(range(2), [2, 3], 3, "train/")
    source = write_pictures(write_pictures(tmp_path / "set", test | train), copies, quality=40, side=48)
    store = make_store(source, tmp_path / "store")
    assert set(store.manifest.video) == {*test, *train} and set(store.manifest.query("split == 'test'").video) == {
        *test
    }
    assert "8 excluded" in caplog.text and set(raybat.inspect(store.place).excluded.video) == {*copies}
    assert make_store(source, tmp_path / "store").info == store.info


def test_public_names_stand_unless_two_videos_hold_the_same_frame(tmp_path):
    """FaceForensics++ has several clips of one broadcast. Its official splits are not ours to change."""
    pictures = {}
    for number in range(12):
        split = "test" if number < 3 else "train"
        for kind, name in (("real", f"{number:03}"), ("fake", f"{number:03}_{number + 500}")):
            pictures |= {f"{split}/{kind}/{name}/{n}.jpg": (number, n, kind == "fake") for n in range(2)}
    source = write_pictures(tmp_path / "set", pictures)
    write_pictures(source, {f"train/real/100/{n}.jpg": (0, n) for n in range(2)}, quality=50)
    write_files(source, ["train/real/101/0.png"], png(np.roll(picture(1), 3, axis=1)))
    audit = raybat.inspect(make_store(source, tmp_path / "store").place)
    assert audit.excluded.video.tolist() == ["train/real/100"]
    assert set(audit.duplicates.other) == {"train/real/101"} and set(audit.duplicates.match) == {"alike"}


def test_new_frames_join_their_footage_and_nothing_moves(tmp_path):
    old, new = random_names(range(15), [0, 1], 1), random_names(range(20), [2], 2)
    before = make_store(write_pictures(tmp_path / "set", old), tmp_path / "store").manifest
    after = make_store(write_pictures(tmp_path / "set", new), tmp_path / "store")
    assert len(after.manifest) == len(old | new) and len(before.merge(after.manifest, on=["video", "split"])) == len(
        old
    )
    assert all(len(splits) == 1 for splits in splits_by(after, lambda path: (old | new)[path][0]).values())


def test_a_video_that_its_pixels_move_gets_the_frames_of_its_split(tmp_path):
    pictures = {f"real/take{copy}{n:02}/{f}.png": (n, f) for copy in "12" for n in range(12) for f in range(3)}
    store = make_store(write_pictures(tmp_path / "set", pictures), tmp_path / "store", frames=1, test_frames=3)
    assert all(len(splits) == 1 for splits in splits_by(store, lambda path: pictures[path][0]).values())
    assert (store.videos.crops == np.where(store.videos.split == "test", 3, 1)).all()


def test_real_faces_under_random_names(samples, tmp_path):
    rng, origin = np.random.default_rng(0), {}
    for file in sorted((samples / "ffpp_deepfakes_faces").rglob("*.jpg")):
        path = f"{file.parts[-3]}/{rng.bytes(8).hex()}.jpg"
        (tmp_path / "set" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, tmp_path / "set" / path)
        origin[path] = file.parent.name[:3]
    manifest = make_store(tmp_path / "set", tmp_path / "store").manifest
    # By group, since that bounds what any seed could do.
    assert (manifest.groupby(manifest.file.map(origin)).group.nunique() > 1).sum() <= 5
    assert manifest.groupby(["split", "label"]).size().min() >= 30 and manifest.split.nunique() == 3
