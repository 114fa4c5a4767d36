"""Faster CPU forms of the layers of the EfficientNet family. They keep timm's weights, names and results.

Each falls back to timm's own layer under autocast, and while a graph is compiled or exported.
"""

import math
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from raybat.kernels import cpu_kernels as kernels
from raybat.kernels.simd import run

# Without gradients, a block takes as many images at a time as keep its widest tensor within this, and so in cache.
PIECE_BYTES = 12 * 2**20


def _applies(x: Tensor) -> bool:
    eager = not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
    return eager and x.is_cpu and x.dtype == torch.float32


def _nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()  # no copy for a channels-last tensor


def _nchw(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


class _TrainingNorm(torch.autograd.Function):
    """Batch norm and SiLU as one kernel each way. Only the input is kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, layer: BatchNormAct2d) -> Tensor:
        ctx.silu = isinstance(layer.act, nn.SiLU)
        found, out = x.new_empty(4, len(weight)), torch.empty_like(x, memory_format=torch.channels_last)
        run(kernels.batch_norm, _nhwc(x), weight, bias, layer.eps, ctx.silu, found, _nhwc(out))
        if layer.track_running_stats:
            count = x.numel() // len(weight)
            layer.num_batches_tracked += 1
            layer.running_mean.lerp_(found[0], layer.momentum)
            layer.running_var.lerp_(found[1] * (count / (count - 1)), layer.momentum)
        ctx.save_for_backward(x, found, bias)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, found, bias = ctx.saved_tensors
        x = _nhwc(x)
        of, out = x.new_empty(2, len(bias)), torch.empty_like(x)
        run(kernels.batch_norm_gradients, _nhwc(grad), x, found, bias, ctx.silu, of, out)
        return _nchw(out), of[0], of[1], None


class _Norm(BatchNormAct2d):
    owns_input = False  # no other layer reads it, so without gradients it may be overwritten

    def forward(self, x: Tensor) -> Tensor:
        if _applies(x) and self.training:
            return _TrainingNorm.apply(x, self.weight, self.bias, self)
        if not _applies(x) or torch.is_grad_enabled():
            return super().forward(x)
        x = _nhwc(x)
        out, silu = x if self.owns_input else torch.empty_like(x), isinstance(self.act, nn.SiLU)
        run(kernels.normalise, x, self.weight, self.bias, self.eps, silu, self.running_mean, self.running_var, out)
        return _nchw(out)


class _DepthwiseWeight(torch.autograd.Function):
    """The weight's gradient, which oneDNN computes slowly. Its output only stands in for the convolution's.

    It is a node of its own, so that autograd skips it when an adversary asks for the input's gradient alone.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x)
        ctx.size, ctx.stride = weight.shape[2:], stride
        return x.new_empty(()).expand(*x.shape[:2], *((side - 1) // stride + 1 for side in x.shape[2:]))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        sums = x.new_zeros(torch.get_num_threads(), *ctx.size, x.shape[1])
        run(kernels.depthwise_weight_gradient, _nhwc(grad), _nhwc(x), ctx.stride, sums)
        return sums.sum(0).permute(2, 0, 1)[:, None], None, None


class _DepthwiseInput(torch.autograd.Function):
    """The convolution, and its input's gradient. `stand_in` takes the output's gradient on to the weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stand_in: Tensor, weight: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, weight.shape[2] // 2, 1, len(weight)  # stride, padding, dilation, groups
        return F.conv2d(x, weight, None, *ctx.geometry)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weight = ctx.saved_tensors
        stride, padding, _, channels = ctx.geometry
        if stride == 1:  # the forward kernel is the faster
            return F.conv2d(grad, weight.flip(2, 3), None, *ctx.geometry), grad, None, None
        geometry = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], channels
        x_grad = torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, [True, False, False])[0]
        return x_grad, grad, None, None


class _Depthwise(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        if not (_applies(x) and torch.is_grad_enabled()):
            return super().forward(x)
        stand_in = _DepthwiseWeight.apply(self.weight, x.detach(), self.stride[0])
        return _DepthwiseInput.apply(x, stand_in, self.weight.detach(), self.stride[0])


class _Pointwise(nn.Conv2d):
    """On one thread and under 16 images, torch passes oneDNN over for a slow product. So rows pose as images."""

    def forward(self, x: Tensor) -> Tensor:
        if not _applies(x) or len(x) >= 16 or torch.get_num_threads() > 1:
            return super().forward(x)
        rows = super().forward(_nchw(_nhwc(x).flatten(0, 1)[:, None]))
        return _nchw(_nhwc(rows).view(len(x), *x.shape[2:], self.out_channels))


def _skip_pixels(steps: tuple[int, ...], conv: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][..., :: steps[0], :: steps[1]]


def _unstride(conv: nn.Conv2d) -> None:
    """With AVX2, torch's channels-last backward pass of a strided 1×1 convolution can write outside its buffer.

    Skipping pixels first, and then convolving with no stride, is the same function.
    """
    conv.register_forward_pre_hook(partial(_skip_pixels, conv.stride))
    conv.stride = (1, 1)


def _plane_sums(x: Tensor, factor: Tensor) -> Tensor:
    sums = x.new_zeros(x.shape[:2])
    run(kernels.plane_sums, _nhwc(x), _nhwc(factor), sums)
    return sums


def _excite(x: Tensor, down: Tensor, down_bias: Tensor, up: Tensor, up_bias: Tensor) -> tuple[Tensor, ...]:
    """Each stage from the planes' means to the gate, all [N, channels]."""
    means = _plane_sums(x, x[:0]).div_(x.shape[2] * x.shape[3])
    narrow = F.linear(means, down, down_bias)
    hidden = F.silu(narrow)
    return means, narrow, hidden, F.linear(hidden, up, up_bias).sigmoid_()


class _Excitation(torch.autograd.Function):
    """Squeeze-excite with SiLU and a sigmoid. On the way back torch writes three whole tensors, and this one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, down_bias: Tensor, up: Tensor, up_bias: Tensor) -> Tensor:
        stages = _excite(x, down, down_bias, up, up_bias)
        ctx.save_for_backward(x, down, up, *stages)
        return x * stages[-1][..., None, None]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, down, up, means, narrow, hidden, gate = ctx.saved_tensors
        wide_grad = torch.ops.aten.sigmoid_backward(_plane_sums(grad, x), gate)
        narrow_grad = torch.ops.aten.silu_backward(wide_grad @ up, narrow)
        spread = (narrow_grad @ down).div_(x.shape[2] * x.shape[3])
        x_grad = torch.addcmul(spread[:, None, None], _nhwc(grad), gate[:, None, None])
        return _nchw(x_grad), narrow_grad.T @ means, narrow_grad.sum(0), wide_grad.T @ hidden, wide_grad.sum(0)


class _SqueezeExcite(nn.Module):
    owns_input = False

    def forward(self: Any, x: Tensor) -> Tensor:
        if not _applies(x):
            return super().forward(x)
        down, up = self.conv_reduce, self.conv_expand
        weights = down.weight.flatten(1), down.bias, up.weight.flatten(1), up.bias
        if self.owns_input and not torch.is_grad_enabled():
            return x.mul_(_excite(x, *weights)[-1][..., None, None])
        return _Excitation.apply(x, *weights)


class _BlockInPieces(nn.Module):
    def forward(self: Any, x: Tensor) -> Tensor:
        whole = super().forward
        if not _applies(x) or self.training or torch.is_grad_enabled():
            return whole(x)
        pieces = x.chunk(math.ceil(4 * self.conv_dw.in_channels * x[:, 0].numel() / PIECE_BYTES) or 1)
        return torch.cat([whole(piece) for piece in pieces]) if len(pieces) > 1 else whole(x)


def _is_plain_depthwise(conv: nn.Conv2d) -> bool:
    size, stride = conv.kernel_size[0], conv.stride[0]
    geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.padding_mode)
    square = geometry == ((size,) * 2, (stride,) * 2, (size // 2,) * 2, (1, 1), "zeros")
    usual = size in kernels.DEPTHWISE_SIZES and stride in kernels.DEPTHWISE_STRIDES and conv.bias is None
    return square and usual and conv.groups == conv.in_channels == conv.out_channels


def _is_plain_norm(norm: BatchNormAct2d) -> bool:
    usual = norm.affine and norm.track_running_stats and norm.momentum is not None
    return usual and type(norm.drop) is nn.Identity and type(norm.act) in (nn.SiLU, nn.Identity)


def _is_timms(module: nn.Module, *names: str) -> bool:
    """timm does not export the classes of these blocks, so they are known by name."""
    return type(module).__module__.startswith("timm.") and type(module).__name__ in names


def _is_plain_excitation(module: Any) -> bool:
    parts = [type(getattr(module, name, None)) for name in ("act1", "gate")]
    return _is_timms(module, "SqueezeExcite") and hasattr(module, "conv_reduce") and parts == [nn.SiLU, nn.Sigmoid]


def _is_plain_block(module: Any) -> bool:
    is_block = _is_timms(module, "InvertedResidual", "DepthwiseSeparableConv")
    return is_block and isinstance(getattr(module, "conv_dw", None), nn.Conv2d)


@cache
def _in_front_of(faster: type, timms: type) -> type:
    return type(faster.__name__, (faster, timms), {"__module__": __name__})


def use_cpu_layers(network: nn.Module) -> None:
    """Swap, in place, each layer that has a faster or a safer form."""
    if not torch.backends.mkldnn.is_available():
        return
    module: Any
    for module in network.modules():
        pointwise = isinstance(module, nn.Conv2d) and (module.kernel_size, module.padding) == ((1, 1), (0, 0))
        if pointwise and module.stride != (1, 1):
            _unstride(module)
        if type(module) is BatchNormAct2d and _is_plain_norm(module):
            module.__class__ = _Norm
        elif type(module) is nn.Conv2d and _is_plain_depthwise(module):
            module.__class__ = _Depthwise
        elif type(module) is nn.Conv2d and pointwise and module.groups == 1:
            module.__class__ = _Pointwise
        elif _is_plain_excitation(module):
            module.__class__ = _in_front_of(_SqueezeExcite, module.__class__)
        elif _is_plain_block(module):
            module.__class__ = _in_front_of(_BlockInPieces, module.__class__)
            for layer in module.children():
                layer.owns_input = True
