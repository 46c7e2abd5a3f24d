"""Chooses how the threads of kernels/rows.cuh share the work, by a model of what each way costs."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ...layout import ceil_div, round_up
from ..target import Target
from .threads import LAUNCH_MICROSECONDS, soft_maximum

CANDIDATES = 12
THREADS, CLUSTERS, HALF_WAVES = (128, 256, 512, 1024), (1, 2, 4, 8), (1, 2, 8, 2**20)
LOOPED_ITEMS, STAGED_ITEMS, MAX_ITEMS, MAX_ELEMENTS = (1, 2, 4, 8, 16), (1, 2, 4), 32, 72
REGISTERS_PER_SM, MAX_REGISTERS = 65536, 240
RESERVED_BYTES = 1024  # of shared memory, for each block


class Model:
    """Fitted to the times of all candidates on Hopper. Latencies are in cycles."""

    MEMORY = 1300.0
    CACHE = 300.0
    BARRIER = 150.0
    CLUSTER_BARRIER = 700.0
    SHUFFLE = 30.0
    START = 400.0
    ISSUE_RATE = 100.0  # instructions of threads that an SM issues in a cycle
    ACCESS = 5.0  # instructions, as are the next four
    SKEW = 20.0
    EDGE = 8.0
    MERGE = 4.0
    SETUP = 40.0
    REREAD = 0.7  # what reading a row again costs, next to the first time
    LINE_BYTES = 24.0  # are wasted with each stretch of memory that a warp reads


class Load(NamedTuple):
    """All that the choice depends on."""

    rows: int
    depth: int
    is_deep: bool  # the data are contiguous along the depth
    widest: int  # vector
    widest_shifted: int  # and if sweeps start before their rows
    streamed: tuple[int, ...]  # the element sizes of the full-size inputs
    cached: tuple[int, ...]  # and of those that all rows share
    stageable: int  # bytes for each element
    stored: int  # likewise
    sweeps: int
    instructions: int  # for each element
    row_instructions: int
    row_operands: int
    total_words: tuple[int, ...]  # for each merge
    across_words: int
    may_split: bool

    def span(self, width: int) -> int:
        """The depth that a sweep with such vectors may have to cover."""
        return self.depth + max(0, width - self.widest)


class Team(NamedTuple):
    threads: int  # in a block
    members: int  # of a team, in a block
    cluster: int
    width: int
    items: int  # vectors that a thread has of each chunk
    is_staged: bool = False
    parts: int = 1  # teams that share a row's depth
    clusters: int = 0  # in the grid

    @property
    def name(self) -> str:
        size = f"{self.members}{f'x{self.cluster}' if self.cluster > 1 else ''} of {self.threads} threads"
        share = f"{self.items}x{self.width} each{', staged' * self.is_staged}"
        return f"{size}, {share}, {self.clusters * self.cluster} blocks"

    def own(self, load: Load) -> int:
        return 1 if load.is_deep else self.width

    def chunk(self, load: Load) -> int:
        return self.members * self.cluster * self.items * self.width // self.own(load)

    def is_shifted(self, load: Load) -> bool:
        return self.width > load.widest

    def chunks(self, load: Load) -> int:
        return ceil_div(load.span(self.width), self.chunk(load))

    def tiles(self, load: Load) -> int:
        return ceil_div(load.rows, self.threads // self.members * self.own(load))

    def is_resident(self, load: Load) -> bool:
        return self.chunks(load) == 1

    def is_persistent(self, load: Load) -> bool:
        return self.clusters < self.tiles(load)

    def shared_bytes(self, load: Load) -> tuple[int, int]:
        """Of one buffer for merging, which is a power of two, and of everything. Structs may be padded to 8 bytes."""
        words = 2 * max(load.total_words, default=0) * self.own(load)
        cells = self.threads // self._lanes(load) if self.members * self.cluster > self._lanes(load) else 0
        buffer = 1 << max(3, (4 * words * cells - 1).bit_length())
        per_element = 8 * load.across_words + self.is_staged * load.stageable * self.chunks(load) * self.items
        return buffer, 2 * buffer + per_element * self.width * self.threads

    def registers(self, load: Load) -> float:
        """For a thread, roughly."""

        def words(sizes: tuple[int, ...]) -> float:
            return self.items * sum(max(1, size * self.width / 4) for size in sizes)

        held, floats = words(load.streamed), self.items * self.width * len(load.streamed)
        kept = 1.25 * max(held, floats) if self.is_resident(load) and load.sweeps > 1 else held
        state = self.own(load) * (2 * max(load.total_words, default=0) + load.row_operands)
        state += load.across_words * self.items * self.width + 8 * self.is_shifted(load)
        return 32 + kept + bool(load.across_words) * held + words(load.cached) + state

    def blocks_by_registers(self, load: Load) -> int:
        registers = round_up(round(self.registers(load)), 8)
        return REGISTERS_PER_SM // (self.threads * registers) if registers <= MAX_REGISTERS else 0

    def resident_blocks(self, load: Load, target: Target) -> int:
        by_memory = (target.shared_bytes + RESERVED_BYTES) // (self.shared_bytes(load)[1] + RESERVED_BYTES)
        return min(self.blocks_by_registers(load), by_memory)

    def microseconds(self, load: Load, target: Target) -> float:
        is_resident, is_persistent = self.is_resident(load), self.is_persistent(load)
        rounds = ceil_div(self.chunks(load), self.parts)
        turns, blocks = ceil_div(self.tiles(load) * self.parts, self.clusters), self.clusters * self.cluster
        reads = 1 if is_resident or self.is_staged else load.sweeps

        neighbours = min(32, self.members if load.is_deep else self.threads // self.members)
        line = neighbours * self.width * min(load.streamed, default=4)
        is_whole = line >= (load.depth if load.is_deep else load.rows) * min(load.streamed, default=4)
        traffic = (sum(load.streamed) * (1 + Model.REREAD * (reads - 1)) + load.stored) * load.rows * load.depth
        memory = traffic * (1 if is_whole else 1 + (Model.LINE_BYTES / line) ** 2) / target.bytes_per_microsecond

        lanes, warps = self._lanes(load), self.members * self.cluster // self._lanes(load)
        steps = (lanes * min(lanes, warps)).bit_length() + max(1, warps // lanes) if lanes * warps > 1 else 0
        accesses = reads * len(load.streamed) + len(load.cached) + bool(load.stored)
        per_item = self.width * (load.instructions + accesses) + Model.ACCESS * accesses
        per_item += self.is_shifted(load) * (Model.SKEW * len(load.cached) + Model.EDGE * load.sweeps)
        merging = self.own(load) * (steps * sum(load.total_words) * Model.MERGE + load.row_instructions)
        issued = turns * (rounds * self.items * per_item + merging) + Model.SETUP
        busy = ceil_div(blocks, target.sms) * self.threads * issued / Model.ISSUE_RATE

        barrier = Model.CLUSTER_BARRIER if self.cluster > 1 else Model.BARRIER if warps > 1 else 0
        waits = len(load.total_words) * (steps * Model.SHUFFLE + barrier) + bool(load.cached) * rounds * Model.CACHE
        fetching = (1 if self.is_staged else reads * rounds) * Model.MEMORY
        turn = max(waits + issued / turns, fetching) if is_persistent else waits + issued + fetching
        waves = max(1, blocks / (target.sms * self.resident_blocks(load, target)))
        waiting = waves * (turns * turn + Model.START)

        partial_words = load.across_words * self.clusters * load.depth
        partial_words += sum(load.total_words) * self.parts * load.rows if self.parts > 1 else 0
        finishing = 2.5 + 12 * partial_words / target.bytes_per_microsecond if partial_words else 0
        return LAUNCH_MICROSECONDS + soft_maximum(memory, soft_maximum(busy, waiting) / target.megahertz) + finishing

    def _lanes(self, load: Load) -> int:
        """The members in one warp."""
        return min(32, self.members) if load.is_deep else min(self.members, max(1, 32 * self.members // self.threads))


@lru_cache(maxsize=1024)
def ranked_teams(load: Load, target: Target) -> list[tuple[float, Team]]:
    teams = dict.fromkeys(team for shape in _shapes(load, target) for team in _grids(shape, load, target))
    return sorted((team.microseconds(load, target), team) for team in teams)[:CANDIDATES]


def _shapes(load: Load, target: Target) -> Iterator[Team]:
    for width in {load.widest, load.widest_shifted} if load.is_deep else {load.widest, 1}:
        steps = ceil_div(load.span(width), width) if load.is_deep else load.depth
        may_stage = load.stageable and width == load.widest_shifted and load.sweeps > 1 and not load.across_words
        for threads in THREADS:
            for members in (2**n for n in range(threads.bit_length()) if 2**n < 2 * steps):
                has_clusters = load.is_deep and members == threads and target.architecture >= 90
                for cluster in CLUSTERS if has_clusters else (1,):
                    whole, team = ceil_div(steps, members * cluster), Team(threads, members, cluster, width, 0)
                    if whole <= min(MAX_ITEMS, MAX_ELEMENTS // width) and (cluster == 1 or whole > 1):
                        yield team._replace(items=whole)
                    if may_stage:
                        yield from (team._replace(items=n, is_staged=True) for n in STAGED_ITEMS if n < whole)
                for items in LOOPED_ITEMS if not load.across_words else ():
                    if items * members < steps and items * width <= MAX_ELEMENTS:
                        yield Team(threads, members, 1, width, items)


def _grids(team: Team, load: Load, target: Target) -> Iterator[Team]:
    """Blocks that come and go keep memory busier than persistent ones, so only sums across the rows get those."""
    tiles, chunks, wave = team.tiles(load), team.chunks(load), target.sms * team.resident_blocks(load, target)
    if wave and not load.across_words:
        splits = {min(chunks, max(1, n * wave // (2 * tiles))) for n in HALF_WAVES} if load.may_split else set()
        yield from (team._replace(parts=parts, clusters=tiles * parts) for parts in {1, *splits})
    elif wave and load.is_deep:
        # Clusters cannot use every SM, as those come in groups of uneven sizes.
        wave = max(1, wave // team.cluster * (10 - (team.cluster > 2)) // 10)
        counts = {ceil_div(tiles, ceil_div(tiles, n * wave)) for n in (1, 2, 4)}
        # One part would leave the next kernel nothing to merge.
        yield from (team._replace(clusters=clusters) for clusters in counts if clusters > 1)
