"""A user's own CUDA kernel as a node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from operator import le
from typing import Annotated, Any, NoReturn, Self

import numpy as np
from pydantic import Field

from frontend.declaration.attributes import NodeAttributes, NonNegative, OrNamed, Positive, Sizes
from frontend.declaration.backward import no_gradient
from frontend.declaration.data_type import DataType, DataTypeLike
from frontend.declaration.kinds import register
from frontend.enums import DataType_t
from frontend.errors import FrontendError, bad_shape, error_code_t, not_set
from frontend.ir import Operation, Value
from frontend.ir.dtypes import Array, cast
from frontend.ir.layout import Dims

MAX_GRID, MAX_BLOCK, MAX_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
_Shape = Annotated[tuple[OrNamed[Positive], ...], Field(min_length=1, max_length=3)]


class Custom_kernel_attributes(NodeAttributes):
    """The kernel takes a pointer to each input, then one to each output. All are packed in row-major order."""

    source: str | None = None
    entry: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = None
    outputs: tuple[tuple[Sizes, DataType], ...] = ()
    grid: _Shape | None = None
    block: _Shape | None = None
    shared_memory: NonNegative = 0
    reference: Callable[..., Any] | None = None

    def set_source(self, source: str, entry: str) -> Self:
        """Takes CUDA C++ that includes no header, and the name of its `__global__` function."""
        return self._set(source=source, entry=entry)

    def add_output(self, dim: Sequence[int], data_type: DataTypeLike) -> Self:
        """Declares the kernel's next output."""
        return self._set(outputs=(*self.outputs, (dim, data_type)))

    def set_launch(self, grid: Sequence[int], block: Sequence[int], shared_memory: int = 0) -> Self:
        """Sets the grid and the block, of one to three sizes each, and the bytes of dynamic shared memory."""
        return self._set(grid=grid, block=block, shared_memory=shared_memory)

    def set_reference(self, reference: Callable[..., Any]) -> Self:
        """Sets the kernel's CPU reference: a function from NumPy arrays to an array, or to a tuple of them."""
        return self._set(reference=reference)

    def _follow(self, before: Sequence[Dims], declared: Dims, inputs: Sequence[Dims]) -> NoReturn:
        raise bad_shape(
            f"its launch and its outputs were stated for inputs of {list(before)}, not {list(inputs)}; "
            "state them in named sizes, with fe.Dim"
        )

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        if self.source is None or self.entry is None:
            raise not_set("there is no source; call set_source")
        if self.grid is None or self.block is None:
            raise not_set("there is no launch shape; call set_launch")
        if any(dtype is DataType_t.NOT_SET for _, dtype in self.outputs):
            raise not_set("an output has no type")
        if any(0 in dims for dims in inputs):
            raise bad_shape("a custom kernel takes no empty input")
        if any(size < 1 for sizes in (self.grid, self.block, *(dims for dims, _ in self.outputs)) for size in sizes):
            raise bad_shape(f"the grid {self.grid}, the block {self.block} or an output is empty")
        is_within = all(map(le, self.grid, MAX_GRID)) and all(map(le, self.block, MAX_BLOCK))
        if not is_within or prod(self.block) > MAX_THREADS:
            raise FrontendError(
                f"CUDA cannot launch a grid of {self.grid} blocks of {self.block}: the limits are {MAX_GRID}, "
                f"and {MAX_BLOCK} with {MAX_THREADS} threads in all"
            )
        launch = self.grid, tuple(map(int, self.block)), self.shared_memory
        return Custom(self.outputs[0][0], self.outputs, self.source, self.entry, *launch, self.reference)


@dataclass(frozen=True)
class Custom(Operation):
    outputs: tuple[tuple[Dims, DataType_t], ...]
    source: str
    entry: str
    grid: Dims
    block: Dims
    shared_bytes: int
    reference: Callable[..., Any] | None

    takes_epilogue = False

    @property
    def label(self) -> str:
        return self.entry

    @property
    def output_count(self) -> int:
        return len(self.outputs)

    def output_dims(self, output: int) -> Dims:
        return self.outputs[output][0]

    def fixed_type(self, output: int) -> DataType_t:
        return self.outputs[output][1]

    def compute_type(self, inputs: Sequence[DataType_t], requested: DataType_t | None) -> DataType_t:
        return self.fixed_type(0)

    def output_order(self, inputs: Sequence[Value]) -> Dims | None:
        return None

    def operands(self, inputs: Sequence[Array], arithmetic: DataType_t) -> Sequence[Array]:
        return [array.copy() for array in inputs]  # so that the user's reference cannot change the inputs

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        assert self.reference
        returned = self.reference(*inputs)
        results = [np.asarray(array) for array in (returned if isinstance(returned, tuple | list) else [returned])]
        shapes, declared = [array.shape for array in results], [dims for dims, _ in self.outputs]
        if shapes != declared:
            message = f"the reference of {self.entry} returned shapes {shapes}, but its outputs are {declared}"
            raise FrontendError(message, error_code_t.GRAPH_EXECUTION_FAILED)
        return [cast(array, dtype) for array, (_, dtype) in zip(results, self.outputs, strict=True)]


register("custom_kernel", Custom_kernel_attributes, None, "", follow=Custom_kernel_attributes._follow)
no_gradient(
    "custom_kernel",
    reason="ask for the gradients of its outputs, pass those to a backward kernel of your own, and give that one's "
    "results to another call of gradients, as grad_outputs",
)
