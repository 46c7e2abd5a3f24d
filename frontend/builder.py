"""The methods with which a user declares a graph."""

from typing import Any, Self

from .arrays import adopt
from .declaration import Declaration, expect
from .enums import DataType_t
from .ops.conv import Conv_attributes
from .ops.matmul import Matmul_attributes
from .ops.pointwise import Pointwise_attributes
from .ops.resample import Resample_attributes
from .ops.reshape import Reshape_attributes
from .tensor import Tensor_attributes as Tensor


class Builder:
    def __init__(self) -> None:
        self._declared = Declaration()

    # Settings

    def set_name(self, name: str) -> Self:
        return self._set(name=name)

    def set_io_data_type(self, data_type: DataType_t) -> Self:
        return self._set(io_data_type=data_type)

    def set_intermediate_data_type(self, data_type: DataType_t) -> Self:
        return self._set(intermediate_data_type=data_type)

    def set_compute_data_type(self, data_type: DataType_t) -> Self:
        return self._set(compute_data_type=data_type)

    def set_allow_tf32(self, allow: bool) -> Self:
        """Lets convolutions and matmuls of FLOAT round their operands to TF32, and so use tensor cores."""
        return self._set(allow_tf32=allow)

    # Tensors

    def tensor(self, attributes: Tensor) -> Tensor:
        """Declares an input. The graph keeps, and returns, a copy of the attributes."""
        return self._declared.add_tensor(attributes)

    def tensor_like(self, array: Any, name: str = "") -> Tensor:
        """Declares an input with an array's shape, strides, type and alignment."""
        library, array = adopt(array)
        buffer = library.describe(array)
        alignment = min(16, buffer.address & -buffer.address or 16)
        return self.tensor(
            Tensor(name=name, dim=buffer.dims, stride=buffer.strides, data_type=buffer.dtype, alignment=alignment)
        )

    def constant(self, array: Any, name: str = "") -> Tensor:
        """Declares a tensor that holds a copy of an array. What depends only on constants is computed at build."""
        library, array = adopt(array)
        buffer = library.describe(array)
        tensor = self.tensor(Tensor(name=name, dim=buffer.dims or (1,), data_type=buffer.dtype))
        self._declared.constants[tensor] = library.to_host(array).reshape(buffer.dims or (1,)).copy()
        return tensor

    # Operations

    def conv_fprop(self, x: Tensor, w: Tensor, attributes: Conv_attributes) -> Tensor:
        """Convolves x (batch, channels, spatial...) with w (filters, channels per group, spatial...)."""
        expect(attributes, Conv_attributes, "conv_fprop")
        return self._declared.add_node("conv_fprop", attributes, [x, w], ["Y"])[0]

    def conv_dgrad(self, dy: Tensor, w: Tensor, attributes: Conv_attributes) -> Tensor:
        """The gradient of conv_fprop's input, which is also the transposed convolution of dy."""
        expect(attributes, Conv_attributes, "conv_dgrad")
        return self._declared.add_node("conv_dgrad", attributes, [dy, w], ["DX"], Conv_attributes._dgrad)[0]

    def conv_wgrad(self, dy: Tensor, x: Tensor, attributes: Conv_attributes) -> Tensor:
        """The gradient of conv_fprop's filter. Where a stride leaves its size open, call set_dim on the result."""
        expect(attributes, Conv_attributes, "conv_wgrad")
        return self._declared.add_node("conv_wgrad", attributes, [dy, x], ["DW"], Conv_attributes._wgrad)[0]

    def matmul(self, a: Tensor, b: Tensor, attributes: Matmul_attributes) -> Tensor:
        expect(attributes, Matmul_attributes, "matmul")
        return self._declared.add_node("matmul", attributes, [a, b], ["C"])[0]

    def pointwise(self, *arguments: Tensor | Pointwise_attributes) -> Tensor:
        """Takes one to three tensors, then the attributes."""
        given: list[Any] = list(arguments)
        attributes = given.pop() if given else None
        expect(attributes, Pointwise_attributes, "the last argument of pointwise")
        assert attributes is not None
        return self._declared.add_node("pointwise", attributes, given, ["OUT_0"])[0]

    def resample(self, x: Tensor, attributes: Resample_attributes) -> tuple[Tensor, Tensor | None]:
        """Returns the result and the index, which is None unless max pooling was asked for one."""
        expect(attributes, Resample_attributes, "resample")
        ports = ["Y", "Index"] if attributes._has_index() else ["Y"]
        y, *index = self._declared.add_node("resample", attributes, [x], ports)
        return y, index[0] if index else None

    def reshape(self, x: Tensor, attributes: Reshape_attributes) -> Tensor:
        expect(attributes, Reshape_attributes, "reshape")
        (y,) = self._declared.add_node("reshape", attributes, [x], ["Y"])
        return y.set_stride(attributes.stride) if attributes.stride else y

    def _set(self, **fields: object) -> Self:
        self._declared.will_change()
        self._declared.attributes._set(**fields)
        return self
