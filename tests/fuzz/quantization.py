"""Adds quantizing to a case, and products with quantized weights. Types of 4 bits are constant or virtual here."""

import ml_dtypes
import numpy as np
import torch

import frontend as fe
from frontend import DataType_t as Type
from frontend.ir.layout import ceil_div
from frontend.ir.sizes import is_fixed
from tests.fuzz.bounds import FP8, TORCH_TYPES, Bound, monotone
from tests.fuzz.case import Known
from tests.fuzz.products import MATRICES, multiplied
from tests.helpers import row_major

RANGES = {Type.INT8: (-128, 127), Type.UINT8: (0, 255), Type.INT4: (-8, 7), Type.UINT4: (0, 15)}
RANGES |= {Type.FP8_E4M3: (-448, 448), Type.FP8_E5M2: (-57344, 57344), Type.FP4_E2M1: (-6, 6)}


def codes_for(x, dtype):
    x = x.clamp(*RANGES[dtype])
    if dtype is Type.FP4_E2M1:
        return torch.from_numpy(x.float().numpy().astype(ml_dtypes.float4_e2m1fn).astype(np.float64))
    return Bound.around(x).rounded(dtype).value if dtype in TORCH_TYPES else x.double().round()


def there_and_back(case):
    """Scales are powers of two, so every step is exact."""
    x = case.operand(case.shape(), lambda known: any(map(is_fixed, known.shape)), exact=True, finite=True)
    if not (axes := [axis for axis, size in enumerate(x.shape) if is_fixed(size)]):
        return
    axis, dtype, block = case.pick(*axes), case.pick(*RANGES), case.pick(2, 3, 16, 32)
    arithmetic, _, bound = case.computing(x, is_floating=True)
    case.require(bound.value.numel())
    settings = {"block_size": [block], "axis": axis}
    attributes = fe.Block_scale_quantize_attributes(data_type=dtype, scale_data_type=Type.FP8_E8M0, **settings)
    codes, scale = case.graph.block_scale_quantize(x.tensor, attributes)
    parts = []
    for part in bound.value.split(block, axis):
        step = 2 ** (part.abs().amax(axis, True) / RANGES[dtype][1]).float().double().log2().ceil().clamp(min=-127)
        parts.append(codes_for(part / step, dtype) * step)
    y = case.graph.block_scale_dequantize(codes, scale, None, fe.Block_scale_dequantize_attributes(**settings))
    case.result(y, Bound.around(torch.cat(parts, axis)), arithmetic)


def weights(case):
    """A few rows times weights that are dequantized as a node of their own."""
    block, dtype, n = case.pick(8, 16, 32, 64, 96), case.pick(*RANGES), case.size(40)
    k, own = block * case.pick(1, 2, 4, 6, 20), case.pick(case.dtype, Type.HALF, Type.BFLOAT16)
    if dtype in TORCH_TYPES:
        codes = case.integers((n, k), dtype, layout=[row_major])
    else:
        values = codes_for(torch.from_numpy(case.numbers().integers(-8, 16, (n, k))).double(), dtype)
        held = {Type.INT4: Type.INT8, Type.UINT4: Type.UINT8, Type.FP4_E2M1: Type.FP8_E4M3}[dtype]
        codes = Known(case.graph.constant(values.float()).set_data_type(dtype), held, Bound.around(values))
    blocks = case.pick(n, n, 1), case.pick(k // block, k // block, 1)
    operands = [codes, *(case.integers(blocks, case.pick(own, None)) for _ in range(case.pick(1, 1, 2)))]
    arithmetic, _, *bounds = case.computing(*operands, is_floating=True)

    def formula(codes, scale, zero=None):
        scale, zero = (0 if x is None else x.repeat_interleave(k // blocks[1], 1) for x in (scale, zero))
        return ((codes - zero) * scale).T

    y = case.graph.block_scale_dequantize(*(each.tensor for each in operands)).set_data_type(own)
    w = case.add_result(y.mT.set_data_type(own), own, monotone(formula, *bounds).rounded(arithmetic).rounded(own))
    case.results.remove(w)  # so that it stays virtual
    x = case.integers((*case.pick((), (case.batch(1, 2),)), case.extent(16), k), own, layout=[row_major])
    multiplied(case, x.tensor @ w.tensor, torch.matmul, x, w)


def scaled_product(case):
    """Both operands are dequantized from FP8."""
    k, own = case.pick(48, 128, 256, 400), case.pick(Type.FLOAT, Type.HALF, Type.BFLOAT16)

    def operand(*rows):
        block = [case.pick(1, 1, 24, 128) if is_fixed(rows[-1]) else 1, case.pick(32, 128, 128, 256, k)]
        counts = (*rows[:-1], ceil_div(rows[-1], block[0]), ceil_div(k, block[1]))
        codes = case.integers((*rows, k), case.pick(*FP8), layout=MATRICES)
        scale = case.integers(case.pick(counts, counts, counts[-1:], (1,)), case.pick(Type.FLOAT, own))
        arithmetic, _, *bounds = case.computing(codes, scale, is_floating=True)

        def formula(codes, scale):
            row, column = (torch.arange(size) // each for size, each in zip(codes.shape[-2:], block, strict=True))
            whole = scale.expand(*codes.shape[:-2], ceil_div(len(row), block[0]), counts[-1])
            return codes * whole[..., row, :][..., column]

        attributes = fe.Block_scale_dequantize_attributes().set_block_size(block)
        y = case.graph.block_scale_dequantize(codes.tensor, scale.tensor, None, attributes).set_data_type(own)
        case.results.remove(
            known := case.add_result(y, own, monotone(formula, *bounds).rounded(arithmetic).rounded(own))
        )
        return known

    a, b = operand(*case.pick((), (case.batch(1, 2),)), case.extent(140)), operand(case.size(140))
    multiplied(case, a.tensor @ b.tensor.mT.set_data_type(own), lambda a, b: a @ b.mT, a, b)
