"""Broadcasting to stated dimensions. It is a pointwise copy, so that it fuses with what reads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from frontend.declaration.attributes import NodeAttributes, Shape, broadcast_dims
from frontend.declaration.backward import Backward, Gradients, gradient_of
from frontend.declaration.kinds import register
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t, PointwiseMode_t
from frontend.errors import bad_shape, not_set
from frontend.ir import Operation, Typing
from frontend.ir.layout import Dims

from .pointwise import Pointwise


class Broadcast_attributes(NodeAttributes):
    """Axes of size 1 repeat, and new axes come first, as in NumPy."""

    dim: Shape | None = None

    def set_dim(self, dim: Sequence[int]) -> Self:
        """Sets the result's dimensions."""
        return self._set(dim=dim)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        if self.dim is None:
            raise not_set("there are no new dimensions; call set_dim")
        if broadcast_dims(inputs[0], self.dim) != self.dim:
            raise bad_shape(f"the input {inputs[0]} does not broadcast to {self.dim}")
        return Broadcast(self.dim, PointwiseMode_t.IDENTITY)


@dataclass(frozen=True)
class Broadcast(Pointwise):
    """A broadcasting copy. Like a view, it keeps its input's type, whatever the graph's compute type."""

    @property
    def typing(self) -> Typing:
        return Typing(repeats=1, passes_io_type=True)

    def compute_type(self, inputs: Sequence[DataType_t], requested: DataType_t | None) -> DataType_t:
        return super().compute_type(inputs, None)


@gradient_of("broadcast")
def _gradient(node: Backward, dy: Tensor) -> Gradients:
    yield node.inputs[0], dy


register("broadcast", Broadcast_attributes, [1], "Y")
