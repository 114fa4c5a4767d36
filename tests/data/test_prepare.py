import os
import shutil

import numpy as np
import pytest
from drawn_faces import draw_face, face_frames
from support.media import make_moving_frames, read_image, write_files, write_images, write_video
from support.training import make_store

import raybat
from raybat import RaybatError
from raybat.config import make_settings
from raybat.data import cutting, extraction, preparation
from raybat.data.media import faces
from raybat.data.media.images import png, scaled
from raybat.data.selection import select
from raybat.data.store import Crops


def images(start, stop):
    return [f"{kind}/{number}.png" for kind in ("real", "fake") for number in range(start, stop)]


@pytest.fixture
def read(monkeypatch):
    """The files that are decoded."""
    paths, file_frames = [], extraction.file_frames
    monkeypatch.setattr(extraction, "file_frames", lambda file, *how: paths.append(file) or file_frames(file, *how))
    return paths


def test_crops_are_stored_without_loss(raw, store):
    crops = Crops(store, store.manifest)
    assert len(crops) == 180 and store.manifest.video.nunique() == 90
    for index, row in crops.rows.iloc[::17].iterrows():
        np.testing.assert_array_equal(crops[index], read_image(str(raw / row.video / f"{row.frame}.png")))
    assert store.manifest.groupby("group").split.nunique().max() == 1


def test_only_new_and_changed_files_are_read_again(tmp_path, read):
    source = write_images(tmp_path / "set", images(0, 10))
    before = make_store(source, tmp_path / "store")
    splits = before.manifest.set_index("video").split
    write_images(source, [*images(10, 12), "real/0.png"], side=44)
    read.clear()
    after = make_store(source, tmp_path / "store")
    assert len(read) == 5 and len(after.manifest) == 24
    assert after.manifest.set_index("video").split[splits.index].equals(splits)
    assert after.id == before.id and after.info.fingerprint != before.info.fingerprint


def test_an_interrupted_prepare_resumes(tmp_path, read, monkeypatch):
    def interrupted(*work):
        yield next(cutting.one_by_one(*work))
        raise KeyboardInterrupt

    monkeypatch.setattr(cutting, "SHARD_CROPS", 8)
    places = [preparation.Location.of(path) for path in (write_images(tmp_path / "set", images(0, 10)), tmp_path / "s")]
    with pytest.raises(KeyboardInterrupt):
        preparation.prepare_store(*places, preparation.Recipe(), interrupted)
    with pytest.raises(RaybatError, match="unfinished"):
        raybat.inspect(tmp_path / "s")
    assert len(make_store(*places).manifest) == len(read) == 20


def test_a_first_attempt_that_stored_nothing_binds_no_option(tmp_path):
    source = write_images(tmp_path / "set", images(0, 2), side=400)
    with pytest.raises(RaybatError, match="face model"):
        raybat.prepare(source, tmp_path / "store", face_model="nowhere.onnx")
    assert raybat.prepare(source, tmp_path / "store", images="crops").manifest.width.tolist() == [256] * 4


def test_a_store_is_never_overwritten(tmp_path):
    source = write_images(tmp_path / "set", images(0, 5))
    make_store(source, tmp_path / "store")
    with pytest.raises(RaybatError, match="--frames was 10 and is now 3"):
        make_store(source, tmp_path / "store", frames=3)
    with pytest.raises(RaybatError, match="A store only grows"):
        make_store(write_images(tmp_path / "other", images(7, 9)), tmp_path / "store")
    with pytest.raises(RaybatError, match="not empty and is not a raybat store"):
        make_store(source, tmp_path / "other")


