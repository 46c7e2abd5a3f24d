"""Checks the addresses of a launch. Calls at new sizes pass here, so the usual case takes no loop in Python."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from operator import itemgetter, le
from typing import Any

from frontend.errors import bad_buffer
from frontend.ir import Role, Value, layout, memory
from frontend.ir.size_text import Code

from .binding import workspace_value
from .executable import Executable, NamedSizes

MAX_ADDRESS = 2**63 - 1


def picker(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """As `itemgetter`, but it gives a tuple for any number of keys."""
    return itemgetter(*keys) if len(keys) > 1 else lambda items: (items[keys[0]],) if keys else ()


def overlapping(starts: Sequence[int], ends: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The positions of each two spans that meet, the lower span first."""
    reaching: list[int] = []
    for span in sorted((n for n, start in enumerate(starts) if ends[n] > start), key=starts.__getitem__):
        reaching = [other for other in reaching if ends[other] > starts[span]]
        yield from ((other, span) for other in reaching)
        reaching.append(span)


class AddressCheck:
    """Checks alignment, and that nothing written overlaps anything else."""

    def __init__(self, executable: Executable, bound: Sequence[Value]) -> None:
        values = [*bound, workspace_value(executable.workspace_size)]
        self._numbers = [number for number, value in enumerate(values) if not (value.is_by_value or value.is_empty)]
        self._values, self._count = [values[number] for number in self._numbers], len(values)
        self._may_share = executable.may_share
        self._accepted: object = None  # the last spans that met harmlessly, as those of a KV cache do at every token

    @cached_property
    def _spans(self) -> Callable[..., tuple[bool, list[int], list[int]]]:
        """Tells whether the addresses are aligned, and gives the starts and ends of the values that are in memory."""
        code, starts = Code(), [f"a{number}" for number in self._numbers]
        pairs = list(zip(starts, self._values, strict=True))
        is_aligned = f"not any([{', '.join(f'{start} % {value.alignment}' for start, value in pairs)}])"
        # Only its offsets tell a ragged tensor's length.
        ends = ", ".join(f"{start} + {code.of(0 if value.ragged_offset else value.nbytes)}" for start, value in pairs)
        parameters = ", ".join(["sizes", *(f"a{number}" for number in range(self._count))])
        return code.function(parameters, f"{is_aligned}, [{', '.join(starts)}], [{ends}]")

    def __call__(self, addresses: Sequence[int], workspace: int, sizes: NamedSizes) -> None:
        is_aligned, starts, ends = self._spans(sizes, *addresses, workspace)
        ordered = sorted(starts)
        if ordered and not (is_aligned and ordered[0] > 0 and ordered[-1] <= MAX_ADDRESS):
            for value, start, end in zip(self._values, starts, ends, strict=True):
                if end > start or value.ragged_offset:  # some named sizes may need no workspace
                    _check_start(value, start)
        if all(map(le, sorted(ends), ordered[1:])):  # each span ends before the next starts
            return
        if (spans := (starts, ends, dict(sizes))) == self._accepted:
            return
        for pair in overlapping(starts, ends):
            other, written = sorted(reversed(pair), key=lambda number: self._values[number].role is not Role.INPUT)
            if self._values[written].role is not Role.INPUT:
                self._check_apart(self._values[other], starts[other], self._values[written], starts[written], sizes)
        self._accepted = spans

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
