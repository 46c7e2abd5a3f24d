"""Wgrad of narrow groups on the CUDA cores: a GEMM with a long K and few outputs; see grouped_wgrad.cuh."""

from dataclasses import replace

from frontend.backends.gpu.arch.costs import memory_microseconds, soft_maximum
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.fused import define_epilogue
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.elementwise import kernel as elementwise
from frontend.backends.gpu.gemm import partial_sums
from frontend.backends.gpu.kernel import Kernel
from frontend.ir import Value
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div
from frontend.ir.loops import Loop, LoopKind, Loops, Nest, Side, Walk, count, flat
from frontend.ir.sizes import typical
from frontend.ops.nested import temporary
from frontend.planner.candidate import Candidate

from .grouped_simt import SIZES, Model, ThreadTile

BLOCKS_PER_SM, REGISTERS = 3, 120  # the registers are those for accumulators and inputs


def candidates(group: Group, nest: Nest, target: Target) -> list[Candidate]:
    assert group.anchor
    (g,), (k,), (*taps, c), pixels = nest.sides
    x, x_at, size = group.anchor.inputs[1], nest.inputs[1].indices, TYPES[group.anchor.arithmetic].size
    tiles = (ThreadTile(width, length, x, x_at, pixels, tuple(taps), g, k, c) for width, length in SIZES)
    return [_candidate(group, nest, t, target) for t in tiles if t.is_possible and _registers(t, size) <= REGISTERS]


def _registers(tile: ThreadTile, accumulator_bytes: int) -> int:
    """A thread's registers for accumulators and inputs. Inputs stay packed in their storage type."""
    size = TYPES[tile.x.dtype].size
    inputs = tile.length * ceil_div(tile.width * size, 4) + tile.input_pixels * ceil_div(tile.input_channels * size, 4)
    return (tile.width * tile.weights + tile.input_channels) * accumulator_bytes // 4 + inputs


def _candidate(group: Group, nest: Nest, tile: ThreadTile, target: Target) -> Candidate:
    """Splits K into as many parts as fill the GPU with one wave of threads."""
    assert group.anchor
    threads_per_part = count(tile.taps[:-1]) * tile.vectors
    most = max(1, min(typical(tile.total), target.sms * BLOCKS_PER_SM * elementwise.THREADS // threads_per_part))
    parts, weights = partial_sums.parts(most), _weights(tile)
    partials = temporary((count(parts), count(weights)), group.anchor.arithmetic)

    x_loads = tile.load_instructions(tile.input_pixels, tile.input_channels)
    dy_loads = tile.load_instructions(tile.length, tile.width)
    step = tile.length * tile.width * tile.weights + x_loads + dy_loads + 60
    steps, contention = (
        ceil_div(typical(tile.total), count(parts)),
        max(count(parts) * threads_per_part / (target.sms * 96), 3),
    )
    busy = steps * (step * contention / target.megahertz + target.load_microseconds)
    memory = memory_microseconds([*group.anchor.inputs, partials], target)
    microseconds = target.launch_microseconds + target.costs.of(Model).SLOWDOWN * soft_maximum(busy, memory)
    summing = Candidate((), tile.config, microseconds, lambda _: [_kernel(group, nest, tile, partials)])
    return summing.between([], partial_sums.merged(group, nest, partials, parts, weights, target))


def _weights(tile: ThreadTile) -> Loops:
    """The loops over a partial sum's weights, with a thread's output channels innermost."""
    return (*tile.taps, tile.c, tile.g, tile.k)


def _kernel(group: Group, nest: Nest, tile: ThreadTile, partials: Value) -> Kernel:
    assert group.anchor
    part, weights = Loop("part", partials.dims[0], LoopKind.DYNAMIC), _weights(tile)
    source, total = Source("conv_wgrad_grouped_simt"), part.extent * count(tile.taps[:-1]) * tile.vectors
    source.constants(BLOCKS_PER_SM=BLOCKS_PER_SM)
    source.define(f"using Accumulator = {TYPES[partials.dtype].cuda};\n")
    source.size("image_rows", tile.pixels[:-1])
    source.integer("parts", part.extent)
    source.integer("total", tile.total)
    source.reaches(tile.total + part.extent, total)
    tile.define(source)
    dy = Access(group.anchor.inputs[0], tile.y_walk(nest.inputs[0].indices))
    dy.define_input(source, "B", Side.COLUMN, tile.width)
    walk = Walk(((part,), weights[:-2], weights[-2:], ()), (flat([part]), flat(weights)))
    define_epilogue(source, Group.of(replace(group.anchor, outputs=(partials,))), walk)
    return source.kernel("grouped_wgrad.cuh", ceil_div(total, elementwise.THREADS), elementwise.THREADS)
