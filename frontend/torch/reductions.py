"""PyTorch's reductions, cumulative sums and sorts, and the losses over classes."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

import torch

from frontend.api.graph import Graph
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.enums import ReductionMode_t as Mode
from frontend.errors import GraphNotSupportedError
from frontend.importing import statistics
from frontend.importing.dtypes import INT64
from frontend.importing.model_tensor import ModelTensor
from frontend.ir.dtypes import TYPES
from frontend.ir.layout import Dims
from frontend.ir.sizes import typical
from frontend.ops.language.cross_entropy import Reduction
from frontend.ops.language.linear_cross_entropy import Linear_cross_entropy_attributes
from frontend.ops.scan import Cumsum_attributes
from frontend.ops.sort import Argmax_attributes, Sort_attributes, Topk_attributes

from .indexing import gather, require_inside, with_an_axis
from .pointwise import cast, converted, promoted

_Axes = Sequence[int] | int | None
_NONE, _MEAN = 0, 1  # values of a loss's argument `reduction`
MAX_COMPARISONS = 2**26


def _reduce(
    mode: Mode, x: ModelTensor, axes: _Axes = None, keepdim: bool = False, *, shape: Dims, dtype: torch.dtype
) -> ModelTensor:
    axes = [axes] if isinstance(axes, int) else axes or range(x.rank)
    y = statistics.reduced(converted(x, dtype=dtype), mode, axes if x.rank else ())  # rank 0 takes the axes 0 and -1
    is_sum = y.is_floating and mode in (Mode.ADD, Mode.AVG)  # PyTorch starts from +0, so a sum is never -0
    return (y + 0 if is_sum else y).reshaped(shape)


def _any(x: ModelTensor, axes: _Axes = None, keepdim: bool = False, *, shape: Dims) -> ModelTensor:
    """Unlike other reductions, it takes an empty list for no axis."""
    flags = converted(x, dtype=torch.bool)
    return flags if axes == [] else _reduce(Mode.MAX, flags, axes, shape=shape, dtype=torch.bool)


def _position(mode: Mode, x: ModelTensor, axis: int | None = None, keepdim: bool = False) -> ModelTensor:
    if axis is None or not x.rank:
        return _position(mode, x.reshaped([x.size]), 0).reshaped((1,) * x.rank * keepdim)
    method, attributes = "argmax" if mode is Mode.MAX else "argmin", Argmax_attributes().set_axis(axis)
    found = x.scope.apply(lambda graph, x: getattr(graph, method)(x, attributes), [x], INT64, DataType_t.INT64, None)
    return found if keepdim else found.reshaped(size for n, size in enumerate(x.shape) if n != x.axis(axis))


def _extreme(mode: Mode, x: ModelTensor, axis: int | None = None, keepdim: bool = False) -> Any:
    """Along an axis, it also gives the positions."""
    if axis is None:
        return statistics.reduced(x, mode, range(x.rank)).reshaped(())
    positions = _position(mode, x, axis, keepdim)
    return [statistics.reduced(with_an_axis(x), mode, [axis]).reshaped(positions.shape), positions]


def _cumsum(x: ModelTensor, axis: int, *, dtype: torch.dtype, is_cpu: bool) -> ModelTensor:
    attributes = Cumsum_attributes().set_axis(axis)
    return cast(x, dtype=dtype, is_cpu=is_cpu).through(lambda graph, x: graph.cumsum(x, attributes), shape=x.shape)


def _histc(x: ModelTensor, bins: int = 100, low: float = 0, high: float = 0, *, dtype: torch.dtype) -> ModelTensor:
    """Every element is compared with every bin, which suits small counts such as the tokens of each expert."""
    if dtype.itemsize < 4 or typical(x.size * bins) > MAX_COMPARISONS:
        raise GraphNotSupportedError("it counts in a narrow type, or has too many elements and bins")
    x, first, last, count = promoted(dtype if x.is_floating else torch.int64, x.reshaped([1, x.size]), low, high, bins)
    if not -inf < first.known < last.known < inf:
        raise GraphNotSupportedError("its range depends on data")
    positions = ((x - first) * count / (last - first)).map("floor").map("min", bins - 1)
    is_inside = x.map("cmp_ge", first).map("logical_and", x.map("cmp_le", last))
    hits = positions.map("cmp_eq", x.scope.arange(bins).reshaped([bins, 1])).map("logical_and", is_inside)
    return _reduce(Mode.ADD, hits, 1, shape=(bins,), dtype=dtype)


def _ordered(method: str, x: ModelTensor, attributes: Any) -> list[ModelTensor]:
    both = x.through_several(lambda graph, x: getattr(graph, method)(x, attributes), held=[x.held, DataType_t.INT64])
    return both if x.rank else [each.reshaped(()) for each in both]


def _sort(x: ModelTensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> list[ModelTensor]:
    return _ordered("sort", x, Sort_attributes().set_axis(dim).set_descending(descending))


def _topk(x: ModelTensor, k: int, axis: int = -1, largest: bool = True, is_sorted: bool = True) -> list[ModelTensor]:
    return _ordered("topk", x, Topk_attributes().set_k(int(k)).set_axis(axis).set_largest(largest))


def _classes(x: ModelTensor, target: ModelTensor, weight: ModelTensor | None, ignored: int) -> Any:
    """The axis of the classes; and with size 1 along it, whether each target counts, its class and its weight."""
    axis = min(1, x.rank - 1)
    target = converted(target, dtype=torch.int64).reshaped((*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    counts = target.map("cmp_neq", ignored)
    classes = counts.select(target, 0)
    return axis, counts, classes, weight.taken(classes, 0) if weight else x.lift(1)


def _nll_loss(
    x: ModelTensor, target: ModelTensor, weight: ModelTensor | None, reduction: int, ignored: int
) -> list[ModelTensor]:
    axis, counts, classes, weights = _classes(x, target, weight, ignored)
    losses = counts.select(gather(x, axis, classes).map("neg") * weights, 0)
    loss, total = (
        statistics.reduced(each, Mode.ADD, range(x.rank)).reshaped(()) for each in (losses, counts.select(weights, 0))
    )
    if reduction == _NONE and x.rank > 1:
        return [losses.reshaped(target.shape), x.lift(0)]
    return [loss / total if reduction == _MEAN else loss, total]


def _nll_loss_backward(
    dy: ModelTensor,
    x: ModelTensor,
    target: ModelTensor,
    weight: ModelTensor | None,
    reduction: int,
    ignored: int,
    total: ModelTensor,
) -> ModelTensor:
    """PyTorch's decomposition scatters into zeros. A comparison fuses with the softmax's gradient instead."""
    axis, counts, classes, weights = _classes(x, target, weight, ignored)
    dy = dy / total if reduction == _MEAN else dy.reshaped(classes.shape if dy.rank else ())
    every = x.scope.arange(x.shape[axis]).reshaped([x.shape[axis], *[1] * (x.rank - axis - 1)])
    return every.map("cmp_eq", classes).select(counts.select(dy.map("neg") * weights, 0), 0)


def _linear_loss(
    x: ModelTensor,
    weight: ModelTensor,
    bias: ModelTensor | None,
    labels: ModelTensor,
    reduction: Reduction,
    ignored: int,
    has_gradients: bool,
) -> list[ModelTensor]:
    """See linear_loss.py."""
    require_inside(labels.map("cmp_neq", ignored).select(labels, 0), weight.shape[0])
    attributes = Linear_cross_entropy_attributes().set_reduction(reduction).set_ignore_index(ignored)

    def declare(graph: Graph, x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None = None) -> list[Tensor]:
        results = graph.linear_cross_entropy(x, weight, bias, labels, attributes, 1.0 if has_gradients else None)
        return [result for result in results if result is not None]

    x, *others = (each.stored() for each in (x, weight, labels, bias) if each)
    wide = TYPES[x.held].arithmetic
    loss, *gradients = x.through_several(
        declare, *others, held=[wide, wide, x.held if x.held is DataType_t.BFLOAT16 else wide]
    )
    return [loss.reshaped(()), *gradients]


OPERATORS: dict[str, Callable[..., Any]] = {
    "sum": partial(_reduce, Mode.ADD),
    "mean": partial(_reduce, Mode.AVG),
    "prod": partial(_reduce, Mode.MUL),
    "amax": partial(_reduce, Mode.MAX),
    "amin": partial(_reduce, Mode.MIN),
    "any": _any,
    "max": partial(_extreme, Mode.MAX),
    "min": partial(_extreme, Mode.MIN),
    "argmax": partial(_position, Mode.MAX),
    "argmin": partial(_position, Mode.MIN),
    "cumsum": _cumsum,
    "histc": _histc,
    "linear_loss": _linear_loss,
    "sort": _sort,
    "topk": _topk,
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], _nll_loss),
    **dict.fromkeys(["nll_loss_backward", "nll_loss2d_backward"], _nll_loss_backward),
}
