"""Operations that are given as a loop nest. Users declare none: algorithms and engines are built from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import as_strided

from frontend.enums import DataType_t
from frontend.ir import Node, Operation, Role, Value
from frontend.ir.dtypes import TYPES, Array
from frontend.ir.layout import Dims, packed, round_up
from frontend.ir.loops import Nest, Side, Walk, count
from frontend.ir.sizes import is_fixed

from .contraction import Contraction


@dataclass(frozen=True)
class Remap(Operation):
    """A copy along a loop nest, which sums the elements that differ only in K."""

    nest: Nest
    purpose: str

    @property
    def label(self) -> str:
        return self.purpose

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        (x,) = inputs
        return [scattered(gathered(x, self.nest.inputs[0]).sum(Side.K, x.dtype), self.nest.output, self.dims)]


@dataclass(frozen=True)
class Transform(Operation):
    """Multiplies square tiles by a matrix on both sides. K runs over a tile, and the rows over the transformed tile."""

    nest: Nest
    matrix: tuple[tuple[float, ...], ...]
    plain: Contraction | None = None  # what it is the last step of; that one's operands are two further inputs

    label = "winograd_transform"

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        tiles = gathered(inputs[0], self.nest.inputs[0].with_side(Side.ROW, ())).reshape(
            self.nest.sizes[Side.COLUMN], -1
        )
        result = scattered(np.kron(self.matrix, self.matrix).astype(tiles.dtype) @ tiles.T, self.nest.output, self.dims)
        return [mended(result, self.plain, inputs[1:]) if self.plain else result]


@dataclass(frozen=True)
class NestedContraction(Contraction):
    given: Nest

    label = "matmul"

    @property
    def nest(self) -> Nest:
        return self.given

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        a = gathered(inputs[0], self.nest.inputs[0].with_side(Side.COLUMN, ()))[:, :, 0]
        b = gathered(inputs[1], self.nest.inputs[1].with_side(Side.ROW, ()))[:, 0]
        return [scattered(a @ b.swapaxes(1, 2), self.nest.output, self.dims)]


def temporary(dims: Dims, dtype: DataType_t, order: Dims | None = None, source: Value | None = None) -> Value:
    """A tensor inside an algorithm, with rows aligned to 16 bytes. One made from a constant is computed only once."""
    inner = order[-1] if order else len(dims) - 1
    pitch = round_up(dims[inner], 16 // TYPES[dtype].size)
    is_constant = source and source.role is Role.CONSTANT and source.is_fixed and is_fixed(*dims)
    role = Role.CONSTANT if is_constant else Role.VIRTUAL
    return Value("temporary", dims, packed((*dims[:inner], pitch, *dims[inner + 1 :]), order), dtype, role)


def remap(purpose: str, source: Value, target: Value, nest: Nest) -> Node:
    return Node(purpose, Remap(target.dims, nest, purpose), (source,), (target,), source.dtype)


def mended(result: Array, plain: Operation, operands: Sequence[Array]) -> Array:
    """A transform spreads an infinity or a NaN over its tile. Such results are replaced by the plain operation's."""
    is_finite = np.isfinite(result)
    return result if is_finite.all() else np.where(is_finite, result, plain.evaluate(*operands)[0])


def gathered(array: Array, walk: Walk) -> Array:
    """An array's elements by batch, row, column and K."""
    canvas, inside, walked = _canvas(array.shape, array.dtype, walk)
    canvas[inside] = array
    return walked.reshape([count(side) for side in walk.sides])


def scattered(values: Array, walk: Walk, dims: Dims) -> Array:
    """The array whose elements by batch, row and column are `values`."""
    canvas, inside, walked = _canvas(dims, values.dtype, walk)
    walked[...] = values.reshape(walked.shape)
    return canvas[inside]


def _canvas(dims: Dims, dtype: np.dtype[np.generic], walk: Walk) -> tuple[Array, tuple[slice, ...], Array]:
    """Zeros that cover every index of a walk, the tensor's place in them, and a view with an axis for each loop."""
    shape, inside, start = [], [], []
    for dim, index in zip(dims, walk.indices, strict=True):
        least, greatest = index.extremes(walk.loops)
        before, length = max(0, -least), (dim - 1) * index.divisor + 1
        shape.append(before + max(length, greatest + 1))
        inside.append(slice(before, before + length, index.divisor))
        start.append(slice(before + index.offset, None))
    canvas = np.zeros(shape, dtype)
    strides = [sum(i.step(loop) * s for i, s in zip(walk.indices, canvas.strides, strict=True)) for loop in walk.loops]
    return canvas, tuple(inside), as_strided(canvas[tuple(start)], [loop.extent for loop in walk.loops], strides)
