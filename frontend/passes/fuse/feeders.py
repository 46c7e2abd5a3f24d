"""Gives a thin product the groups that its kernel can run on the way.

Such a product waits for memory, and its vectors are small. So each thread block can multiply a second matrix by them,
as a gated MLP needs. If there is one vector, the block can also compute it for itself, even if that takes a norm.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import prod

from frontend.ir import Role, Value
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.sizes import is_fixed

from .products import Products, ThinProduct
from .rules import has_random

MAX_VECTOR_NODES, MAX_VECTOR_BYTES = 32, 2**16  # of the work that each block repeats, and of what that work loads


def attach_feeders(groups: Sequence[Group], products: Products) -> list[Group]:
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


def _is_cheap(group: Group) -> bool:
    """Whether a group gives one vector, with little work."""
    if not is_fixed(*group.dims) or prod(group.dims) != max(group.dims) or group.stores[0].dims != group.dims:
        return False
    loaded = sum(prod(group.dims) * TYPES[value.dtype].size for value in group.loads if prod(value.dims) > 1)
    return len(group.nodes) <= MAX_VECTOR_NODES and loaded <= MAX_VECTOR_BYTES and not has_random(group.nodes)


def _is_only_vector(result: Value, reader: Group, product: ThinProduct) -> bool:
    """Whether a product reads a result as its vector, and in no other way."""
    length = max(result.dims)
    flat = result.viewed((length,), (result.strides[result.dims.index(length)],))
    is_vector = product.has_one_vector and flat.is_at(product.vector)
    return is_vector and all(value.storage is not result.storage for value in (product.matrix, *reader.loads))


def _are_partners(first: Group, second: Group, ours: ThinProduct, theirs: ThinProduct) -> bool:
    """Whether two products are alike, and the second one's epilogue reads the first one's result element by element."""
    assert first.anchor and second.anchor
    (result,), operands = first.stores, (*second.anchor.inputs, *second.loads)
    return (
        [value for value in operands if value.storage is result.storage] == [result]
        and ours.vectors.is_at(theirs.vectors)
        and (first.dims, ours.matrix.dtype) == (second.dims, theirs.matrix.dtype)
        and first.anchor.arithmetic is second.anchor.arithmetic
    )
