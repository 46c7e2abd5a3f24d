"""Gather, the norms, softmax and gating, each as operands, a PyTorch function and one of our graphs."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

import frontend as fe
from benchmarks.problem import TYPES, Problem, Workload, new_graph, random_tensor

EPSILON, MOMENTUM = 1e-5, 0.1
Tensor, Tensors = fe.Tensor_attributes, Sequence[fe.Tensor_attributes]


def gather(row: Workload) -> Problem:
    indices = torch.randint(row["x"][0], row["indices"], device="cuda")
    return problem(
        row,
        [data(row), indices],
        lambda x, indices: [F.embedding(indices, x)],
        lambda graph, *inputs: [graph.gather(*inputs, fe.Gather_attributes().set_axis(row["axis"]))],
    )


def layernorm(row: Workload) -> Problem:
    return problem(
        row,
        [data(row), parameter(row), parameter(row)],
        lambda x, scale, bias: [F.layer_norm(x, x.shape[1:], scale[0], bias[0], EPSILON)],
        lambda graph, *inputs: graph.layernorm(*inputs, fe.Layernorm_attributes().set_epsilon(EPSILON))[:1],
    )


def layernorm_backward(row: Workload) -> Problem:
    x = data(row)
    variance, mean = torch.var_mean(x.float(), 1, correction=0, keepdim=True)

    def pytorch(dy: torch.Tensor, x: torch.Tensor, scale: torch.Tensor, *saved: torch.Tensor) -> list[torch.Tensor]:
        backward = torch.ops.aten.native_layer_norm_backward
        dx, dscale, dbias = backward(dy, x, x.shape[1:], *saved, scale[0], scale[0], [True] * 3)
        return [dx, dscale[None], dbias[None]]

    def ours(graph: fe.Graph, dy: Tensor, x: Tensor, scale: Tensor, *saved: Tensor) -> Tensors:
        attributes = fe.Layernorm_backward_attributes().set_saved_mean_and_inv_variance(*saved)
        return graph.layernorm_backward(dy, x, scale, attributes)

    return problem(row, [data(row), x, parameter(row), mean, (variance + EPSILON).rsqrt()], pytorch, ours)


def rmsnorm(row: Workload) -> Problem:
    return problem(
        row,
        [data(row), parameter(row)],
        lambda x, scale: [F.rms_norm(x, x.shape[1:], scale[0], EPSILON)],
        lambda graph, *inputs: graph.rmsnorm(*inputs, fe.Rmsnorm_attributes().set_epsilon(EPSILON))[:1],
    )


def softmax(row: Workload) -> Problem:
    return problem(
        row,
        [data(row)],
        lambda x: [F.softmax(x, 1)],
        lambda graph, x: [graph.softmax(x, fe.Softmax_attributes().set_axis(1))],
    )


def silu_mul(row: Workload) -> Problem:
    return problem(
        row, [data(row), data(row)], lambda gate, x: [F.silu(gate) * x], lambda graph, gate, x: [graph.swish(gate) * x]
    )


def batchnorm_relu(row: Workload) -> Problem:
    """Its results are y, the mean, the inv_variance, and the next running mean and variance."""

    def pytorch(x: torch.Tensor, *per_channel: torch.Tensor) -> list[torch.Tensor]:
        batch_norm = torch.ops.aten._native_batch_norm_legit_functional
        y, *statistics = batch_norm(x, *(vector.flatten() for vector in per_channel), True, MOMENTUM, EPSILON)
        return [F.relu(y), *(vector.view_as(per_channel[0]) for vector in statistics)]

    def ours(graph: fe.Graph, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensors:
        attributes = fe.Batchnorm_attributes().set_epsilon(EPSILON).set_previous_running_stats(mean, variance, MOMENTUM)
        y, *statistics = graph.batchnorm(x, scale, bias, attributes)
        return [graph.relu(y), *statistics]

    return problem(row, [data(row), *(parameter(row).float().abs() for _ in range(4))], pytorch, ours)


def batchnorm_backward(row: Workload) -> Problem:
    x = data(row)
    variance, mean = torch.var_mean(x.float(), (0, 2, 3), correction=0, keepdim=True)

    def pytorch(dy: torch.Tensor, x: torch.Tensor, *per_channel: torch.Tensor) -> list[torch.Tensor]:
        scale, *saved = (vector.flatten() for vector in per_channel)
        backward = torch.ops.aten.native_batch_norm_backward
        dx, *sums = backward(dy, x, scale, None, None, *saved, True, EPSILON, [True] * 3)
        return [dx, *(vector.view_as(per_channel[0]) for vector in sums)]

    def ours(graph: fe.Graph, dy: Tensor, x: Tensor, scale: Tensor, *saved: Tensor) -> Tensors:
        attributes = fe.Batchnorm_backward_attributes().set_saved_mean_and_inv_variance(*saved)
        return graph.batchnorm_backward(dy, x, scale, attributes)

    return problem(row, [data(row), x, parameter(row).float(), mean, (variance + EPSILON).rsqrt()], pytorch, ours)


def groupnorm32_swish(row: Workload) -> Problem:
    attributes = fe.Groupnorm_attributes().set_groups(32).set_epsilon(EPSILON)
    return problem(
        row,
        [data(row), parameter(row), parameter(row)],
        lambda x, scale, bias: [F.silu(F.group_norm(x, 32, scale.flatten(), bias.flatten(), EPSILON))],
        lambda graph, *inputs: [graph.swish(graph.groupnorm(*inputs, attributes)[0])],
    )


def data(row: Workload) -> torch.Tensor:
    return random_tensor(row["x"], TYPES[row["dtype"]][0], row.get("layout", "contiguous"))


def parameter(row: Workload) -> torch.Tensor:
    return data(row | {"x": [size if axis == 1 else 1 for axis, size in enumerate(row["x"])]})


def problem(
    row: Workload, inputs: list[torch.Tensor], pytorch: Callable[..., list[torch.Tensor]], ours: Callable[..., Tensors]
) -> Problem:
    """The outputs get PyTorch's types, and our layouts."""
    graph = new_graph(row)
    tensors = [graph.tensor_like(x) for x in inputs]
    results, outputs = ours(graph, *tensors), []
    for result, theirs in zip(results, pytorch(*inputs), strict=True):
        result.set_output(True).set_data_type(TYPES[str(theirs.dtype).removeprefix("torch.")][1])
        outputs.append(theirs.new_empty_strided(result.get_dim(), result.get_stride()))
    expected = pytorch(*(x.float() if x.is_floating_point() else x for x in inputs))
    return Problem([*inputs, *outputs], graph, [*tensors, *results], pytorch, expected, TYPES[row["dtype"]][2])
