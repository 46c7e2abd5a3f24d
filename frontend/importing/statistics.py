"""Reductions, softmax and the normalizations."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from frontend.declaration.attributes import broadcast_dims
from frontend.enums import DataType_t
from frontend.enums import ReductionMode_t as Mode
from frontend.errors import bad_shape
from frontend.ir.dtypes import SIXTEEN_BIT
from frontend.ops.norms import api as norms
from frontend.ops.reduction import Reduction_attributes, Softmax_attributes

from . import integers
from .dtypes import FLOAT32, FLOAT64, INT64
from .model_tensor import ModelTensor
from .operators import OPERATORS, listed, operator
from .shapes import flatten

_List = ModelTensor | Sequence[int]


def reduced(x: ModelTensor, mode: Mode, axes: Iterable[int]) -> ModelTensor:
    """The axes stay, with size 1."""
    if not (axes := [x.axis(axis) for axis in axes]):
        return x
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if not x.size:
        return x.scope.filled(shape, _neutral(mode, x), x.dtype)
    if mode is Mode.AVG and not x.is_floating:
        wide, count = x.held_in(DataType_t.INT64), x.size // prod(shape)
        whole, rest = (reduced(part, Mode.ADD, axes) for part in (wide / count, wide.map("mod", count)))
        return integers.truncated(whole, rest, count)
    attributes = Reduction_attributes().set_mode(mode).set_axes(axes)
    return x.through(lambda graph, x: graph.reduction(x, attributes), shape=shape)


def _neutral(mode: Mode, x: ModelTensor) -> float:
    if mode not in (Mode.MIN, Mode.MAX):
        return {Mode.ADD: 0, Mode.MUL: 1, Mode.AVG: np.nan if x.is_floating else 0}[mode]
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).max if mode is Mode.MIN else np.iinfo(x.dtype).min
    return (np.inf if mode is Mode.MIN else -np.inf) if x.is_floating else mode is Mode.MIN


def _log_sum_exp(x: ModelTensor, axes: list[int]) -> ModelTensor:
    peak = reduced(x, Mode.MAX, axes)
    peak = (peak.map("abs") < np.inf).select(peak, 0)
    return reduced((x - peak).map("exp"), Mode.ADD, axes).map("log") + peak


def _l2_norm(x: ModelTensor, axes: list[int]) -> ModelTensor:
    if x.is_floating:
        return reduced(x * x, Mode.ADD, axes).map("sqrt")
    wide, estimate = x.held_in(DataType_t.INT64), _l2_norm(x.cast(FLOAT64), axes).cast(INT64)
    return integers.square_root(reduced(wide * wide, Mode.ADD, axes), estimate).retyped(x.dtype)


_REDUCTIONS: dict[str, Callable[[ModelTensor, list[int]], ModelTensor]] = {
    "Sum": lambda x, axes: reduced(x, Mode.ADD, axes),
    "Mean": lambda x, axes: reduced(x, Mode.AVG, axes),
    "Max": lambda x, axes: reduced(x, Mode.MAX, axes),
    "Min": lambda x, axes: reduced(x, Mode.MIN, axes),
    "Prod": lambda x, axes: reduced(x, Mode.MUL, axes),
    "L1": lambda x, axes: reduced(x.map("abs"), Mode.ADD, axes),
    "L2": _l2_norm,
    "SumSquare": lambda x, axes: reduced(x * x, Mode.ADD, axes),
    "LogSum": lambda x, axes: _as_floats(x, lambda y: reduced(y, Mode.ADD, axes).map("log")),
    "LogSumExp": lambda x, axes: _as_floats(x, lambda y: _log_sum_exp(y, axes)),
}


def _as_floats(x: ModelTensor, function: Callable[[ModelTensor], ModelTensor]) -> ModelTensor:
    return function(x) if x.is_floating else function(x.cast(FLOAT64)).cast(x.dtype)


def reduce(
    name: str, x: ModelTensor, axes: _List | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> ModelTensor:
    gone = [x.axis(axis) for axis in listed(axes) or (() if noop_with_empty_axes else range(x.rank))]
    y = _REDUCTIONS[name](x, gone)
    return y if keepdims else y.stored().reshaped(size for axis, size in enumerate(x.shape) if axis not in gone)


OPERATORS.update({f"Reduce{name}": partial(reduce, name) for name in _REDUCTIONS})


@operator("GlobalAveragePool")
def global_average_pool(x: ModelTensor) -> ModelTensor:
    return reduced(x, Mode.AVG, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(x: ModelTensor) -> ModelTensor:
    return reduced(x, Mode.MAX, range(2, x.rank))


def softmax(method: str, x: ModelTensor, axis: int) -> ModelTensor:
    return x.through(lambda graph, x: getattr(graph, method)(x, Softmax_attributes().set_axis(axis)), shape=x.shape)


def _log_softmax(x: ModelTensor, axis: int) -> ModelTensor:
    """A near-certain class's result is close to 0. To keep its digits, it is log1p(-sum of other probabilities)."""
    y = softmax("log_softmax", x, axis)
    is_dominant = y > -0.1
    others = reduced(is_dominant.select(y.lift(0), y.map("exp")), Mode.ADD, [axis])
    rounded = others.lift(1) - others
    log1p = (rounded < 1).select(rounded.map("log") * others / (others.lift(1) - rounded), others.map("neg"))
    return is_dominant.select(log1p, y).retyped(x.dtype)


