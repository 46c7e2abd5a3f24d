"""Replaces each composite node by its parts."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from frontend.ir import Node, Role, Value, layout, memory
from frontend.ir.nibbles import Conversion
from frontend.ir.sizes import is_fixed
from frontend.ops.attention.primitive import Attention
from frontend.ops.composite import Composite, Term
from frontend.ops.contraction import Contraction
from frontend.ops.experts import GroupedMatmul
from frontend.ops.monoid import Monoid
from frontend.ops.nibbles import as_composite
from frontend.ops.pointwise import Iota, Pointwise, copy_node
from frontend.ops.ragged import Repack
from frontend.ops.resample.primitive import Pool
from frontend.ops.rng import Random

MAX_WALKED_CELLS = 64
_PRODUCTS = Attention | Contraction | GroupedMatmul


def decompose(nodes: Sequence[Node]) -> list[Node]:
    parts = (step for node in nodes for part in _parts(_as_formula(node)) for step in _with_inputs_in_memory(part))
    return [step for part in parts for step in _with_padded_tensors(part)]


def _as_formula(node: Node) -> Node:
    return replace(node, op=as_composite(node.op)) if isinstance(node.op, Conversion) else _as_reduction(node)


def _as_reduction(node: Node) -> Node:
    """Rewrites global pooling as a reduction, which many threads share; one thread walks a pooling window."""
    if not isinstance(pool := node.op, Pool) or pool.has_index:
        return node
    cells = prod(axis.window for axis in pool.axes)
    if not pool.whole_axes or (is_fixed(cells) and cells <= MAX_WALKED_CELLS):
        return node

    def formula(x: Term) -> list[Term]:
        axes = pool.whole_axes
        return [x.reduce(Monoid.MAX, axes) if pool.is_max else x.sum(axes) / x.count(axes)]

    return replace(node, op=Composite.of(pool.label, formula, [node.inputs[0].dims]))


def _parts(node: Node) -> list[Node]:
    if not isinstance(node.op, Composite):
        return [node]
    with memory.room_for(node.outputs[0], None):  # a formula's tables are as long as the node's axes
        parts, results = node.op.expand(node)
    parts = [replace(p, allows_tf32=node.allows_tf32) if isinstance(p.op, _PRODUCTS) else p for p in parts]
    # A result that the formula uses again must stay unrounded, so its output is a copy.
    unread = {value for part in parts for value in part.outputs} - {value for part in parts for value in part.inputs}
    renamed: dict[Value, Value] = {}
    copies = []
    for result, output in zip(results, node.outputs, strict=True):
        if result in unread and result not in renamed:
            renamed[result] = output
        else:
            copies.append(replace(copy_node(node, renamed.get(result, result), output), origin=node))
    return [*(part.given(renamed) for part in parts), *copies]


def _with_inputs_in_memory(node: Node) -> list[Node]:
    """Copies by-value inputs into memory, as only pointwise nodes can take them directly."""
    if isinstance(node.op, Pointwise | Iota | Random) or not any(value.is_by_value for value in node.inputs):
        return [node]
    stored = {v: replace(v, role=Role.VIRTUAL, is_by_value=False, number=None) for v in node.inputs if v.is_by_value}
    copies = [copy_node(node, *pair) for pair in stored.items()]
    return [*copies, replace(node, inputs=tuple(stored.get(value, value) for value in node.inputs))]


def _with_padded_tensors(node: Node) -> list[Node]:
    """Converts a node's ragged tensors to and from padded ones, as only attention can take them directly."""
    ragged = [value for value in node.values if value.ragged_offset]
    if not ragged or isinstance(node.op, Attention | Repack):
        return [node]
    padded = {value: Value(value.name, value.dims, layout.packed(value.dims), value.dtype) for value in ragged}
    before = [repack_node(node, value, padded[value]) for value in padded if value in node.inputs]
    after = [repack_node(node, padded[value], value) for value in padded if value in node.outputs]
    return [*before, node.given(padded), *after]


def repack_node(cause: Node, source: Value, target: Value) -> Node:
    return replace(copy_node(cause, source, target), op=Repack(source.dims))
