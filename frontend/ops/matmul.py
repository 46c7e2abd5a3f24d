"""Matrix multiplication."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from frontend.declaration.attributes import NodeAttributes, broadcast_dims
from frontend.declaration.backward import Backward, Gradients, gradient_of
from frontend.declaration.kinds import register
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.errors import FrontendError, bad_shape
from frontend.ir import Operation, Value
from frontend.ir.dtypes import Array
from frontend.ir.layout import Dims
from frontend.ir.loops import Loop, LoopKind, Nest, axis_loops

from .contraction import Contraction


class Matmul_attributes(NodeAttributes):
    """The last two axes are the matrices. The others are batch axes, and broadcast."""

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        a, b = inputs
        if len(a) < 2 or len(b) < 2:
            raise bad_shape(f"A is {a} and B is {b}, but each needs at least 2 dimensions")
        if a[-1] != b[-2]:
            raise bad_shape(f"A {a} has {a[-1]} columns but B {b} has {b[-2]} rows; they must be equal")
        try:
            batch = broadcast_dims(a[:-2], b[:-2])
        except FrontendError:
            raise bad_shape(f"the batch dimensions of A {a} and B {b} must be equal or 1") from None
        return Matmul((*batch, a[-2], b[-1]), a, b)


@dataclass(frozen=True)
class Matmul(Contraction):
    a: Dims
    b: Dims

    label = "matmul"

    @cached_property
    def nest(self) -> Nest:
        batch = axis_loops(self.dims[:-2])
        m, n, k = Loop("m", self.dims[-2], LoopKind.DYNAMIC), Loop("n", self.dims[-1]), Loop("k", self.a[-1])

        def broadcast(dims: Dims) -> list[Loop | int]:
            return [loop if dim > 1 else 0 for dim, loop in zip(dims[-3::-1], batch[::-1], strict=False)][::-1]

        inputs = [[*broadcast(self.a), m, k], [*broadcast(self.b), k, n]]
        return Nest.of(inputs, [*batch, m, n], batch, [m], [n], [k])

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return [np.matmul(*inputs)]

    def output_order(self, inputs: Sequence[Value]) -> Dims | None:
        return None


@gradient_of("matmul")
def _gradient(node: Backward, dc: Tensor) -> Gradients:
    a, b = node.inputs
    yield a, _summed_product(dc, b.mT, a.shape)
    yield b, _summed_product(a.mT, dc, b.shape)


def _summed_product(p: Tensor, q: Tensor, dims: Dims) -> Tensor:
    """p @ q, summed over the batch axes that `dims` lacks. Those join K, so a shared weight takes one matmul."""
    batch = broadcast_dims(p.shape[:-2], q.shape[:-2])
    rank, own = len(batch), (1,) * (len(batch) + 2 - len(dims)) + dims
    summed = [axis for axis, size in enumerate(batch) if own[axis] == 1 and size != 1]
    if not summed:
        return p @ q
    kept, k = [axis for axis in range(rank) if axis not in summed], prod(batch[axis] for axis in summed) * q.shape[-2]

    def stacked(x: Tensor) -> Tensor:
        x = x[(None,) * (rank + 2 - x.ndim)] if x.ndim < rank + 2 else x
        x = x if summed[0] == len(kept) else x.permute(*kept, *summed, -2, -1)
        return x.reshape(*x.shape[: len(kept)], k, x.shape[-1])

    product = stacked(p.mT).mT @ stacked(q)
    return product if product.shape == dims else product.reshape(dims)


register("matmul", Matmul_attributes, [2], "C")
