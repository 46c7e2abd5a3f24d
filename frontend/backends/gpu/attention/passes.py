"""Splits attention into kernels, and describes the work of each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from frontend.backends.gpu.arch.costs import memory_microseconds
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.kernel import Kernel
from frontend.enums import DataType_t
from frontend.ir import Node, Value
from frontend.ir.dtypes import TYPES, Array
from frontend.ir.layout import ceil_div, round_up
from frontend.ir.sizes import gcd, typical
from frontend.ops.attention.formulas import MAX_LENGTH
from frontend.ops.attention.masks import BIAS, may_be_mask
from frontend.ops.attention.primitive import Attention

from .scores import SLAB_BYTES, Scores
from .varlen import Sequences

PLAIN_INSTRUCTIONS = 5
ONE_STEP = 64  # keys, and a head size, with which a job's one step gives dq beside dscore
MAX_ACCUMULATED = 256  # columns of a result
MAX_ACCUMULATORS = 160  # per thread, if one kernel is to compute both dk and dv
_DIFFERENTIATED = {"dq", "dk", "doperand", "gradient_amax"}  # the results that need GRADIENT


@dataclass(frozen=True)
class Pass:
    """One kernel: the forward pass, or a backward one for some of dq, dk, dv and dscore. See attention.cuh."""

    node: Node
    scores: Scores
    results: Mapping[str, Value]  # the outputs that this kernel stores
    delta: Value  # each query's rowsum(dO * O), for the backward passes
    dtype: DataType_t  # what the tensor cores multiply. The kernel widens an operand that is narrower

    @staticmethod
    def all_for(node: Node, results: Mapping[str, Value], delta: Value, dtype: DataType_t) -> list[Pass]:
        assert isinstance(op := node.op, Attention)
        k, v = (op.named(node.inputs)[name] for name in "kv")
        are_together = k.dims[3] + v.dims[3] <= 2 * MAX_ACCUMULATORS
        sets = [
            ["o", "stats", "peak", "o_amax"],
            ["dq", "gradient_amax"],
            ["dscore"],
            ["doperand"],
            *([["dk", "dv"]] if are_together else [["dk"], ["dv"]]),
        ]
        scores = cache(partial(Scores, node))  # which passes share
        is_small = "dscore" in results and op.scores[3] <= ONE_STEP and max(k.dims[3], v.dims[3]) <= ONE_STEP
        if is_small and "gradient_amax" not in results and not scores(differentiates=True).has_derivative:
            sets[1:3] = [["dq", "dscore"]]
        found = ({name: results[name] for name in names if name in results} for names in sets)
        return [
            Pass(node, scores(differentiates=not _DIFFERENTIATED.isdisjoint(stored)), stored, delta, dtype)
            for stored in found
            if stored
        ]

    @staticmethod
    def fused(passes: list[Pass]) -> list[Pass] | None:
        """The same work with dq in the pass for dk and dv, if there are such passes."""
        by_results = {tuple(work.results): work for work in passes}
        dq, dk_dv = (by_results.pop(names, None) for names in (("dq",), ("dk", "dv")))
        if not (dq and dk_dv):
            return None
        return [*by_results.values(), replace(dk_dv, results={**dq.results, **dk_dv.results})]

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
    def adds_dq(self) -> bool:
        """Whether the jobs of a transposed pass add up dq between them; see attention_dq.cuh."""
        return self.is_transposed and "dq" in self.results

    @property
    def computes_delta(self) -> bool:
        """The dq pass runs first and takes each query once, so it computes the deltas for all."""
        return "dq" in self.results and not self.adds_dq and self.inputs["o"].dtype is self.inputs["do"].dtype

    @property
    def has_gradient(self) -> bool:
        """Whether the pass needs the gradient of the scores, as those for dq and dk do."""
        return self.op.is_backward and set(self.results) != {"dv"}

    @property
    def operands(self) -> dict[str, Sequences]:
        """The matrix operands, by the names of their generated structs."""
        names = ("k", "v", "q", "do") if self.is_transposed else ("q", "do", "k", "v")
        roles = zip(("Resident0", "Resident1", "Streamed0", "Streamed1"), names, strict=True)
        return {role: self.sequences(name) for role, name in roles if role != "Resident1" or self.has_gradient}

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
        return TYPES[self.dtype].size

    @property
    def is_float(self) -> bool:
        return self.element_bytes == 4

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

    def streamed_bytes(self, columns: int) -> int:
        """What a step reads from memory."""
        streamed = (self.operands[role].value for role in ("Streamed0", "Streamed1"))
        return self.stage_bytes(columns) * sum(TYPES[x.dtype].size for x in streamed) // (2 * self.element_bytes)

    def stage_bytes(self, columns: int) -> int:
        row_bytes = sum(round_up(size * self.element_bytes, SLAB_BYTES) for size in self.head_dims)
        return columns * (row_bytes + 8 * self.is_transposed)

    @property
    def is_balanced(self) -> bool:
        """Whether all jobs take equally many steps, as they do without a band or a summarized mask."""
        return self.sums_scores or (self.op.band.low is self.op.band.high is None and "flags" not in self.inputs)

    @property
    def summary_has_bias(self) -> bool:
        """Whether a summary tells in which blocks the bias is zero."""
        bias = self.scores.scoring.results.get(BIAS)
        return bias is not None and "flags" in self.inputs and may_be_mask(self.scores.scoring, bias, self.op.scores)

    @property
    def depends_on_data(self) -> bool:
        """Whether only the GPU knows how many steps each job takes."""
        return not self.sums_scores and not {"flags", "seq_len_q", "seq_len_kv"}.isdisjoint(self.inputs)

    def steps(self, rows: int, columns: int) -> float:
        """The steps per head of an average job with this tile."""
        if self.sums_scores:
            return typical(self.op.scores[0]) / typical(self.batches)
        return float(self.steps_of_tiles(rows, columns).mean())

    def jobs(self, rows: int, columns: int, packed: int) -> int:
        """The typical number of jobs with this tile, if the keys are not split."""
        batch, heads, length, width = map(typical, (self.batches, self.op.scores[1], *self.lengths))
        tiles = ceil_div(length * packed, rows) * (ceil_div(width, columns) if self.sums_scores else self.value_parts)
        return batch * heads // (packed * self.serial_heads) * tiles

    def steps_of_tiles(self, rows: int, columns: int, is_causal: bool = False) -> Array:
        (queries, keys), band = map(typical, self.op.scores[2:]), self.op.band
        length, limit = map(typical, self.lengths)
        shift = keys - queries if band.is_bottom_right else 0
        low, high = (bound + shift for bound in self.bounds)
        high = min(high, max(0, keys - queries)) if is_causal else high
        low, high = (-high, -low) if self.is_transposed else (low, high)
        firsts = np.arange(0, length, rows)
        seen = np.minimum(limit, np.minimum(length, firsts + rows) + high) - np.maximum(0, firsts + low) // 16 * 16
        return np.asarray(np.maximum(1, -(-seen // columns)))

    def sequences(self, name: str) -> Sequences:
        return Sequences(self.inputs[name], self.op.scores[1], self.inputs.get(f"{name}_table"))

    @property
    def bounds(self) -> tuple[int, int]:
        band = self.op.band
        return -2 * MAX_LENGTH if band.low is None else band.low, 2 * MAX_LENGTH if band.high is None else band.high


@dataclass(frozen=True)
class Tile(ABC):
    """The config of a pass: the tile of the score matrix, and the depth of the pipeline."""

    rows: int
    columns: int
    stages: int

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns} in {self.stages} stages"

    def steps_by_tiles(self, work: Pass) -> bool:
        """Whether every step must start at a multiple of the tile's columns."""
        return False

    def dq_columns(self, work: Pass) -> int:
        """The columns of dq that one warpgroup computes, in a pass that adds it up."""
        return 0

    @abstractmethod
    def microseconds(self, work: Pass, target: Target) -> float: ...

    @abstractmethod
    def kernels(self, work: Pass, target: Target) -> list[Kernel]: ...
