"""The tiles of wgmma.cuh: which there are, their shared memory, their modelled time and their source."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from math import gcd, prod
from typing import NamedTuple

from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import SECTOR_BYTES, memory_microseconds, soft_maximum
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import Kernel
from frontend.ir.layout import ceil_div, round_up
from frontend.ir.loops import Side, count
from frontend.ir.sizes import minimum

from . import tensor_cores
from .epilogue import staging_bytes
from .operand_layouts import (
    LINE_BYTES,
    OUTER_SIDES,
    SWIZZLE_BYTES,
    ContiguousRun,
)
from .tap_reuse import TapReuse
from .tiling import Cluster, Gemm, Schedule, Tile, Work
from .tma import MAX_BOX, TmaOperand

WIDTHS = range(16, 257, 16)
MIN_STAGES, MAX_STAGES, BARRIER_BYTES = 3, 12, 256
RING, MIN_RING_K, ENOUGH_STAGES = 2, 768, 5  # see `WgmmaTile._layout`
MIN_MULTICAST_TILE, MATH_BOUND = 128 * 128, 1.5
CLUSTER_SPLITS, MIN_CLUSTER_K_TILES = (2, 3, 4, 6, 8), 2
# The SMs that clusters of each size may leave idle: for four as measured, and else the most that eight GPCs can.
IDLE_IN_CLUSTERS = {1: 0, 2: 0, 3: 16, 4: 12, 6: 40, 8: 56}
CACHED_INSTRUCTIONS = 6800  # of a thread's unrolled epilogue, as modelled; more overflow the instruction cache
MAX_PROMOTED_COLUMNS = 192  # for which registers hold both the totals and a K tile's sums


class Model(Coefficients, name="wgmma"):
    """In cycles, fitted to the times of all candidates on Hopper."""

    # What TMA spends on one row of a box:
    BOX_ROW = 1.25
    CUT_SECTOR = 3.68  # more, if the tensor ends inside one of the row's sectors
    # What L2 spends on that row, while all SMs load:
    REQUEST = 1.4
    BYTE = 0.00529
    STRADDLE = 2.11  # more, if the row straddles two cache lines
    HALF_SECTOR = 0.886  # more, if rows start on odd multiples of 16 bytes
    SHARED_BANDWIDTH = 150.0  # bytes of shared memory in a cycle
    LATENCY = 1710.0
    CLUSTER = 166.0  # more, as a stage waits for both blocks
    K_TILE = 10.4
    EXCHANGE, EXCHANGE_BYTES = 572.0, 12.7  # to add up a cluster's splits; and the bytes that an SM sends in a cycle
    PROMOTION = 160.0  # between a warpgroup's FP8 wgmmas
    PROMOTED, COLUMN_SCALE = 2.0, 4.5  # more for each of a thread's sums; and again, if each column has a scale
    EARLY_CLAIMS = 1.05  # In ping-pong a block claims its tiles further ahead, which shares them out less evenly.
    TILE = 82.3
    INSTRUCTION = 0.689  # of the epilogue, for 64 rows of one column
    LONG_CODE = 1.86  # how much slower an epilogue runs that exceeds CACHED_INSTRUCTIONS
    LINE = 9.4  # for each cache line that a row of a warp's stores touches
    REDUCTION = 2.83  # further instructions for each word of a fused reduction's state
    SHARED_EPILOGUE = 0.773  # how much of the warpgroups' epilogues adds up when they run side by side
    START = 2000.0
    EARLY_START = 558.0  # less, if half of the SMs stay free, so that the next kernel's blocks can set up meanwhile
    OVERLAP = 3.2  # the higher, the better memory and the SMs hide each other
    IDLE_SMS = 0.192  # what memory's time would gain if no SM loaded
    L2_BYTES = 30e6  # a larger A is read from memory again for each raster group


def tma_operands(gemm: Gemm) -> list[TmaOperand]:
    return list(map(TmaOperand, gemm.operands, gemm.along, OUTER_SIDES))


def _tma_row_cycles(length: int, run: ContiguousRun, active_share: float, target: Target) -> float:
    """The cycles to load one box row of `length` bytes, while this share of the SMs are loading."""
    model = target.costs.of(Model)
    cut = bool(run.length % SECTOR_BYTES) / ceil_div(run.length, length)
    request = model.REQUEST + model.BYTE * length + model.HALF_SECTOR * (run.alignment < SECTOR_BYTES)
    request += model.STRADDLE * (length - gcd(length, run.alignment)) / LINE_BYTES
    return soft_maximum(model.BOX_ROW + model.CUT_SECTOR * cut, active_share * request)


def _is_math_bound(gemm: Gemm, work: Work, target: Target) -> bool:
    """Whether the products take much longer than reading the operands, so that the mainloop's start matters most."""
    cycles = prod(work.sizes) * work.element_bytes / (2 * target.tensor_rate * target.sms)
    return cycles / target.megahertz > MATH_BOUND * memory_microseconds([gemm.anchor.inputs[0], *gemm.matrices], target)


