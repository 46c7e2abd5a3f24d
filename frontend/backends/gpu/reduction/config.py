"""Chooses how the threads of reduction.cuh share the work, by a model of what each way costs."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.target import REGISTERS_PER_SM, Target
from frontend.ir.layout import ceil_div, round_up
from frontend.ir.sizes import maximum

CANDIDATES = 12
THREADS, CLUSTERS, HALF_WAVES = (128, 256, 512), (1, 2, 4, 8), (1, 2, 8, 2**20)
LOOPED_ITEMS, STAGED_ITEMS, MAX_ITEMS, MAX_ELEMENTS = (1, 2, 4, 8, 16), (1, 2, 3, 4), 32, 72
COOPERATIVE_GROUPS, COOPERATIVE_ITEMS, COOPERATIVE_THREADS = (
    (1, 2, 4, 8),
    (2, 4),
    256,
)  # more threads only lengthen the merges
MAX_REGISTERS, MAX_RECOMPUTED = 240, 8
LINE_VECTORS, LONG_ROW_LINES = 8, 128


class Model(Coefficients, name="reduction"):
    """Fitted to the times of many candidates on Hopper. Latencies are in cycles."""

    MEMORY = 220.0
    CACHE = 370.0
    SHARED = 290.0
    BARRIER = 36.0
    CLUSTER_BARRIER = 2600.0
    SHUFFLE = 6.4
    START = 100.0
    SERIAL = 2.57  # between two instructions of one thread
    COOPERATIVE_SERIAL = 2.0  # likewise, in the long loops of a cooperative grid
    ISSUE_RATE = 128.0  # instructions of threads that an SM issues in a cycle
    SM_BYTES = 16.5  # that reach a block in a cycle while memory is busy
    NARROW_BYTES = 32.0  # a shorter segment of a warp's load takes as long
    # Costs in instructions:
    ACCESS = 6.45
    EDGE = 12.4
    MERGE = 0.58
    SETUP = 14.0
    # Costs relative to streaming the bytes once:
    REREAD = 1.3  # reading a row again that L2 may have evicted
    RESTAGING = 0.8  # reading again what a ring has dropped
    REFETCH = 0.02  # reading again from L2
    TAIL = 0.027  # the last wave's blocks do not end together
    SHORT_TILES = 0.13  # a persistent thread with one vector keeps too few loads in flight
    CLUSTERING = 0.0049  # for each block of a cluster
    LINE_BYTES = 3.1  # wasted for each contiguous segment that a warp reads
    SECTOR_BYTES = 10.6  # stores of shorter segments cost double
    STRIDED_BYTES = 20.0  # as LINE_BYTES, for segments that lie far apart
    L1_BYTES = 280e3
    L2_BYTES = 58e6
    FINISH_MICROSECONDS = 2.5
    COOPERATIVE_MICROSECONDS = 1.2  # a cooperative launch cannot overlap the tail of the kernel before it
    EXCHANGE_MICROSECONDS = 2.4
    SCRATCH_MICROSECONDS = 8.3e-5  # for each word of scratch that a block reads
    OVERLAP = 3.4  # the higher, the better memory, instructions and latencies hide each other


class RowProblem(NamedTuple):
    """The properties of a reduction on which the choice of a config depends. K is the reduced axis."""

    rows: int
    length: int
    longest: int  # the most that a named length may be
    are_rows_fixed: bool
    is_k_contiguous: bool  # otherwise the data are contiguous across the rows
    aligned_width: int  # the widest vector, in elements, at which every row starts aligned
    unaligned_width: int  # the widest vector if a sweep may start before its row; see unaligned.py
    streamed: tuple[int, ...]  # the element sizes of the full-size inputs
    cached: tuple[int, ...]  # the element sizes of the inputs that all rows share
    stageable: int  # bytes per element that cp.async can stage in shared memory
    stored: int  # bytes per element that are stored
    sweeps: int  # passes over a row
    instructions: int  # for each element
    recomputed: int  # those of them that later sweeps repeat, unless the row stays in registers
    row_instructions: int
    row_operands: int  # inputs with one value per row
    state_words: tuple[int, ...]  # the size of the partial result of each sweep that reduces
    column_words: int  # the size of the partial result of the reductions across rows
    may_split: bool

    @property
    def run_bytes(self) -> int:
        """The length of the contiguous side."""
        return (self.length if self.is_k_contiguous else self.rows) * min(self.streamed, default=4)

    def start_alignment(self, width: int) -> int:
        """The multiple of elements on which a sweep starts. Long rows can afford to start on a cache line."""
        if width <= self.aligned_width:
            return width
        return width * LINE_VECTORS if self.longest >= LONG_ROW_LINES * LINE_VECTORS * width else width

    def slack(self, width: int) -> int:
        """The most elements that a sweep covers before its row."""
        return max(0, self.start_alignment(width) - self.aligned_width)


class SharedMemory(NamedTuple):
    """Sizes in bytes, which reduction.cuh asserts against its layout."""

    buffer: int  # each of the two merge buffers; a power of two
    fixed: int  # both merge buffers, and the space for merging column reductions
    chunk: int  # each staged chunk


class RowConfig(NamedTuple):
    """One way to launch reduction.cuh. A row group is the threads that reduce one row together."""

    threads: int  # in a block
    row_threads: int  # of a row group, in each of its blocks
    row_blocks: int  # over which a row group extends
    width: int  # elements in a vector
    items: int  # vectors per thread in each chunk
    is_staged: bool = False  # rows stay in shared memory between sweeps
    splits: int = 1  # row groups that share a row's chunks, as in split-K
    block_groups: int = 0  # the grid has this many groups of `row_blocks` blocks
    is_cooperative: bool = False  # a row group's blocks merge through global memory, not as a cluster
    ring: int = 0  # if not 0, shared memory holds only so many staged chunks, and later sweeps read the others again

    @property
    def name(self) -> str:
        size = f"{self.row_threads}{f'x{self.row_blocks}' if self.row_blocks > 1 else ''} of {self.threads} threads"
        staging = ", partly staged" if self.ring else ", staged" * self.is_staged
        share = f"{self.items}x{self.width} each{staging}{', spread' * self.is_cooperative}"
        return f"{size}, {share}, {self.block_groups * self.row_blocks} blocks"

    @property
    def cluster(self) -> int:
        return 1 if self.is_cooperative else self.row_blocks

    def thread_rows(self, problem: RowProblem) -> int:
        return 1 if problem.is_k_contiguous else self.width

    def chunk(self, problem: RowProblem) -> int:
        return self.row_threads * self.row_blocks * self.items * self.width // self.thread_rows(problem)

    def is_unaligned(self, problem: RowProblem) -> bool:
        return self.width > problem.aligned_width

    def chunks(self, problem: RowProblem) -> int:
        return ceil_div(problem.length + problem.slack(self.width), self.chunk(problem))

    def most_chunks(self, problem: RowProblem) -> int:
        return ceil_div(problem.longest + problem.slack(self.width), self.chunk(problem))

    def tile_rows(self, problem: RowProblem) -> int:
        return self.threads // self.row_threads * self.thread_rows(problem)

    def tiles(self, problem: RowProblem) -> int:
        return ceil_div(problem.rows, self.tile_rows(problem))

    def is_resident(self, problem: RowProblem) -> bool:
        return self.most_chunks(problem) == 1

    def is_persistent(self, problem: RowProblem) -> bool:
        has_fixed_grid = self.is_cooperative or bool(problem.column_words)
        return self.block_groups < self.tiles(problem) if problem.are_rows_fixed else has_fixed_grid

    def launch(self, problem: RowProblem) -> tuple[int, int]:
        """The block groups and the tiles, for rows that may be named. Tiles past the last row do nothing."""
        tiles = self.tiles(problem)
        if self.is_cooperative:
            return self.block_groups, round_up(tiles, self.block_groups)
        if problem.column_words:
            return self.block_groups, maximum(tiles, self.block_groups)
        return tiles * self.splits, tiles

    def state_words(self, problem: RowProblem) -> int:
        """A bound on the words that a thread merges at once, with room for padding and a cluster's mbarrier."""
        return 2 * max(problem.state_words, default=0) * self.thread_rows(problem)

    def shared_memory(self, problem: RowProblem) -> SharedMemory:
        words = self.state_words(problem)
        cells = (
            self.threads * self.cluster // self._lanes(problem)
            if self.row_threads * self.cluster > self._lanes(problem)
            else 0
        )
        transposed = self.is_cooperative * self.thread_rows(problem) * self.threads
        buffer = 1 << max(3, (4 * max(words * cells, transposed) - 1).bit_length())
        elements = self.width * self.threads
        chunk = self.is_staged * problem.stageable * self.items * elements
        return SharedMemory(buffer, 2 * buffer + 8 * problem.column_words * elements, chunk)

    def shared_bytes(self, problem: RowProblem) -> int:
        memory = self.shared_memory(problem)
        return memory.fixed + memory.chunk * (self.ring or self.most_chunks(problem))

    def fitted(self, problem: RowProblem, target: Target) -> list["RowConfig"]:
        """This config, with a ring if shared memory is too small for its rows.

        Where later sweeps repeat arithmetic, its few warps are slower than a kernel for each sweep.
        """
        memory = self.shared_memory(problem)
        room = (target.shared_bytes - memory.fixed) // memory.chunk
        if room >= self.most_chunks(problem):
            return [self]
        return [self._replace(ring=room)] if room > 1 and problem.recomputed < MAX_RECOMPUTED else []

    def registers(self, problem: RowProblem) -> float:
        """An estimate of the registers per thread."""

        def words(sizes: tuple[int, ...]) -> float:
            return self.items * sum(max(1, size * self.width / 4) for size in sizes)

        held, floats = words(problem.streamed), self.items * self.width * len(problem.streamed)
        kept = 1.25 * max(held, floats) if self.is_resident(problem) and problem.sweeps > 1 else held
        state = self.state_words(problem) + self.thread_rows(problem) * problem.row_operands
        state += problem.column_words * self.items * self.width + 8 * self.is_unaligned(problem)
        return 32 + kept + bool(problem.column_words) * held + words(problem.cached) + state

    def blocks_by_registers(self, problem: RowProblem) -> int:
        registers = round_up(round(self.registers(problem)), 8)
        return REGISTERS_PER_SM // (self.threads * registers) if registers <= MAX_REGISTERS else 0

    def resident_blocks(self, problem: RowProblem, target: Target) -> int:
        return min(self.blocks_by_registers(problem), target.blocks_by_memory(self.shared_bytes(problem)))

    def microseconds(self, problem: RowProblem, target: Target, capacity: int) -> float:
        """`capacity` is the number of its blocks that the GPU holds at once."""
        model = target.costs.of(Model)
        blocks = self.block_groups * self.row_blocks
        waves, block_tiles = max(1, blocks / capacity), ceil_div(self.tiles(problem) * self.splits, self.block_groups)
        memory = (
            self._traffic(problem, min(blocks, capacity), target)
            * (1 + model.TAIL / waves)
            / target.bytes_per_microsecond
        )
        instructions, latency = self._tile_cost(problem, target)
        busy = (
            ceil_div(blocks, target.sms) * self.threads * (block_tiles * instructions + model.SETUP) / model.ISSUE_RATE
        )
        waiting = waves * (block_tiles * latency + model.START)
        if self.is_cooperative:  # A tile takes as long however few rows it has.
            memory *= self.tiles(problem) * self.tile_rows(problem) / problem.rows
            waiting = block_tiles * instructions * model.COOPERATIVE_SERIAL
        elif problem.column_words and self.items == 1:
            memory *= 1 + model.SHORT_TILES
        limits = memory, busy / target.megahertz, waiting / target.megahertz
        main = float(sum(limit**model.OVERLAP for limit in limits) ** (1 / model.OVERLAP))
        if self.is_cooperative:
            scratch_words = self.row_blocks * self.tile_rows(problem) * sum(problem.state_words)
            exchanging = len(problem.state_words) * model.EXCHANGE_MICROSECONDS
            exchanging += scratch_words * model.SCRATCH_MICROSECONDS
            main += model.COOPERATIVE_MICROSECONDS + block_tiles * exchanging

        partial_words = problem.column_words * self.block_groups * problem.length
        partial_words += sum(problem.state_words) * self.splits * problem.rows if self.splits > 1 else 0
        finishing = bool(partial_words) * model.FINISH_MICROSECONDS + 12 * partial_words / target.bytes_per_microsecond
        return (
            target.launch_microseconds * (1 + (self.is_unaligned(problem) and bool(problem.cached))) + main + finishing
        )

    def _tile_cost(self, problem: RowProblem, target: Target) -> tuple[float, float]:
        """A thread's instructions for one tile, and the tile's latency in cycles."""
        model = target.costs.of(Model)
        rounds, reads = ceil_div(self.chunks(problem), self.splits), 1 if self.is_resident(problem) else problem.sweeps
        lanes, warps = self._lanes(problem), self.row_threads * self.cluster // self._lanes(problem)
        steps = (lanes * min(lanes, warps)).bit_length() + max(1, warps // lanes) if lanes * warps > 1 else 0
        accesses = (reads + self.is_staged) * len(problem.streamed) + len(problem.cached) + bool(problem.stored)
        each = problem.instructions + self.is_cooperative * problem.recomputed  # more warps hide those
        instructions: float = rounds * self.items * (self.width * (each + accesses) + model.ACCESS * accesses)
        instructions += self.thread_rows(problem) * (
            steps * sum(problem.state_words) * model.MERGE + problem.row_instructions
        )
        instructions += self.is_unaligned(problem) * model.EDGE * (1 + sum(problem.state_words)) / warps

        barrier = model.CLUSTER_BARRIER if self.cluster > 1 else model.BARRIER if warps > 1 else 0
        working = len(problem.state_words) * (steps * model.SHUFFLE + barrier) + instructions * model.SERIAL
        working += (bool(problem.cached) * model.CACHE + self.is_staged * reads * model.SHARED) * rounds
        fetching = (1 if self.is_staged else reads * rounds) * model.MEMORY
        line = self._line_bytes(problem)
        sectors = max(1, model.NARROW_BYTES / line) if line < problem.run_bytes else 1
        fetching += self.threads * rounds * self.items * self.width * sum(problem.streamed) * sectors / model.SM_BYTES
        return instructions, max(working, fetching) if self.is_persistent(problem) else working + fetching

    def _traffic(self, problem: RowProblem, running_blocks: int, target: Target) -> float:
        """The cost of all memory accesses, as the bytes that would take as long to stream."""
        model = target.costs.of(Model)
        line, whole, streamed = self._line_bytes(problem), problem.run_bytes, sum(problem.streamed)
        waste = (line < whole and bool(problem.stored)) * min(1, model.SECTOR_BYTES / line) ** 3
        line *= self.items if problem.is_k_contiguous and not self.is_staged else 1  # L1 merges the loads of one chunk
        waste += (line < whole) * (model.LINE_BYTES if problem.is_k_contiguous else model.STRIDED_BYTES) / line
        # DRAM is read in 128-byte lines. The rest of a line is wasted unless other blocks read it at the same time.
        waste += self.is_cooperative * max(0, min(128, whole) / (line * self.block_groups) - 1)
        open_bytes = running_blocks * self.tile_rows(problem) * problem.length * streamed
        again = 0 if self.is_resident(problem) or self.is_staged else (problem.sweeps - 1) * streamed
        shared_bytes = sum(problem.cached) * problem.length * (self.width if self.is_unaligned(problem) else 1)
        extra = again * model.REREAD * min(1, open_bytes / model.L2_BYTES)
        extra += (again + sum(problem.cached) * min(1, shared_bytes / model.L1_BYTES)) * model.REFETCH
        if self.ring:
            extra += (problem.sweeps - 1) * streamed * max(0, 1 - self.ring / self.chunks(problem)) * model.RESTAGING
        slowdown = 1 + waste + model.CLUSTERING * (self.cluster - 1)
        return (streamed + problem.stored + extra) * problem.rows * problem.length * slowdown

    def _line_bytes(self, problem: RowProblem) -> int:
        """The adjacent bytes that a warp's load may take."""
        lanes = self.row_threads if problem.is_k_contiguous else self.threads // self.row_threads
        return min(32, lanes) * self.width * min(problem.streamed, default=4)

    def _lanes(self, problem: RowProblem) -> int:
        """How many threads of a row group are in one warp."""
        return (
            min(32, self.row_threads)
            if problem.is_k_contiguous
            else min(self.row_threads, max(1, 32 * self.row_threads // self.threads))
        )


@lru_cache(maxsize=1024)
def ranked_configs(problem: RowProblem, target: Target) -> list[tuple[float, RowConfig]]:
    return all_configs(problem, target)[:CANDIDATES]


def all_configs(problem: RowProblem, target: Target) -> list[tuple[float, RowConfig]]:
    waves = _waves(problem._replace(rows=0), target)
    configs = {config: wave for shape, wave in waves.items() for config in _grids(shape, problem, wave)}
    return sorted((config.microseconds(problem, target, wave), config) for config, wave in configs.items())


@lru_cache(maxsize=256)
def _waves(problem: RowProblem, target: Target) -> dict[RowConfig, int]:
    """The shapes that fit, each with the blocks that the GPU holds at once. All numbers of rows share them."""
    waves = {shape: target.sms * shape.resident_blocks(problem, target) for shape in _shapes(problem, target)}
    return {shape: wave for shape, wave in waves.items() if wave}


def _shapes(problem: RowProblem, target: Target) -> Iterator[RowConfig]:
    for width in (
        {problem.aligned_width, problem.unaligned_width} if problem.is_k_contiguous else {problem.aligned_width, 1}
    ):
        steps = ceil_div(problem.longest + problem.slack(width), width) if problem.is_k_contiguous else problem.longest
        may_stage = (
            problem.stageable and width == problem.unaligned_width and problem.sweeps > 1 and not problem.column_words
        )
        for threads in THREADS:
            for row_threads in (2**n for n in range(threads.bit_length()) if 2**n < 2 * steps):
                has_clusters = problem.is_k_contiguous and row_threads == threads and target.max_cluster_size > 1
                for cluster in CLUSTERS if has_clusters else (1,):
                    whole, config = (
                        ceil_div(steps, row_threads * cluster),
                        RowConfig(threads, row_threads, cluster, width, 0),
                    )
                    if whole <= min(MAX_ITEMS, MAX_ELEMENTS // width) and (cluster == 1 or whole > 1):
                        yield config._replace(items=whole)
                    if may_stage:
                        yield from (config._replace(items=n, is_staged=True) for n in STAGED_ITEMS if n < whole)
                for block_groups, items in (
                    product(COOPERATIVE_GROUPS, COOPERATIVE_ITEMS)
                    if may_stage and threads == COOPERATIVE_THREADS
                    else ()
                ):
                    blocks = target.sms // block_groups
                    if (
                        blocks > 1
                        and items * row_threads * blocks < steps
                        and (problem.is_k_contiguous or row_threads >= width)
                    ):
                        spread = RowConfig(threads, row_threads, blocks, width, items, True, 1, block_groups, True)
                        yield from spread.fitted(problem, target)
                for items in LOOPED_ITEMS if not problem.column_words else ():
                    if items * row_threads < steps and items * width <= MAX_ELEMENTS:
                        yield RowConfig(threads, row_threads, 1, width, items)


def _grids(config: RowConfig, problem: RowProblem, wave: int) -> Iterator[RowConfig]:
    """Completes a config with each grid size worth trying. The GPU holds a `wave` of its blocks at once.

    Short-lived blocks keep memory busier than persistent ones, so blocks are persistent only for column reductions
    and in cooperative grids.
    """
    tiles, chunks = config.tiles(problem), config.chunks(problem)
    if config.is_cooperative:
        # Each merge synchronizes the whole grid, so all blocks must have the same number of tiles.
        yield from [config] if tiles % config.block_groups == 0 else []
    elif not problem.column_words:
        splits = {min(chunks, max(1, n * wave // (2 * tiles))) for n in HALF_WAVES} if problem.may_split else set()
        yield from (config._replace(splits=splits, block_groups=tiles * splits) for splits in {1, *splits})
    elif problem.is_k_contiguous:
        # Clusters cannot use every SM, as GPCs differ in their numbers of SMs.
        wave = max(1, wave // config.row_blocks * (10 - (config.row_blocks > 2)) // 10)
        block_groups = ceil_div(tiles, ceil_div(tiles, wave))
        # A single partial result would leave the finishing kernel nothing to reduce.
        yield from [config._replace(block_groups=block_groups)] if block_groups > 1 else []
