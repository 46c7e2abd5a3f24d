"""Fprop and dgrad of narrow groups on tensor cores, as block-diagonal matrices; see grouped_mma.cuh."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import product

from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import memory_microseconds, soft_maximum
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.fused import define_epilogue
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.gemm import tensor_cores
from frontend.backends.gpu.kernel import Kernel
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div, round_up
from frontend.ir.loops import Nest, Side, Walk, count
from frontend.ir.sizes import typical
from frontend.planner.candidate import Candidate

from .grouped_patches import WARP, Patches, Tile

MAX_TAPS = 121  # each tap's matrix takes a register
SPARE_REGISTERS = 36  # for everything but the filter and the accumulators


class Model(Coefficients, name="grouped_mma"):
    """Fitted to the times of many candidates on Hopper, in cycles."""

    MMA, PIXEL = 1.36, 0.75  # that an SM spends on an MMA instruction, and on a vector of the input
    TENSOR_RATE = 1024  # a faster tensor core does not lower the cost of an MMA
    LATENCY = 2200.0  # to load a patch
    SERIAL = 5.4  # how much slower one warp works than a full SM
    WEIGHT = 30.0  # for each weight that a lane loads at the start
    WASTED_VECTORS = 0.6  # of extra memory traffic, for each pixel of a patch


# Heights of 7 and 14 divide the common image sizes. Folding pays only where the MMAs do not hide behind memory.
TILES = [
    Tile(vectors, across, mma_m, fold)
    for vectors, across in product((4, 8), (8, 16))
    for mma_m, fold in ((4, 1), (7, 1), (14, 1), (14, 2))
]


@dataclass(frozen=True)
class MmaPhase:
    """An fprop, or one phase of a dgrad, with taps that run forwards."""

    group: Group
    nest: Nest
    target: Target

    @cached_property
    def _patches(self) -> Patches:
        assert self.group.anchor
        return Patches(self.group.anchor, self.group.anchor.inputs[0], self.nest)

    def allows(self, tile: Tile) -> bool:
        if not self._patches.allows(tile) or count(self.nest.sides[Side.K][:-1]) > MAX_TAPS:
            return False
        y, _ = self._patches.axes
        may_fold = self.nest.sizes[Side.COLUMN] == y.stride == y.dilation == 1 and y.tap.extent % 2 == 1
        return (tile.fold == 1 or may_fold) and self._resident(tile) > 0

    def candidate(self, tile: Tile, phase_count: int) -> Candidate:
        """The phases divide the convolution's memory traffic among them."""
        notes = tensor_cores.arithmetic(self._patches.anchor, self.target).notes
        return Candidate((), tile, self._microseconds(tile, phase_count), lambda tile: [self._kernel(tile)], notes)

    def _shared_bytes(self, tile: Tile) -> int:
        return (self._patches.input_pixels(tile) + 2 * tile.down * tile.across) * tile.pixel_bytes

    def _resident(self, tile: Tile) -> int:
        y, x = self._patches.axes
        live_tiles = min(tile.mma_m, round_up(ceil_div(y.span(1), y.stride), tile.fold))
        registers = SPARE_REGISTERS + round_up(y.tap.extent, tile.fold) * x.tap.extent + 4 * live_tiles
        return tile.resident(registers, self._shared_bytes(tile), self.target)

    def _blocks_per_slice(self, tile: Tile) -> int:
        """The persistent thread blocks that divide the patches of one channel slice among them."""
        most, patches = self.target.sms * self._resident(tile) // self._patches.slices(tile), self._patches.count(tile)
        return ceil_div(patches, ceil_div(patches, max(1, most)))

    def _microseconds(self, tile: Tile, phase_count: int) -> float:
        model, patches = self.target.costs.of(Model), self._patches
        (y, x), slices, blocks_per_slice = patches.axes, patches.slices(tile), typical(self._blocks_per_slice(tile))
        products = tile.mma_m * patches.tap_pairs(tile)
        each = products * model.MMA * model.TENSOR_RATE / min(model.TENSOR_RATE, self.target.tensor_rate)
        each += patches.input_pixels(tile) * model.PIXEL
        rounds, vectors = ceil_div(typical(patches.count(tile)), blocks_per_slice), patches.vectors / slices
        busy = rounds * each * vectors * ceil_div(blocks_per_slice * slices, self.target.sms)
        waiting = rounds * (model.LATENCY + model.SERIAL * each)
        start = model.WEIGHT * tile.fold * y.tap.extent * x.tap.extent

        tensors = [patches.x, *self.group.loads, *self.group.stores]
        memory = memory_microseconds(tensors, self.target) / phase_count * (1 + model.WASTED_VECTORS / tile.vectors)
        main = soft_maximum(memory, soft_maximum(busy, waiting) / self.target.megahertz)
        return self.target.launch_microseconds + start / self.target.megahertz + main

    def _kernel(self, tile: Tile) -> Kernel:
        (g,), (n, *_), (k,), (*_, c) = self.nest.sides
        anchor, (y, x), blocks_per_slice = self._patches.anchor, self._patches.axes, self._blocks_per_slice(tile)
        source = Source(f"{anchor.op.label}_grouped_mma")
        source.constants(BLOCKS_PER_SM=self._resident(tile), SMEM_BYTES=self._shared_bytes(tile))
        self._patches.define(source, tile, blocks_per_slice)
        w = Walk(((y.tap,), (x.tap,), (g, k), (c,)), self.nest.inputs[1].indices)
        Access(anchor.inputs[1], w).define_input(source, "B", Side.K, 2)
        define_epilogue(source, self.group, Walk(((n,), (y.pixel,), (g, k), (x.pixel,)), self.nest.output.indices))
        blocks = blocks_per_slice * self._patches.slices(tile)
        return source.kernel("grouped_mma.cuh", blocks, WARP * tile.vectors, self._shared_bytes(tile))
