"""Implicit GEMM on Hopper: TMA, wgmma and a persistent, warp-specialized kernel."""

from dataclasses import dataclass, replace
from functools import cache

from ...backend import Candidate, Declined
from ...dtypes import FP8
from ...enums import DataType_t
from ...layout import ceil_div, round_up
from ...loops import Nest, Side
from ...planning.group import Group
from ..kernel import Kernel
from ..source import Source
from ..target import Target
from . import tensor_cores, threads, tiling
from .copy_engine import MAX_BOX, Fetch
from .operands import OUTER_SIDES, Route, aligned_routes, is_pixels, with_depth_padded
from .results import staging_bytes
from .threads import soft_maximum
from .tiling import Gemm, Schedule, Tile, Work

NAME = "implicit_gemm_wgmma"
LINE_BYTES = (128, 64, 32)  # the swizzles
WIDTHS = (16, 32, 48, 64, 96, 128, 160, 192, 256)
MIN_STAGES, MAX_STAGES, BARRIER_BYTES = 3, 12, 256


class Model:
    """In cycles, fitted to the times of all candidates on Hopper."""

    FETCHED_BYTES = 70.0  # that an SM can fetch in a cycle
    LINE_BYTES = 96.0  # a shorter line costs as much
    SHARED_BYTES = 128.0  # that shared memory moves in a cycle
    LATENCY = 1100.0
    BLOCK = 20.0
    INSTRUCTION = 0.65  # of the epilogue, for 64 rows of one column
    SHARED_EPILOGUE = 0.75  # how much of the warpgroups' epilogues adds up when they run side by side
    START = 1500.0


def candidates(group: Group, target: Target) -> list[Candidate]:
    assert group.anchor
    if target.architecture != 90:
        raise Declined("it needs a Hopper GPU")
    sum_type, notes = tensor_cores.arithmetic(group.anchor, target)
    found, reasons = [], []
    for route in aligned_routes(group, target):
        try:
            gemms, tiles = _prepare(route, sum_type, target)
            found += tiling.candidates(NAME, route, gemms, tiles, target, notes=notes)
        except Declined as reason:
            reasons.append(reason)
    if not found:
        raise reasons[0]
    return found


def _prepare(route: Route, sum_type: DataType_t, target: Target) -> tuple[list[Gemm], list["WgmmaTile"]]:
    first = Gemm(route.group, route.nests[0], route.along, sum_type)
    size, (_, _, columns, depth) = first.operands[0].size, first.nest.sides
    if size != 2 and set(route.along) != {Side.DEPTH}:
        raise Declined("it transposes only 16-bit operands")
    line = _line(first.nest, Side.DEPTH, size) if not is_pixels(depth) else LINE_BYTES[0] // size
    nests = [nest if is_pixels(depth) else with_depth_padded(nest, line) for nest in route.nests]
    box = 0
    if route.along[1] is Side.COLUMN:
        box = _line(first.nest, Side.COLUMN, size)
        if len(columns) > 1:  # so that no box straddles two taps
            padded = [*columns[:-1], replace(columns[-1], extent=round_up(columns[-1].extent, box))]
            nests = [nest.with_input_side(Side.COLUMN, padded) for nest in nests]
    gemms = [Gemm(route.group, nest, route.along, sum_type) for nest in nests]
    for gemm in gemms:
        for fetch in _fetches(gemm) if gemm.nest.sizes[Side.DEPTH] else ():
            fetch.check()
    _, rows, width, _ = nests[0].sizes
    rows = 512 if target.lists_all else rows
    return gemms, _tiles(line, box, route.anchor.inputs[0].dtype in FP8, min(rows, 512), min(width, WIDTHS[-1]))


