"""Recognizes the matmuls whose time is that of reading one matrix, as in decoding."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import prod
from typing import NamedTuple

from frontend.enums import DataType_t
from frontend.ir import Node, Value
from frontend.ir.dtypes import SIXTEEN_BIT, TYPES
from frontend.ir.group import Group
from frontend.ir.sizes import is_fixed, is_multiple, typical
from frontend.ops.matmul import Matmul

ACCESS_BYTES = 16
ROW_BYTES = range(512, 2**15 + 1)  # enough for a warp to load, and few enough for a block's registers
MAX_VECTORS, MIN_K = 32, 512  # for several vectors; with a smaller K, most warps would have no work


class ThinProduct(NamedTuple):
    """A matmul of a few vectors and one matrix, whose rows are contiguous and aligned.

    Both operands have the result's axes, followed by K. Several vectors must suit tensor cores.
    """

    vectors: Value
    matrix: Value

    @staticmethod
    def of(group: Group) -> ThinProduct | None:
        if not (node := group.anchor) or not isinstance(node.op, Matmul) or group.reductions:
            return None
        (*batch, rows, columns), k = node.op.dims, node.inputs[0].dims[-1]
        is_swapped = typical(columns) == 1 and columns == 1 and all(dim == 1 for dim in batch) and rows != 1
        if not is_swapped and typical(prod(batch) * rows) > MAX_VECTORS:
            return None
        product = ThinProduct(*operands(node)[:: -1 if is_swapped else 1])
        vectors, matrix = product
        if any(dim != 1 for dim in matrix.dims[:-3]) or not _has_aligned_rows(matrix):
            return None
        if product.has_one_vector:
            return product if is_fixed(k) and k * TYPES[matrix.dtype].size in ROW_BYTES else None
        is_narrow = vectors.dtype is matrix.dtype and matrix.dtype in SIXTEEN_BIT
        is_taken = is_narrow and node.arithmetic is DataType_t.FLOAT and typical(k) >= MIN_K
        return product if is_taken and _has_aligned_rows(vectors) else None

    @property
    def has_one_vector(self) -> bool:
        return all(dim == 1 for dim in self.vectors.dims[:-1])

    @property
    def vector(self) -> Value:
        """The first vector, with K as its one axis."""
        return self.vectors.viewed(self.vectors.dims[-1:], self.vectors.strides[-1:])


Products = Mapping[Node | None, ThinProduct]  # by their matmuls


def thin_products(groups: Iterable[Group]) -> Products:
    return {group.anchor: product for group in groups if (product := ThinProduct.of(group))}


def operands(matmul: Node) -> tuple[Value, Value]:
    """A and B as views that have the result's axes, followed by K."""
    (a, b), rank = matmul.inputs, len(matmul.op.dims) + 1
    left = (*a.dims[:-1], 1, a.dims[-1]), (*a.strides[:-1], 0, a.strides[-1])
    right = (*b.dims[:-2], 1, *b.dims[:-3:-1]), (*b.strides[:-2], 0, *b.strides[:-3:-1])
    first, second = (
        value.viewed((1,) * (rank - len(dims)) + dims, (0,) * (rank - len(dims)) + strides)
        for value, (dims, strides) in ((a, left), (b, right))
    )
    return first, second


def _has_aligned_rows(value: Value) -> bool:
    pitches = (stride for dim, stride in zip(value.dims[:-1], value.strides, strict=False) if dim != 1)
    is_contiguous = is_fixed(value.strides[-1]) and value.strides[-1] == 1 and value.alignment >= ACCESS_BYTES
    size = TYPES[value.dtype].size
    return is_contiguous and all(is_multiple(each * size, ACCESS_BYTES) for each in (value.dims[-1], *pitches))
