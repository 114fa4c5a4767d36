import json
import shutil

import numpy as np
import onnxruntime
import pytest
from drawn_faces import draw_face, face_frames
from PIL import Image
from support.media import make_moving_frames, read_image, write_files, write_video
from support.processes import run_cli
from support.training import CPU, make_store

import raybat
from raybat.data.loading.loader import to_images
from raybat.data.media.cropping import Cropping
from raybat.data.media.images import png
from raybat.data.store import Crops
from raybat.evaluation.scoring import Scorer, score_crops, stack_crops
from raybat.inference.tracks import Detection, follow
from raybat.models.saved import load_model


def evaluation_scores(model, crops):
    loaded = load_model(model)
    return loaded.probability(score_crops([Scorer(loaded.detector, 32)], crops, ["clean"])[0, 0])


def test_a_crop_scores_as_in_evaluation_and_a_bad_file_stops_nothing(raw, store, model, tmp_path, capsys):
    (tmp_path / "bad.png").write_text("no image")
    video = store.manifest.video[0]
    paths = tmp_path / "bad.png", tmp_path / "gone.mp4", raw / video
    status, printed = run_cli(capsys, "predict", model, *paths, "--images", "crops", "--json")
    found = json.JSONDecoder().raw_decode(printed)[0]
    assert status == 0 and [entry["verdict"] for entry in found[:2]] == ["unreadable"] * 2
    expected = evaluation_scores(model, Crops(store, store.manifest[store.manifest.video == video]))
    assert [entry["probability"] for entry in found[2:]] == pytest.approx(expected, abs=1e-5)
    assert all((entry["verdict"] == "fake") == (entry["probability"] >= entry["threshold"]) for entry in found[2:])


def test_a_video_scores_as_in_evaluation(face_model, model, tmp_path):
    video = write_video(tmp_path / "set/real/a.mp4", face_frames(20))
    store = make_store(
        tmp_path / "set", tmp_path / "s", frames=6, test_frames=6, cropping=Cropping(face_model=face_model)
    )
    (found,) = raybat.predict(model, video, frames=6, face_model=face_model)
    expected = evaluation_scores(model, Crops(store, store.manifest))
    assert len(set(expected)) == 6
    assert [seen.probability for seen in found.faces[0].detections] == pytest.approx(expected, abs=1e-5)
    assert found.probability == pytest.approx(expected.mean(), abs=1e-5)


def test_each_person_is_scored_and_no_face_is_an_outcome(face_model, model, tmp_path):
    wide = face_frames(4, height=360, width=1280)
    write_video(tmp_path / "in/a.mp4", [draw_face(frame, 1000 + 8 * n, 90, 30) for n, frame in enumerate(wide)])
    write_video(tmp_path / "in/b.mp4", make_moving_frames(3))
    write_files(tmp_path, ["in/c.png"], png(np.zeros((100, 100, 3), np.uint8)))
    two, *none = raybat.predict(model, tmp_path / "in", face_model=face_model, explain=tmp_path / "why")
    assert [len(track.detections) for track in two.faces] == [4, 4]
    assert sorted(track.detections[0].box[2] for track in two.faces) == pytest.approx([30, 180], abs=4)
    assert two.probability == max(track.probability for track in two.faces)
    assert read_image(two.explanation).std() > 20
    assert [(found.verdict, found.probability) for found in none] == [("no face found", None)] * 2


def test_no_file_of_a_folder_vanishes_unless_it_is_no_picture(face_model, model, tmp_path):
    for name in ("a.3gp", "b.MTS"):
        write_video(tmp_path / name, face_frames(3))
    title, *pictures = map(Image.fromarray, [np.full((96, 160, 3), 99, np.uint8), *face_frames(3, width=160)])
    for name in ("c.gif", "d.webp"):
        title.save(tmp_path / name, append_images=pictures, lossless=True)
    for name in ("e.jfif", "f.HEIC", "g"):
        pictures[0].save(tmp_path / name, "JPEG")
    write_files(tmp_path, ["h.cr2", "notes.txt", "labels.json", ".hidden.mp4", "Thumbs.db"])
    *scored, unknown = raybat.predict(model, tmp_path, face_model=face_model)
    frames = {found.file.rpartition("/")[2]: [seen.frame for seen in found.faces[0].detections] for found in scored}
    assert frames == {
        **{name: [0, 1, 2] for name in ("a.3gp", "b.MTS")},
        **{name: [1, 2, 3] for name in ("c.gif", "d.webp")},
        **{name: [0] for name in ("e.jfif", "f.HEIC", "g")},
    }
    assert unknown.file.endswith("h.cr2") and unknown.verdict == "unreadable"
    assert unknown.error.startswith("is not named like a video or an image")


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("fault", ["weights", "overflow", "calibration", "threshold"])
def test_no_verdict_comes_from_nan_or_infinity(raw, model, monkeypatch, fault):
    loaded = load_model(model)
    if fault == "weights":
        next(loaded.detector.parameters()).fill_(np.nan)
    elif fault == "overflow":
        loaded.detector.register_forward_hook(lambda module, images, logits: logits + logits.new_tensor([0, np.inf]))
    else:
        loaded.config = loaded.config.model_copy(update={fault: (np.nan, 0) if fault == "calibration" else np.nan})
    monkeypatch.setattr("raybat.inference.prediction.load_model", lambda *_: loaded)
    with pytest.raises(raybat.RaybatError, match=r"is damaged: it gives NaN or infinity for .*\.png"):
        raybat.predict(model, raw, images="crops")


def test_a_small_fake_decides_a_scene_and_a_stray_detection_does_not():
    frames = [
        [Detection(n, 0.1, (n, 0, 99, 99), None), Detection(n, 0.8, (300, n, 20, 20), None)][:: (-1) ** n]
        for n in range(10)
    ]
    frames[4].append(Detection(4, 0.99, (500, 500, 30, 30), None))
    assert [track.probability for track in follow(frames)] == pytest.approx([0.8, 0.1, 0.99])


def test_onnx_scores_match_at_any_batch_size(store, model, tmp_path):
    runtime = onnxruntime.InferenceSession(
        raybat.export(shutil.copytree(model, tmp_path / "moved"), tmp_path / "m.onnx")
    )
    crops = Crops(store, store.manifest.iloc[::20])
    images, expected = (
        to_images(stack_crops([crops[i] for i in range(9)], 32), CPU).numpy(),
        evaluation_scores(model, crops),
    )
    for count in (1, 9):
        assert runtime.run(["probability"], {"images": images[:count]})[0] == pytest.approx(expected[:count], abs=1e-4)
    assert float(runtime.get_modelmeta().custom_metadata_map["threshold"]) == load_model(model).config.threshold
