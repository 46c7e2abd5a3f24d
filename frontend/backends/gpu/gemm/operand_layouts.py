"""Brings a GEMM's operands into layouts that tiled kernels load well. Each way to do so is a route."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from math import lcm, prod
from typing import NamedTuple

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import VECTOR_BYTES, Access
from frontend.backends.gpu.elementwise import kernel as elementwise
from frontend.ir import Node, Value
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.layout import channels_last, reshaped_strides, round_up
from frontend.ir.loops import Loop, LoopKind, Loops, Nest, Side, Walk, axis_loops, flat
from frontend.ir.sizes import gcd, is_multiple, typical
from frontend.ops.contraction import Contraction
from frontend.ops.conv.primitive import Fprop, Indices, Wgrad
from frontend.ops.matmul import Matmul
from frontend.ops.nested import NestedContraction, remap, temporary
from frontend.ops.window import Axis
from frontend.planner.candidate import Candidate, Declined

MAX_PHASES = 64  # of a strided dgrad; each phase is a launch
FEW_CHANNEL_BYTES = 32
LINE_BYTES = 128  # of a cache line
SWIZZLE_BYTES = (128, 64, 32)  # TMA's swizzle widths
OUTER_SIDES = (Side.ROW, Side.COLUMN)


class Variant(Enum):
    """How a route differs from reading the operands in place. "Whole lines" are rows padded to a swizzle width."""

    REPACKED = "repacked"
    A_IN_WHOLE_LINES = "A in whole lines"
    B_IN_WHOLE_LINES = "B in whole lines"
    A_AND_B_IN_WHOLE_LINES = "A and B in whole lines"
    GROUPS_MERGED = "groups merged"
    TAPS_AS_CHANNELS = "taps as channels"
    IN_ONE_LAUNCH = "in one launch"
    SLIDING = "sliding"


_IN_WHOLE_LINES = {
    (0,): Variant.A_IN_WHOLE_LINES,
    (1,): Variant.B_IN_WHOLE_LINES,
    (0, 1): Variant.A_AND_B_IN_WHOLE_LINES,
}


@dataclass(frozen=True)
class Route:
    """The kernels that prepare a contraction's operands, and the loop nest of each GEMM launch that follows."""

    variants: tuple[Variant, ...]
    before: tuple[Candidate, ...]
    group: Group  # its anchor reads the prepared operands
    nests: tuple[Nest, ...]
    along: tuple[Side, ...]  # each operand's major side: the one with the smallest stride

    @property
    def anchor(self) -> Node:
        assert self.group.anchor
        return self.group.anchor


class ContiguousRun(NamedTuple):
    """A tensor's innermost contiguous run, in bytes."""

    length: int
    alignment: int  # of each run's start, up to a cache line

    @staticmethod
    def of(value: Value) -> ContiguousRun:
        *outer, inner = [axis for axis in value.order if value.dims[axis] > 1] or [0]
        size = TYPES[value.dtype].size
        return ContiguousRun(
            typical(value.dims[inner]) * size, gcd(LINE_BYTES, *(value.strides[axis] * size for axis in outer))
        )

    def straddling(self, length: int) -> float:
        """The share of loads of so many bytes that touch two cache lines."""
        length = min(length, self.length)
        return (length - gcd(length, self.alignment)) / LINE_BYTES


def swizzle_bytes(length: int, options: Sequence[int] = SWIZZLE_BYTES) -> int:
    """The swizzle width that wastes least on a run of `length` bytes, given that narrow ones load slowly."""
    return min(options, key=lambda width: round_up(typical(length), width) * (1 + 16 / width))


def as_given(group: Group) -> Route:
    """The route that reads the operands in place."""
    anchor = group.anchor
    assert anchor and isinstance(anchor.op, Contraction)
    if anchor.op.phase_count > MAX_PHASES:
        raise Declined(f"it would take a launch for each of the stride's {anchor.op.phase_count} phases")
    if not group.prologue:
        anchor = _with_batch_as_rows(anchor)
    assert isinstance(anchor.op, Contraction)
    nests = tuple(anchor.op.phases)
    along = tuple(map(_nearest_side, anchor.inputs, nests[0].inputs, OUTER_SIDES))
    return Route((), (), replace(group, anchor=anchor), nests, along)


def aligned_routes(group: Group, target: Target) -> list[Route]:
    """The routes on which both operands can be loaded in aligned 16-byte vectors."""
    routes = as_given(group), _with_taps_as_channels(group, target), _with_groups_merged(group)
    return [_aligned(route, target) for route in routes if route]


def whole_line_routes(group: Group, target: Target) -> list[Route]:
    """Routes that pad an operand's rows to a swizzle width. Misaligned rows load half as fast, so a copy may pay."""
    route = as_given(group)
    runs = enumerate(map(ContiguousRun.of, route.anchor.inputs))
    odd = [number for number, (length, alignment) in runs if alignment < swizzle_bytes(length)]
    return [
        replace(_aligned(route, target, numbers), variants=(variant,))
        for numbers, variant in _IN_WHOLE_LINES.items()
        if set(numbers) <= set(odd)
    ]


