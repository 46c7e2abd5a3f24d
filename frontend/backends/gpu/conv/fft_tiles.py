"""How FFT convolution cuts images into tiles, and a tile's transform into passes; see fft.cuh."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby, product
from math import log2, prod
from typing import NamedTuple

from frontend.backends.algorithms.fft import Correlation
from frontend.backends.gpu.arch.target import REGISTERS_PER_SM, Target
from frontend.ir.layout import Dims, ceil_div, round_up
from frontend.ir.sizes import is_fixed, typical

WARP, MAX_THREADS = 32, 512
LEAST_REGISTERS, SPARE_REGISTERS = 80, 24  # of a thread; the latter beside a butterfly's points
SIZES = sorted(odd << shift for odd in (1, 3, 5, 7, 9) for shift in range(1, 16) if odd << shift >= 4)


class Cut(NamedTuple):
    """A tile along one axis: its size, and how many outputs and taps one transform of that size serves."""

    size: int
    outputs: int
    taps: int


class Span(NamedTuple):
    """A correlation along one axis."""

    outputs: int
    taps: int
    length: int  # of the signal
    shift: int  # where the first window starts in it

    @property
    def whole_size(self) -> int:
        """The least size that serves all outputs at once. The padding after the signal may wrap onto that before it."""
        reach = self.outputs + self.taps - 1
        if not is_fixed(*self):
            return typical(self.outputs) + typical(self.taps) - 1
        return min(reach, max(self.length - self.shift, reach + self.shift, self.outputs, self.taps))

    def pieces(self, cut: Cut) -> int:
        return ceil_div(typical(self.outputs), cut.outputs) * ceil_div(typical(self.taps), cut.taps)

    def cuts(self) -> list[Cut]:
        """The whole axis; or else all the taps and some outputs (overlap-save), or the reverse."""
        if is_fixed(self.outputs, self.taps) and self.outputs == self.taps == 1:
            return [Cut(1, 1, 1)]
        whole = [size for size in SIZES if size >= self.whole_size][:2]
        found = [Cut(size, self.outputs, self.taps) for size in whole if is_fixed(*self)]
        if fixed := [extent for extent in (self.taps, self.outputs) if is_fixed(extent)]:
            kept = min(fixed)
            most = min(32 * kept, self.whole_size - 1 if found else max(whole, default=SIZES[-1]))
            parts = [Cut(size, size - kept + 1, kept) for size in SIZES if 1.1 * kept < size <= most]
            if kept != fixed[0] or not is_fixed(self.taps):
                parts = [Cut(size, taps, outputs) for size, outputs, taps in parts]
            octaves = groupby(parts, lambda cut: (cut.size - 1).bit_length())
            found += [min(cuts, key=lambda cut: self.pieces(cut) * cut.size) for _, cuts in octaves]
        return found

    def halves(self) -> list[Cut]:
        """Some outputs and as many taps, for when neither fit a tile."""
        sizes = (4 << shift for shift in range(14))
        return [Cut(size, size // 2, size // 2) for size in sizes if size <= 4 * self.whole_size]


Tile = tuple[Cut, ...]


def spans(it: Correlation, signal: Dims) -> tuple[Span, ...]:
    shifts = (index.offset for index in it.signal_at([0] * len(it.taps))[2:])
    return tuple(map(Span, (o.extent for o in it.outputs), (t.extent for t in it.taps), signal[2:], shifts))


def points_of(tile: Tile) -> int:
    """The complex numbers in a tile's spectrum."""
    return prod(cut.size for cut in tile) // 2


def tiles(axes: tuple[Span, ...], most_points: int) -> list[Tile]:
    """The tiles that fit, those with the least arithmetic first."""

    def fitting(options: list[list[Cut]]) -> list[Tile]:
        return [tile for tile in product(*options) if points_of(tile) <= most_points]

    def work(tile: Tile) -> float:
        return prod(map(Span.pieces, axes, tile)) * points_of(tile) * (log2(points_of(tile)) + 8)

    options = [axis.cuts() for axis in axes]
    found = fitting(options) or fitting([cuts + axis.halves() for cuts, axis in zip(options, axes, strict=True)])
    return sorted(found, key=work)


@cache
def radices(length: int, largest: int) -> Dims:
    """The fewest and most even factors of a length. An odd one comes last, where it needs no padding."""

    def factorings(rest: int, most: int) -> Iterator[Dims]:
        if rest == 1:
            yield ()
        for radix in range(min(rest, most), 1, -1):
            if rest % radix == 0:
                yield from ((radix, *others) for others in factorings(rest // radix, radix))

    best = min(factorings(length, largest), key=lambda factors: (len(factors), factors))
    return tuple(sorted(best, key=lambda radix: radix % 2))


@dataclass(frozen=True)
class Block:
    """What a thread block transforms at once, and how."""

    tile: Tile
    radix: int  # the largest that is allowed
    planes: int
    point_bytes: int

    @property
    def name(self) -> str:
        planes = f"{self.planes} tiles of " if self.planes > 1 else "tiles of "
        return f"{planes}{'x'.join(map(str, self.sizes))}, radix {max(self.passes)}"

    @property
    def sizes(self) -> Dims:
        return tuple(cut.size for cut in self.tile if cut.size > 1)

    @property
    def points(self) -> int:
        return points_of(self.tile)

    @cached_property
    def axes(self) -> list[Dims]:
        """The radices along each axis."""
        folded, *others = self.sizes
        return [radices(length, self.radix) for length in (folded // 2, *others)]

    @cached_property
    def passes(self) -> Dims:
        return tuple(radix for axis in self.axes for radix in axis)

    @property
    def shared_bytes(self) -> int:
        points, last = self.planes * self.points, self.passes[-1]
        return (points + (0 if last % 2 else points // last)) * self.point_bytes

    @property
    def registers(self) -> int:
        return round_up(max(LEAST_REGISTERS, 2 * max(self.passes) + SPARE_REGISTERS) * self.point_bytes // 8, 8)

    def threads(self, target: Target) -> int:
        """Enough for one butterfly each of the largest radix; or else a part of that, so that more blocks fit an SM."""
        butterflies = self.planes * self.points // max(self.passes)
        room = REGISTERS_PER_SM // self.registers // min(2, target.blocks_by_memory(self.shared_bytes))
        rounds = ceil_div(butterflies, min(MAX_THREADS, room // 128 * 128))
        return round_up(ceil_div(butterflies, rounds), WARP)

    def resident(self, target: Target) -> int:
        """How many blocks an SM holds."""
        warps = 4 * (REGISTERS_PER_SM // (4 * WARP * self.registers))  # each of an SM's four partitions has its own
        return min(warps * WARP // self.threads(target), target.blocks_by_memory(self.shared_bytes), 16)


def blocks(tile: Tile, point_bytes: int, target: Target) -> list[Block]:
    found: dict[tuple[Dims, int], Block] = {}
    for radix in (16, 36) if point_bytes == 8 else (16,):
        single = Block(tile, radix, 1, point_bytes)
        least = ceil_div(2 * WARP * max(single.passes), single.points)
        for planes in (least, 2 * least, 4 * least):
            block = Block(tile, radix, planes, point_bytes)
            if target.blocks_by_memory(block.shared_bytes) >= (1 if planes == least else 2):
                found.setdefault((block.passes, planes), block)
    return list(found.values())
