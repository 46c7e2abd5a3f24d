"""More operators on PyTorch tensors."""

import torch

import frontend as fe
from frontend.cudnn.errors import unsupported
from frontend.cudnn.ops.formulas import Tensor, differentiable
from frontend.cudnn.ops.norm import layer_norm, rms_norm, rows

__all__ = ["layer_norm", "moe_grouped_matmul", "rms_norm", "swiglu_mlp"]

moe_grouped_matmul = unsupported("moe_grouped_matmul")


def swiglu_mlp(x: torch.Tensor, Wg: torch.Tensor, Wu: torch.Tensor, Wd: torch.Tensor) -> torch.Tensor:
    """`(silu(x @ Wg.T) * (x @ Wu.T)) @ Wd.T`."""
    return _swiglu(x=rows(x), Wg=Wg, Wu=Wu, Wd=Wd).view(x.shape)


@differentiable(x="ROWS width", Wg="hidden width", Wu="hidden width", Wd="width hidden")
def _swiglu(graph: fe.Graph, x: Tensor, Wg: Tensor, Wu: Tensor, Wd: Tensor) -> Tensor:
    return (graph.swish(x @ Wg.T) * (x @ Wu.T)).set_data_type(x.dtype) @ Wd.T
