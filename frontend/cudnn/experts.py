"""A pygraph's grouped matmuls."""

from collections.abc import Sequence
from math import prod
from typing import Any

import frontend as fe

from . import enums
from .datatypes import DataType
from .declaring import Declaring, configured
from .enums import NodeType, fluent
from .nodes import operation
from .tensors import tensor, unwrapped


def multiplied(
    graph: fe.Graph,
    attributes: fe.Moe_grouped_matmul_attributes,
    token: fe.Tensor_attributes,
    weight: fe.Tensor_attributes,
    offsets: fe.Tensor_attributes,
    routing: Sequence[Any],
) -> fe.Tensor_attributes:
    """cuDNN ignores the routing tensors that a mode does not use, and takes one offset too many as the last's end."""
    index, ks, scores = [*routing[: len(attributes.routing)], None, None, None][:3]
    has_end = weight.shape[0] > 1 and prod(offsets.shape) % weight.shape[0] == 1
    attributes.set_offsets("bounds" if has_end else "starts")
    return graph.moe_grouped_matmul(token, weight, offsets, index, ks, attributes, scores)


class Experts(Declaring):
    @operation(NodeType.MOE_GROUPED_MATMUL, "OUT_0", "token weight first_token_offset token_index token_ks mode top_k")
    def moe_grouped_matmul(
        self,
        token: tensor,
        weight: tensor,
        first_token_offset: tensor,
        token_index: tensor | None = None,
        token_ks: tensor | None = None,
        mode: enums.moe_grouped_matmul_mode = enums.moe_grouped_matmul_mode.NONE,
        compute_data_type: DataType = None,
        top_k: int = 0,
        name: str = "",
        *,
        top_k_scores: tensor | None = None,
    ) -> tensor:
        settings = dict(mode=fluent(mode, fe.MoeGroupedMatmulMode_t), top_k=top_k or None)
        attributes = configured(fe.Moe_grouped_matmul_attributes(), compute_data_type, name, **settings)
        routing = [None if each is None else unwrapped(each) for each in (token_index, token_ks, top_k_scores)]
        operands = unwrapped(token), unwrapped(weight), unwrapped(first_token_offset)
        return self._wrapped(multiplied(self._graph, attributes, *operands, routing))

    @operation(NodeType.MOE_GROUPED_MATMUL_BWD, "dweight")
    def moe_grouped_matmul_bwd(
        self,
        doutput: tensor,
        token: tensor,
        first_token_offset: tensor,
        compute_data_type: DataType = None,
        name: str = "",
    ) -> tensor:
        attributes = configured(fe.Moe_grouped_matmul_attributes(), compute_data_type, name)
        operands = unwrapped(doutput), unwrapped(token), unwrapped(first_token_offset)
        return self._wrapped(self._graph.moe_grouped_matmul_bwd(*operands, attributes))
