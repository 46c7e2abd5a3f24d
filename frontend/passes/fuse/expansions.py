"""Gives a matmul of few rows the pointwise work that expands its quantized weights, so that they need not be stored."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import prod

from frontend.ir import Node, Role, Value
from frontend.ir.dtypes import SIXTEEN_BIT, TYPES
from frontend.ir.group import Group
from frontend.ir.sizes import is_multiple
from frontend.ops.matmul import Matmul
from frontend.ops.nibbles import Unpack
from frontend.ops.pointwise import Pointwise

from .views import Views, fills

MAX_ROWS = 32  # beyond this, a kernel that streams the weights reads them more than once


def split_pairs(nodes: Sequence[Node]) -> list[Node]:
    """Restates pointwise work on unpacked nibbles with an axis for a byte's pair, without which it could not fuse."""
    if not any(isinstance(node.op, Unpack) for node in nodes):
        return list(nodes)
    views, paired, result = Views(nodes), set[Value](), []
    for node in nodes:
        sources = [v for v in node.inputs if v.storage in paired and fills(v, node.op.dims)]
        if isinstance(node.op, Pointwise) and sources and (pairs := _in_pairs(sources[0])):
            (node,) = views.restated([node], sources[0], pairs) or [node]
            paired.add(node.outputs[0].storage)
        elif isinstance(node.op, Unpack):
            paired.add(node.outputs[0].storage)
        result.append(node)
    return result


def _in_pairs(value: Value) -> Value | None:
    dims, strides = value.dims, value.strides
    axis = next((axis for axis, dim in enumerate(dims) if strides[axis] == 1 and dim != 1), None)
    if axis is None or not is_multiple(dims[axis], 2):
        return None
    split = (*dims[:axis], dims[axis] // 2, 2, *dims[axis + 1 :]), (*strides[:axis], 2, 1, *strides[axis + 1 :])
    return value if dims[axis] == 2 else value.viewed(*split)


def has_few_rows(node: Node) -> bool:
    """Whether a node multiplies a few rows by one 16-bit matrix."""
    if not isinstance(node.op, Matmul) or node.inputs[1].dtype not in SIXTEEN_BIT or prod(node.op.b[:-2]) != 1:
        return False
    return prod(node.op.dims[:-1]) <= MAX_ROWS


def attach_expansions(groups: Sequence[Group]) -> list[Group]:
    makers = {group.stores[0].storage: group for group in groups if _expands(group)}
    if not makers:
        return list(groups)
    readers = Counter(value.storage for group in groups for node in group.nodes for value in node.inputs)

    def expansion(group: Group) -> Group | None:
        if not (group.anchor and isinstance(group.anchor.op, Matmul)) or group.reductions:
            return None
        weights = group.anchor.inputs[1]
        maker = makers.get(weights.storage) if readers[weights.storage] == 1 else None
        is_whole = maker and prod(maker.dims) == prod(weights.dims) == prod(weights.storage.dims)
        return maker if is_whole and has_few_rows(group.anchor) else None

    found = {group: maker for group in groups if (maker := expansion(group))}
    attached = set(found.values())
    return [replace(g, expansion=found[g]) if g in found else g for g in groups if g not in attached]


def _expands(group: Group) -> bool:
    """Whether a group is pointwise, gives one virtual tensor, and reads as many codes of at most 8 bits."""
    if group.anchor or len(group.stores) > 1 or group.stores[0].storage.role is not Role.VIRTUAL:
        return False
    if not all(isinstance(node.op, Pointwise) for node in group.epilogue):
        return False
    has_bytes = any(fills(value, group.dims) and TYPES[value.dtype].size == 1 for value in group.loads)
    return has_bytes or any(isinstance(node.op, Unpack) for node in group.epilogue)
