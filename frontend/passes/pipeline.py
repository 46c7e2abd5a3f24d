"""The order of the passes. None of them depends on the device."""

from collections.abc import Sequence

from frontend.ir import Node
from frontend.ir.group import Group

from .align_rows import share_padded_copies
from .choose_layouts import choose_layouts
from .chunk_operands import chunk_operands
from .decompose import decompose
from .drop_empty import drop_empty
from .fold_constants import fold_constants
from .fold_scales import fold_scales
from .fuse import fuse
from .fuse_score_mod import absorb_scoring
from .gather_first import gather_first
from .merge_equal import merge_equal
from .order_writes import order_writes
from .prune import prune
from .quantized_weights import kept_quantized
from .simplify_reshapes import simplify_reshapes
from .split_concat import split_at_concatenations
from .split_gates import split_gates
from .summarize_masks import summarize_masks
from .transpose_weights import transpose_weights


def operation_nodes(lowered: Sequence[Node]) -> list[Node]:
    """The passes for every back end. They leave only primitives, none of them empty, foldable, unused or repeated."""
    nodes = absorb_scoring(drop_empty(decompose(fold_scales(lowered))))
    return merge_equal(prune(fold_constants(nodes, kept_quantized(nodes))))


def kernel_groups(nodes: Sequence[Node]) -> list[Group]:
    """The further passes for a GPU, which choose layouts and fuse the nodes into groups."""
    nodes = transpose_weights(nodes)
    simplified = chunk_operands(gather_first(simplify_reshapes(nodes)))
    rearranged = share_padded_copies(split_at_concatenations(split_gates(simplified)))
    return order_writes(fuse(summarize_masks(choose_layouts(rearranged))))
