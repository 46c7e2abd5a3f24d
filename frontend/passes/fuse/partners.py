"""Joins matmuls of one input, such as those for Q, K and V, or for the halves of a gate, so that one kernel runs them.

*Partners* have equal matrices, and lie side by side in each tile: one epilogue sees all their sums.
*Siblings* may differ in width and have followers. They lie end to end along the columns, each with its own epilogue.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import combinations
from math import prod

from frontend.ir import Node, Role, Value
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ops.experts import GroupedMatmul
from frontend.ops.matmul import Matmul

from .products import ACCESS_BYTES, Products
from .rules import MAX_NODES, MAX_OPERANDS, has_random

MAX_PRODUCTS = 3
MAX_DISTANCE = 8  # in groups; a product that moves holds its result, or its inputs, for longer


def attach_partners(groups: Sequence[Group], thin: Products) -> list[Group]:
    """Partners go first, as only they can form a gate. Thin products share launches instead."""

    def is_free(group: Group) -> bool:
        is_product = group.is_anchored_by(Matmul | GroupedMatmul) and group.anchor not in thin
        return is_product and group.inner == group.partners and not group.reductions

    def partner_key(group: Group) -> Hashable:
        return _key(group) if is_free(group) and not group.followers else None

    def sibling_key(group: Group) -> Hashable:
        return (
            _sibling_key(group) if is_free(group) and group.is_anchored_by(Matmul) and _are_independent(group) else None
        )

    ordered = _joined_in_order(groups, partner_key, _as_partners)
    if len(ordered) < len(groups):
        ordered = _without_private_stores(ordered, set(ordered) - set(groups))
    return _joined_in_order(ordered, sibling_key, _as_siblings)


def are_partners(group: Group) -> bool:
    """Whether all of a group's feeders differ from it only in their matrices and their epilogues."""
    return all(feeder.anchor and _key(feeder) == _key(group) for feeder in group.feeders)


def end_to_end(group: Group) -> Group:
    """The same products with no partners among them. The widest has the others as its siblings."""
    wholes = (replace(each, siblings=()) for each in group.with_siblings)
    products = (product for each in wholes for product in (*each.feeders, each.without_feeders))
    widest, *others = sorted(products, key=lambda product: -product.dims[-1])
    return replace(widest, siblings=tuple(others))


def _key(group: Group) -> Hashable:
    assert (node := group.anchor)
    return node.op, node.inputs[1].dims, node.inputs[1].strides, _shared(node)


def _sibling_key(group: Group) -> Hashable:
    """None unless the matrix has a fixed shape, and aligned rows or columns."""
    assert (node := group.anchor)
    *batch, k, n = (matrix := node.inputs[1]).dims
    if not matrix.is_fixed or prod(batch) != 1 or min(k, n) == 1:
        return None
    is_aligned = max(matrix.strides[-2:]) * TYPES[matrix.dtype].size % ACCESS_BYTES == 0
    return (len(batch), *(stride == 1 for stride in matrix.strides[-2:]), _shared(node)) if is_aligned else None


def _shared(node: Node) -> Hashable:
    shared, matrix = (node.inputs[0], *node.inputs[2:]), node.inputs[1]
    places = ((value.storage, value.offset, value.dims, value.strides) for value in shared)
    return node.compute, node.allows_tf32, matrix.dtype, matrix.alignment, *places


def _joined_in_order(
    groups: Sequence[Group], key_of: Callable[[Group], Hashable], join: Callable[[Group, Group], Group | None]
) -> list[Group]:
    """Joins each group to the latest one with its key, unless that is None."""
    ordered, latest = list[Group](), dict[Hashable, Group]()
    for group in groups:
        first = latest.get(key) if (key := key_of(group)) else None
        if (
            first in ordered[-MAX_DISTANCE:]
            and (joined := join(first, group))
            and _placed(joined, first, group, ordered)
        ):
            latest[key] = joined
        else:
            latest[key] = group
            ordered.append(group)
    return ordered


def _placed(joined: Group, first: Group, second: Group, ordered: list[Group]) -> bool:
    """Puts the two in the place of the first, or else at the end, if the groups between them allow it."""
    place = ordered.index(first, -min(MAX_DISTANCE, len(ordered)))
    between = ordered[place + 1 :]
    if not any(_feeds(other, second) for other in between):
        ordered[place] = joined
    elif not any(_feeds(first, other) for other in between):
        ordered[place:] = [*between, joined]
    else:
        return False
    return True


def _as_partners(first: Group, second: Group) -> Group | None:
    """The earlier products become feeders of the last."""
    joined = replace(second, stores=(*first.stores, *second.stores), feeders=(*first.feeders, first.without_feeders))
    return joined if len(joined.feeders) < MAX_PRODUCTS and _is_one_epilogue(first, second) else None


def _as_siblings(first: Group, second: Group) -> Group | None:
    joined = replace(first, siblings=(*first.siblings, second))
    is_small = sum(1 + len(each.feeders) for each in joined.with_siblings) <= MAX_PRODUCTS
    return joined if is_small and not _feeds(first, second) else None


def _are_independent(group: Group) -> bool:
    """Whether each of a group's products could have an epilogue of its own. Only one could draw random numbers."""
    return not has_random(group.nodes) and not any(
        _feeds(first, second) for first, second in combinations((*group.feeders, group.without_feeders), 2)
    )


def _is_one_epilogue(first: Group, second: Group) -> bool:
    """Whether the second reads the first's results only element by element, and the two are small enough."""
    assert second.anchor
    whole, storages = first.side_by_side, {value.storage for value in first.stores}
    loads = {value for value in (*whole.loads, *second.loads) if value not in first.stores}
    return (
        not any(value.storage in storages for value in (*second.anchor.inputs, *loads))
        and loads.isdisjoint(value for node in second.nodes for value in node.outputs)
        and len(first.nodes) + len(second.nodes) <= MAX_NODES
        and len(loads) + len(first.stores) + len(second.stores) <= MAX_OPERANDS
    )


def _feeds(maker: Group, reader: Group) -> bool:
    storages = {value.storage for value in maker.results}
    return any(value.storage in storages for node in reader.nodes for value in node.inputs)


def _without_private_stores(groups: list[Group], joined: set[Group]) -> list[Group]:
    readers = defaultdict[Value, set[Group]](set)
    for group in groups:
        for node in group.nodes:
            for value in node.inputs:
                readers[value.storage].add(group)

    def stores(group: Group) -> tuple[Value, ...]:
        return tuple(v for v in group.stores if v.role is Role.OUTPUT or readers[v.storage] - {group})

    return [replace(group, stores=stores(group)) if group in joined else group for group in groups]
