"""Generates the kernel of few_rows.cuh, for a few rows times one matrix, as in decoding a small batch."""

from dataclasses import replace
from typing import NamedTuple

from frontend.backends.gpu.arch.costs import LAUNCH_MICROSECONDS, LOAD_MICROSECONDS, memory_microseconds, soft_maximum
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.fused import define_epilogue
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import Kernel
from frontend.enums import DataType_t
from frontend.ir.dtypes import SIXTEEN_BIT
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div
from frontend.ir.loops import Side
from frontend.ir.sizes import typical
from frontend.ops.matmul import Matmul
from frontend.planner.candidate import Candidate

from . import tensor_cores

THREADS, TILE, ITEMS, WIDTH, BLOCKS_PER_SM = 256, 16, 4, 8, 2
ROUND = THREADS // 32 * ITEMS * 4 * WIDTH  # elements along K; four lanes of a warp share a row
MIN_K = ROUND // 2  # below this, most warps would have no work
ROUND_MICROSECONDS = 0.6
# Costs relative to streaming the matrix: of the gaps between loads, and of reading as many bytes of the rows from L2.
GAPS, REFETCH = 0.08, 0.15


class Config(NamedTuple):
    rows: int

    @property
    def name(self) -> str:
        return f"up to {self.rows} rows"


def candidates(engine: str, group: Group, target: Target) -> list[Candidate]:
    """None unless both operands are 16-bit, aligned and contiguous along K, and all the rows share one matrix."""
    node = group.anchor
    assert node and isinstance(node.op, Matmul)
    batch, row, column, _ = node.op.nest.sides
    nest = node.op.nest.with_free_sides((), (*batch, *row), column)
    (_, rows, columns, k), (a, b) = map(typical, nest.sizes), map(Access, node.inputs, nest.inputs)
    if not (1 < rows <= TILE and k >= MIN_K and node.arithmetic is DataType_t.FLOAT) or b.moves_with(Side.ROW):
        return []
    if not all(x.value.dtype in SIXTEEN_BIT and x.vector(Side.K) == WIDTH for x in (a, b)):
        return []
    if a.value.dtype is not b.value.dtype:
        return []

    def generate(_: Config) -> list[Kernel]:
        source, sizes = Source("matmul_few_rows"), dict(zip(("rows", "columns", "k"), nest.sizes[1:], strict=True))
        source.constants(THREADS=THREADS, TILE=TILE, ITEMS=ITEMS)
        for name, size in sizes.items():
            source.integer(name, size)
        source.divisor("row_tiles", row_tiles := ceil_div(sizes["rows"], TILE))
        tensor_cores.define_mma(source, a.size, tensor_cores.spell(source, node.inputs, DataType_t.FLOAT))
        a.define_input(source, "A", Side.K, WIDTH)
        b.define_input(source, "B", Side.K, WIDTH)
        define_epilogue(source, group, nest.output)
        blocks, shared_bytes = row_tiles * ceil_div(sizes["columns"], TILE), 4 * THREADS // 32 * TILE * TILE
        return [replace(source.kernel("few_rows.cuh", blocks, THREADS, shared_bytes), allows_spare_blocks=True)]

    memory = memory_microseconds([b.value], target) * (1 + GAPS + REFETCH * rows / TILE)
    waiting = ceil_div(columns, TILE * BLOCKS_PER_SM * target.sms) * (1 + ceil_div(k, ROUND)) * ROUND_MICROSECONDS
    time = LAUNCH_MICROSECONDS + LOAD_MICROSECONDS + soft_maximum(memory, waiting)
    return [Candidate((engine,), Config(TILE), time, generate, tensor_cores.arithmetic(node, target).notes)]
