"""A scatter is two kernels: one copies the data to the result unless that is in place, and one writes the updates."""

from dataclasses import replace
from functools import partial

from frontend.backends.gpu.arch.costs import stored_bytes
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.elementwise.kernel import pointwise
from frontend.backends.gpu.kernel import Kernel
from frontend.ir import Node, Role, Value
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div
from frontend.ir.loops import Loop, LoopKind, Nest, Side, axis_loops, count
from frontend.ir.sizes import minimum, typical
from frontend.ops.pointwise import copy_node
from frontend.ops.scatter import Scatter
from frontend.planner.candidate import Candidate

from .walks import OrderedWork, broadcast, by_stride, define_counter, define_tables, selected, sharing_columns, walk

COPY_THREADS, COPY_BLOCKS_PER_SM = 256, 8


def scatter(group: Group, target: Target) -> Candidate:
    assert group.anchor and isinstance(op := group.anchor.op, Scatter)
    (data, updates, *tables), (result,), selection = group.anchor.inputs, group.stores, op.selection
    loops = axis_loops(selection.dims)
    slots = tuple(loops[axis] for axis in selection.slot_axes)
    rank = Loop("rank", count(slots), LoopKind.DYNAMIC)
    strides = {rank: min(typical(result.strides[axis]) for axis in selection.indexed_axes)}
    strides |= {loops[n]: stride for n, stride in zip(selection.follows, result.strides, strict=True) if n is not None}
    columns = by_stride(strides)
    written = selected(result, selection, columns, loops)
    table_walks = [walk(columns, slots, broadcast(table, loops[: selection.end])) for table in tables]

    # Sums start from the copy, since reading the data here would forbid working in place; but not from a rounded copy.
    old = [result if result.dtype is data.dtype else data] if op.accumulates else []
    nest = Nest((walk(columns, slots, broadcast(updates, loops)), *table_walks, *[written] * len(old)), written)
    writing = Group.of(replace(group.anchor, inputs=(updates, *tables, *old)))
    work = OrderedWork("scatter", writing, nest, steps=(), widest=sharing_columns(table_walks))

    def configure(source: Source) -> None:
        source.constants(ACCUMULATES=op.accumulates, IS_SORTED=op.is_sorted)
        source.integer("slots", rank.extent)
        source.untouched_bytes = (1 + len(old)) * untouched_bytes(result, updates)
        define_counter(source, columns, rank)
        define_tables(source, work.names[1 : 1 + len(selection.indexed_axes)], written.sides[Side.K])
        # Without an order or old values, these name other inputs, and go unused.
        source.define(f"using Order = {work.names[len(tables)]};\nusing Old = {work.names[-1]};")

    return work.candidate(target, configure).between([copy_of_data(group.anchor, target)])


def untouched_bytes(result: Value, updates: Value) -> int:
    return max(0, stored_bytes(result) - stored_bytes(updates))


def copy_of_data(node: Node, target: Target) -> Candidate:
    """Only a launch knows whether the result is in place: even one that is declared so may get memory of its own."""
    data, (result,) = node.inputs[0], node.outputs
    plain = pointwise(Group(None, (copy_node(node, data, result),), (result,)), target)
    is_bound = (data.storage.role, result.storage.role) == (Role.INPUT, Role.OUTPUT)
    if not (is_bound and data.dtype is result.dtype and data.lies_like(result)):
        return plain
    is_idle = result.storage.in_place_of is data.storage  # almost always; such kernels also share one launch
    kernel = partial(_copy_if_apart, data, result, target, is_idle)
    return replace(plain, microseconds=0 if is_idle else plain.microseconds, generator=lambda _: [kernel()])


def _copy_if_apart(data: Value, result: Value, target: Target, is_idle: bool) -> Kernel:
    source, loops = Source("copy_if_apart"), axis_loops(data.dims)
    columns = by_stride(dict(zip(loops, data.strides, strict=True)))
    read, written = (Access(value, walk(columns, (), loops)) for value in (data, result))
    width = min(read.vector(Side.COLUMN), written.vector(Side.COLUMN))
    vectors = count(columns) // width
    source.constants(THREADS=COPY_THREADS, WIDTH=width)
    source.integer("vectors", vectors)
    read.define(source, "From", Side.COLUMN, width, source.pointer("from", data, is_elementwise=True))
    written.define(source, "To", Side.COLUMN, width, source.pointer("to", result, is_written=True))
    source.untouched_bytes = is_idle * (stored_bytes(data) + stored_bytes(result))
    blocks = minimum(ceil_div(vectors, COPY_THREADS), (1 if is_idle else COPY_BLOCKS_PER_SM) * target.sms)
    return source.kernel("copy_if_apart.cuh", blocks, COPY_THREADS)
