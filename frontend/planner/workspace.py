"""Lays out intermediate tensors so that those whose lifetimes do not overlap share memory."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from frontend.ir import ALIGNMENT, Role, Value
from frontend.ir.layout import round_up
from frontend.ir.sizes import gcd, is_fixed

# A named size's two factors are each aligned to this, so their product has the workspace's alignment.
_ROW_ALIGNMENT = 16


def lay_out_workspace(steps: Sequence[Iterable[Value]]) -> tuple[dict[Value, int], int]:
    """Given the tensors that each step touches, returns the offset of each virtual one, and the total size.

    Tensors whose sizes are multiples of one expression share an arena, which is laid out in units of that expression.
    They are placed in the order of the steps or largest first, whichever needs less.
    """
    lifetimes = dict[Value, tuple[int, int]]()  # the first and the last step
    for index, step in enumerate(steps):
        for value in (v.storage for v in step if v.role is Role.VIRTUAL):
            lifetimes[value] = lifetimes.get(value, (index,))[0], index
    counts = {value: gcd(value.nbytes) for value in lifetimes}
    arenas = defaultdict[int, list[Value]](list)  # by hash, as `==` takes a named size that happens to be 1 for 1
    for value, count in counts.items():
        arenas[value.nbytes // count if count else 1].append(value)

    offsets, total = dict[Value, int](), 0
    for unit in sorted(arenas, key=is_fixed):  # the fixed arena comes last, as its end need not be aligned
        scale, alignment = (1, ALIGNMENT) if is_fixed(unit) else (round_up(unit, _ROW_ALIGNMENT), _ROW_ALIGNMENT)
        by_size = sorted(arenas[unit], key=lambda value: -counts[value])
        lengths = {value: round_up(counts[value], alignment) for value in by_size}
        used = counts if is_fixed(unit) else lengths
        orders = sorted(by_size, key=lambda value: lifetimes[value][0]), by_size
        layouts = [_first_fit(order, lengths, lifetimes) for order in orders]
        ends = [max(start + used[value] for value, start in starts.items()) for starts in layouts]
        offsets |= {value: total + start * scale for value, start in layouts[ends.index(min(ends))].items()}
        total += scale * min(ends)
    return offsets, total


def _first_fit(
    order: Sequence[Value], lengths: Mapping[Value, int], lifetimes: Mapping[Value, tuple[int, int]]
) -> dict[Value, int]:
    """Places each tensor in turn at the lowest start that is free for all of its lifetime."""
    firsts, lasts = np.array([lifetimes[value] for value in order]).T
    ranges = list[tuple[int, int]]()
    for number, value in enumerate(order):
        start, (first, last) = 0, lifetimes[value]
        rivals = np.flatnonzero((firsts[:number] <= last) & (lasts[:number] >= first)).tolist()
        for taken, end in sorted(map(ranges.__getitem__, rivals)):
            if start + lengths[value] <= taken:
                break
            start = max(start, end)
        ranges.append((start, start + lengths[value]))
    return {value: start for value, (start, _) in zip(order, ranges, strict=True)}
