"""The cp.async pipeline of multistage.cuh and its cost model, which the mma and fma engines share."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import soft_maximum
from frontend.backends.gpu.arch.target import REGISTERS_PER_SM, Feature, Target
from frontend.backends.gpu.codegen.expressions import instructions
from frontend.backends.gpu.codegen.fused import define_prologue
from frontend.backends.gpu.codegen.source import Source
from frontend.ir.layout import ceil_div
from frontend.ir.loops import Side
from frontend.ir.sizes import typical

from .operand_layouts import LINE_BYTES, OUTER_SIDES
from .tiling import Gemm, Schedule, Tile, Work

# Blocks that start while another kernel runs take the first free places, so some SM has about so many beyond its share.
CROWDING = 0.82
STRADDLING = 0.5  # what a row that lies across two cache lines adds to the time of fetching it
ROW_PADDING = 16  # in bytes


class Model(Coefficients):
    """In cycles. Each engine has its own values."""

    FETCHED_BYTES: float  # that an SM gets from L2 in a cycle
    LATENCY: float
    K_TILE: float  # a thread's fixed instructions for each K tile
    PROLOGUE_AND_EPILOGUE: float
    GAP: float  # what each element that a load skips adds to the time of fetching one
    LINE: float  # for each cache line that it stores
    MEMORY: float  # the time of moving the operands, relative to a copy's


def vectors(gemm: Gemm, majors: tuple[Side, ...]) -> list[int]:
    """How many elements of each operand one copy moves: 1 if it is transposed on its way to shared memory."""
    return [
        a.vector(side) if side is major else 1 for a, side, major in zip(gemm.operands, gemm.along, majors, strict=True)
    ]


def load_instructions(gemm: Gemm, majors: tuple[Side, ...]) -> tuple[float, ...]:
    """The instructions that a thread spends to load one element of each operand."""
    costs = []
    for access, vector in zip(gemm.operands, vectors(gemm, majors), strict=True):
        waits = 12 if vector * access.size < 4 else 0  # cp.async copies at least 4 bytes
        costs.append((4 + 2 * len(access.checked_axes) + waits) / vector)
    if prologue := gemm.group.prologue:
        costs[0] = 4 * costs[0] * len(prologue.loads) + 2 + instructions(prologue.epilogue)
    return tuple(costs)


@dataclass(frozen=True)
class MultistageTile(Tile):
    MODEL: ClassVar[type[Model]]
    IS_SWIZZLED: ClassVar[bool]  # against bank conflicts; otherwise rows in shared memory are padded

    threads: int
    stages: int

    @abstractmethod
    def registers(self, work: Work) -> int:
        """An estimate of one thread's registers."""

    @abstractmethod
    def k_tile_cost(self, work: Work, target: Target) -> tuple[float, float]:
        """For one K tile: the cycles that the math units are busy, and the instructions of all threads."""

    def blocks_per_sm(self, work: Work, schedule: Schedule, target: Target) -> float:
        """The thread blocks that the busiest SM runs."""
        return ceil_div(schedule.tiles, target.sms)

    def issue_rate(self, threads: float, target: Target) -> float:
        """An SM issues for 128 threads in a cycle, but only if it holds enough `threads` to hide their latencies."""
        return float(128 * min(0.9, (threads / 512) ** 0.5))

    def shared_bytes(self, work: Work) -> int:
        """The shared memory of a thread block, if both operands are K-major there."""
        return self.stages * (self.rows + self.columns) * (self.k * work.element_bytes + self._padding)

    @property
    def _padding(self) -> int:
        return 0 if self.IS_SWIZZLED else ROW_PADDING

    def resident(self, work: Work, target: Target) -> int:
        shared = self.shared_bytes(work)
        return min(target.blocks_by_memory(shared), REGISTERS_PER_SM // (self.threads * self.registers(work)), 8)

    def microseconds(self, work: Work, schedule: Schedule, target: Target) -> float:
        model = target.costs.of(self.MODEL)
        per_sm = self.blocks_per_sm(work, schedule, target)
        together = min(per_sm, resident := self.resident(work, target))
        busy, issued = self.k_tile_cost(work, target)
        issued += self.k * (self.rows * work.loads[0] + self.columns * work.loads[1]) + model.K_TILE * self.threads
        rate = self.issue_rate(together * self.threads, target)
        lines = sum(
            count * (1 + STRADDLING * run.straddling(LINE_BYTES) + model.GAP * (step - 1))
            for count, run, step in zip((self.rows, self.columns), work.runs, work.steps, strict=True)
        )
        fetched = lines * self.k * work.element_bytes / model.FETCHED_BYTES
        fetched *= max(0.5, min(1, schedule.tiles / target.sms))
        k_tile = max(
            soft_maximum(soft_maximum(busy, issued / rate), fetched), model.LATENCY / (self.stages - 1) / together
        )
        ends = self.rows * self.columns * (work.epilogue + 1) / rate + model.PROLOGUE_AND_EPILOGUE / together
        ends += self.rows * self.stored_lines(work) * model.LINE
        cycles = per_sm * (schedule.k_tiles_per_split * k_tile + ends)
        if Feature.DEPENDENT_LAUNCH in target.features and per_sm < resident:
            cycles += CROWDING * min(1, schedule.tiles / target.sms) * schedule.k_tiles_per_split * busy
        memory = model.MEMORY * self.memory_microseconds(work, target)
        return target.launch_microseconds + soft_maximum(cycles / target.megahertz, memory)

    def define_operands(self, source: Source, gemm: Gemm, majors: tuple[Side, ...]) -> int:
        """Defines A and B, and returns the bytes of all stages."""
        source.constants(THREADS=self.threads, STAGES=self.stages, IS_SWIZZLED=self.IS_SWIZZLED)
        stage_bytes = 0
        operands = zip("AB", gemm.operands, gemm.along, majors, vectors(gemm, majors), OUTER_SIDES, strict=True)
        for name, access, along, major, vector, outer in operands:
            size = self.rows if outer is Side.ROW else self.columns
            length, count = (self.k, size) if major is Side.K else (size, self.k)
            pitch, prologue = length * access.size + self._padding, gemm.group.prologue if name == "A" else None
            follows_k = along is Side.K or (vector > 1 and typical(access.adjacent(along)) == vector)
            members = (
                f"static constexpr bool FOLLOWS_K = {int(follows_k)};",
                f"static constexpr Side MAJOR = {major.name};",
                f"static constexpr int PITCH = {pitch}, IS_COMPUTED = {int(prologue is not None)};",
            )
            pointer = None if prologue else source.pointer(name.lower(), access.value)
            access.define(source, name, along, min(vector, length), pointer, *members)
            if prologue:
                define_prologue(source, prologue, access.walk, along)
            stage_bytes += count * pitch
        return self.stages * stage_bytes
