"""Convolutions whose groups have few channels, such as depthwise ones. Memory bounds them, not arithmetic."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.elementwise import kernel as elementwise
from frontend.backends.gpu.gemm.operand_layouts import as_given, repack
from frontend.backends.gpu.gemm.tap_reuse import with_taps_forwards
from frontend.ir.group import Group
from frontend.ir.loops import Nest, Side
from frontend.ops.conv.primitive import Convolution, Wgrad
from frontend.planner.candidate import Candidate, Declined

from . import grouped_simt, grouped_wgrad, grouped_wgrad_mma, planar
from .grouped_mma import TILES, MmaPhase

NAME = "narrow_groups"
MAX_CHANNELS = 8  # in a group


def candidates(group: Group, target: Target) -> list[Candidate]:
    anchor = group.anchor
    if not anchor or not isinstance(anchor.op, Convolution):
        raise Declined("it only does convolutions")
    conv, is_wgrad = anchor.op.geometry, isinstance(anchor.op, Wgrad)
    is_narrow = max(conv.channels, conv.filters) <= MAX_CHANNELS or (conv.groups > 1 and conv.channels == 1)
    is_planar = not is_wgrad and anchor.op.nest.sides[Side.K][-1].extent <= MAX_CHANNELS and planar.suits(group)
    if not (is_narrow or is_planar):
        raise Declined(f"it takes groups of up to {MAX_CHANNELS} channels")
    found = _with_channels_last(group, target) if is_narrow else []
    if is_planar and (planes := _by_phases(group, target, partial(_tiled, planar.PlanarPhase, planar.TILES))):
        lost = planar.scattering_microseconds(group, target)
        found = [*(replace(each, microseconds=each.microseconds + lost) for each in found), *planes]
    if not found:
        raise Declined("it cannot hold a row of this filter in registers")
    return [replace(candidate, engines=(NAME,)) for candidate in found]


def _with_channels_last(group: Group, target: Target) -> list[Candidate]:
    assert group.anchor and isinstance(op := group.anchor.op, Convolution)
    before, inputs = [], list(group.anchor.inputs)
    for number, value in enumerate(inputs[: 1 + isinstance(op, Wgrad)]):
        if value.dims[1] > 1 and value.strides[1] != 1:
            copy, inputs[number] = repack(value, 1, target)
            before.append(copy)
    group = replace(group, anchor=replace(group.anchor, inputs=tuple(inputs)))
    if isinstance(op, Wgrad):
        found = [*grouped_wgrad_mma.candidates(group, target), *grouped_wgrad.candidates(group, op.nest, target)]
    else:
        found = _by_phases(group, target, partial(_tiled, MmaPhase, TILES), grouped_simt.candidates)
    return [candidate.between(before) for candidate in found]


def _by_phases(
    group: Group, target: Target, *kernels: Callable[[Group, list[Nest], Target], list[Candidate]]
) -> list[Candidate]:
    """Each candidate launches a kernel for each phase."""
    nests = as_given(group).nests
    empty = [elementwise.summation(group, nest, target) for nest in nests if not nest.sizes[Side.K]]
    phases = [with_taps_forwards(nest) for nest in nests if nest.sizes[Side.K]]
    return [candidate.between([], empty) for kernel in kernels for candidate in kernel(group, phases, target)]


def _tiled(
    kind: type[MmaPhase | planar.PlanarPhase], tiles: Sequence[Any], group: Group, nests: list[Nest], target: Target
) -> list[Candidate]:
    phases, found = [kind(group, nest, target) for nest in nests], []
    for tile in tiles:
        if phases and all(phase.allows(tile) for phase in phases):
            first, *others = (phase.candidate(tile, len(phases)) for phase in phases)
            found.append(first.between([], others))
    return found
