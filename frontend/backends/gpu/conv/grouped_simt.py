"""Fprop and dgrad of narrow groups on the CUDA cores; see grouped_simt.cuh."""

from dataclasses import dataclass
from itertools import product
from math import gcd
from typing import NamedTuple

from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import memory_microseconds, soft_maximum
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import VECTOR_BYTES, Access
from frontend.backends.gpu.codegen.expressions import instructions
from frontend.backends.gpu.codegen.fused import define_epilogue
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.elementwise import kernel as elementwise
from frontend.backends.gpu.kernel import Kernel
from frontend.ir import Value
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div
from frontend.ir.loops import Affine, Loop, LoopKind, Loops, Nest, Side, Walk, count, flat
from frontend.ir.sizes import typical
from frontend.ops.nested import remap, temporary
from frontend.planner.candidate import Candidate

MAX_TAPS = 31  # in a row of the filter
REGISTERS = 150  # for accumulators and inputs
SIZES = tuple(product((8, 4, 2, 1), (1, 2, 4, 7, 8)))  # of a thread's tile: output channels, and pixels


class Model(Coefficients, name="grouped_simt"):
    """Fitted on Hopper."""

    SLOWDOWN = 1.2  # measured time over the roofline of memory and instructions


class SimtConfig(NamedTuple):
    width: int
    length: int

    @property
    def name(self) -> str:
        return f"{self.width} channels by {self.length} pixels"


@dataclass(frozen=True)
class ThreadTile:
    """One thread's outputs: `width` channels at `length` neighbouring pixels of an image row; see grouped_tile.cuh."""

    width: int
    length: int
    x: Value
    x_at: tuple[Affine, ...]
    pixels: Loops
    taps: Loops
    g: Loop
    k: Loop
    c: Loop

    @property
    def config(self) -> SimtConfig:
        return SimtConfig(self.width, self.length)

    @property
    def stride(self) -> int:
        return self.x_at[-1].step(self.pixels[-1])

    @property
    def dilation(self) -> int:
        return self.x_at[-1].step(self.taps[-1])

    @property
    def span(self) -> int:
        """The input pixels from the first that the tile reads to the last."""
        return (self.length - 1) * self.stride + (self.taps[-1].extent - 1) * self.dilation + 1

    @property
    def input_pixels(self) -> int:
        """An upper bound on the pixels of the span that some tap reads."""
        return min(self.span, self.length * self.taps[-1].extent)

    @property
    def input_channels(self) -> int:
        """The input channels that the tile reads at each pixel."""
        return ceil_div(self.width, self.k.extent) * self.c.extent

    @property
    def weights(self) -> int:
        """The weights of one output channel in one row of the filter."""
        return count([self.taps[-1], self.c])

    @property
    def vectors(self) -> int:
        """How many tiles cover the output channels."""
        return count([self.g, self.k]) // self.width

    @property
    def tiles_per_row(self) -> int:
        return ceil_div(self.pixels[-1].extent, self.length)

    @property
    def total(self) -> int:
        """How many tiles cover the output pixels."""
        return count(self.pixels[:-1]) * self.tiles_per_row

    @property
    def is_possible(self) -> bool:
        width, filters = self.width, self.k.extent
        divides = count([self.g, self.k]) % width == 0 and 0 in (width % filters, filters % width)
        return divides and self.span <= REGISTERS

    def load_instructions(self, pixels: int, channels: int) -> int:
        """The instructions that load so many pixels of so many channels, and convert them."""
        return pixels * (channels + 5 * ceil_div(TYPES[self.x.dtype].size * channels, VECTOR_BYTES))

    def y_walk(self, y_at: tuple[Affine, ...]) -> Walk:
        return Walk((self.pixels[:-1], self.pixels[-1:], (self.g, self.k), ()), y_at)

    def define(self, source: Source) -> None:
        source.constants(THREADS=elementwise.THREADS, WIDTH=self.width, PIXELS=self.length, FILTERS=self.k.extent)
        source.constants(CHANNELS=self.c.extent, TAPS=self.taps[-1].extent, STRIDE=self.stride, DILATION=self.dilation)
        source.integer("rows", self.pixels[-1].extent)
        source.divisor("tiles_per_row", self.tiles_per_row)
        source.divisor("vectors", self.vectors, is_dynamic=False)
        source.size("k", self.taps[:-1])
        along = Loop("along", (self.tiles_per_row - 1) * self.length * self.stride + self.span, LoopKind.DYNAMIC)
        sides = self.pixels[:-1], (along,), (self.g, self.c), self.taps[:-1]
        walk = Walk(sides, (*self.x_at[:-1], along * 1 + self.x_at[-1].offset))
        Access(self.x, walk).define_input(source, "A", Side.COLUMN, gcd(self.input_channels, VECTOR_BYTES))


