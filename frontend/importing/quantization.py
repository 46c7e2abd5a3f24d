"""The operators that quantizers write."""

from math import prod
from typing import Any

import numpy as np

from frontend.api.graph import Graph
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.enums import ReductionMode_t as Mode
from frontend.errors import FrontendError, GraphNotSupportedError, bad_shape
from frontend.ir.dtypes import SIXTEEN_BIT, TYPES, promote
from frontend.ir.layout import ceil_div, resized
from frontend.passes.fuse.expansions import MAX_ROWS

from .dtypes import FLOAT32, INT32, UINT8, DType, held_as, integer_range
from .layers import matmul, matrices
from .model_tensor import ModelTensor
from .operators import operator
from .quantized import Dequantized, Quantized, integer_matmul, nonzero
from .statistics import reduced


@operator("QuantizeLinear")
def quantize(
    x: ModelTensor,
    scale: ModelTensor,
    zero: ModelTensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,
) -> ModelTensor:
    dtype = np.dtype(output_dtype) if output_dtype is not None else zero.dtype if zero else UINT8
    held, is_integer = held_as(dtype), dtype.kind in "iu"
    if not (saturate or is_integer):
        raise GraphNotSupportedError("saturate=0 is not supported")
    y = x.held_in(DataType_t.FLOAT) / _spread(scale, x, axis, block_size)
    if (precision := scale.dtype if precision is None else np.dtype(precision)).itemsize == 2:
        y = y.held_in(held_as(precision))
    y = y.map("round") if is_integer else y
    y = y + _spread(zero, x, axis, block_size) if (zero := nonzero(zero)) else y
    if is_integer and dtype.itemsize > 1:  # Narrowing saturates only at the ends of the type that holds it.
        y = y.map("max", integer_range(dtype)[0]).map("min", integer_range(dtype)[-1])
    return y.held_in(held).retyped(dtype)


