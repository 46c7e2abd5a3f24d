"""The FLOPs and memory traffic that a group needs on any hardware, whichever engine runs it."""

from collections.abc import Callable
from math import prod

import numpy as np

from frontend.ir import Node, Value
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.loops import Side
from frontend.ir.sizes import actual
from frontend.ops.attention.primitive import Attention
from frontend.ops.contraction import Contraction
from frontend.ops.experts import GroupedMatmul
from frontend.ops.gather import Select
from frontend.ops.lookup import Lookup
from frontend.ops.scaled_matmul import ScaledMatmul


def flops(node: Node) -> int:
    """A node's FLOPs: two for each multiply-add of a GEMM or of attention. Other arithmetic is not counted."""
    if isinstance(op := node.op, Contraction):
        return 2 * sum(actual(prod(nest.sizes)) for nest in op.phases)
    if isinstance(op, GroupedMatmul):
        return 2 * actual(prod(node.inputs[0].dims) * op.dims[-1])
    if isinstance(op, ScaledMatmul):
        return 2 * actual(prod(op.nest.sizes))
    if not isinstance(op, Attention):
        return 0
    keys, values = (actual(op.named(node.inputs)[name].dims[3]) for name in "kv")
    return 2 * _visible_scores(op) * (3 * keys + 2 * values if op.is_backward else keys + values)


def traffic(group: Group, at: Callable[[int], int] = actual) -> int:
    """The bytes that move if each tensor is read or written once."""
    made = {value for node in group.nodes for value in node.outputs}
    followed = (part for each in group.with_siblings for part in (each, *each.followers)[:-1])
    passed = {value.storage for part in followed for value in part.stores}
    inputs = ((node, v) for node in group.nodes for v in node.inputs if not (v in made or v.storage in passed))
    read = {value: _elements_read(node, value, at) for node, value in inputs if not value.is_scalar}
    moved = read | {value: prod(map(at, value.dims)) for value in group.results}
    return sum(min(at(value.nbytes), count * TYPES[value.dtype].size) for value, count in moved.items())


def _elements_read(node: Node, value: Value, at: Callable[[int], int]) -> int:
    """The elements that a node reads of an input. A gather or a strided convolution may skip some."""
    op, everything = node.op, prod(map(at, value.dims))
    if (isinstance(op, Select) or (isinstance(op, Lookup) and not op.is_weighted)) and value is node.inputs[0]:
        return min(everything, prod(map(at, op.dims)))
    if isinstance(op, Contraction) and value is node.inputs[0]:
        return min(everything, prod(at(op.nest.sizes[side]) for side in (Side.BATCH, Side.ROW, Side.K)))
    return everything


def _visible_scores(op: Attention) -> int:
    """The number of scores that the causal and sliding-window masks leave."""
    (batch, heads, queries, keys), (low, high, is_bottom_right) = map(actual, op.scores), op.band
    diagonal = np.arange(queries) + (keys - queries if is_bottom_right else 0)
    first = np.zeros_like(diagonal) if low is None else (diagonal + low).clip(0, keys)
    end = keys if high is None else (diagonal + high + 1).clip(0, keys)
    return batch * heads * int((end - first).clip(0).sum())
