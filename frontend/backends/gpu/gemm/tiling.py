"""What the tiled GEMM engines share: ranking tile shapes, split-K, and the tile schedule."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, lru_cache
from math import prod
from statistics import fmean
from typing import NamedTuple

from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import SECTOR_BYTES, stored_bytes
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.expressions import total_words
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.elementwise import kernel as elementwise
from frontend.backends.gpu.kernel import Kernel
from frontend.backends.gpu.reduction import engines as reductions
from frontend.enums import DataType_t, NumericalNote_t
from frontend.ir import Node, Value
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div, resized, round_up
from frontend.ir.loops import Loop, LoopKind, Nest, Side, count, flat
from frontend.ir.sizes import gcd, interval, is_fixed, typical
from frontend.ops.nested import Remap, temporary
from frontend.planner import roofline
from frontend.planner.candidate import Candidate, Declined

from .block_scales import BlockScaled
from .epilogue import Epilogue
from .operand_layouts import LINE_BYTES, ContiguousRun, Route, as_given
from .segments import Segmented, Segments

RASTER_GROUP_COLUMNS = 2048
MIN_K_TILES_PER_SPLIT, MAX_SPLITS = 4, 256
CANDIDATES = 16  # the most that one engine offers for one route


class Model(Coefficients, name="tiling"):
    """The costs of results, and of merging partial ones from split-K or a fused reduction. Fitted on Hopper."""

    PARTIAL_BYTES = 18.7  # that an SM moves in a cycle, each way
    SUMMING_MICROSECONDS = 0.795
    SPLIT_MICROSECONDS = 0.0182
    MERGE = 8.7  # instructions for each word of a partial reduction's state
    MERGING_MICROSECONDS = 4.09
    HALF_SECTORS = 0.52  # what stores that start inside a sector add to the result's time in memory


class Work(NamedTuple):
    """Everything about a GEMM that its cost model reads. It is hashable, so that rankings can be cached."""

    sizes: tuple[int, ...]  # by Side; typical ones, if they are named
    fewest_rows: float  # that a named M may have
    element_bytes: int
    memory_microseconds: float
    loads: tuple[float, ...]  # instructions that a thread spends to fetch an element of each operand
    epilogue: float  # instructions for each output element
    staged_inputs: int
    total_words: int  # 32-bit words in the state of the fused reductions
    density: float  # the fraction of K tiles that are not skipped
    runs: tuple[ContiguousRun, ...]  # of each operand
    steps: tuple[int, ...]  # the elements between two that are loaded in a row, of each operand
    result_bytes: int  # of an element
    result_alignment: int  # of each row's start, up to a cache line
    is_b_fixed: bool = True  # B has the same size at every launch, and K is a compile-time constant
    segments: Segments | None = None
    scaled_columns: int | None = None  # `BlockScaled.columns`, if the mainloop applies scales
    parts: int = 1  # the sums that each element of the staged inputs goes with
    widths: tuple[int, ...] = ()  # of the products, if their K cannot be split; `sizes` has the columns of all

    @property
    def cuts_rows(self) -> bool:
        return self.segments is not None and self.segments.side is Side.ROW


@dataclass(frozen=True)
class Gemm:
    """The GEMM of one launch."""

    group: Group
    nest: Nest
    along: tuple[Side, ...]
    accumulator: DataType_t
    density: float = 1.0

    @property
    def anchor(self) -> Node:
        assert self.group.anchor
        return self.group.anchor

    @property
    def segmented(self) -> Segmented | None:
        return self.anchor.op if isinstance(self.anchor.op, Segmented) else None

    @property
    def scaled(self) -> BlockScaled | None:
        return self.anchor.op if isinstance(self.anchor.op, BlockScaled) else None

    @cached_property
    def operands(self) -> list[Access]:
        accesses = map(Access, self.anchor.inputs, self.nest.inputs)
        return list(map(self.segmented.operand, accesses) if self.segmented else accesses)

    @property
    def matrices(self) -> list[Value]:
        """B, and then the matrices of the partners or the siblings, with as many axes."""
        b, rank = self.anchor.inputs[1], len(self.anchor.inputs[1].dims)
        others = (part.anchor.inputs[1] for part in (*self.group.partners, *self.group.siblings) if part.anchor)
        return [b, *(other.viewed(other.dims[-rank:], other.strides[-rank:]) for other in others)]

    @property
    def side_by_side(self) -> int:
        """How many matrices share each tile."""
        return 1 + len(self.group.partners)

    @property
    def widths(self) -> tuple[int, ...]:
        """The columns of each product. Partners are one."""
        return self.nest.sizes[Side.COLUMN] * self.side_by_side, *(each.dims[-1] for each in self.group.siblings)

    @property
    def sizes(self) -> tuple[int, ...]:
        """By Side, with the rows of all the layers and the columns of all the matrices."""
        batches, rows, _, k = self.nest.sizes
        return batches // self.layers, rows * self.layers, sum(self.widths), k

    @property
    def layers(self) -> int:
        return count(self.epilogue.layers)

    @cached_property
    def epilogues(self) -> list[Epilogue]:
        """One for each product."""
        walks = self.nest.output, *(as_given(each).nests[0].output for each in self.group.siblings)
        return list(map(Epilogue.of, self.group.with_siblings, walks))

    @property
    def epilogue(self) -> Epilogue:
        return self.epilogues[0]

    def work(self, target: Target, loads: tuple[float, ...] = (), launch_count: int = 1) -> Work:
        """`launch_count` launches, such as the phases of a dgrad, divide the group's memory traffic."""
        memory = roofline.traffic(replace(self.group, prologue=None), typical) / target.bytes_per_microsecond
        widths = tuple(map(typical, self.widths))
        epilogue = fmean([each.instructions for each in self.epilogues], widths)
        is_plain = len(self.matrices) == 1 and not self.group.followers
        batches, rows, columns, _ = self.nest.sizes
        result = max(self.epilogue.group.stores, key=stored_bytes)
        work = Work(
            tuple(map(typical, self.sizes)),
            interval(rows)[0],
            self.operands[0].size,
            memory / launch_count,
            loads,
            epilogue,
            max(len(each.staged_inputs) for each in self.epilogues),
            total_words(self.group.reductions),
            self.density,
            tuple(map(ContiguousRun.of, self.anchor.inputs)),
            tuple(map(_step, self.operands, self.along)),
            TYPES[result.dtype].size,
            ContiguousRun.of(result).alignment,
            is_fixed(batches, columns) and not any(loop.is_dynamic for loop in self.nest.sides[Side.K]),
            scaled_columns=self.scaled.columns if self.scaled else None,
            parts=min((each.parts for each in self.epilogues if each.staged_inputs), default=1),
            widths=() if is_plain else widths,
        )
        return work._replace(is_b_fixed=False, segments=self.segmented.segments) if self.segmented else work


