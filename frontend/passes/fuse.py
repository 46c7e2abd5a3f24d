"""Cuts the graph into groups, each of which becomes one kernel if it can."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from math import prod

from frontend.ir import Node, Role, Value
from frontend.ir.group import Group
from frontend.ir.layout import Dims
from frontend.ir.loops import Side
from frontend.ir.sizes import typical
from frontend.ops.contraction import Contraction
from frontend.ops.lookup import Lookup
from frontend.ops.monoid import Reduce
from frontend.ops.pointwise import Pointwise
from frontend.ops.resample.primitive import Pool
from frontend.ops.rng import Random

# These limits keep a kernel's arguments few, and its compilation short.
MAX_NODES = 64
MAX_OPERANDS = 14
MAX_PARAMETER_ELEMENTS = 2**14

_Fusable = Pointwise | Random | Reduce


@dataclass(eq=False)
class _Draft:
    nodes: list[Node] = field(default_factory=list)
    time: int = 0  # groups run in this order
    is_read: bool = False  # whether another group reads it; until then it may still move to the end

    @property
    def anchor(self) -> Node | None:
        return None if isinstance(self.nodes[0].op, _Fusable) else self.nodes[0]

    @property
    def domain(self) -> Dims:
        return self.nodes[0].op.domain


def fuse(nodes: Sequence[Node]) -> list[Group]:
    fuser, early = _Fuser(nodes), _parameter_work(nodes)
    for node in sorted(nodes, key=lambda node: node not in early):
        fuser.place(node, node in early)
    drafts = sorted(set(fuser.makers.values()), key=lambda draft: draft.time)
    shared = {v.storage for d in drafts for node in d.nodes for v in node.inputs if fuser.makers.get(v) is not d}
    return _attach_prologues([_finish(draft, shared) for draft in drafts])


class _Fuser:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.makers: dict[Value, _Draft] = {}
        self._written: dict[Value, list[Value]] = defaultdict(list)  # the written values, by their storage
        self._neighbours: dict[tuple[Value | None, Dims], Value] = {}  # from the last node that went over a tensor
        self._goals = _goals(nodes)
        self._clock = count()

    def place(self, node: Node, is_early: bool) -> None:
        direct = [self.makers[value] for value in node.inputs if value in self.makers]
        parts = (part for value in node.inputs if value not in self.makers for part in self._written[value.storage])
        through_memory = dict.fromkeys(self.makers[part] for part in parts)
        sources = list(dict.fromkeys([*direct, *through_memory]))
        tensors = [v.storage for v in (*node.inputs, *node.outputs) if v.dims == node.op.domain]
        touched = [(tensor, node.op.domain) for tensor in (*tensors, *[None] * is_early)]
        siblings = [self.makers[self._neighbours[key]] for key in touched if key in self._neighbours]
        offers = [*direct, *(draft for draft in siblings if not draft.anchor and not draft.is_read)]

        offers = [draft for draft in dict.fromkeys(offers) if draft not in through_memory]
        host, *guests = self._partners(node, offers, sources) or [_Draft()]
        for joining in (*(member for guest in guests for member in guest.nodes), node):
            host.nodes.append(joining)
            self.makers |= dict.fromkeys(joining.outputs, host)
        if not host.is_read:
            host.time = next(self._clock)
        for source in sources:
            source.is_read |= source is not host
        for value in node.outputs:
            self._written[value.storage].append(value)
        if not host.anchor:
            self._neighbours |= dict.fromkeys(touched, node.outputs[0])

    def _partners(self, node: Node, offers: list[_Draft], sources: list[_Draft]) -> list[_Draft]:
        """The group that a node joins, followed by the groups that are merged into that one."""
        partners: list[_Draft] = []
        for draft in sorted(offers, key=lambda draft: (not draft.anchor, draft not in sources, -draft.time)):
            # A group that others read cannot move later, so it only takes nodes that can run at its time.
            if partners:
                host = partners[0]
                is_possible = not (draft.is_read or draft.anchor) and (not host.is_read or draft.time < host.time)
            else:
                is_possible = not draft.is_read or all(source.time <= draft.time for source in sources)
            members = [member for partner in (*partners, draft) for member in partner.nodes]
            if is_possible and self._is_wise(node, draft) and _is_one_kernel([*members, node]):
                partners.append(draft)
        return partners

    def _is_wise(self, node: Node, draft: _Draft) -> bool:
        """Whether fusing pays. A norm's full-size terms stay with their reduction, or they would be stored."""
        if node not in self._goals or node.op.domain != draft.domain:
            return True
        goal = self._goals[node]
        return not draft.is_read and (not draft.anchor or (goal is not None and _reduces_rows(goal, draft.anchor)))