@lru_cache(maxsize=1024)
def tiles_for(
    k: int, box: int, promotes: bool, reuse: TapReuse, layers: int, rows: int, products: tuple[int, ...], step: int
) -> list["WgmmaTile"]:
    """The tiles for `products` of so many columns. Their widths are multiples of `step`."""
    widths = (width for width in reversed(WIDTHS) if width % step == 0)
    narrowest = {sum(ceil_div(columns, width) for columns in products): width for width in widths}
    tiles = [
        WgmmaTile(64 * mma_m * warpgroups, width, k * reuse.taps, warpgroups, box, promotes, reuse, layers)
        for warpgroups, max_accumulators in ((1, 160), (2, 160), (3, 96))
        for mma_m in range(layers, 6, layers)
        for width in sorted(narrowest.values())  # the narrowest tile for each count of column tiles
        # Two warpgroups of 64 rows each take any width; see `_wgmma_columns`.
        if mma_m * width // 2 * (1 + promotes) <= max_accumulators or (warpgroups, mma_m) == (2, 1)
    ]
    return [tile for tile in tiles if tile.rows < rows + 64 and tile.rows <= 2 * MAX_BOX]


def multicasting(
    tiles: list["WgmmaTile"], clusters: Sequence[Cluster], sizes: tuple[int, ...], is_misaligned: bool, target: Target
) -> list["WgmmaTile"]:
    """The tiles again, in those of the clusters where multicast may pay.

    Misaligned rows take L2 several requests each. Otherwise it pays only over several waves, or for FP8.
    """
    batches, rows, columns, _ = sizes

    def may_pay(tile: WgmmaTile, cluster: Cluster) -> bool:
        down, across = ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)
        if not is_misaligned:
            is_long = tile.promotes or batches * rows * columns > target.sms * tile.rows * tile.columns
            return tile.rows * tile.columns >= MIN_MULTICAST_TILE and down > 1 and is_long
        fits = cluster.blocks == 2 or batches * round_up(down, 2) * across <= _cluster_sms(cluster.blocks, target)
        return fits and down >= cluster.rows and across % cluster.columns == 0

    return [replace(tile, cluster=each) for each in clusters for tile in tiles if may_pay(tile, each)]


def splitting(tiles: list["WgmmaTile"], sizes: tuple[int, ...], target: Target) -> list["WgmmaTile"]:
    """The tiles again, in each size of cluster for which the GPU has room and K is long enough."""
    batches, rows, columns, k = sizes
    found = list[WgmmaTile]()
    for tile in tiles:
        count = batches * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        most = ceil_div(k, tile.k) // MIN_CLUSTER_K_TILES
        fitting = [n for n in CLUSTER_SPLITS if n <= most and count * n <= _cluster_sms(n, target)]
        if tile.warpgroups > 1 or tile.mma_m == 1:  # otherwise cooperating is better, as ping-pong gets no second tile
            found += (replace(tile, cluster_splits=n) for n in fitting)
    return found


