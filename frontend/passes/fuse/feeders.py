"""Gives a matrix-vector product the groups that its kernel can run on the way.

Such a product waits for memory, and its vector is small. So each thread block can compute the vector for itself, even
if that takes a norm, and can multiply a second matrix by it, as a gated MLP needs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from frontend.ir import Node, Role, Value
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.sizes import is_fixed, is_multiple
from frontend.ops.matmul import Matmul

from .rules import has_random

ACCESS_BYTES = 16
ROW_BYTES = range(512, 2**15 + 1, ACCESS_BYTES)  # enough for a warp to load, and few enough for a block's registers
MAX_VECTOR_NODES, MAX_VECTOR_BYTES = 32, 2**16  # of the work that each block repeats, and of what that work loads


class VectorProduct(NamedTuple):
    """A matmul of one vector and one matrix, whose rows are contiguous and aligned."""

    vector: Value  # (K,)
    matrix: Value  # (N, K)

    @staticmethod
    def of(node: Node | None) -> VectorProduct | None:
        if not (node and isinstance(node.op, Matmul) and all(dim == 1 for dim in node.op.dims[:-2])):
            return None
        a, b = node.inputs
        left, right = a.viewed(a.dims[-2:], a.strides[-2:]), b.viewed(b.dims[:-3:-1], b.strides[:-3:-1])
        vector, matrix = (left, right) if left.dims[0] == 1 else (right, left)
        (_, k), (pitch, step), size = matrix.dims, matrix.strides, TYPES[matrix.dtype].size
        if not (vector.dims[0] == 1 and is_fixed(k, step) and k * size in ROW_BYTES and step == 1):
            return None
        if matrix.alignment < ACCESS_BYTES or not is_multiple(pitch * size, ACCESS_BYTES):
            return None
        return VectorProduct(vector.viewed((k,), vector.strides[1:]), matrix)


def attach_feeders(groups: Sequence[Group]) -> list[Group]:
    products = {group.anchor: product for group in groups if (product := _product(group))}
    if not products:
        return list(groups)
    readers: dict[Value, list[Group]] = defaultdict(list)
    for group in groups:
        for storage in {value.storage for node in group.nodes for value in node.inputs}:
            readers[storage].append(group)

    feeders: dict[Group, list[Group]] = defaultdict(list)
    partners = set[Group]()
    for group in groups:
        (result, *others), fed = group.stores, readers[group.stores[0].storage]
        if others or result.storage.role is not Role.VIRTUAL or not all(each.anchor in products for each in fed):
            continue
        if not group.anchor and _is_cheap(group):
            if all(_is_only_vector(result, each, products[each.anchor]) for each in fed):
                for each in fed:
                    feeders[each].insert(0, group)
        elif group.anchor in products and len(fed) == 1 and partners.isdisjoint([group, *fed]):
            if _are_partners(group, fed[0], products[group.anchor], products[fed[0].anchor]):
                feeders[fed[0]].append(group)
                partners.update([group, *fed])
    attached = {feeder for each in feeders.values() for feeder in each}
    return [replace(g, feeders=tuple(feeders[g])) if g in feeders else g for g in groups if g not in attached]


def _product(group: Group) -> VectorProduct | None:
    return None if group.reductions else VectorProduct.of(group.anchor)


def _is_cheap(group: Group) -> bool:
    """Whether a group gives one vector, with little work."""
    if not is_fixed(*group.dims) or prod(group.dims) != max(group.dims) or group.stores[0].dims != group.dims:
        return False
    loaded = sum(prod(group.dims) * TYPES[value.dtype].size for value in group.loads if prod(value.dims) > 1)
    return len(group.nodes) <= MAX_VECTOR_NODES and loaded <= MAX_VECTOR_BYTES and not has_random(group.nodes)


def _is_only_vector(result: Value, reader: Group, product: VectorProduct) -> bool:
    """Whether a product reads a result as its vector, and in no other way."""
    length = max(result.dims)
    flat = result.viewed((length,), (result.strides[result.dims.index(length)],))
    return flat.is_at(product.vector) and all(v.storage is not result.storage for v in (product.matrix, *reader.loads))


def _are_partners(first: Group, second: Group, ours: VectorProduct, theirs: VectorProduct) -> bool:
    """Whether two products are alike, and the second one's epilogue reads the first one's result element by element."""
    assert first.anchor and second.anchor
    (result,), operands = first.stores, (*second.anchor.inputs, *second.loads)
    return (
        [value for value in operands if value.storage is result.storage] == [result]
        and ours.vector.is_at(theirs.vector)
        and (first.dims, ours.matrix.dtype) == (second.dims, theirs.matrix.dtype)
        and first.anchor.arithmetic is second.anchor.arithmetic
    )
