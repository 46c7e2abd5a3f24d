"""The table of ATen operators that have a translation. Each is a function of its operator's arguments.

A function also gets those of these keywords that it takes: `scope`, `repeats`, `conv_tf32`, and for its result,
`shape`, `dtype` and `is_cpu`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, count
from math import prod
from typing import Any

import numpy as np
import torch

from frontend.enums import DataType_t
from frontend.errors import GraphNotSupportedError
from frontend.importing import layers, shapes, statistics
from frontend.importing.model_tensor import ModelTensor, Scope, concatenated
from frontend.ir.dtypes import Array
from frontend.ir.layout import Dims
from frontend.ir.sizes import Size, is_fixed, mapped

from . import (
    adaptive_pooling,
    attention,
    dropout,
    experts,
    flex_translation,
    float8,
    indexing,
    masked_scatter,
    norms,
    pointwise,
    reductions,
    searching,
    strided_views,
    windows,
    written_translation,
)
from .pointwise import converted, numpy_type, promoted

MAX_FOLDED = 2**16  # elements; kernels compute a larger constant, so that no plan holds a copy


def _reshape(x: ModelTensor, *ignored: Any, shape: Dims) -> ModelTensor:
    return x.reshaped(shape)


def _transpose(x: ModelTensor, first: int = 0, second: int = -1) -> ModelTensor:
    swaps = {x.axis(first): second, x.axis(second): first} if x.rank else {}
    return x.transposed(swaps.get(axis, axis) for axis in range(x.rank))


def _slice(
    x: ModelTensor, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> ModelTensor:
    return x.sliced(x.axis(axis), start, end, step)


def _split(x: ModelTensor, sizes: int | Sequence[int], axis: int = 0) -> list[ModelTensor]:
    if not isinstance(sizes, Sequence):
        sizes = [sizes] * next(parts for parts in count(1) if parts * sizes >= x.shape[axis])
    ends = list(accumulate(sizes))
    return [_slice(x, axis, start, end) for start, end in zip([0, *ends], ends, strict=False)]


def _select(x: ModelTensor, axis: int, index: int) -> ModelTensor:
    axis = x.axis(axis)
    return x.sliced(axis, index, index + 1 or None).reshaped(x.shape[:axis] + x.shape[axis + 1 :])


def _cat(parts: Sequence[ModelTensor], axis: int = 0, *, dtype: torch.dtype) -> ModelTensor:
    return concatenated([converted(part, dtype=dtype) for part in parts], parts[0].axis(axis))


def _pad(x: ModelTensor, widths: Sequence[int], value: float = 0) -> ModelTensor:
    axes = range(-1, -1 - len(widths) // 2, -1)
    return shapes.pad(x, [*widths[::2], *widths[1::2]], None, axes, value=value) if widths else x


def _repeat(x: ModelTensor, counts: Sequence[int], *, shape: Dims) -> ModelTensor:
    sizes = (1,) * (len(counts) - x.rank) + x.shape
    for axis, times in enumerate(counts):
        before, after = (prod(shape[:axis]), prod(sizes[axis:]))
        x = x if times == 1 else x.reshaped([before, 1, after]).expanded((before, times, after))
    return x.reshaped(shape)


def _addmm(
    bias: ModelTensor, a: ModelTensor, b: ModelTensor, *, beta: float = 1, alpha: float = 1, shape: Dims
) -> ModelTensor:
    """As in BLAS, an operand whose factor is 0 is not read, so its NaNs do not reach the result."""
    if alpha == 0:
        return (bias * beta if beta else bias.lift(0)).expanded(shape)
    product = layers.matmul(a, b) if alpha == 1 else layers.matmul(a, b) * alpha
    return product + (bias if beta == 1 else bias * beta) if beta else product


def _softmax(method: str, x: ModelTensor, axis: int, half_to_float: bool) -> ModelTensor:
    return statistics.softmax(method, x, axis)


def _full(*arguments: Any, scope: Scope, dtype: torch.dtype, **placement: Any) -> ModelTensor:
    """The last argument is the value. PyTorch's own factory converts it, and refuses one that does not fit."""
    if isinstance(arguments[-1], Size) and dtype in (torch.int64, torch.float32, torch.float64):
        return converted(scope.integer(arguments[-1]), dtype=dtype)
    arguments = mapped(int, arguments[-1:])
    return scope.constant(_to_numpy(torch.full((), arguments[-1], dtype=dtype, device="cpu")))


def _filled_with(value: int, *ignored: Any, scope: Scope, dtype: torch.dtype, **placement: Any) -> ModelTensor:
    return scope.filled((), value, numpy_type(dtype))


