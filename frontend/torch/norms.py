"""PyTorch's normalizations. Each also returns the statistics that its backward pass needs."""

from collections.abc import Callable, Sequence
from typing import Any

from frontend.enums import ReductionMode_t
from frontend.importing import statistics
from frontend.importing.model_tensor import ModelTensor
from frontend.ops.norms.api import Batchnorm_attributes, Batchnorm_backward_attributes, Groupnorm_attributes


def _var_mean(
    x: ModelTensor, axes: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> list[ModelTensor]:
    axes = [x.axis(axis) for axis in axes or range(x.rank)]
    mean = statistics.reduced(x, ReductionMode_t.AVG, axes)
    squares = statistics.reduced((x - mean) * (x - mean), ReductionMode_t.ADD, axes)
    shape = [size for axis, size in enumerate(mean.shape) if keepdim or axis not in axes]
    return [
        (
            squares / (squares.lift(x.size // mean.size) - (1 if correction is None else correction)).map("max", 0)
        ).reshaped(shape),
        mean.reshaped(shape),
    ]


def _per_channel(x: ModelTensor, parameter: ModelTensor | None, default: float = 1) -> ModelTensor:
    return statistics.per_channel(x, parameter or x.lift(default).expanded(x.shape[1:2]))


def _frozen_batch_norm(
    x: ModelTensor,
    scale: ModelTensor | None,
    bias: ModelTensor | None,
    mean: ModelTensor,
    variance: ModelTensor,
    momentum: float,
    eps: float,
) -> list[ModelTensor]:
    (y,) = statistics.batch_norm(x, _per_channel(x, scale), _per_channel(x, bias, 0), mean, variance, epsilon=eps)
    return [y, mean, (variance + eps).map("rsqrt")]


def _batch_norm(
    x: ModelTensor,
    scale: ModelTensor | None,
    bias: ModelTensor | None,
    mean: ModelTensor,
    variance: ModelTensor,
    is_training: bool,
    momentum: float,
    eps: float,
) -> list[ModelTensor]:
    if not is_training:
        return [*_frozen_batch_norm(x, scale, bias, mean, variance, momentum, eps), mean, variance]

    def declare(graph: Any, x: Any, scale: Any, bias: Any, mean: Any, variance: Any) -> Any:
        attributes = Batchnorm_attributes().set_epsilon(eps).set_previous_running_stats(mean, variance, momentum)
        return graph.batchnorm(x, scale, bias, attributes)

    parameters = _per_channel(x, scale), _per_channel(x, bias, 0), _per_channel(x, mean), _per_channel(x, variance)
    y, *vectors = x.through_several(declare, *parameters)
    return [y, *(vector.reshaped(mean.shape) for vector in vectors)]


def _batch_norm_backward(
    dy: ModelTensor,
    x: ModelTensor,
    scale: ModelTensor | None,
    running_mean: ModelTensor | None,
    running_variance: ModelTensor | None,
    mean: ModelTensor | None,
    inv_deviation: ModelTensor | None,
    is_training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> list[ModelTensor]:
    def declare(graph: Any, dy: Any, x: Any, scale: Any, *saved: Any) -> Any:
        attributes = Batchnorm_backward_attributes().set_saved_mean_and_inv_variance(*saved)
        return graph.batchnorm_backward(dy, x, scale, attributes)

    if is_training:
        dx, *vectors = dy.through_several(declare, x, *(_per_channel(x, each) for each in (scale, mean, inv_deviation)))
    else:
        factor = (_per_channel(x, running_variance) + eps).map("rsqrt")
        terms, axes = [dy * (x - _per_channel(x, running_mean)) * factor, dy], [0, *range(2, x.rank)]
        dx = dy * factor * _per_channel(x, scale)
        vectors = [statistics.reduced(term, ReductionMode_t.ADD, axes) for term in terms]
    return [dx, *(vector.reshaped(x.shape[1:2]) for vector in vectors)]


def _layer_norm(
    x: ModelTensor, row: Sequence[int], scale: ModelTensor | None, bias: ModelTensor | None, eps: float
) -> list[ModelTensor]:
    return statistics.normalized_rows(x, scale or x.lift(1), bias, -len(row), eps, has_statistics=True)


def _group_norm(
    x: ModelTensor, scale: ModelTensor | None, bias: ModelTensor | None, *sizes_and_eps: Any
) -> list[ModelTensor]:
    batch, _, _, groups, eps = sizes_and_eps
    attributes = Groupnorm_attributes().set_groups(int(groups)).set_epsilon(eps)
    image = x.reshaped([batch, int(x.shape[1]), *(x.shape[2:] or [1])])  # groups need a fixed number of channels
    parameters = _per_channel(image, scale), _per_channel(image, bias, 0)
    y, *vectors = image.through_several(lambda graph, *inputs: graph.groupnorm(*inputs, attributes), *parameters)
    return [y.reshaped(x.shape), *(vector.reshaped([batch, groups]) for vector in vectors)]


def _weight_norm_backward(
    dw: ModelTensor, direction: ModelTensor, length: ModelTensor, norm: ModelTensor, axis: int
) -> list[ModelTensor]:
    others = [each for each in range(direction.rank) if each != direction.axis(axis)]
    dot = statistics.reduced(dw * direction, ReductionMode_t.ADD, others)
    norm = norm.reshaped(dot.shape)
    d_length = dot / norm
    return [length.reshaped(dot.shape) / norm * (dw - direction * (d_length / norm)), d_length.reshaped(length.shape)]


OPERATORS: dict[str, Callable[..., Any]] = {
    "var_mean": _var_mean,
    "var": lambda *arguments, **keywords: _var_mean(*arguments, **keywords)[0],
    "std": lambda *arguments, **keywords: _var_mean(*arguments, **keywords)[0].map("sqrt"),
    "_native_batch_norm_legit_no_training": _frozen_batch_norm,
    "_native_batch_norm_legit_functional": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "_weight_norm_interface_backward": _weight_norm_backward,
}
