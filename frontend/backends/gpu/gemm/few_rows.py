"""Generates the kernel of few_rows.cuh, for a few rows times one matrix or two, as in decoding a small batch."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import (
    soft_maximum,
)
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import Kernel
from frontend.enums import DataType_t
from frontend.ir.layout import ceil_div, round_up
from frontend.ir.loops import Side
from frontend.ir.sizes import typical

from . import tensor_cores
from .streamed import STREAMING, Streamed

THREADS, WIDTH, BLOCKS_PER_SM = 256, 8, 2
STEP = 4 * WIDTH  # elements along K; four lanes of a warp share a line
ROWS, LINES, SPLITS = (16, 32), (16, 32, 64), (1, 2)  # 8 rows, and larger clusters, were seldom faster
MAX_WARP_LINES, MAX_LOADS = 32, 16  # the latter of vectors that a thread has in flight, each in four registers
PREFETCHED_BYTES = 2**15  # of the matrices, for each block


class Model(Coefficients, name="few_rows"):
    """Fitted on an H200."""

    ROUND_MICROSECONDS = 0.97  # for a block's loads of a round
    OUTPUT_MICROSECONDS = 0.75  # for each output of a thread
    SM_BYTES, ROW_WEIGHT = 48.0, 0.35  # that an SM loads in a cycle; and the cost of a row's byte, relative to a line's
    IDLE = 0.35  # the extra time of streaming if nearly all SMs have no block, relative to a copy's time
    REFETCH_MICROSECONDS = 3.8e-8  # for each byte of the rows that a block reads from L2


class Config(NamedTuple):
    rows: int
    lines: int  # columns, of all the matrices together
    splits: int  # of K, among the blocks of a cluster

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.lines}" + f", split {self.splits} in a cluster" * (self.splits > 1)

    @property
    def warp_lines(self) -> int:
        return min(self.lines, MAX_WARP_LINES)

    @property
    def warps_along_k(self) -> int:
        return THREADS // 32 * self.warp_lines // self.lines

    @property
    def items(self) -> int:
        return 4 if 4 * (self.rows + self.warp_lines) // 8 <= MAX_LOADS else 2

    @property
    def round(self) -> int:
        """The elements along K that a block loads at once."""
        return self.warps_along_k * self.items * STEP

    @property
    def shared_bytes(self) -> int:
        inbox = self.rows * self.lines if self.splits > 1 else 4
        return 4 * (self.warps_along_k * self.rows * (self.lines + 4) + inbox) + 8


@dataclass(frozen=True)
class FewRows:
    work: Streamed
    target: Target

    def configs(self) -> list[Config]:
        rows = next((rows for rows in ROWS if rows >= typical(self.work.size(Side.ROW))), ROWS[-1])
        every = (Config(rows, *each) for each in product(LINES, SPLITS[: self.target.max_cluster_size]))
        k = typical(self.work.size(Side.K))
        return [config for config in every if config.splits == 1 or 2 * k >= config.splits * config.round]

    def microseconds(self, config: Config) -> float:
        model = self.target.costs.of(Model)
        target, lines, k = self.target, self.work.lines_in_launch(self.target), typical(self.work.size(Side.K))
        blocks, slots = ceil_div(lines, config.lines) * config.splits, BLOCKS_PER_SM * target.sms
        streaming = (STREAMING + model.IDLE * max(0, 1 - blocks / slots)) / target.bytes_per_microsecond
        memory = 2 * lines * k * (streaming + config.rows / config.lines * model.REFETCH_MICROSECONDS)
        loaded = ceil_div(blocks, target.sms) * 2 * k / config.splits * (config.lines + model.ROW_WEIGHT * config.rows)
        block = ceil_div(k, config.splits * config.round) * model.ROUND_MICROSECONDS
        block += config.rows * config.lines / THREADS * model.OUTPUT_MICROSECONDS
        busy = soft_maximum(loaded / (model.SM_BYTES * target.megahertz), ceil_div(blocks, slots) * block)
        share = self.work.lines / lines
        fixed = target.launch_microseconds + target.load_microseconds
        return fixed + (1 - share) * block + share * soft_maximum(memory, busy)

    def kernels(self, config: Config) -> list[Kernel]:
        source, work = Source("matmul_few_rows"), self.work
        _, rows, columns, k = map(work.size, Side)
        if config.splits > 1:
            source.macro("CLUSTER_SIZE", str(config.splits))
        source.constants(THREADS=THREADS, ROWS=config.rows, LINES=config.lines, SPLITS=config.splits)
        source.constants(WARP_LINES=config.warp_lines, ITEMS=config.items, SHARED_BYTES=config.shared_bytes)
        source.constants(BLOCKS_PER_SM=BLOCKS_PER_SM)
        source.constants(PREFETCHED_K=PREFETCHED_BYTES // (2 * config.lines))
        source.integer("rows", rows)
        source.integer("k", k)
        source.integer("share", round_up(ceil_div(k, config.splits), 2 * STEP))
        source.divisor("row_tiles", row_tiles := ceil_div(rows, config.rows))
        tensor_cores.define_mma(source, 2, tensor_cores.spell(source, [work.vectors] * 2, DataType_t.FLOAT))
        Access.broadcast(work.vectors, work.walk).define_input(source, "A", Side.K, WIDTH)
        work.define(source, WIDTH)
        blocks = row_tiles * ceil_div(columns, config.lines // len(work.matrices)) * config.splits
        return [work.sharing(source.kernel("few_rows.cuh", blocks, THREADS, config.shared_bytes))]
