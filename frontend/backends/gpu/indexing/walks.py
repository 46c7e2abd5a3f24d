"""Shared by the kernels that put an index, computed at run time, on the K side of a tensor's walk."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from frontend.backends.gpu.codegen.access import VECTOR_BYTES, Access
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.elementwise.kernel import Work
from frontend.ir import Value
from frontend.ir.loops import Affine, Loop, LoopKind, Loops, Nest, Side, Walk, affine, count, flat
from frontend.ir.sizes import gcd, typical
from frontend.ops.selection import Selection


class OrderedWork(Work):
    """Its threads follow the nest's columns as given, because the result's strides do not tell their best order."""

    @cached_property
    def arranged(self) -> Nest:
        return self.nest


def walk(columns: Loops, k_loops: Loops, at: Iterable[Affine | Loop | int]) -> Walk:
    return Walk(((), (), columns, k_loops), tuple(map(affine, at)))


def by_stride(strides: Mapping[Loop, int]) -> Loops:
    """The loops of more than one step, from the outermost in memory to the innermost."""
    return tuple(sorted((loop for loop in strides if loop.extent > 1), key=lambda loop: -typical(strides[loop])))


def along(value: Value, axis: int, columns: Loops, loops: Loops) -> Walk:
    """A walk that follows `loops`, one for each axis, except that K runs along one axis."""
    k = Loop("position", value.dims[axis], LoopKind.DYNAMIC)
    return walk(columns, (k,), (*loops[:axis], k, *loops[axis + 1 :]))


def selected(data: Value, selection: Selection, columns: Loops, loops: Loops) -> Walk:
    """A walk through the data, given a loop for each axis of the selection. K runs over the indexed axes."""
    sought = {axis: Loop(f"sought{axis}", data.dims[axis], LoopKind.DYNAMIC) for axis in selection.indexed_axes}
    at = (sought[axis] if followed is None else loops[followed] for axis, followed in enumerate(selection.follows))
    return walk(columns, tuple(sought.values()), at)


def broadcast(value: Value, loops: Loops) -> list[Loop | int]:
    """The indices of a tensor that is broadcast along these loops."""
    return [loop if dim > 1 else 0 for dim, loop in zip(value.dims, loops[-len(value.dims) :], strict=True)]


def sharing_columns(tables: Sequence[Walk]) -> int:
    """How many adjacent columns have the same entries in these tables: a power of two."""
    columns = tables[0].sides[Side.COLUMN]
    if not columns or any(table.axes(columns[-1]) for table in tables):
        return 1
    return gcd(columns[-1].extent, VECTOR_BYTES)


def define_tables(source: Source, names: Iterable[str], sought: Loops) -> None:
    """Defines `each_table`; see tables.cuh."""
    sizes = [source.integer(f"size{number}", loop.extent) for number, loop in enumerate(sought)]
    calls = "".join(f" visit({name}{{}}, {size});" for name, size in zip(names, sizes, strict=True))
    source.define(f"template <class Visit> DEVICE void each_table(const Params& p, Visit visit) {{{calls} }}")


def define_counter(source: Source, columns: Loops, *loops: Loop) -> None:
    """Defines `Counter`, a tensor with no memory, whose offset is a thread's row-major index along some loops."""
    Access.counter((count(loops),), walk(columns, (), [flat(loops)])).define(source, "Counter", Side.COLUMN, 1, None)