def _arange(*bounds: Any, scope: Scope, shape: Dims, dtype: torch.dtype, **placement: Any) -> ModelTensor:
    if any(isinstance(bound, float) for bound in bounds) or (is_fixed(*bounds) and shape[0] <= MAX_FOLDED):
        return scope.constant(_to_numpy(torch.arange(*mapped(int, bounds), dtype=dtype, device="cpu")))
    if is_fixed(*shape) and shape[0] >= 2**31:
        raise GraphNotSupportedError("it has too many elements to count in 32 bits")
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return converted(scope.arange(shape[0]).held_in(DataType_t.INT64) * step + start, dtype=dtype)


def _linspace(start: Any, end: Any, count: int, *, scope: Scope, dtype: torch.dtype, **placement: Any) -> ModelTensor:
    """As in PyTorch, the second half counts back from the end, so that both ends are exact."""
    if not dtype.is_floating_point or isinstance(start, ModelTensor) or isinstance(end, ModelTensor):
        raise GraphNotSupportedError("its ends are tensors, or it gives integers, which PyTorch's devices round apart")
    if (is_fixed(start, end, count) and count <= MAX_FOLDED) or count == 1:
        return scope.constant(_to_numpy(torch.linspace(*mapped(int, (start, end, count)), dtype=dtype, device="cpu")))
    indexing.require_countable(count)
    positions = scope.arange(count)
    ahead, first, last, steps = promoted(torch.promote_types(dtype, torch.float32), positions, start, end, count - 1)
    step = (last - first) / steps
    return (positions < count // 2).select(first + step * ahead, last - step * (steps - ahead))


def _to_numpy(x: torch.Tensor) -> Array:
    return np.array(x.tolist(), numpy_type(x.dtype))


def _same(x: ModelTensor, *ignored: Any, **options: Any) -> ModelTensor:
    return x


RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze")
VIEWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(["alias", "detach", "expand"], _same),
    **dict.fromkeys(["t", "transpose"], _transpose),
    **dict.fromkeys(["split", "split_with_sizes"], _split),
    **strided_views.VIEWS,
    "permute": ModelTensor.transposed,
    "slice": _slice,
    "select": _select,
    "unbind": lambda x, axis=0: [_select(x, axis, index) for index in range(x.shape[axis])],
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **pointwise.ANY_TYPE,
    **dict.fromkeys(["clone", "lift_fresh_copy"], _same),
    **dict.fromkeys(["copy", "copy_"], lambda x, source, non_blocking=False, *, dtype: converted(source, dtype=dtype)),
    **dict.fromkeys(["full", "scalar_tensor"], _full),
    **dict.fromkeys(["zeros", "empty", "empty_strided", "empty_permuted"], partial(_filled_with, 0)),
    "ones": partial(_filled_with, 1),
}
# These take their operands unexpanded, and may give a result that only broadcasts to PyTorch's shape.
BROADCASTING = {*_ELEMENTWISE, *pointwise.FLOATING, "alias", "detach", "expand"}
# These also take integers and booleans.
ANY_TYPE: dict[str, Callable[..., Any]] = {
    **VIEWS,
    **_ELEMENTWISE,
    **dropout.OPERATORS,
    **flex_translation.OPERATORS,
    **indexing.OPERATORS,
    **masked_scatter.OPERATORS,
    **reductions.OPERATORS,
    **searching.OPERATORS,
    **strided_views.OPERATORS,
    **written_translation.OPERATORS,
    "_grouped_mm": experts.grouped_mm,  # for its offsets
    "arange": _arange,
    "as_strided_scatter": lambda x, source, *window, shape: source.reshaped(shape),  # see `support.name_of`
    "cat": _cat,
    "repeat": _repeat,
    "constant_pad_nd": _pad,
    "max_pool2d_with_indices_backward": windows.OPERATORS["max_pool2d_with_indices_backward"],
    **attention.PAIR,  # for their seeds
}
# These also take and give float8.
WITH_FLOAT8 = {*VIEWS, "clone", "_to_copy", "convert_element_type", *float8.OPERATORS}
ATEN: dict[str, Callable[..., Any]] = {
    **ANY_TYPE,
    **pointwise.FLOATING,
    **windows.OPERATORS,
    **adaptive_pooling.OPERATORS,
    **norms.OPERATORS,
    **attention.OPERATORS,
    **float8.OPERATORS,
    **dict.fromkeys(["mm", "bmm"], layers.matmul),
    **dict.fromkeys(["addmm", "baddbmm"], _addmm),
    "linspace": _linspace,
    "_softmax": partial(_softmax, "softmax"),
    "_log_softmax": partial(_softmax, "log_softmax"),
}