def repack(value: Value, inner_axis: int, target: Target, multiple: int = VECTOR_BYTES) -> tuple[Candidate, Value]:
    """Copies a tensor so that `inner_axis` is contiguous, and zero-padded to a multiple of so many bytes."""
    dims = list(value.dims)
    dims[inner_axis] = round_up(dims[inner_axis], multiple // TYPES[value.dtype].size)
    order = (*(axis for axis in value.order if axis != inner_axis), inner_axis)
    result, loops = temporary(tuple(dims), value.dtype, order, source=value), axis_loops(dims, fixed=[inner_axis])
    return elementwise.copy(remap("repack", value, result, Nest.of([loops], loops, column=loops)), target), result


def is_pixels(loops: Loops) -> bool:
    return bool(loops) and loops[-1].kind is LoopKind.PIXEL


def with_k_padded(nest: Nest, multiple: int) -> Nest:
    """Pads the innermost K loop, unless that would read the next group's channels in place of zeros."""
    *outer, inner = nest.sides[Side.K]
    if is_multiple(inner.extent, multiple):
        return nest
    for walk in nest.inputs:
        if any(loop.extent > 1 and loop != inner and walk.axes(loop) == walk.axes(inner) for loop in walk.loops):
            return nest
    return nest.with_input_side(Side.K, [*outer, replace(inner, extent=round_up(inner.extent, multiple))])


def _vector_elements(value: Value) -> int:
    return VECTOR_BYTES // TYPES[value.dtype].size


def _nearest_side(value: Value, walk: Walk, outer: Side) -> Side:
    def nearest(side: Side) -> float:
        found = Access(value, walk).merged_loops[side]
        return abs(typical(found[0].moves[0])) if found and found[0].moves[0] else float("inf")

    return min((Side.K, outer), key=nearest)


def _aligned(route: Route, target: Target, in_whole_lines: Collection[int] = ()) -> Route:
    """Repacks each operand that cannot be loaded in 16-byte vectors, and pads those numbered in `in_whole_lines`."""
    before, inputs, along = list(route.before), list[Value](), []
    for value, walk, outer in zip(route.anchor.inputs, route.nests[0].inputs, OUTER_SIDES, strict=True):
        # Tensor cores read only 16-bit operands transposed.
        sides = [side for side in (Side.K, outer) if not is_pixels(walk.sides[side])]
        sides = sides if TYPES[value.dtype].size == 2 else sides[:1]
        ready = [side for side in sides if _lies_along(value, walk, walk.sides[side][-1])]
        side, is_lengthened = (ready or sides)[0], len(inputs) in in_whole_lines
        if is_lengthened or not ready:
            axis = walk.axes(walk.sides[side][-1])[0]
            multiple = swizzle_bytes(value.dims[axis] * TYPES[value.dtype].size) if is_lengthened else VECTOR_BYTES
            copy, value = repack(value, axis, target, multiple)
            before.append(copy)
        inputs.append(value)
        along.append(side)
    nests = [n if is_pixels(n.sides[Side.K]) else with_k_padded(n, _vector_elements(inputs[0])) for n in route.nests]
    variants = route.variants or ((Variant.REPACKED,) if before else ())
    group = replace(route.group, anchor=replace(route.anchor, inputs=tuple(inputs)))
    return Route(variants, tuple(before), group, tuple(nests), tuple(along))


def _lies_along(value: Value, walk: Walk, loop: Loop) -> bool:
    """Whether the tensor can be loaded in aligned 16-byte vectors along this loop."""
    (inner,) = walk.axes(loop)
    batch_axes = {axis for batch in walk.sides[Side.BATCH] for axis in walk.axes(batch)}
    tiled_axes = {axis for side in walk.sides[Side.ROW :] for other in side for axis in walk.axes(other)}
    others = [axis for axis, dim in enumerate(value.dims) if dim > 1 and axis != inner]
    return (
        value.alignment >= VECTOR_BYTES
        and loop.kind is not LoopKind.GROUPED
        and walk.indices[inner].step(loop) == 1
        and (value.strides[inner] == 1 or value.dims[inner] == 1)
        and all(is_multiple(value.strides[axis], _vector_elements(value)) for axis in others)
        and all(value.strides[axis] or axis in batch_axes - tiled_axes for axis in others)
    )


def _with_batch_as_rows(anchor: Node) -> Node:
    """Folds the batch into M if all its matrices share B. One taller GEMM fills its tiles better."""
    op, (a, b) = anchor.op, anchor.inputs
    if not isinstance(op, Matmul) or prod(op.b[:-2]) > 1 or prod(op.a[:-2]) == 1:
        return anchor
    dims = (prod(op.a[:-1]), op.a[-1])
    strides = reshaped_strides(a.dims, a.strides, dims)
    if strides is None:
        return anchor
    output = op.nest.output
    output = output.with_side(Side.ROW, (*output.sides[Side.BATCH], *output.sides[Side.ROW])).with_side(Side.BATCH, ())
    tall = Matmul((dims[0], op.b[-1]), dims, op.b[-2:]).nest
    inputs = (a.viewed(dims, strides), b.viewed(b.dims[-2:], b.strides[-2:]))
    return replace(anchor, op=NestedContraction(op.dims, replace(tall, output=output)), inputs=inputs)


def _with_groups_merged(group: Group) -> Route | None:
    """For wgrad: treats neighbouring groups as one, so that their channels fill a swizzle width.

    This also computes cross-group products; their indices are out of range, so they are not stored.
    """
    anchor = group.anchor
    if not anchor or not isinstance(op := anchor.op, Wgrad) or group.reductions:
        return None
    conv, size = op.geometry, TYPES[anchor.inputs[1].dtype].size
    merged = gcd(conv.groups, SWIZZLE_BYTES[0] // (conv.channels * size) or 1)
    # The epilogue predicates pairs of columns, so a group needs at least two channels.
    if size != 2 or merged == 1 or conv.channels == 1 or merged * conv.channels * size not in SWIZZLE_BYTES:
        return None
    wide = replace(conv, groups=conv.groups // merged, channels=merged * conv.channels, filters=merged * conv.filters)
    (_, _, c, k), g, own, other = conv.loops, wide.loops[1], Loop("own", merged), Loop("other", merged)
    w_at: Indices = [flat([g, own, k]), flat([other, c]) + own * -conv.channels, *conv.w_at(conv.taps)[2:]]
    output = Nest.of([], w_at, [g], [own, k], [*conv.taps, other, c]).output
    anchor = replace(anchor, op=NestedContraction(op.dims, replace(Wgrad(wide.w, wide).nest, output=output)))
    return replace(as_given(replace(group, anchor=anchor)), variants=(Variant.GROUPS_MERGED,))


def _with_taps_as_channels(group: Group, target: Target) -> Route | None:
    """For few channels, as in an RGB image: folds the filter's width into the channels.

    In a padded channels-last copy, the pixels under one filter row are contiguous. A view with overlapping pixels
    presents them as the channels of a filter that is one tap wide.
    """
    anchor = group.anchor
    if not anchor or not isinstance(op := anchor.op, Fprop | Wgrad):
        return None
    conv, x = op.geometry, anchor.inputs[isinstance(op, Wgrad)]
    (*outer_axes, last), size = conv.axes, TYPES[x.dtype].size
    if conv.groups > 1 or last.dilation > 1 or last.window == 1 or conv.channels * size > FEW_CHANNEL_BYTES:
        return None
    if isinstance(op, Wgrad) and size != 2:
        return None
    channels, window = (
        round_up(conv.channels, _vector_elements(x) // gcd(_vector_elements(x), last.stride)),
        last.window,
    )
    if isinstance(op, Wgrad):  # Pad N to a swizzle width. The added taps' outputs are out of range.
        window = round_up(window * channels, lcm(channels, 32 if window * channels <= 32 else 64)) // channels
    length = round_up(
        (last.positions - 1) * last.stride + window, _vector_elements(x) // gcd(_vector_elements(x), channels)
    )
    folded = replace(conv, channels=window * channels, axes=(*outer_axes, Axis(last.positions)), flipped=False)
    (n, _, _, k), c, along = conv.loops, Loop("c", channels), Loop("along", length, LoopKind.DYNAMIC)
    pixels, taps = conv.pixels[:-1], (*conv.taps[:-1], replace(conv.taps[-1], extent=window))
    w_at: Indices = [k, c, *conv.w_at(taps)[2:]]

    image_rows = temporary((*x.dims[:1], *x.dims[2:-1], length * channels), x.dtype, source=x)
    x_nest = Nest.of(
        [[n, c, *pixels, along * 1 - last.pre]], [n, *pixels, along * channels + c], column=[n, *pixels, along, c]
    )
    view = image_rows.viewed(folded.x, (image_rows.strides[0], 1, *image_rows.strides[1:-1], last.stride * channels))
    before = [remap("repack", x, image_rows, x_nest)]
    if isinstance(op, Wgrad):
        nest = replace(Wgrad(folded.w, folded).nest, output=Nest.of([], w_at, [], [k], [*taps, c]).output)
        anchor = replace(anchor, op=NestedContraction(op.dims, nest), inputs=(anchor.inputs[0], view))
    else:
        w = anchor.inputs[1]
        filters = temporary(folded.w, w.dtype, channels_last(len(w.dims)), source=w)
        w_nest = Nest.of([w_at], [k, taps[-1] * channels + c, *taps[:-1], 0], column=[k, *taps, c])
        before.append(remap("repack", w, filters, w_nest))
        anchor = replace(anchor, op=Fprop(folded.y, folded), inputs=(view, filters))
    route = as_given(replace(group, anchor=anchor))
    return replace(
        route, variants=(Variant.TAPS_AS_CHANNELS,), before=tuple(elementwise.copy(node, target) for node in before)
    )
