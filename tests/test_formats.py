"""Files that a release wrote must open in every later release."""

import shutil

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from support.formats import RELEASED_FORMATS, extract_format_fixture

import raybat
from raybat.config import Settings
from raybat.data.store import Crops, Store
from raybat.evaluation.scoring import Scorer, score_crops
from raybat.models.saved import load_model
from raybat.search.record import Run
from raybat.training.checkpoint import load_checkpoint
from raybat.training.trainer import build_trainer


def copy_fixture(format_version, tmp_path):
    return shutil.copytree(extract_format_fixture(format_version), tmp_path / "copy")


@pytest.mark.parametrize("format_version", RELEASED_FORMATS)
def test_released_store_run_and_model_open(format_version, tmp_path):
    directory = copy_fixture(format_version, tmp_path)
    store, model = Store(directory / "store"), load_model(directory / "run")
    assert raybat.inspect(directory / "store").counts.crops.sum() == len(store.manifest)
    expected_trials = pd.read_parquet(directory / "run/trials.parquet")
    pd.testing.assert_frame_equal(raybat.status(directory / "run").trials, expected_trials)
    expected = pd.read_parquet(directory / "run/evaluation/scores.parquet")
    crops = Crops(store, expected[["video", "frame"]].merge(store.manifest))
    margins = score_crops([Scorer(model.detector, model.config.image_size)], crops, ["clean"])[0, 0]
    assert model.probability(margins) == pytest.approx(expected.score.to_numpy(), abs=1e-3)


def test_format_2_checkpoint_restores_optimizer_state():
    run = Run(extract_format_fixture(2) / "unfinished")
    checkpoint_path = run.folder("trial-001") / "checkpoint.safetensors"
    trainer = build_trainer(Settings(**run.trials["trial-001"].settings), torch.device("cpu"))
    progress = load_checkpoint(checkpoint_path, trainer)
    assert progress.history == run.trials["trial-001"].history
    expected = {key: tensor for key, tensor in load_file(checkpoint_path.uri).items() if key[0].isdigit()}
    states = trainer.optimizer.state_dict()["state"]
    restored = {f"{index}:{name}": tensor for index, state in states.items() for name, tensor in state.items()}
    assert len(expected) > 100
    torch.testing.assert_close(restored, expected, rtol=0, atol=0)


@pytest.mark.ray
def test_format_2_search_resumes_waiting_trials_and_confirms(tmp_path):
    directory = copy_fixture(2, tmp_path)
    before = Run(directory / "unfinished").trials
    assert [trial.status for trial in before.values()] == ["completed", "waiting", "waiting"]
    run = raybat.tune(directory / "store", directory / "unfinished", max_concurrent=1).run
    assert run.info.finished
    assert len(run.searched()) == 7
    for trial_id, trial in before.items():
        assert run.trials[trial_id].history[: len(trial.history)] == trial.history  # timestamps included
    assert "completed" in {run.trials["trial-001"].status, run.trials["trial-002"].status}
    assert [trial.settings["seed"] for trial in run.winners()] == [1]


def test_format_2_finished_search_reruns_without_training(tmp_path):
    directory = copy_fixture(2, tmp_path)
    before = Run(directory / "run").trials
    expected_weights = (directory / "run/best/model.safetensors").read_bytes()
    result = raybat.tune(directory / "store", directory / "run")
    assert result.run.trials == before
    assert (directory / "run/best/model.safetensors").read_bytes() == expected_weights