def test_bad_files_are_skipped_by_name_and_never_replaced(tmp_path, caplog):
    source = write_files(write_images(tmp_path / "set", images(0, 5)), {"real/empty.png": "", "fake/text.jpg": "hello"})
    os.mkfifo(source / "real/endless.png")
    (source / "real/link.png").symlink_to("nowhere")
    (source / "real/loop").symlink_to("..")
    (source / "real/self.png").symlink_to("self.png")
    (source / "notes").symlink_to("notes")
    store = make_store(source, tmp_path / "store")
    assert dict(store.videos.loc[store.videos.crops == 0, ["video", "reason"]].to_numpy()) == {
        "fake/text.jpg": "cannot be decoded: it is not an image",
        "real/empty.png": "is empty",
        "real/endless.png": "is not a regular file",
        "real/link.png": "is a broken link",
        "real/self.png": "is a broken link",
        "notes": "is of a kind that raybat does not read",
    }
    assert store.manifest.digest.nunique() == len(store.manifest) == 10
    assert "real/empty.png: is empty" in caplog.text


def test_a_validation_folder_that_copies_the_test_folder_is_mended(tmp_path):
    source = write_images(tmp_path / "set", [f"{split}/{path}" for split in ("train", "test") for path in images(0, 6)])
    shutil.copytree(source / "test", source / "val")
    manifest = make_store(source, tmp_path / "store").manifest
    assert set(manifest.digest[manifest.split == "test"]).isdisjoint(manifest.digest[manifest.split != "test"])
    assert (manifest.split == "test").sum() == 12 and manifest.groupby("split").label.nunique().tolist() == [2] * 3


def test_training_refuses_a_split_without_a_class_and_pooled_compressions(tmp_path):
    store = make_store(write_images(tmp_path / "a", images(0, 6)[:7]), tmp_path / "a-store")
    with pytest.raises(RaybatError, match="split of a has no fake crops"):
        select([store], make_settings({}))
    folders = "original_sequences/youtube/{0}/frames/00{1}", "manipulated_sequences/FaceSwap/{0}/frames/00{1}_10{1}"
    frames = [f"{folder.format(c, n)}/0.png" for folder in folders for c in ("c23", "c40") for n in range(6)]
    store = make_store(write_images(tmp_path / "b", frames), tmp_path / "b-store")
    with pytest.raises(RaybatError, match="c23, c40, which are never pooled"):
        select([store], make_settings({}))
    assert set(select([store], make_settings({"compression": "C40"})).train[0].rows.compression) == {"c40"}


@pytest.mark.ray
def test_videos_and_photographs_are_cropped_and_crops_are_not(face_model, tmp_path):
    source = tmp_path / "set"
    frames = face_frames(12, height=360, width=640)
    crop = draw_face(np.zeros((512, 512, 3), np.uint8), 60, 60, 400)
    write_video(source / "real/vidéo one.mp4", frames)
    write_video(source / "fake/faceless.mp4", make_moving_frames(5))
    write_files(source, ["real/photo.png"], png(frames[0]))
    write_files(source, ["fake/large crop.png"], png(crop))
    store = raybat.prepare(source, tmp_path / "store", frames=4, face_model=face_model)
    assert dict(store.videos[["video", "crops"]].to_numpy()) == {
        "fake/faceless.mp4": 0,
        "fake/large crop.png": 1,
        "real/photo.png": 1,
        "real/vidéo one.mp4": 4,
    }
    crops = Crops(store, store.manifest)
    assert store.videos.reason[0] == "no face found" and store.manifest.frame.tolist()[2:] == [0, 4, 7, 11]
    np.testing.assert_array_equal(crops[0], scaled(crop, 0.5))
    assert np.abs(crops[1].astype(int) - crops[2]).mean() < 8
    assert crops.landmarks(0) is None
    assert np.abs(crops.landmarks(1) - faces.find_faces(crops[1], face_model)[0].landmarks).max() < 8


def test_without_a_face_model_the_remedy_is_named(tmp_path):
    write_video(tmp_path / "set/real/a.mp4", make_moving_frames(2))
    with pytest.raises(RaybatError, match=r"nowhere\.onnx does not exist"):
        raybat.prepare(tmp_path / "set", tmp_path / "store", face_model="nowhere.onnx")
    with pytest.raises(RaybatError, match="is not YuNet's"):
        raybat.prepare(tmp_path / "set", tmp_path / "store", face_model=__file__)
