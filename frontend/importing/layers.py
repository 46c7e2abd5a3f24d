"""Products and pooling."""

from collections.abc import Sequence
from math import prod
from typing import TypeVar

from frontend.declaration.attributes import broadcast_dims
from frontend.enums import DataType_t, ResampleMode_t
from frontend.errors import FrontendError, GraphNotSupportedError, bad_shape, not_set
from frontend.ir.layout import Dims, ceil_div
from frontend.ir.sizes import actual
from frontend.ops.conv.api import Conv_attributes
from frontend.ops.resample.api import Resample_attributes

from . import integers
from .model_tensor import ModelTensor
from .operators import choice, operator
from .quantized import Quantized, integer_matmul, summed_in_int32, sums
from .shapes import flatten, pad, reshape, transpose
from .size_arithmetic import are_equal

A = TypeVar("A", Conv_attributes, Resample_attributes)
_Sizes = Sequence[int] | None
_AUTO_PADS = ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


@operator("MatMul")
def matmul(a: ModelTensor, b: ModelTensor) -> ModelTensor:
    left, right, shape = matrices(a, b)
    if not (a.size and b.size):
        return a.scope.filled(shape, 0, a.dtype)
    if (p := Quantized.behind(left, [-1])) and (q := Quantized.behind(right, [-2])):
        product = _scaled(integer_matmul(p.values, q.values, p.zero, q.zero), p.scale, q.scale).retyped(a.dtype)
    elif a.is_spared and b.is_spared and a.shape[-1] == 1:  # as for the angles of a rotary embedding
        return (left * right).reshaped(shape)
    else:
        product = left.stored().through(lambda graph, a, b: a @ b, right.stored())
    # Rounding before the reshape lets it join the product's kernel.
    return product if product.shape == shape else product.stored().reshaped(shape)


def matrices(a: ModelTensor, b: ModelTensor) -> tuple[ModelTensor, ModelTensor, Dims]:
    """The operands of NumPy's matmul, with a vector as a row or a column; and the product's shape."""
    if not (a.rank and b.rank) or a.shape[-1] != b.shape[-min(2, b.rank)]:
        raise bad_shape(f"the shapes {a.shape} and {b.shape} cannot be multiplied")
    shape = (*broadcast_dims(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ()))
    return a.reshaped([1, *a.shape]) if a.rank == 1 else a, b.reshaped([*b.shape, 1]) if b.rank == 1 else b, shape


