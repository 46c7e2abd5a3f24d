"""Delays each group that writes in place until the old values have been read, as far as its own readers allow."""

from collections.abc import Sequence
from math import inf

from frontend.ir import Value
from frontend.ir.group import Group


def order_writes(groups: Sequence[Group]) -> list[Group]:
    readers: dict[Value, list[int]] = {}
    for index, group in enumerate(groups):
        for value in {value.storage for node in group.nodes for value in node.inputs}:
            readers.setdefault(value, []).append(index)

    def position(index: int) -> float:
        stores = {value.storage for value in groups[index].results}
        last_old = max((readers[v.in_place_of][-1] for v in stores if v.in_place_of in readers), default=index)
        if last_old <= index:
            return index
        first_new = min((reader for v in stores for reader in readers.get(v, []) if reader > index), default=inf)
        return last_old + 0.5 if last_old < first_new else index

    return [groups[index] for index in sorted(range(len(groups)), key=position)]