@operator("DequantizeLinear")
def dequantize(
    x: ModelTensor,
    scale: ModelTensor,
    zero: ModelTensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> ModelTensor:
    dtype, zero = scale.dtype if output_dtype is None else np.dtype(output_dtype), nonzero(zero)

    def parts() -> Quantized:
        return Quantized(x, _spread(scale, x, axis, block_size), zero and _spread(zero, x, axis, block_size))

    def computed() -> ModelTensor:
        return _dequantized(parts()).retyped(dtype).rounded()

    y = x.scope.once(("dequantized", axis, block_size), dtype, computed, x, scale, *filter(None, [zero]))
    if not block_size:
        x.scope.notes(Dequantized)[y] = parts()
    return y


@operator("DynamicQuantizeLinear")
def quantize_dynamically(x: ModelTensor) -> list[ModelTensor]:
    low, high = (reduced(x, Mode[end], range(x.rank)).reshaped(()).map(end.lower(), 0) for end in ("MIN", "MAX"))
    scale = (high > low).select((high - low) / 255, 1).retyped(FLOAT32).widened()
    zero = (low.map("neg") / scale).held_in(DataType_t.UINT8).retyped(UINT8)
    return [quantize(x, scale, zero), scale, zero]


@operator("MatMulInteger")
def matmul_integer(
    a: ModelTensor, b: ModelTensor, a_zero: ModelTensor | None = None, b_zero: ModelTensor | None = None
) -> ModelTensor:
    if any(x.dtype not in (np.int8, np.uint8) for x in (a, b)):
        raise FrontendError(f"it multiplies int8 and uint8, not {a.dtype.name} and {b.dtype.name}")
    left, right, shape = matrices(a, b)
    if not (a.size and b.size):
        return a.scope.filled(shape, 0, INT32)
    a_zero = a_zero.reshaped([a_zero.size, 1]) if a_zero and a_zero.rank == 1 else a_zero
    for x, zero, axis in ((left, a_zero, -1), (right, b_zero, -2)):
        if zero and (1, 1, *zero.shape)[axis] != 1:
            raise bad_shape(f"a zero point of {zero.shape} varies along the summed axis of {x.shape}")
    return integer_matmul(left, right, nonzero(a_zero), nonzero(b_zero)).reshaped(shape)


@operator("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: ModelTensor,
    b: ModelTensor,
    scales: ModelTensor,
    zeros: ModelTensor | None = None,
    groups: ModelTensor | None = None,
    bias: ModelTensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> ModelTensor:
    """For a few 16-bit rows, constant weights stay quantized. Otherwise they are expanded once, to A's type.

    `accuracy_level` only permits less accuracy than that type has.
    """
    if bits not in (2, 4, 8) or groups or weight_prepacked:
        raise GraphNotSupportedError("g_idx, weight_prepacked and other widths than 2, 4 or 8 bits are not supported")
    blocks = ceil_div(K, block_size)
    if b.dtype != UINT8 or b.size * 8 != N * blocks * block_size * bits or scales.size != N * blocks:
        raise bad_shape(f"B {b.shape} and the scales {scales.shape} are not {N} rows of {blocks} block(s), in uint8")

    def zero() -> ModelTensor:
        if not zeros:
            return a.scope.constant(np.int32(2 ** (bits - 1)))
        rows = zeros.reshaped([N, zeros.size // N])
        return rows if rows.is_floating else _unpacked(rows, bits).sliced(1, 0, blocks).held_in(DataType_t.UINT8)

    def codes() -> ModelTensor:
        return _unpacked(b.reshaped([N, b.size // N]), bits).held_in(DataType_t.UINT8)

    def weights() -> ModelTensor:
        parts = (
            each.reshaped([N, blocks, each.size // (N * blocks)]) if each.rank else each
            for each in (codes(), scales, zero())
        )
        rows = _dequantized(Quantized(*parts)).retyped(a.dtype).stored()
        return rows.reshaped([N, blocks * block_size]).sliced(1, 0, K)

    label, held = (K, N, bits, block_size), a.scope.stored_as(a.dtype)
    may_stream = held in SIXTEEN_BIT and bits > 2 and blocks * block_size == K and a.inputs and not b.inputs
    if may_stream and a.rank > 1 and a.shape[-1] == K and 0 < prod(a.shape[:-1]) <= MAX_ROWS:

        def declare(graph: Graph, a: Tensor, codes: Tensor, *scaling: Any) -> Tensor:
            codes.set_data_type(DataType_t.UINT4 if bits == 4 else DataType_t.UINT8)
            return a @ graph.block_scale_dequantize(codes, *scaling).set_data_type(held).mT

        y = a.stored().through(
            declare, a.scope.once(("codes", *label), UINT8, codes, b), scales.reshaped([N, blocks]), zero()
        )
    else:
        rows = a.scope.once(("unpacked", *label), a.dtype, weights, b, scales, *filter(None, [zeros]))
        y = matmul(a, rows.transposed([1, 0]))
    return y + bias.reshaped([N]) if bias else y


def _dequantized(x: Quantized) -> ModelTensor:
    values = x.values.held_in(TYPES[promote([x.values.held])].arithmetic)
    return x.scale.held_in(DataType_t.FLOAT) * (values - x.zero if x.zero else values)


def _unpacked(rows: ModelTensor, bits: int) -> ModelTensor:
    """The numbers in each row of bytes. A byte's first number is in its lowest bits."""
    shifts = rows.scope.constant(np.arange(0, 8, bits, dtype=np.int32))
    numbers = rows.reshaped([*rows.shape, 1]).map("shift_right", shifts).map("bitwise_and", 2**bits - 1)
    return numbers.reshaped([rows.shape[0], prod(numbers.shape[1:])])


def _spread(parameter: ModelTensor, x: ModelTensor, axis: int, block_size: int) -> ModelTensor:
    """A scale or a zero point, in a shape that broadcasts to x."""
    if parameter.size == 1 and not block_size:
        return parameter.reshaped(())
    size = x.shape[axis := x.axis(axis)]
    shape = resized(x.shape, axis, ceil_div(size, block_size)) if block_size > 0 else (size,)
    if parameter.shape != shape:
        raise bad_shape(f"a scale or a zero point is {parameter.shape}, but must be {shape} for {x.shape}")
    if block_size > 0:
        return parameter.taken(x.scope.arange(size) / block_size, axis)
    return parameter.reshaped(resized((1,) * x.rank, axis, size))
