"""FFT convolution on the CUDA cores: the transforms of fft.cuh, and between them the products of fft_product.cuh."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from math import log2, prod
from operator import mul

from frontend.backends.algorithms.fft import NOTES, Correlation, Indices, checked_correlation
from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import SECTOR_BYTES, memory_microseconds, soft_maximum
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.expressions import instructions
from frontend.backends.gpu.codegen.fused import define_epilogue
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.elementwise import kernel as elementwise
from frontend.backends.gpu.gemm.operand_layouts import repack
from frontend.backends.gpu.kernel import Kernel
from frontend.ir import Node, Role, Value
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div, round_up
from frontend.ir.loops import Affine, Loop, LoopKind, Loops, Nest, Side, Walk, affine, axis_loops, count, flat
from frontend.ir.sizes import is_fixed, typical
from frontend.ops.nested import remap, temporary
from frontend.planner.candidate import Candidate

from .fft_tiles import WARP, Block, blocks, spans, tiles

NAME = "fft"
TILES_OFFERED = 3
PRODUCT_THREADS = 128


class Model(Coefficients, name="fft"):
    """In cycles. These are estimates, checked against the times of some candidates on Hopper."""

    INSTRUCTION = 1.2 / 128  # that an SM spends on one thread's instruction
    SERIAL = 2.0  # that a warp spends on one
    LATENCY = 1500.0  # of a round of loads
    CELL = 3.0  # instructions to load or store one cell of a tile, for each axis
    L2_BYTE = 1 / 32  # that an SM spends on a byte of a spectrum
    PRODUCT = 8.0 / 128  # that an SM spends on a complex multiply-add of the product kernel
    DOUBLE = 2.5  # how much slower DOUBLE is


class Route(Enum):
    FUSED = "fused"  # one kernel transforms a tile, multiplies it by one spectrum, and transforms it back
    SPECTRA_STORED = "spectra stored"  # the inverse transform's kernel sums the products
    PRODUCTS_STORED = "products stored"  # a kernel of its own does


def candidates(group: Group, target: Target) -> list[Candidate]:
    assert group.anchor
    it = checked_correlation(group.anchor)
    before, group, after = _with_planes_together(group, target)
    assert group.anchor
    point_bytes, found = 2 * TYPES[group.anchor.arithmetic].size, []
    axes = spans(it, group.anchor.inputs[it.signal].dims)
    for tile in tiles(axes, target.shared_bytes * 3 // 4 // point_bytes)[:TILES_OFFERED]:
        for block in blocks(tile, point_bytes, target):
            tiling = Tiling(group, it, block, target)
            found += [tiling.candidate(route).between(before, after) for route in tiling.routes]
    return found


def _with_planes_together(group: Group, target: Target) -> tuple[list[Candidate], Group, list[Candidate]]:
    """A thread block works on few channels, so images with the channels last are transposed before and after it."""
    assert group.anchor
    before, inputs, (result,) = list[Candidate](), list(group.anchor.inputs), group.anchor.outputs
    for number, value in enumerate(inputs):
        if _is_interleaved(value):
            copy, inputs[number] = repack(value, len(value.dims) - 1, target, TYPES[value.dtype].size)
            before.append(copy)
    anchor = replace(group.anchor, inputs=tuple(inputs))
    if not any(map(_is_interleaved, (*group.loads, *group.stores))):
        return before, replace(group, anchor=anchor), []
    planes, loops = temporary(result.dims, result.dtype), axis_loops(result.dims)
    last = replace(group, anchor=remap("repack", planes, result, Nest.of([loops], loops, column=loops)))
    return before, Group.of(replace(anchor, outputs=(planes,))), [elementwise.moved(last, target)]


def _is_interleaved(value: Value) -> bool:
    """Whether neighbouring pixels lie so far apart that most of each sector would be wasted."""
    strides = [typical(s) for dim, s in zip(value.dims[2:], value.strides[2:], strict=True) if typical(dim) > 1]
    is_last_spread = bool(strides) and typical(value.dims[-1]) > 1
    return is_last_spread and min(strides) * TYPES[value.dtype].size >= SECTOR_BYTES // 2


@dataclass(frozen=True)
class Tiling:
    """Output tile i gets the signal's tile i + j, correlated with the pattern's tile j, for each j."""

    group: Group
    it: Correlation
    block: Block
    target: Target

    @property
    def routes(self) -> list[Route]:
        terms = count(self._summed)
        if is_fixed(terms) and terms == 1:
            return [Route.FUSED, *([Route.SPECTRA_STORED] if typical(self.it.column.extent) > 1 else [])]
        return [Route.SPECTRA_STORED, Route.PRODUCTS_STORED]

    def candidate(self, route: Route) -> Candidate:
        return Candidate(
            (NAME,), self.block, self._microseconds(route), lambda _: self._kernels(route), NOTES, (route,)
        )

    @property
    def _anchor(self) -> Node:
        assert self.group.anchor
        return self.group.anchor

    @property
    def _signal(self) -> Value:
        return self._anchor.inputs[self.it.signal]

    @property
    def _pattern(self) -> Value:
        return self._anchor.inputs[1 - self.it.signal]

    @cached_property
    def _output_tiles(self) -> Loops:
        pairs = zip(self.it.outputs, self.block.tile, strict=True)
        return axis_loops([ceil_div(loop.extent, cut.outputs) for loop, cut in pairs], "output_tile")

    @cached_property
    def _pattern_tiles(self) -> Loops:
        pairs = zip(self.it.taps, self.block.tile, strict=True)
        return axis_loops([ceil_div(loop.extent, cut.taps) for loop, cut in pairs], "pattern_tile")

    @cached_property
    def _signal_tiles(self) -> Loops:
        pairs = zip(self._output_tiles, self._pattern_tiles, strict=True)
        return axis_loops([i.extent + j.extent - 1 for i, j in pairs], "signal_tile")

    # The planes of each kernel. Those that use one spectrum of the pattern are adjacent, so that L2 serves it.

    @property
    def _signal_planes(self) -> Loops:
        return self.it.group, self.it.k, self.it.row, *self._signal_tiles

    @property
    def _pattern_planes(self) -> Loops:
        return self.it.group, self.it.k, self.it.column, *self._pattern_tiles

    @property
    def _result_planes(self) -> Loops:
        return self.it.group, self.it.column, self.it.row, *self._output_tiles

    @property
    def _summed(self) -> Loops:
        return self.it.k, *self._pattern_tiles

    def _microseconds(self, route: Route) -> float:
        signals, patterns, results, terms = (
            prod(typical(loop.extent) for loop in loops)
            for loops in (self._signal_planes, self._pattern_planes, self._result_planes, self._summed)
        )
        cell = self.target.costs.of(Model).CELL * len(self.block.sizes)
        finishing, stores = cell + instructions(self.group.epilogue), [*self.group.loads, *self.group.stores]

        def spectra(value: Value, planes: int) -> float:
            return 0 if value.role is Role.CONSTANT else self._transforms(planes, 1, cell, 1, [value], planes)

        total = spectra(self._pattern, patterns)
        if route is Route.FUSED:
            return total + self._transforms(results, 2, cell + finishing, 1, [self._signal, *stores], patterns)
        total += spectra(self._signal, signals)
        if route is Route.SPECTRA_STORED:
            return total + self._transforms(results, 1, finishing, 2 * terms, stores, signals + patterns)
        total += self._products(results * terms, signals + patterns + results)
        return total + self._transforms(results, 1, finishing, 1, stores, results)

    def _transforms(
        self, planes: int, directions: int, per_cell: float, accesses: int, tensors: Sequence[Value], stored: int
    ) -> float:
        """One kernel's time. It accesses so many spectra for each plane, of which `stored` are distinct in all."""
        model = self.target.costs.of(Model)
        block, target = self.block, self.target
        per_point = [
            directions * (2.4 * log2(radix) + 2 + (8 + 60 / radix) * (number + 1 < len(axis)))
            for axis in block.axes
            for number, radix in enumerate(axis)
        ]
        per_point[0] += 4 * directions + 2 * per_cell
        per_point[-1] += 3 * accesses
        points, threads, count = block.planes * block.points, block.threads(target), ceil_div(planes, block.planes)
        rounds = [ceil_div(points // radix, threads) for radix in block.passes]
        serial = sum(each * radix * times for each, radix, times in zip(per_point, block.passes, rounds, strict=True))
        alone = serial * model.SERIAL * self._slowdown + model.LATENCY * (rounds[0] + rounds[-1] * (1 + accesses // 2))
        lanes = (round_up(points // radix, WARP) * radix for radix in block.passes)  # with those that idle
        issued = sum(map(mul, per_point, lanes)) * model.INSTRUCTION * self._slowdown
        busy = soft_maximum(issued, points * accesses * block.point_bytes * model.L2_BYTE)
        cycles = soft_maximum(
            ceil_div(count, target.sms) * busy, ceil_div(count, target.sms * block.resident(target)) * alone
        )
        memory = memory_microseconds(tensors, target) + self._streamed(stored)
        return target.launch_microseconds + soft_maximum(cycles / target.megahertz, memory)

    def _products(self, products: int, stored: int) -> float:
        model = self.target.costs.of(Model)
        (rows, columns), block, target = self._product_tile, self.block, self.target
        loaded = (1 / rows + 1 / columns) * block.point_bytes * model.L2_BYTE / 2
        busy = products * block.points * soft_maximum(model.PRODUCT * self._slowdown, loaded) / target.sms
        alone = typical(count(self._summed)) * model.LATENCY / 8
        cycles = soft_maximum(busy, alone)
        return target.launch_microseconds + soft_maximum(cycles / target.megahertz, self._streamed(stored))

    def _streamed(self, spectra: int) -> float:
        return spectra * self.block.points * self.block.point_bytes / self.target.bytes_per_microsecond

    @property
    def _slowdown(self) -> float:
        return self.target.costs.of(Model).DOUBLE if self.block.point_bytes > 8 else 1

    @property
    def _product_tile(self) -> tuple[int, int]:
        rows, columns = typical(count([self.it.row, *self._output_tiles])), typical(self.it.column.extent)
        return min(rows, 64 // self.block.point_bytes), min(columns, 4)

    def _kernels(self, route: Route) -> list[Kernel]:
        it, tile = self.it, self.block.tile
        sizes, taps = axis_loops([cut.size for cut in tile], "cell", LoopKind.FIXED), self._cells("taps")
        steps = [
            cut.taps if is_fixed(tiles.extent) and tiles.extent == 1 else cut.outputs
            for cut, tiles in zip(tile, self._output_tiles, strict=True)
        ]
        pattern_at = it.pattern_at(_tiled(self._pattern_tiles, [cut.taps for cut in tile], taps))
        first, patterns = self._forward(self._pattern, self._pattern_planes, taps, pattern_at, is_scaled=True)
        factors = {"B": (patterns, flat(self._pattern_planes))}
        if route is Route.FUSED:
            walk = self._walk(self._result_planes, sizes, it.signal_at(_tiled(self._output_tiles, steps, sizes)))
            return [first, self._inverse(factors, Access(self._signal, walk))]
        signal_at = it.signal_at(_tiled(self._signal_tiles, steps, sizes))
        second, signals = self._forward(self._signal, self._signal_planes, sizes, signal_at, is_scaled=False)
        sums = (i * 1 + j for i, j in zip(self._output_tiles, self._pattern_tiles, strict=True))
        factors["A"] = signals, flat(self._signal_planes).substitute(dict(zip(self._signal_tiles, sums, strict=True)))
        if route is Route.SPECTRA_STORED:
            return [first, second, self._inverse(factors)]
        third, products = self._product(factors)
        return [first, second, third, self._inverse({"A": (products, flat(self._result_planes))})]

    def _forward(
        self, value: Value, planes: Loops, cells: Loops, indices: Indices, is_scaled: bool
    ) -> tuple[Kernel, Value]:
        source, spectra = self._source("fft", planes, cells), self._spectra(planes, value)
        source.macro("IS_FORWARD", "1")
        source.macro("IS_INVERSE", "0")
        source.constants(IS_SCALED=is_scaled)
        Access(value, self._walk(planes, cells, indices)).define_input(source, "Tile", Side.COLUMN, 1)
        pointer, walk = source.pointer("spectrum", spectra, is_written=True), self._spectrum_walk(planes, flat(planes))
        Access(spectra, walk).define(source, "Spectrum", Side.COLUMN, 2, pointer)
        return self._launch(source, planes), spectra

    def _inverse(self, factors: dict[str, tuple[Value, Affine]], tile: Access | None = None) -> Kernel:
        it, planes, cells = self.it, self._result_planes, self._cells("outputs")
        source = self._source(f"{it.op.label}_fft", planes, cells)
        source.macro("IS_INVERSE", "1")
        source.macro("HAS_FACTOR", str(int("B" in factors)))
        source.size("k", self._summed)
        source.macro("IS_FORWARD", str(int(tile is not None)))
        if tile:
            tile.define_input(source, "Tile", Side.COLUMN, 1)
        for name, (spectra, plane) in factors.items():
            Access(spectra, self._spectrum_walk(planes, plane)).define_input(source, name, Side.COLUMN, 2)
        outputs = _tiled(self._output_tiles, [cut.outputs for cut in self.block.tile], cells)
        terms, places = it.op.nest.sides[Side.K], dict(zip(it.outputs, outputs, strict=True))
        operands = [[index.substitute(places) for index in walk.indices] for walk in it.op.nest.inputs]
        elementwise.define_plain_sum(
            source, self._anchor.inputs, Nest.of(operands, [], planes, [], cells, terms).inputs
        )
        define_epilogue(source, self.group, self._walk(planes, cells, it.result_at(outputs)))
        return self._launch(source, planes)

    def _product(self, factors: dict[str, tuple[Value, Affine]]) -> tuple[Kernel, Value]:
        it, (rows, columns), source = self.it, self._product_tile, Source("fft_product")
        sides = (it.group, self._numbers), (it.row, *self._output_tiles), (it.column,), self._summed
        frequencies, products = it.group.extent * self.block.points, self._spectra(self._result_planes)
        row_tiles, column_tiles = ceil_div(count(sides[Side.ROW]), rows), ceil_div(it.column.extent, columns)
        source.define(f"using Real = {TYPES[self._anchor.arithmetic].cuda};\n")
        source.constants(THREADS=PRODUCT_THREADS, ROWS=rows, COLUMNS=columns)
        source.integer("frequencies", frequencies)
        source.integer("rows", count(sides[Side.ROW]))
        source.integer("columns", it.column.extent)
        source.size("k", self._summed)
        source.divisor("row_tiles", row_tiles)
        source.divisor("column_tiles", column_tiles)
        for name, (spectra, plane) in (factors | {"Spectrum": (products, flat(self._result_planes))}).items():
            pointer = source.pointer(name.lower(), spectra, is_written=spectra is products)
            Access(spectra, Walk(sides, (plane, affine(self._numbers)))).define(source, name, Side.BATCH, 2, pointer)
        warps = ceil_div(frequencies, WARP) * row_tiles * column_tiles
        return source.kernel("fft_product.cuh", ceil_div(warps, PRODUCT_THREADS // WARP), PRODUCT_THREADS), products

    def _source(self, name: str, planes: Loops, cells: Loops) -> Source:
        source, block = Source(name), self.block
        limits = [loop.extent for loop, cut in zip(cells, block.tile, strict=True) if cut.size > 1]
        for macro, numbers in (("SIZES", [*block.sizes, 1, 1][:3]), ("LIMITS", [*limits, 1, 1][:3])):
            source.macro(macro, _braced(numbers))
        source.macro("RADICES", _braced(block.passes))
        source.define(f"using Real = {TYPES[self._anchor.arithmetic].cuda};\n")
        source.constants(THREADS=block.threads(self.target), BLOCKS_PER_SM=block.resident(self.target))
        source.constants(SMEM_BYTES=block.shared_bytes, PLANES=block.planes)
        source.integer("planes", count(planes))
        return source

    def _launch(self, source: Source, planes: Loops) -> Kernel:
        block = self.block
        grid = ceil_div(count(planes), block.planes)
        return source.kernel("fft.cuh", grid, block.threads(self.target), block.shared_bytes)

    def _cells(self, limit: str) -> Loops:
        return axis_loops([getattr(cut, limit) for cut in self.block.tile], "cell", LoopKind.FIXED)

    def _walk(self, planes: Loops, cells: Loops, indices: Indices) -> Walk:
        """A walk through tiles, with a side for each axis that is transformed."""
        axes: list[Loops] = [(loop,) for loop, cut in zip(cells, self.block.tile, strict=True) if cut.size > 1]
        return Walk((planes, *axes, (), ())[:4], indices)

    @property
    def _numbers(self) -> Loop:
        """The loop over a spectrum's real and imaginary parts."""
        return Loop("number", 2 * self.block.points)

    def _spectra(self, planes: Loops, source: Value | None = None) -> Value:
        return temporary((count(planes), self._numbers.extent), self._anchor.arithmetic, source=source)

    def _spectrum_walk(self, planes: Loops, plane: Affine) -> Walk:
        summed = tuple(loop for loop in self._summed if loop not in planes)
        return Walk((planes, (), (self._numbers,), summed), (plane, affine(self._numbers)))


def _tiled(tiles: Loops, steps: Sequence[int], cells: Loops) -> list[Affine]:
    return [tile * step + cell for tile, step, cell in zip(tiles, steps, cells, strict=True)]


def _braced(numbers: Sequence[int]) -> str:
    return f"{{{', '.join(map(str, numbers))}}}"
