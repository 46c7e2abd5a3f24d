"""The engines whose threads compute their own input indices: pooling, gathers, scatters, scans, sorting and so on."""

from collections.abc import Callable
from dataclasses import replace

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.expressions import literal
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.elementwise.kernel import Work
from frontend.backends.gpu.elementwise.prologue import with_prologue
from frontend.enums import DataType_t, ResampleMode_t
from frontend.ir import Operation
from frontend.ir.group import Group
from frontend.ir.layout import Dims, resized
from frontend.ir.loops import Loop, LoopKind, Loops, Nest, Side, axis_loops
from frontend.ir.sizes import typical
from frontend.ops.gather import Select, SumByRow
from frontend.ops.lookup import Lookup
from frontend.ops.nested import temporary
from frontend.ops.pointwise import Iota
from frontend.ops.resample.primitive import Pool, Unpool
from frontend.ops.scan import Scan
from frontend.ops.scatter import Scatter
from frontend.ops.sort import Sort
from frontend.planner import roofline
from frontend.planner.candidate import Candidate
from frontend.planner.engines import Engine, register

from .scan import scan
from .scatter import scatter
from .scattered_stores import scattering_pointwise
from .sort import sort
from .walks import broadcast, define_tables, selected, sharing_columns, walk

MAX_UNPOOL_PAIRS = 64  # of a pixel and a window, that one thread unrolls


def pooling(group: Group, target: Target) -> Candidate:
    assert group.anchor and isinstance(pool := group.anchor.op, Pool)
    work = Work("max_pool" if pool.is_max else "average_pool", group, pool.nest, follows_input=True)

    def define_counted_cells(source: Source) -> None:
        (x,), (cells,) = work.operands, work.arranged.inputs
        if pool.mode is ResampleMode_t.AVGPOOL_INCLUDE_PADDING:
            x = x.viewed((*x.dims[:2], *(axis.padded for axis in pool.axes)), (0,) * len(x.dims))
            shifts = (0, 0, *(axis.pre for axis in pool.axes))
            cells = replace(cells, indices=tuple(i + shift for i, shift in zip(cells.indices, shifts, strict=True)))
        if not pool.is_max:
            Access(x, cells).define(source, "B", Side.COLUMN, 1, None)

    return work.candidate(target, define_counted_cells, engine="pooling")


def unpool(group: Group, target: Target) -> Candidate:
    assert group.anchor and isinstance(op := group.anchor.op, Unpool)
    if (phases := op.by_phases(MAX_UNPOOL_PAIRS)) is None:
        return Work("unpool", group, op.nest).candidate(target, engine="pooling")
    nest, cells = phases

    def define_cells(source: Source) -> None:
        source.constants(PHASES=len(cells), WINDOWS=len(cells[0]))
        source.macro("CELLS", repr(cells).replace("[", "{").replace("]", "}"))

    return Work("unpool", group, nest, owns_rows=True, widest=8).candidate(target, define_cells, engine="pooling")


def lookup(group: Group, target: Target) -> Candidate:
    assert group.anchor and isinstance(op := group.anchor.op, Lookup)
    (x, *tables), free = group.anchor.inputs, axis_loops(op.dims)
    sought = tuple(Loop(f"sought{axis}", x.dims[axis], LoopKind.DYNAMIC) for axis in op.axes)
    taps = axis_loops([table.dims[-1] for table in tables[: len(op.axes)] if op.is_weighted], "tap", LoopKind.FIXED)
    remaining, x_at, tables_at = list(free), list[Loop](), list[list[Loop]]()
    for axis in range(len(x.dims)):
        if axis in op.axes:
            number = op.axes.index(axis)
            own = [remaining.pop(0) for _ in range(len(tables[number].dims) - op.is_weighted)]
            tables_at.append([*own, *taps[number : number + 1]])
        x_at.append(sought[op.axes.index(axis)] if axis in op.axes else remaining.pop(0))
    walks = [walk(free, sought, x_at), *(walk(free, taps, at) for at in tables_at * (1 + op.is_weighted))]
    work = _looking_up(group, Nest(tuple(walks), walk(free, (), free)), taps)
    return work.candidate(target, lambda source: _define_lookup(source, work, len(op.axes), "A::RUN", op.fill))


def select(group: Group, target: Target) -> Candidate:
    assert group.anchor and isinstance(op := group.anchor.op, Select)
    (x, *tables), free = group.anchor.inputs, axis_loops(op.dims)
    walks = [walk(free, (), broadcast(table, free[: op.selection.end])) for table in tables]
    work = _looking_up(group, Nest((selected(x, op.selection, free, free), *walks), walk(free, (), free)), ())
    sharing = sharing_columns(work.arranged.inputs[1:])
    return work.candidate(target, lambda source: _define_lookup(source, work, len(tables), str(sharing)))