def _along(
    function: Callable[[ModelTensor, int], ModelTensor], x: ModelTensor, *, axis: int | None = None, opset: int
) -> ModelTensor:
    if opset < 13:  # Older opsets normalize over all axes from `axis` on.
        return function(flatten(x, axis=1 if axis is None else axis), 1).stored().reshaped(x.shape)
    return function(x, -1 if axis is None else axis)


OPERATORS.update(Softmax=partial(_along, partial(softmax, "softmax")), LogSoftmax=partial(_along, _log_softmax))


def per_channel(x: ModelTensor, parameter: ModelTensor) -> ModelTensor:
    if x.rank < 2 or parameter.size != x.shape[1]:
        raise bad_shape(f"a parameter is {parameter.shape}, but needs a number for each channel of {x.shape}")
    return parameter.reshaped([1, parameter.size, *[1] * (x.rank - 2)])


def _check_broadcast(x: ModelTensor, *parameters: ModelTensor | None) -> None:
    for parameter in filter(None, parameters):
        if broadcast_dims(x.shape, parameter.shape) != x.shape:
            raise bad_shape(f"a parameter is {parameter.shape}, which does not broadcast to the input's {x.shape}")


def _like(x: ModelTensor, parameter: ModelTensor) -> ModelTensor:
    """A norm reads its parameters again for each row, so they are stored in 16 bits if the rows are."""
    return parameter.stored() if x.held in SIXTEEN_BIT else parameter


@operator("BatchNormalization")
def batch_norm(
    x: ModelTensor,
    scale: ModelTensor,
    bias: ModelTensor,
    mean: ModelTensor,
    variance: ModelTensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[ModelTensor]:
    if x.rank == 1:  # ONNX takes this as one channel.
        settings: dict[str, Any] = {"epsilon": epsilon, "momentum": momentum, "training_mode": training_mode}
        y, *running = batch_norm(x.reshaped([x.size, 1]), scale, bias, mean, variance, **settings)
        return [y.reshaped(x.shape), *running]
    scale, bias, center, spread = (per_channel(x, parameter) for parameter in (scale, bias, mean, variance))
    running = []
    if training_mode:
        center = reduced(x, Mode.AVG, axes := [0, *range(2, x.rank)])
        spread = reduced((x - center) * (x - center), Mode.AVG, axes)
        running = [
            old * momentum + new.reshaped(old.shape) * (1 - momentum)
            for old, new in [(mean, center), (variance, spread)]
        ]
    factor = scale * (spread + epsilon).map("rsqrt")
    return [x * factor + (bias - center * factor), *running]


@operator("LayerNormalization")
def layer_norm(
    x: ModelTensor,
    scale: ModelTensor,
    bias: ModelTensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int = 1,
) -> list[ModelTensor]:
    scale, bias = _like(x, scale), bias and _like(x, bias)
    y, *statistics = normalized_rows(x, scale, bias, axis, epsilon, has_statistics=outputs > 1)
    return [y, *(statistic.cast(FLOAT32) for statistic in statistics)]


def normalized_rows(
    x: ModelTensor, scale: ModelTensor, bias: ModelTensor | None, axis: int, epsilon: float, has_statistics: bool
) -> list[ModelTensor]:
    """Layer norm, and then perhaps the mean and the inverse deviation, which are not rounded."""
    _check_broadcast(x, scale, bias)
    axes = list(range(x.axis(axis), x.rank))
    attributes = norms.Layernorm_attributes().set_axes(axes).set_epsilon(epsilon)
    y = x.through(lambda graph, x: graph.layernorm(x, None, None, attributes)[0]) * scale
    mean = reduced(x, Mode.AVG, axes) if has_statistics else None
    statistics = [mean, (reduced((x - mean) * (x - mean), Mode.AVG, axes) + epsilon).map("rsqrt")] if mean else []
    return [y + bias if bias else y, *statistics]


@operator("RMSNormalization")
def rms_norm(
    x: ModelTensor, scale: ModelTensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> ModelTensor:
    _check_broadcast(x, scale)
    attributes = norms.Rmsnorm_attributes().set_axes(list(range(x.axis(axis), x.rank))).set_epsilon(epsilon)
    return _like(x, scale) * x.through(lambda graph, x: graph.rmsnorm(x, None, attributes)[0])


@operator("InstanceNormalization")
def instance_norm(x: ModelTensor, scale: ModelTensor, bias: ModelTensor, *, epsilon: float = 1e-5) -> ModelTensor:
    attributes = norms.Instancenorm_attributes().set_epsilon(epsilon)
    parameters = (per_channel(x, parameter) for parameter in (scale, bias))
    return x.through(lambda graph, *inputs: graph.instancenorm(*inputs, attributes)[0], *parameters)


@operator("GroupNormalization")
def group_norm(
    x: ModelTensor,
    scale: ModelTensor,
    bias: ModelTensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int = 21,
) -> ModelTensor:
    if opset < 21:  # Older opsets have one parameter for each group.
        if (scale.size, bias.size) != (num_groups, num_groups):
            raise bad_shape(f"num_groups is {num_groups}, but the scale is {scale.shape} and the bias {bias.shape}")
        channels = x.scope.constant(np.arange(x.shape[1]) * num_groups // x.shape[1])
        scale, bias = scale.taken(channels, 0), bias.taken(channels, 0)
    attributes = norms.Groupnorm_attributes().set_groups(num_groups).set_epsilon(epsilon)
    image = x.reshaped([x.shape[0], int(x.shape[1]), *(x.shape[2:] or [1])])  # Groups need a fixed channel count.
    parameters = (per_channel(image, parameter) for parameter in (scale, bias))
    return image.through(lambda graph, *inputs: graph.groupnorm(*inputs, attributes)[0], *parameters).reshaped(x.shape)
