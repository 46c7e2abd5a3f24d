"""Pooling in the epilogue of a convolution on tensor cores; see pooling.cuh.

An epilogue stages its results in lines of 16 pixels. A GEMM orders its rows so that a warp holds whole windows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.expressions import instructions
from frontend.backends.gpu.codegen.fused import Extras, define_epilogue
from frontend.backends.gpu.codegen.source import Source
from frontend.ir import Value
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.loops import Affine, Loop, LoopKind, Nest, Side, Walk, affine, axis_loops, count
from frontend.ops.resample.primitive import Pool
from frontend.ops.window import Axis
from frontend.planner.candidate import Declined

LINE_PIXELS, VECTOR_CHANNELS = 16, 8
ACCESS_INSTRUCTIONS = 12  # to find, check and access one vector of the pooled result


def pool_of(group: Group) -> Pool | None:
    """The pooling that follows a group."""
    operations = (follower.anchor.op for follower in group.followers if follower.anchor)
    return next((op for op in operations if isinstance(op, Pool)), None)


def with_windows_in_lines(nest: Nest, pool: Pool) -> Nest:
    """Makes a window's cells neighbouring rows of the GEMM."""
    batch, (image, *_), columns, _ = nest.sides
    windows, cells = _loops(pool, line_cells=prod(axis.window for axis in pool.axes))
    pixels = [window * cell.extent + cell for window, cell in zip(windows, cells, strict=True)]
    return _at_pixels(nest, pool, pixels).with_free_sides(batch, [image, *windows, *cells], columns)


def with_windows_in_layers(nest: Nest, pool: Pool) -> Nest:
    """For TMA, whose rows run along the image's. Each image row of a window is a *layer*, which counts as a batch.

    A tile has the same rows of every layer.
    """
    batch, (image, *_), columns, _ = nest.sides
    (*windows, last), (*layers, cell) = _loops(pool, line_cells=pool.axes[-1].window)
    along = replace(last, extent=last.extent * cell.extent)
    pixels = [*(window * layer.extent + layer for window, layer in zip(windows, layers, strict=True)), along * 1]
    return _at_pixels(nest, pool, pixels).with_free_sides([*batch, *layers], [image, *windows, along], columns)


def _loops(pool: Pool, line_cells: int) -> tuple[Sequence[Loop], Sequence[Loop]]:
    """The loops over the windows, and over the cells of one."""
    if LINE_PIXELS % line_cells or any(axis.stride != axis.window for axis in pool.axes):
        raise Declined(f"it pools only windows that adjoin, and divide {LINE_PIXELS} pixels")
    sizes = [axis.window for axis in pool.axes]
    return axis_loops(pool.dims[2:], "window", LoopKind.PIXEL), axis_loops(sizes, "cell", LoopKind.FIXED)


def _at_pixels(nest: Nest, pool: Pool, pixels: Sequence[Affine]) -> Nest:
    """Takes the pixels of the padded result."""
    paths = zip(nest.sides[Side.ROW][1:], pixels, pool.axes, strict=True)
    return nest.substitute({position: pixel - axis.pre for position, pixel, axis in paths})


@dataclass(frozen=True)
class Pooling:
    """The pooling of the lines that one warp, or a whole block, has staged."""

    group: Group  # the pooling, and the pointwise work after it
    walk: Walk  # through the pooled result. Its rows are the windows.
    down: Axis  # the windows' path over the lines
    across: Axis  # and along one
    is_by_warp: bool

    @staticmethod
    def in_gemm(group: Group, walk: Walk) -> Pooling:
        """`walk` goes through the convolution's result, in a nest whose windows are in lines or in layers."""
        assert (pool := pool_of(group))
        (g, *layers), (image, *rows), columns, _ = walk.sides
        (*outer, last), cells = rows[: len(pool.axes)], rows[len(pool.axes) :]
        width, height = count(cells) if cells else pool.axes[-1].window, count(layers)
        windows = (image, *outer, last if cells else replace(last, extent=last.extent // width))
        indices = (image * 1, walk.indices[1], *map(affine, windows[1:]))
        pooled = Walk(((g,), windows, columns, ()), indices)
        return Pooling(group.followers[0], pooled, Axis(height, height), Axis(LINE_PIXELS, width, width), True)

    @property
    def _pool(self) -> Pool:
        assert self.group.anchor and isinstance(self.group.anchor.op, Pool)
        return self.group.anchor.op

    @property
    def instructions(self) -> float:
        """For each staged result."""
        accesses = (Access.broadcast(value, self.walk) for value in (*self.group.loads, *self.group.stores))
        each = self.down.window * self.across.window * (0.6 if self._pool.is_max else 2.1)
        each += instructions(self.group.epilogue) + sum(ACCESS_INSTRUCTIONS / a.vector(Side.COLUMN) for a in accesses)
        return each * self.down.positions * self.across.positions / (self.down.size * self.across.size)

    def define(self, source: Source, values: Sequence[Value], walk: Walk, extras: Extras) -> dict[Value, str]:
        """Stands in for the store of the convolution's one result."""
        (result,), down, across = values, self.down, self.across
        source.keeps_positions = False
        with source.namespace("pooling"):
            source.constants(WINDOW_Y=down.window, STRIDE_Y=down.stride, WINDOW_X=across.window, STRIDE_X=across.stride)
            source.constants(LINES=down.size, IS_BY_WARP=self.is_by_warp)
            source.constants(IS_MAX=self._pool.is_max, IS_PADDED=self._pool.is_padded)
            source.define(f"using Staged = {TYPES[result.dtype].cuda};\n")
            define_epilogue(source, self.group, self.walk)
            source.define('#include "pooling.cuh"')
        source.define("using pooling::Pooled;")
        return {result: "Pooled"}
