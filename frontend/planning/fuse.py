"""Cuts the graph into groups, each of which becomes one kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from ..ir import Node, Role, Value
from ..layout import Dims
from ..ops.pointwise import Pointwise
from ..ops.product import Product

# These keep a kernel's arguments few, and its compilation short.
MAX_NODES = 64
MAX_OPERANDS = 12


@dataclass(frozen=True, eq=False)
class Group:
    """An optional anchor, then pointwise nodes whose results have the dimensions of the anchor's."""

    anchor: Node | None
    epilogue: tuple[Node, ...]
    stores: tuple[Value, ...]  # the results that must reach memory
    prologue: Group | None = None  # pointwise work whose one result is read only as a product's first input

    @staticmethod
    def of(anchor: Node) -> Group:
        return Group(anchor, (), anchor.outputs)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return (*(self.prologue.nodes if self.prologue else ()), *filter(None, [self.anchor]), *self.epilogue)

    @property
    def dims(self) -> Dims:
        return self.nodes[-1].op.dims

    @property
    def is_product(self) -> bool:
        return self.anchor is not None and isinstance(self.anchor.op, Product)

    @property
    def loads(self) -> tuple[Value, ...]:
        """What the epilogue reads from memory."""
        own = {value for node in (self.anchor, *self.epilogue) if node for value in node.outputs}
        return tuple(dict.fromkeys(value for node in self.epilogue for value in node.inputs if value not in own))


@dataclass(eq=False)
class _Draft:
    nodes: list[Node] = field(default_factory=list)
    time: int = 0  # groups run in this order
    is_read: bool = False  # by another group; until then it may still move to the end

    @property
    def has_anchor(self) -> bool:
        return bool(self.nodes) and not isinstance(self.nodes[0].op, Pointwise)


def fuse(nodes: Sequence[Node]) -> list[Group]:
    makers: dict[Value, _Draft] = {}
    clock = count()
    for node in nodes:
        sources = list(dict.fromkeys(makers[v.storage] for v in node.inputs if v.storage in makers))
        host, *guests = _partners(node, sources, makers) or [_Draft()]
        for joining in (*(member for guest in guests for member in guest.nodes), node):
            host.nodes.append(joining)
            makers |= dict.fromkeys(joining.outputs, host)
        if not host.is_read:
            host.time = next(clock)
        for source in sources:
            source.is_read |= source is not host

    drafts = sorted(set(makers.values()), key=lambda draft: draft.time)
    shared = {v.storage for d in drafts for node in d.nodes for v in node.inputs if makers.get(v) is not d}
    return _attach_prologues([_finish(draft, shared) for draft in drafts])


def _attach_prologues(groups: list[Group]) -> list[Group]:
    readers = Counter(value.storage for group in groups for node in group.nodes for value in node.inputs)
    prologues = {
        group.stores[0]: group
        for group in groups
        if not group.anchor and [(value.role, readers[value]) for value in group.stores] == [(Role.VIRTUAL, 1)]
    }
    groups = [replace(g, prologue=prologues[g.nodes[0].inputs[0]]) if _takes(g, prologues) else g for g in groups]
    attached = {group.prologue for group in groups}
    return [group for group in groups if group not in attached]


def _takes(group: Group, prologues: dict[Value, Group]) -> bool:
    return group.is_product and group.nodes[0].inputs[0] in prologues


def _partners(node: Node, sources: list[_Draft], makers: dict[Value, _Draft]) -> list[_Draft]:
    """The group that a node joins, then the groups that move in with it."""
    if not isinstance(node.op, Pointwise) or not sources:
        return []
    viewed = {makers.get(value.base) for value in node.inputs if value.base}  # a view is read from memory
    latest = max(sources, key=lambda draft: draft.time)
    partners: list[_Draft] = []
    for draft in sorted(sources, key=lambda draft: (not draft.has_anchor, -draft.time)):
        # A group that others read cannot move, so it only takes a node whose other inputs come before it.
        is_possible = not (draft.is_read or draft.has_anchor) if partners else not draft.is_read or draft is latest
        if is_possible and draft not in viewed and draft.nodes[0].op.dims == node.op.dims:
            if _fits([node, *(member for partner in (*partners, draft) for member in partner.nodes)]):
                partners.append(draft)
    return partners


def _fits(nodes: list[Node]) -> bool:
    loads = {value for node in nodes for value in node.inputs} - {value for node in nodes for value in node.outputs}
    outputs = [value for node in nodes for value in node.outputs if value.role is Role.OUTPUT]
    return len(nodes) <= MAX_NODES and len(loads) + len(outputs) <= MAX_OPERANDS


def _finish(draft: _Draft, shared: set[Value]) -> Group:
    stores = tuple(v for node in draft.nodes for v in node.outputs if v.role is Role.OUTPUT or v in shared)
    if draft.has_anchor:
        return Group(draft.nodes[0], tuple(draft.nodes[1:]), stores)
    return Group(None, tuple(draft.nodes), stores)
