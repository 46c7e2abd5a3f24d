"""PyTorch's adaptive average pooling in 2D and 3D, with its gradient."""

from collections.abc import Callable, Sequence
from typing import Any

from frontend.enums import DataType_t, ReductionMode_t, ResampleMode_t
from frontend.importing import statistics
from frontend.importing.model_tensor import ModelTensor, Scope
from frontend.ir.layout import Dims, ceil_div
from frontend.ir.sizes import is_fixed
from frontend.ops.resample.api import Resample_attributes


def _pool(rank: int, x: ModelTensor, shape: Dims) -> ModelTensor:
    if even := _even_pooling(rank, x.shape, shape):
        return x.through(lambda graph, x: graph.resample(x, even)[0])
    return _over_counts(_window_sums(x, shape), x.shape)


def _pool_backward(rank: int, dy: ModelTensor, x: ModelTensor) -> ModelTensor:
    """The windows that hold a pixel are the pixel's own window, if the result is pooled to the size of the input."""
    if even := _even_pooling(rank, x.shape, dy.shape):
        return dy.through(lambda graph, *both: graph.resample_backward(*both, even), x)
    return _window_sums(_over_counts(dy, x.shape), x.shape)


def _even_pooling(rank: int, old: Dims, new: Dims) -> Resample_attributes | None:
    """Plain pooling needs a batch axis, and windows of one size. A window of a named size would pin it."""
    pairs = list(zip(old[2:], new[2:], strict=True))
    if len(pairs) != rank or not is_fixed(*old[2:], *new[2:]) or any(a % b for a, b in pairs):
        return None
    attributes = Resample_attributes().set_window([a // b for a, b in pairs])
    return attributes.set_resampling_mode(ResampleMode_t.AVGPOOL_INCLUDE_PADDING)


def _windows(scope: Scope, old: int, new: int) -> tuple[ModelTensor, ModelTensor]:
    """Where each of the `new` windows along an axis starts and ends."""
    scaled = scope.arange(new).held_in(DataType_t.INT64) * old
    return scaled / new, (scaled + (old + new - 1)) / new


def _window_sums(x: ModelTensor, shape: Dims) -> ModelTensor:
    """Along one axis after another, gathers as many elements as the longest window has, and adds those inside."""
    for axis, old, new in _resized(x.shape, shape):
        starts, ends = (each.reshaped([new, 1]) for each in _windows(x.scope, old, new))
        positions = starts + x.scope.arange(ceil_div(old, new) + 1)
        is_inside = (positions < ends).reshaped(positions.shape + (1,) * (x.rank - axis - 1))
        terms = is_inside.select(x.taken(positions.map("min", old - 1), axis), 0)
        x = statistics.reduced(terms, ReductionMode_t.ADD, [axis + 1]).reshaped(shape[: axis + 1] + x.shape[axis + 1 :])
    return x


def _over_counts(y: ModelTensor, image: Dims) -> ModelTensor:
    """Divides each element of a pooled tensor by the size of its window."""
    for axis, old, new in _resized(image, y.shape):
        starts, ends = _windows(y.scope, old, new)
        y = y / (ends - starts).reshaped([new, *[1] * (y.rank - axis - 1)]).held_in(y.lift(0).held)
    return y


def _resized(old: Dims, new: Dims) -> Sequence[tuple[int, int, int]]:
    return [(axis, a, b) for axis, (a, b) in enumerate(zip(old, new, strict=True)) if a != b]


OPERATORS: dict[str, Callable[..., Any]] = {
    "_adaptive_avg_pool2d": lambda x, sizes, *, shape: _pool(2, x, shape),
    "_adaptive_avg_pool3d": lambda x, sizes, *, shape: _pool(3, x, shape),
    "_adaptive_avg_pool2d_backward": lambda dy, x: _pool_backward(2, dy, x),
    "_adaptive_avg_pool3d_backward": lambda dy, x: _pool_backward(3, dy, x),
}
