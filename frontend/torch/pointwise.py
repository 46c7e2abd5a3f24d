"""PyTorch's pointwise operators, with its type promotion and its results for NaN, infinities and signed zeros."""

from collections.abc import Callable
from functools import partial
from math import inf, nan
from typing import Any

import numpy as np
import torch

from frontend.enums import DataType_t
from frontend.errors import GraphNotSupportedError
from frontend.importing.dtypes import DType
from frontend.importing.model_tensor import ModelTensor
from frontend.ir.dtypes import TYPES, from_library, to_numpy
from frontend.ir.sizes import Size

from . import float8

_Operand = ModelTensor | float


def numpy_type(dtype: torch.dtype) -> DType:
    return to_numpy(from_library(dtype))


def number(value: float, dtype: torch.dtype) -> Any:
    """A Python number as an array of this type. Integers wrap around, as in PyTorch's arithmetic."""
    with np.errstate(over="ignore"):
        return np.asarray(value).astype(numpy_type(dtype))


def converted(x: ModelTensor, *, dtype: torch.dtype) -> ModelTensor:
    if x.is_floating and not (dtype.is_floating_point or dtype == torch.bool):
        raise GraphNotSupportedError("PyTorch's devices differ on floats that do not fit an integer")
    if x.dtype == numpy_type(dtype):
        return x
    return (float8.with_overflow(x, dtype) if dtype in float8.TYPES else x).cast(numpy_type(dtype))


def cast(x: ModelTensor, *, dtype: torch.dtype, is_cpu: bool, **placement: Any) -> ModelTensor:
    """As `converted`, but floats may become integers. Those that do not fit give what the device's instruction does."""
    if not x.is_floating or dtype not in (torch.int32, torch.int64):
        return converted(x, dtype=dtype)
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    if is_cpu:
        for_nan, for_large = torch.tensor([nan, inf], device="cpu").to(dtype).tolist()
    else:  # PTX's cvt
        for_nan, for_large = least if 8 in (dtype.itemsize, x.dtype.itemsize) else 0, most
    y = x.map("trunc").held_in(from_library(dtype)).retyped(numpy_type(dtype))  # it saturates
    return (
        x.map("cmp_neq", x)
        .select(y.lift(for_nan), x.map("cmp_ge", -float(least)).select(y.lift(for_large), y))
        .retyped(y.dtype)
    )


def promoted(dtype: torch.dtype, *operands: _Operand, rounds_numbers: bool = True) -> list[ModelTensor]:
    """Converts operands to their common type. Arithmetic on 16-bit floats keeps Python's numbers in float32."""
    scope = next(operand.scope for operand in operands if isinstance(operand, ModelTensor))
    wide = TYPES[from_library(dtype)].arithmetic
    of_numbers = dtype if rounds_numbers or not dtype.is_floating_point else torch.promote_types(dtype, torch.float32)
    tensors = [
        converted(x, dtype=dtype)
        if isinstance(x, ModelTensor)
        else converted(scope.integer(x), dtype=of_numbers)
        if isinstance(x, Size)
        else scope.constant(number(x, of_numbers))
        for x in operands
    ]
    # 8-bit integers would saturate in their own type, and must wrap around.
    return tensors if dtype.is_floating_point else [x.held_in(wide) for x in tensors]


def _arithmetic(method: str, *operands: _Operand, dtype: torch.dtype) -> ModelTensor:
    first, *others = promoted(dtype, *operands, rounds_numbers=False)
    return first.map(method, *others)


def _scaled(method: str, a: _Operand, b: _Operand, alpha: float = 1, *, dtype: torch.dtype) -> ModelTensor:
    x, y, factor = promoted(dtype, a, b, alpha, rounds_numbers=False)
    return x.map(method, y if alpha == 1 else y * factor)


def _multiply_add(a: _Operand, b: _Operand, c: _Operand, *, dtype: torch.dtype) -> ModelTensor:
    x, y, z = promoted(dtype, a, b, c, rounds_numbers=False)
    return x * y + z


