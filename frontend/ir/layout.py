"""Arithmetic on dimensions and strides. Strides count elements."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, wraps
from math import prod
from typing import TypeVar

from .sizes import is_fixed, is_multiple

Dims = tuple[int, ...]
T = TypeVar("T")


def _cached(function: Callable[[Dims, Dims], T]) -> Callable[[Dims, Dims], T]:
    """A model repeats few shapes. Named sizes are not cached, as comparing them must record guards."""
    cached = lru_cache(maxsize=1024)(function)
    return wraps(function)(lambda dims, strides: (cached if is_fixed(*dims, *strides) else function)(dims, strides))


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def packed(dims: Dims, order: Sequence[int] | None = None) -> Dims:
    """Strides without gaps. `order` lists the axes from outermost to innermost, and is row-major by default."""
    strides, step = [0] * len(dims), 1
    for axis in reversed(order or range(len(dims))):
        strides[axis], step = step, step * (dims[axis] or 1)
    return tuple(strides)


def resized(dims: Dims, axis: int, size: int) -> Dims:
    return (*dims[:axis], size, *dims[axis + 1 :])


def channels_last(rank: int) -> Dims:
    return (0, *range(2, rank), 1)


@_cached
def axis_order(dims: Dims, strides: Dims) -> Dims:
    """The axes from outermost to innermost. An axis whose stride is irrelevant keeps its row-major place."""
    telling = [axis for axis in range(len(dims)) if dims[axis] > 1 and strides[axis]]
    by_stride = iter(sorted(telling, key=lambda axis: -strides[axis]))
    return tuple(next(by_stride) if axis in telling else axis for axis in range(len(dims)))


@_cached
def span(dims: Dims, strides: Dims) -> int:
    """The number of elements from the first to the last, gaps included."""
    return 0 if 0 in dims else 1 + sum((dim - 1) * stride for dim, stride in zip(dims, strides, strict=True))


def same_strides(dims: Dims, a: Dims, b: Dims) -> bool:
    return a == b or 0 in dims or all(dim == 1 or x == y for dim, x, y in zip(dims, a, b, strict=True))


def broadcast_strides(dims: Dims, strides: Dims, rank: int) -> Dims:
    """The strides with which a tensor is read when it is broadcast to a larger one of this rank."""
    return (0,) * (rank - len(dims)) + tuple(s if dim > 1 else 0 for dim, s in zip(dims, strides, strict=True))


@_cached
def memory_runs(dims: Dims, strides: Dims) -> tuple[tuple[int, int], ...]:
    """The runs in the order of memory, without broadcast axes. Reshaping and transposing keep them."""
    return tuple(runs(dims, strides, [axis for axis in axis_order(dims, strides) if strides[axis]]))


def runs(dims: Dims, strides: Dims, axes: Iterable[int]) -> list[tuple[int, int]]:
    """The (extent, stride) pairs that remain of `axes` when neighbours that step evenly are merged."""
    merged: list[tuple[int, int]] = []
    for axis in axes:
        if dims[axis] > 1:
            outer = merged.pop()[0] if merged and merged[-1][1] == dims[axis] * strides[axis] else 1
            merged.append((outer * dims[axis], strides[axis]))
    return merged


def reshaped_strides(dims: Dims, strides: Dims, new_dims: Dims) -> Dims | None:
    """Strides that show the same memory under new dimensions, or None if that takes a copy."""
    assert prod(dims) == prod(new_dims)
    remaining, result = runs(dims, strides, range(len(dims))), []
    extent, stride = 1, 1
    for dim in reversed(new_dims):
        if extent == 1 and dim > 1:
            extent, stride = remaining.pop()
        if not is_multiple(extent, dim):
            return None
        result.append(stride)
        extent, stride = extent // dim, stride * dim
    return tuple(reversed(result))
