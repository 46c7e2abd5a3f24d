"""Reorders a convolution's loops, so that its filter taps reuse the input in shared memory or in L2."""

from dataclasses import replace
from typing import NamedTuple

from frontend.ir.layout import round_up
from frontend.ir.loops import Loop, Nest, Side
from frontend.ir.sizes import maximum, minimum


class TapReuse(NamedTuple):
    """The filter taps along an image row that share one TMA load of its pixels."""

    taps: int = 1
    step: int = 0  # between two taps, in pixels

    @property
    def halo(self) -> int:
        """The pixels that a tile loads beyond its own."""
        return (self.taps - 1) * self.step


def with_taps_forwards(nest: Nest) -> Nest:
    """Reverses the tap loops that move backwards through the input, as dgrad's do."""
    backwards = [tap for tap in nest.sides[Side.K] if any(index.step(tap) < 0 for index in nest.inputs[0].indices)]
    flips = {tap: tap * -1 + (tap.extent - 1) for tap in backwards}
    return nest.substitute(flips)


def with_channel_blocks_outermost(nest: Nest, block: int) -> Nest:
    """Orders K as (channel block, taps, channel), so that all taps read a block of channels while it is in L2."""
    *taps, channel = nest.sides[Side.K]
    if not taps:
        return nest
    outer, inner = Loop("channel_block", channel.extent // block), replace(channel, extent=block)
    return nest.substitute({channel: outer * block + inner}).with_input_side(Side.K, [outer, *taps, inner])


def with_tap_reuse(nest: Nest, width: int, multiple: int = 1) -> tuple[Nest, TapReuse] | None:
    """Makes M run over padded image rows of this width, so that a horizontal tap is only a shift along M.

    Neighbouring image rows share the padding between them. Outputs on the padding are out of range, and not stored.
    A padded row is a `multiple` of so many pixels.
    """
    nest = with_taps_forwards(nest)
    (x, w), (_, (*outer, pixel), _, (*taps, _)) = nest.inputs, nest.sides
    seen = x.indices[-1]
    if not (outer and taps) or taps[-1].extent == 1 or seen.step(pixel) != 1:
        return None
    reuse = TapReuse(taps[-1].extent, seen.step(taps[-1]))
    first, last = seen.extremes(x.loops)
    shared_zeros = maximum(0, minimum(min(-first, reuse.halo), last + 1 - width))
    rows = [*outer, replace(pixel, extent=round_up(pixel.extent + reuse.halo - shared_zeros, multiple))]
    walks = [walk.with_side(Side.ROW, rows) for walk in (x.substitute({taps[-1]: 0}), w, nest.output)]
    return Nest(tuple(walks[:2]), walks[2]), reuse