def _power(x: _Operand, exponent: _Operand, *, dtype: torch.dtype) -> ModelTensor:
    """PyTorch computes some exponents by other functions, which differ from pow at -0 and at minus infinity."""
    if not dtype.is_floating_point and (isinstance(exponent, ModelTensor) or exponent < 0):
        raise GraphNotSupportedError("an integer's exponent may be negative")
    base, power = promoted(dtype, x, exponent)
    special: dict[_Operand, Callable[[], ModelTensor]] = {
        1: lambda: base,
        2: lambda: base * base,
        3: lambda: base * base * base,
        0.5: lambda: base.map("sqrt"),
        -0.5: lambda: base.map("rsqrt"),
        -1: lambda: base.map("reciprocal"),
        -2: lambda: (base * base).map("reciprocal"),
    }
    return special[exponent]() if exponent in special else base.map("pow", power)


def common_type(a: _Operand, b: _Operand) -> torch.dtype:
    def example(x: _Operand) -> Any:
        if not isinstance(x, ModelTensor):
            return 0 if isinstance(x, Size) else x
        return torch.empty((1,) * x.rank, dtype=getattr(torch, x.dtype.name), device="meta")

    return torch.result_type(example(a), example(b))


def _compare(method: str, a: ModelTensor, b: _Operand) -> ModelTensor:
    x, y = promoted(common_type(a, b), a, b)
    return x.map(method, y)


def _bitwise(name: str, *operands: _Operand, dtype: torch.dtype) -> ModelTensor:
    return _arithmetic(_LOGICAL[name] if dtype == torch.bool else f"bitwise_{name}", *operands, dtype=dtype)


def _rounded(method: str, x: ModelTensor) -> ModelTensor:
    return x.map(method) if x.is_floating else x


def _quotient(method: str, a: _Operand, b: _Operand, *, dtype: torch.dtype) -> ModelTensor:
    """A division that rounds, or its remainder."""
    if dtype in (torch.float16, torch.bfloat16):
        raise GraphNotSupportedError("PyTorch's devices round the steps of a 16-bit division differently")
    if not dtype.is_floating_point and (isinstance(b, ModelTensor) or not 0 < b <= torch.iinfo(dtype).max):
        raise GraphNotSupportedError("an integer's divisor may be 0, on which PyTorch's devices differ")
    return _arithmetic(method, a, b, dtype=dtype)


def _divide(a: _Operand, b: _Operand, *, rounding_mode: str | None = None, dtype: torch.dtype) -> ModelTensor:
    if rounding_mode is None:
        return _arithmetic("div", a, b, dtype=dtype)
    if rounding_mode == "floor":
        return _quotient("floor_div", a, b, dtype=dtype)
    return _rounded("trunc", _quotient("div", a, b, dtype=dtype))


def _log1p(x: ModelTensor) -> ModelTensor:
    """Kahan's form: the factor x / (u - 1) undoes the rounding of u = 1 + x."""
    u = x + 1
    corrected = u.map("log") * (x < 1).select(x / (u - 1), 1)
    return u.map("cmp_eq", 1).select(x, corrected)


def _expm1(x: ModelTensor) -> ModelTensor:
    """Near 0, where exp(x) - 1 would cancel, it is 2t / (1 - t) with t = tanh(x / 2)."""
    t = (x * 0.5).map("tanh")
    return (x.map("abs") < 0.5).select(t * 2 / (t.lift(1) - t), x.map("exp") - 1)


def _where(condition: ModelTensor, a: _Operand, b: _Operand, *, dtype: torch.dtype) -> ModelTensor:
    return condition.select(*promoted(dtype, a, b))


def _clamp(
    x: ModelTensor, low: _Operand | None = None, high: _Operand | None = None, *, dtype: torch.dtype, is_cpu: bool
) -> ModelTensor:
    """Where a zero meets a bound of zero, PyTorch keeps its sign on the CPU, and takes +0 > -0 on a GPU."""
    for method, exceeds, bound in (("max", "cmp_lt", low), ("min", "cmp_gt", high)):
        if bound is None:
            continue
        x, limit = promoted(dtype, x, bound)
        if is_cpu:
            x = x.map(exceeds, limit).map("logical_or", limit.map("cmp_neq", limit)).select(limit, x)
        else:  # of two equal operands, the kernels return the second
            x = x.map(method, limit) if method == "max" else limit.map(method, x)
    return x


