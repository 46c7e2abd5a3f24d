"""Pooling, and the gradient of max pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

import numpy as np

from frontend.enums import DataType_t, ResampleMode_t
from frontend.errors import FrontendError
from frontend.ir import Node, Operation, Typing, Value
from frontend.ir.dtypes import FLOATING, Array, cast, from_library, promote, to_numpy
from frontend.ir.layout import ceil_div
from frontend.ir.loops import LoopKind, Nest, axis_loops
from frontend.ir.sizes import is_fixed
from frontend.ops.window import Axis, padded, taps, unpadded, windows

_INDEX_TYPES = (DataType_t.INT8, DataType_t.UINT8, DataType_t.INT32, DataType_t.INT64)


@dataclass(frozen=True)
class Pool(Operation):
    axes: tuple[Axis, ...]
    mode: ResampleMode_t
    has_index: bool

    @property
    def is_max(self) -> bool:
        return self.mode is ResampleMode_t.MAXPOOL

    @property
    def label(self) -> str:
        return "maxpool" if self.is_max else "avgpool"

    @property
    def is_padded(self) -> bool:
        """Whether a window may have cells outside the input."""
        return any(axis.pre or axis.post or axis.ceil_mode for axis in self.axes)

    @property
    def counts_every_cell(self) -> bool:
        """Whether every average has the same divisor."""
        includes = self.mode is ResampleMode_t.AVGPOOL_INCLUDE_PADDING
        return not self.is_padded or (includes and not any(axis.ceil_mode for axis in self.axes))

    @property
    def whole_axes(self) -> list[int]:
        """The axes that one window covers exactly, if the pooling leaves all other axes unchanged."""
        is_plain = all(
            a.padded == a.size == a.window * a.positions and a.reach == a.window in (1, a.size) for a in self.axes
        )
        return [number for number, axis in enumerate(self.axes, 2) if is_plain and axis.window > 1]

    @property
    def nest(self) -> Nest:
        image, channel, *positions = free = axis_loops(self.dims, fixed=[1])
        cells = axis_loops([axis.window for axis in self.axes], "cell", LoopKind.FIXED)
        seen = [
            p * a.stride + cell * a.dilation - a.pre for a, p, cell in zip(self.axes, positions, cells, strict=True)
        ]
        return Nest.of([[image, channel, *seen]], free, column=free, k=cells)

    @property
    def typing(self) -> Typing:
        return Typing(repeats=int(self.is_max), wants_io_type=True)

    def compute_type(self, inputs: Sequence[DataType_t], requested: DataType_t | None) -> DataType_t:
        if self.is_max:
            return promote(inputs)  # a maximum is exact in its input's own type
        return requested if requested in FLOATING else promote([*inputs, DataType_t.FLOAT])

    @property
    def output_count(self) -> int:
        return 1 + self.has_index

    def fixed_type(self, output: int) -> DataType_t | None:
        return DataType_t.INT32 if output == 1 else None

    def check(self, node: Node) -> None:
        for index in node.outputs[1:]:
            check_index(index, self.axes)

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return self._maximum(*inputs) if self.is_max else [self._average(*inputs)]

    def _maximum(self, x: Array) -> list[Array]:
        lowest = cast(np.array(-np.inf), from_library(x.dtype))
        y = reduce(np.maximum, taps(x, self.axes, lowest))
        if not self.has_index:
            return [y]
        index = np.full(self.dims, -1, np.int32)
        real_cells = taps(np.ones((1, 1, *x.shape[2:]), bool), self.axes, False)
        for position, (seen, real) in enumerate(zip(taps(x, self.axes, lowest), real_cells, strict=True)):
            index[(index < 0) & real & ((seen == y) | (seen != seen))] = position
        return [y, index.clip(0)]

    def _average(self, x: Array) -> Array:
        total = np.zeros(self.dims, x.dtype)
        for seen in taps(x, self.axes, 0):
            total += seen
        counts = reduce(np.multiply.outer, map(self.counted_cells, self.axes))
        return np.asarray(total / counts.clip(1).astype(x.dtype))

    def counted_cells(self, axis: Axis) -> Array:
        cells = axis.cells() + axis.pre
        if self.mode is ResampleMode_t.AVGPOOL_INCLUDE_PADDING:
            return np.asarray((cells < axis.padded).sum(axis=1))
        return np.asarray(((cells >= axis.pre) & (cells < axis.pre + axis.size)).sum(axis=1))


@dataclass(frozen=True)
class Unpool(Operation):
    """Max pooling's gradient, from dy and the index. Each pixel sums dy over the windows whose maximum it is."""

    axes: tuple[Axis, ...]

    label = "maxpool_backward"

    @property
    def nest(self) -> Nest:
        image, channel, *pixels = free = axis_loops(self.dims, fixed=[1])
        cells = axis_loops([axis.window for axis in self.axes], "cell", LoopKind.FIXED)
        paths = zip(self.axes, pixels, cells, strict=True)
        seeing = [(cell * -a.dilation + pixel + a.pre) / a.stride for a, pixel, cell in paths]
        return Nest.of([[image, channel, *seeing]] * 2, free, column=free, k=cells)

    def by_phases(self, most_pairs: int) -> tuple[Nest, list[list[int]]] | None:
        """A nest whose rows are the pixels within one stride, and whose K has the windows that hold any of them.

        The table says which cell of each window each pixel is, or -1. None if it would be large, or has one row.
        """
        lasts = [(a.pre + a.stride - 1) // a.stride for a in self.axes]  # the furthest window ahead of the pixels
        extents = [last + 1 + (a.reach - 1 - a.pre) // a.stride for a, last in zip(self.axes, lasts, strict=True)]
        strides = [axis.stride for axis in self.axes]
        if not is_fixed(*extents, *strides) or prod(strides) == 1 or prod(strides) * prod(extents) > most_pairs:
            return None
        phases, near = axis_loops(strides, "phase", LoopKind.FIXED), axis_loops(extents, "window", LoopKind.FIXED)
        image, channel, *blocks = free = axis_loops([*self.dims[:2], *map(ceil_div, self.dims[2:], strides)], fixed=[1])
        seeing = [window * -1 + block + last for window, block, last in zip(near, blocks, lasts, strict=True)]
        pixels = [block * phase.extent + phase for block, phase in zip(blocks, phases, strict=True)]
        table = [[-1] * prod(extents) for _ in range(prod(strides))]
        for number, cell in enumerate(np.ndindex(*(axis.window for axis in self.axes))):
            ahead, phase = np.divmod([at * a.dilation - a.pre for at, a in zip(cell, self.axes, strict=True)], strides)
            table[np.ravel_multi_index(phase, strides)][np.ravel_multi_index(ahead + lasts, extents)] = number
        return Nest.of([[image, channel, *seeing]] * 2, [image, channel, *pixels], [], phases, free, near), table

    def operands(self, inputs: Sequence[Array], arithmetic: DataType_t) -> Sequence[Array]:
        return cast(inputs[0], arithmetic), inputs[1]

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        dy, index = inputs
        dx = padded(np.zeros(self.dims, dy.dtype), self.axes, fill=0)
        for cell, seen in enumerate(windows(dx, self.axes)):
            seen += np.where(index == cell, dy, 0)
        return [unpadded(dx, self.axes)]


def check_index(index: Value, axes: Sequence[Axis]) -> None:
    cells = prod(axis.window for axis in axes)
    if index.dtype not in _INDEX_TYPES or cells - 1 > np.iinfo(to_numpy(index.dtype)).max:
        raise FrontendError(
            f"index {index.name!r} is {index.dtype.name}, which cannot number a window of {cells} cells; use INT32"
        )
