"""The formulas that unpack, round and pack the types of 4 bits. The first element of a byte has its low bits."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.ir.dtypes import FOUR_BIT, NIBBLE_VALUES, Array, cast, nibbles_of
from frontend.ir.layout import Dims
from frontend.ir.nibbles import Conversion, Direction

from .composite import Composite, Term
from .functions import Function
from .pointwise import Pointwise
from .views import Transpose

CUDA_NAMES = {DataType_t.INT4: "i4", DataType_t.UINT4: "u4", DataType_t.FP4_E2M1: "e2m1"}


@dataclass(frozen=True)
class _OnNibbles(Pointwise):
    dtype: DataType_t = DataType_t.INT4

    def fixed_type(self, output: int) -> DataType_t | None:
        return FOUR_BIT[self.dtype]


@dataclass(frozen=True)
class Unpack(_OnNibbles):
    """The number in a byte's nibble. The second input is that nibble's lowest bit: 0, then 4, along an axis of 2."""

    label = "unpack"

    @property
    def function(self) -> Function:
        def numpy(byte: Array, shift: Array) -> Array:
            return np.asarray(NIBBLE_VALUES[self.dtype][byte >> shift & 15])

        return Function(2, numpy, f"from_nibble<{CUDA_NAMES[self.dtype]}>({{0}} >> {{1}})", instructions=6)


@dataclass(frozen=True)
class Round(_OnNibbles):
    """The nearest number that 4 bits hold."""

    label = "round"

    @property
    def function(self) -> Function:
        name = CUDA_NAMES[self.dtype]
        cuda = f"from_nibble<{name}>(to_nibble<{name}>({{0}}))"
        return Function(1, partial(cast, dtype=self.dtype), cuda, instructions=12)


@dataclass(frozen=True)
class Pack(_OnNibbles):
    """The byte that holds two numbers."""

    label = "pack"

    @property
    def function(self) -> Function:
        def numpy(low: Array, high: Array) -> Array:
            return np.asarray(nibbles_of(low, self.dtype) | nibbles_of(high, self.dtype) << 4)

        name = CUDA_NAMES[self.dtype]
        return Function(2, numpy, f"(to_nibble<{name}>({{0}}) | to_nibble<{name}>({{1}}) << 4)", instructions=16)

    def fixed_type(self, output: int) -> DataType_t | None:
        return DataType_t.UINT8


def as_composite(conversion: Conversion) -> Composite:
    dtype, order = conversion.dtype, conversion.order
    back = tuple(map(order.index, range(len(order))))

    def unpack(x: Term) -> list[Term]:
        *outer, size = (x := _permuted(x, order)).dims
        shifts = x.constant(np.array([0, 4]), DataType_t.UINT8)
        (pairs,) = x.reshaped((*x.dims, 1)).apply(Unpack((*x.dims, 2), Mode.NOT_SET, (), dtype), shifts)
        return [_permuted(pairs.reshaped((*outer, 2 * size)), back)]

    def round_(x: Term) -> list[Term]:
        return x.apply(Round(x.dims, Mode.NOT_SET, (), dtype))

    def pack(x: Term) -> list[Term]:
        *outer, size = (x := _permuted(x, order)).dims
        pairs = x.reshaped((*outer, size // 2, 2))
        low, high = pairs.part(0, 1), pairs.part(1, 1)
        (packed,) = low.apply(Pack(low.dims, Mode.NOT_SET, (), dtype), high)
        return [_permuted(packed.reshaped(low.dims[:-1]), back)]

    formula = {Direction.UNPACK: unpack, Direction.ROUND: round_, Direction.PACK: pack}[conversion.direction]
    return Composite(conversion.dims, conversion.label, formula, (conversion.dims,), is_floating=False)


def _permuted(x: Term, axes: Dims) -> Term:
    return x if axes == tuple(sorted(axes)) else x.apply(Transpose(tuple(x.dims[axis] for axis in axes), axes))[0]