def _cluster_sms(size: int, target: Target) -> int:
    """The SMs that clusters of this size can count on. Each lies in one GPC, and cards differ in their GPCs' sizes."""
    return max(size, (target.sms - IDLE_IN_CLUSTERS[size]) // size * size)


class _SharedLayout(NamedTuple):
    stages: int
    resident_b_tiles: int
    shared_bytes: int
    ring: int  # see `staging_bytes`


@dataclass(frozen=True)
class WgmmaTile(Tile):
    warpgroups: int  # that compute one tile cooperatively; 1 means ping-pong between two warpgroups
    column_box: int  # the columns in one TMA box of an N-major B; 0 if B is K-major
    promotes: bool  # each K tile's accumulators are added to the total on the CUDA cores, for FP8's accuracy
    reuse: TapReuse
    layers: int = 1  # see schedule.cuh

    @property
    def name(self) -> str:
        consumers = "ping-pong" if self.warpgroups == 1 else f"cooperative by {self.warpgroups}"
        shared = " and ".join(name for name, blocks in zip("AB", self.cluster[::-1], strict=True) if blocks > 1)
        cluster = f", multicast {shared}" * self.multicasts
        cluster += f", split {self.cluster_splits} in a cluster" * (self.cluster_splits > 1)
        return f"{super().name} {consumers}{cluster}"

    @property
    def _inbox_bytes(self) -> int:
        """See cluster_sum.cuh."""
        own_warps, warp_bytes = ceil_div(4 * self.warpgroups, self.cluster_splits), 4 * self.part_rows() * self.columns
        return own_warps * (self.cluster_splits - 1) * warp_bytes

    @property
    def multicasts(self) -> bool:
        return self.cluster.blocks > 1

    @property
    def _cluster_size(self) -> int:
        return self.cluster.blocks * self.cluster_splits

    def _sms(self, target: Target) -> int:
        return _cluster_sms(self._cluster_size, target)

    @property
    def consumers(self) -> int:
        return max(2, self.warpgroups)

    @property
    def mma_m(self) -> int:
        """The m64 instructions of one warpgroup along M."""
        return self.rows // 64 // self.warpgroups

    @property
    def _wgmma_columns(self) -> int:
        """A wide tile's columns are promoted in halves."""
        return self.columns // 2 if self.promotes and self.columns > MAX_PROMOTED_COLUMNS else self.columns

    def _scales_each_column(self, work: Work) -> bool:
        """See block_scales.cuh."""
        return (work.scaled_columns or 0) % self._wgmma_columns != 0

    @property
    def _row_box(self) -> int:
        smem_rows = self.rows // self.layers + self.reuse.halo
        return round_up(ceil_div(smem_rows, round_up(ceil_div(smem_rows, MAX_BOX), self.cluster.columns)), 8)

    @cached_property
    def _smem_rows(self) -> tuple[int, int]:
        """The rows of A and of B in one pipeline stage."""
        layer_rows = round_up(self.rows // self.layers + self.reuse.halo, self._row_box)
        return self.layers * layer_rows, self.reuse.taps * self.columns

    def _layout(self, work: Work, target: Target, resident_b_tiles: int = 0) -> _SharedLayout:
        """In ping-pong, a large matmul's mainloop hides the other epilogue's loads, and needs their space."""
        whole = self._layout_with(0, work, target, resident_b_tiles)
        is_large = self.multicasts and work.sizes[Side.K] >= MIN_RING_K
        if self.warpgroups > 1 or not is_large or whole.stages >= ENOUGH_STAGES:
            return whole
        return max(whole, self._layout_with(RING, work, target, resident_b_tiles), key=lambda layout: layout.stages)

    def _layout_with(self, ring: int, work: Work, target: Target, resident_b_tiles: int) -> _SharedLayout:
        a, b = (round_up(rows * self.k // self.reuse.taps * work.element_bytes, 1024) for rows in self._smem_rows)
        rest = 4 * self.consumers * self._staging_bytes(work, ring) + BARRIER_BYTES + self._inbox_bytes
        stage, rest = (a, rest + resident_b_tiles * b) if resident_b_tiles else (a + b, rest)
        if work.scaled_columns is not None:
            parts = self.columns // self._wgmma_columns
            stage += 4 * (self.rows + self.columns if self._scales_each_column(work) else self.rows * parts)
        stages = min(MAX_STAGES, (target.shared_bytes - rest) // stage)
        return _SharedLayout(stages, resident_b_tiles, stages * stage + rest, ring)

    def _staging_bytes(self, work: Work, ring: int) -> int:
        return staging_bytes(work.staged_inputs, self.mma_m, self.columns // work.parts, ring, self.layers)

    def _best_layout(self, work: Work, schedule: Schedule, target: Target) -> _SharedLayout:
        """B stays resident in shared memory if each thread block keeps to one column tile, and enough stages remain."""
        streamed = self._layout(work, target)
        if self._cluster_size > 1 or not (work.is_b_fixed and schedule.splits == schedule.batches == 1):
            return streamed
        if target.sms % schedule.column_tiles or self.raster_group(schedule) != schedule.column_tiles:
            return streamed
        resident = self._layout(work, target, schedule.k_tiles)
        return resident if resident.stages >= min(streamed.stages, MIN_STAGES + 1) else streamed

    def part_rows(self) -> int:
        return 16 * self.mma_m

    def resident(self, work: Work, target: Target) -> int:
        if (self.cluster_splits > 1 and work.segments) or (self._cluster_size > 1 and work.density < 1):
            return 0
        if self.mma_m * self.columns // 2 + 20 * work.total_words > (96 if self.warpgroups == 3 else 168):
            return 0
        if self.column_tiles(work.widths or [work.sizes[Side.COLUMN]]) % self.cluster.columns:
            return 0
        return int(self._layout(work, target).stages >= MIN_STAGES)

    def microseconds(self, work: Work, schedule: Schedule, target: Target) -> float:
        model = target.costs.of(Model)
        stages, resident_b_tiles, *_ = self._best_layout(work, schedule, target)
        swizzle = self.k // self.reuse.taps * work.element_bytes
        rounds = ceil_div(schedule.tiles, self._sms(target))
        instructions = self.rows // 64 * self.reuse.taps * swizzle / tensor_cores.MMA_K_BYTES
        smem_rows = self._smem_rows[0], self._smem_rows[1] / (rounds if resident_b_tiles else 1)
        mma_cycles = instructions * self.columns / 2
        operand_bytes = instructions * (64 + self.columns) * tensor_cores.MMA_K_BYTES
        traffic = (operand_bytes + sum(smem_rows) * swizzle) / model.SHARED_BANDWIDTH
        lengths = swizzle, self.column_box * work.element_bytes or swizzle
        active_share = min(1, schedule.tiles / target.sms)
        b_blocks, a_blocks = self.cluster
        operands = zip((smem_rows[0] / a_blocks, smem_rows[1] / b_blocks), lengths, work.runs, strict=True)
        copies = sum(
            n * swizzle / length * _tma_row_cycles(length, run, active_share, target) for n, length, run in operands
        )
        k_tile = max(soft_maximum(max(mma_cycles, traffic) + model.K_TILE, copies), model.LATENCY / (stages - 1))
        if self.promotes:
            k_tile = max(k_tile, mma_cycles / self.warpgroups + self._promoting_cycles(work, target))
        k_tile += self.multicasts * model.CLUSTER / (stages - 1)
        main = schedule.k_tiles_per_split * work.density * k_tile
        each = work.epilogue + 2 + model.REDUCTION * work.total_words
        each *= model.LONG_CODE if self.mma_m * self.columns // 2 * each > CACHED_INSTRUCTIONS else 1
        storing = self.part_rows() * self.stored_lines(work) * model.LINE
        epilogue = self.mma_m * self.columns * each * model.INSTRUCTION + storing + model.TILE
        if self.warpgroups == 1:
            cycles = (rounds - 1) * max(main, (main + epilogue * 2 * model.SHARED_EPILOGUE) / 2) + main + epilogue
        else:
            cycles = rounds * (main + epilogue * self.warpgroups * model.SHARED_EPILOGUE)
        if self.cluster_splits > 1:
            cycles += rounds * (model.EXCHANGE + self._inbox_bytes / model.EXCHANGE_BYTES)
        a_bytes = work.sizes[Side.ROW] * work.sizes[Side.K] * work.element_bytes
        passes = schedule.column_tiles // self.raster_group(schedule) if a_bytes > model.L2_BYTES else 1
        memory = self.memory_microseconds(work, target) + (passes - 1) * a_bytes / target.bytes_per_microsecond
        memory *= 1 + model.IDLE_SMS * (1 - active_share)
        busy = soft_maximum(cycles / target.megahertz, memory, model.OVERLAP)
        busy *= model.EARLY_CLAIMS if work.segments and self.warpgroups == 1 else 1
        start = model.START - model.EARLY_START * (2 * schedule.tiles <= target.sms)
        return target.launch_microseconds + start / target.megahertz + busy

    def _promoting_cycles(self, work: Work, target: Target) -> float:
        """What one warpgroup spends on a K tile outside its wgmmas."""
        model = target.costs.of(Model)
        each = model.PROMOTED + model.COLUMN_SCALE * self._scales_each_column(work)
        return self.columns // self._wgmma_columns * model.PROMOTION + self.mma_m * self.columns / 2 * each

    def kernel(self, source: Source, gemm: Gemm, schedule: Schedule, target: Target) -> Kernel:
        size = gemm.operands[0].size
        stages, resident_b_tiles, shared_bytes, ring = self._best_layout(work := gemm.work(target), schedule, target)
        k_loops, swizzle = gemm.nest.sides[Side.K], self.k // self.reuse.taps
        source.constants(
            STAGES=stages, RESIDENT_B_TILES=resident_b_tiles, TAPS=self.reuse.taps, TAP_STEP=self.reuse.step
        )
        source.constants(CONSUMERS=self.consumers, PING_PONG=self.warpgroups == 1, PROMOTE=self.promotes)
        source.constants(SKIPS_TAPS=gemm.density < 1, TAP_PERIOD=count(k_loops[1:-1]) if gemm.density < 1 else 1)
        source.constants(FILLS_IN_ORDER=_is_math_bound(gemm, work, target))
        source.constants(SMEM_BYTES=shared_bytes, WGMMA_COLUMNS=self._wgmma_columns)
        source.constants(BLOCK_SCALED=bool(gemm.scaled), SCALES_EACH_COLUMN=self._scales_each_column(work))
        if gemm.scaled:
            gemm.scaled.define(source)
        gemm.operands[1].define_bounds(source, "Filter")
        types = tensor_cores.spell(source, gemm.anchor.inputs, gemm.accumulator)
        tensor_cores.define_wgmma(source, self._wgmma_columns, size, types, gemm.along)
        (a, b), part = tma_operands(gemm), self.columns // gemm.side_by_side
        row_box, column_box = (64, part) if work.cuts_rows else (self._row_box, part // self.cluster.rows)
        a.define(source, "A", row_box if a.along is Side.K else SWIZZLE_BYTES[0] // size, swizzle)
        b.define(source, "B", self.column_box or column_box, swizzle, gemm.matrices[1:])
        source.constants(MATRICES=len(gemm.matrices), PRODUCTS=len(gemm.epilogues))
        source.constants(MMA_M=self.mma_m, STAGING_BYTES=self._staging_bytes(work, ring))
        source.define("template <int> struct NthProduct;")
        starts = accumulate((round_up(width, self.columns) for width in gemm.widths), initial=0)
        for number, (epilogue, start) in enumerate(zip(gemm.epilogues, starts, strict=False)):
            epilogue.define_product(source, number, start, self.mma_m, self.columns, ring)
        if self._cluster_size > 1:
            source.macro("CLUSTER_SIZE", str(self._cluster_size))
        blocks = schedule.tiles if self.cluster_splits > 1 else minimum(schedule.tiles, self._sms(target))
        return source.kernel("wgmma.cuh", blocks, 128 * (1 + self.consumers), shared_bytes)
