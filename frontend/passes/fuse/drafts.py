"""Chooses the values that may be stored, and recomputes the others in each node that reads them.

A value is recomputed if loading it would move more bytes than loading what it is computed from: a widening cast, say,
or a normalized input. So kernels meet where the data are narrowest, however a formula is spelled.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from frontend.enums import DataType_t
from frontend.ir import Node, Role, Value
from frontend.ir.dtypes import TYPES
from frontend.ops.monoid import Reduce
from frontend.ops.pointwise import Pointwise

from .rules import has_random, is_anchor, loads_of
from .views import Region, Views, fills

MAX_RECOMPUTED_NODES, MAX_RECOMPUTED_LOADS = 12, 4


@dataclass(eq=False)
class Draft:
    """A group in the making. Other drafts may hold copies of its nodes, but only it can store its results."""

    nodes: Sequence[Node]
    results: set[Region]
    loads: dict[Region, Value]  # what its pointwise nodes and reductions read
    awaited: set[Region]  # results that it can only read from memory: in part, or as its anchor's inputs
    time: tuple[int, ...]  # drafts run in this order
    earlier: set[Draft] = field(default_factory=set)  # those whose results it reads
    later: set[Draft] = field(default_factory=set)  # those that read its results
    siblings: set[Draft] = field(default_factory=set)  # independent ones that it might share a kernel with

    def __post_init__(self) -> None:
        first = self.nodes[0]
        self.anchor, self.domain = first if is_anchor(first) else None, first.op.domain
        self.reduced = {node.op.dims for node in self.nodes if node.op.is_reduction}  # its reductions' dimensions
        self.full_loads = {region: value for region, value in self.loads.items() if fills(value, self.domain)}

    @property
    def epilogue(self) -> Sequence[Node]:
        return self.nodes[self.anchor is not None :]


def distinct(nodes: Iterable[Node]) -> list[Node]:
    """Drops the nodes that compute a value again."""
    return list({node.outputs[0]: node for node in nodes}.values())


def first_drafts(nodes: Sequence[Node], views: Views) -> list[Draft]:
    """A draft for each node whose result is an output or is loaded, with the nodes that are recomputed for it."""
    expand = _Expander(nodes, views).expand
    written: dict[Value, list[Region]] = defaultdict(list)  # by storage; a concatenation is written in parts
    drafts = []
    for time, node in enumerate(nodes):
        own = [node] if is_anchor(node) else expand(node)
        loads = {} if is_anchor(node) else {views.region(value): value for value in loads_of(own)}
        awaited = set[Region]()
        for region in map(views.region, node.inputs) if is_anchor(node) else loads:
            if region not in (parts := written[region.storage]):
                awaited.update(parts)
            elif is_anchor(node):
                awaited.add(region)
        drafts.append(Draft(own, set(map(views.region, node.outputs)), loads, awaited, (time,)))
        for value in node.outputs:
            written[value.storage].append(views.region(value))

    kept, read = list[Draft](), set[Region]()
    for draft, node in zip(reversed(drafts), reversed(nodes), strict=True):
        if read & draft.results or any(value.role is Role.OUTPUT for value in node.outputs):
            read.update(draft.loads, draft.awaited)
            kept.append(draft)
    return kept[::-1]


class _Expander:
    def __init__(self, nodes: Sequence[Node], views: Views) -> None:
        self._views = views
        self._readers = Counter(value.storage for node in nodes for value in set(node.inputs))
        self._anchor_inputs = {value.storage for node in nodes if is_anchor(node) for value in node.inputs}
        self._formulas: dict[Region, list[Node]] = {}  # of the values that are recomputed; the last node gives each
        self._reduced: set[Region] = set()  # the results of reductions, and of pointwise work on those

    def expand(self, node: Node) -> list[Node]:
        """The nodes that recompute a node's inputs, and then that node. Call it for each node in order."""
        views = self._views
        if (inputs := tuple(map(views.canonical, node.inputs))) != node.inputs:
            node = replace(node, inputs=inputs)
        full = {value: views.region(value) for value in inputs if fills(value, node.op.domain)}
        # The work on a reduction's results joins its kernel, where it can only load its other operands.
        is_following = isinstance(node.op, Pointwise) and not self._reduced.isdisjoint(full.values())
        nodes: list[Node] = []
        for value, region in full.items():
            if (formula := self._formulas.get(region)) and (region in self._reduced or not is_following):
                nodes += views.restated(formula, formula[-1].outputs[0], value) or ()
            elif not is_following and (formula := self._formulas.get(views.region(value.storage))):
                nodes += views.sliced(formula, value) or ()
        nodes = distinct([*nodes, node])
        if is_following or isinstance(node.op, Reduce):
            self._reduced.update(map(views.region, node.outputs))
        if not isinstance(node.op, Reduce) and self._is_recomputed(nodes):
            self._formulas[views.region(node.outputs[0])] = nodes
        return nodes

    def _is_recomputed(self, formula: list[Node]) -> bool:
        (result,), loads = formula[-1].outputs, loads_of(formula)
        if len(formula) > MAX_RECOMPUTED_NODES or len(loads) > MAX_RECOMPUTED_LOADS:
            return False
        if self._is_stored(result) and has_random(formula):
            return False
        if result.dtype is DataType_t.BOOLEAN and not self._is_shared(result):
            return True  # a mask's one reader mostly loads what the mask is computed from, too
        full = [value for value in loads if fills(value, result.dims)]
        saved = TYPES[result.dtype].size - sum(TYPES[value.dtype].size for value in full)
        if saved:
            return saved > 0
        # At equal widths, the better one to load is that which is in memory anyway.
        return not self._is_stored(result) and all(map(self._is_shared, full))

    def _is_shared(self, value: Value) -> bool:
        return self._is_stored(value) or self._readers[value.storage] > 1

    def _is_stored(self, value: Value) -> bool:
        return value.role is not Role.VIRTUAL or value.storage in self._anchor_inputs
