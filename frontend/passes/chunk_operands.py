"""Computes a huge operand of matmuls a few columns at a time, so that it is never stored whole.

The operand must be a pointwise function of the graph's inputs, as the gradient of a language model's logits is.
A product that keeps its columns is concatenated from parts. One that sums over them is added up in its compute type.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from frontend.ir import Node, Role, Value, layout
from frontend.ir.sizes import is_fixed, typical
from frontend.ops.composite import Term, concatenated
from frontend.ops.matmul import Matmul
from frontend.ops.monoid import Reduce
from frontend.ops.pointwise import Pointwise, copy_node
from frontend.ops.views import Reshape, Transpose

from .prune import prune

MIN_BYTES, CHUNKS = 2**29, 4
MAX_SUMS = 1 / 8  # of the operand's elements; larger partial sums would cost what the chunks save
TILE_COLUMNS = 256  # a chunk is a multiple of these


def chunk_operands(nodes: Sequence[Node]) -> Sequence[Node]:
    for node in [node for node in nodes if isinstance(node.op, Pointwise) and _is_huge(node.outputs[0])]:
        nodes = _Operand(nodes, node.outputs[0]).chunked() or nodes
    return nodes


def _is_huge(value: Value) -> bool:
    columns = value.dims[-1]
    return typical(value.nbytes) >= MIN_BYTES and is_fixed(columns) and columns >= CHUNKS * TILE_COLUMNS


class _Operand:
    def __init__(self, nodes: Sequence[Node], value: Value) -> None:
        self._nodes, self._value = nodes, value
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        for node in nodes:
            for source in node.inputs:
                self._readers[source].append(node)
        self._views: dict[Value, int] = {}  # the operand and its views, each with the axis of the columns
        self._users = list(self._find_users(value, len(value.dims) - 1))

    def chunked(self) -> list[Node] | None:
        """The rewritten graph, or None if this is no such operand."""
        if not (any(isinstance(user.op, Matmul) for user in self._users) and all(map(self._takes_chunks, self._users))):
            return None
        formula, (before, after) = self._formula(), self._around_users()
        if not formula or any(value.role is not Role.VIRTUAL for value in self._views):
            return None
        if {value for node in (*self._users, *after) for value in node.outputs} & {
            v for u in self._users for v in u.inputs
        }:
            return None
        columns, made = self._value.dims[-1], list[Node]()
        width = layout.round_up(layout.ceil_div(columns, CHUNKS), TILE_COLUMNS)
        results: dict[Node, list[Term]] = defaultdict(list)
        for start in range(0, columns, width):
            chunk = _Chunk(made, start, min(width, columns - start))
            for node in formula:
                chunk.compute(node, self._views.get(node.outputs[0], -1))
            for user in self._users:
                parts, part = results[user], chunk.result(user, self._views)
                parts.append(part + parts.pop() if parts and self._kept_axis(user) is None else part)
        for user, parts in results.items():
            whole = concatenated(parts, self._kept_axis(user) or 0)
            made.append(copy_node(user, whole.value, user.outputs[0]))
        return prune([*before, *made, *after])

    def _find_users(self, value: Value, axis: int) -> Iterator[Node]:
        self._views[value] = axis
        for node in self._readers[value]:
            if isinstance(node.op, Transpose):
                yield from self._find_users(node.outputs[0], node.op.axes.index(axis))
            elif axis == len(value.dims) - 1 and _keeps_columns(node):
                yield from self._find_users(node.outputs[0], len(node.op.dims) - 1)
            else:
                yield node

    def _takes_chunks(self, user: Node) -> bool:
        if sum(value in self._views for value in user.inputs) > 1:
            return False
        if isinstance(user.op, Matmul):
            has_small_sums = typical(prod(user.op.dims)) <= MAX_SUMS * typical(prod(self._value.dims))
            return len(user.op.dims) == 2 and (has_small_sums or self._kept_axis(user) is not None)
        return isinstance(user.op, Reduce) and len(user.inputs) == 1 and self._kept_axis(user) not in user.op.axes

    def _kept_axis(self, user: Node) -> int | None:
        """The axis of a user's result that the columns become; None if a matmul sums over them."""
        side, axis = next((side, self._views[value]) for side, value in enumerate(user.inputs) if value in self._views)
        return None if isinstance(user.op, Matmul) and axis != side else axis

    def _formula(self) -> list[Node] | None:
        """The nodes that give the operand and its views from the graph's inputs and from small tensors."""
        needed, formula, size = set(self._views), list[Node](), prod(self._value.dims)
        for node in reversed(self._nodes):
            if needed.isdisjoint(node.outputs):
                continue
            if node.outputs[0] is self._value or node.outputs[0] not in self._views:
                if not (isinstance(node.op, Pointwise) or _keeps_columns(node)):
                    return None
                needed.update(value for value in node.inputs if prod(value.dims) == size)
            formula.append(node)
        return formula[::-1]

    def _around_users(self) -> tuple[list[Node], list[Node]]:
        """The other nodes: those that come before the last user and need none, and the rest."""
        before, after, late = list[Node](), list[Node](), set[Value]()
        pending = set(self._users)
        for node in self._nodes:
            if node in pending or not pending or not late.isdisjoint(node.inputs):
                late.update(node.outputs)
                after += [] if node in pending else [node]
                pending.discard(node)
            else:
                before.append(node)
        return before, after


class _Chunk:
    """Adds the nodes for one range of the columns."""

    def __init__(self, nodes: list[Node], start: int, size: int) -> None:
        self._nodes, self._start, self._size = nodes, start, size
        self._parts: dict[Value, Value] = {}

    def compute(self, node: Node, axis: int) -> None:
        (whole,) = node.outputs
        dims = layout.resized(whole.dims, axis % len(whole.dims), self._size)
        inputs = tuple(self._parts.get(value) or self._cut(node, value, -1).value for value in node.inputs)
        self._parts[whole] = part = Value.free(whole.name, dims, whole.dtype)
        self._nodes.append(replace(node, op=replace(node.op, dims=dims), inputs=inputs, outputs=(part,)))

    def result(self, user: Node, views: dict[Value, int]) -> Term:
        """A user's result for this chunk, in its compute type."""
        side, whole = next((side, value) for side, value in enumerate(user.inputs) if value in views)
        part = self._term(user, self._parts[whole])
        if isinstance(user.op, Reduce):
            return part.reduce(user.op.monoid, user.op.axes)
        other = user.inputs[1 - side]
        terms = part, self._term(user, other) if views[whole] == side else self._cut(user, other, side)
        a, b = terms[::-1] if side else terms
        (product,) = a.apply(Matmul((a.dims[0], b.dims[1]), a.dims, b.dims), b)
        self._nodes[-1] = replace(self._nodes[-1], allows_tf32=user.allows_tf32)
        return product

    def _cut(self, reader: Node, value: Value, axis: int) -> Term:
        term = self._term(reader, value)
        return term if value.dims[axis] == 1 else term.part(self._start, self._size, axis)

    def _term(self, reader: Node, value: Value) -> Term:
        return Term(value, reader.arithmetic, self._nodes, reader.name)


def _keeps_columns(node: Node) -> bool:
    return isinstance(node.op, Reshape) and node.op.dims[-1] == node.inputs[0].dims[-1]
