"""Checks the addresses of a launch. Calls at new sizes pass here, so the usual case takes no loop in Python."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from operator import add, itemgetter, le, mod
from typing import Any

from frontend.errors import bad_buffer
from frontend.ir import Role, Value, layout, memory
from frontend.ir.size_text import named_evaluator

from .binding import workspace_value
from .executable import Executable, NamedSizes

MAX_ADDRESS = 2**63 - 1


def picker(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """As `itemgetter`, but it gives a tuple for any number of keys."""
    return itemgetter(*keys) if len(keys) > 1 else lambda items: (items[keys[0]],) if keys else ()


def overlapping(starts: Sequence[int], lengths: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The positions of each two spans that meet, the lower span first."""
    ends = list(map(add, starts, lengths))
    if all(map(le, sorted(ends), sorted(starts)[1:])):
        return
    reaching: list[int] = []
    for span in sorted(filter(lengths.__getitem__, range(len(starts))), key=starts.__getitem__):
        reaching = [other for other in reaching if ends[other] > starts[span]]
        yield from ((other, span) for other in reaching)
        reaching.append(span)


class AddressCheck:
    """Checks alignment, and that nothing written overlaps anything else."""

    def __init__(self, executable: Executable, bound: Sequence[Value]) -> None:
        values = [*bound, workspace_value(executable.workspace_size)]
        in_memory = [number for number, value in enumerate(values) if not (value.is_by_value or value.is_empty)]
        self._in_memory, self._may_share = picker(in_memory), executable.may_share
        self._values: tuple[Value, ...] = self._in_memory(values)
        self._alignments = [value.alignment for value in self._values]

    @cached_property
    def _lengths(self) -> Callable[[NamedSizes], list[int]]:
        """Only its offsets tell a ragged tensor's length."""
        return named_evaluator([0 if value.ragged_offset else value.nbytes for value in self._values])

    def __call__(self, addresses: Sequence[int], workspace: int, sizes: NamedSizes) -> None:
        starts = self._in_memory((*addresses, workspace))
        if starts and (min(starts) <= 0 or max(starts) > MAX_ADDRESS or any(map(mod, starts, self._alignments))):
            for value, start in zip(self._values, starts, strict=True):
                _check_start(value, start)
        for pair in overlapping(starts, self._lengths(sizes)):
            other, written = sorted(reversed(pair), key=lambda number: self._values[number].role is not Role.INPUT)
            if self._values[written].role is not Role.INPUT:
                self._check_apart(self._values[other], starts[other], self._values[written], starts[written], sizes)

    def _check_apart(self, other: Value, other_start: int, written: Value, start: int, sizes: NamedSizes) -> None:
        a, b = (value if value.is_fixed else value.at(sizes) for value in (other, written))
        is_in_place = (other_start, a.dims, a.dtype) == (start, b.dims, b.dtype)
        is_in_place = is_in_place and layout.same_strides(a.dims, a.strides, b.strides)
        if is_in_place and (a.role, b.role) == (Role.INPUT, Role.OUTPUT) and self._may_share(other, written):
            return
        remedy = "give it a buffer of its own" + (", or declare this with set_in_place" if is_in_place else "")
        if memory.overlap(memory.view(a, other_start), memory.view(b, start)):
            raise bad_buffer(f"the memory of {b.name!r} overlaps that of {a.name!r}; {remedy}")


def _check_start(value: Value, address: int) -> None:
    if not 0 < address <= MAX_ADDRESS:
        raise bad_buffer(f"{address:#x} is not a valid address for {value.name!r}")
    if address % value.alignment:
        remedy = "" if value.role is Role.VIRTUAL else "; declare a smaller one with set_alignment"
        raise bad_buffer(f"{value.name!r} is at {address:#x}, but its alignment is {value.alignment} bytes{remedy}")
