# ruff: noqa: E402
import os
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # on a busy machine, threads that spin make an epoch take a minute
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Some tests run their own file in a new process, which must find `support` too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
for name in ("RAY_ADDRESS", "RAYBAT_STORAGE", "RAYBAT_FACE_MODEL"):
    os.environ.pop(name, None)

import cv2
import hypothesis
import pytest
import torch
from drawn_faces import write_face_model
from support.aws import start_mock_aws
from support.training import (
    make_store,
    train_in_process,
    unload_plugins_after,
)

from raybat.data.synthetic import write_synthetic

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["RAYBAT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_plugin_is_left():
    with unload_plugins_after():
        yield


@pytest.fixture(scope="session")
def samples():
    """Real faces and the face model. They are not in the repository, whose licence could not cover them."""
    folder = Path(os.environ.get("RAYBAT_SAMPLES", Path(__file__).parents[2] / "shared/data"))
    if not (folder / "yunet").is_dir():
        pytest.skip("no real samples: set RAYBAT_SAMPLES")
    return folder


@pytest.fixture(scope="session")
def yunet(samples):
    return str(samples / "yunet/face_detection_yunet_2023mar.onnx")


@pytest.fixture(scope="session")
def face_model(tmp_path_factory):
    """A stand-in for YuNet, which finds the markers that `drawn_faces` draws."""
    return write_face_model(tmp_path_factory.mktemp("faces") / "marker.onnx")


@pytest.fixture(scope="session")
def raw(tmp_path_factory):
    return write_synthetic(tmp_path_factory.mktemp("raw") / "drawn", people=30, frames=2, kinds=("Blend", "Grid"))


@pytest.fixture(scope="session")
def store(raw, tmp_path_factory):
    return make_store(raw, tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="session")
def separable_store(tmp_path_factory):
    """A store whose fakes lack most of their blue, which a detector learns in a few steps under any blur."""
    directory = tmp_path_factory.mktemp("separable")
    source = write_synthetic(directory / "drawn", people=20, frames=2, kinds=("Blend",))
    for path in source.glob("fake/**/*.png"):
        cv2.imwrite(str(path), (cv2.imread(str(path)) * [0.2, 1, 1]).astype("uint8"))
    return make_store(source, directory / "store")


@pytest.fixture(scope="session")
def strangers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strangers")
    return make_store(write_synthetic(folder / "others", 10, 2, seed=1, kinds=("Recolour",)), folder / "store")


@pytest.fixture(scope="session")
def model(store, tmp_path_factory):
    """The folder of a small trained model."""
    folder = tmp_path_factory.mktemp("trial")
    train_in_process(store, folder, method="plain", epochs=20)
    return next(folder.glob("epoch-*"))


@pytest.fixture(scope="module")
def aws():
    with start_mock_aws() as client:
        yield client
