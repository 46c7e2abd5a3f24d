"""Joins matmuls of one input and of equal matrices, such as those for Q, K and V, or for the halves of a gate.

A tiled kernel can then compute them side by side. It loads the input once, and one epilogue sees all the sums.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from frontend.ir import Role, Value
from frontend.ir.group import Group
from frontend.ops.experts import GroupedMatmul
from frontend.ops.matmul import Matmul

from .products import Products
from .rules import MAX_NODES, MAX_OPERANDS

MAX_PRODUCTS = 3
MAX_DISTANCE = 8  # in groups; a product that moves holds its result, or its inputs, for longer


def attach_partners(groups: Sequence[Group], thin: Products) -> list[Group]:
    """The earlier products become feeders of the last. Thin ones have kernels of their own, which share launches."""
    ordered, latest, is_joined = list[Group](), dict[Hashable, Group](), False
    for group in groups:
        is_free = group.is_anchored_by(Matmul | GroupedMatmul) and not (group.inner or group.reductions)
        key = _key(group) if is_free and group.anchor not in thin else None
        first = latest.get(key) if key else None
        if first in ordered[-MAX_DISTANCE:] and (joined := _joined(first, group, ordered)):
            latest[key], is_joined = joined, True
        else:
            latest[key] = group
            ordered.append(group)
    return _without_private_stores(ordered) if is_joined else ordered


def are_partners(group: Group) -> bool:
    """Whether all of a group's feeders differ from it only in their matrices and their epilogues."""
    return all(feeder.anchor and _key(feeder) == _key(group) for feeder in group.feeders)


def _key(group: Group) -> Hashable:
    node = group.anchor
    assert node
    shared, matrix = (node.inputs[0], *node.inputs[2:]), node.inputs[1]
    places = ((value.storage, value.offset, value.dims, value.strides) for value in shared)
    return node.op, node.compute, node.allows_tf32, matrix.dims, matrix.strides, matrix.dtype, matrix.alignment, *places


def _joined(first: Group, second: Group, ordered: list[Group]) -> Group | None:
    """Puts the two in the place of the first, or else at the end, if the groups between them allow it."""
    joined = replace(second, stores=(*first.stores, *second.stores), feeders=(*first.feeders, first.without_feeders))
    if len(joined.feeders) >= MAX_PRODUCTS or not _is_one_epilogue(first, second):
        return None
    place = ordered.index(first, -min(MAX_DISTANCE, len(ordered)))
    between = ordered[place + 1 :]
    if not any(_feeds(other, second) for other in between):
        ordered[place] = joined
    elif not any(_feeds(first, other) for other in between):
        ordered[place:] = [*between, joined]
    else:
        return None
    return joined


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
    storages = {value.storage for value in maker.stores}
    return any(value.storage in storages for node in reader.nodes for value in node.inputs)


def _without_private_stores(groups: list[Group]) -> list[Group]:
    readers = defaultdict[Value, set[Group]](set)
    for group in groups:
        for node in group.nodes:
            for value in node.inputs:
                readers[value.storage].add(group)

    def stores(group: Group) -> tuple[Value, ...]:
        return tuple(v for v in group.stores if v.role is Role.OUTPUT or readers[v.storage] - {group})

    return [replace(group, stores=stores(group)) if group.feeders else group for group in groups]
