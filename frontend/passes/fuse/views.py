"""Tells which values show the same elements, and restates pointwise work and reductions in another shape."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from frontend.ir import Node, Value, layout
from frontend.ir.dtypes import TYPES
from frontend.ir.layout import Dims
from frontend.ir.nodes import record
from frontend.ir.sizes import is_fixed, typical
from frontend.ops.monoid import Reduce
from frontend.ops.views import Slice

from .rules import has_random


@record
class Region:
    """Some elements of a storage. Reshaping, transposing and broadcasting a value keep its region."""

    storage: Value
    nbytes: int  # at typical sizes


class Views:
    """Keeps one Region for each set of elements and one Value for each view, so that both compare by identity."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._by_place: dict[Hashable, Value] = {}
        self._by_runs: dict[Hashable, Region] = {}
        self._regions, self._canonical = dict[Value, Region](), dict[Value, Value]()
        for node in nodes:
            for value in node.outputs:
                self.canonical(value)

    def canonical(self, value: Value) -> Value:
        if value.is_scalar:
            return value
        if value not in self._canonical:
            strides = layout.broadcast_strides(value.dims, value.strides, len(value.dims))
            place = value.storage, value.offset, value.dims, strides
            self._canonical[value] = self._by_place.setdefault(place, value)
        return self._canonical[value]

    def region(self, value: Value) -> Region:
        if value not in self._regions:
            runs = layout.memory_runs(value.dims, value.strides)
            region = Region(value.storage, prod(typical(extent) for extent, _ in runs) * TYPES[value.dtype].size)
            self._regions[value] = self._by_runs.setdefault((value.storage, value.offset, *runs), region)
        return self._regions[value]

    def restated(self, nodes: Sequence[Node], old: Value, new: Value) -> Sequence[Node] | None:
        """The same work in other dimensions, such that `old` becomes `new`, another view of its region.

        The nodes must iterate over `old`'s dimensions. The result is None if strides cannot express some tensor.
        """
        if old is new:
            return nodes
        if not (fills(old, nodes[0].op.domain) and fills(new, new.dims)):
            return None
        if prod(old.dims) != prod(new.dims):  # a named size that is 1 only under a guard
            return None
        reindexing = _Reindexing(old.dims, old.order, new.dims, new.order)
        if has_random(nodes) and not reindexing.is_reshape:  # a random number depends on its row-major position
            return None
        return self._mapped(nodes, reindexing.of, new.dims)

    def sliced(self, nodes: Sequence[Node], part: Value) -> Sequence[Node] | None:
        """Pointwise work, for only this part of its last result; None unless that is a range along one axis."""
        (whole,) = nodes[-1].outputs
        if len(part.dims) != len(whole.dims) or has_random(nodes):
            return None
        axes = [axis for axis, (a, b) in enumerate(zip(part.dims, whole.dims, strict=True)) if a != b]
        if len(axes) != 1 or not layout.same_strides(part.dims, part.strides, whole.strides):
            return None
        axis, shift = axes[0] - len(part.dims), part.offset - whole.offset
        size, step = part.dims[axis], whole.strides[axis] * TYPES[whole.dtype].size
        if not is_fixed(size, step, shift, whole.dims[axis]):
            return None
        if shift not in range(0, (whole.dims[axis] - size) * step + 1, step or 1):
            return None

        def view(value: Value) -> Value:
            if len(value.dims) < -axis or value.dims[axis] == 1:
                return value
            cut = Slice.along(value.dims, len(value.dims) + axis, shift // step, size)
            return _filled(value, cut.dims) if value.is_scalar else cut.of(value)

        return self._mapped(nodes, view, part.dims)

    def _mapped(self, nodes: Sequence[Node], view: Callable[[Value], Value | None], domain: Dims) -> list[Node] | None:
        values = {}
        for value in dict.fromkeys(value for node in nodes for value in node.values):
            if (new := view(value)) is None:
                return None
            values[value] = self.canonical(new)
        return [_resized(node.given(values), domain) for node in nodes]


def fills(value: Value, dims: Dims) -> bool:
    """Whether a value has these dimensions, and is broadcast along none of them."""
    if value.dims != dims:
        return False
    return all(value.strides) or all(stride or dim == 1 for dim, stride in zip(dims, value.strides, strict=True))


@dataclass(frozen=True)
class _Reindexing:
    """A transpose to the old order of axes, a reshape, and a transpose from the new order."""

    old_dims: Dims
    old_order: Dims
    new_dims: Dims
    new_order: Dims

    @property
    def is_reshape(self) -> bool:
        strides = self._strides(layout.packed(self.old_dims))
        return strides is not None and layout.same_strides(self.new_dims, strides, layout.packed(self.new_dims))

    def of(self, value: Value) -> Value | None:
        """The new view of a value that broadcasts to the old dimensions."""
        if value.is_scalar and prod(value.dims) == 1:
            return value
        rank = len(self.old_dims)
        padded = (1,) * (rank - len(value.dims)) + value.dims
        strides = self._strides(layout.broadcast_strides(value.dims, value.strides, rank))
        varies = self._strides(layout.broadcast_strides(padded, layout.packed(padded, self.old_order), rank))
        if strides is None or varies is None:
            return None
        dims = tuple(dim if step else 1 for dim, step in zip(self.new_dims, varies, strict=True))
        return _filled(value, dims) if value.is_scalar else value.viewed(dims, strides)

    def _strides(self, old: Dims) -> Dims | None:
        dims, strides = (tuple(each[axis] for axis in self.old_order) for each in (self.old_dims, old))
        new = layout.reshaped_strides(dims, strides, tuple(self.new_dims[axis] for axis in self.new_order))
        return new and tuple(new[self.new_order.index(axis)] for axis in range(len(new)))


def _filled(constant: Value, dims: Dims) -> Value:
    """A constant that repeats one number, in other dimensions."""
    assert constant.data is not None
    return replace(constant, dims=dims, strides=(0,) * len(dims), data=np.broadcast_to(constant.data.flat[0], dims))


def _resized(node: Node, domain: Dims) -> Node:
    op = replace(node.op, dims=node.outputs[0].dims)
    return replace(node, op=replace(op, source=domain) if isinstance(op, Reduce) else op)
