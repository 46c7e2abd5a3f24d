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
from frontend.ir.loops import Nest, Side
from frontend.planner.candidate import Candidate

from . import multistage, tiling
from .multistage import MultistageTile
from .operand_layouts import OUTER_SIDES, as_given
from .tiling import Gemm, Schedule, Work

NAME = "implicit_gemm_fma"
# Threads along M and N, then the rows and columns of one thread's tile.
_LARGE = [(16, 16, 8, 8), (8, 16, 8, 8), (16, 8, 8, 8), (4, 32, 8, 8), (32, 4, 8, 8)]
_SMALL = [(16, 16, 4, 4), (16, 8, 4, 4), (8, 16, 4, 4), (4, 32, 4, 4), (32, 4, 4, 4)]
_SLICED, SLICED_K, SLICED_THREADS = [(4, 8, 8, 8), (8, 4, 8, 8), (8, 8, 8, 8)], 64, 256  # see fma.cuh
RUN = 4  # a thread's neighbouring rows, and at most so many neighbouring columns


class Model(multistage.Model, name="fma"):
    """Fitted to the times of many candidates on Hopper."""

    FETCHED_BYTES, LATENCY, K_TILE, PROLOGUE_AND_EPILOGUE, MEMORY = 19.9, 700.0, 167.0, 3890.0, 1.0
    GAP, LINE = 0.1, 0.5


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
    shapes = [(shape, 16, 1) for shape in _SMALL]
    shapes += [(shape, k, 1) for shape in _LARGE for k in (8, 16) if accumulator_bytes < 8]
    shapes += [(shape, SLICED_K, SLICED_THREADS // (shape[0] * shape[1])) for shape in _SLICED if may_slice]
    return [
        FmaTile(down * rows, across * columns, k, down * across * slices, 3, rows, columns, accumulator_bytes)
        for (down, across, rows, columns), k, slices in shapes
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
        return super().name + f" in {slices} slices" * (slices > 1)

    @property
    def _registers(self) -> int:
        return {16: 96, 64: 168, 128: 255}[self.thread_rows * self.thread_columns]

    def registers(self, work: Work) -> int:
        return self._registers

    def k_tile_cost(self, work: Work, target: Target) -> tuple[float, float]:
        products = self.rows * self.columns * self.k
        loads = products * (1 / self.thread_rows + 1 / self.thread_columns) * self.accumulator_bytes / VECTOR_BYTES
        return max(products * self.accumulator_bytes / 512, loads / 16), products + loads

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
