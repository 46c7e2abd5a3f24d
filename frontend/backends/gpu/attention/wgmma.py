"""Attention with wgmma and TMA, on Hopper; see attention_wgmma.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass

from frontend.backends.gpu.arch.costs import LAUNCH_MICROSECONDS, soft_maximum
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.gemm import tensor_cores
from frontend.backends.gpu.kernel import Kernel
from frontend.backends.gpu.subgraph import kernels_for
from frontend.enums import DataType_t
from frontend.ir import Value
from frontend.ir.layout import ceil_div, round_up
from frontend.ir.loops import Side
from frontend.ir.sizes import gcd, minimum, typical
from frontend.ops.attention.masks import BLOCK
from frontend.ops.composite import Term
from frontend.ops.pointwise import copy_node
from frontend.planner.candidate import Declined

from .kernel import source_of
from .passes import MAX_ACCUMULATED, Pass, Tile

ROWS, COLUMNS, MAX_STAGES = 128, (32, 64, 96, 128, 176), 4
REGISTERS = 200  # per thread, for accumulators, scores and probabilities
STAGING_BYTES, BARRIER_BYTES = 128 * ROWS, 96 * MAX_STAGES + 16
DYNAMIC_ROUNDS = 10  # jobs for each block. A block claims two ahead, which unbalances a schedule of few
MIN_BOX_ROWS = 8  # the period of the swizzle


class Model:
    """In cycles, fitted to the times of all candidates."""

    STEP = 250.0
    JOB = 3000.0
    INSTRUCTION = 0.7  # for each column
    COPIED_STEP = 3000.0  # if a producer warp copies every tile itself
    GAPS = 0.05  # the share of bandwidth that is lost as blocks start and end
    LONE_STAGE = 300.0  # if a step waits for its staged tiles


def tiles(work: Pass, target: Target) -> Iterator[Tile]:
    if target.architecture != 90:
        raise Declined("it needs a Hopper GPU")
    if work.element_bytes != 2:
        raise Declined("it needs 16-bit operands")
    if work.value_parts > 1:
        raise Declined(f"it takes a head size of up to {MAX_ACCUMULATED} for V")
    for columns in COLUMNS:
        if columns < work.fewest_columns or (columns % BLOCK and ("flags" in work.inputs or "k_table" in work.inputs)):
            continue
        options = (WgmmaTile(ROWS, columns, n, resident) for resident in (2, 1) for n in range(MAX_STAGES, 1, -1))
        fitting = (tile for tile in options if tile.shared_bytes(work, 0) <= target.shared_bytes)
        tile = max(fitting, key=lambda each: each.staged_stages(work, target), default=None)
        if tile and (columns == COLUMNS[0] or tile.registers(work, target) <= REGISTERS):
            yield tile


def _packed(work: Pass) -> int:
    """Packed heads fill a tile that a few queries would leave empty, but then TMA cannot load the queries."""
    may_be_short = typical(work.lengths[0]) < ROWS or "k_table" in work.inputs
    return work.packable_heads if may_be_short and not work.scores.stageable else 1


def _zeroing(work: Pass, counter: Value, target: Target) -> list[Kernel]:
    zero = Term(counter, counter.dtype, []).lift(0).value
    return kernels_for([copy_node(work.node, zero, counter)], [counter], target)


@dataclass(frozen=True)
class WgmmaTile(Tile):
    resident_stages: int

    def shared_bytes(self, work: Pass, staged_stages: int) -> int:
        pipelines = self.resident_stages * work.resident_bytes(self.rows) + self.stages * work.stage_bytes(self.columns)
        pipelines += staged_stages * work.scores.staged_bytes(*self._queries_and_keys(work))
        return round_up(pipelines, 128) + STAGING_BYTES + BARRIER_BYTES

    def staged_stages(self, work: Pass, target: Target) -> int:
        """The stages for a bias's tiles. With 0, each thread loads its own elements."""
        fitting = (count for count in (2, 1) if self.shared_bytes(work, count) <= target.shared_bytes)
        return next(fitting, 0) if work.scores.stageable else 0

    def registers(self, work: Pass, target: Target) -> float:
        each = 1.5 if work.sums_scores else 1.125 if work.is_transposed else 1 if work.op.is_backward else 0.75
        each += work.scoring_registers(self.staged_stages(work, target) > 0)
        return sum(work.accumulator_widths) / 2 + self.columns * each

    def microseconds(self, work: Pass, target: Target) -> float:
        products, staged = (sum(work.score_dims) + sum(work.accumulator_widths)) / 16, self.staged_stages(work, target)
        step = self.columns * (products + work.instructions(staged > 0) * Model.INSTRUCTION) + Model.STEP
        step += Model.LONE_STAGE * (staged == 1) + Model.JOB / 2 * work.sums_scores
        step += Model.COPIED_STEP * any(not self._box_rows(work, role) for role in ("Streamed0", "Streamed1"))
        job = work.steps(self.rows // _packed(work) or 1, self.columns) * work.serial_heads * step + Model.JOB
        jobs = work.jobs(self.rows, self.columns, _packed(work))
        rounds = ceil_div(jobs, target.sms) if work.is_balanced or jobs < target.sms else jobs / target.sms + 0.25
        memory = work.memory_microseconds(target) * (1 + Model.GAPS)
        return LAUNCH_MICROSECONDS + soft_maximum(rounds * job / target.megahertz, memory)

    def kernels(self, work: Pass, target: Target) -> list[Kernel]:
        is_dynamic = (
            work.depends_on_data and work.jobs(self.rows, self.columns, _packed(work)) >= DYNAMIC_ROUNDS * target.sms
        )
        counter = Value("job counter", (1,), (1,), DataType_t.INT32) if is_dynamic else None
        source, jobs = source_of(work, self, target, _packed(work), counter=counter)
        staged = self.staged_stages(work, target)
        shared_bytes = self.shared_bytes(work, staged)
        source.constants(PERSISTENT=True, RESIDENT_STAGES=self.resident_stages, SHARED_BYTES=shared_bytes)
        source.constants(STAGED_STAGES=staged or 1, PRODUCER_REGISTERS=self._producer_registers(work))
        types = tensor_cores.spell(source, [work.inputs["q"]] * 2, DataType_t.FLOAT)
        tensor_cores.define_wgmma(source, self.columns, 2, types, [Side.K] * 2)
        tensor_cores.define_wgmmas_from_registers(source, work.accumulator_widths, types)
        for role, operand in work.operands.items():
            operand.define_for_tma(source, role, self._box_rows(work, role), work.has_lengths(role))
        if not work.has_gradient:
            source.define("using Resident1 = Resident0;")
        work.scores.define(source, self._queries_and_keys(work) if staged else None)
        main = source.kernel("attention_wgmma.cuh", minimum(jobs, target.sms), 3 * 128, shared_bytes)
        return [*_zeroing(work, counter, target), main] if counter else [main]

    def _queries_and_keys(self, work: Pass) -> tuple[int, int]:
        return (self.columns, self.rows) if work.is_transposed else (self.rows, self.columns)

    def _box_rows(self, work: Pass, role: str) -> int:
        """The rows that one TMA load brings, or 0 if TMA cannot load the operand."""
        operand = work.operands[role]
        if role.startswith("Resident"):
            return self.rows if _packed(work) == 1 else 0
        rows = gcd(operand.value.dims[2], self.columns) if operand.table else self.columns
        return rows if rows % MIN_BOX_ROWS == 0 else 0

    def _producer_registers(self, work: Pass) -> int:
        """Producers that only start TMA do with the minimum of 24. Others get 40, unless the consumers need them."""
        if "flags" in work.inputs or _packed(work) > 1 or any(map(work.has_lengths, work.operands)):
            return 40
        can_spare = work.serial_heads > 1 or not work.has_gradient or work.head_dims[0] < 128
        return 40 if work.is_transposed and can_spare else 24
