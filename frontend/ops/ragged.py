"""Ragged tensors, (batch, heads, rows, columns), whose sequences each start at an offset of their own.

A row exists if it starts before the next sequence does. The others read as zeros, and are not written.

A ragged tensor's capacity is the number of elements in the array that is bound to it. No row outside that is ever
accessed. Behind a raw address the capacity is unknown, and the offsets are trusted.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from frontend.errors import bad_buffer
from frontend.ir import Operation, Value, memory
from frontend.ir.dtypes import TYPES, Array, to_numpy
from frontend.ir.layout import broadcast_strides, ceil_div, resized, span
from frontend.ir.sizes import is_multiple

VECTOR_BYTES = 16


@dataclass(frozen=True)
class Repack(Operation):
    """A copy from or to a ragged tensor."""

    label = "repack"
    takes_epilogue = False

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return inputs


def row_span(value: Value) -> int:
    """The number of elements from a row's first to its last, over all heads."""
    return span(value.dims[1::2], value.strides[1::2])


def vector_width(value: Value) -> int:
    """How many elements of a row one access can move. A ragged tensor's offsets must be multiples of it."""
    most, (*outer, inner) = VECTOR_BYTES // TYPES[value.dtype].size, broadcast_strides(value.dims, value.strides, 4)
    is_aligned = value.alignment >= VECTOR_BYTES and all(is_multiple(n, most) for n in (*outer, value.dims[3]))
    return most if is_aligned and inner == 1 else 1


def needed_capacity(value: Value, offsets: Array) -> int:
    """The capacity that these offsets need: the elements up to the end of the farthest row."""
    return max((_end(value, start, rows) for _, start, rows in _extents(value, offsets)), default=0)


def check_offsets(value: Value, offsets: Array, capacity: int | None) -> None:
    """Raises if a sequence is misaligned, or lies outside an array of that capacity. None stands for a raw address."""
    width = vector_width(value)
    for batch, start, rows in _extents(value, offsets):
        sequence, end = f"sequence {batch} of ragged {value.name!r}", _end(value, start, rows)
        if capacity is not None and (start < 0 or end > capacity):
            raise bad_buffer(f"{sequence} takes elements {start:,} to {end - 1:,}, but its array has {capacity:,}")
        if start % width:
            raise bad_buffer(
                f"{sequence} starts at element {start:,}, which is no multiple of {width}; "
                "declare a smaller alignment with set_alignment"
            )


def read(value: Value, address: int, offsets: Array) -> Array:
    padded = np.zeros(value.dims, to_numpy(value.dtype))
    for batch, sequence in _sequences(value, address, offsets):
        padded[batch, :, : sequence.shape[1]] = sequence
    return padded


def write(value: Value, address: int, offsets: Array, padded: Array) -> None:
    for batch, sequence in _sequences(value, address, offsets):
        sequence[...] = padded[batch, :, : sequence.shape[1]]


def _sequences(value: Value, address: int, offsets: Array) -> Iterator[tuple[int, Array]]:
    for batch, start, rows in _extents(value, offsets):
        yield batch, memory.view(value.viewed(resized(value.dims, 2, rows)[1:], value.strides[1:], start), address)


def _extents(value: Value, offsets: Array) -> Iterator[tuple[int, int, int]]:
    """The batch index, the first element and the number of rows of each sequence that has any."""
    starts = (offset * value.ragged_multiplier for offset in offsets.ravel().tolist())
    for batch, (start, end) in enumerate(pairwise(starts)):
        if (rows := min(value.dims[2], ceil_div(end - start, value.strides[2]))) > 0:
            yield batch, start, rows


def _end(value: Value, start: int, rows: int) -> int:
    return start + (rows - 1) * value.strides[2] + row_span(value)
