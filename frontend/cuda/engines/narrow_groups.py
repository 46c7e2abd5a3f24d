"""Convolutions whose groups have few channels, depthwise ones above all. They are bound by memory, not by products."""

from dataclasses import dataclass, replace
from math import gcd

from ...backend import Candidate, Declined
from ...dtypes import TYPES
from ...ir import Value
from ...layout import ceil_div
from ...loops import Loop, Nest, Side, Walk, count, flat
from ...ops.conv_passes import Convolution, Wgrad
from ...ops.nested import Contract, Remap, remap, temporary
from ...planning.group import Group
from ..access import VECTOR_BYTES, Access
from ..expressions import instructions
from ..fused import define_epilogue
from ..kernel import Kernel
from ..source import Source
from ..target import Target
from . import threads
from .operands import as_given, repack
from .patches import TILES, Patches
from .threads import soft_maximum
from .windows import with_taps_forwards

NAME = "narrow_groups"
MAX_CHANNELS, MAX_TAPS = 8, 15  # in a group, and along a row of the image
REGISTERS = 150  # for sums and inputs
WIDTHS, STRIPS = (8, 4, 2, 1), (1, 2, 4, 7, 8)
STRIP_SLOWDOWN = 1.2  # measured on Hopper, over the limits of memory and instructions
THREADS_PER_SM = 4096  # that a sum should be spread over


def candidates(group: Group, target: Target) -> list[Candidate]:
    anchor = group.anchor
    if not anchor or not isinstance(anchor.op, Convolution):
        raise Declined("it only does convolutions")
    conv = anchor.op.geometry
    if max(conv.channels, conv.filters) > MAX_CHANNELS and (conv.groups == 1 or conv.channels > 1):
        raise Declined(f"it takes groups of up to {MAX_CHANNELS} channels")
    before, inputs = [], list(anchor.inputs)
    for number, value in enumerate(inputs[: 2 if isinstance(anchor.op, Wgrad) else 1]):
        if value.dims[1] > 1 and value.strides[1] != 1:
            copy, inputs[number] = repack(value, 1, target)
            before.append(copy)
    group = replace(group, anchor=replace(anchor, inputs=tuple(inputs)))
    found = [_sum_in_steps(group, anchor.op.nest, target)] if isinstance(anchor.op, Wgrad) else _sliding(group, target)
    return [replace(candidate, engines=(NAME,)).between(before) for candidate in found]


def _sum_in_steps(group: Group, nest: Nest, target: Target) -> Candidate:
    """A long sum with few results, as a filter's gradient is. Its outer loops are summed by later kernels."""
    assert group.anchor
    batch, row, column, depth = nest.sides
    free = [*column[:-1], *batch, *row, *column[-1:]]  # taps first, so that channels stay contiguous
    cut = 0
    while cut < len(depth) - 1 and count([*depth[:cut], *free]) < THREADS_PER_SM * target.sms:
        cut += 1
    if count(depth[:cut]) == 1:
        return threads.summation(group, nest, target)
    partials = temporary((count(depth[:cut]), count(free)), group.anchor.arithmetic)
    at = [flat(depth[:cut]), flat(free)]
    first = Nest.of([walk.indices for walk in nest.inputs], at, column=[*depth[:cut], *free], depth=depth[cut:])
    rest = Nest.of([at], nest.output.indices, column=free, depth=depth[:cut])
    inner = replace(group.anchor, op=Contract(partials.dims, first), outputs=(partials,))
    outer = replace(group.anchor, op=Remap(group.dims, rest, "sum_of_splits"), inputs=(partials,))
    return _sum_in_steps(replace(group, anchor=outer), rest, target).between(
        [threads.summation(Group.of(inner), first, target)]
    )


def _sliding(group: Group, target: Target) -> list[Candidate]:
    """Fprop and dgrad, with a kernel for each phase."""
    nests = as_given(group).nests
    empty = [threads.summation(group, nest, target) for nest in nests if not nest.sizes[Side.DEPTH]]
    phases = [with_taps_forwards(nest) for nest in nests if nest.sizes[Side.DEPTH]]
    found = [*_patches(group, phases, target), *_strips(group, phases, target)]
    if not found:
        raise Declined("it cannot hold a row of this filter in registers")
    return [candidate.between([], empty) for candidate in found]


def _strips(group: Group, nests: list[Nest], target: Target) -> list[Candidate]:
    phases = [_Phase.of(group, nest, target) for nest in nests]
    found = []
    for width in WIDTHS:
        for strip in STRIPS:
            if phases and all(phase.allows(width, strip) for phase in phases):
                first, *others = (phase.candidate(width, strip, len(phases), target) for phase in phases)
                found.append(first.between([phase.weights for phase in phases], others))
    return found


def _patches(group: Group, nests: list[Nest], target: Target) -> list[Candidate]:
    phases, found = [Patches(group, nest, target) for nest in nests], []
    for tile in TILES:
        if phases and all(phase.allows(tile) for phase in phases):
            first, *others = (phase.candidate(tile, len(phases)) for phase in phases)
            found.append(first.between([], others))
    return found


