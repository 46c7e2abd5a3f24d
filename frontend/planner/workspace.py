"""Lays out intermediate tensors so that those whose lifetimes do not overlap share memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import add

import numpy as np

from frontend.ir import ALIGNMENT, Role, Value
from frontend.ir.layout import round_up
from frontend.ir.sizes import gcd, is_fixed

# A named size's two factors are each aligned to this, so their product has the workspace's alignment.
_ROW_ALIGNMENT = 16


def lay_out_workspace(steps: Sequence[Iterable[Value]]) -> tuple[dict[Value, int], int]:
    """Given the tensors that each step touches, returns the offset of each virtual one, and the total size.

    Tensors whose sizes are multiples of one expression share an arena, which is laid out in units of that expression.
    The largest are placed first: in the order of the steps, small ones would break up the space that large ones need.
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
        members = sorted(arenas[unit], key=lambda value: -counts[value])
        scale, alignment = (1, ALIGNMENT) if is_fixed(unit) else (round_up(unit, _ROW_ALIGNMENT), _ROW_ALIGNMENT)
        lengths = [round_up(counts[value], alignment) for value in members]
        starts = _first_fit(lengths, [lifetimes[value] for value in members])
        offsets |= {value: total + start * scale for value, start in zip(members, starts, strict=True)}
        total += scale * max(map(add, starts, map(counts.__getitem__, members) if is_fixed(unit) else lengths))
    return offsets, total


def _first_fit(lengths: Sequence[int], lifetimes: Sequence[tuple[int, int]]) -> list[int]:
    """Places each tensor in turn at the lowest start that is free for all of its lifetime."""
    firsts, lasts = np.array(lifetimes).T
    starts = list[int]()
    for number, (length, (first, last)) in enumerate(zip(lengths, lifetimes, strict=True)):
        start, rivals = 0, np.flatnonzero((firsts[:number] <= last) & (lasts[:number] >= first)).tolist()
        for rival in sorted(rivals, key=starts.__getitem__):
            if start + length <= starts[rival]:
                break
            start = max(start, starts[rival] + lengths[rival])
        starts.append(start)
    return starts
