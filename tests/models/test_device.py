import numpy as np
import pytest
import torch
from torch import nn

import raybat
from raybat import RaybatError
from raybat.cluster.scoring_tasks import score_sets
from raybat.cluster.shipping import Shipment
from raybat.data.store import Crops
from raybat.device import claim_device, disable_tf32
from raybat.evaluation.scoring import Scorer, score_crops
from raybat.models.detector import Detector
from raybat.models.saved import load_model
from raybat.storage import Location


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_worker_that_was_given_a_gpu_does_not_train_on_the_cpu():
    with pytest.raises(RaybatError, match=r"was given a GPU and cannot use it: .*(nvidia-smi|CUDA build)"):
        claim_device(torch.get_num_threads(), gpu=True)


@pytest.fixture
def watch():
    """Has a function called with the images of each pass of any detector."""
    hooks = []

    def add(function):
        hook = nn.modules.module.register_module_forward_pre_hook
        hooks.append(hook(lambda module, inputs: function(inputs[0]) if isinstance(module, Detector) else None))

    yield add
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED")])
def test_scoring_halves_a_batch_that_does_not_fit_and_remembers_it(model, store, watch, error):
    scorer, crops = Scorer(load_model(model).detector, 32), Crops(store, store.manifest[:24])
    conditions, refused, sizes = ["fgsm:1", "clean"], [], set()
    expected = score_crops([scorer], crops, conditions)

    def small_memory(images):
        if images.requires_grad and len(images) > 5:
            refused.append(len(images))
            raise error
        sizes.add(len(images))

    watch(small_memory)
    for _ in range(2):
        np.testing.assert_allclose(score_crops([scorer], crops, conditions), expected, atol=1e-3)
    assert refused == [24, 12, 6] and sizes == {3, 24}


def test_memory_too_small_for_one_crop_is_named_and_other_errors_pass(model, store, raw, watch):
    errors = [torch.OutOfMemoryError()]

    def fail(images):
        raise errors[0]

    watch(fail)
    for call in (
        lambda: score_sets([Location.of(model)], [(Crops(store, store.manifest[:4]), ["clean"])], 0, Shipment()),
        lambda: raybat.predict(model, raw / "real/person000", images="crops"),
    ):
        errors[0] = torch.OutOfMemoryError()
        with pytest.raises(RaybatError, match="even one crop at a time"):
            call()
        errors[0] = RuntimeError("another fault")
        with pytest.raises(RuntimeError, match="another fault"):
            call()


def tf32():
    return [kind.fp32_precision == "tf32" for kind in (torch.backends.cudnn.conv, torch.backends.cuda.matmul)]


@pytest.fixture
def users_flags():
    allowed = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = True
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = allowed


def test_predict_and_its_explanation_have_tf32_off_and_leave_the_users_flags(model, raw, watch, users_flags, tmp_path):
    torch.set_float32_matmul_precision("high")
    seen = []
    watch(lambda images: seen.extend(tf32()))
    raybat.predict(model, next((raw / "real/person000").iterdir()), images="crops", explain=tmp_path)
    assert seen == [False] * 4 and tf32() == [True, True]


def test_tf32_is_turned_off_under_torchs_newer_flags_too(users_flags):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with disable_tf32():
        assert tf32() == [False, False]
    assert tf32() == [True, True]