def _line(nest: Nest, side: Side, size: int) -> int:
    """The length of a swizzled line, in elements: the one that wastes least, given that short ones are slow."""
    extent, lengths = nest.sides[side][-1].extent, [line // size for line in LINE_BYTES]
    if side is Side.DEPTH:
        lengths = [n for n in lengths if with_depth_padded(nest, n).sides[side][-1].extent % n == 0]
    if not lengths:
        raise Declined("it needs each group's channels to fill a multiple of 32 bytes")
    return min(lengths, key=lambda length: round_up(extent, length) * (1 + 16 / (length * size)))


def _fetches(gemm: Gemm) -> list[Fetch]:
    return list(map(Fetch, gemm.operands, gemm.along, OUTER_SIDES))


@cache
def _tiles(depth: int, box: int, promotes: bool, rows: int, columns: int) -> list["WgmmaTile"]:
    widths = [width for width in WIDTHS if width % (box or 1) == 0]
    widest = next(width for width in widths if width >= columns)
    tiles = [
        WgmmaTile(64 * slabs * sharers, width, depth, sharers, box, promotes)
        for sharers, most_sums in ((1, 160), (2, 160), (3, 96))
        for slabs in (1, 2, 3, 4)
        for width in widths
        if width <= widest and slabs * width // 2 * (1 + promotes) <= most_sums
    ]
    return [tile for tile in tiles if tile.rows < rows + 64 and tile.rows <= 2 * MAX_BOX]


@dataclass(frozen=True)
class WgmmaTile(Tile):
    sharers: int  # the warpgroups that share a tile. Where it is 1, two take turns
    column_box: int  # the columns in one copy of B where those are contiguous, or else 0
    promotes: bool  # each block's sums are added to the total outside the tensor cores

    @property
    def name(self) -> str:
        return f"{super().name} {'in turns' if self.sharers == 1 else f'shared by {self.sharers}'}"

    @property
    def consumers(self) -> int:
        return max(2, self.sharers)

    @property
    def slabs(self) -> int:
        return self.rows // 64 // self.sharers

    def _memory(self, element_bytes: int, has_staged_input: bool, target: Target) -> tuple[int, int]:
        """The number of stages, and the bytes of shared memory."""
        stage = round_up((self.rows + self.columns) * self.depth * element_bytes, 1024)
        rest = 4 * self.consumers * staging_bytes(has_staged_input, self.slabs, self.columns) + BARRIER_BYTES
        stages = min(MAX_STAGES, (target.shared_bytes - rest) // stage)
        return stages, stages * stage + rest

    def part_rows(self) -> int:
        return 16 * self.slabs

    def resident(self, work: Work, target: Target) -> int:
        registers = self.slabs * self.columns // 2 * (1 + self.promotes) + 20 * work.total_words
        if registers > (96 if self.sharers == 3 else 168):
            return 0
        return int(self._memory(work.element_bytes, work.has_staged_input, target)[0] >= MIN_STAGES)

    def microseconds(self, work: Work, schedule: Schedule, target: Target) -> float:
        stages, _ = self._memory(work.element_bytes, work.has_staged_input, target)
        line, rounds = self.depth * work.element_bytes, ceil_div(schedule.tiles, target.sms)
        instructions, lines = self.rows // 64 * line / tensor_cores.STEP_BYTES, self.rows + self.columns
        products = instructions * self.columns / 2
        traffic = (instructions * (64 + self.columns) * tensor_cores.STEP_BYTES + lines * line) / Model.SHARED_BYTES
        copies = lines * max(line, Model.LINE_BYTES) / Model.FETCHED_BYTES
        block = max(soft_maximum(max(products, traffic) + Model.BLOCK, copies), Model.LATENCY / (stages - 1))
        main = schedule.blocks_per_split * block
        epilogue = self.slabs * self.columns * (work.epilogue + 2) * Model.INSTRUCTION
        if self.sharers == 1:
            cycles = (rounds - 1) * max(main, (main + epilogue * 2 * Model.SHARED_EPILOGUE) / 2) + main + epilogue
        else:
            cycles = rounds * (main + epilogue * self.sharers * Model.SHARED_EPILOGUE)
        busy = soft_maximum(cycles / target.megahertz, work.memory_microseconds)
        return threads.LAUNCH_MICROSECONDS + Model.START / target.megahertz + busy

    def kernel(self, source: Source, gemm: Gemm, schedule: Schedule, target: Target) -> Kernel:
        size = gemm.operands[0].size
        stages, shared_bytes = self._memory(size, gemm.results.staged_input is not None, target)
        source.constants(STAGES=stages, CONSUMERS=self.consumers, TAKE_TURNS=self.sharers == 1, PROMOTE=self.promotes)
        types = tensor_cores.spell(source, gemm.anchor.inputs, gemm.sum_type)
        tensor_cores.define_wgmma(source, self.columns, size, types, gemm.along)
        a, b = _fetches(gemm)
        row_box = self.rows // ceil_div(self.rows, MAX_BOX) if a.along is Side.DEPTH else LINE_BYTES[0] // size
        a.define(source, "A", row_box, self.depth)
        b.define(source, "B", self.column_box or self.columns, self.depth)
        gemm.results.define(source, self.slabs, 64, self.columns)
        return source.kernel("wgmma.cuh", min(schedule.tiles, target.sms), 128 * (1 + self.consumers), shared_bytes)