@dataclass(frozen=True)
class _Phase:
    group: Group
    nest: Nest
    weights: Candidate  # rearranges the filter
    w: Access

    @staticmethod
    def of(group: Group, nest: Nest, target: Target) -> "_Phase":
        """The filter gets its output channels innermost, and its arithmetic type."""
        assert group.anchor
        (g,), _, (k,), (*outer, tap, c) = nest.sides
        indices, source = nest.inputs[1].indices, group.anchor.inputs[1]
        w: Value = temporary((count(outer), count([tap, c]), count([g, k])), group.anchor.arithmetic, source=source)
        at = (flat(outer), flat([tap, c]), flat([g, k]))
        weights = threads.copy(
            remap("repack", source, w, Nest.of([indices], at, column=[*outer, tap, c, g, k])), target
        )
        return _Phase(group, nest, weights, Access(w, Walk(((), (tap, c), (g, k), tuple(outer)), at)))

    def shape(self, width: int, strip: int) -> dict[str, int]:
        _, (*_, pixel), (k,), (*_, tap, c) = self.nest.sides
        index = self.nest.inputs[0].indices[-1]
        stride, dilation = index.step(pixel), index.step(tap)
        sizes = dict(WIDTH=width, STRIP=strip, FILTERS=k.extent, CHANNELS=c.extent, TAPS=tap.extent)
        return sizes | dict(STRIDE=stride, DILATION=dilation)

    def inputs(self, width: int, strip: int) -> tuple[int, int]:
        """The pixels that a thread holds, and the channels of each."""
        shape = self.shape(width, strip)
        span = (strip - 1) * shape["STRIDE"] + (shape["TAPS"] - 1) * shape["DILATION"] + 1
        return span, ceil_div(width, shape["FILTERS"]) * shape["CHANNELS"]

    def allows(self, width: int, strip: int) -> bool:
        groups, _, filters, _ = self.nest.sizes
        (span, channels), taps = self.inputs(width, strip), self.shape(width, strip)["TAPS"]
        registers = (strip * width + min(span, strip * taps) * channels) * self.w.size // 4
        divides = groups * filters % width == 0 and 0 in (width % filters, filters % width)
        return divides and registers <= REGISTERS and span <= REGISTERS and taps <= MAX_TAPS

    def candidate(self, width: int, strip: int, share: int, target: Target) -> Candidate:
        assert self.group.anchor
        (span, channels), shape = self.inputs(width, strip), self.shape(width, strip)
        x_bytes = TYPES[self.group.anchor.inputs[0].dtype].size * channels
        products = shape["TAPS"] * shape["CHANNELS"]
        loads = min(span, strip * shape["TAPS"]) * (channels + 5 * ceil_div(x_bytes, VECTOR_BYTES))
        step = products * (strip * width + 2 * ceil_div(width, 4)) + loads + 20
        stores = 10 + 4 * width / Access(self.group.stores[0], self._output).vector(Side.COLUMN, width) ** 2
        each = self.w.value.dims[0] * step + strip * (width * (1 + instructions(self.group.epilogue)) + stores) + 60
        total = self._threads(width, strip)
        issued = each * max(total / (target.sms * 96), 3) / target.megahertz
        tensors = [self.group.anchor.inputs[0], *self.group.loads, *self.group.stores]
        microseconds = threads.LAUNCH_MICROSECONDS + STRIP_SLOWDOWN * soft_maximum(
            issued, threads.memory_microseconds(tensors, target) / share
        )
        return Candidate(
            (NAME,), f"{width} channels by {strip} pixels", microseconds, lambda: [self._kernel(width, strip)]
        )

    @property
    def _output(self) -> Walk:
        (g,), (*lines, pixel), (k,), _ = self.nest.sides
        return Walk((tuple(lines), (pixel,), (g, k), ()), self.nest.output.indices)

    def _threads(self, width: int, strip: int) -> int:
        lines, pixels, channels, _ = map(count, self._output.sides)
        return lines * ceil_div(pixels, strip) * channels // width

    def _kernel(self, width: int, strip: int) -> Kernel:
        assert self.group.anchor
        (g,), (*lines, pixel), (k,), (*outer, tap, c) = self.nest.sides
        (*indices, last), (span, channels) = self.nest.inputs[0].indices, self.inputs(width, strip)
        strips, shape = ceil_div(pixel.extent, strip), self.shape(width, strip)
        along = Loop("along", (strips - 1) * strip * shape["STRIDE"] + span, is_dynamic=True)
        x = Walk((tuple(lines), (along,), (g, c), tuple(outer)), (*indices, along * 1 + last.offset))

        source = Source(f"{self.group.anchor.op.label}_strips")
        source.constants(THREADS=threads.THREADS, UNROLL=count(outer) if count([*outer, tap, c]) <= 9 else 1, **shape)
        source.define(f"using Sum = {TYPES[self.group.anchor.arithmetic].cuda};\n")
        source.integer("threads", self._threads(width, strip))
        source.integer("rows", pixel.extent)
        source.divisor("strips", strips)
        source.divisor("vectors", count([g, k]) // width, is_dynamic=False)
        source.size("depth", tuple(outer))
        Access(self.group.anchor.inputs[0], x).define_input(source, "A", Side.COLUMN, gcd(channels, VECTOR_BYTES))
        self.w.define_input(source, "B", Side.COLUMN, width)
        define_epilogue(source, self.group, self._output)
        return source.kernel("strips.cuh", ceil_div(self._threads(width, strip), threads.THREADS), threads.THREADS)
