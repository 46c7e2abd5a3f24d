"""A part of the graph that one engine runs, in one kernel if it can."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from types import UnionType

from .layout import Dims
from .nodes import Node, Operation, Value, record


@record
class Group:
    """An optional anchor, then pointwise nodes and reductions.

    A pointwise node has the group's dimensions, or those of a reduction whose result it works on.
    """

    anchor: Node | None
    epilogue: tuple[Node, ...]
    stores: tuple[Value, ...]  # the results that must reach memory
    prologue: Group | None = None  # pointwise work whose one result is read only as the anchor's first input
    expansion: Group | None = None  # the same for the second: it dequantizes weights; see passes/fuse/expansions.py
    # Groups that run first, in this order. Their results need reach memory only if they are among the stores too.
    # See feeders.py and partners.py in passes/fuse/.
    feeders: tuple[Group, ...] = ()
    # Groups that run last, each the only reader of the stores before it; see passes/fuse/followers.py.
    followers: tuple[Group, ...] = ()
    # Whole groups that multiply the anchor's first input too, and need none of each other's results; see partners.py.
    siblings: tuple[Group, ...] = ()

    @staticmethod
    def of(anchor: Node) -> Group:
        return Group(anchor, (), anchor.outputs)

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        before = (node for part in self.inner for node in part.nodes)
        after = (node for part in (*self.followers, *self.siblings) for node in part.nodes)
        return (*before, *filter(None, [self.anchor]), *self.epilogue, *after)

    @property
    def results(self) -> tuple[Value, ...]:
        """What must be in memory once the followers have run."""
        return tuple(value for each in self.with_siblings for value in (each, *each.followers)[-1].stores)

    @property
    def with_siblings(self) -> tuple[Group, ...]:
        return (self, *self.siblings)

    @property
    def inner(self) -> tuple[Group, ...]:
        return (*self.feeders, *filter(None, [self.prologue, self.expansion]))

    @property
    def partners(self) -> tuple[Group, ...]:
        """The feeders that multiply other matrices by the anchor's first input."""
        return tuple(feeder for feeder in self.feeders if feeder.anchor)

    @property
    def without_feeders(self) -> Group:
        fed = {value for feeder in self.feeders for value in feeder.stores}
        return replace(self, stores=tuple(value for value in self.stores if value not in fed), feeders=())

    @cached_property
    def side_by_side(self) -> Group:
        """The epilogue of all the products. Its anchor gives their sums: this group's, then those of its partners."""
        if not (self.anchor and self.partners):
            return self
        sums = (part.anchor.outputs[0] for part in (self, *self.partners) if part.anchor)
        nodes = {node.outputs[0]: node for part in (*self.partners, self) for node in part.epilogue}
        return Group(replace(self.anchor, outputs=tuple(sums)), tuple(nodes.values()), self.stores)

    @property
    def dims(self) -> Dims:
        return (self.anchor or self.epilogue[0]).op.domain

    def is_anchored_by(self, kind: type[Operation] | UnionType) -> bool:
        return self.anchor is not None and isinstance(self.anchor.op, kind)

    @property
    def label(self) -> str:
        """The names of the group's operations, as the user declared them."""
        return " + ".join(whole.op.label for whole in dict.fromkeys(node.origin or node for node in self.nodes))

    @cached_property
    def reductions(self) -> tuple[Node, ...]:
        return tuple(node for node in self.epilogue if node.op.is_reduction)

    @cached_property
    def loads(self) -> tuple[Value, ...]:
        """The tensors that the epilogue reads from memory."""
        own = {value for node in (self.anchor, *self.epilogue) if node for value in node.outputs}
        inputs = (value for node in self.epilogue for value in node.inputs)
        return tuple(dict.fromkeys(value for value in inputs if value not in own and not value.is_scalar))
