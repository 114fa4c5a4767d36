"""`pixel_blur` as a registered torch operator, so that autograd, autocast and `torch.compile` all know it."""

from typing import Any

import torch
from torch import Tensor

from raybat.config import MAX_KERNEL_SIZE
from raybat.kernels.blur.choice import kernels_for
from raybat.kernels.blur.definition import pixel_blur_definition

_FUSED_DEVICES = ("cpu", "cuda")


def pixel_blur(images: Tensor, inv_sigma: Tensor, kernel_size: int) -> Tensor:
    """Blur each pixel with a Gaussian of its own. Differentiable, once, in both tensors.

    Args:
        images: [N, C, H, W], floating point, in any memory layout. H and W must exceed `kernel_size // 2`.
        inv_sigma: [N, 1, H, W], one over sigma in pixels. 0 is a box filter, and a huge value is the identity.
        kernel_size: odd, from 3 to 31. The border is reflected.

    Returns:
        A tensor of the shape and type of `images`. The sums are in float32, even under autocast. Float64 input,
        and devices other than the CPU and CUDA, take the slow definition in plain torch. So does a GPU for which
        Triton cannot build the kernel, with a warning.
    """
    _check(images, inv_sigma, kernel_size)
    if images.dtype == torch.float64 or images.device.type not in _FUSED_DEVICES:
        return pixel_blur_definition(images, inv_sigma.to(images.dtype), kernel_size)
    with_slope = inv_sigma.requires_grad and torch.is_grad_enabled()
    return _blur(images.float(), inv_sigma.float(), kernel_size, with_slope)[0].to(images.dtype)


def _check(images: Tensor, inv_sigma: Tensor, kernel_size: int) -> None:
    if not isinstance(kernel_size, int) or kernel_size % 2 == 0 or not 3 <= kernel_size <= MAX_KERNEL_SIZE:
        raise ValueError(f"kernel_size must be an odd whole number from 3 to {MAX_KERNEL_SIZE}, not {kernel_size!r}")
    if images.ndim != 4 or images.shape[1] == 0 or not images.is_floating_point():
        raise ValueError(f"images must be floating point [N, C, H, W], not {images.dtype} {list(images.shape)}")
    count, _, height, width = images.shape
    if inv_sigma.shape != (count, 1, height, width):
        raise ValueError(f"inv_sigma must have the shape {[count, 1, height, width]}, not {list(inv_sigma.shape)}")
    if inv_sigma.device != images.device:
        raise ValueError(f"inv_sigma is on {inv_sigma.device} and images are on {images.device}")
    if min(height, width) <= kernel_size // 2:
        raise ValueError(
            f"images of {height}×{width} are too small for kernel_size {kernel_size}: "
            f"both sides must exceed its radius, {kernel_size // 2}"
        )


def _kernels(kernel_size: int, inv_sigma: Tensor, *tensors: Tensor) -> Any:
    # The kernels index raw memory, and torch.ops.raybat can be called without pixel_blur.
    for tensor in tensors:
        _check(tensor, inv_sigma, kernel_size)
    if any(tensor.dtype != torch.float32 for tensor in (inv_sigma, *tensors)) or tensors[0].shape != tensors[-1].shape:
        raise ValueError("the blur kernels take float32 tensors of matching shapes")
    return kernels_for(inv_sigma.device)


def _outputs(images: Tensor, inv_sigma: Tensor, kernel_size: int, with_slope: bool = True) -> tuple[Tensor, Tensor]:
    return images.new_empty(images.shape), images.new_empty(images.shape if with_slope else (0, *images.shape[1:]))


@torch.library.custom_op("raybat::pixel_blur", mutates_args=(), device_types=_FUSED_DEVICES)
def _blur(images: Tensor, inv_sigma: Tensor, kernel_size: int, with_slope: bool = True) -> tuple[Tensor, Tensor]:
    """The blurred images, and their derivative for the map over the map, which spares the backward pass its taps."""
    kernels, outputs = _kernels(kernel_size, inv_sigma, images), _outputs(images, inv_sigma, kernel_size, with_slope)
    kernels.forward(images.contiguous(), inv_sigma.contiguous(), kernel_size // 2, *outputs)
    return outputs


@torch.library.custom_op("raybat::pixel_blur_map_gradient", mutates_args=(), device_types=_FUSED_DEVICES)
def _map_gradient(grad: Tensor, slope: Tensor, inv_sigma: Tensor, kernel_size: int) -> Tensor:
    kernels, out = _kernels(kernel_size, inv_sigma, grad, slope), inv_sigma.new_empty(inv_sigma.shape)
    kernels.map_gradient(grad.contiguous(), slope.contiguous(), inv_sigma.contiguous(), out)
    return out


@torch.library.custom_op("raybat::pixel_blur_image_gradient", mutates_args=(), device_types=_FUSED_DEVICES)
def _image_gradient(grad: Tensor, inv_sigma: Tensor, kernel_size: int) -> Tensor:
    kernels, out = _kernels(kernel_size, inv_sigma, grad), grad.new_zeros(grad.shape)
    kernels.image_gradient(grad.contiguous(), inv_sigma.contiguous(), kernel_size // 2, out)
    return out


_blur.register_fake(_outputs)
_map_gradient.register_fake(lambda grad, slope, inv_sigma, kernel_size: inv_sigma.new_empty(inv_sigma.shape))
_image_gradient.register_fake(lambda grad, inv_sigma, kernel_size: grad.new_empty(grad.shape))


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, int, bool], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[1], output[1])
    ctx.kernel_size = inputs[2]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    inv_sigma, slope = ctx.saved_tensors
    for_images, for_map = (needed and grad is not None for needed in ctx.needs_input_grad[:2])
    return (
        _image_gradient(grad, inv_sigma, ctx.kernel_size) if for_images else None,
        _map_gradient(grad, slope, inv_sigma, ctx.kernel_size) if for_map else None,
        None,
        None,
    )


_blur.register_autograd(_backward, setup_context=_save)
