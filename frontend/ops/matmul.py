"""Matrix multiplication."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..attributes import NodeAttributes
from ..dtypes import TYPES, Array, promote
from ..enums import DataType_t
from ..errors import bad_shape
from ..ir import Operation, Value
from ..layout import Dims


class Matmul_attributes(NodeAttributes):
    """The last two axes are the matrices. The others are batch axes, and broadcast."""

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        a, b = inputs
        if len(a) < 2 or len(b) < 2:
            raise bad_shape(f"A is {a} and B is {b}, but each needs at least 2 dimensions")
        if a[-1] != b[-2]:
            raise bad_shape(f"A {a} has {a[-1]} columns but B {b} has {b[-2]} rows; they must be equal")
        try:
            batch = np.broadcast_shapes(a[:-2], b[:-2])
        except ValueError:
            raise bad_shape(f"the batch dimensions of A {a} and B {b} must be equal or 1") from None
        return Matmul((*batch, a[-2], b[-1]))


@dataclass(frozen=True)
class Product(Operation):
    """An operation that sums products of its two inputs."""

    wants_io_type = True

    def compute_type(self, inputs: Sequence[DataType_t], requested: DataType_t | None) -> DataType_t:
        return requested or TYPES[promote(inputs)].arithmetic


@dataclass(frozen=True)
class Matmul(Product):
    label = "matmul"

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return [np.matmul(*inputs)]

    def output_order(self, inputs: Sequence[Value]) -> Dims | None:
        return None
