import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from raybat import pixel_blur
from raybat.kernels.blur import choice, operator
from raybat.kernels.blur.definition import pixel_blur_definition

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def inputs(shape, device="cpu", seed=0):
    torch.manual_seed(seed)
    images, grad = torch.rand(shape, device=device), torch.randn(shape, device=device)
    return images, 3 * torch.rand(shape[0], 1, *shape[2:], device=device), grad


def with_gradients(blur, images, inv_sigma, grad, size):
    leaves = [tensor.detach().requires_grad_() for tensor in (images, inv_sigma)]
    out = blur(*leaves, size)
    return out, *torch.autograd.grad(out, leaves, grad)


def assert_matches_definition(found, images, inv_sigma, grad, size):
    expected = with_gradients(pixel_blur_definition, images.double(), inv_sigma.double(), grad.double(), size)
    for ours, exact in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.double(), exact, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@given(st.integers(1, 15), st.integers(1, 2), st.integers(1, 4), st.integers(1, 20), st.integers(1, 50))
@example(radius=4, count=2, channels=4, taller=33, wider=47)  # the unrolled size, over several tiles
def test_any_size_matches_the_definition(device, radius, count, channels, taller, wider):
    tensors = inputs((count, channels, radius + taller, radius + wider), device)
    assert_matches_definition(with_gradients(pixel_blur, *tensors, 2 * radius + 1), *tensors, 2 * radius + 1)


@pytest.mark.parametrize("device", DEVICES)
def test_extreme_maps_are_a_box_filter_and_the_identity(device):
    images, inv_sigma, grad = inputs((1, 3, 20, 21), device)
    box = F.avg_pool2d(F.pad(images, [3] * 4, mode="reflect"), 7, 1)
    for value, expected in ((0.0, box), (1e6, images)):
        found = with_gradients(pixel_blur, images, torch.full_like(inv_sigma, value), grad, 7)
        torch.testing.assert_close(found[0], expected)
        assert found[1].isfinite().all() and not found[2].any()


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """CPU tensors go to Triton's kernels, which cannot launch on them."""
    monkeypatch.setattr(operator, "kernels_for", choice.gpu_kernels)
    for cached in (choice.gpu_kernels, choice.kernel_fault):
        cached.cache_clear()


def test_where_triton_fails_the_blur_falls_back_to_its_definition_and_says_so_once(as_on_a_gpu, caplog):
    @settings(max_examples=10)
    @given(st.integers(1, 5), st.integers(1, 3), st.integers(1, 9), st.integers(1, 9))
    def check(radius, channels, taller, wider):
        tensors = inputs((2, channels, radius + taller, radius + wider))
        tensors[1][..., 0, 0], tensors[1][..., 1, 1] = 0, 1e6
        assert_matches_definition(with_gradients(pixel_blur, *tensors, 2 * radius + 1), *tensors, 2 * radius + 1)

    check()
    assert caplog.text.count("The blur runs in plain torch") == 1


@pytest.mark.parametrize("device", DEVICES)
def test_the_devices_own_kernels_pass_the_probe_and_wrong_ones_do_not(device, monkeypatch):
    probe, state = choice.kernel_fault.__wrapped__, torch.get_rng_state()
    assert probe(device, torch.device(device)) == "" and torch.equal(state, torch.get_rng_state())
    monkeypatch.setattr(f"raybat.kernels.blur.{device}.map_gradient", lambda *arguments: None)
    assert "differ" in probe(device, torch.device(device))


def test_a_second_derivative_is_refused_and_not_wrong():
    images, inv_sigma, _ = inputs((1, 3, 8, 8))
    out = pixel_blur(images, inv_sigma.requires_grad_(), 3)
    (slope,) = torch.autograd.grad(out.sum(), inv_sigma, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        slope.sum().backward()


def test_nan_in_the_map_is_not_hidden():
    images, inv_sigma, _ = inputs((1, 1, 8, 8))
    inv_sigma[0, 0, 3, 4] = torch.nan
    assert pixel_blur(images, inv_sigma, 3).isnan().nonzero().tolist() == [[0, 0, 3, 4]]


@pytest.mark.parametrize("device", DEVICES)
def test_memory_layout_makes_no_difference(device):
    images, inv_sigma, _ = inputs((2, 3, 24, 36), device)
    expected = pixel_blur(images, inv_sigma, 5)
    assert torch.equal(pixel_blur(images.contiguous(memory_format=torch.channels_last), inv_sigma, 5), expected)
    torch.testing.assert_close(pixel_blur(images.mT, inv_sigma.mT, 5), expected.mT)


@pytest.mark.parametrize("device", DEVICES)
def test_it_is_a_well_formed_operator(device):
    images, inv_sigma, grad = inputs((2, 3, 9, 10), device)
    expected = with_gradients(pixel_blur, images, inv_sigma, grad, 5)
    checks = torch.library.opcheck(
        torch.ops.raybat.pixel_blur, (images.requires_grad_(), inv_sigma.requires_grad_(), 5)
    )
    assert set(checks.values()) == {"SUCCESS"}
    compiled = torch.compile(pixel_blur, fullgraph=True)
    torch.testing.assert_close(with_gradients(compiled, images, inv_sigma, grad, 5), expected)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(pixel_blur(images, inv_sigma, 5), expected[0])
        assert pixel_blur(images, inv_sigma.bfloat16(), 5).dtype == torch.float32


@pytest.mark.parametrize(
    ("shape", "map_shape", "size", "cause"),
    [
        ((1, 3, 8, 8), (1, 1, 8, 8), 4, "odd"),
        ((1, 3, 40, 40), (1, 1, 40, 40), 33, "3 to 31"),
        ((1, 3, 4, 40), (1, 1, 4, 40), 9, "too small"),
        ((1, 3, 8, 8), (1, 3, 8, 8), 3, "inv_sigma must have the shape"),
        ((3, 8, 8), (1, 8, 8), 3, "N, C, H, W"),
    ],
)
def test_bad_arguments_are_named(shape, map_shape, size, cause):
    with pytest.raises(ValueError, match=cause):
        pixel_blur(torch.rand(shape), torch.rand(map_shape), size)


def test_triton_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    done = subprocess.run([sys.executable, __file__], env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("capability", [75, 90])
@pytest.mark.parametrize("name", ["forward_kernel", "map_gradient_kernel", "image_gradient_kernel"])
def test_triton_kernels_compile(name, capability):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from raybat.kernels.blur import cuda

    kernel = getattr(cuda, name)
    signature = {arg: "i32" if arg in cuda._SIZES else "*fp32" for arg in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"enable_fp_fusion": True})
    assert f".target sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]


if __name__ == "__main__":  # Triton chooses its interpreter as it is imported, so this needs a process of its own
    from raybat.kernels.blur import cuda

    for shape, size in (((2, 2, 11, 37), 5), ((1, 1, 2, 2), 3), ((1, 1, 8, 9), 15)):
        images, inv_sigma, grad = inputs(shape)
        inv_sigma[..., 0, 0], inv_sigma[..., 1, 1] = 0, 1e6
        radius = size // 2
        out, slope, alone, for_images = torch.zeros(4, *shape)
        for_map = torch.zeros_like(inv_sigma)
        cuda.forward(images, inv_sigma, radius, out, slope)
        cuda.forward(images, inv_sigma, radius, alone, torch.empty(0))
        cuda.image_gradient(grad, inv_sigma, radius, for_images)
        cuda.map_gradient(grad, slope, inv_sigma, for_map)
        assert_matches_definition((out, for_images, for_map), images, inv_sigma, grad, size)
        assert torch.equal(alone, out)
