"""Splits attention into kernels, and generates the part of their source that is the same on every architecture."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from frontend.backends.gpu.arch.costs import memory_microseconds
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import Kernel
from frontend.ir import Node, Value
from frontend.ir.dtypes import TYPES, Array
from frontend.ir.layout import broadcast_strides, ceil_div, round_up
from frontend.ir.sizes import gcd, typical
from frontend.ops.attention.formulas import MAX_LENGTH
from frontend.ops.attention.masks import BIAS, may_be_mask
from frontend.ops.attention.primitive import GRADIENT, SCORE, Attention

from .scores import SLAB_BYTES, Scores
from .summary import define_summary
from .varlen import Sequences, element_of

SECTION_BYTES = 24e6  # of streamed operands that L2 should hold at once
SPILL_COST = 0.03  # of the time, for each further SECTION_BYTES
PLAIN_INSTRUCTIONS = 5
ONE_STEP = 64  # keys, and a head size, with which a job's one step gives dq beside dscore
MAX_ACCUMULATED = 256  # columns of a result
MAX_ACCUMULATORS = 160  # per thread, if one kernel is to compute both dk and dv
_SEQUENCES = {"queries": ("q", "o", "do", "stats"), "keys": ("k", "v")}


@dataclass(frozen=True)
class Pass:
    """One kernel: the forward pass, or a backward one for dq, for dk and dv, or for dscore. See attention.cuh."""

    node: Node
    scores: Scores
    results: Mapping[str, Value]  # the outputs that this kernel stores
    delta: Value  # each query's rowsum(dO * O), for the backward passes

    @staticmethod
    def all_for(node: Node, results: Mapping[str, Value], delta: Value) -> list[Pass]:
        assert isinstance(op := node.op, Attention)
        k, v = (op.named(node.inputs)[name] for name in "kv")
        are_together = k.dims[3] + v.dims[3] <= 2 * MAX_ACCUMULATORS
        sets = [
            ["o", "stats", "peak"],
            ["dq"],
            ["dscore"],
            ["doperand"],
            *([["dk", "dv"]] if are_together else [["dk"], ["dv"]]),
        ]
        is_small = "dscore" in results and op.scores[3] <= ONE_STEP and max(k.dims[3], v.dims[3]) <= ONE_STEP
        if is_small and not Scores(node, differentiates=True).has_derivative:
            sets[1:3] = [["dq", "dscore"]]
        found = ({name: results[name] for name in names if name in results} for names in sets)
        return [
            Pass(node, Scores(node, differentiates=bool({"dq", "dk", "doperand"} & stored.keys())), stored, delta)
            for stored in found
            if stored
        ]

    @property
    def op(self) -> Attention:
        assert isinstance(self.node.op, Attention)
        return self.node.op

    @cached_property
    def inputs(self) -> dict[str, Value]:
        return self.op.named(self.node.inputs)

    @property
    def is_transposed(self) -> bool:
        """Whether the rows are keys, and the columns queries."""
        return "dk" in self.results or "dv" in self.results

    @property
    def computes_delta(self) -> bool:
        """The dq pass runs first and takes each query once, so it computes the deltas for all."""
        return "dq" in self.results and self.inputs["o"].dtype is self.inputs["do"].dtype

    @property
    def has_gradient(self) -> bool:
        """Whether the pass needs the gradient of the scores, as those for dq and dk do."""
        return self.op.is_backward and set(self.results) != {"dv"}

    @property
    def operands(self) -> dict[str, Sequences]:
        """The matrix operands, by the names of their generated structs."""
        names = ("k", "v", "q", "do") if self.is_transposed else ("q", "do", "k", "v")
        roles = zip(("Resident0", "Resident1", "Streamed0", "Streamed1"), names, strict=True)
        return {role: self._sequences(name) for role, name in roles if role != "Resident1" or self.has_gradient}

    @property
    def heads_per_kv(self) -> int:
        """The query heads that share a K and V head. One job may take them together, and in a transposed pass must."""
        return gcd(*(self.op.scores[1] // self.inputs[name].dims[1] for name in "kv"))

    @property
    def packable_heads(self) -> int:
        """The query heads whose rows may share a tile. Dropout and a summary need a tile's rows to be of one head."""
        flags = self.inputs.get("flags")
        return 1 if self.is_transposed or self.scores.dropout or (flags and flags.dims[1] > 1) else self.heads_per_kv

    @property
    def value_parts(self) -> int:
        """The jobs that share out the columns of V, if they are too many for one job's accumulators."""
        return ceil_div(self.inputs["v"].dims[3], MAX_ACCUMULATED)

    @property
    def score_gradient(self) -> Value | None:
        return self.results.get("dscore") or self.results.get("doperand")

    @property
    def fewest_columns(self) -> int:
        return ONE_STEP if self.sums_scores and "dq" in self.results else 0

    @property
    def sums_scores(self) -> bool:
        """Whether a job is one tile of the scores' gradient, which it sums over sequences in registers."""
        return bool(self.score_gradient)

    @property
    def batches(self) -> int:
        """The sequences, or groups of them, that have jobs of their own."""
        return self.score_gradient.dims[0] if self.score_gradient else self.op.scores[0]

    def has_lengths(self, role: str) -> bool:
        """Whether an operand's rows may end before its tensor does."""
        is_keys = role.startswith("Resident") == self.is_transposed
        return ("seq_len_kv" if is_keys else "seq_len_q") in self.inputs or bool(self.operands[role].table)

    @property
    def serial_heads(self) -> int:
        """The query heads that one job goes through in turn, to sum their gradients of K and V."""
        return self.heads_per_kv if self.is_transposed else 1

    @property
    def lengths(self) -> tuple[int, int]:
        """The rows and the columns of the score matrix, as this pass sees it."""
        *_, queries, keys = self.op.scores
        return (keys, queries) if self.is_transposed else (queries, keys)

    @property
    def element_bytes(self) -> int:
        return TYPES[self.inputs["q"].dtype].size

    @property
    def head_dims(self) -> tuple[int, int]:
        return round_up(self.inputs["k"].dims[3], 16), round_up(self.inputs["v"].dims[3] // self.value_parts, 16)

    @property
    def accumulator_widths(self) -> list[int]:
        first, second = self.head_dims
        return [first] * ("dq" in self.results or "dk" in self.results) + [second] * (
            not self.op.is_backward or "dv" in self.results
        )

    @property
    def score_dims(self) -> tuple[int, ...]:
        return self.head_dims[: 1 + self.has_gradient]

    def instructions(self, is_staged: bool = False) -> int:
        """An estimate of the instructions per score."""
        return PLAIN_INSTRUCTIONS + self.scores.instructions(is_staged)

    def scoring_registers(self, is_staged: bool = False) -> float:
        """An estimate of the extra registers that modifying the scores takes, per column of a step."""
        return self.scores.registers(is_staged)

    def memory_microseconds(self, target: Target) -> float:
        return memory_microseconds(
            [
                *(operand.value for operand in self.operands.values()),
                *self.results.values(),
                *([self.inputs["o"]] if self.computes_delta else []),
            ],
            target,
        )

    def resident_bytes(self, rows: int) -> int:
        return rows * sum(round_up(size * self.element_bytes, SLAB_BYTES) for size in self.score_dims)

    def stage_bytes(self, columns: int) -> int:
        row_bytes = sum(round_up(size * self.element_bytes, SLAB_BYTES) for size in self.head_dims)
        return columns * (row_bytes + 8 * self.is_transposed)

    @property
    def is_balanced(self) -> bool:
        """Whether all jobs take equally many steps, as they do without a band or a summarized mask."""
        return self.sums_scores or (self.op.band.low is self.op.band.high is None and "flags" not in self.inputs)

    @property
    def depends_on_data(self) -> bool:
        """Whether only the GPU knows how many steps each job takes."""
        return not self.sums_scores and not {"flags", "seq_len_q", "seq_len_kv"}.isdisjoint(self.inputs)

    def steps(self, rows: int, columns: int) -> float:
        """The steps per head of an average job with this tile."""
        if self.sums_scores:
            return typical(self.op.scores[0]) / typical(self.batches)
        return float(self._steps_of_tiles(rows, columns).mean())

    def jobs(self, rows: int, columns: int, packed: int) -> int:
        """The typical number of jobs with this tile, if the keys are not split."""
        batch, heads, length, width = map(typical, (self.batches, self.op.scores[1], *self.lengths))
        tiles = ceil_div(length * packed, rows) * (ceil_div(width, columns) if self.sums_scores else self.value_parts)
        return batch * heads // (packed * self.serial_heads) * tiles

    def _steps_of_tiles(self, rows: int, columns: int, is_causal: bool = False) -> Array:
        (queries, keys), band = map(typical, self.op.scores[2:]), self.op.band
        length, limit = map(typical, self.lengths)
        shift = keys - queries if band.is_bottom_right else 0
        low, high = (bound + shift for bound in self._bounds)
        high = min(high, max(0, keys - queries)) if is_causal else high
        low, high = (-high, -low) if self.is_transposed else (low, high)
        firsts = np.arange(0, length, rows)
        seen = np.minimum(limit, np.minimum(length, firsts + rows) + high) - np.maximum(0, firsts + low) // 16 * 16
        return np.asarray(np.maximum(1, -(-seen // columns)))

    def source(
        self, tile: Tile, target: Target, packed: int, splits: int = 1, counter: Value | None = None
    ) -> tuple[Source, int]:
        """The source without the operands' structs and the work on the scores, and the number of jobs."""
        source = Source(self._name)
        source.macro("PASS", f'"attention_{"backward" if self.op.is_backward else "forward"}.cuh"')
        source.constants(TILE_ROWS=tile.rows, TILE_COLUMNS=tile.columns, STAGES=tile.stages)
        source.constants(IS_TRANSPOSED=self.is_transposed, HAS_GRADIENT=self.has_gradient, HAS_DV="dv" in self.results)
        jobs = self._define_schedule(source, tile, target, packed, splits, counter)
        self._define_lengths(source)
        define_summary(source, self.inputs, self.is_transposed)
        bias = self.scores.scoring.results.get(BIAS)
        is_summarized = bias and "flags" in self.inputs and may_be_mask(self.scores.scoring, bias, self.op.scores)
        source.constants(SUMMARY_HAS_BIAS=bool(is_summarized))
        (self._define_backward if self.op.is_backward else self._define_forward)(source)
        return source, jobs

    def _define_schedule(
        self, source: Source, tile: Tile, target: Target, packed: int, splits: int, counter: Value | None
    ) -> int:
        batch, heads = self.batches, self.op.scores[1] // (packed * self.serial_heads)
        tiles = ceil_div(self.lengths[0] * packed, tile.rows)
        section, alternates = self._sections(tile, heads, target, bool(counter))
        # A bias that all sequences share stays in L2 while they take their turns.
        strides = (broadcast_strides(v.dims, v.strides, 4) for v in self.scores.loads(SCORE, BIAS, GRADIENT))
        is_batch_inner = any(not each[0] and all(each[1:]) for each in strides)
        is_by_blocks = "flags" in self.inputs or any(operand.table for operand in self.operands.values())
        splits = ceil_div(self.lengths[1], tile.columns) if self.sums_scores else splits
        source.constants(PACKED_HEADS=packed, SERIAL_HEADS=self.serial_heads, SUMS_SCORES=self.sums_scores)
        source.constants(
            IS_BATCH_INNER=is_batch_inner, IS_SPLIT=not self.sums_scores and splits > 1, VALUE_PARTS=self.value_parts
        )
        source.constants(IS_DYNAMIC=bool(counter))
        address = source.pointer("counter", counter, is_written=True) if counter else "nullptr"
        source.define(f"DEVICE int* job_counter(const Params& p) {{ return {address}; }}")
        source.constants(STEP_ALIGNMENT=tile.columns if is_by_blocks else 16)
        for name, size in dict(batches=batch, heads=heads, tiles=tiles, splits=splits, section=section).items():
            source.divisor(name, size)
        source.integer("alternates", int(alternates))
        source.integer("sections", batch * heads // section)
        source.integer("sequences", self.op.scores[0])
        source.integer("jobs", jobs := batch * heads * tiles * splits * self.value_parts)
        return jobs

    def _define_lengths(self, source: Source) -> None:
        source.constants(IS_BOTTOM_RIGHT=self.op.band.is_bottom_right)
        for name, bound in zip(("low", "high"), self._bounds, strict=True):
            source.integer(name, bound)
        for noun, port, most in zip(("queries", "keys"), ("seq_len_q", "seq_len_kv"), self.op.scores[2:], strict=True):
            count = source.integer(noun, most)
            if port in self.inputs:
                count = (
                    f"maximum<i64>(0, smaller<i64>({count}, {element_of(source, port, self.inputs[port], 'batch')}))"
                )
            for name in _SEQUENCES[noun]:  # no kernel reads past a length, so this keeps it inside ragged arrays
                if name in self.inputs and self.inputs[name].ragged_offset:
                    stored = self._sequences(name).define_row_count(source, f"Stored_{name}")
                    count = f"smaller<i64>({count}, {stored})"
            source.define(f"DEVICE int count_{noun}(const Params& p, int batch) {{ return {count}; }}")
        results, stored = [Sequences(value, self.op.scores[1]) for value in self.results.values()], "0"
        stored = "count_queries(p, batch)" if self.computes_delta else stored  # the other passes read every delta
        if skips := all(each.value.ragged_offset for each in results):
            for number, each in enumerate(results):
                stored = f"maximum<Index>({stored}, {each.define_row_count(source, f'Room{number}')})"
        source.constants(SKIPS_JOBS=skips)
        source.define(f"DEVICE int count_stored(const Params& p, int batch) {{ return {stored}; }}")

    def _define_forward(self, source: Source) -> None:
        source.constants(GIVES_NAN=self.op.gives_nan)
        sink = "-infinity()"
        if value := self.inputs.get("sink"):
            strides = broadcast_strides(value.dims, value.strides, 4)
            batch, head = (source.integer(f"sink_stride{axis}", strides[axis]) for axis in (0, 1))
            sink = f"cast<float>({source.pointer('sink', value)}[batch * {batch} + head * {head}])"
        source.define(f"DEVICE float sink(const Params& p, int batch, int head) {{ return {sink}; }}\n")
        self._define_results(source, Out="o", Stats="stats", RowMax="peak")
        source.define("using Delta = void;\nusing Output = void;")

    def _define_backward(self, source: Source) -> None:
        self._sequences("stats").define(source, "Stats")
        Sequences(self.delta, self.op.scores[1]).define(source, "Delta", is_written=self.computes_delta)
        if self.computes_delta:
            self._sequences("o").define(source, "Output")
            self._sequences("do").define(source, "OutputGradient")
        else:
            source.define("using Output = void;\nusing OutputGradient = void;")
        self._define_results(source, Out="dk" if self.is_transposed else "dq", OutSecond="dv")
        if self.score_gradient:
            Sequences(self.score_gradient, self.op.scores[1]).define_scores(source, "ScoreGradient")
        else:
            source.define("using ScoreGradient = void;")

    def _define_results(self, source: Source, **roles: str) -> None:
        for role, name in roles.items():
            if name in self.results:
                Sequences(self.results[name], self.op.scores[1]).define(
                    source, role, True, self.value_parts if name == "o" else 1
                )
            else:
                source.define(f"using {role} = void;")

    def _sequences(self, name: str) -> Sequences:
        return Sequences(self.inputs[name], self.op.scores[1], self.inputs.get(f"{name}_table"))

    def _sections(self, tile: Tile, heads: int, target: Target, is_dynamic: bool) -> tuple[int, bool]:
        """The heads per section, and whether sections alternate in direction, which balance the SMs best.

        A section's operands should fit in L2.
        """
        if self.is_balanced:
            return 1, False
        streamed = [self.operands[role].value for role in ("Streamed0", "Streamed1")]
        row_bytes = sum(v.dims[1] * v.dims[3] * TYPES[v.dtype].size for v in streamed)
        fitting = max(1, int(SECTION_BYTES * typical(heads) / typical(row_bytes * self.lengths[1])))
        total, common = typical(self.op.scores[0] * heads), gcd(self.op.scores[0] * heads)
        sizes = [n for n in range(min(total, fitting * (1 if is_dynamic else 4)), 0, -1) if common % n == 0]
        if is_dynamic:
            return sizes[0], False
        # Of the masks that only the GPU sees, the causal one is the commonest.
        steps = self._steps_of_tiles(tile.rows, tile.columns, is_causal="flags" in self.inputs)
        longest_first = (steps if self.is_transposed else steps[::-1]) + 0.5

        def cost(option: tuple[int, bool]) -> float:
            spilling = 1 + SPILL_COST * max(0, option[0] / fitting - 1)
            return spilling * _busiest(longest_first, *option, total, target.sms)

        return min(product(sizes, (True, False)), key=cost)

    @property
    def _bounds(self) -> tuple[int, int]:
        band = self.op.band
        return -2 * MAX_LENGTH if band.low is None else band.low, 2 * MAX_LENGTH if band.high is None else band.high

    @property
    def _name(self) -> str:
        return "_".join([self.op.label, *(self.results if self.op.is_backward else ())])


def _busiest(costs: Array, section: int, alternates: bool, heads: int, blocks: int) -> float:
    """The work of the busiest persistent block, under the schedule of Job::next."""
    jobs = np.concatenate([costs[::-1] if alternates else costs, costs]).repeat(section)
    jobs = np.tile(jobs, ceil_div(heads // section, 2))[-len(costs) * heads :]
    rounds = np.pad(jobs, (0, -len(jobs) % (2 * blocks))).reshape(-1, 2, blocks).sum(0)
    return float((rounds[0] + rounds[1, ::-1]).max())


@dataclass(frozen=True)
class Tile(ABC):
    """The config of a pass: the tile of the score matrix, and the depth of the pipeline."""

    rows: int
    columns: int
    stages: int

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns} in {self.stages} stages"

    @abstractmethod
    def microseconds(self, work: Pass, target: Target) -> float: ...

    @abstractmethod
    def kernels(self, work: Pass, target: Target) -> list[Kernel]: ...
