"""raybat's CUDA branches, on fake tensors. test_cuda_branches.py runs this file in a process of its own, as

pytest -p support.simulated_gpu tests/on_a_simulated_gpu.py
"""

import gc
import re

import pytest
import torch
from support import ROOT
from support.recipes import STEP_CASES, format_case
from support.simulated_gpu.device import CUDA, simulated_gpu
from support.simulated_gpu.memory import peak_gibibytes, update
from support.training import TINY, make_job

import raybat
from raybat import RaybatError
from raybat.cluster.scoring_tasks import score_sets
from raybat.cluster.shipping import Shipment
from raybat.config import make_settings
from raybat.data.store import Crops
from raybat.device import claim_device
from raybat.evaluation.scoring import Scorer, compute_margins
from raybat.models.saved import find_model, load_model
from raybat.training.checkpoint import load_checkpoint
from raybat.training.loop import train_epochs
from raybat.training.paths import BLEND_PREVIEW_FILE, CHECKPOINT_FILE
from raybat.training.trainer import build_trainer

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")


@pytest.fixture
def gpu():
    with simulated_gpu() as gpu:
        yield gpu


def types_of(gpu, *names):
    return {dtype for name, dtype in gpu.operations if name in names}


def test_the_simulation_sees_a_wrong_device_a_read_and_memory(gpu):
    ones = torch.ones(256, device=CUDA)
    with pytest.raises(RuntimeError, match="device"):
        ones + torch.ones(256)
    gpu.reset()
    bool(ones[0]), ones.tolist(), ones.cpu(), torch.tensor([1.0], device=CUDA)
    assert (gpu.reads, gpu.uploads) == (3, 1)
    gpu.reset()
    ((ones + 1).view(2, -1) + 1) + 1
    assert (gpu.used, gpu.peak) == (1024, 3 * 1024)


@pytest.mark.parametrize("case", [*STEP_CASES, {"optimiser": "radam"}], ids=format_case)
def test_a_step_stays_on_the_gpu_in_its_types_and_never_waits_for_it(gpu, case):
    trainer = build_trainer(make_settings(TINY | {"optimiser": "adamw"} | case), CUDA)
    gpu.reset()
    metrics = update(trainer)
    assert (gpu.reads, gpu.uploads) == (0, 0)
    trained = [weight for group in trainer.optimizer.param_groups for weight in group["params"]]
    moments = [trainer.optimizer.state[weight]["exp_avg"] for weight in trained]
    assert {(one.device, one.dtype) for one in (*metrics.values(), *trained, *moments)} == {(CUDA, torch.float32)}
    assert types_of(gpu, "convolution", "addmm") == {torch.float32, torch.bfloat16}  # the first layer and the head
    assert types_of(gpu, "pixel_blur") == ({torch.float32} if trainer.step.blur else set())
    assert not types_of(gpu, "silu_") and torch.float64 not in {dtype for _, dtype in gpu.operations}


def test_without_bf16_a_step_takes_fp16_reads_only_the_scalers_verdict_and_leaks_nothing(gpu):
    gpu.has_bf16 = False
    with pytest.raises(RaybatError, match="simulated GPU lacks it"):
        build_trainer(make_settings(TINY | {"precision": "bf16"}), CUDA)
    trainer, used = build_trainer(make_settings(TINY), CUDA), []
    gc.disable()  # a step's memory must come back at once
    try:
        for _ in range(2):
            gpu.reset()
            update(trainer)
            used.append(gpu.used)
    finally:
        gc.enable()
    assert (gpu.reads, gpu.uploads) == (1, 0) and used[0] == used[1]
    assert types_of(gpu, "convolution") == {torch.float32, torch.float16}


def test_a_training_resumes_and_its_model_is_scored_and_predicts(gpu, store, raw, tmp_path):
    steps = {"batch_size": 64, "self_blend": 0.5, "loader_workers": 0, "warmup_epochs": 1, "precision": "fp16"}
    job, device = make_job(store, tmp_path, **steps), claim_device(1, gpu=True)
    next(train_epochs(job, device))
    trainer = build_trainer(job.settings, device)
    load_checkpoint(job.directory / CHECKPOINT_FILE, trainer)
    assert {state["exp_avg"].device for state in trainer.optimizer.state.values() if state} == {CUDA}
    assert [(epoch.epoch, epoch.on_gpu) for epoch in train_epochs(job, device)] == [(1, True), (2, True)]
    assert (job.directory / BLEND_PREVIEW_FILE).exists()

    model, crops = find_model(tmp_path), Crops(store, store.manifest[:4])
    conditions = ["clean", "jpeg:50", "blur_attack:1"]
    gpu.reset()
    (scores,) = score_sets([model], [(crops, conditions)], None, Shipment())
    assert scores.shape == (1, 3, 4) and gpu.reads == len(conditions)
    assert types_of(gpu, "convolution", "pixel_blur") == {torch.float32}
    gpu.reset()
    (found,) = raybat.predict(model.uri, next((raw / "real/person000").iterdir()), images="crops", explain=tmp_path)
    assert found.explanation and types_of(gpu, "convolution") == {torch.float32}

    scorer, pixels = Scorer(load_model(model, device).detector, 32), torch.zeros(256, 32, 32, 3, dtype=torch.uint8)
    gc.collect()
    gpu.reset()
    compute_margins(scorer, pixels, torch.zeros(256, dtype=int).numpy(), "fgsm:1")
    gpu.capacity = gpu.used + 0.3 * (gpu.peak - gpu.used)  # so a batch that failed must have been let go of
    assert len(compute_margins(scorer, pixels, torch.zeros(256, dtype=int).numpy(), "fgsm:1")) == 256


def test_the_defaults_take_the_memory_that_the_docs_say(gpu):
    row = re.search(r"\| The defaults.*?\|(.*)\|", (ROOT / "docs/gpus.md").read_text())[1]
    assert peak_gibibytes(gpu, {}) == pytest.approx(list(map(float, row.split("|"))), abs=0.1)
