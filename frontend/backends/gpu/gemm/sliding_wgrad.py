"""The gradient of a 3x3 filter whose taps share one TMA load of the input; see sliding_wgrad.cuh."""

from dataclasses import replace
from typing import NamedTuple

from frontend.backends.gpu.arch.coefficients import Coefficients
from frontend.backends.gpu.arch.costs import memory_microseconds, soft_maximum
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import VECTOR_BYTES, Access
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import Kernel, TensorMap
from frontend.enums import DataType_t
from frontend.ir import Value
from frontend.ir.dtypes import SIXTEEN_BIT, TYPES
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div
from frontend.ir.loops import Loop, LoopKind, Loops, Nest, Side, count, flat
from frontend.ir.sizes import is_fixed, is_multiple, typical
from frontend.ops.conv.primitive import Wgrad
from frontend.ops.nested import temporary
from frontend.planner.candidate import Candidate

from . import partial_sums, tensor_cores, wgmma
from .tma import MAX_DIM

TILE, PIXEL_BYTES, THREADS = 64, 128, 512  # the first in filters, and in channels
WIDEST_STRIP, MAX_STAGES = 64, 8


class Model(Coefficients, name="sliding_wgrad"):
    """In cycles, from the times of a few layers on Hopper."""

    PIXEL = 38.0  # for each pixel across a step's strip
    STEP = 700.0  # at least, for its loads
    ENDS = 2000.0  # to start, and to store the partial sums


class Config(NamedTuple):
    strip: int
    splits: int

    @property
    def name(self) -> str:
        return f"{TILE}x{9 * TILE}x{2 * self.strip}, split {self.splits}, sliding"


def with_wgmma(group: Group, target: Target) -> list[Candidate]:
    """The wgmma engine's candidates, and then this kernel's if it suits."""
    found = wgmma.candidates(group, target)
    return [*found, _candidate(group, target)] if _suits(group) else found


def _suits(group: Group) -> bool:
    """The strips must cover dy exactly, as padding would turn an infinity in x into NaN."""
    assert group.anchor
    if not isinstance(op := group.anchor.op, Wgrad) or group.reductions or op.geometry.groups > 1:
        return False
    if [(axis.window, axis.stride, axis.dilation) for axis in op.geometry.axes] != [(3, 1, 1)] * 2:
        return False
    height, width = op.geometry.y[2:]
    is_covered = (
        is_fixed(op.geometry.channels, op.geometry.filters, width) and width % 8 == 0 and is_multiple(height, 2)
    )
    return is_covered and all(map(_is_loadable, group.anchor.inputs))


def _is_loadable(value: Value) -> bool:
    image, channel, y, x = value.strides
    is_aligned = value.alignment >= VECTOR_BYTES and all(is_multiple(s, 8) and s > 0 for s in (image, y, x))
    return value.dtype in SIXTEEN_BIT and channel == 1 and is_aligned and all(dim <= MAX_DIM for dim in value.dims)


def _candidate(group: Group, target: Target) -> Candidate:
    assert group.anchor and isinstance(op := group.anchor.op, Wgrad)
    (images, _, height, width), (_, (k,), (*taps, c), _) = op.geometry.y, op.nest.sides
    strip = next(each for each in range(WIDEST_STRIP, 0, -8) if width % each == 0)
    filter_tiles, channel_tiles = ceil_div(k.extent, TILE), ceil_div(c.extent, TILE)
    steps, tiles = typical(images * (height // 2)) * (width // strip), filter_tiles * channel_tiles
    splits = count(parts := partial_sums.parts(max(1, min(target.sms // tiles, steps))))
    weights = replace(k, extent=filter_tiles * TILE), *taps, replace(c, extent=channel_tiles * TILE)
    partials = temporary((splits, count(weights)), DataType_t.FLOAT)

    model, waves = target.costs.of(Model), ceil_div(tiles * splits, target.sms)
    busy = waves * ceil_div(steps, splits) * soft_maximum(strip * model.PIXEL, model.STEP) / target.megahertz
    main = soft_maximum(busy, memory_microseconds(group.anchor.inputs, target))
    microseconds = target.launch_microseconds + main + waves * model.ENDS / target.megahertz
    notes = tensor_cores.arithmetic(group.anchor, target).notes
    summing = Candidate(
        (wgmma.NAME,),
        Config(strip, splits),
        microseconds,
        lambda _: [_kernel(group, strip, partials, weights, target)],
        notes,
    )
    return summing.between([], partial_sums.merged(group, op.nest, partials, parts, weights, target))


def _kernel(group: Group, strip: int, partials: Value, weights: Loops, target: Target) -> Kernel:
    assert group.anchor and isinstance(op := group.anchor.op, Wgrad)
    (dy, x), (k, *taps, c), source = group.anchor.inputs, weights, Source("conv_wgrad_sliding")
    split, filter_tiles, channel_tiles = (
        Loop("split", partials.dims[0], LoopKind.DYNAMIC),
        k.extent // TILE,
        c.extent // TILE,
    )
    (images, _, height, width), (down, across) = dy.dims, op.geometry.axes
    stage_bytes = (6 * strip + 4 * 8) * PIXEL_BYTES + 16  # with its two mbarriers
    stages = min(MAX_STAGES, target.shared_bytes // stage_bytes)
    types = tensor_cores.spell(source, [dy, x], DataType_t.FLOAT)
    tensor_cores.define_wgmma(source, 3 * TILE, 2, types, [Side.ROW, Side.COLUMN])
    source.define(f"using Type = {TYPES[x.dtype].cuda};\n")
    source.constants(STRIP=strip, STAGES=stages, SMEM_BYTES=stages * stage_bytes)
    for name, value, pixels in (("dy", dy, strip), ("x", x, strip + 2)):
        dims, strides = (tuple(each[axis] for axis in (1, 3, 2, 0)) for each in (value.dims, value.strides))
        source.tensor_map(name, TensorMap(value, dims, tuple(2 * s for s in strides[1:]), (TILE, pixels, 1, 1)))
    steps = images * (height // 2) * (width // strip)
    for name, size in (("splits", split.extent), ("steps", steps), ("top", down.pre), ("left", across.pre)):
        source.integer(name, size)
    source.divisor("channel_tiles", channel_tiles)
    source.divisor("filter_tiles", filter_tiles)
    source.divisor("strips", width // strip)
    source.divisor("row_pairs", height // 2)
    walk = Nest.of([[split, flat(weights)]], [], [split], [k], [c], taps).inputs[0]
    Access(partials, walk).define(source, "Partials", Side.COLUMN, 2, source.pointer("partials", partials, True))
    blocks = split.extent * filter_tiles * channel_tiles
    return source.kernel("sliding_wgrad.cuh", blocks, THREADS, stages * stage_bytes)
