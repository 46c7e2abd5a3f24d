"""Tells where one view of some memory lies within another, so that work on the whole can be done for that part."""

from __future__ import annotations

from dataclasses import dataclass
from operator import itemgetter, mul

from frontend.ir import Value, layout
from frontend.ir.dtypes import TYPES
from frontend.ir.layout import Dims
from frontend.ir.sizes import is_fixed, is_never_negative


@dataclass(frozen=True)
class Window:
    """Slices of a tensor whose axes may have been split and reordered, such as the first half of each head."""

    dims: Dims
    starts: Dims  # along each axis of the whole
    moves: tuple[tuple[int, int], ...]  # for each of its own axes: the axis of the whole that it runs along, and a step

    @staticmethod
    def of(part: Value, whole: Value) -> Window | None:
        """Takes two views of one storage."""
        axes = [axis for axis in whole.order if whole.dims[axis] != 1]
        steps = [0 if dim == 1 else stride for dim, stride in zip(part.dims, part.strides, strict=True)]
        if not is_fixed(part.offset, whole.offset, *steps, *(whole.strides[axis] for axis in axes)):
            return None
        starts, rest = [0] * len(whole.dims), (part.offset - whole.offset) // TYPES[whole.dtype].size
        for axis in axes:
            starts[axis], rest = divmod(rest, whole.strides[axis])
        moves, ends = [], list(starts)
        for dim, step in zip(part.dims, steps, strict=True):
            along = next((axis for axis in axes if step % whole.strides[axis] == 0), None)
            if along is None:
                return None
            moves.append((along, step // whole.strides[along]))
            ends[along] += (dim - 1) * moves[-1][1]
        is_inside = all(is_never_negative(dim - 1 - end) for dim, end in zip(whole.dims, ends, strict=True))
        return Window(part.dims, tuple(starts), tuple(moves)) if is_inside and min(starts) >= 0 and not rest else None

    def axes_along(self, whole_axis: int) -> list[int]:
        """Its own axes that run along an axis of the whole, from the outermost inwards."""
        axes = (axis for axis, (along, step) in enumerate(self.moves) if along == whole_axis and step)
        return sorted(axes, key=lambda axis: -self.moves[axis][1])

    def covers(self, whole: Dims, repeats: tuple[int, int]) -> bool:
        """Whether it has each element of the whole once, if it `repeats` along the last axis: by a step, so often."""
        for whole_axis, extent in enumerate(whole):
            loops = [(self.moves[axis][1], self.dims[axis]) for axis in self.axes_along(whole_axis)]
            loops += [repeats] if whole_axis == len(whole) - 1 and repeats[1] > 1 else []
            covered = 1
            for step, count in sorted(loops, key=itemgetter(0)):
                if step != covered:
                    return False
                covered *= count
            if covered != extent:
                return False
        return all(step or dim == 1 for dim, (_, step) in zip(self.dims, self.moves, strict=True))

    def onto(self, value: Value, kept: int = 0) -> Value:
        """The same part of a value that broadcasts to the whole, and then has `kept` further axes."""
        if value.is_scalar:
            return value
        rank = len(self.starts)
        padded = (1,) * (rank + kept - len(value.dims)) + value.dims
        old = layout.broadcast_strides(value.dims, value.strides, rank + kept)
        dims = (1 if padded[axis] == 1 else dim for dim, (axis, _) in zip(self.dims, self.moves, strict=True))
        strides = (old[axis] * step for axis, step in self.moves)
        return value.viewed((*dims, *padded[rank:]), (*strides, *old[rank:]), sum(map(mul, self.starts, old)))
