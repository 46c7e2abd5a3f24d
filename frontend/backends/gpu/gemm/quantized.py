"""Generates the kernel of quantized.cuh, which multiplies a few rows by weights that it expands in registers."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import memory_microseconds, soft_maximum
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import VECTOR_BYTES, Access
from frontend.backends.gpu.codegen.fused import define_epilogue
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import Kernel
from frontend.enums import DataType_t
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div, round_up
from frontend.ir.loops import Nest, Side
from frontend.ir.sizes import typical
from frontend.ops.matmul import Matmul
from frontend.passes.fuse.rules import has_random
from frontend.planner.candidate import Candidate, Declined

from . import tensor_cores
from .dequantizing import Dequantization

NAME = "quantized_matmul"
RESIDENT_THREADS, SMALL_BLOCKS = 512, 7  # on an SM: each with 128 registers; or of the smallest tile, with 72
LANE_CODES = 32  # of each of its lines, in a round
# Lines, threads and splits. Large blocks and clusters keep an SM busy where there are few lines.
SHAPES = (
    (64, 256, 1),
    (32, 128, 1),
    (32, 256, 1),
    (16, 128, 1),
    (16, 256, 1),
    (32, 512, 1),
    (32, 256, 2),
    (16, 256, 2),
)
WIDE = (64, 128, 1, True)


class Model(Coefficients, name="quantized"):
    """The costs on Hopper."""

    ISSUE_RATE = 120.0  # instructions of threads that an SM sustains in a cycle
    # Instructions for each weight: if a warp had one line, for each 8 rows, and for each row if a block had one line.
    FETCHING, MULTIPLYING, STAGING = 22.0, 0.6, 1.5
    REREADING = 0.06  # a byte of the rows, which every block reads from L2, relative to one from memory
    # A round waits for memory. A block's start and end leave its share of the SM idle.
    ROUND_MICROSECONDS, BLOCK_MICROSECONDS, CLUSTER_MICROSECONDS = 1.1, 0.7, 0.5


class Config(NamedTuple):
    rows: int
    lines: int
    threads: int
    splits: int  # of K, among the blocks of a cluster
    is_wide: bool = False  # each warp has all the lines, and so twice the registers

    @property
    def name(self) -> str:
        cluster = f", split {self.splits} in a cluster" * (self.splits > 1)
        return f"{self.rows}x{self.lines} for {self.threads} threads{cluster}"

    @property
    def warp_lines(self) -> int:
        """Registers hold fewer lines beside the sums of many rows."""
        return self.lines if self.is_wide else min(self.lines, 32 if self.rows <= 16 else 16)

    @property
    def warps_along_k(self) -> int:
        return self.threads // 32 * self.warp_lines // self.lines

    @property
    def round(self) -> int:
        """The elements along K that a block takes at once."""
        return self.warps_along_k * 4 * LANE_CODES

    @property
    def shared_bytes(self) -> int:
        own = 4 * self.rows * max(self.round, self.warps_along_k * (self.lines + 4))
        return own + (4 * self.rows * self.lines + 8) * (self.splits > 1)

    def blocks_per_sm(self, target: Target) -> int:
        resident = RESIDENT_THREADS // (self.threads * (1 + self.is_wide))
        by_registers = SMALL_BLOCKS if self[:3] == (8, 16, 128) else resident
        return min(by_registers, target.blocks_by_memory(self.shared_bytes))


class _Specialized(Source):
    """Compiles strides in, so that a lane's loads need one address and constant offsets from it."""

    def integer(self, name: str, value: int, is_dynamic: bool = False) -> str:
        return super().integer(name, value, is_dynamic)


def candidates(group: Group, target: Target) -> list[Candidate]:
    node = group.anchor
    assert node and isinstance(node.op, Matmul) and group.expansion
    accumulator, notes = tensor_cores.arithmetic(node, target)
    assert accumulator is DataType_t.FLOAT
    batch, row, column, _ = node.op.nest.sides
    nest = node.op.nest.with_free_sides((), (*batch, *row), column)
    if Access(node.inputs[0], nest.inputs[0]).vector(Side.K) != VECTOR_BYTES // 2:
        raise Declined("it takes only rows that are contiguous and aligned to 16 bytes")
    work = _Product(group, nest, Dequantization.of(group.expansion, node.inputs[1]), target)
    return [Candidate((NAME,), each, work.microseconds(each), work.kernels, notes) for each in work.configs()]


