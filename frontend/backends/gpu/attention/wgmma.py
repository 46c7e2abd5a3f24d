"""Attention with wgmma and TMA, on Hopper; see attention_wgmma.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import memory_microseconds, soft_maximum
from frontend.backends.gpu.arch.target import Feature, Target
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.gemm import tensor_cores
from frontend.backends.gpu.kernel import Kernel
from frontend.backends.gpu.subgraph import kernels_for
from frontend.enums import DataType_t
from frontend.ir import Node, Value
from frontend.ir.dtypes import FP8
from frontend.ir.layout import ceil_div, round_up
from frontend.ir.loops import Side
from frontend.ir.sizes import minimum, typical
from frontend.ops.attention.masks import BLOCK
from frontend.ops.attention.primitive import Attention
from frontend.ops.composite import Term
from frontend.ops.pointwise import copy_node
from frontend.planner.candidate import Declined

from .kernel import source_of
from .operands import Form
from .passes import MAX_ACCUMULATED, Pass, Tile
from .scores import SLAB_BYTES
from .transpose import transposed_values

ROWS, COLUMNS, MAX_STAGES = 128, (32, 64, 96, 128, 176), 4
FP8_COLUMNS = (64, 128)
REGISTERS = 200  # per thread, for accumulators, scores and probabilities
BARRIER_BYTES = 128 * MAX_STAGES + 32
DYNAMIC_ROUNDS = 10  # jobs for each block. A block claims ahead, which unbalances a schedule of few
DYNAMIC_STEPS = 100  # for each block, from which a better balance than the static one pays for clearing the counter
ALTERNATING_STEPS = 24  # for each job; see `WgmmaTile._alternates`
SMALL_HEADS, CHECKED_STEPS = 128, 4  # the first for Q and V together


class Model(Coefficients, name="attention_wgmma"):
    """In cycles, fitted to the times of all candidates."""

    STEP = 250.0
    JOB = 3000.0
    INSTRUCTION = 0.7  # for each column
    LAZINESS = 1.5  # the instructions that a lazy softmax saves; twice as many if they overlap P V
    COPIED_STEP = 3000.0  # if a producer warp copies every tile itself
    GAPS = 0.05  # the share of bandwidth that is lost as blocks start and end
    LONE_STAGE = 300.0  # if a step waits for its staged tiles


def form(node: Node) -> Form:
    """FP8 stays so if all three operands have the type of the weights. Otherwise the kernel needs wide copies."""
    assert isinstance(op := node.op, Attention)
    operands = [op.named(node.inputs)[name] for name in "qkv"]
    if not op.is_backward and all(x.dtype is op.weight_type and x.dims[3] % 16 == 0 for x in operands):
        return Form(operands[0].dtype)
    if any(x.dtype in FP8 and f"{name}_table" in op.ports for name, x in zip("qkv", operands, strict=True)):
        raise Declined("it would have to widen every page of FP8")
    return Form.wide(node)


def tiles(work: Pass, target: Target) -> Iterator[Tile]:
    if Feature.WGMMA not in target.features:
        raise Declined("it needs a Hopper GPU")
    if work.is_float and (work.scores.is_strict or work.op.is_backward or any(map(work.has_lengths, work.operands))):
        raise Declined("it takes FLOAT only in TF32, forward, and without lengths or pages")
    if work.value_parts > 1:
        raise Declined(f"it takes a head size of up to {MAX_ACCUMULATED} for V")
    is_by_blocks = work.is_float or "flags" in work.inputs or "k_table" in work.inputs
    options = FP8_COLUMNS if work.dtype in FP8 else COLUMNS
    for columns in options:
        if columns < work.fewest_columns or (columns % BLOCK and is_by_blocks):
            continue
        tile = WgmmaTile.deepest(work, columns, target)
        if tile and (columns == options[0] or tile.registers(work, target) <= REGISTERS):
            yield tile


def _packed(work: Pass) -> int:
    """Packed heads fill a tile that a few queries would leave empty, but then TMA cannot load the queries."""
    may_be_short = typical(work.lengths[0]) < ROWS or "k_table" in work.inputs
    return work.packable_heads if may_be_short and not work.is_float and not work.scores.stageable else 1


def _may_keep_maxima(work: Pass) -> bool:
    """A row past the end never has a maximum, so a tile must be full. See attention_forward.cuh."""
    return not (work.op.is_backward or work.is_float) and typical(work.lengths[0]) * _packed(work) >= ROWS


def _needs_true_maxima(work: Pass) -> bool:
    return "peak" in work.results or work.op.weight_type is not None


def _is_lazy(work: Pass) -> bool:
    """That pays where the MMAs take longer than the scores do. In FP8 only it keeps the true maxima too."""
    is_allowed = _may_keep_maxima(work) and (work.dtype in FP8 or not _needs_true_maxima(work))
    return is_allowed and work.scores.is_plain and (work.dtype in FP8 or sum(work.head_dims) > SMALL_HEADS)


def _checks_first(work: Pass, columns: int) -> bool:
    """That pays where the scores take longer, if a job has enough steps after its first."""
    is_allowed = _may_keep_maxima(work) and not _needs_true_maxima(work)
    return is_allowed and sum(work.head_dims) <= SMALL_HEADS and work.steps(ROWS, columns) >= CHECKED_STEPS


def _has_plain_steps(work: Pass, columns: int) -> bool:
    """Only a summary tells which steps a mask or a bias leaves alone."""
    scores, keeps_maxima = work.scores, _is_lazy(work) or _checks_first(work, columns)
    is_told = (not scores.has_mask or "flags" in work.inputs) and (not scores.has_bias or work.summary_has_bias)
    return keeps_maxima and scores.is_plain and not scores.drops_weights and is_told


def _takes_turns(work: Pass) -> bool:
    """Whether the warpgroups run ping-pong. With a lazy softmax they could otherwise fall into step."""
    return _is_lazy(work) and work.dtype not in FP8


def _transposes_values(work: Pass) -> bool:
    return work.element_bytes != 2


def zeroing(work: Pass, value: Value, target: Target) -> list[Kernel]:
    zero = Term(value, value.dtype, []).lift(0).value
    return kernels_for([copy_node(work.node, zero, value)], [value], target)


@dataclass(frozen=True)
class WgmmaTile(Tile):
    resident_stages: int

    @classmethod
    def deepest(cls, work: Pass, columns: int, target: Target) -> Self | None:
        """The tile of so many columns with the most stages that fit; those of a bias come first."""
        options = (cls(ROWS, columns, n, resident) for resident in (2, 1) for n in range(MAX_STAGES, 1, -1))
        fitting = (tile for tile in options if tile.shared_bytes(work, 0) <= target.shared_bytes)
        return max(fitting, key=lambda each: each.staged_stages(work, target), default=None)

    def shared_bytes(self, work: Pass, staged_stages: int) -> int:
        pipelines = self.resident_stages * work.resident_bytes(self.rows) + self.stages * self._stage_bytes(work)
        pipelines += staged_stages * work.scores.staged_bytes(*self._queries_and_keys(work))
        return round_up(pipelines, 128) + 128 * self.rows + BARRIER_BYTES

    def staged_stages(self, work: Pass, target: Target) -> int:
        """The stages for a bias's tiles. With 0, each thread loads its own elements."""
        fitting = (count for count in (2, 1) if self.shared_bytes(work, count) <= target.shared_bytes)
        return next(fitting, 0) if work.scores.stageable else 0

    def registers(self, work: Pass, target: Target) -> float:
        each = 1.5 if work.sums_scores else 1.125 if work.is_transposed else 1 if work.op.is_backward else 0.75
        each += (work.element_bytes - 2) / 8
        each += work.scoring_registers(self.staged_stages(work, target) > 0)
        return sum(work.accumulator_widths) / 2 + self.columns * each

    def microseconds(self, work: Pass, target: Target) -> float:
        job = work.steps(self.rows // _packed(work) or 1, self.columns) * work.serial_heads * self._step(work, target)
        jobs = work.jobs(self.rows, self.columns, _packed(work))
        rounds = ceil_div(jobs, target.sms) if work.is_balanced or jobs < target.sms else jobs / target.sms + 0.25
        memory = work.memory_microseconds(target) * (1 + target.costs.of(Model).GAPS)
        copying = target.launch_microseconds + 2 * memory_microseconds([work.inputs["v"]], target)
        copying *= _transposes_values(work)
        busy = rounds * (job + self._job(target)) / target.megahertz
        return target.launch_microseconds + soft_maximum(busy, memory) + copying

    def kernels(self, work: Pass, target: Target) -> list[Kernel]:
        rounds = work.jobs(self.rows, self.columns, _packed(work)) / target.sms
        is_uneven = not work.is_balanced and rounds * work.steps(self.rows, self.columns) >= DYNAMIC_STEPS
        is_dynamic = rounds >= DYNAMIC_ROUNDS and (work.depends_on_data or is_uneven)
        counter = Value("job counter", (1,), (1,), DataType_t.INT32) if is_dynamic else None
        source, jobs = source_of(work, self, target, _packed(work), counter=counter)
        return [*(zeroing(work, counter, target) if counter else []), *self._kernels(work, target, source, jobs)]

    def steps_by_tiles(self, work: Pass) -> bool:
        return _transposes_values(work) or work.adds_dq

    def _stage_bytes(self, work: Pass) -> int:
        if not _transposes_values(work):
            return work.stage_bytes(self.columns)
        lines = (self.columns, work.head_dims[0]), (work.head_dims[1], self.columns)
        return sum(count * round_up(length * work.element_bytes, SLAB_BYTES) for count, length in lines)

    def _job(self, target: Target) -> float:
        return target.costs.of(Model).JOB

    def _step(self, work: Pass, target: Target) -> float:
        model = target.costs.of(Model)
        products = (sum(work.score_dims) + sum(work.accumulator_widths)) * work.element_bytes / 32
        staged = self.staged_stages(work, target)
        saved = _is_lazy(work) * (1 + self._has_spare_operand(work, target)) + _checks_first(work, self.columns) / 2
        step = (
            self.columns * (products + (work.instructions(staged > 0) - saved * model.LAZINESS) * model.INSTRUCTION)
            + model.STEP
        )
        step += model.LONE_STAGE * (staged == 1) + model.JOB / 2 * work.sums_scores
        return step + model.COPIED_STEP * any(not self._box_rows(work, role) for role in ("Streamed0", "Streamed1"))

    def _has_spare_operand(self, work: Pass, target: Target) -> bool:
        return self.registers(work, target) + self.columns / 4 <= REGISTERS and work.head_dims[1] < MAX_ACCUMULATED

    def _alternates(self, work: Pass, target: Target) -> bool:
        """That doubles the loop's code, which slows short jobs. Under a band, 16-bit P would spill."""
        is_long = work.steps(self.rows, self.columns) >= ALTERNATING_STEPS and (work.is_balanced or work.dtype in FP8)
        return is_long and _is_lazy(work) and self._has_spare_operand(work, target)

    def _kernels(self, work: Pass, target: Target, source: Source, jobs: int) -> list[Kernel]:
        """The pass's kernel, after any that it needs."""
        operands, widths, before = work.operands, work.accumulator_widths, list[Kernel]()
        if _transposes_values(work):
            values, *before = transposed_values(work)
            values.define_transposed(source, "Streamed1")
            del operands["Streamed1"]
        staged = self.staged_stages(work, target)
        shared_bytes = self.shared_bytes(work, staged)
        source.constants(PERSISTENT=True, RESIDENT_STAGES=self.resident_stages, SHARED_BYTES=shared_bytes)
        source.constants(STAGED_STAGES=staged or 1, PRODUCER_REGISTERS=self._producer_registers(work))
        source.constants(IS_LAZY=_is_lazy(work), TAKES_TURNS=_takes_turns(work))
        source.constants(HAS_SPARE_OPERAND=self._has_spare_operand(work, target))
        source.constants(ALTERNATES=self._alternates(work, target))
        source.constants(CHECKS_FIRST=_checks_first(work, self.columns))
        source.constants(HAS_PLAIN_STEPS=_has_plain_steps(work, self.columns))
        types = tensor_cores.spell(source, [work.inputs["q"]] * 2, DataType_t.FLOAT)
        tensor_cores.define_wgmma(source, self.columns, work.element_bytes, types, [Side.K] * 2)
        tensor_cores.define_wgmmas_from_registers(source, widths, work.element_bytes, types)
        for role, operand in operands.items():
            operand.define_for_tma(source, role, self._box_rows(work, role), work.has_lengths(role))
        if not work.has_gradient:
            source.define("using Resident1 = Resident0;")
        work.scores.define(source, self._queries_and_keys(work) if staged else None)
        return [*before, source.kernel("attention_wgmma.cuh", minimum(jobs, target.sms), 3 * 128, shared_bytes)]

    def _queries_and_keys(self, work: Pass) -> tuple[int, int]:
        return (self.columns, self.rows) if work.is_transposed else (self.rows, self.columns)

    def _box_rows(self, work: Pass, role: str) -> int:
        """The rows that one TMA load brings, or 0 if TMA cannot load the operand."""
        operand = work.operands[role]
        if role.startswith("Resident"):
            return self.rows if _packed(work) == 1 else 0
        return operand.box_rows(self.columns)

    def _producer_registers(self, work: Pass) -> int:
        """Producers that only start TMA do with the minimum of 24. Others get 40, unless the consumers need them."""
        if "flags" in work.inputs or _packed(work) > 1 or any(map(work.has_lengths, work.operands)):
            return 40
        can_spare = work.serial_heads > 1 or not work.has_gradient or work.head_dims[0] < 128
        return 40 if work.is_transposed and can_spare else 24
