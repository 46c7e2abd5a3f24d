"""Fprop and dgrad of few channels with the channels first, on the CUDA cores; see planar.cuh."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import memory_microseconds, soft_maximum
from frontend.backends.gpu.arch.target import REGISTERS_PER_SM, Target
from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.expressions import instructions
from frontend.backends.gpu.codegen.fused import define_epilogue
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.elementwise import kernel as elementwise
from frontend.backends.gpu.kernel import Kernel
from frontend.ir import Node, Value
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div
from frontend.ir.loops import Loop, LoopKind, Loops, Nest, Side, Walk, affine, count, flat
from frontend.ir.sizes import is_fixed, is_multiple, typical
from frontend.ops.nested import remap, temporary
from frontend.planner.candidate import Candidate

THREADS = 128
REGISTERS, SPARE_REGISTERS = 112, 60  # for accumulators and inputs, and for all else
MAX_PRODUCTS = 512  # in a step, which is unrolled


class Model(Coefficients, name="planar"):
    """In cycles. These are estimates, checked against the times of some candidates on an H100."""

    INSTRUCTION = 1.05 / 128  # that an SM spends on one thread's instruction
    INPUT, WEIGHT, OUTPUT = 8.0, 3.0, 8.0  # in instructions, for each access
    SERIAL, LATENCY = 2.0, 400.0  # that a warp spends on an instruction, and waits in each step
    SCATTERED = 1.5  # that an SM loses on each output, if a kernel for the channels last stores planes


class Tile(NamedTuple):
    width: int
    height: int

    @property
    def name(self) -> str:
        return f"planar, {self.width} filters by {self.height} pixels down"


TILES = [Tile(width, height) for width, height in product((16, 8, 4, 1), (2, 4, 5, 7, 8, 10, 14))]


def suits(group: Group) -> bool:
    """Whether the input and the result are images whose rows are contiguous."""
    assert group.anchor
    images = group.anchor.inputs[0], group.stores[0]
    return all(len(each.dims) > 3 and each.strides[-1] == 1 and typical(each.dims[-1]) > 1 for each in images)


def scattering_microseconds(group: Group, target: Target) -> float:
    return prod(map(typical, group.dims)) * target.costs.of(Model).SCATTERED / (target.sms * target.megahertz)


@dataclass(frozen=True)
class PlanarPhase:
    """An fprop, or one phase of a dgrad, with taps that run forwards."""

    group: Group
    nest: Nest
    target: Target

    def allows(self, tile: Tile) -> bool:
        if not (is_fixed(self._tap.extent) and is_multiple(self.nest.sizes[Side.COLUMN], tile.width)):
            return False
        return self._registers(tile) <= REGISTERS and tile.width * tile.height * self._tap.extent <= MAX_PRODUCTS

    def candidate(self, tile: Tile, phase_count: int) -> Candidate:
        """The phases divide the convolution's memory traffic among them."""
        model = self.target.costs.of(Model)
        (width, height), steps, target = tile, typical(count(self._steps)), self.target
        step = (
            self._tap.extent * (width * height + ceil_div(width, 4) * model.WEIGHT) + self._span(height) * model.INPUT
        )
        each = steps * (step + 10) + width * height * (model.OUTPUT + instructions(self.group.epilogue)) + 60
        blocks = ceil_div(typical(self._threads(tile)), THREADS * target.sms)  # on the busiest SM
        waiting = ceil_div(blocks, self._resident(tile)) * (each * model.SERIAL + (steps + 1) * model.LATENCY)
        cycles = soft_maximum(blocks * THREADS * each * model.INSTRUCTION, waiting)
        memory = memory_microseconds([self._anchor.inputs[0], *self.group.loads, *self.group.stores], target)
        microseconds = target.launch_microseconds + soft_maximum(cycles / target.megahertz, memory / phase_count)
        return Candidate((), tile, microseconds, lambda tile: [self._kernel(tile)]).between([self._weights[0]])

    @property
    def _anchor(self) -> Node:
        assert self.group.anchor
        return self.group.anchor

    @property
    def _tap(self) -> Loop:
        return self.nest.sides[Side.K][-3]

    @property
    def _steps(self) -> Loops:
        *outer, _, across, channel = self.nest.sides[Side.K]
        return channel, *outer, across

    @property
    def _planes(self) -> Loops:
        return *self.nest.sides[Side.ROW][:-2], *self.nest.sides[Side.BATCH]

    @cached_property
    def _moves(self) -> tuple[int, int]:
        """The vertical stride and dilation."""
        index = self.nest.inputs[0].indices[-2]
        return index.step(self.nest.sides[Side.ROW][-2]), index.step(self._tap)

    @cached_property
    def _weights(self) -> tuple[Candidate, Value, Walk]:
        """The copy of the filter in the arithmetic type, with its output channels innermost."""
        (g,), _, (k,), _ = self.nest.sides
        source, loops = self._anchor.inputs[1], (g, *self._steps, self._tap)
        w, at = temporary((count(loops), k.extent), self._anchor.arithmetic, source=source), (flat(loops), affine(k))
        copying = remap("repack", source, w, Nest.of([self.nest.inputs[1].indices], at, column=[*loops, k]))
        return elementwise.copy(copying, self.target), w, Walk((self._planes, (self._tap,), (k,), self._steps), at)

    def _span(self, height: int) -> int:
        """The input rows from the first that so many output rows read to the last."""
        stride, dilation = self._moves
        return (height - 1) * stride + (self._tap.extent - 1) * dilation + 1

    def _registers(self, tile: Tile) -> int:
        return (tile.width * tile.height + self._span(tile.height)) * TYPES[self._anchor.arithmetic].size // 4

    def _resident(self, tile: Tile) -> int:
        return REGISTERS_PER_SM // THREADS // (self._registers(tile) + SPARE_REGISTERS)

    def _threads(self, tile: Tile) -> int:
        *_, y, x = self.nest.sides[Side.ROW]
        return (
            count(self._planes)
            * (self.nest.sizes[Side.COLUMN] // tile.width)
            * ceil_div(y.extent, tile.height)
            * x.extent
        )

    def _kernel(self, tile: Tile) -> Kernel:
        (*_, y, x), (k,), (stride, dilation) = self.nest.sides[Side.ROW], self.nest.sides[Side.COLUMN], self._moves
        source, down, steps = Source(f"{self._anchor.op.label}_planar"), ceil_div(y.extent, tile.height), self._steps
        source.define(f"using Accumulator = {TYPES[self._anchor.arithmetic].cuda};\n")
        source.constants(THREADS=THREADS, BLOCKS_PER_SM=self._resident(tile), WIDTH=tile.width, HEIGHT=tile.height)
        source.constants(TAPS=self._tap.extent, STRIDE=stride, DILATION=dilation)
        source.integer("threads", self._threads(tile))
        source.integer("down", y.extent)
        source.divisor("across", x.extent)
        source.divisor("tiles_down", down)
        source.divisor("vectors", k.extent // tile.width, is_dynamic=False)
        source.size("k", steps)
        *outer, vertical, horizontal = self.nest.inputs[0].indices
        rows = Loop("y", self._span(down * tile.height), LoopKind.DYNAMIC)
        walk = Walk((self._planes, (rows,), (x,), steps), (*outer, rows * 1 + vertical.offset, horizontal))
        Access(self._anchor.inputs[0], walk).define_input(source, "A", Side.COLUMN, 1)
        Access(*self._weights[1:]).define_input(source, "B", Side.COLUMN, tile.width)
        define_epilogue(source, self.group, Walk((self._planes, (y,), (k,), (x,)), self.nest.output.indices))
        return source.kernel("planar.cuh", ceil_div(self._threads(tile), THREADS), THREADS)
