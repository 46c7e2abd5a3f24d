"""Attention with mma.sync, on sm_80 and newer; see attention_mma.cuh. For decoding it can split the keys (split-KV)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import inf

from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import soft_maximum
from frontend.backends.gpu.arch.target import REGISTERS_PER_SM, Feature, Target
from frontend.backends.gpu.gemm import tensor_cores
from frontend.backends.gpu.kernel import Kernel
from frontend.backends.gpu.subgraph import kernels_for
from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.ir import Node, Value
from frontend.ir.dtypes import SIXTEEN_BIT
from frontend.ir.layout import Dims, ceil_div, packed, resized, round_up
from frontend.ir.sizes import typical
from frontend.ops.attention.primitive import Attention
from frontend.ops.composite import Composite, Term
from frontend.ops.monoid import Monoid

from .kernel import source_of
from .operands import Form
from .passes import Pass, Tile

ROWS, COLUMNS, STAGES = (16, 32, 64, 128), (16, 32, 64), (2, 3, 5)
MAX_REGISTERS, MAX_SPLITS, BARRIER_BYTES = 255, 64, 8
FEWEST_STEPS = (2, 4)  # that a split of the keys may get
MIN_TMA_STEPS = 8  # fewer do not repay the wait for the tensor maps
LOADING_ROWS = 64  # a forward block may have so many with few queries, as warps without rows still load


class Model(Coefficients, name="attention_mma"):
    """In cycles, fitted to the times of all candidates on Hopper."""

    LATENCY = 1500.0  # of memory
    MATRICES = 4.6  # for each ldmatrix.x4
    ISSUE_RATE = 2.7  # instructions of warps that an SM issues in a cycle
    SERIAL = 2.5  # between two instructions of one warp
    STEP_INSTRUCTIONS, JOB_INSTRUCTIONS = 90.0, 350.0
    WIDENING = 24.0  # instructions for each vector of FP8
    GAPS = 0.15  # the share of bandwidth lost when an SM has only one stage in flight
    ENOUGH_BYTES, CROWDING = 2**16, 0.025  # in flight for each SM; the share that is lost with as many again
    MERGE_MICROSECONDS, SPLIT_MICROSECONDS = 1.15, 0.023  # for the kernel that merges the splits, and for each


def form(node: Node) -> Form:
    """The forward pass widens FP8 in shared memory. The backward passes take wide copies."""
    assert isinstance(node.op, Attention)
    return Form.wide(node, widens=not node.op.is_backward)


def tiles(work: Pass, target: Target) -> Iterator[Tile]:
    needed = typical(work.lengths[0]) * work.packable_heads
    for rows, columns, stages in product(ROWS, COLUMNS, STAGES):
        tile = MmaTile(rows, columns, stages)
        steps = 1 if work.sums_scores else ceil_div(typical(work.lengths[1]), columns) * work.serial_heads
        if columns < work.fewest_columns or stages > steps + 1:  # a stage that is never filled only takes memory
            continue
        is_useful = rows <= (ROWS[0] if work.op.is_backward else LOADING_ROWS) or rows < 2 * needed
        if is_useful and (wave := tile.blocks_per_sm(work, target) * target.sms):
            most = 1 if work.op.is_backward else min(MAX_SPLITS, wave // tile.jobs(work))
            splits = (min(most, int(work.steps(rows, columns)) // n) for n in FEWEST_STEPS if n >= stages - 1)
            yield from (replace(tile, splits=n) for n in sorted({1, *splits} - {0}))


@dataclass(frozen=True)
class MmaTile(Tile):
    splits: int = 1

    @property
    def name(self) -> str:
        return super().name + (f", keys split {self.splits} ways" if self.splits > 1 else "")

    def jobs(self, work: Pass) -> int:
        return work.jobs(self.rows, self.columns, work.packable_heads) * self.splits

    def shared_bytes(self, work: Pass) -> int:
        return work.resident_bytes(self.rows) + self.stages * (work.stage_bytes(self.columns) + BARRIER_BYTES)

    def registers(self, work: Pass) -> int:
        scores = self.columns * (
            (len(work.score_dims) + work.sums_scores) / 2 + work.scoring_registers() + work.scores.is_strict
        )
        return round_up(round(sum(work.accumulator_widths) / 2 + scores + 64 + 8 * self.columns / self.rows), 8)

    def blocks_per_sm(self, work: Pass, target: Target) -> int:
        registers = self.registers(work)
        if registers > MAX_REGISTERS and self.columns > COLUMNS[0]:
            return 0
        warps = 4 * (REGISTERS_PER_SM // 128 // min(registers, 256))
        return min(16, warps * 16 // self.rows, target.blocks_by_memory(self.shared_bytes(work)))

    def microseconds(self, work: Pass, target: Target) -> float:
        model = target.costs.of(Model)
        warps, jobs, blocks_per_sm = self.rows // 16, self.jobs(work), self.blocks_per_sm(work, target)
        steps = work.steps(max(1, self.rows // work.packable_heads), self.columns) * work.serial_heads / self.splits
        loads = (self.columns * (sum(work.score_dims) + sum(work.accumulator_widths)) / 16 + sum(work.score_dims)) / 16
        loads *= work.element_bytes / 2
        each = 3 if work.element_bytes == 2 else 21 if work.scores.is_strict else 5  # instructions for each load
        streamed = work.streamed_bytes(self.columns)
        fetching = (6 * streamed + model.WIDENING * (work.stage_bytes(self.columns) - streamed)) / 512 / warps
        issued = each * loads + self.columns / 2 * (work.instructions() + 1) + sum(work.accumulator_widths) / 2
        issued += fetching + model.STEP_INSTRUCTIONS
        products = loads * max(model.MATRICES, (3 if work.scores.is_strict else 1) * 4096 / target.mma_rate)
        working = (
            warps if work.op.is_backward else min(warps, ceil_div(typical(work.lengths[0]) * work.packable_heads, 16))
        )
        loading = (warps - working) * (fetching + model.STEP_INSTRUCTIONS)
        busy = soft_maximum(working * products, (working * issued + loading) / model.ISSUE_RATE)
        busy = ceil_div(jobs, target.sms) * (steps * busy + working * model.JOB_INSTRUCTIONS / model.ISSUE_RATE)
        step = max(model.SERIAL * issued + 2 * products, model.LATENCY / (self.stages - 1))
        step += model.LATENCY * work.sums_scores  # whose steps are not pipelined
        waiting = ceil_div(jobs, blocks_per_sm * target.sms) * (steps * step + model.LATENCY)
        in_flight = min(blocks_per_sm, ceil_div(jobs, target.sms)) * (self.stages - 1)
        gaps, surplus = model.GAPS / in_flight**2, in_flight * streamed / model.ENOUGH_BYTES - 1
        if working < warps and surplus >= 0:  # warps that only load refill a stage at once
            gaps = model.GAPS / 16 + model.CROWDING * surplus
        memory = work.memory_microseconds(target) * (1 + gaps)
        cycles = soft_maximum(busy, waiting)
        merging = model.MERGE_MICROSECONDS + model.SPLIT_MICROSECONDS * self.splits
        merging += 8 * jobs * self.rows * work.head_dims[1] / target.bytes_per_microsecond
        main = soft_maximum(cycles / target.megahertz, memory)
        return target.launch_microseconds + main + merging * (self.splits > 1)

    def kernels(self, work: Pass, target: Target) -> list[Kernel]:
        if self.splits == 1:
            return [self._kernel(work, target)]
        dims = {name: resized(dims, 0, self.splits * dims[0]) for name, dims in work.op.results}
        dims.pop("o_amax", None)  # which only the merged output has
        if work.scores.has_bias or not work.scores.is_moderate:  # A huge peak would swamp the logarithm of the sum.
            dims["peak"] = dims["stats"]
        partials = {name: Value("partials", each, packed(each), DataType_t.FLOAT) for name, each in dims.items()}
        merge = Composite.of("merge", partial(_merged, self.splits, work.op), [*dims.values()])
        merging = replace(work.node, op=merge, inputs=tuple(partials.values()))
        first = self._kernel(replace(work, results=partials), target)
        return [first, *kernels_for([merging], work.results.values(), target)]

    def _reads_once(self, work: Pass, target: Target) -> bool:
        """Whether one job has all the queries of a head of K and V, which together are larger than L2."""
        k, v = work.inputs["k"], work.inputs["v"]
        heads = typical(work.op.scores[0]) * min(k.dims[1], v.dims[1])
        is_alone = work.jobs(self.rows, self.columns, work.packable_heads) <= heads and k.storage is not v.storage
        return not work.op.is_backward and is_alone and typical(k.nbytes + v.nbytes) > target.l2_bytes

    def _streams_by_tma(self, work: Pass, target: Target) -> bool:
        """TMA must bring K and V as the MMAs take them."""
        if Feature.WGMMA not in target.features or work.op.is_backward or work.value_parts > 1:
            return False
        streamed = (work.operands[role] for role in ("Streamed0", "Streamed1"))
        is_long = work.steps(self.rows, self.columns) >= MIN_TMA_STEPS * self.splits
        return is_long and all(each.value.dtype in SIXTEEN_BIT and each.box_rows(self.columns) for each in streamed)

    def _kernel(self, work: Pass, target: Target) -> Kernel:
        source, jobs = source_of(work, self, target, work.packable_heads, self.splits)
        source.constants(
            PERSISTENT=False, BLOCKS_PER_SM=self.blocks_per_sm(work, target), SHARED_BYTES=self.shared_bytes(work)
        )
        operand_like = replace(work.inputs["q"], dtype=work.dtype)
        types = tensor_cores.spell(source, [operand_like] * 2, DataType_t.FLOAT)
        tensor_cores.define_mma(source, work.element_bytes, types)
        if by_tma := self._streams_by_tma(work, target):
            source.macro("STREAMS_BY_TMA", "")
        for role, operand in work.operands.items():
            if by_tma and role.startswith("Streamed"):
                operand.define_for_tma(source, role, operand.box_rows(self.columns), work.has_lengths(role))
            else:
                operand.define(source, role, parts=work.value_parts if role == "Streamed1" else 1)
        source.constants(IS_LAZY=False, HAS_SPARE_OPERAND=False, CHECKS_FIRST=False, HAS_PLAIN_STEPS=False)
        source.constants(ALTERNATES=False, READS_ONCE=self._reads_once(work, target))
        work.scores.define(source)
        if not work.has_gradient:
            source.define("using Resident1 = Resident0;")
        return source.kernel("attention_mma.cuh", jobs, 2 * self.rows, self.shared_bytes(work))


def _merged(splits: int, op: Attention, *partials: Term) -> list[Term]:
    """Merges the splits of the keys, weighting each output by its share of the softmax's denominator.

    If the partial results include peaks, their statistics are relative to those.
    """
    o, stats, *peaks = (x.reshaped((splits, x.dims[0] // splits, *x.dims[1:])) for x in partials)

    def softmax(dims: Dims) -> tuple[Term, Term]:
        scores = (peaks[0] if peaks else stats).broadcast(dims)
        row_max = scores.reduce(Monoid.MAX, [0])
        row_max = row_max.where(row_max.map(Mode.CMP_NEQ, -inf))
        weights = (scores - row_max + stats if peaks else scores - row_max).map(Mode.EXP)
        total = weights.sum([0])
        return (weights / total).where(total, op.unseen), row_max + total.map(Mode.LOG)

    # Each element of O computes its own weights, so that they need no kernel before it.
    weights = softmax(o.dims)[0]
    shares = (o * weights).where(weights.map(Mode.CMP_EQ, weights)) if op.hides_nan else o * weights
    merged = [shares.sum([0]), softmax(stats.dims)[1], *(each.reduce(Monoid.MAX, [0]) for each in peaks)]
    merged += [merged[0].map(Mode.ABS).reduce(Monoid.MAX, [4])] if op.weight_type else []
    return [x.reshaped(x.dims[1:]) for x in merged[: len(op.results)]]