def candidates(group: Group, nests: list[Nest], target: Target) -> list[Candidate]:
    """`nests` has an fprop's one nest, or a nest for each phase of a dgrad."""
    phases, found = [_Phase.of(group, nest, target) for nest in nests], []
    for size in SIZES:
        pairs = [(phase, phase.tile(*size)) for phase in phases]
        if pairs and all(phase.allows(tile) for phase, tile in pairs):
            first, *others = (phase.candidate(tile, len(phases), target) for phase, tile in pairs)
            found.append(first.between([phase.weights for phase in phases], others))
    return found


@dataclass(frozen=True)
class _Phase:
    group: Group
    nest: Nest
    weights: Candidate  # the kernel that repacks the filter
    w: Access

    @staticmethod
    def of(group: Group, nest: Nest, target: Target) -> "_Phase":
        """Repacks the filter in the arithmetic type, with its output channels innermost."""
        assert group.anchor
        (g,), _, (k,), (*outer, tap, c) = nest.sides
        indices, source = nest.inputs[1].indices, group.anchor.inputs[1]
        w: Value = temporary((count(outer), count([tap, c]), count([g, k])), group.anchor.arithmetic, source=source)
        at = (flat(outer), flat([tap, c]), flat([g, k]))
        weights = elementwise.copy(
            remap("repack", source, w, Nest.of([indices], at, column=[*outer, tap, c, g, k])), target
        )
        return _Phase(group, nest, weights, Access(w, Walk(((), (tap, c), (g, k), tuple(outer)), at)))

    def tile(self, width: int, length: int) -> ThreadTile:
        assert self.group.anchor
        (g,), pixels, (k,), (*taps, c) = self.nest.sides
        x, x_at = self.group.anchor.inputs[0], self.nest.inputs[0].indices
        return ThreadTile(width, length, x, x_at, pixels, tuple(taps), g, k, c)

    def allows(self, tile: ThreadTile) -> bool:
        registers = (tile.length * tile.width + tile.input_pixels * tile.input_channels) * self.w.size // 4
        return tile.is_possible and registers <= REGISTERS and tile.taps[-1].extent <= MAX_TAPS

    def candidate(self, tile: ThreadTile, phase_count: int, target: Target) -> Candidate:
        width, length, y = tile.width, tile.length, tile.y_walk(self.nest.output.indices)
        loads = tile.load_instructions(tile.input_pixels, tile.input_channels)
        step = tile.weights * (length * width + 2 * ceil_div(width, 4)) + loads + 20
        stores = 10 + 4 * width / Access(self.group.stores[0], y).vector(Side.COLUMN, width) ** 2
        each = self.w.value.dims[0] * step + length * (width * (1 + instructions(self.group.epilogue)) + stores) + 60
        issued = each * max(typical(tile.total) * tile.vectors / (target.sms * 96), 3) / target.megahertz
        memory = memory_microseconds([tile.x, *self.group.loads, *self.group.stores], target) / phase_count
        microseconds = target.launch_microseconds + target.costs.of(Model).SLOWDOWN * soft_maximum(issued, memory)
        return Candidate((), tile.config, microseconds, lambda config: [self._kernel(self.tile(*config))])

    def _kernel(self, tile: ThreadTile) -> Kernel:
        assert self.group.anchor
        source, rows, total = Source(f"{self.group.anchor.op.label}_grouped_simt"), self.w.value.dims[0], tile.total
        source.constants(UNROLL=rows if rows * tile.weights <= 9 else 1)
        source.define(f"using Accumulator = {TYPES[self.group.anchor.arithmetic].cuda};\n")
        source.integer("threads", total * tile.vectors)
        tile.define(source)
        self.w.define_input(source, "B", Side.COLUMN, tile.width)
        define_epilogue(source, self.group, tile.y_walk(self.nest.output.indices))
        return source.kernel(
            "grouped_simt.cuh", ceil_div(total * tile.vectors, elementwise.THREADS), elementwise.THREADS
        )