def _step(operand: Access, along: Side) -> int:
    """Up to a sector, as a longer step wastes no more."""
    loops = operand.merged_loops[along]
    return min(abs(typical(loops[0].moves[0])) or 1, SECTOR_BYTES // operand.size) if loops else 1


class Schedule(NamedTuple):
    """How many tiles a GEMM has along each dimension; see schedule.cuh."""

    batches: int
    row_tiles: int
    column_tiles: int
    k_tiles: int  # in all of K
    k_tiles_per_split: int  # for one thread block
    splits: int  # that each store partial sums
    cluster_splits: int  # of each of those

    @property
    def tiles(self) -> int:
        return self.splits * self.cluster_splits * self.batches * self.row_tiles * self.column_tiles


class Cluster(NamedTuple):
    """The neighbouring tiles whose thread blocks run in step."""

    rows: int = 1
    columns: int = 1

    @property
    def blocks(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class Tile(ABC):
    """One configuration of a tiled kernel."""

    rows: int
    columns: int
    k: int
    _: KW_ONLY
    cluster: Cluster = Cluster()  # its blocks each load a share of the operands that they have in common
    cluster_splits: int = 1  # or so many blocks split one tile's K, and add up their sums without another kernel

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}x{self.k}"

    def part_rows(self) -> int:
        """The rows that a fused reduction combines into one partial result."""
        return self.rows

    def column_tiles(self, widths: Sequence[int]) -> int:
        """For products of these widths, each of which has whole tiles."""
        return sum(ceil_div(width, self.columns) for width in widths)

    def raster_group(self, schedule: Schedule) -> int:
        """How many column tiles are rasterized together; see schedule.cuh."""
        divisible, step = gcd(schedule.column_tiles), self.cluster.columns
        most = round_up(ceil_div(RASTER_GROUP_COLUMNS, self.columns), step)
        return next(n for n in range(most, 0, -step) if divisible % n == 0)

    def stored_lines(self, work: Work) -> float:
        """The cache lines that the stores of one of its rows touch, on average."""
        whole = ceil_div(self.columns * work.result_bytes, LINE_BYTES)
        return whole * (2 - self._store_alignment(work) / LINE_BYTES)

    def memory_microseconds(self, work: Work, target: Target) -> float:
        """The work's time in memory, with what this tile's stores of half sectors add."""
        if self._store_alignment(work) >= SECTOR_BYTES:
            return work.memory_microseconds
        stored = prod(work.sizes[: Side.K]) * work.result_bytes / target.bytes_per_microsecond
        return work.memory_microseconds + target.costs.of(Model).HALF_SECTORS * stored

    def _store_alignment(self, work: Work) -> int:
        is_whole = self.columns >= work.sizes[Side.COLUMN]
        return work.result_alignment if is_whole else gcd(work.result_alignment, self.columns * work.result_bytes)

    @abstractmethod
    def resident(self, work: Work, target: Target) -> int:
        """How many thread blocks an SM holds at once; 0 if the tile does not fit."""

    @abstractmethod
    def microseconds(self, work: Work, schedule: Schedule, target: Target) -> float: ...

    @abstractmethod
    def kernel(self, source: Source, gemm: Gemm, schedule: Schedule, target: Target) -> Kernel: ...


class GemmConfig(NamedTuple):
    tile: Tile
    splits: tuple[int, ...]  # of K, for each launch

    @property
    def name(self) -> str:
        return self.tile.name + (f", split {most}" if (most := max(self.splits, default=1)) > 1 else "")


def candidates(
    engine: str,
    route: Route,
    gemms: Sequence[Gemm],
    tiles: Iterable[Tile],
    target: Target,
    loads: tuple[float, ...] = (),
    notes: frozenset[NumericalNote_t] = frozenset(),
) -> list[Candidate]:
    if route.group.reductions and len(gemms) > 1:
        raise Declined("it cannot reduce over several launches")
    # A dgrad phase that no tap reaches has K = 0: its output is zero, but still needs the epilogue.
    empty = [elementwise.summation(g.group, g.nest, target) for g in gemms if not g.nest.sizes[Side.K]]
    gemms = [gemm for gemm in gemms if gemm.nest.sizes[Side.K]]
    works = tuple(gemm.work(target, loads, len(gemms)) for gemm in gemms)
    if route.group.reductions and (not works or not gemms[0].epilogue.can_reduce):
        raise Declined("it reduces only down an even number of whole columns")

    def kernels(config: GemmConfig) -> list[Kernel]:
        schedules = (_schedule(config.tile, g.sizes, g.widths, n) for g, n in zip(gemms, config.splits, strict=True))
        launches = zip(gemms, works, schedules, strict=True)
        return [kernel for launch in launches for kernel in _kernels(engine, config.tile, *launch, target)]

    def candidate(microseconds: float, config: GemmConfig) -> Candidate:
        return Candidate((engine,), config, microseconds, kernels, notes, route.variants).between(route.before, empty)

    if not (options := _ranked(works, tuple(tiles), target)):
        raise Declined("it has no tile for so few rows, or none that fits on an SM")
    return [candidate(*option) for option in options]


@lru_cache(maxsize=1024)
def _ranked(works: tuple[Work, ...], tiles: tuple[Tile, ...], target: Target) -> list[tuple[float, GemmConfig]]:
    """Ranks each tile unsplit and at its best split-K. The best unsplit one, which needs no workspace, always stays."""
    unsplit, split = [], []
    for tile in tiles:
        waves = [(work, target.sms * tile.resident(work, target)) for work in works]
        if all(wave and (not w.total_words or w.fewest_rows > tile.part_rows()) for w, wave in waves):
            options = [[(_microseconds(tile, w, s, target), s) for s in _schedules(tile, w, n)] for w, n in waves]
            first, best = [option[0] for option in options], [min(option) for option in options]
            unsplit.append((sum(time for time, _ in first), GemmConfig(tile, tuple(s.splits for _, s in first))))
            if best != first:
                split.append((sum(time for time, _ in best), GemmConfig(tile, tuple(s.splits for _, s in best))))
    unsplit.sort(key=lambda option: option[0])
    return unsplit[:1] + sorted(unsplit[1:] + split, key=lambda option: option[0])[: CANDIDATES - 1]


def _schedule(tile: Tile, sizes: tuple[int, ...], widths: tuple[int, ...], splits: int) -> Schedule:
    batches, rows, columns, k = sizes
    k_tiles = ceil_div(k, tile.k)
    each = ceil_div(k_tiles, splits * tile.cluster_splits)
    splits = 1 if splits == 1 else ceil_div(k_tiles, each * tile.cluster_splits)  # so that none is empty
    row_tiles = ceil_div(rows, tile.rows * tile.cluster.rows) * tile.cluster.rows
    column_tiles = tile.column_tiles(widths or [columns])
    return Schedule(batches, row_tiles, column_tiles, k_tiles, each, splits, tile.cluster_splits)


def _schedules(tile: Tile, work: Work, wave: int) -> list[Schedule]:
    """The unsplit schedule, then the split-K factors that come closest to filling a few whole waves."""
    unsplit = _schedule(tile, work.sizes, work.widths, 1)
    if work.segments and work.cuts_rows:
        return [unsplit._replace(row_tiles=work.segments.typical_tiles(work.sizes[Side.ROW], tile.rows))]
    if work.segments:
        k_tiles = ceil_div(work.segments.typical_tiles(work.sizes[Side.K], tile.k), work.segments.groups)
        return [unsplit._replace(k_tiles=k_tiles, k_tiles_per_split=k_tiles)]
    if work.total_words or work.density < 1 or work.widths:
        return [unsplit]
    tiles, most = unsplit.tiles, min(MAX_SPLITS, unsplit.k_tiles_per_split // MIN_K_TILES_PER_SPLIT)
    splits = {min(most, waves * wave // (2 * tiles)) for waves in (1, 2, 4, 6, 8)}
    return [unsplit, *(_schedule(tile, work.sizes, work.widths, n) for n in sorted(splits) if n > 1)]


def _microseconds(tile: Tile, work: Work, schedule: Schedule, target: Target) -> float:
    model = target.costs.of(Model)
    batches, rows, columns, _ = work.sizes
    if work.total_words:
        part_bytes = 4 * work.total_words * batches * ceil_div(rows, tile.part_rows()) * columns
        merging = work._replace(epilogue=work.epilogue + model.MERGE * work.total_words / tile.part_rows())
        passing = 2 * part_bytes / target.bytes_per_microsecond
        return tile.microseconds(merging, schedule, target) + passing + model.MERGING_MICROSECONDS
    if schedule.splits == 1:
        return tile.microseconds(work, schedule, target)
    partial_bytes = schedule.splits * batches * rows * columns * max(4, work.element_bytes)
    passing = partial_bytes / (model.PARTIAL_BYTES * target.sms * target.megahertz)
    summing = model.SUMMING_MICROSECONDS + model.SPLIT_MICROSECONDS * schedule.splits + passing
    partial = work._replace(epilogue=2, staged_inputs=0, result_alignment=gcd(LINE_BYTES, 4 * columns))
    return tile.microseconds(partial, schedule, target) + passing + summing


def sum_of_splits(group: Group, partials: Value, adding: Nest, target: Target) -> Candidate:
    """The last step of split-K: adds up the partial sums over the nest's K loops, and applies the group's epilogue."""
    assert group.anchor
    total = replace(group.anchor, op=Remap(group.dims, adding, "sum_of_splits"), inputs=(partials,))
    return elementwise.moved(replace(group, anchor=total, prologue=None), target)


def _kernels(engine: str, tile: Tile, gemm: Gemm, work: Work, schedule: Schedule, target: Target) -> list[Kernel]:
    before, after = list[Kernel](), list[Kernel]()
    if schedule.splits > 1:
        gemm, after = _through_partials(gemm, schedule.splits, target)
    elif work.total_words:
        gemm, after = _with_reductions_in_parts(gemm, schedule.row_tiles * tile.rows // tile.part_rows(), target)
    source = Source(f"{gemm.anchor.op.label}_{engine.removeprefix('implicit_gemm_')}")
    source.constants(SEGMENTED=gemm.segmented.side if gemm.segmented else Side.BATCH)
    if gemm.segmented:
        table, filling = gemm.segmented.table(tile.rows)
        before, schedule = [filling], schedule._replace(row_tiles=gemm.segmented.most_row_tiles(schedule.row_tiles))
        source.pointer("segments", table)
        source.pointer("claimed", table.viewed((1,), (1,), 1), is_written=True)
    raster_group = tile.raster_group(schedule)
    source.constants(TILE_ROWS=tile.rows, TILE_COLUMNS=tile.columns, TILE_K=tile.k, RASTER_GROUP=raster_group)
    source.constants(CLUSTER_ROWS=tile.cluster.rows, CLUSTER_COLUMNS=tile.cluster.columns)
    source.constants(CLUSTER_SPLITS=tile.cluster_splits, COLUMN_STEP=tile.columns // gemm.side_by_side)
    source.constants(LAYERS=gemm.layers)
    source.define(f"using Accumulator = {TYPES[gemm.accumulator].cuda};\n")
    for name, side in (("rows", Side.ROW), ("columns", Side.COLUMN), ("k", Side.K)):
        source.size(name, gemm.nest.sides[side])
    source.divisor("row_clusters", schedule.row_tiles // tile.cluster.rows)
    for name, size in (("raster_groups", schedule.column_tiles // raster_group), ("batches", schedule.batches)):
        source.divisor(name, size, is_dynamic=typical(size) > 1)
    for name in ("tiles", "k_tiles", "k_tiles_per_split"):
        source.integer(name, getattr(schedule, name))
    source.keeps_positions = not gemm.group.siblings
    return [*before, tile.kernel(source, gemm, schedule, target), *after]


def _with_reductions_in_parts(gemm: Gemm, parts: int, target: Target) -> tuple[Gemm, list[Kernel]]:
    """A GEMM whose epilogue stores `parts` partial reductions for each column, and the kernels that merge them."""
    group, walk = gemm.group, gemm.nest.output
    rows = {axis for loop in walk.sides[Side.ROW] for axis in walk.axes(loop)}
    dims = resized(
        tuple(1 if axis in rows else dim for axis, dim in enumerate(group.dims)), gemm.epilogue.part_axis, parts
    )
    first, finishing = reductions.in_parts(group, group.reductions, dims)
    return replace(gemm, group=first), reductions.best(finishing, target).generate()


def _through_partials(gemm: Gemm, splits: int, target: Target) -> tuple[Gemm, list[Kernel]]:
    """A GEMM that stores each split's accumulators, and the kernel that adds them in a fixed order."""
    batches, rows, columns, _ = gemm.nest.sizes
    partials = temporary((splits * batches, rows, columns), gemm.accumulator)
    loops = (
        Loop("partial", splits * batches, LoopKind.DYNAMIC),
        Loop("row", rows, LoopKind.DYNAMIC),
        Loop("column", columns),
    )
    nest = replace(gemm.nest, output=Nest.of([], loops, *([loop] for loop in loops)).output)
    product = replace(gemm.anchor, outputs=(partials,))

    batch, row, column, _ = gemm.nest.output.sides
    split = Loop("split", splits)
    indices = [flat([split, *batch]), flat(row), flat(column)]
    adding = Nest.of([indices], gemm.nest.output.indices, batch, row, column, [split])
    after = sum_of_splits(gemm.group, partials, adding, target).generate()
    return replace(gemm, group=Group(product, (), (partials,), gemm.group.prologue), nest=nest), after
