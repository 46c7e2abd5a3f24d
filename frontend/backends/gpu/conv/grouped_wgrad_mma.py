"""Wgrad of narrow groups on tensor cores; see grouped_wgrad_mma.cuh."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import product

from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import memory_microseconds, soft_maximum
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.fused import define_stores
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.gemm import partial_sums, tensor_cores
from frontend.backends.gpu.kernel import Kernel
from frontend.enums import DataType_t
from frontend.ir import Value
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div
from frontend.ir.loops import Loop, LoopKind, Loops, Side, Walk, count, flat
from frontend.ir.sizes import typical
from frontend.ops.conv.primitive import Fprop, Wgrad
from frontend.ops.nested import temporary
from frontend.planner.candidate import Candidate

from .grouped_patches import VECTOR_CHANNELS, WARP, Patches, Tile

TILES = [Tile(*sizes) for sizes in product((4, 8), (8, 16), (2, 4, 7, 14))]
SPARE_REGISTERS, MAX_REGISTERS = 48, 248  # the first for everything but the sums and dy


class Model(Coefficients, name="grouped_wgrad_mma"):
    """Fitted to the times of many candidates on Hopper, in cycles."""

    MMA, PIXEL = 1.28, 0.3  # that an SM spends on an MMA instruction, and on a vector that it loads
    LATENCY = 1300.0  # to load a patch
    SERIAL = 7.5  # how much slower one warp works than a full SM
    WEIGHT = 14.0  # for each partial sum that a lane stores


def candidates(group: Group, target: Target) -> list[Candidate]:
    assert group.anchor and isinstance(op := group.anchor.op, Wgrad)
    dy, x = group.anchor.inputs
    patches = Patches(group.anchor, x, Fprop(op.geometry.y, op.geometry).nest)
    tilings = (_Tiling(group, op, patches, tile, target) for tile in TILES if patches.allows(tile))
    return [
        each.candidate()
        for each in tilings
        if each.resident and patches.output(dy, each.tile).vector(Side.COLUMN) == VECTOR_CHANNELS
    ]


@dataclass(frozen=True)
class _Tiling:
    group: Group
    op: Wgrad
    patches: Patches
    tile: Tile
    target: Target

    @cached_property
    def resident(self) -> int:
        """How many blocks an SM holds."""
        y, _ = self.patches.axes
        live_tiles = min(self.tile.mma_m, ceil_div(y.span(1), y.stride) + 3)
        registers = SPARE_REGISTERS + 4 * self.patches.tap_pairs(self.tile) + 2 * live_tiles
        return self.tile.resident(registers, self._shared_bytes, self.target) if registers <= MAX_REGISTERS else 0

    def candidate(self) -> Candidate:
        partials = temporary((count(self._parts), count(self._weights)), DataType_t.FLOAT)
        notes = tensor_cores.arithmetic(self.patches.anchor, self.target).notes
        summing = Candidate((), self.tile, self._microseconds(partials), lambda _: [self._kernel(partials)], notes)
        merging = partial_sums.merged(self.group, self.op.nest, partials, self._parts, self._weights, self.target)
        return summing.between([], merging)

    @property
    def _pixels(self) -> int:
        """Of a patch, in the input and in dy."""
        return self.patches.input_pixels(self.tile) + self.tile.down * self.tile.across

    @property
    def _shared_bytes(self) -> int:
        return 2 * self._pixels * self.tile.pixel_bytes

    @cached_property
    def _parts(self) -> Loops:
        """The persistent thread blocks that divide the patches of one channel slice among them."""
        most = self.target.sms * self.resident // self.patches.slices(self.tile)
        return partial_sums.parts(max(1, min(typical(self.patches.count(self.tile)), most)))

    @property
    def _weights(self) -> Loops:
        (g,), (k,), cells, _ = self.op.nest.sides
        return (*cells, g, k)

    def _microseconds(self, partials: Value) -> float:
        model, patches, tile, target = self.target.costs.of(Model), self.patches, self.tile, self.target
        parts, slices, pairs = count(self._parts), patches.slices(tile), patches.tap_pairs(tile)
        each = tile.mma_m * pairs * model.MMA * max(1, 1024 / target.tensor_rate) + self._pixels * model.PIXEL
        rounds = ceil_div(typical(patches.count(tile)), parts)
        busy = rounds * each * patches.vectors / slices * ceil_div(parts * slices, target.sms)
        waiting = rounds * max(model.LATENCY, model.SERIAL * each)
        memory = memory_microseconds([*patches.anchor.inputs, partials], target)
        ends = (model.LATENCY + 2 * pairs * model.WEIGHT) / target.megahertz
        return target.launch_microseconds + ends + soft_maximum(memory, soft_maximum(busy, waiting) / target.megahertz)

    def _kernel(self, partials: Value) -> Kernel:
        source, tile, weights = Source("conv_wgrad_grouped_mma"), self.tile, self._weights
        source.constants(BLOCKS_PER_SM=self.resident, SMEM_BYTES=self._shared_bytes)
        part, dy = Loop("part", partials.dims[0], LoopKind.DYNAMIC), self.patches.anchor.inputs[0]
        source.reaches(self.patches.count(tile) + part.extent)
        self.patches.define(source, tile, part.extent)
        self.patches.output(dy, tile).define_input(source, "B", Side.COLUMN, VECTOR_CHANNELS)
        walk = Walk(((part,), weights[:-2], weights[-2:], ()), (flat([part]), flat(weights)))
        define_stores(source, "Partials", [partials], walk, Side.COLUMN)
        blocks = part.extent * self.patches.slices(tile)
        return source.kernel("grouped_wgrad_mma.cuh", blocks, WARP * tile.vectors, self._shared_bytes)
