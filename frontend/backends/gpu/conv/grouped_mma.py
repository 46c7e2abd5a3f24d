"""Fprop and dgrad of narrow groups on tensor cores, as block-diagonal matrices; see grouped_mma.cuh."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import memory_microseconds, soft_maximum
from frontend.backends.gpu.arch.target import REGISTERS_PER_SM, Target
from frontend.backends.gpu.codegen.access import VECTOR_BYTES, Access
from frontend.backends.gpu.codegen.fused import define_epilogue
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.gemm import tensor_cores
from frontend.backends.gpu.kernel import Kernel
from frontend.enums import DataType_t
from frontend.ir.dtypes import SIXTEEN_BIT
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div, round_up
from frontend.ir.loops import Loop, LoopKind, Nest, Side, Walk, count
from frontend.ir.sizes import typical
from frontend.planner.candidate import Candidate

VECTOR_CHANNELS, WARP = 8, 32  # the channels in a 16-byte vector, and the threads in a warp
MAX_TAPS = 121  # each tap's matrix takes a register
SPARE_REGISTERS = 36  # for everything but the filter and the accumulators


class Model(Coefficients, name="grouped_mma"):
    """Fitted to the times of many candidates on Hopper, in cycles."""

    MMA, PIXEL = 1.36, 0.75  # that an SM spends on an MMA instruction, and on a vector of the input
    TENSOR_RATE = 1024  # a faster tensor core does not lower the cost of an MMA
    LATENCY = 2200.0  # to load a patch
    SERIAL = 5.4  # how much slower one warp works than a full SM
    WEIGHT = 30.0  # for each weight that a lane loads at the start
    WASTED_VECTORS = 0.6  # of extra memory traffic, for each pixel of a patch


class Tile(NamedTuple):
    """The patch that a thread block computes at once: `down` by `across` output pixels, of some channels."""

    vectors: int  # of 8 channels, one for each warp
    across: int
    mma_m: int  # m16 MMA tiles of each warp
    fold: int  # image rows that one MMA takes at once

    @property
    def down(self) -> int:
        return 16 // self.across * self.mma_m

    @property
    def name(self) -> str:
        channels = VECTOR_CHANNELS * self.vectors
        return f"{channels} channels by {self.down}x{self.across} pixels{', folded' * (self.fold > 1)}"


# Heights of 7 and 14 divide the common image sizes. Folding pays only where the MMAs do not hide behind memory.
TILES = [
    Tile(vectors, across, mma_m, fold)
    for vectors, across in product((4, 8), (8, 16))
    for mma_m, fold in ((4, 1), (7, 1), (14, 1), (14, 2))
]


class _Axis(NamedTuple):
    pixel: Loop
    tap: Loop
    stride: int
    dilation: int

    def span(self, outputs: int) -> int:
        """The input pixels that so many neighbouring outputs read."""
        return (outputs - 1) * self.stride + (self.tap.extent - 1) * self.dilation + 1


@dataclass(frozen=True)
class MmaPhase:
    """An fprop, or one phase of a dgrad, with taps that run forwards."""

    group: Group
    nest: Nest
    target: Target

    @cached_property
    def _is_possible(self) -> bool:
        assert self.group.anchor
        (x, w), (_, (_, *pixels), (k,), (*taps, c)) = self.group.anchor.inputs, self.nest.sides
        return (
            x.dtype is w.dtype
            and x.dtype in SIXTEEN_BIT
            and self.group.anchor.arithmetic is DataType_t.FLOAT
            and len(pixels) == 2
            and count(taps) <= MAX_TAPS
            and k.extent == c.extent
            and VECTOR_CHANNELS % c.extent == 0
            and self._input(TILES[0]).vector(Side.COLUMN) == VECTOR_CHANNELS
        )

    def allows(self, tile: Tile) -> bool:
        if not self._is_possible:
            return False
        y, x = self._axes
        may_fold = self.nest.sizes[Side.COLUMN] == y.stride == y.dilation == 1 and y.tap.extent % 2 == 1
        return (tile.fold == 1 or may_fold) and x.span(tile.across) <= WARP and self._resident(tile) > 0

    def candidate(self, tile: Tile, phase_count: int) -> Candidate:
        """The phases divide the convolution's memory traffic among them."""
        assert self.group.anchor
        notes = tensor_cores.arithmetic(self.group.anchor, self.target).notes
        return Candidate((), tile, self._microseconds(tile, phase_count), lambda tile: [self._kernel(tile)], notes)

    @cached_property
    def _axes(self) -> list[_Axis]:
        _, (_, *pixels), _, (*taps, _) = self.nest.sides
        paths = zip(pixels, taps, self.nest.inputs[0].indices[2:], strict=True)
        return [_Axis(pixel, tap, index.step(pixel), index.step(tap)) for pixel, tap, index in paths]

    @property
    def _vectors(self) -> int:
        return self.nest.sizes[Side.BATCH] * self.nest.sizes[Side.COLUMN] // VECTOR_CHANNELS

    def _counts(self, tile: Tile) -> tuple[int, int, int]:
        """How many channel slices there are, and how many patches down and across an image."""
        slices, (y, x) = ceil_div(self._vectors, tile.vectors), self._axes
        return slices, ceil_div(y.pixel.extent, tile.down), ceil_div(x.pixel.extent, tile.across)

    def _patches(self, tile: Tile) -> int:
        _, down, across = self._counts(tile)
        return self.nest.sides[Side.ROW][0].extent * down * across

    def _shared_bytes(self, tile: Tile) -> int:
        y, x = self._axes
        cells = y.span(tile.down) * x.span(tile.across) + 2 * tile.down * tile.across
        return cells * VECTOR_BYTES * tile.vectors

    def _resident(self, tile: Tile) -> int:
        """How many blocks an SM holds."""
        y, x = self._axes
        live_tiles = min(tile.mma_m, round_up(ceil_div(y.span(1), y.stride), tile.fold))
        registers = round_up(SPARE_REGISTERS + round_up(y.tap.extent, tile.fold) * x.tap.extent + 4 * live_tiles, 8)
        warps = 4 * (REGISTERS_PER_SM // (4 * WARP * registers))  # each of an SM's four partitions has its own
        return min(warps // tile.vectors, self.target.blocks_by_memory(self._shared_bytes(tile)))

    def _blocks_per_slice(self, tile: Tile) -> int:
        """The persistent thread blocks that divide the patches of one channel slice among them."""
        most = max(1, self.target.sms * self._resident(tile) // self._counts(tile)[0])
        return ceil_div(self._patches(tile), ceil_div(self._patches(tile), most))

    def _microseconds(self, tile: Tile, phase_count: int) -> float:
        model = self.target.costs.of(Model)
        assert self.group.anchor
        (y, x), (slices, _, _), blocks_per_slice = self._axes, self._counts(tile), typical(self._blocks_per_slice(tile))
        products = tile.mma_m * ceil_div(ceil_div(y.tap.extent, tile.fold) * x.tap.extent, 2)
        each = products * model.MMA * model.TENSOR_RATE / min(model.TENSOR_RATE, self.target.tensor_rate)
        each += y.span(tile.down) * x.span(tile.across) * model.PIXEL
        rounds, vectors = ceil_div(typical(self._patches(tile)), blocks_per_slice), self._vectors / slices
        busy = rounds * each * vectors * ceil_div(blocks_per_slice * slices, self.target.sms)
        waiting = rounds * (model.LATENCY + model.SERIAL * each)
        start = model.WEIGHT * tile.fold * y.tap.extent * x.tap.extent

        tensors = [self.group.anchor.inputs[0], *self.group.loads, *self.group.stores]
        memory = memory_microseconds(tensors, self.target) / phase_count * (1 + model.WASTED_VECTORS / tile.vectors)
        main = soft_maximum(memory, soft_maximum(busy, waiting) / self.target.megahertz)
        return self.target.launch_microseconds + start / self.target.megahertz + main

    def _input(self, tile: Tile) -> Access:
        assert self.group.anchor
        (g,), (n, *_), _, (*_, c) = self.nest.sides
        (image, channel, *seen), (y, x), (_, down, across) = self.nest.inputs[0].indices, self._axes, self._counts(tile)
        rows = Loop("y", y.span(down * tile.down), LoopKind.DYNAMIC)
        columns = Loop("x", x.span(across * tile.across), LoopKind.DYNAMIC)
        indices = image, channel, rows * 1 + seen[0].offset, columns * 1 + seen[1].offset
        return Access(self.group.anchor.inputs[0], Walk(((n,), (rows,), (g, c), (columns,)), indices))

    def _kernel(self, tile: Tile) -> Kernel:
        assert self.group.anchor
        (g,), (n, *_), (k,), (*_, c) = self.nest.sides
        anchor, (y, x), (slices, down, across) = self.group.anchor, self._axes, self._counts(tile)
        source = Source(f"{anchor.op.label}_grouped_mma")
        tensor_cores.define_mma(source, 2, tensor_cores.spell(source, anchor.inputs, DataType_t.FLOAT))
        source.constants(VECTORS=tile.vectors, ACROSS=tile.across, MMA_M=tile.mma_m, FOLD=tile.fold)
        source.constants(CHANNELS=c.extent, BLOCKS_PER_SM=self._resident(tile), SMEM_BYTES=self._shared_bytes(tile))
        source.constants(TAPS_Y=y.tap.extent, STRIDE_Y=y.stride, DILATION_Y=y.dilation)
        source.constants(TAPS_X=x.tap.extent, STRIDE_X=x.stride, DILATION_X=x.dilation)
        source.integer("height", y.pixel.extent)
        source.integer("width", x.pixel.extent)
        source.integer("columns", count([g, k]))
        source.integer("images", n.extent)
        source.integer("blocks_per_slice", self._blocks_per_slice(tile))
        source.divisor("slices", slices)
        source.divisor("patches_down", down)
        source.divisor("patches_across", across)
        self._input(tile).define_input(source, "A", Side.COLUMN, VECTOR_CHANNELS)
        w = Walk(((y.tap,), (x.tap,), (g, k), (c,)), self.nest.inputs[1].indices)
        Access(anchor.inputs[1], w).define_input(source, "B", Side.K, 2)
        define_epilogue(source, self.group, Walk(((n,), (y.pixel,), (g, k), (x.pixel,)), self.nest.output.indices))
        return source.kernel(
            "grouped_mma.cuh", self._blocks_per_slice(tile) * slices, WARP * tile.vectors, self._shared_bytes(tile)
        )
