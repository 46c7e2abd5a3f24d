"""Runs a scatter as the stores of the kernel that computes its updates; see scattered_stores.cuh."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.fused import Extras, Storing, extra_members
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.elementwise.kernel import pointwise
from frontend.ir import Node, Value
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.loops import Side, Walk, axis_loops, count
from frontend.ops.pointwise import copy_node
from frontend.ops.scatter import Scatter
from frontend.planner.candidate import Candidate

from .scatter import copy_of_data, untouched_bytes
from .walks import broadcast, by_stride, define_counter, define_tables, selected, sharing_columns, walk


def scattering(work: Group, followers: Sequence[Group]) -> tuple[Group, Storing | None]:
    """If a scatter follows some work: that work with stores of the scatter's type, and what defines those stores."""
    if not (node := next((each.anchor for each in followers if each.anchor), None)):
        return work, None
    dtype = node.outputs[0].dtype

    def converted(value: Value) -> Value:
        start = value.offset // TYPES[value.dtype].size
        return Value(value.name, value.dims, value.strides, dtype).viewed(value.dims, value.strides, start)

    stores = tuple(map(converted, work.stores))
    casts = (copy_node(node, old, new) for old, new in zip(work.stores, stores, strict=True))
    return Group(work.anchor, (*work.epilogue, *casts), stores), partial(_define_stores, node)


def copies(group: Group, target: Target) -> list[Candidate]:
    """What must run before a kernel that stores so."""
    followers = (follower for each in group.with_siblings for follower in each.followers)
    return [copy_of_data(each.anchor, target) for each in followers if each.anchor and each.is_anchored_by(Scatter)]


def scattering_pointwise(group: Group, target: Target) -> Candidate:
    work, storing = scattering(group, group.followers)
    return pointwise(work, target, storing).between(copies(group, target))


def _define_stores(
    node: Node, source: Source, values: Sequence[Value], through: Walk, extras: Extras
) -> dict[Value, str]:
    assert isinstance(node.op, Scatter)
    (_, updates, *tables), (result,), selection = node.inputs, node.outputs, node.op.selection
    loops = axis_loops(selection.dims, "update")
    columns = by_stride(dict(zip(loops, updates.strides, strict=True)))
    # In the tables, K runs over the slots, so that an element can also look up the slots after its own.
    slots = {axis: replace(loops[axis], name=f"slot{axis}") for axis in selection.slot_axes}
    sought = tuple(slots.get(axis, loop) for axis, loop in enumerate(loops[: selection.end]))
    walks = [walk(columns, tuple(slots.values()), broadcast(table, sought)) for table in tables]
    written = Access(result, selected(result, selection, columns, loops))
    width = written.vector(Side.COLUMN, sharing_columns(walks))

    names = [f"Table{number}" for number in range(len(tables))]
    for name, table, own in zip(names, tables, walks, strict=True):
        Access(table, own).define_input(source, name, Side.COLUMN, 1)
    define_tables(source, names, written.walk.sides[Side.K])
    define_counter(source, columns, *(loops[axis] for axis in slots))
    for name, size in (("slots", count(slots.values())), ("updates", count(loops))):
        source.define(f"DEVICE Index count_{name}(const Params& p) {{ return {source.integer(name, size, False)}; }}")
    written.define(source, "Destination", Side.COLUMN, width, source.pointer("result", result, is_written=True))
    source.untouched_bytes += untouched_bytes(result, updates)
    source.define('#include "scattered_stores.cuh"\n')

    stores = {value: f"Out{number}" for number, value in enumerate(values)}
    for value, name in stores.items():
        access = Access(value, through)
        start = source.integer(f"{name.lower()}_start", value.offset // access.size, is_dynamic=False)
        first = f"static DEVICE Index start(const Params& p) {{ return {start}; }}"
        access.define(source, f"{name}Updates", Side.COLUMN, width, None, first, *extra_members(extras, value))
        source.define(f"using {name} = Scattered<{name}Updates>;\n")
    return stores