def _gate(x: ModelTensor) -> ModelTensor:
    """Six times the hard sigmoid."""
    return (x + 3).map("max", 0).map("min", 6)


def _gelu(suffix: str, x: ModelTensor, *others: ModelTensor, approximate: str = "none") -> ModelTensor:
    return x.map(f"gelu{'_approx_tanh' if approximate == 'tanh' else ''}{suffix}", *others)


def _hardtanh_backward(dy: ModelTensor, x: ModelTensor, low: float, high: float) -> ModelTensor:
    return x.map("cmp_le", low).map("logical_or", x.map("cmp_ge", high)).select(dy.lift(0), dy)


_FUNCTIONS = """mul neg abs reciprocal sqrt rsqrt exp exp2 log log2 log10 sin cos tan asin acos atan atan2 sinh cosh
    tanh asinh acosh atanh erf sigmoid""".split()
_COMPARISONS = {"eq": "cmp_eq", "ne": "cmp_neq", "lt": "cmp_lt", "le": "cmp_le", "gt": "cmp_gt", "ge": "cmp_ge"}
_LOGICAL = {"and": "logical_and", "or": "logical_or", "xor": "cmp_neq", "not": "logical_not"}

ANY_TYPE: dict[str, Callable[..., Any]] = {
    **{name: partial(_arithmetic, name) for name in _FUNCTIONS},
    **{name: partial(_scaled, name) for name in ("add", "sub")},
    **{name: partial(_compare, method) for name, method in _COMPARISONS.items()},
    **{f"logical_{name}": partial(_arithmetic, each) for name, each in _LOGICAL.items()},
    **{f"bitwise_{name}": partial(_bitwise, name) for name in _LOGICAL},
    **{name: partial(_rounded, name) for name in ("floor", "ceil", "round", "trunc")},
    "_to_copy": cast,
    "convert_element_type": lambda x, to, *, is_cpu: cast(x, dtype=to, is_cpu=is_cpu),
    **dict.fromkeys(["div", "true_divide"], _divide),
    "floor_divide": partial(_quotient, "floor_div"),
    "remainder": partial(_quotient, "remainder"),
    "fmod": partial(_quotient, "mod"),
    "sign": lambda x: (x > 0).held_in(DataType_t.INT32) - (x < 0),
    "isnan": lambda x: x.map("cmp_neq", x),
    "isinf": lambda x: x.map("abs").map("cmp_eq", inf),
    "rsub": lambda a, b, alpha=1, *, dtype: _scaled("sub", b, a, alpha, dtype=dtype),
    "fma": _multiply_add,
    "pow": _power,
    "maximum": partial(_arithmetic, "max"),
    "minimum": partial(_arithmetic, "min"),
    "where": _where,
    "masked_fill": lambda x, mask, value, *, dtype: _where(mask, value, x, dtype=dtype),
    **dict.fromkeys(["clamp", "clamp_min"], _clamp),
    "clamp_max": lambda x, high, *, dtype, is_cpu: _clamp(x, None, high, dtype=dtype, is_cpu=is_cpu),
    "relu": lambda x, *, dtype, is_cpu: _clamp(x, 0, dtype=dtype, is_cpu=True) if is_cpu else x.map("relu"),
}
FLOATING: dict[str, Callable[..., Any]] = {
    "log1p": _log1p,
    "expm1": _expm1,
    "silu": lambda x: x.map("swish"),
    "silu_backward": lambda dy, x: dy.map("swish_backward", x),
    "gelu": partial(_gelu, ""),
    "gelu_backward": partial(_gelu, "_backward"),
    "leaky_relu": lambda x, slope=0.01: (x > 0).select(x, x * slope),
    "hardtanh": lambda x, low=-1, high=1, *, dtype, is_cpu: _clamp(x, low, high, dtype=dtype, is_cpu=is_cpu),
    "hardtanh_backward": _hardtanh_backward,
    "hardswish": lambda x: x * _gate(x) / 6,
    "hardsigmoid": lambda x: _gate(x) / 6,
    "threshold_backward": lambda dy, x, threshold: x.map("cmp_le", threshold).select(dy.lift(0), dy),
}
