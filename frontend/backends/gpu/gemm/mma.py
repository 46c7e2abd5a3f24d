"""Implicit GEMM on the tensor cores of sm_80 and newer, with any strides and alignment, and with prologues."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cache

from frontend.backends.gpu.arch.target import Feature, Target
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import Kernel
from frontend.enums import DataType_t, NumericalNote_t
from frontend.ir.dtypes import FP8
from frontend.ir.group import Group
from frontend.ir.loops import Side
from frontend.planner.candidate import Candidate, Declined

from . import few_channels, multistage, tensor_cores, tiling
from .epilogue import staging_bytes
from .multistage import MultistageTile
from .operand_layouts import aligned_routes, as_given
from .pooling import pool_of, with_windows_in_lines
from .tiling import Gemm, Schedule, Work

NAME = "implicit_gemm_mma"
# Warps along M and N, then the rows and columns of one warp's tile.
_SHAPES = [
    (2, 2, 64, 64),
    (4, 1, 64, 64),
    (4, 2, 64, 64),
    (2, 4, 64, 64),
    (4, 2, 32, 64),
    (4, 1, 32, 64),
    (2, 2, 32, 64),
    (2, 2, 32, 32),
    (4, 1, 32, 32),
    (4, 1, 32, 16),
    (2, 2, 16, 16),
    (1, 4, 16, 16),
]


class Model(multistage.Model, name="mma"):
    """Fitted to the times of many candidates on Hopper."""

    FETCHED_BYTES, LATENCY, K_TILE, PROLOGUE_AND_EPILOGUE, MEMORY = 42.5, 600.0, 138.0, 1900.0, 1.12
    GAP, LINE = 1.72, 4.24


def candidates(group: Group, target: Target) -> list[Candidate]:
    assert group.anchor
    accumulator, notes = tensor_cores.arithmetic(group.anchor, target)
    if group.followers and not pool_of(group):
        raise Declined("it takes no followers but pooling")
    found = few_channels.candidates(NAME, group, target, uses_wgmma=False)
    with suppress(Declined) if found else nullcontext():
        found += _tiled(group, accumulator, notes, target)
    return found


def _tiled(group: Group, accumulator: DataType_t, notes: frozenset[NumericalNote_t], target: Target) -> list[Candidate]:
    given, pool, found = as_given(group), pool_of(group), []
    routes = [given] if group.prologue else aligned_routes(group, target)
    for route in [given, *routes] if routes[0].before else routes:
        nests = (with_windows_in_lines(nest, pool) if pool else nest for nest in route.nests)
        gemms = [Gemm(route.group, nest, route.along, accumulator) for nest in nests]
        loads = multistage.load_instructions(gemms[0], _smem_majors(gemms[0]))
        tiles = _tiles(gemms[0].operands[0].size, _is_widened(gemms[0], target))
        found += tiling.candidates(NAME, route, gemms, tiles, target, loads, notes)
    return found


def _is_widened(gemm: Gemm, target: Target) -> bool:
    """Widening takes so many registers that none are left for large tiles, or for a second step's fragments."""
    return gemm.anchor.inputs[0].dtype in FP8 and Feature.FP8_MMA not in target.features


def _smem_majors(gemm: Gemm) -> tuple[Side, ...]:
    """Each operand's major side in shared memory. ldmatrix transposes only 16-bit elements."""
    return gemm.along if gemm.operands[0].size == 2 else (Side.K, Side.K)


@cache
def _tiles(element_bytes: int, is_widened: bool) -> list["MmaTile"]:
    return [
        MmaTile(down * rows, across * columns, k_bytes // element_bytes, 32 * down * across, stages, rows, columns)
        for down, across, rows, columns in _SHAPES
        for k_bytes, stages in ((128, 3), (64, 4))
        if not is_widened or (rows < 64 and k_bytes < 128)
    ]


@dataclass(frozen=True)
class MmaTile(MultistageTile):
    MODEL, IS_SWIZZLED = Model, True  # cp.async is much slower into rows that are aligned to only 16 bytes

    warp_rows: int
    warp_columns: int

    @property
    def name(self) -> str:
        return f"{super().name} in {self.threads // 32} warps"

    def part_rows(self) -> int:
        return self.warp_rows

    def registers(self, work: Work) -> int:
        return {4096: 256, 2048: 160}.get(self.warp_rows * self.warp_columns, 128)

    def _staging_bytes(self, staged_inputs: int) -> int:
        return self.threads // 32 * staging_bytes(staged_inputs, self.warp_rows // 16, self.warp_columns)

    def shared_bytes(self, work: Work) -> int:
        """The epilogue reuses the pipeline's memory, and may need more."""
        return max(super().shared_bytes(work), self._staging_bytes(work.staged_inputs))

    def resident(self, work: Work, target: Target) -> int:
        elements = self.k * (self.rows * work.loads[0] + self.columns * work.loads[1]) / self.threads
        is_too_long = elements > 400 and self.registers(work) == 256  # the loader would spill registers
        return 0 if is_too_long else super().resident(work, target)

    def k_tile_cost(self, work: Work, target: Target) -> tuple[float, float]:
        steps, warps = self.k * work.element_bytes // tensor_cores.MMA_K_BYTES, self.threads // 32
        products, loads = self.rows * self.columns // 128, warps * (self.warp_rows + self.warp_columns) // 16
        rounding = 4 * loads if work.element_bytes == 4 else 0
        return steps * max(products * 2048 / target.mma_rate, 5 * loads), 32 * steps * (products + loads + rounding)

    def kernel(self, source: Source, gemm: Gemm, schedule: Schedule, target: Target) -> Kernel:
        types, mma_m = tensor_cores.spell(source, gemm.anchor.inputs, gemm.accumulator), self.warp_rows // 16
        tensor_cores.define_mma(source, gemm.operands[0].size, types)
        pipeline = self.define_operands(source, gemm, _smem_majors(gemm))
        gemm.epilogue.define(source, mma_m, 16, self.warp_columns)
        shared_bytes = max(pipeline, self._staging_bytes(len(gemm.epilogue.staged_inputs)))
        source.constants(SMEM_BYTES=shared_bytes, LAGS=not _is_widened(gemm, target))
        return source.kernel("mma.cuh", schedule.tiles, self.threads, shared_bytes)
