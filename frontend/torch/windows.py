"""PyTorch's convolution and pooling, with their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

from frontend.enums import DataType_t, ReductionMode_t, ResampleMode_t
from frontend.errors import GraphNotSupportedError
from frontend.importing import statistics
from frontend.importing.dtypes import INT64
from frontend.importing.model_tensor import ModelTensor
from frontend.ir.layout import Dims
from frontend.ops.conv.api import Conv_attributes
from frontend.ops.resample.api import Resample_attributes

_Sizes = Sequence[int]


def _spread(sizes: _Sizes, rank: int) -> list[int]:
    """PyTorch lets a list of one size stand for that size on every axis."""
    return list(sizes) * (rank // len(sizes))


def _conv_attributes(
    rank: int, stride: _Sizes, padding: _Sizes, dilation: _Sizes, groups: int, allow_tf32: bool
) -> Conv_attributes:
    attributes = Conv_attributes().set_stride(_spread(stride, rank)).set_padding(_spread(padding, rank))
    return attributes.set_dilation(_spread(dilation, rank)).set_group_count(groups).set_allow_tf32(allow_tf32)


def _convolve(method: str, a: ModelTensor, b: ModelTensor, attributes: Conv_attributes, shape: Dims) -> ModelTensor:
    return a.through(lambda graph, a, b: getattr(graph, method)(a, b, attributes).set_dim(shape), b)


def _convolution(
    x: ModelTensor,
    w: ModelTensor,
    bias: ModelTensor | None,
    stride: _Sizes,
    padding: _Sizes,
    dilation: _Sizes,
    is_transposed: bool,
    output_padding: _Sizes,
    groups: int,
    *,
    shape: Dims,
    conv_tf32: bool,
) -> ModelTensor:
    attributes = _conv_attributes(x.rank - 2, stride, padding, dilation, groups, conv_tf32)
    y = _convolve("conv_dgrad" if is_transposed else "conv_fprop", x, w, attributes, shape)
    return y + statistics.per_channel(y, bias) if bias else y


def _convolution_backward(
    dy: ModelTensor,
    x: ModelTensor,
    w: ModelTensor,
    bias_shape: _Sizes | None,
    stride: _Sizes,
    padding: _Sizes,
    dilation: _Sizes,
    is_transposed: bool,
    output_padding: _Sizes,
    groups: int,
    wanted: Sequence[bool],
    *,
    conv_tf32: bool,
) -> list[ModelTensor]:
    attributes = _conv_attributes(x.rank - 2, stride, padding, dilation, groups, conv_tf32)
    return [
        _convolve("conv_fprop" if is_transposed else "conv_dgrad", dy, w, attributes, x.shape),
        _convolve("conv_wgrad", *((x, dy) if is_transposed else (dy, x)), attributes, w.shape),
        statistics.reduced(dy, ReductionMode_t.ADD, [0, *range(2, dy.rank)]).reshaped([dy.shape[1]]),
    ]


def _pooling(x: ModelTensor, window: _Sizes, stride: _Sizes, padding: _Sizes, is_ceil: bool) -> Resample_attributes:
    if x.rank != 4:
        raise GraphNotSupportedError("the input has no batch axis")
    attributes = Resample_attributes().set_window(_spread(window, 2)).set_stride(_spread(stride or window, 2))
    return attributes.set_pre_padding(_spread(padding, 2)).set_post_padding(_spread(padding, 2)).set_ceil_mode(is_ceil)


def _max_pooling(
    x: ModelTensor, window: _Sizes, stride: _Sizes, padding: _Sizes, dilation: _Sizes, is_ceil: bool
) -> Resample_attributes:
    attributes = _pooling(x, window, stride, padding, is_ceil).set_dilation(_spread(dilation, 2))
    return attributes.set_resampling_mode(ResampleMode_t.MAXPOOL)


def _average_pooling(
    x: ModelTensor,
    window: _Sizes,
    stride: _Sizes = (),
    padding: _Sizes = (0,),
    is_ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Resample_attributes:
    if divisor:
        raise GraphNotSupportedError("divisor_override is not supported")
    mode = ResampleMode_t.AVGPOOL_INCLUDE_PADDING if counts_padding else ResampleMode_t.AVGPOOL_EXCLUDE_PADDING
    return _pooling(x, window, stride, padding, is_ceil).set_resampling_mode(mode)


def _window_corners(y: ModelTensor, stride: _Sizes, padding: _Sizes) -> tuple[ModelTensor, ModelTensor]:
    """The input's row and column at which each window starts, broadcastable to the pooled `y`."""
    each = zip(y.shape[2:], _spread(stride, 2), _spread(padding, 2), strict=True)
    top, left = (y.scope.arange(size) * step - pad for size, step, pad in each)
    return top.reshaped([top.size, 1]), left


def _max_pool(
    x: ModelTensor,
    window: _Sizes,
    stride: _Sizes = (),
    padding: _Sizes = (0,),
    dilation: _Sizes = (1,),
    ceil: bool = False,
) -> list[ModelTensor]:
    """`resample` numbers the cells of a window, and PyTorch the pixels of an image."""
    plain, indexed = (_max_pooling(x, window, stride, padding, dilation, ceil) for _ in range(2))
    indexed.set_generate_index(True)

    def pooled(image: ModelTensor) -> ModelTensor:
        return image.moved(lambda graph, image: graph.resample(image, plain)[0])

    y = pooled(x)
    cell = x.scope.apply(lambda graph, x: graph.resample(x, indexed)[1], [x], INT64, DataType_t.INT32, y.shape)
    columns, gaps, (height, width) = _spread(window, 2)[1], _spread(dilation, 2), x.shape[2:]
    top, left = _window_corners(y, stride or window, padding)
    pixel = (cell / columns * gaps[0] + top) * width + cell.map("mod", columns) * gaps[1] + left
    # Among several NaNs in a window, `resample` picks the first and PyTorch the last.
    pixels = x.scope.arange(height * width).reshaped([height, width])
    last_nan = pooled(x.map("cmp_neq", x).select(pixels, -1))
    return [y, (last_nan < 0).select(pixel, last_nan)]


def _max_pool_backward(
    dy: ModelTensor,
    x: ModelTensor,
    window: _Sizes,
    stride: _Sizes,
    padding: _Sizes,
    dilation: _Sizes,
    ceil: bool,
    indices: ModelTensor,
) -> ModelTensor:
    attributes = _max_pooling(x, window, stride, padding, dilation, ceil)
    pixel, gaps, width = indices.held_in(DataType_t.INT32), _spread(dilation, 2), x.shape[3]
    top, left = _window_corners(dy, stride or window, padding)
    cell = (pixel / width - top) / gaps[0] * _spread(window, 2)[1] + (pixel.map("mod", width) - left) / gaps[1]
    return dy.through(lambda graph, dy, x, cell: graph.resample_backward(dy, x, attributes, cell), x, cell)


def _average_pool(x: ModelTensor, *settings: Any) -> ModelTensor:
    return x.through(lambda graph, tensor: graph.resample(tensor, _average_pooling(x, *settings))[0])


def _average_pool_backward(dy: ModelTensor, x: ModelTensor, *settings: Any) -> ModelTensor:
    return dy.through(lambda graph, *both: graph.resample_backward(*both, _average_pooling(x, *settings)), x)


OPERATORS: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "max_pool2d_with_indices": _max_pool,
    "max_pool2d_with_indices_backward": _max_pool_backward,
    "avg_pool2d": _average_pool,
    "avg_pool2d_backward": _average_pool_backward,
}
