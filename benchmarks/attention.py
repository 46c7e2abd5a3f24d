"""Attention, forward and backward, as operands, a PyTorch function and one of our graphs."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F

import frontend as fe
from benchmarks.problem import TYPES, Problem, Workload, new_graph, random_tensor

Attributes = TypeVar("Attributes", fe.SDPA_attributes, fe.SDPA_backward_attributes)


def forward(row: Workload) -> Problem:
    inputs = operands(row)

    def pytorch(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=row["causal"], enable_gqa=True)

    return problem(
        row,
        inputs,
        pytorch,
        exactly(row, *inputs)[:1],
        lambda graph, *tensors: graph.sdpa(*tensors, configured(row, fe.SDPA_attributes()))[:1],
    )


def backward(row: Workload) -> Problem:
    q, k, v = operands(row)
    do = torch.randn_like(q)
    o, stats, *gradients = exactly(row, q, k, v, do)
    seed = torch.zeros((), dtype=torch.int64, device=q.device)

    def pytorch(*inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        """What autograd calls for its flash attention."""
        *matrices, do, stats = inputs
        rest = None, None, row["q_len"], row["kv_len"], 0.0, row["causal"], seed, seed
        return torch.ops.aten._scaled_dot_product_flash_attention_backward(do, *matrices, stats[..., 0], *rest)

    return problem(
        row,
        [q, k, v, o.to(q.dtype), do, stats],
        pytorch,
        gradients,
        lambda graph, *tensors: graph.sdpa_backward(*tensors, configured(row, fe.SDPA_backward_attributes())),
    )


def operands(row: Workload) -> list[torch.Tensor]:
    shapes = [(row["heads"], row["q_len"]), *[(row["kv_heads"], row["kv_len"])] * 2]
    return [random_tensor([row["batch"], *shape, row["head_dim"]], TYPES[row["dtype"]][0]) for shape in shapes]


def configured(row: Workload, attributes: Attributes) -> Attributes:
    return attributes.set_attn_scale(row["head_dim"] ** -0.5).set_causal_mask(row["causal"])


def exactly(row: Workload, *inputs: torch.Tensor) -> list[torch.Tensor]:
    """The output, the statistics and, given dO, the gradients: in float32, a sequence at a time to save memory."""
    results = []
    for sequence in zip(*inputs, strict=True):
        q, k, v, *do = (x.float().requires_grad_() for x in sequence)
        with torch.set_grad_enabled(bool(do)):
            keys, values = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
            scores = q * row["head_dim"] ** -0.5 @ keys.mT
            if row["causal"]:
                scores = scores + torch.full_like(scores[0], -torch.inf).triu(1)
            o = scores.softmax(2) @ values
            gradients = torch.autograd.grad(o, [q, k, v], do) if do else ()
        results.append([o.detach(), scores.detach().logsumexp(2, keepdim=True), *gradients])
    return list(map(torch.stack, zip(*results, strict=True)))


def problem(
    row: Workload,
    inputs: list[torch.Tensor],
    pytorch: Callable[..., object],
    expected: list[torch.Tensor],
    declare: Callable[..., Sequence[fe.Tensor_attributes | None]],
) -> Problem:
    graph = new_graph(row)
    tensors = list(map(graph.tensor_like, inputs))
    tensors += [result.set_output(True) for result in declare(graph, *tensors)]
    outputs = [torch.empty_like(x, dtype=inputs[0].dtype) for x in expected]
    return Problem([*inputs, *outputs], graph, tensors, pytorch, expected, TYPES[row["dtype"]][2])
