"""Implicit GEMM on the CUDA cores, for strict FLOAT, DOUBLE and the other types that tensor cores do not take."""

from dataclasses import dataclass, replace
from functools import cache

from frontend.backends.gpu.arch.target import REGISTERS_PER_SM, Target
from frontend.backends.gpu.codegen.access import VECTOR_BYTES, Access
from frontend.backends.gpu.codegen.fused import define_epilogue
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import Kernel
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div
from frontend.ir.loops import Nest, Side
from frontend.planner.candidate import Candidate

from . import multistage, tiling
from .multistage import MultistageTile
from .operand_layouts import OUTER_SIDES, as_given
from .tiling import Gemm, Schedule, Work

NAME = "implicit_gemm_fma"
# By a thread's rows and columns: the threads along M and N, the K of a tile, and its slices; see fma.cuh.
_SHAPES = {
    (4, 4): [(*threads, 16, 1) for threads in ((16, 16), (16, 8), (8, 16), (4, 32), (32, 4))],
    (8, 8): [
        *((*threads, k, 1) for threads in ((16, 16), (8, 16), (16, 8), (4, 32), (32, 4)) for k in (8, 16)),
        *((4, 8, 64, 8), (8, 4, 64, 8), (8, 8, 64, 4)),
    ],
    (16, 8): [(8, 16, 8, 1), (16, 16, 8, 1), (8, 16, 16, 2), (4, 16, 16, 2), (4, 16, 32, 4), (4, 8, 32, 4)],
}
RUN = 4  # a thread's neighbouring rows, and at most so many neighbouring columns


class Model(multistage.Model, name="fma"):
    """Fitted to the times of many candidates on Hopper."""

    FETCHED_BYTES, LATENCY, K_TILE, PROLOGUE_AND_EPILOGUE, MEMORY = 25.0, 700.0, 12.0, 2700.0, 1.5
    GAP, LINE = 0.1, 0.13
    HIDING = 10.0  # the threads with which an SM would issue at half its peak
    COPY = 1.5  # the FMAs that each instruction of a copy to shared memory displaces, beyond its own slot
    TAIL = 0.25  # the share of its free places that some SM fills in the last wave, as its blocks end together


def candidates(group: Group, target: Target) -> list[Candidate]:
    route = as_given(group)
    gemms = [Gemm(route.group, nest, route.along, route.anchor.arithmetic) for nest in route.nests]
    store = Access(group.stores[0], route.nests[0].output)
    # Neighbouring threads hold neighbouring columns, so stores coalesce only if N is the output's contiguous side.
    if min(_strides(store, Side.ROW)) < min(_strides(store, Side.COLUMN)) and not gemms[0].segmented:
        gemms = list(map(_transposed, gemms))
    loads = multistage.load_instructions(gemms[0], OUTER_SIDES)
    sizes = {TYPES[dtype].size for dtype in (route.anchor.arithmetic, *(v.dtype for v in route.anchor.inputs))}
    # The slices' sums take the place of the stages, which are too small for them if the operands are narrower.
    return tiling.candidates(NAME, route, gemms, _tiles(max(sizes), sizes == {4}), target, loads)


def _strides(access: Access, side: Side) -> list[float]:
    return [*(access.stride(loop) for loop in access.walk.sides[side] if loop.extent > 1), float("inf")]


def _transposed(gemm: Gemm) -> Gemm:
    group = replace(gemm.group, anchor=replace(gemm.anchor, inputs=gemm.anchor.inputs[::-1]))
    nest = Nest(tuple(walk.transposed() for walk in gemm.nest.inputs[::-1]), gemm.nest.output.transposed())
    along = tuple(side if side is Side.K else outer for side, outer in zip(gemm.along[::-1], OUTER_SIDES, strict=True))
    return Gemm(group, nest, along, gemm.accumulator)


@cache
def _tiles(accumulator_bytes: int, may_slice: bool) -> list["FmaTile"]:
    return [
        FmaTile(down * rows, across * columns, k, down * across * slices, 3, rows, columns, accumulator_bytes)
        for (rows, columns), shapes in _SHAPES.items()
        for down, across, k, slices in shapes
        if (accumulator_bytes < 8 or rows * columns <= 16) and (may_slice or slices == 1)
    ]


@dataclass(frozen=True)
class FmaTile(MultistageTile):
    MODEL, IS_SWIZZLED = Model, False

    thread_rows: int
    thread_columns: int
    accumulator_bytes: int

    @property
    def name(self) -> str:
        slices = self.threads * self.thread_rows * self.thread_columns // (self.rows * self.columns)
        oblong = f" by {self.thread_rows}x{self.thread_columns}" * (self.thread_rows != self.thread_columns)
        return super().name + oblong + f" in {slices} slices" * (slices > 1)

    @property
    def _registers(self) -> int:
        return {16: 96, 64: 168, 128: 255}[self.thread_rows * self.thread_columns]

    def registers(self, work: Work) -> int:
        return self._registers

    def k_tile_cost(self, work: Work, target: Target) -> tuple[float, float]:
        products = self.rows * self.columns * self.k
        loads = products * (1 / self.thread_rows + 1 / self.thread_columns) * self.accumulator_bytes / VECTOR_BYTES
        copies = self.k * (self.rows * work.loads[0] + self.columns * work.loads[1])
        busy = max(products * self.accumulator_bytes / 512, loads / 16)
        return busy, products + loads + target.costs.of(Model).COPY * copies

    def blocks_per_sm(self, work: Work, schedule: Schedule, target: Target) -> float:
        even, resident = ceil_div(schedule.tiles, target.sms), self.resident(work, target)
        return even + target.costs.of(Model).TAIL * (-even % min(even, resident))

    def issue_rate(self, threads: float, target: Target) -> float:
        """A thread's FMAs are independent, so a few warps are enough."""
        return 128 * threads / (threads + target.costs.of(Model).HIDING)

    def kernel(self, source: Source, gemm: Gemm, schedule: Schedule, target: Target) -> Kernel:
        accumulator_bytes = TYPES[gemm.accumulator].size
        run = min(RUN, VECTOR_BYTES // accumulator_bytes)
        width = Access(gemm.group.stores[0], gemm.nest.output).contiguous(Side.COLUMN, run)
        source.constants(THREAD_ROWS=self.thread_rows, THREAD_COLUMNS=self.thread_columns, RUN=run, WIDTH=width)
        source.constants(BLOCKS_PER_SM=REGISTERS_PER_SM // (self.threads * self._registers))
        band_bytes = self.threads * RUN * self.thread_columns * accumulator_bytes
        shared_bytes = max(self.define_operands(source, gemm, OUTER_SIDES), band_bytes)
        source.constants(SMEM_BYTES=shared_bytes)
        define_epilogue(source, gemm.group, gemm.nest.output)
        return source.kernel("fma.cuh", schedule.tiles, self.threads, shared_bytes)