def _parameter_work(nodes: Sequence[Node]) -> set[Node]:
    """The small nodes that prepare inputs for broadcasting, as a frozen batch norm's do.

    They come first, where those of many layers share a kernel, and do not hold up the kernels around them.
    """
    known, ready, readers = set[Value](), list[Node](), defaultdict[Value, list[Node]](list)
    for node in nodes:
        is_small = isinstance(node.op, Pointwise) and typical(prod(node.op.dims)) <= MAX_PARAMETER_ELEMENTS
        if is_small and all(value in known or value.role in (Role.INPUT, Role.CONSTANT) for value in node.inputs):
            known.update(node.outputs)
            ready.append(node)
        for value in node.inputs:
            readers[value].append(node)
    early: set[Node] = set()
    for node in reversed(ready):
        users = [user for user in readers[node.outputs[0]] if isinstance(user.op, Pointwise)]
        if any(user in early or user.op.dims != node.op.dims for user in users):
            early.add(node)
    return early


def _goals(nodes: Sequence[Node]) -> dict[Node, Node | None]:
    """Maps each part of a composite with reductions to the reduction that it feeds, if any."""
    reducing = {node.origin for node in nodes if node.origin and isinstance(node.op, Reduce)}
    leads_to: dict[tuple[Value, Node | None], Node] = {}
    goals = {}
    for node in reversed(nodes):
        if node.origin in reducing:
            goals[node] = goal = node if isinstance(node.op, Reduce) else leads_to.get((node.outputs[0], node.origin))
            if goal and goal.op.domain == node.op.domain:
                leads_to |= {(value, node.origin): goal for value in node.inputs}
    return goals


def _is_one_kernel(nodes: list[Node]) -> bool:
    first, domain = nodes[0], nodes[0].op.domain
    has_anchor = not isinstance(first.op, _Fusable)
    made = {value for node in nodes for value in node.outputs}
    loads = {value for node in nodes for value in node.inputs if value not in made and not value.is_scalar}
    operands = len(loads) + sum(value.role is Role.OUTPUT for value in made)
    if len(nodes) > MAX_NODES or operands > MAX_OPERANDS or not first.op.takes_epilogue:
        return False

    reductions = [node for node in nodes if isinstance(node.op, Reduce)]
    if any(node.op.domain != domain for node in reductions):
        return False
    shapes = list(dict.fromkeys(node.op.dims for node in reductions))
    if has_anchor and (len(shapes) > 1 or not all(_reduces_rows(node, first) for node in reductions)):
        return False
    # A kernel that reduces rows can also reduce across them, but cannot read that second result.
    if len(shapes) > 1 and (len(shapes) > 2 or any(a * b != dim for a, b, dim in zip(*shapes, domain, strict=True))):
        return False
    for node in nodes[has_anchor:]:
        reduced = {value.dims for value in node.inputs if value in made} - {domain}
        if not isinstance(node.op, _Fusable) or (isinstance(node.op, Random) and node.op.dims != domain):
            return False
        if node.op.domain == domain and not reduced <= set(() if has_anchor else shapes[:1]):
            return False
        if node.op.domain != domain and reduced != {node.op.dims}:
            return False
        if node.op.domain != domain and any(v in made and v.dims == domain for v in node.inputs):
            return False
    return True


def _reduces_rows(reduction: Node, anchor: Node) -> bool:
    """Whether a reduction is one over rows that a GEMM's epilogue can compute."""
    if not isinstance(anchor.op, Contraction) or not isinstance(reduction.op, Reduce):
        return False
    walk = anchor.op.nest.output
    rows = [axis for loop in walk.sides[Side.ROW] if loop.extent > 1 for axis in walk.axes(loop)]
    return reduction.op.source == anchor.op.dims and bool(rows) and set(rows) <= set(reduction.op.axes)


def _finish(draft: _Draft, shared: set[Value]) -> Group:
    stores = tuple(v for node in draft.nodes for v in node.outputs if v.role is Role.OUTPUT or v.storage in shared)
    return Group(draft.anchor, tuple(draft.nodes[draft.anchor is not None :]), stores)


def _attach_prologues(groups: list[Group]) -> list[Group]:
    readers = Counter(value.storage for group in groups for node in group.nodes for value in node.inputs)
    prologues = {
        group.stores[0]: group
        for group in groups
        if not (group.anchor or group.reductions)
        and [(value.role, value.base, readers[value]) for value in group.stores] == [(Role.VIRTUAL, None, 1)]
    }
    groups = [replace(g, prologue=prologues[g.nodes[0].inputs[0]]) if _takes(g, prologues) else g for g in groups]
    attached = {group.prologue for group in groups}
    return [group for group in groups if group not in attached]


def _takes(group: Group, prologues: dict[Value, Group]) -> bool:
    anchor = group.anchor
    return anchor is not None and isinstance(anchor.op, Contraction | Pool | Lookup) and anchor.inputs[0] in prologues
