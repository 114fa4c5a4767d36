"""A vector of float32 lanes for Numba kernels, and the threads that run them.

LLVM vectorises a loop only when its inner loops have fixed lengths, so plain Numba would compile again for every
kernel size. With an explicit vector type one compiled kernel keeps its sums in registers for any size. LLVM splits
the vector to fit the machine (AVX-512, AVX2, NEON).
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(ir.IntType(32), LANES)
_FAST = ("contract", "arcp")  # fused multiply-adds, but NaN still propagates, so divergence shows

kernel = numba.njit(parallel=True, cache=True, nogil=True, error_model="numpy")
inline = numba.njit(forceinline=True, error_model="numpy")


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="float32x16")


vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def _spread(builder: Any, scalar: Any, kind: Any) -> Any:
    first = builder.insert_element(kind(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTS([0] * LANES))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return value if kind == vector else _spread(builder, context.cast(builder, value, kind, types.float32), _FLOATS)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), _FLOATS.as_pointer())


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed(
        "<", _INTS(list(range(LANES))), _spread(builder, builder.trunc(count, _INTS.element), _INTS)
    )


def _call(builder: Any, name: str, returns: Any, args: list[Any]) -> Any:
    kind = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """The value in every lane."""
    return vector(value), lambda context, builder, signature, args: _as_vector(context, builder, args[0], value)


def _if_whole(builder: Any, count: Any) -> Any:
    """Masked loads and stores are several times slower than whole ones, so only a row's tail takes them."""
    return builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True)


@intrinsic
def load(_: Any, array: Any, offset: Any, count: Any) -> Any:
    """Up to LANES values from a flat offset in a contiguous array. Lanes past `count` are zero and not read."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, result = _address(context, builder, signature, args), cgutils.alloca_once(builder, _FLOATS)
        with _if_whole(builder, args[2]) as (whole, tail):
            with whole:
                builder.store(builder.load(address, align=4), result)
            with tail:
                operands = [address, _INTS.element(4), _first_lanes(builder, args[2]), _FLOATS([0.0] * LANES)]
                builder.store(_call(builder, f"llvm.masked.load.v{LANES}f32.p0", _FLOATS, operands), result)
        return builder.load(result)

    return vector(array, types.intp, types.intp), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, count: Any, value: Any) -> Any:
    """Write the first `count` lanes at a flat offset."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args)
        with _if_whole(builder, args[2]) as (whole, tail):
            with whole:
                builder.store(args[3], address, align=4)
            with tail:
                operands = [args[3], address, _INTS.element(4), _first_lanes(builder, args[2])]
                _call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), operands)
        return context.get_dummy_value()

    return types.void(array, types.intp, types.intp, vector), emit


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Ask for a cache line ahead of a walk that the processor cannot guess. The offset may lie past the end."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        read, keep, data = (_INTS.element(flag) for flag in (0, 2, 1))
        _call(
            builder, "llvm.prefetch.p0", ir.VoidType(), [_address(context, builder, signature, args), read, keep, data]
        )
        return context.get_dummy_value()

    return types.void(array, types.intp), emit


@intrinsic
def where_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Lane by lane, `then if left < right else otherwise`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, yes, no = (_as_vector(context, builder, *pair) for pair in zip(args, signature.args, strict=True))
        return builder.select(builder.fcmp_ordered("<", a, b), yes, no)

    return vector(left, right, then, otherwise), emit


@intrinsic
def _low_bits_as_exponent(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(args[0], _INTS), _INTS([23] * LANES)), _FLOATS)

    return vector(vector), emit


def _define(operation: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            a, b = (_as_vector(context, builder, *pair) for pair in zip(args, signature.args, strict=True))
            return getattr(builder, instruction)(a, b, flags=_FAST)

        return vector(left, right), emit

    @overload(operation, jit_options={"forceinline": True})
    def typed(left, right):  # type: ignore[no-untyped-def]  # Numba wants the same signature as the lambda's
        return (lambda left, right: apply(left, right)) if vector in (left, right) else None


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define(getattr(operator, _name), _instruction)
    _define(getattr(operator, f"i{_name}"), _instruction)

_ROUND = 1.5 * 2**23 + 127  # adding this leaves round(x) + 127, a float's biased exponent, in the low bits
# The polynomial with the least relative error to 2^r within ±1/2, which is 1e-7.
_C1, _C2, _C3, _C4, _C5 = 0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272
LOG2_E = 1 / math.log(2)


@inline
def exp2(x: Any) -> Any:
    """2^x to float32 precision, with x held within ±100. Numba's own is one scalar call for each lane."""
    x = where_less(x, -100.0, -100.0, x)
    x = where_less(100.0, x, 100.0, x)
    shifted = x + _ROUND
    r = x - (shifted - _ROUND)
    return (1 + r * (_C1 + r * (_C2 + r * (_C3 + r * (_C4 + r * _C5))))) * _low_bits_as_exponent(shifted)


def run(compiled: Callable[..., None], *args: Any) -> None:
    """Call a kernel on as many threads as torch may use. The kernel gets that number first, and tensors as arrays."""
    allowed = torch.get_num_threads()
    threads = min(allowed, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    if torch.get_num_threads() != allowed:  # Numba's first call resets the OpenMP pool that it shares with torch
        torch.set_num_threads(allowed)
    compiled(threads, *(arg.detach().numpy() if isinstance(arg, torch.Tensor) else arg for arg in args))


@inline
def share(thread: int, threads: int, total: int) -> range:
    """One thread's part of `range(total)`."""
    return range(np.intp(thread) * total // threads, (np.intp(thread) + 1) * total // threads)
