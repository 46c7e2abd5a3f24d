"""Short ways to declare a graph with its data, and the float64 references that results are held to."""

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

import frontend as fe
from frontend.backends.gpu.reduction.config import all_configs

bfloat16 = ml_dtypes.bfloat16
FLOATS = [np.float16, bfloat16, np.float32, np.float64]
TYPE_NAMES = {"float16": "HALF", "float32": "FLOAT", "float64": "DOUBLE", "bool": "BOOLEAN"}
TYPE_NAMES |= {"float8_e4m3fn": "FP8_E4M3", "float8_e5m2": "FP8_E5M2", "float8_e8m0fnu": "FP8_E8M0"}
TRANSFORMS = [fe.NumericalNote_t.WINOGRAD, fe.NumericalNote_t.FFT]
TRANSFORM_EPSILONS = 256  # of the largest result; those transforms amplify and spread rounding errors
MAX, AVG_INCLUDE, AVG_EXCLUDE = POOLING_MODES = ["MAXPOOL", "AVGPOOL_INCLUDE_PADDING", "AVGPOOL_EXCLUDE_PADDING"]


def data_type(dtype):
    name = np.dtype(dtype).name
    return fe.DataType_t[TYPE_NAMES.get(name, name.upper())]


def configure(attributes, **settings):
    for name, value in settings.items():
        attributes = getattr(attributes, f"set_{name}")(value)
    return attributes


