"""More operators on PyTorch tensors."""

import torch

import frontend as fe
from frontend.cudnn.experts import multiplied
from frontend.cudnn.ops.formulas import Tensor, differentiable
from frontend.cudnn.ops.norm import layer_norm, rms_norm, rows

__all__ = ["layer_norm", "moe_grouped_matmul", "rms_norm", "swiglu_mlp"]
_MODES = ("none", "gather", "scatter")


def moe_grouped_matmul(
    token: torch.Tensor,
    weight: torch.Tensor,
    first_token_offset: torch.Tensor,
    token_index: torch.Tensor | None = None,
    token_ks: torch.Tensor | None = None,
    mode: str = "none",
    top_k: int = 1,
) -> torch.Tensor:
    """Multiplies each expert's rows by its weight. The mode is "none", "gather" or "scatter"."""
    if mode not in _MODES:
        raise ValueError(f"the mode is {mode!r}, but must be one of {', '.join(_MODES)}")
    given = dict(token=token, weight=weight, offsets=first_token_offset, index=token_index, ks=token_ks)
    return _experts(**given, mode=mode, top_k=top_k)


@differentiable(token="one ROWS k", weight="experts k n", offsets="groups one one", index="one M one", ks="one M one")
def _experts(
    graph: fe.Graph, token: Tensor, weight: Tensor, offsets: Tensor, mode: str, top_k: int, **routing: Tensor
) -> Tensor:
    attributes = fe.Moe_grouped_matmul_attributes(mode=fe.MoeGroupedMatmulMode_t[mode.upper()], top_k=top_k)
    if mode == "scatter":  # Its indices have the tokens' rows, in whole sets of top_k.
        for each in (token, *routing.values()):
            each.set_dim((1, fe.Dim("rows", multiple=top_k), each.shape[2]))
    return multiplied(graph, attributes, token, weight, offsets, [routing.get("index"), routing.get("ks")])


def swiglu_mlp(x: torch.Tensor, Wg: torch.Tensor, Wu: torch.Tensor, Wd: torch.Tensor) -> torch.Tensor:
    """`(silu(x @ Wg.T) * (x @ Wu.T)) @ Wd.T`."""
    return _swiglu(x=rows(x), Wg=Wg, Wu=Wu, Wd=Wd).view(x.shape)


@differentiable(x="ROWS width", Wg="hidden width", Wu="hidden width", Wd="width hidden")
def _swiglu(graph: fe.Graph, x: Tensor, Wg: Tensor, Wu: Tensor, Wd: Tensor) -> Tensor:
    return (graph.swish(x @ Wg.T) * (x @ Wu.T)).set_data_type(x.dtype) @ Wd.T