@dataclass(frozen=True)
class _Product:
    group: Group
    nest: Nest
    weights: Dequantization
    target: Target

    def configs(self) -> list[Config]:
        _, rows, _, k = map(typical, self.nest.sizes)
        every = (Config(next((tile for tile in (8, 16) if rows <= tile), 32), *shape) for shape in self._shapes)
        fitting = (
            each for each in every if each.blocks_per_sm(self.target) and each.splits <= self.target.max_cluster_size
        )
        return [config for config in fitting if config.splits == 1 or k > config.round]

    @property
    def _shapes(self) -> list[tuple[Any, ...]]:
        """Wide warps read the rows half as often. They need room for their scales, and two blocks on an SM."""
        _, rows, columns, _ = map(typical, self.nest.sizes)
        has_room = self.weights.per_byte == 2 and self.weights.span == LANE_CODES and len(self.weights.scaling) == 1
        return [*SHAPES, *[WIDE] * (has_room and 8 < rows <= 16 and columns > WIDE[0] * self.target.sms)]

    def microseconds(self, config: Config) -> float:
        model = self.target.costs.of(Model)
        (_, rows, columns, k), target = map(typical, self.nest.sizes), self.target
        blocks = ceil_div(ceil_div(columns, config.lines) * config.splits, target.sms)  # on the busiest SM
        each = (
            self.weights.instructions
            + model.FETCHING / config.warp_lines
            + model.MULTIPLYING * config.rows / 8
            + model.STAGING * rows / config.lines
        )
        issuing = blocks * config.lines * k / config.splits * each / (model.ISSUE_RATE * target.megahertz)
        waves = ceil_div(blocks, resident := config.blocks_per_sm(target))
        rounds = waves * ceil_div(k, config.splits * config.round)
        memory = memory_microseconds([self.weights.codes, *self.weights.scaling], target)
        memory += model.REREADING * 2 * rows * k * ceil_div(columns, config.lines) / target.bytes_per_microsecond
        idle = waves * (model.BLOCK_MICROSECONDS / resident + model.CLUSTER_MICROSECONDS * (config.splits > 1))
        fixed = target.launch_microseconds + target.load_microseconds + idle
        return fixed + soft_maximum(memory, soft_maximum(issuing, rounds * model.ROUND_MICROSECONDS))

    def kernels(self, config: Config) -> list[Kernel]:
        node, source, (_, rows, columns, k) = self.group.anchor, _Specialized("matmul_quantized"), self.nest.sizes
        assert node
        if config.splits > 1:
            source.macro("CLUSTER_SIZE", str(config.splits))
        source.constants(THREADS=config.threads, ROWS=config.rows, LINES=config.lines, SPLITS=config.splits)
        source.constants(WARP_LINES=config.warp_lines, ITEMS=LANE_CODES // (VECTOR_BYTES * self.weights.per_byte))
        source.constants(BLOCKS_PER_SM=config.blocks_per_sm(self.target), SHARED_BYTES=config.shared_bytes)
        source.integer("rows", rows, is_dynamic=True)
        source.integer("columns", columns)
        source.integer("k", k)
        source.integer("share", round_up(ceil_div(k, config.splits), 4 * LANE_CODES))
        source.divisor("row_tiles", row_tiles := ceil_div(rows, config.rows))
        tensor_cores.define_mma(source, 2, tensor_cores.spell(source, node.inputs, DataType_t.FLOAT))
        Access(node.inputs[0], self.nest.inputs[0]).define_input(source, "A", Side.K, VECTOR_BYTES // 2)
        self.weights.define(source)
        define_epilogue(source, self.group, self.nest.output)
        blocks = row_tiles * ceil_div(columns, config.lines) * config.splits
        kernel = source.kernel("quantized.cuh", blocks, config.threads, config.shared_bytes)
        return [replace(kernel, allows_spare_blocks=True, allows_variants=not has_random(self.group.nodes))]
