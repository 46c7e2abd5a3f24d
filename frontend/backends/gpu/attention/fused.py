"""The backward pass as one kernel on Hopper, whose jobs add up dq between them; see attention_dq.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass

from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import memory_microseconds
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.gemm import tensor_cores
from frontend.backends.gpu.kernel import Kernel
from frontend.enums import DataType_t
from frontend.ir import Value
from frontend.ir.layout import ceil_div
from frontend.ir.loops import Side
from frontend.ir.sizes import typical

from .jobs import staggering_section
from .kernel import source_of
from .passes import Pass, Tile
from .varlen import Sequences
from .wgmma import WgmmaTile, zeroing

SLAB = 64  # columns


class Model(Coefficients, name="attention_dq"):
    """In cycles, fitted to measured times; see also that of wgmma.py."""

    STEP = 850.0  # beyond one without dq
    JOB = 4500.0
    TURN = 4000.0  # from one job's term to the next job's


def tiles(work: Pass, target: Target) -> Iterator[Tile]:
    flags = work.inputs.get("flags")
    if max(work.head_dims) > 2 * SLAB or (flags and flags.dims[1] > 1 and work.serial_heads > 1):
        return  # the registers are too few, or a job's heads would take different steps
    if any(value.ragged_offset for value in (*work.inputs.values(), *work.results.values())):
        return  # the sums would take room for the longest length in every sequence
    may_be_wide = max(work.head_dims) <= SLAB and not work.scores.has_derivative and not work.scoring_registers()
    for columns in (64, 128) if may_be_wide else (64,):
        if tile := FusedTile.deepest(work, columns, target):
            yield tile


@dataclass(frozen=True)
class FusedTile(WgmmaTile):
    @property
    def name(self) -> str:
        return f"{super().name}, with dQ"

    def dq_columns(self, work: Pass) -> int:
        return SLAB if work.head_dims[0] > SLAB else self.columns // 2

    def shared_bytes(self, work: Pass, staged_stages: int) -> int:
        ds, dq = 2 * self.rows * self.columns, 4 * self.rows * self.dq_columns(work)
        return super().shared_bytes(work, staged_stages) + 2 * ds + dq

    def microseconds(self, work: Pass, target: Target) -> float:
        """The jobs of one head that start together wait for each other in a chain."""
        chain = min(ceil_div(typical(work.lengths[0]), self.rows), target.sms / staggering_section(work, self, target))
        clearing = 0 if _reaches_all_queries(work) else memory_microseconds([work.results["dq"]], target)
        waiting = max(0, chain - 1) * target.costs.of(Model).TURN / target.megahertz * (1 if work.is_balanced else 0.5)
        return super().microseconds(work, target) + target.launch_microseconds + clearing + waiting

    def kernels(self, work: Pass, target: Target) -> list[Kernel]:
        batch, heads, queries, _ = work.op.scores
        tiles, dq = ceil_div(queries, self.columns), work.results["dq"]
        count = batch * heads * tiles
        counters = Value("turns", (count + 1,), (1,), DataType_t.INT32)  # the job counter comes first
        sums = Value("sums of dq", (count * self.rows * self.dq_columns(work),), (1,), DataType_t.FLOAT)
        source, jobs = source_of(work, self, target, 1, counter=counters)
        source.pointer("sums", sums, is_written=True)
        source.integer("query_heads", heads)
        source.integer("query_tiles", tiles)
        Sequences(dq, heads).define(source, "Dq", is_written=True)
        types = tensor_cores.spell(source, [work.inputs["q"]] * 2, DataType_t.FLOAT)
        tensor_cores.define_wgmma(source, self.dq_columns(work), 2, types, [Side.COLUMN] * 2, "SECOND_WGMMA")
        cleared = [counters] if _reaches_all_queries(work) else [counters, dq]
        return [
            *(k for value in cleared for k in zeroing(work, value, target)),
            *self._kernels(work, target, source, jobs),
        ]

    def _job(self, target: Target) -> float:
        return target.costs.of(Model).JOB

    def _step(self, work: Pass, target: Target) -> float:
        return super()._step(work, target) + self.rows * self.dq_columns(work) / 16 + target.costs.of(Model).STEP

    def _producer_registers(self, work: Pass) -> int:
        return 40 if work.depends_on_data else 24


def _reaches_all_queries(work: Pass) -> bool:
    """Whether every query surely sees a key. A tile of dq that no job reaches is not stored."""
    band, (queries, keys) = work.op.band, work.op.scores[2:]
    if work.depends_on_data:
        return False
    if band.low is band.high is None:
        return True
    return (band.low or 0) <= 0 <= (band.high or 0) and queries == keys
