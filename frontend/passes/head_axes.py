"""Gives a stack of matrices, whatever its outer axes, the two that attention has: batch and heads."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from frontend.enums import PointwiseMode_t
from frontend.ir import Node, Value
from frontend.ir.dtypes import TYPES
from frontend.ir.layout import Dims
from frontend.ir.sizes import is_multiple
from frontend.ops.composite import Term
from frontend.ops.pointwise import Pointwise
from frontend.ops.views import Reshape, Transpose

_Axes = list[tuple[int, bool]]  # each axis's size, and whether the tensor varies along it


class Matrices(NamedTuple):
    value: Value
    outer: Dims  # the axes to which those before its last two broadcast
    is_transposed: bool  # whether its last two axes are still to be swapped
    seen: tuple[Dims, ...]  # the outer axes that it has had on its way

    @staticmethod
    def traced(
        value: Value, outer: Dims, is_transposed: bool, makers: Mapping[Value, Node], may_shrink: bool = False
    ) -> Matrices:
        """Goes back through the views, copies and repeats that only brought the matrices into this shape.

        With `may_shrink`, it also goes through repeats of rows and columns.
        """
        seen = [outer]
        while (node := makers.get(value)) and node.inputs and node.inputs[0].dtype is value.dtype:
            source = node.inputs[0]
            keeps_matrices = len(source.dims) > 1 and source.dims[-2:] == value.dims[-2:]
            if swaps_matrix_axes(node):
                is_transposed = not is_transposed
            elif isinstance(node.op, Reshape) and keeps_matrices and prod(value.dims[:-2]) == prod(outer):
                seen.append(outer := source.dims[:-2])
            elif not (_is_copy(node) and (keeps_matrices or may_shrink)):
                break
            value = source
        return Matrices(value, outer, is_transposed, tuple(seen))

    def by_head(self, x: Term, target: Dims, role: str) -> Term | None:
        """The term of its value with rank 4, or None if the outer axes do not divide into the target's two.

        In the role "q" it has every head. As "k" or "v" it has one for each group of equal heads. With no role it need
        only broadcast.
        """
        if prod(x.dims) == 1 and len(x.dims) <= 4 and not role:
            return x  # A number that is not in memory has no views.
        *own, rows, columns = (1,) * (len(self.outer) + 2 - len(x.dims)) + x.dims
        axes = [(size, held != 1) for size, held in zip(self.outer, own, strict=True) if size != 1]
        if (sides := _divided(axes, target[0])) is None:
            return None
        batch, heads = (side if role or any(varies for _, varies in side) else [] for side in sides)
        while role in ("k", "v") and heads and not heads[-1][1]:
            heads.pop()
        x = x.computed_in(x.value.dtype)
        if not all(varies for _, varies in batch + heads):
            x = x.reshaped((*(size if varies else 1 for size, varies in batch + heads), rows, columns))
            x = x.broadcast((*(size for size, _ in batch + heads), rows, columns))
        x = x.reshaped((*(prod(size for size, _ in side) for side in (batch, heads)), rows, columns))
        return x.apply(Transpose(swapped(x.dims), (0, 1, 3, 2)))[0] if self.is_transposed else x


def swapped(dims: Dims, is_swapped: bool = True) -> Dims:
    """With the last two axes exchanged."""
    return (*dims[:-2], *dims[:-3:-1]) if is_swapped else dims


def swaps_matrix_axes(node: Node) -> bool:
    rank = len(node.op.dims)
    return isinstance(node.op, Transpose) and rank > 1 and node.op.axes == swapped(tuple(range(rank)))


def _is_copy(node: Node) -> bool:
    is_exact = node.arithmetic is TYPES[node.inputs[0].dtype].arithmetic
    return isinstance(node.op, Pointwise) and node.op.mode is PointwiseMode_t.IDENTITY and is_exact


def _divided(axes: _Axes, batch: int) -> tuple[_Axes, _Axes] | None:
    """The leading axes whose product is the batch, and the rest. One axis may be split between them."""
    for count, (size, varies) in enumerate(axes):
        if batch == 1:
            return axes[:count], axes[count:]
        if not is_multiple(batch, size):
            split = [*axes[:count], (batch, varies)], [(size // batch, varies), *axes[count + 1 :]]
            return split if is_multiple(size, batch) else None
        batch //= size
    return axes, []
