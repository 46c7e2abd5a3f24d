"""Cuts a convolution of narrow groups into the patches that its tensor-core kernels take; see grouped_patches.cuh."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from frontend.backends.gpu.arch.target import REGISTERS_PER_SM, Target
from frontend.backends.gpu.codegen.access import VECTOR_BYTES, Access
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.gemm import tensor_cores
from frontend.enums import DataType_t
from frontend.ir import Node, Value
from frontend.ir.dtypes import SIXTEEN_BIT
from frontend.ir.layout import ceil_div, round_up
from frontend.ir.loops import Loop, LoopKind, Nest, Side, Walk, count

VECTOR_CHANNELS, WARP = 8, 32  # the channels in a 16-byte vector, and the threads in a warp


class Tile(NamedTuple):
    """The patch that a thread block computes at once: `down` by `across` output pixels, of some channels."""

    vectors: int  # of 8 channels, one for each warp
    across: int
    mma_m: int  # m16 MMA tiles of each warp
    fold: int = 1  # image rows that one MMA takes at once

    @property
    def down(self) -> int:
        return 16 // self.across * self.mma_m

    @property
    def pixel_bytes(self) -> int:
        return VECTOR_BYTES * self.vectors

    @property
    def name(self) -> str:
        channels = VECTOR_CHANNELS * self.vectors
        return f"{channels} channels by {self.down}x{self.across} pixels{', folded' * (self.fold > 1)}"

    def resident(self, registers: int, shared_bytes: int, target: Target) -> int:
        """How many blocks an SM holds. Each of its four partitions has its own registers."""
        warps = 4 * (REGISTERS_PER_SM // (4 * WARP * round_up(registers, 8)))
        return min(warps // self.vectors, target.blocks_by_memory(shared_bytes))


class PatchAxis(NamedTuple):
    pixel: Loop
    tap: Loop
    stride: int
    dilation: int

    def span(self, outputs: int) -> int:
        """The input pixels that so many neighbouring outputs read."""
        return (outputs - 1) * self.stride + (self.tap.extent - 1) * self.dilation + 1


@dataclass(frozen=True)
class Patches:
    anchor: Node
    x: Value
    nest: Nest  # of a forward convolution of x, with taps that run forwards

    @cached_property
    def is_possible(self) -> bool:
        _, (_, *pixels), (k,), (*_, c) = self.nest.sides
        return (
            all(value.dtype is self.x.dtype for value in self.anchor.inputs)
            and self.x.dtype in SIXTEEN_BIT
            and self.anchor.arithmetic is DataType_t.FLOAT
            and len(pixels) == 2
            and k.extent == c.extent
            and VECTOR_CHANNELS % c.extent == 0
            and self.input(Tile(1, 16, 1)).vector(Side.COLUMN) == VECTOR_CHANNELS
        )

    def allows(self, tile: Tile) -> bool:
        return self.is_possible and self.axes[1].span(tile.across) <= WARP

    @cached_property
    def axes(self) -> list[PatchAxis]:
        _, (_, *pixels), _, (*taps, _) = self.nest.sides
        paths = zip(pixels, taps, self.nest.inputs[0].indices[2:], strict=True)
        return [PatchAxis(pixel, tap, index.step(pixel), index.step(tap)) for pixel, tap, index in paths]

    @property
    def vectors(self) -> int:
        return self.nest.sizes[Side.BATCH] * self.nest.sizes[Side.COLUMN] // VECTOR_CHANNELS

    def slices(self, tile: Tile) -> int:
        """Into how many slices the channels are cut."""
        return ceil_div(self.vectors, tile.vectors)

    def count(self, tile: Tile) -> int:
        """The patches of one slice."""
        down, across = self._in_an_image(tile)
        return self.nest.sides[Side.ROW][0].extent * down * across

    def input_pixels(self, tile: Tile) -> int:
        y, x = self.axes
        return y.span(tile.down) * x.span(tile.across)

    def tap_pairs(self, tile: Tile) -> int:
        y, x = self.axes
        return ceil_div(ceil_div(y.tap.extent, tile.fold) * x.tap.extent, 2)

    def input(self, tile: Tile) -> Access:
        (down, across), (y, x) = self._in_an_image(tile), self.axes
        return self._access(self.x, self.nest.inputs[0], Side.K, y.span(down * tile.down), x.span(across * tile.across))

    def output(self, value: Value, tile: Tile) -> Access:
        """Whole patches of a tensor that has the result's shape."""
        down, across = self._in_an_image(tile)
        return self._access(value, self.nest.output, Side.COLUMN, down * tile.down, across * tile.across)

    def define(self, source: Source, tile: Tile, blocks_per_slice: int) -> None:
        (g,), (n, *_), (k,), (*_, c) = self.nest.sides
        (y, x), (down, across) = self.axes, self._in_an_image(tile)
        tensor_cores.define_mma(source, 2, tensor_cores.spell(source, self.anchor.inputs, DataType_t.FLOAT))
        source.constants(VECTORS=tile.vectors, ACROSS=tile.across, MMA_M=tile.mma_m, FOLD=tile.fold, CHANNELS=c.extent)
        source.constants(TAPS_Y=y.tap.extent, STRIDE_Y=y.stride, DILATION_Y=y.dilation)
        source.constants(TAPS_X=x.tap.extent, STRIDE_X=x.stride, DILATION_X=x.dilation)
        source.integer("height", y.pixel.extent)
        source.integer("width", x.pixel.extent)
        source.integer("columns", count([g, k]))
        source.integer("images", n.extent)
        source.integer("blocks_per_slice", blocks_per_slice)
        source.divisor("slices", self.slices(tile))
        source.divisor("patches_down", down)
        source.divisor("patches_across", across)
        self.input(tile).define_input(source, "A", Side.COLUMN, VECTOR_CHANNELS)

    def _in_an_image(self, tile: Tile) -> tuple[int, int]:
        """How many patches lie down and across an image."""
        y, x = self.axes
        return ceil_div(y.pixel.extent, tile.down), ceil_div(x.pixel.extent, tile.across)

    def _access(self, value: Value, walk: Walk, channels: Side, height: int, width: int) -> Access:
        """Indexed by (image, y, channel, x), from the first pixel that the walk reads."""
        (g,), (n, *_), own = self.nest.sides[Side.BATCH], self.nest.sides[Side.ROW], self.nest.sides[channels][-1]
        image, channel, top, left = walk.indices
        rows, columns = Loop("y", height, LoopKind.DYNAMIC), Loop("x", width, LoopKind.DYNAMIC)
        indices = image, channel, rows * 1 + top.offset, columns * 1 + left.offset
        return Access(value, Walk(((n,), (rows,), (g, own), (columns,)), indices))
