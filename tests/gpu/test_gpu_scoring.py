import numpy as np
import pytest
import torch
from support.training import CPU

import raybat
from raybat.config import make_settings
from raybat.data.store import Crops
from raybat.evaluation.scoring import Scorer, score_crops
from raybat.models.detector import new_detector
from raybat.models.saved import load_model

pytestmark = pytest.mark.gpu


def test_gpu_scores_match_cpu_scores(gpu, model, store):
    crops, conditions = Crops(store, store.manifest[:40]), ["clean", "jpeg:50", "fgsm:1", "pgd:1", "blur_attack:1"]
    scorers = [Scorer(load_model(model, device).detector, 32) for device in (gpu, CPU)]
    actual, expected = (score_crops([scorer], crops, conditions)[0] for scorer in scorers)
    errors = np.abs(actual - expected).max(1) / np.abs(expected).max()
    assert errors[:2].max() < 1e-4
    assert errors.max() < 0.05  # an attack follows the gradient's signs, which rounding can flip


def test_predict_explains_on_gpu(gpu, model, raw, tmp_path):
    (prediction,) = raybat.predict(model, next((raw / "real/person000").iterdir()), images="crops", explain=tmp_path)
    assert prediction.explanation


def test_attack_halves_its_batch_in_2_gib(gpu, store):
    scorer = Scorer(new_detector(make_settings({"pretrained": False})).place(gpu).eval(), 256)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**31) / torch.cuda.mem_get_info()[1])
    try:
        assert np.isfinite(score_crops([scorer], Crops(store, store.manifest[:70]), ["fgsm:1"])).all()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
