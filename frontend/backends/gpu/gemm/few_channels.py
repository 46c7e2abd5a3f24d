"""Fprop of images with few channels, such as RGB, on tensor cores; see few_channels.cuh."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import memory_microseconds, soft_maximum
from frontend.backends.gpu.arch.target import REGISTERS_PER_SM, Target
from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.expressions import instructions
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import Kernel
from frontend.enums import DataType_t
from frontend.ir import Node
from frontend.ir.dtypes import SIXTEEN_BIT
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div, round_up
from frontend.ir.loops import Affine, Loop, LoopKind, Side, Walk, affine, count
from frontend.ir.sizes import typical
from frontend.ops.conv.primitive import Fprop, Geometry
from frontend.ops.window import Axis
from frontend.planner.candidate import Candidate

from . import tensor_cores
from .epilogue import Epilogue, staging_bytes
from .pooling import Pooling, pool_of

MAX_CHANNELS, MAX_K_STEPS, MAX_COLUMNS, PATCH_WIDTH = 8, 24, 64, 16
SPARE_REGISTERS, MAX_REGISTERS = 16, 224
MMA_REGISTERS = 40  # for the filter's fragments; the epilogue needs as many


class Model(Coefficients, name="few_channels"):
    """In cycles. These are estimates, checked against the times of some candidates on Hopper."""

    LATENCY = 1500.0  # to load a patch
    SERIAL = 2.0  # between two instructions of one warp
    WEIGHT = 30.0  # for each weight that a thread copies to shared memory


class PatchTile(NamedTuple):
    warps: int
    mma_m: int  # output rows of each warp, each an m16 MMA tile

    @property
    def name(self) -> str:
        return f"patches of {self.warps * self.mma_m}x{PATCH_WIDTH} pixels in {self.warps} warps"


TILES = [PatchTile(4, 2), PatchTile(8, 2), PatchTile(4, 4)]


def candidates(engine: str, group: Group, target: Target, uses_wgmma: bool) -> list[Candidate]:
    anchor = group.anchor
    if not anchor or not isinstance(anchor.op, Fprop) or group.prologue or group.reductions:
        return []
    conv = anchor.op.geometry
    if anchor.inputs[0].dtype not in SIXTEEN_BIT or len(conv.axes) != 2 or conv.axes[1].dilation > 1:
        return []
    if conv.groups > 1 or conv.channels > MAX_CHANNELS:
        return []
    notes = tensor_cores.arithmetic(anchor, target).notes
    tilings = {tile: _Tiling(group, anchor, conv, target, uses_wgmma, *tile) for tile in TILES}

    def kernels(tile: PatchTile) -> list[Kernel]:
        return tilings[tile].kernels()

    fitting = (tile for tile, each in tilings.items() if each.resident)
    return [Candidate((engine,), tile, tilings[tile].microseconds, kernels, notes) for tile in fitting]


@dataclass(frozen=True)
class _Tiling:
    """One convolution cut into patches: the tiles of output pixels that a thread block computes at once."""

    group: Group
    anchor: Node
    conv: Geometry
    target: Target
    uses_wgmma: bool
    warps: int
    mma_m: int

    @cached_property
    def resident(self) -> int:
        """How many blocks an SM holds."""
        fragments = 4 * self._distinct_fragments if self.uses_wgmma else 4 * self.mma_m + MMA_REGISTERS
        registers = SPARE_REGISTERS + self.mma_m * self._columns // 2 + self._elements_per_thread
        registers = round_up(registers + max(fragments, MMA_REGISTERS), 8)
        if self._k_steps > MAX_K_STEPS or registers > MAX_REGISTERS or self._windows[0].positions < 1:
            return 0
        return min(REGISTERS_PER_SM // (32 * self.warps * registers), self.target.blocks_by_memory(self._shared_bytes))

    @property
    def microseconds(self) -> float:
        model = self.target.costs.of(Model)
        target, products = self.target, self._k_steps * self.mma_m * self._columns // 8
        epilogue = instructions(self.group.epilogue) + self._epilogue.access_instructions + 2
        issued = (
            products * (not self.uses_wgmma)
            + 6 * self._k_steps * self.mma_m
            + 6 * self._elements_per_thread
            + epilogue * self.mma_m * self._columns / 2
        )
        tensor = products * 2048 / (target.tensor_rate if self.uses_wgmma else target.mma_rate)
        rounds = ceil_div(typical(count(self._patches)), typical(self._blocks_per_slice))
        blocks = ceil_div(typical(self._blocks_per_slice) * self._slices, target.sms)
        busy = blocks * self.warps * (tensor + issued / 4)
        main = rounds * soft_maximum(busy, model.LATENCY + model.SERIAL * issued) / target.megahertz
        memory = memory_microseconds([self.anchor.inputs[0], *self.group.loads, *self.group.results], target)
        start = model.WEIGHT * self._k_steps * self._columns / (2 * self.warps) / target.megahertz
        return target.launch_microseconds + start + soft_maximum(main, memory)

    def kernels(self) -> list[Kernel]:
        conv, (y, x), (image, weights) = self.conv, self.conv.axes, self.anchor.inputs
        source = Source("conv_fprop_few_channels")
        types = tensor_cores.spell(source, self.anchor.inputs, DataType_t.FLOAT)
        if self.uses_wgmma:
            tensor_cores.define_wgmmas_from_registers(source, [self._columns], 2, types)
        else:
            tensor_cores.define_mma(source, 2, types)
        source.define("using Accumulator = float;\n")
        source.constants(WARPS=self.warps, BLOCKS_PER_SM=self.resident, SMEM_BYTES=self._shared_bytes, LAYERS=1)
        source.constants(TAPS_Y=y.window, STRIDE_Y=y.stride, DILATION_Y=y.dilation)
        source.constants(PIXEL_STEP=x.stride * self._channels, WINDOW_ELEMENTS=x.window * self._channels)
        source.integer("rows", self._patch_height * PATCH_WIDTH, is_dynamic=False)
        source.integer("columns", conv.filters, is_dynamic=False)
        source.integer("slices", self._slices, is_dynamic=False)
        source.integer("patches", count(self._patches))
        source.integer("blocks_per_slice", self._blocks_per_slice)

        (n, _, _), k, c = self._patches, conv.loops[-1], Loop("c", self._channels)
        row, pixel = (Loop(*each) for each in zip(("row", "pixel"), self._span, strict=True))
        top, left = (first * axis.stride - axis.pre for first, axis in zip(self._origin, conv.axes, strict=True))
        seen = Walk((self._patches, (row,), (), (pixel, c)), (n * 1, c * 1, top + row, left + pixel))
        Access(image, seen).define_input(source, "A", Side.K, 1)
        cells = Walk(((), conv.taps[:1], (k,), (conv.taps[1], c)), tuple(map(affine, conv.w_at(conv.taps))))
        Access(weights, cells).define_input(source, "B", Side.K, 1)
        self._epilogue.define(source, self.mma_m, PATCH_WIDTH, self._columns)
        return [
            source.kernel(
                "few_channels.cuh", self._blocks_per_slice * self._slices, 32 * self.warps, self._shared_bytes
            )
        ]

    @property
    def _patch_height(self) -> int:
        return self.warps * self.mma_m

    @property
    def _channels(self) -> int:
        """The channels of a pixel in shared memory. Lanes read pairs, so each window must start at an even element."""
        return self.conv.channels + self.conv.channels * self.conv.axes[1].stride % 2

    @property
    def _span(self) -> tuple[int, int]:
        """The height and width of the input that a patch reads."""
        y, x = self.conv.axes
        return (self._patch_height - 1) * y.stride + (y.window - 1) * y.dilation + 1, (
            PATCH_WIDTH - 1
        ) * x.stride + x.window

    @property
    def _elements_per_thread(self) -> int:
        """The input elements of a patch that one thread loads."""
        length, block = self._span[1] * self._channels, 32 * self.warps
        return ceil_div(self._span[0], max(1, block // length)) * ceil_div(length, block)

    @property
    def _k_steps(self) -> int:
        """The k16 MMA steps that cover the filter."""
        return ceil_div(self.conv.axes[0].window * self._window_vectors, 2)

    @property
    def _window_vectors(self) -> int:
        return ceil_div(self.conv.axes[1].window * self._channels, 8)

    @property
    def _distinct_fragments(self) -> int:
        """The A fragments of a warp. Its output rows share those that lie at the same place in the patch."""
        y, across = self.conv.axes[0], self._window_vectors
        vectors = [(tap * y.dilation, vector) for tap in range(y.window) for vector in range(across)]
        steps = [vectors[first : first + 2] for first in range(0, len(vectors), 2)]
        return len({tuple((m * y.stride + row, x) for row, x in step) for m in range(self.mma_m) for step in steps})

    @property
    def _slices(self) -> int:
        """Into how many slices the filters are cut. A thread block keeps one slice in shared memory."""
        return ceil_div(self.conv.filters, MAX_COLUMNS)

    @property
    def _columns(self) -> int:
        return round_up(ceil_div(self.conv.filters, self._slices), 16)

    @cached_property
    def _pooled_axes(self) -> tuple[Axis, ...]:
        """Without pooling, each output pixel is a window."""
        return pool.axes if (pool := pool_of(self.group)) else tuple(map(Axis, self.conv.y[2:]))

    @cached_property
    def _windows(self) -> list[Axis]:
        """The windows that lie in one patch."""
        sizes = self._patch_height, PATCH_WIDTH
        return [Axis(size, axis.window, axis.stride) for size, axis in zip(sizes, self._pooled_axes, strict=True)]

    @cached_property
    def _patches(self) -> tuple[Loop, ...]:
        pairs = zip(self._pooled_axes, self._windows, strict=True)
        down, across = (ceil_div(whole.positions, own.positions) for whole, own in pairs)
        return self.conv.loops[0], Loop("down", down, LoopKind.DYNAMIC), Loop("across", across, LoopKind.DYNAMIC)

    @property
    def _origin(self) -> list[Affine]:
        """The first output pixel of a patch."""
        paths = zip(self._patches[1:], self._windows, self._pooled_axes, strict=True)
        return [patch * (own.positions * own.stride) - whole.pre for patch, own, whole in paths]

    @property
    def _blocks_per_slice(self) -> int:
        """The persistent thread blocks that divide the patches of one slice among them."""
        patches, most = count(self._patches), max(1, self.target.sms * self.resident // self._slices)
        return ceil_div(patches, ceil_div(patches, most))

    @cached_property
    def _epilogue(self) -> Epilogue:
        pixels = self._walk(self._origin, self._patch_height, PATCH_WIDTH)
        if not self.group.followers:
            return Epilogue(self.group, pixels)
        (_, top, left), (down, across) = self._patches, self._windows
        windows = self._walk([top * down.positions, left * across.positions], down.positions, across.positions)
        return Epilogue.pooled(self.group, pixels, Pooling(self.group.followers[0], windows, down, across, False))

    def _walk(self, origin: list[Affine], height: int, width: int) -> Walk:
        """Through a result, whose rows are a patch's pixels."""
        n, k, y, x = self._patches[0], self.conv.loops[-1], Loop("y", height), Loop("x", width)
        return Walk((self._patches, (y, x), (k,), ()), (n * 1, k * 1, origin[0] + y, origin[1] + x))

    @property
    def _shared_bytes(self) -> int:
        inputs, lines = len(self._epilogue.staged_inputs), self._epilogue.staged_lines(self.mma_m)
        staging = self.warps * staging_bytes(inputs, self.mma_m, self._columns, lines=lines)
        patch = self._span[0] * 2 * round_up(self._span[1] * self._channels + 7, 8)
        return staging + 32 * self._k_steps * MAX_COLUMNS + 2 * patch
