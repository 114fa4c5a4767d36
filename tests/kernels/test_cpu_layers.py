import subprocess
import sys
from functools import partial

import pytest
import timm
import torch
from support import ROOT
from support.training import CPU, TINY
from torch import nn

from raybat.config import make_settings
from raybat.kernels import cpu_kernels, cpu_layers
from raybat.models.detector import new_detector


# Where a network has ReLUs, rounding can put one value on the other side of a kink, which changes every gradient.
@pytest.mark.parametrize(
    ("name", "slack"),
    [
        ("efficientnet_b0", 1e-4),
        ("test_efficientnet", 1e-4),
        ("mobilenetv3_small_050", 2e-3),
        ("mixnet_s", 2e-2),
        ("test_resnet", 2e-3),
    ],
)
@pytest.mark.parametrize("threads", [1, 2])
def test_fast_cpu_layers_give_timms_own_results(name, slack, threads, monkeypatch, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    monkeypatch.setattr(cpu_layers, "PIECE_BYTES", 100_000)  # so that these small images go in pieces too
    torch.manual_seed(0)
    ours = new_detector(make_settings(TINY | {"backbone": name})).place(CPU).backbone
    exact = timm.create_model(name, num_classes=0).double()
    exact.load_state_dict(ours.state_dict())
    images, grad = torch.randn(6, 3, 67, 75), torch.randn(6, exact.head_hidden_size)

    def results(network, images):
        leaf = images.clone().requires_grad_()
        out = network(leaf)
        out.backward(grad.to(out.dtype))
        found = {"output": [out], "input's gradient": [leaf.grad], "gradients": [p.grad for p in network.parameters()]}
        found["statistics"] = [buffer.clone() for buffer in network.buffers()]
        for norm in network.modules():  # statistics that fit, or the signal would die out
            norm.momentum = 1.0
        with torch.no_grad():
            found |= {"without gradients": [network(images)], "in eval mode": [network.eval()(images)]}
        return {name: torch.cat([tensor.flatten() for tensor in tensors]) for name, tensors in found.items()}

    found = results(ours, images)
    torch.set_num_threads(1)  # float64 convolves group by group, and on a busy machine two threads wait at each
    for what, expected in results(exact, images.double()).items():
        bound = {"input's gradient": slack, "gradients": slack, "statistics": 1e-5}.get(what, 1e-4)
        assert (found[what] - expected).norm() / expected.norm() < bound, what


def test_every_kind_of_layer_is_found_in_timms_efficientnet():
    """Two kinds are known by name alone, so a new name in timm would cost speed in silence."""
    network = timm.create_model("efficientnet_b0")
    cpu_layers.use_cpu_layers(network)
    kinds = [type(module).__name__ for module in network.modules()]
    assert [kinds.count(kind) for kind in ("_BlockInPieces", "_SqueezeExcite", "_Depthwise", "_Norm")] == [
        16,
        16,
        16,
        49,
    ]


def test_an_adversarys_gradient_skips_the_weights(monkeypatch):
    ran, run = [], cpu_layers.run
    monkeypatch.setattr(cpu_layers, "run", lambda kernel, *args: ran.append(kernel) or run(kernel, *args))
    conv, images = nn.Conv2d(4, 4, 3, padding=1, groups=4, bias=False), torch.rand(2, 4, 8, 8, requires_grad=True)
    cpu_layers.use_cpu_layers(conv)
    torch.autograd.grad(conv(images).sum(), images)
    assert not ran
    conv(images).sum().backward()
    assert ran == [cpu_kernels.depthwise_weight_gradient]


@pytest.mark.parametrize("groups", [1, 3])
def test_a_strided_pointwise_convolution_keeps_its_function_and_loses_its_stride(groups):
    conv, images = nn.Conv2d(3, 48, 1, stride=2, groups=groups), torch.rand(2, 3, 15, 16)
    expected = conv(images)
    for _ in range(2):
        cpu_layers.use_cpu_layers(conv)
    assert conv.stride == (1, 1)
    torch.testing.assert_close(conv(images), expected)


FRESH_PROCESS = """
import os, sys, torch
import raybat.data.sampling.augmentation, raybat.training.loop
from raybat.config import make_settings
from raybat.models.detector import new_detector

def detector(name, device):
    return new_detector(make_settings({"preset": "demo", "backbone": name})).place(torch.device(device))

torch.set_num_threads(1)
detector("test_efficientnet", "meta")
print("numba" in sys.modules, "NO_ALBUMENTATIONS_UPDATE" in os.environ, flush=True)
raybat.pixel_blur(*torch.rand(2, 1, 1, 4, 4), 3)
print(torch.get_num_threads(), flush=True)
for name in ("fastvit_t8", "mobileone_s0"):
    network = detector(name, "cpu")
    for _ in range(3):
        network(torch.rand(2, 3, 64, 64, requires_grad=True)).sum().backward()
"""


@pytest.fixture(scope="module")
def fresh_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("NO_ALBUMENTATIONS_UPDATE", raising=False)
        patch.setenv("OMP_NUM_THREADS", "2")
        return subprocess.run([sys.executable, "-c", FRESH_PROCESS], capture_output=True, text=True, cwd=ROOT)


def test_another_device_never_imports_the_cpu_layers_and_no_import_leaves_a_variable(fresh_process):
    assert fresh_process.stdout.split()[:2] == ["False", "False"], fresh_process.stderr


def test_the_first_kernel_leaves_the_number_of_threads_alone(fresh_process):
    assert fresh_process.stdout.split()[2] == "1", fresh_process.stderr


def test_backbones_with_strided_pointwise_convolutions_leave_the_heap_whole(fresh_process):
    """With torch's own layer, and AVX2, this ends in "double free or corruption"."""
    assert fresh_process.returncode == 0, fresh_process.stderr