@operator("Gemm")
def gemm(
    a: ModelTensor,
    b: ModelTensor,
    c: ModelTensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> ModelTensor:
    y = matmul(swapped(a) if transA else a, swapped(b) if transB else b)
    if c and broadcast_dims(y.shape, c.shape) != y.shape:
        raise bad_shape(f"C is {c.shape}, which does not broadcast to the product's {y.shape}")
    if not y.is_floating:
        if c and c.is_floating:
            raise FrontendError(f"the product is {y.dtype.name}, but C is {c.dtype.name}")
        if (alpha, beta) != (1, 1):
            return integers.weighted_sum([(y, alpha), (c, beta)] if c else [(y, alpha)])
    y = y if alpha == 1 else y * alpha
    return y + (c if beta == 1 else c * beta) if c and beta else y


@operator("Dense")
def dense(
    x: ModelTensor,
    weight: ModelTensor,
    bias: ModelTensor | None = None,
    *,
    out_dim: int,
    bias_term: bool | None = None,
    axis: int = 1,
) -> ModelTensor:
    """The axes from `axis` on are the features. The weight has a row of them for each output."""
    rows = flatten(x, axis=axis)
    if weight.size != out_dim * rows.shape[1]:
        raise bad_shape(f"weight_1 is {weight.shape}, but must be ({out_dim}, {rows.shape[1]}) for the input {x.shape}")
    if bias_term and not bias:
        raise not_set("bias_term is set, but there is no weight_2")
    added = bias.reshaped([out_dim]) if bias and bias_term in (None, True) else None
    y = gemm(rows, weight.reshaped([out_dim, rows.shape[1]]), added, transB=1)
    return y.stored().reshaped([*x.shape[:axis], out_dim])


@operator("Conv")
def conv(
    x: ModelTensor,
    w: ModelTensor,
    bias: ModelTensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: _Sizes = None,
    group: int = 1,
    kernel_shape: _Sizes = None,
    pads: _Sizes = None,
    strides: _Sizes = None,
) -> ModelTensor:
    _check_filter(w, kernel_shape)
    attributes = _windows(Conv_attributes(), x, w.shape[2:], auto_pad, dilations, pads, strides).set_group_count(group)
    if group == 1 and (y := _quantized_conv(x, w, attributes)):
        return _biased(y, bias)
    return _biased(x.stored().through(lambda graph, x, w: graph.conv_fprop(x, w, attributes), w.stored()), bias)


@operator("ConvTranspose")
def conv_transpose(
    x: ModelTensor,
    w: ModelTensor,
    bias: ModelTensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: _Sizes = None,
    group: int = 1,
    kernel_shape: _Sizes = None,
    output_padding: _Sizes = None,
    output_shape: _Sizes = None,
    pads: _Sizes = None,
    strides: _Sizes = None,
) -> ModelTensor:
    _check_filter(w, kernel_shape)
    _check_padding(auto_pad, pads)
    rank = x.rank - 2
    for name, sizes, lengths in [
        ("pads", pads, [2 * rank]),
        ("output_padding", output_padding, [rank]),
        ("output_shape", output_shape, [rank, x.rank]),
    ]:
        if sizes and (len(sizes) not in lengths or min(sizes) < 0):
            raise bad_shape(f"{name} is {list(sizes)}, but the input {x.shape} needs {lengths[0]} sizes of 0 or more")
    strides, dilations, extras = strides or [1] * rank, dilations or [1] * rank, output_padding or [0] * rank
    if auto_pad.startswith("SAME") and not output_shape:
        output_shape = [size * stride for size, stride in zip(x.shape[2:], strides, strict=True)]
    before, after = (list(half) for half in _halves(pads, rank))
    for axis in range(rank):
        if output_shape:
            whole = (x.shape[2 + axis] - 1) * strides[axis] + (w.shape[2 + axis] - 1) * dilations[axis] + 1
            total = _settled(whole + extras[axis] - output_shape[axis - rank])
            before[axis] = max(0, total // 2 if auto_pad == "SAME_UPPER" else total - total // 2)
            after[axis] = total - before[axis]
        after[axis] -= extras[axis]
    attributes = Conv_attributes().set_stride(strides).set_dilation(dilations).set_group_count(group)
    attributes.set_pre_padding(before).set_post_padding([max(0, width) for width in after])
    y = x.stored().through(lambda graph, x, w: graph.conv_dgrad(x, w, attributes), w.stored())
    return _biased(pad(y, [0] * (rank + 4) + [max(0, -width) for width in after]), bias)


@operator("MaxPool")
def max_pool(
    x: ModelTensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: _Sizes = None,
    pads: _Sizes = None,
    storage_order: int = 0,
    strides: _Sizes = None,
    outputs: int = 1,
) -> ModelTensor:
    if outputs > 1:
        raise GraphNotSupportedError("the output Indices is not supported")
    attributes = _windows(Resample_attributes(), x, kernel_shape, auto_pad, dilations, pads, strides)
    attributes.set_resampling_mode(ResampleMode_t.MAXPOOL).set_window(kernel_shape).set_ceil_mode(bool(ceil_mode))
    return x.moved(lambda graph, x: graph.resample(x, attributes)[0])


@operator("AveragePool")
def average_pool(
    x: ModelTensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: _Sizes = None,
    pads: _Sizes = None,
    strides: _Sizes = None,
) -> ModelTensor:
    attributes = _windows(Resample_attributes(), x, kernel_shape, auto_pad, dilations, pads, strides)
    mode = ResampleMode_t.AVGPOOL_INCLUDE_PADDING if count_include_pad else ResampleMode_t.AVGPOOL_EXCLUDE_PADDING
    attributes.set_resampling_mode(mode).set_window(kernel_shape).set_ceil_mode(bool(ceil_mode))
    return x.through(lambda graph, x: graph.resample(x, attributes)[0])


@operator("LRN")
def local_response_norm(
    x: ModelTensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> ModelTensor:
    squares = (x * x).reshaped([x.shape[0], 1, x.shape[1], prod(x.shape[2:])])
    mean = average_pool(squares, kernel_shape=[size, 1], pads=[(size - 1) // 2, 0, size // 2, 0], count_include_pad=1)
    return x * (mean.reshaped(x.shape) * alpha + bias).map("pow", -beta)


def swapped(x: ModelTensor) -> ModelTensor:
    return x if x.rank < 2 else transpose(x, perm=[*range(x.rank - 2), -1, -2])


def _scaled(total: ModelTensor, a: ModelTensor, b: ModelTensor) -> ModelTensor:
    """An integer product, times the scales of its operands."""
    return total.held_in(DataType_t.FLOAT) * (a * b)


def _quantized_conv(x: ModelTensor, w: ModelTensor, attributes: Conv_attributes) -> ModelTensor | None:
    """The convolution in integers, if the filter has no zero point and the image's is one constant."""
    image, filters = Quantized.behind(x, []), Quantized.behind(w, axes := list(range(1, w.rank)))
    if not (image and filters and x.size) or filters.zero or image.scale.size > 1 or (image.zero and image.zero.inputs):
        return None
    values, by_channel = image.values, [-1, *[1] * (w.rank - 2)]
    if image.zero:  # The padding must stand for 0 too.
        widths = [*(attributes.pre_padding or ()), *(attributes.post_padding or ())]
        values = pad(values, widths, image.zero, range(2, x.rank))
        attributes.set_padding([0] * (x.rank - 2))
    total = summed_in_int32(values, lambda graph, x, w: graph.conv_fprop(x, w, attributes), filters.values)
    if image.zero:
        total -= reshape(sums(filters.values, axes), by_channel) * image.zero
    return _scaled(total, image.scale, reshape(filters.scale, by_channel)).retyped(x.dtype)


def _check_filter(w: ModelTensor, kernel_shape: _Sizes) -> None:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise bad_shape(f"kernel_shape is {list(kernel_shape)}, but the weights are {w.shape}")


def _check_padding(auto_pad: str, pads: _Sizes) -> None:
    if choice("auto_pad", auto_pad, _AUTO_PADS) != "NOTSET" and any(pads or ()):
        raise FrontendError(f"it has both auto_pad {auto_pad} and the pads {pads}; set one")


def _biased(y: ModelTensor, bias: ModelTensor | None) -> ModelTensor:
    if bias and bias.size != y.shape[1]:
        raise bad_shape(f"the bias is {bias.shape}, but the result has {y.shape[1]} channels")
    return y + bias.reshaped([bias.size, *[1] * (y.rank - 2)]) if bias else y


def _settled(padding: int) -> int:
    """Padding as a plain int. It depends on a size's remainder at most, so guards serve more sizes than a pin would."""
    are_equal(padding, value := actual(padding))
    return value


def _halves(pads: _Sizes, rank: int) -> tuple[Sequence[int], Sequence[int]]:
    pads = pads or [0] * 2 * rank
    return pads[: len(pads) // 2], pads[len(pads) // 2 :]


def _windows(
    attributes: A,
    x: ModelTensor,
    window: Sequence[int],
    auto_pad: str,
    dilations: _Sizes,
    pads: _Sizes,
    strides: _Sizes,
) -> A:
    strides, dilations = strides or [1] * len(window), dilations or [1] * len(window)
    _check_padding(auto_pad, pads)
    before, after = _halves(pads, len(window))
    if auto_pad.startswith("SAME"):
        each = zip(x.shape[2:], window, strides, dilations, strict=True)
        totals = [max(0, (ceil_div(n, step) - 1) * step + (taps - 1) * gap + 1 - n) for n, taps, step, gap in each]
        totals = list(map(_settled, totals))
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        before, after = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
    return attributes.set_stride(strides).set_dilation(dilations).set_pre_padding(before).set_post_padding(after)
