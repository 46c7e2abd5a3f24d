"""Lays out intermediate tensors so that those which never live together share memory."""

from bisect import insort
from collections.abc import Iterable, Sequence

from ..ir import ALIGNMENT, Role, Value
from ..layout import round_up


def lay_out_workspace(steps: Sequence[Iterable[Value]]) -> tuple[dict[Value, int], int]:
    """Given the tensors that each step touches, returns the offset of each virtual one, and the total size."""
    touched = [dict.fromkeys(v.storage for v in step if v.role is Role.VIRTUAL) for step in steps]
    last_use = {value: index for index, values in enumerate(touched) for value in values}
    offsets: dict[Value, int] = {}
    live: list[Value] = []  # by offset
    for index, values in enumerate(touched):
        for value in sorted((v for v in values if v not in offsets), key=lambda v: -v.nbytes):
            offsets[value] = _first_gap(value.nbytes, live, offsets)
            insort(live, value, key=offsets.__getitem__)
        live = [value for value in live if last_use[value] > index]
    return offsets, max((offset + value.nbytes for value, offset in offsets.items()), default=0)


def _first_gap(size: int, live: list[Value], offsets: dict[Value, int]) -> int:
    start = 0
    for value in live:
        if start + size <= offsets[value]:
            break
        start = round_up(offsets[value] + value.nbytes, ALIGNMENT)
    return start
