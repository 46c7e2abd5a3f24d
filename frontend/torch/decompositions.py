"""The operators that PyTorch's decompositions rewrite into ones that have a translation.

It is a list, not all of Core ATen's table: an operator whose parts we could not run is faster in one piece.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import get_decompositions

from . import dropout, foreach

_WEIGHT_NORM = torch.ops.aten._weight_norm_interface.default
_NAMES = {
    "norms": """_native_batch_norm_legit native_layer_norm_backward native_group_norm_backward _fused_rms_norm
        _fused_rms_norm_backward _softmax_backward_data _log_softmax_backward_data _safe_softmax""",
    "activations": """tanh_backward sigmoid_backward leaky_relu_backward hardsigmoid_backward hardswish_backward elu
        elu_backward celu softplus softplus_backward mish mish_backward glu glu_backward threshold _prelu_kernel
        _prelu_kernel_backward log_sigmoid_forward log_sigmoid_backward native_dropout_backward""",
    "arithmetic": "addcmul addcdiv lerp sgn nan_to_num isposinf isneginf xlogy deg2rad rad2deg dot mv",
    "reductions": "all aminmax count_nonzero nansum logsumexp linalg_vector_norm trace",
    "losses": """mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward
        binary_cross_entropy_with_logits""",
    "movement": """stack roll rot90 tril triu select_backward pixel_shuffle pixel_unshuffle channel_shuffle unsafe_split
        unsafe_split_with_sizes reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d diagonal_backward diag_embed im2col col2im""",
    "factories": """zeros_like ones_like empty_like new_zeros new_ones new_full new_empty new_empty_strided fill zero
        eye""",
}


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    operators = [getattr(torch.ops.aten, name) for names in _NAMES.values() for name in names.split()]
    return {
        **get_decompositions(operators),
        **dropout.DECOMPOSITIONS,
        **foreach.DECOMPOSITIONS,
        torch.ops.aten.full_like.default: _full_like,
        _WEIGHT_NORM: _weight_norm,
    }


def _weight_norm(direction: torch.Tensor, length: torch.Tensor, axis: int = 0) -> Any:
    """PyTorch's decomposition takes one norm of a whole vector, where its kernels take one of each element."""
    decomposition = get_decompositions([_WEIGHT_NORM])[_WEIGHT_NORM]
    if direction.dim() > 1:
        return decomposition(direction, length, axis)
    return tuple(each.squeeze(1) for each in decomposition(direction.unsqueeze(1), length.unsqueeze(1), 0))


def _full_like(x: torch.Tensor, value: Any, **options: Any) -> Any:
    """As `full`, so that the graph need not compute x for its shape alone."""
    like = torch.empty_like(x, **options)
    if like.layout != torch.strided or options.get("pin_memory"):
        return NotImplemented
    order = like.dim_order()
    full = torch.full([like.shape[axis] for axis in order], value, dtype=like.dtype, device=like.device)
    return full if list(order) == sorted(order) else full.permute([order.index(axis) for axis in range(like.dim())])
