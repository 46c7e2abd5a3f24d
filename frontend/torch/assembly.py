"""Writes the FX graph that a call executes: our runs, and between them the operators that are left to PyTorch."""

from collections.abc import Collection, Sequence
from functools import cache
from operator import getitem
from typing import Any, NamedTuple

from torch import fx

from frontend.ir.layout import same_strides
from frontend.ir.size_text import evaluator
from frontend.ir.sizes import Size

from .bundles import BUNDLE, PART
from .planning import Binding, Interface, PlannedRun
from .running import ALIGNMENT, Run
from .sole_views import shorten_sole_views
from .support import is_mutation
from .symbols import meta_of
from .translation import dependencies


class _Place(NamedTuple):
    """Where a part lies."""

    bundle: fx.Node
    start: int  # in elements

    @property
    def offset(self) -> int:
        return int(self.start * meta_of(self.bundle).dtype.itemsize)


class Assembly:
    """A run gets a bundle in place of its parts. The first run that writes to a bundle allocates it."""

    def __init__(self, original: fx.Graph, inlined: Collection[fx.Node], names: Sequence[str]) -> None:
        self._nodes, self._inlined, self._names = {node.name: node for node in original.nodes}, inlined, names
        self._graph = graph = fx.Graph()
        self._ready, self._point = graph.placeholder("ready"), tuple(map(graph.placeholder, names))
        self._copies, self._calls, self._results = dict[fx.Node, fx.Node](), set[fx.Node](), list[fx.Node]()
        self._number = cache(self._add_number)
        self._filled = {part: _Place(*part.args[:2]) for part in original.find_nodes(op="call_function", target=PART)}
        self._unfilled = dict[fx.Node, _Place]()
        for bundle in original.find_nodes(op="call_function", target=BUNDLE):
            start = 0
            for part in bundle.args[0]:
                self._unfilled[part], start = _Place(bundle, start), start + meta_of(part).size

    def add_run(self, planned: PlannedRun, outputs: Sequence[fx.Node]) -> Run:
        interface = planned.interface
        inputs = [self._nodes[name] for name in interface.inputs]
        given, made, parts = self._ports(interface, inputs, outputs)
        positions = {node: position for position, node in enumerate([*given, *made])}
        interface = interface._replace(
            inputs={node.name: binding for node, binding in given.items()},
            outputs=list(made.values()),
            updates=[(uid, positions[inputs[position]]) for uid, position in interface.updates],
        )
        inside = {uid: (positions[place.bundle], place.offset) for uid, place in parts.items()}
        run = Run(interface, planned.compilation, inside, self._names)
        call = self._graph.call_function(run.function, (self._ready, self._point, tuple(map(self._copy_of, given))))
        self._calls.add(call)
        for position, node in enumerate(made):
            self._copies[node] = result = self._graph.call_function(getitem, (call, position))
            result.meta = node.meta
            self._results += [] if is_mutation(node) else [result]
        self._copies |= {node: self._fill(node) for node in outputs if node not in made}
        return run

    def add_for_pytorch(self, node: fx.Node) -> None:
        if node.target is BUNDLE and node in self._copies:  # runs have written to it, but perhaps not all its parts
            for part in filter(self._unfilled.__contains__, node.args[0]):
                self._graph.call_method("copy_", (self._fill(part), self._copy_of(part)))
        self._copy_of(node)

    def finished(self) -> fx.Graph:
        for part in self._graph.find_nodes(op="call_function", target=PART):
            if not part.users:
                self._graph.erase_node(part)
        shorten_sole_views(self._results, self._calls, self._point)
        return self._graph

    def _ports(
        self, interface: Interface, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]
    ) -> tuple[dict[fx.Node, Binding], dict[fx.Node, Binding], dict[int, _Place]]:
        """The tensors that a run is given, those that it makes, and by their uids the parts that lie in either."""
        given, made, parts = dict[fx.Node, Binding](), dict[fx.Node, Binding](), dict[int, _Place]()
        for node, (uid, read) in zip(inputs, interface.inputs.values(), strict=True):
            x, place = meta_of(node), self._filled.get(node)
            # A part that the plan needs in another layout, or by value, is passed as any tensor is.
            is_readable = same_strides(x.shape, x.strides, read.strides) and x.device == interface.device
            if uid and place and is_readable and not place.offset % ALIGNMENT:
                parts[uid], given[place.bundle] = place, (None, meta_of(place.bundle))
            else:
                given[node] = uid, read
        for node, (uid, written) in zip(outputs, interface.outputs, strict=True):
            if uid and (place := self._unfilled.get(node)):
                parts[uid] = place
                (given if place.bundle in self._copies else made)[place.bundle] = None, meta_of(place.bundle)
            else:
                made[node] = uid, written
        return given, made, parts

    def _fill(self, part: fx.Node) -> fx.Node:
        """Notes that a part is in its bundle from here on, and gives PyTorch's view of it."""
        bundle, start = self._filled[part] = self._unfilled.pop(part)
        return self._graph.call_function(PART, (self._copies[bundle], start, *meta_of(part)[:2]))

    def _copy_of(self, node: fx.Node) -> fx.Node:
        for each in dependencies(node, self._inlined, self._copies):
            arguments: Any = fx.node.map_aggregate((each.args, each.kwargs), self._argument)
            self._copies[each] = self._graph.create_node(each.op, each.target, *arguments, name=each.name)
            self._copies[each].meta = each.meta
        return self._copies[node]

    def _argument(self, given: Any) -> Any:
        if isinstance(given, Size):
            return self._number(given)
        return self._copies[given] if isinstance(given, fx.Node) else given

    def _add_number(self, size: Size) -> fx.Node:
        numbers = self._graph.call_function(evaluator([size], self._names), self._point)
        return self._graph.call_function(getitem, (numbers, 0))
