"""A graph's settings and tensors, matmul and the convolutions, and the operations that belong to no family."""

from collections.abc import Sequence
from math import gcd
from numbers import Real
from typing import Any, Self, TypeVar

import numpy as np

from frontend.declaration.attributes import NodeAttributes, Ports
from frontend.declaration.data_type import DataTypeLike, data_type_of
from frontend.declaration.declaration import Declaration
from frontend.declaration.four_bits import unpacked_layout
from frontend.declaration.gradients import NEEDS_NAMED_SIZES
from frontend.declaration.kinds import KINDS
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.errors import FrontendError, expect, not_set
from frontend.ir.dtypes import FOUR_BIT, PACKED_FP4, TYPES
from frontend.ir.sizes import Size
from frontend.ops.conv.api import Conv_attributes
from frontend.ops.custom import Custom_kernel_attributes
from frontend.ops.matmul import Matmul_attributes
from frontend.ops.rng import Rng_attributes
from frontend.runtime.arrays import adopt

# An output that the attributes may turn into None. The user knows which, so a type checker should not insist on asking.
MaybeTensor = Tensor | Any
Same = TypeVar("Same", bound="Core")  # see attributes.Same
A = TypeVar("A", bound=NodeAttributes)


class Core:
    def __init__(self) -> None:
        self.declaration = Declaration()  # the tensors and nodes so far, for adapters

    # Settings

    def set_name(self: Same, name: str) -> Same:
        """Sets the name that heads the graph's table and its drawing."""
        return self._set(name=name)

    def set_io_data_type(self: Same, data_type: DataTypeLike) -> Same:
        """Sets the type of the inputs and outputs that have none of their own."""
        return self._set(io_data_type=data_type)

    def set_intermediate_data_type(self: Same, data_type: DataTypeLike) -> Same:
        """Sets the type of the virtual tensors that have none of their own, and feed no matmul or convolution."""
        return self._set(intermediate_data_type=data_type)

    def set_compute_data_type(self: Same, data_type: DataTypeLike) -> Same:
        """Sets the type of the arithmetic. The default is the inputs' promoted type, at least FLOAT for floats."""
        return self._set(compute_data_type=data_type)

    def set_allow_tf32(self: Same, allow: bool) -> Same:
        """Lets convolutions and matmuls of FLOAT round their operands to TF32, and so use tensor cores."""
        return self._set(allow_tf32=allow)

    def set_dynamic_shape_enabled(self: Same, is_enabled: bool) -> Same:
        """Lets the built graph run on other shapes, with the kernels that it already has where those can serve."""
        if is_enabled is True and self.declaration.has_gradients:
            raise FrontendError(NEEDS_NAMED_SIZES)
        return self._set(is_dynamic_shape_enabled=is_enabled)

    set_override_shape_enabled = set_dynamic_shape_enabled

    # Tensors

    def tensor(self, attributes: Tensor) -> Tensor:
        """Declares an input. The graph keeps, and returns, a copy of the attributes."""
        return self.declaration.add_tensor(attributes)

    def tensor_like(self, array: Any, name: str = "", packed: DataTypeLike | None = None) -> Tensor:
        """Declares an input with an array's shape, strides, type and alignment.

        With `packed`, a type of 4 bits, the array is uint8 and the tensor's contiguous axis is twice as long.
        """
        library, array = adopt(array)
        buffer = library.describe(array)
        alignment = max(TYPES[buffer.dtype].size, gcd(16, buffer.address))
        dims, strides, dtype = buffer.dims, buffer.strides, buffer.dtype
        if packed is not None or str(array.dtype) == PACKED_FP4:
            dtype = data_type_of(array.dtype if packed is None else packed)
            if dtype not in FOUR_BIT or buffer.dtype is not DataType_t.UINT8:
                raise FrontendError(
                    f"UINT8 can be packed with a type of 4 bits, not {buffer.dtype.name} with {dtype.name}"
                )
            dims, strides = unpacked_layout(dims, strides)
        return self.tensor(Tensor(name=name, dim=dims, stride=strides, data_type=dtype, alignment=alignment))

    def constant(self, array: Any, name: str = "") -> Tensor:
        """Declares a copy of an array or a number, or a named size. Work on constants alone is done at build."""
        if isinstance(array, Size):
            return self.declaration.operand(array).set_name(name or repr(array))
        library, array = adopt(np.asarray(array) if isinstance(array, Real | np.generic) else array)
        library.describe(array)  # raises for an array that is not plain strided memory
        return self.declaration.add_constant(library.to_host(array), name)

    # Operations

    def conv_fprop(self, x: Tensor, w: Tensor, attributes: Conv_attributes | None = None) -> Tensor:
        """Convolves x (batch, channels, spatial...) with w (filters, channels per group, spatial...)."""
        return self._node("conv_fprop", attributes, [x, w])

    def conv_dgrad(self, dy: Tensor, w: Tensor, attributes: Conv_attributes | None = None) -> Tensor:
        """The gradient of conv_fprop's input, which is also the transposed convolution of dy."""
        return self._node("conv_dgrad", attributes, [dy, w], "DX")

    def conv_wgrad(self, dy: Tensor, x: Tensor, attributes: Conv_attributes | None = None) -> Tensor:
        """The gradient of conv_fprop's filter. Where a stride leaves its size open, call set_dim on the result."""
        return self._node("conv_wgrad", attributes, [dy, x], "DW")

    def matmul(self, a: Tensor, b: Tensor, attributes: Matmul_attributes | None = None) -> Tensor:
        """Multiplies the matrices in the last two axes; the other axes broadcast. `a @ b` is the short way."""
        return self._node("matmul", attributes, [a, b], "C")

    def rng(self, *arguments: Tensor | int | Rng_attributes) -> Tensor:
        """Takes a seed and an offset, then the attributes; or only attributes that have a seed.

        The same seed, offset and dimensions give the same numbers. Each offset gives an independent stream.
        """
        *given, attributes = arguments or [None]
        expect(attributes, Rng_attributes, "the last argument of rng")
        assert isinstance(attributes, Rng_attributes)
        if len(given) != (2 if attributes.seed is None else 0):
            raise not_set("rng takes either a seed and an offset, or attributes on which set_seed was called")
        operands: list[Any] = given or [attributes.seed, 0]
        y = self._node("rng", attributes, [*map(self.declaration.operand, operands)])
        return y.set_stride(attributes.stride) if attributes.stride else y

    def custom_kernel(self, inputs: Sequence[Tensor], attributes: Custom_kernel_attributes) -> list[Tensor]:
        """Adds a CUDA kernel of your own, and returns its outputs."""
        expect(attributes, Custom_kernel_attributes, "custom_kernel")
        if not isinstance(inputs, Sequence) or not attributes.outputs:
            raise FrontendError("custom_kernel takes a list of inputs, and attributes on which add_output was called")
        ports = [f"OUT_{number}" for number in range(len(attributes.outputs))]
        return list(self._nodes("custom_kernel", attributes, inputs, ports))

    def _node(self, kind: str, attributes: Any, inputs: Sequence[Tensor], port: str = "Y") -> Tensor:
        return self._nodes(kind, attributes, inputs, [port])[0]

    def _nodes(self, kind: str, attributes: Any, inputs: Sequence[Tensor], ports: Sequence[str]) -> tuple[Tensor, ...]:
        attributes = or_default(attributes, KINDS[kind].attributes, kind)
        return self.declaration.add_node(kind, attributes, inputs, Ports((), tuple(ports)))

    def _set(self, **fields: object) -> Self:
        self.declaration.will_change()
        self.declaration.attributes._set(**fields)
        return self


def or_default(given: A | None, kind: type[A], method: str) -> A:
    """The attributes that a method was given, checked; or, for None, those with every default."""
    expect(attributes := kind() if given is None else given, kind, method)
    return attributes