def packed(shape, order):
    """Strides that pack `shape` with the axes of `order` running from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return strides


def row_major(shape):
    return packed(shape, range(len(shape)))


def channels_last(shape):
    return packed(shape, [0, *range(2, len(shape)), 1])


def column_major(shape):
    rank = len(shape)
    return packed(shape, [*range(rank - 2), rank - 1, rank - 2])


def gapped(shape):
    """No axis is contiguous."""
    return [2 * stride for stride in row_major([size + 1 for size in shape])]


class Net:
    """A graph together with the arrays that feed it."""

    def __init__(self, dtype=np.float32):
        self.dtype = dtype
        self.graph = fe.Graph().set_io_data_type(data_type(dtype))
        self.feeds = {}
        self.rng = np.random.default_rng(0)

    def input(self, values, layout=row_major, dtype=None):
        """`layout` is a list of strides, or a function from the shape to one."""
        array = np.asarray(values).astype(dtype or self.dtype)
        attributes = configure(
            fe.Tensor_attributes(),
            name=f"input{len(self.feeds)}",
            dim=list(array.shape),
            stride=layout(array.shape) if callable(layout) else layout,
            data_type=data_type(array.dtype),
        )
        tensor = self.graph.tensor(attributes)
        self.feeds[tensor] = array
        return tensor

    def random(self, shape, layout=row_major, scale=1.0, dtype=None):
        return self.input(self.rng.standard_normal(shape) * scale, layout, dtype)

    def integers(self, shape, layout=row_major, dtype=None):
        """An input of integers so small that sums of their products are exact in every type and order."""
        return self.input(self.rng.integers(-2, 3, shape), layout, dtype)

    def exact(self, *tensors):
        return [exact(self.feeds[tensor]) for tensor in tensors]

    def op(self, mode, *inputs, **settings):
        attributes = configure(fe.Pointwise_attributes(), mode=fe.PointwiseMode_t[mode], **settings)
        return self.graph.pointwise(*inputs, attributes)

    def conv(self, x, w, **settings):
        return self.graph.conv_fprop(x, w, configure(fe.Conv_attributes(), **settings))

    def dgrad(self, dy, w, **settings):
        return self.graph.conv_dgrad(dy, w, configure(fe.Conv_attributes(), **settings))

    def wgrad(self, dy, x, **settings):
        return self.graph.conv_wgrad(dy, x, configure(fe.Conv_attributes(), **settings))

    def pool(self, x, mode=MAX, **settings):
        attributes = configure(fe.Resample_attributes(), resampling_mode=fe.ResampleMode_t[mode], **settings)
        return self.graph.resample(x, attributes)

    def matmul(self, a, b, **settings):
        return self.graph.matmul(a, b, configure(fe.Matmul_attributes(), **settings))

    def reshape(self, x, dim):
        return self.graph.reshape(x, fe.Reshape_attributes().set_dim(dim))

    def transpose(self, x, permutation):
        return self.graph.transpose(x, fe.Transpose_attributes().set_permutation(permutation))

    def concatenate(self, inputs, axis):
        return self.graph.concatenate(inputs, fe.Concatenate_attributes().set_axis(axis))

    def reduce(self, x, mode, axes):
        return self.graph.reduction(x, fe.Reduction_attributes().set_mode(fe.ReductionMode_t[mode]).set_axes(axes))

    def run(self, handle, *outputs):
        """The values of `outputs`: one array for one tensor, else a list."""
        for tensor in outputs:
            tensor.set_output(True)
        results = self.graph.run(self.feeds, handle)
        return results[outputs[0]] if len(outputs) == 1 else [results[tensor] for tensor in outputs]

    def each_plan(self, handle, *outputs):
        """Runs every plan, and yields its index with its results by tensor."""
        for tensor in outputs:
            tensor.set_output(True)
        graph = self.graph.build_operation_graph(handle).build_plans(fe.BuildPlanPolicy_t.ALL)
        for index in range(graph.get_execution_plan_count()):
            if handle.device.startswith("cuda"):
                dirty_the_memory_pool(sum(8 * np.prod(tensor.get_dim()) for tensor in outputs))
            yield index, graph.build_plan_at_index(index).run(self.feeds, handle)


def favour_configs(monkeypatch, is_wanted):
    """Ranks first a few reduction configs of a kind that the cost model may choose only for larger tensors."""

    def ranked(problem, target):
        options = all_configs(problem, target)
        wanted = [config for _, config in options if is_wanted(config, problem)]
        return [*((0, config) for config in wanted[:: 1 + len(wanted) // 3]), options[0]]

    monkeypatch.setattr("frontend.backends.gpu.reduction.engines.ranked_configs", ranked)


def dirty_the_memory_pool(size):
    """Fills CuPy's pool with garbage. Otherwise a plan that skips a tile would find the last plan's answer there."""
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()
    cupy.full(int(size) + 2**24, 0xFF, "uint8")


def exact(array):
    return torch.from_numpy(np.asarray(array).astype(np.float64))


def rounded(tensor, dtype):
    return exact(tensor.numpy().astype(dtype))


def assert_close(actual, expected, through=None, label=""):
    """Allows one rounding to the result's type, plus the error of accumulating in the compute type.

    `through` is the type of intermediate tensors, where a rounding that falls the other way spreads further.
    """
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, label
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    noise = 64 * float(np.finfo(np.promote_types(np.float32, f"f{actual.itemsize}")).eps)
    if through:
        noise += 2 * float(ml_dtypes.finfo(through).eps)
    rtol = float(ml_dtypes.finfo(actual.dtype).eps)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=rtol, atol=noise * scale, err_msg=label)


def assert_equal(actual, expected, label=""):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape, label
    wide = np.int64 if actual.dtype.kind == expected.dtype.kind == "i" else np.float64
    np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide), err_msg=label)


def pad(x, pre, post, value=0.0):
    return F.pad(x, [size for pair in zip(pre[::-1], post[::-1], strict=True) for size in pair], value=value)


def edge_padded(x, pre, post):
    for axis, (before, after) in enumerate(zip(pre, post, strict=True), x.ndim - len(pre)):
        x = x.index_select(axis, torch.arange(-before, x.shape[axis] + after).clamp(0, x.shape[axis] - 1))
    return x


def conv_reference(x, w, stride=1, dilation=1, padding=None, pre_padding=None, post_padding=None):
    rank = x.ndim - 2
    padding = padding or [0] * rank
    x = pad(x, pre_padding or padding, post_padding or padding)
    convolve = [F.conv1d, F.conv2d, F.conv3d][rank - 1]
    return convolve(x, w, stride=stride, dilation=dilation, groups=x.shape[1] // w.shape[1])


def pool_reference(
    x, mode, window, stride=None, dilation=None, pre_padding=None, post_padding=None, ceil_mode=False, padding_mode=None
):
    """Values and index, from explicit windows: PyTorch's pooling has no unequal padding or dilated average."""
    stride, dilation = stride or window, dilation or [1] * len(window)
    pre_padding, post_padding = pre_padding or [0] * len(window), post_padding or [0] * len(window)
    overhangs = []
    for size, cells, step, gap, pre, post in zip(
        x.shape[2:], window, stride, dilation, pre_padding, post_padding, strict=True
    ):
        room = pre + size + post - gap * (cells - 1) - 1
        overhangs.append(-room % step if ceil_mode and room + -room % step < pre + size else 0)

    def seen(values, fill):
        values = pad(values, [0] * len(window), overhangs, fill)
        for axis, (cells, step, gap) in enumerate(zip(window, stride, dilation, strict=True), 2):
            values = values.unfold(axis, gap * (cells - 1) + 1, step)[..., ::gap]
        return values.flatten(x.ndim)

    fill = -torch.inf if mode == MAX and padding_mode is not fe.PaddingMode_t.ZERO_PAD else 0.0
    is_edge = padding_mode is fe.PaddingMode_t.EDGE_VAL_PAD and mode in (MAX, AVG_INCLUDE)
    whole = edge_padded(x, pre_padding, post_padding) if is_edge else pad(x, pre_padding, post_padding, fill)
    if mode == MAX:
        return seen(whole, -torch.inf).max(-1)
    counts = seen(pad(torch.ones_like(x), pre_padding, post_padding, float(mode == AVG_INCLUDE)), 0.0).sum(-1)
    return seen(whole, 0.0).sum(-1) / counts.clamp(min=1), None
