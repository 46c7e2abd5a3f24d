"""Single layers with their epilogues, each as operands, a PyTorch function and one of our graphs."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

import frontend as fe
from benchmarks.problem import TYPES, Problem, Workload, new_graph, random_tensor

# Any other step of an epilogue adds the next input: a bias or a residual.
ACTIVATIONS = {
    "relu": (F.relu, fe.PointwiseMode_t.RELU_FWD),
    "gelu": (F.gelu, fe.PointwiseMode_t.GELU_FWD),
    "swish": (F.silu, fe.PointwiseMode_t.SWISH_FWD),
}


def convolution(row: Workload) -> Problem:
    dtype = TYPES[row["dtype"]][0]
    x, w = (random_tensor(row[name], dtype, row["layout"]) for name in "xw")
    w /= math.sqrt(w[0].numel())
    stride, padding, dilation = row["stride"], row["padding"], row["dilation"]
    groups = x.shape[1] // w.shape[1]
    conv = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}[x.ndim]

    def pytorch(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return conv(x, w, None if bias is None else bias.flatten(), stride, padding, dilation, groups)

    attributes = fe.Conv_attributes().set_stride(stride).set_padding(padding).set_dilation(dilation)
    return layer(row, [x, w], pytorch, lambda graph, x, w: graph.conv_fprop(x, w, attributes), bias_axis=1)


def convolution_gradient(row: Workload) -> Problem:
    dtype, is_dgrad = TYPES[row["dtype"]][0], row["op"] == "conv_dgrad"
    x, w = (random_tensor(row[name], dtype, row["layout"]) for name in "xw")
    w /= math.sqrt(w[0].numel())
    stride, padding, dilation = row["stride"], row["padding"], row["dilation"]
    geometry = (stride, padding, dilation, False, [0] * len(stride), x.shape[1] // w.shape[1])
    dy = random_tensor(list(torch.convolution(x, w, None, *geometry).shape), dtype, row["layout"])

    def pytorch(dy: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        unread = torch.empty_like(x if is_dgrad else w, dtype=dy.dtype)
        forward = (unread, other) if is_dgrad else (other, unread)
        gradients = torch.ops.aten.convolution_backward(dy, *forward, None, *geometry, [is_dgrad, not is_dgrad, False])
        return gradients[0 if is_dgrad else 1]

    def ours(graph: fe.Graph, *inputs: fe.Tensor_attributes) -> fe.Tensor_attributes:
        attributes = fe.Conv_attributes().set_stride(stride).set_padding(padding).set_dilation(dilation)
        return getattr(graph, row["op"])(*inputs, attributes).set_dim(row["x" if is_dgrad else "w"])

    return layer(row, [dy, w if is_dgrad else x], pytorch, ours)


def matmul(row: Workload) -> Problem:
    dtype = TYPES[row["dtype"]][0]
    batch, m, n, k = row["batch"], row["m"], row["n"], row["k"]
    a = random_tensor([batch, m, k], dtype)
    b = random_tensor([batch, k, n], dtype, "channels_last" if row["b_layout"] == "column_major" else "contiguous")
    b /= math.sqrt(k)

    def pytorch(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if batch == 1:  # Only `linear` lets cuBLAS fuse the bias.
            return F.linear(a, b[0].T, None if bias is None else bias.flatten())
        return a @ b if bias is None else torch.baddbmm(bias, a, b)

    return layer(row, [a, b], pytorch, lambda graph, a, b: graph.matmul(a, b, fe.Matmul_attributes()), bias_axis=2)


def pooling(row: Workload) -> Problem:
    x = random_tensor(row["x"], TYPES[row["dtype"]][0], row["layout"])
    return layer(row, [x], partial(pytorch_pooling, row), partial(our_pooling, row))


def pytorch_pooling(row: Workload, x: torch.Tensor) -> torch.Tensor:
    window, stride, pre, post = row["window"], row["stride"], row["pre_padding"], row["post_padding"]
    pool, fill = (F.max_pool2d, -math.inf) if row["op"] == "maxpool" else (F.avg_pool2d, 0.0)
    if row["op"] == "avgpool" and window == list(x.shape[2:]) and not any(pre + post):
        return F.adaptive_avg_pool2d(x, 1)
    if pre == post:
        return pool(x, window, stride, pre)
    return pool(F.pad(x, (pre[1], post[1], pre[0], post[0]), value=fill), window, stride)


def our_pooling(row: Workload, graph: fe.Graph, x: fe.Tensor_attributes) -> fe.Tensor_attributes:
    mode = fe.ResampleMode_t.MAXPOOL if row["op"] == "maxpool" else fe.ResampleMode_t.AVGPOOL_INCLUDE_PADDING
    attributes = (
        fe.Resample_attributes()
        .set_resampling_mode(mode)
        .set_window(row["window"])
        .set_stride(row["stride"])
        .set_pre_padding(row["pre_padding"])
        .set_post_padding(row["post_padding"])
    )
    return graph.resample(x, attributes)[0]


def layer(
    row: Workload,
    inputs: list[torch.Tensor],
    pytorch: Callable[..., torch.Tensor],
    ours: Callable[..., fe.Tensor_attributes],
    bias_axis: int = 1,
) -> Problem:
    """Appends the row's epilogue and its pooling to an operation, given in PyTorch's terms and in ours."""
    dtype, _, tolerance = TYPES[row["dtype"]]
    epilogue, layout = row.get("epilogue", []), row.get("layout", "contiguous")
    graph = new_graph(row)
    tensors = [graph.tensor_like(operand) for operand in inputs]
    y = ours(graph, *tensors)
    shape = list(y.get_dim())
    bias_shape = [size if axis == bias_axis else 1 for axis, size in enumerate(shape)]

    addends = []
    for step in epilogue:
        if step in ACTIVATIONS:
            y = graph.pointwise(y, fe.Pointwise_attributes().set_mode(ACTIVATIONS[step][1]))
        else:
            addends.append(random_tensor(bias_shape if step == "bias" else shape, dtype, layout))
            tensors.append(graph.tensor_like(addends[-1]))
            y = graph.pointwise(y, tensors[-1], fe.Pointwise_attributes().set_mode(fe.PointwiseMode_t.ADD))
    function = with_epilogue(pytorch, len(inputs), epilogue)
    if pool := row.get("pool"):
        y, function = our_pooling(pool, graph, y.set_data_type(TYPES[row["dtype"]][1])), with_pooling(function, pool)
    output = random_tensor(list(y.get_dim()), dtype, layout)
    y.set_output(True).set_stride(list(output.stride()))

    expected = function(*(operand.float() for operand in inputs + addends))
    return Problem([*inputs, *addends, output], graph, [*tensors, y], function, [expected], tolerance)


def with_pooling(operation: Callable[..., torch.Tensor], pool: Workload) -> Callable[..., torch.Tensor]:
    return lambda *inputs: pytorch_pooling(pool, operation(*inputs))


def with_epilogue(
    operation: Callable[..., torch.Tensor], arity: int, epilogue: list[str]
) -> Callable[..., torch.Tensor]:
    if epilogue[:1] == ["bias"]:  # PyTorch's operations take the bias themselves.
        arity, epilogue = arity + 1, epilogue[1:]

    def function(*inputs: torch.Tensor) -> torch.Tensor:
        y, addends = operation(*inputs[:arity]), list(inputs[arity:])
        for step in epilogue:
            y = ACTIVATIONS[step][0](y) if step in ACTIVATIONS else y + addends.pop(0)
        return y

    return function