def _looking_up(group: Group, nest: Nest, taps: Loops) -> Work:
    work = Work("lookup", group, nest, follows_input=True, steps=taps)
    if not taps and Access(work.operands[0], work.arranged.inputs[0]).adjacent(Side.COLUMN) > 1:
        return replace(work, follows_input=False)  # The result then has whole vectors, whatever the rows' length.
    return work


def _define_lookup(source: Source, work: Work, tables: int, sharing: str, fill: float = 0) -> None:
    """The inputs are the data, so many tables of positions, and then any tables of weights."""
    define_tables(source, work.names[1 : 1 + tables], work.nest.sides[Side.K])
    calls = "".join(f" visit({name}{{}});" for name in work.names[1 + tables :])
    source.define(f"template <class Visit> DEVICE void each_weight(Visit visit) {{{calls} }}")
    source.constants(IS_WEIGHTED=bool(calls))
    source.macro("SHARING", sharing)
    source.macro("FILL", f"cast<Accumulator>({literal(fill or 0.0)})")


def sum_by_row(group: Group, target: Target) -> Candidate:
    assert group.anchor and isinstance(op := group.anchor.op, SumByRow)
    (dy, keys, order), free = group.anchor.inputs, axis_loops(op.dims)
    positions = axis_loops(dy.dims[op.axis :][: len(dy.dims) - len(op.dims) + 1], "position")
    key = axis_loops(keys.dims, "key")
    starts = temporary((op.dims[op.axis] + 1,), DataType_t.INT32)
    row = axis_loops(starts.dims, "row")
    searching = Group.of(replace(group.anchor, op=replace(op, dims=starts.dims), inputs=(keys,), outputs=(starts,)))
    search = Work("row_starts", searching, Nest((walk(row, key, key),), walk(row, (), row)), steps=key, widest=1)
    read = walk(free, positions, [*free[: op.axis], *positions, *free[op.axis + 1 :]])
    nest = Nest((read, walk(free, row, row), walk(free, key, key)), walk(free, (), free))
    summing = replace(group, anchor=replace(group.anchor, inputs=(dy, starts, order)))
    work = Work("sum_by_row", summing, nest, follows_input=True)

    # The search's steps are not a loop over K, so its time is not the model's.
    searched = replace(_counting(search, (1,), target), microseconds=2 * target.launch_microseconds)
    return _counting(work, resized((0,) * len(free), op.axis, 1), target).between([searched])


def iota(group: Group, target: Target) -> Candidate:
    assert group.anchor and isinstance(op := group.anchor.op, Iota)
    free, steps = axis_loops(op.dims), resized((0,) * len(op.dims), op.axis, 1)
    work = Work("iota", group, Nest.of([], free, column=free))
    return _counting(work, steps, target)


KERNELS: dict[type[Operation], Callable[[Group, Target], Candidate]] = {
    Pool: pooling,
    Unpool: unpool,
    Lookup: lookup,
    Select: select,
    Scatter: scatter,
    Scan: scan,
    Sort: sort,
    SumByRow: sum_by_row,
    Iota: iota,
}


def _counting(work: Work, strides: Dims, target: Target) -> Candidate:
    """The candidate of a kernel whose `Counter` gives a thread its index along these strides."""
    counter = Access.counter(work.group.dims, work.arranged.output, strides)
    return work.candidate(target, lambda source: counter.define(source, "Counter", Side.COLUMN, 1, None))


def _candidates(group: Group, target: Target) -> list[Candidate]:
    assert group.anchor
    candidate = KERNELS[type(group.anchor.op)](group, target)
    if group.is_anchored_by(Lookup | Select | SumByRow):  # these visit only what their indices name, not all of K
        memory = roofline.traffic(group, typical) / target.bytes_per_microsecond
        latency = target.launch_microseconds + 2 * target.load_microseconds  # an index, and then its element
        candidate = replace(candidate, microseconds=min(candidate.microseconds, latency + memory))
    return [candidate]


register(
    Engine("indexing", lambda group: any(map(group.is_anchored_by, KERNELS)), with_prologue(_candidates, can_fuse=True))
)
register(
    Engine(
        "scattering_pointwise",
        lambda group: bool(group.followers) and not group.anchor,
        lambda group, target: [scattering_pointwise(group, target)],
    )
)
