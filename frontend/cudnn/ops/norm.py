"""Norms over the last axis of PyTorch tensors."""

from collections.abc import Sequence

import torch

import frontend as fe

from .formulas import Tensor, differentiable


def layer_norm(
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    if tuple(normalized_shape) != tuple(input.shape[-1:]):
        raise ValueError(f"normalized_shape is {tuple(normalized_shape)}, but must be the last size of {input.shape}")
    return _normalized(x=rows(input), weight=weight, bias=bias, eps=eps, is_centered=True).view(input.shape)


def rms_norm(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, eps: float = 1e-5
) -> torch.Tensor:
    return _normalized(x=rows(input), weight=weight, bias=bias, eps=eps, is_centered=False).view(input.shape)


def rows(x: torch.Tensor) -> torch.Tensor:
    return x.unsqueeze(0).flatten(0, -2)


@differentiable(x="ROWS width", weight="width", bias="width")
def _normalized(
    graph: fe.Graph, x: Tensor, eps: float, is_centered: bool, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    if is_centered:
        return graph.layernorm(x, weight, bias, fe.Layernorm_attributes(epsilon=eps, axes=(1,)))[0]
    return graph.rmsnorm(x, weight, fe.Rmsnorm_attributes(epsilon=eps, axes=(1,), bias=bias))[0]
