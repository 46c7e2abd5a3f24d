"""The order of the passes. None of them depends on the device."""

from collections.abc import Sequence

from ..ir import Node
from .decompose import decompose
from .empty import drop_empty
from .fold import fold_constants
from .fuse import fuse
from .group import Group
from .in_place import order_writes
from .layouts import choose_layouts
from .pieces import split_at_concatenations
from .prune import prune
from .scoring import absorb_scoring
from .widening import skip_widening


def operation_nodes(lowered: Sequence[Node]) -> list[Node]:
    """What every back end starts from: only primitives, and none that is empty, constant or unused."""
    return prune(fold_constants(absorb_scoring(drop_empty(decompose(lowered)))))


def kernel_groups(nodes: Sequence[Node]) -> list[Group]:
    """What a GPU makes of those."""
    return order_writes(fuse(choose_layouts(split_at_concatenations(skip_widening(nodes)))))
