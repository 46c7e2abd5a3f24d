"""A grouped matmul as a mode of the tiled GEMM. Offsets on the device cut one side into segments; see schedule.cuh."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import Kernel
from frontend.enums import DataType_t
from frontend.ir import Node, Value
from frontend.ir.layout import ceil_div
from frontend.ir.loops import Loop, LoopKind, Nest, Side
from frontend.ops.experts import GroupedMatmul
from frontend.ops.nested import NestedContraction, temporary

ENTRY_WORDS = 4
BAND_ROWS = 2048  # that stay in L2 while their expert's weight streams by


class Segments(NamedTuple):
    """What the cost model knows of a grouped matmul."""

    side: Side
    groups: int

    def typical_tiles(self, length: int, tile: int) -> int:
        """The tiles along the side, over all groups. A group's last tile is half full on average."""
        busy = min(self.groups, length)
        return max(busy, round(length / tile + busy / 2))


@dataclass(frozen=True)
class Segmented(NestedContraction):
    """The product of a GroupedMatmul's first two inputs. Its nest spans all rows, of which a tile takes one segment."""

    side: Side  # M or K
    grouped: GroupedMatmul
    offsets: Value
    experts: int

    label = GroupedMatmul.label

    @staticmethod
    def anchor_for(node: Node) -> Node:
        (x, other, offsets), op = node.inputs, node.op
        assert isinstance(op, GroupedMatmul)
        experts = op.groups if op.sums_rows else other.dims[0]
        e = Loop("expert", experts, LoopKind.DYNAMIC)
        row = Loop("row", x.dims[0], LoopKind.DYNAMIC if op.sums_rows else LoopKind.GROUPED)
        k, n = Loop("k", x.dims[1]), Loop("n", op.dims[-1])
        if op.sums_rows:
            side, nest = Side.K, Nest.of([[row, k], [row, n]], [e, k, n], [e], [k], [n], [row])
        else:  # The scheduler gives each tile its expert, so only B has a batch.
            side, nest = Side.ROW, Nest.of([[row, k], [e, k, n]], [row, n], [], [row], [n], [k])
            nest = replace(nest, inputs=(nest.inputs[0], nest.inputs[1].with_side(Side.BATCH, [e])))
        return replace(node, op=Segmented(op.dims, nest, side, op, offsets, experts), inputs=(x, other))

    @property
    def segments(self) -> Segments:
        return Segments(self.side, self.grouped.groups)

    def operand(self, access: Access) -> Access:
        """If K is segmented, it counts from a segment's start, which the scheduler passes as the batch."""
        if self.side is not Side.K:
            return access
        walk, start = access.walk, Loop("start", access.value.dims[0], LoopKind.SEGMENT)
        walk = replace(walk.with_side(Side.BATCH, [start]), indices=(walk.indices[0] + start, *walk.indices[1:]))
        return replace(access, walk=walk)

    def most_row_tiles(self, even: int) -> int:
        """Each segment may end in a partial tile."""
        return even + self.grouped.groups + 1 if self.side is Side.ROW else even

    def table(self, tile_rows: int) -> tuple[Value, Kernel]:
        """The scheduler's table, and the kernel that fills it."""
        rows, groups = self.nest.sizes[self.side], self.grouped.groups
        entries = self.most_row_tiles(ceil_div(rows, tile_rows)) if self.side is Side.ROW else groups
        table, source = temporary((1 + entries, ENTRY_WORDS), DataType_t.INT64), Source("segment_table")
        source.constants(SEGMENTED=self.side, TILE_ROWS=tile_rows, STARTS_AT_ZERO=self.grouped.offsets == "ends")
        source.constants(BAND_TILES=ceil_div(BAND_ROWS, tile_rows))
        source.pointer("offsets", self.offsets)
        source.pointer("table", table, is_written=True)
        sizes = dict(offset_stride=self.offsets.strides[0], offset_count=self.offsets.dims[0])
        for name, size in (sizes | dict(rows=rows, groups=groups, experts=self.experts)).items():
            source.integer(name, size)
        return table, source.kernel("segment_table.cuh", 1, 32)
