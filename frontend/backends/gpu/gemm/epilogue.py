"""Decides how a tensor-core kernel's epilogue loads and stores each of its operands; see epilogue.cuh."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from frontend.backends.gpu.codegen.access import Access, struct
from frontend.backends.gpu.codegen.expressions import instructions
from frontend.backends.gpu.codegen.fused import Storing, define_epilogue, define_partial_totals
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.indexing.scattered_stores import scattering
from frontend.ir import Value
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div
from frontend.ir.loops import Loop, LoopKind, Loops, Side, Walk, affine, axis_loops, count
from frontend.ir.sizes import is_multiple, typical
from frontend.passes.fuse.followers import for_parts, pointwise_follower
from frontend.passes.fuse.windows import Window

from .pooling import Pooling, pool_of

SUBTILE_COLUMNS, SUBTILE_BYTES = 64, 2048
COLUMN_REGISTERS, ROW_REGISTERS, MAX_STAGED = 16, 4, 3  # the last of inputs, and of outputs
MAX_HOISTED_WORDS = 8  # of a pair of columns
DIRECT_ACCESS_INSTRUCTIONS = 8  # an estimate, which includes the cost of half-used sectors
STAGED_ACCESS_INSTRUCTIONS = 8  # for each vector
TABLE_INSTRUCTIONS = 6  # more, as measured, for each table that two parts of a matrix meet, such as RoPE's
_STAGING = '#include "staging.cuh"'


def staging_bytes(staged_inputs: int, mma_m: int, columns: int, ring: int = 0, lines: int = 1) -> int:
    """The shared memory that one warp's epilogue needs, for `mma_m` MMA tiles of 16 rows by `columns`.

    It stages so many `lines` of the results at once.
    """
    return SUBTILE_BYTES * max(lines, staged_inputs * _input_buffers(mma_m, columns, ring))


def _input_buffers(mma_m: int, columns: int, ring: int) -> int:
    """Without a `ring` of so many buffers, a staged input has one for each subtile."""
    subtiles = mma_m * ceil_div(columns, SUBTILE_COLUMNS)
    return min(ring or subtiles, subtiles)


@dataclass(frozen=True)
class Epilogue:
    """A group's epilogue, on the output elements that `walk` visits."""

    group: Group  # its anchor gives the sums of each part
    walk: Walk
    run: int = 0  # the columns after which one matrix's parts alternate; 0 if each part has a matrix of its own
    storing: Storing | None = None
    pooling: Pooling | None = None

    @staticmethod
    def of(group: Group, walk: Walk) -> Epilogue:
        """With the work of the group's partners or followers. `walk` goes through the product."""
        if pool_of(group):
            return Epilogue.pooled(group, walk, Pooling.in_gemm(group, walk))
        work, run = group.side_by_side, 0
        if reader := pointwise_follower(group):
            work, windows = for_parts(group, reader)
            walk, run = _through(windows[0], walk), windows[-1].starts[-1]
        work, storing = scattering(work, group.followers)
        return Epilogue(work, walk, run, storing)

    @staticmethod
    def pooled(group: Group, walk: Walk, pooling: Pooling) -> Epilogue:
        return Epilogue(group, walk, storing=pooling.define, pooling=pooling)

    @property
    def layers(self) -> Loops:
        """See `with_windows_in_layers`."""
        return self.walk.sides[Side.BATCH][1:] if self.pooling and self.pooling.is_by_warp else ()

    def staged_lines(self, mma_m: int) -> int:
        return mma_m if self.pooling and not self.pooling.is_by_warp else count(self.layers)

    @property
    def parts(self) -> int:
        assert self.group.anchor
        return len(self.group.anchor.outputs)

    @property
    def instructions(self) -> float:
        """For each sum."""
        nodes = (node for node in self.group.epilogue if node.op.domain == self.group.dims)
        tables = sum(access.moves_with(Side.ROW) for access in self.loads) if self.run else 0
        return (instructions(nodes) + self.access_instructions) / self.parts + TABLE_INSTRUCTIONS * tables

    @property
    def is_odd(self) -> bool:
        """Whether N may be odd."""
        return not is_multiple(count(self.walk.sides[Side.COLUMN]), 2)

    @property
    def can_reduce(self) -> bool:
        """Whether the reductions can be fused: each must reduce all of M, and N must be even."""
        rows = self._row_axes
        return (
            not self.is_odd
            and bool(rows)
            and all(node.op.dims[axis] == 1 for node in self.group.reductions for axis in rows)
        )

    @property
    def part_axis(self) -> int:
        """The output axis along which partial reductions are stored."""
        return self._row_axes[0]

    @property
    def _row_axes(self) -> list[int]:
        return [axis for loop in self.walk.sides[Side.ROW] if loop.extent > 1 for axis in self.walk.axes(loop)]

    @property
    def _partials(self) -> list[Value]:
        return [value for node in self.group.reductions for value in node.outputs]

    @cached_property
    def loads(self) -> list[Access]:
        return [Access.broadcast(value, self.walk) for value in self.group.loads]

    @cached_property
    def stores(self) -> list[Access]:
        return [
            Access(value, self.walk)
            for value in self.group.stores
            if value.dims == self.group.dims and value not in self._partials
        ]

    @cached_property
    def per_column(self) -> list[Access]:
        still = (access for access in self.loads if not access.moves_with(Side.ROW))
        return [access for access in still if not any(map(access.walk.axes, self.layers))]

    @cached_property
    def per_row(self) -> list[Access]:
        moving = (access for access in self.loads if access.moves_with(Side.ROW))
        return [access for access in moving if access.size <= 4 and not access.moves_with(Side.COLUMN)]

    @cached_property
    def staged_inputs(self) -> list[Access]:
        most = 0 if self.pooling else MAX_STAGED
        return _stageable(access for access in self.loads if access.moves_with(Side.ROW))[:most]

    @cached_property
    def streamed_inputs(self) -> list[Access]:
        """Those as large as the result, which are not staged."""
        whole = (access for access in self.loads if access.value.dims == self.group.dims)
        held = [*self.staged_inputs, *self.per_column, *self.per_row]
        return [access for access in whole if access not in held and access.value.counts_from is None]

    @cached_property
    def staged_outputs(self) -> list[Access]:
        return self.stores if self.pooling else _stageable(self.stores)[:MAX_STAGED]

    @property
    def access_instructions(self) -> float:
        """The instructions that loads and stores take for each output element."""
        staged = [*self.staged_inputs, *self.staged_outputs]
        direct = len(self.loads) + len(self.stores) - len(self.per_column) - len(self.per_row) - len(staged)
        copies = sum(STAGED_ACCESS_INSTRUCTIONS / access.vector(Side.COLUMN) for access in staged)
        staging = 0.5 * len(staged) + (self.pooling.instructions if self.pooling else copies)
        return len(self.per_column) + staging + DIRECT_ACCESS_INSTRUCTIONS * direct

    def define(self, source: Source, mma_m: int, mma_m_stride: int, columns: int, ring: int = 0) -> None:
        assert self.group.anchor
        source.define(_STAGING)
        kinds = dict.fromkeys([*self.group.loads, *self.group.stores], _kind("DIRECT"))
        for slot, access in (*enumerate(self.staged_inputs), *enumerate(self.staged_outputs)):
            kinds[access.value] = f"{_kind('STAGED')} static constexpr int SLOT = {slot};"
        words = 0
        for access in self.per_column:
            needed = ceil_div(2 * access.size, 4)
            if (words + needed) * ceil_div(columns, SUBTILE_COLUMNS) <= COLUMN_REGISTERS:
                kinds[access.value] = f"{_kind('PER_COLUMN')} static constexpr int WORD = {words};"
                words += needed
        per_row = self.per_row[: ROW_REGISTERS // (2 * mma_m)]
        for word, access in enumerate(per_row):
            kinds[access.value] = f"{_kind('PER_ROW')} static constexpr int WORD = {word};"
        hoisted = 0
        for access in self.streamed_inputs:
            if hoisted + (needed := ceil_div(2 * access.size, 4)) <= MAX_HOISTED_WORDS:
                follows_rows = int(access.adjacent(Side.ROW) > 1)
                members = f"static constexpr int WORD = {hoisted}, FOLLOWS_ROWS = {follows_rows};"
                kinds[access.value], hoisted = f"{_kind('HOISTED')} {members}", hoisted + needed
        source.constants(
            HOISTED_WORDS=hoisted, MMA_M=mma_m, MMA_M_STRIDE=mma_m_stride, WARP_COLUMNS=columns, IS_ODD=self.is_odd
        )
        source.constants(COLUMN_WORDS=words, ROW_WORDS=len(per_row), STAGED_INPUTS=len(self.staged_inputs))
        source.constants(STAGED_OUTPUTS=len(self.staged_outputs), HAS_TOTALS=bool(self._partials))
        source.constants(INPUT_BUFFERS=_input_buffers(mma_m, columns, ring), PARTS=self.parts)
        source.constants(PART_RUN=self.run or columns, STAGED_LINES=self.staged_lines(mma_m))
        Access(self.group.anchor.outputs[0], self.walk).define_bounds(source, "Result")
        define_partial_totals(source, self.group.reductions, self._walk_of_partials, Side.COLUMN)
        define_epilogue(source, self.group, self.walk, kinds, self.storing)

    def define_product(
        self, source: Source, number: int, first_column: int, mma_m: int, columns: int, ring: int
    ) -> None:
        """Defines `NthProduct<number>` for wgmma.cuh, whose tiles have so many columns."""
        source.define(_STAGING)  # outside the namespace, for all the products
        with source.namespace(name := f"product{number}"):
            self.define(source, mma_m, 64, columns // self.parts, ring)
            source.define('#include "epilogue.cuh"')
            width = source.size("columns", self.walk.sides[Side.COLUMN])
        members = [
            f"using Epilogue = {name}::WarpEpilogue;",
            f"static constexpr int FIRST_COLUMN = {first_column}, PARTS = {self.parts};",
            f"static constexpr int STAGING_BYTES = {name}::WARP_STAGING_BYTES;",
            f"static DEVICE Index columns(const Params& p) {{ return {width}; }}",
        ]
        source.define("template <> " + struct(f"NthProduct<{number}>", members))

    @property
    def _walk_of_partials(self) -> Walk:
        """The walk through the partial reductions, whose row index is the number of the partial."""
        if not self._partials:
            return self.walk
        part = Loop("part", self._partials[0].dims[self.part_axis], LoopKind.DYNAMIC)
        indices = [index.substitute(dict.fromkeys(self.walk.sides[Side.ROW], 0)) for index in self.walk.indices]
        indices[self.part_axis] = affine(part)
        return Walk(self.walk.with_side(Side.ROW, [part]).sides, tuple(indices))


def _through(window: Window, whole: Walk) -> Walk:
    """The walk through a window that covers the rows of a product, and every run of one part's columns."""
    loops = axis_loops(window.dims, "own", fixed=window.axes_along(len(whole.indices) - 1))

    def split(side: Loops) -> Loops:
        return tuple(loops[own] for loop in side for axis in whole.axes(loop) for own in window.axes_along(axis))

    return Walk(tuple(map(split, whole.sides)), tuple(map(affine, loops)))


def _kind(name: str) -> str:
    return f"static constexpr Kind KIND = {name};"


def _stageable(accesses: Iterable[Access]) -> list[Access]:
    """The 16-bit operands that repay staging: those in 16-byte vectors, or in contiguous runs that fill a warp."""
    return [
        a for a in accesses if a.size == 2 and (a.vector(Side.COLUMN) == 8 or typical(a.adjacent(Side.COLUMN)) >= 32)
    ]
