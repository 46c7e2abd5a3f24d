"""The tensors that a user declares, and those that operations return."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Protocol, Self

from pydantic import PrivateAttr, field_validator

from frontend.enums import DataType_t
from frontend.errors import FrontendError
from frontend.ir import Value
from frontend.ir.dtypes import Array
from frontend.ir.layout import Dims

from .array_methods import ArrayMethods
from .attributes import Attributes, Flag, Integer, Offsets, Positive, Shape
from .data_type import DataType, DataTypeLike


class Owner(Protocol):
    """What a tensor asks of the declaration that holds it."""

    def will_change(self, tensor: Tensor_attributes) -> None: ...

    def dims_of(self, tensor: Tensor_attributes) -> Dims | None: ...

    def shape_of(self, tensor: Tensor_attributes) -> Dims: ...

    def value_of(self, tensor: Tensor_attributes) -> Value | None: ...

    def add_constant(self, array: Array) -> Tensor_attributes: ...

    def add_operator(self, kind: str, operands: Sequence[Any], **settings: object) -> Tensor_attributes: ...


class Tensor_attributes(ArrayMethods, Attributes):
    """A tensor of a graph. The getters give what was set, or else what the graph so far implies."""

    dim: Shape | None = None
    stride: Offsets | None = None
    data_type: DataType = DataType_t.NOT_SET
    is_virtual: Flag = False
    uid: Integer | None = None
    alignment: Positive = 16
    is_pass_by_value: Flag = False
    ragged_offset_multiplier: Positive = 1

    _owner: Owner | None = PrivateAttr(default=None)
    _in_place_of: Tensor_attributes | None = PrivateAttr(default=None)
    _ragged_offset: Tensor_attributes | None = PrivateAttr(default=None)

    if not TYPE_CHECKING:  # which would then take any name

        def __getattr__(self, name: str) -> Any:
            """Finds a private attribute several times faster than pydantic does."""
            private = object.__getattribute__(self, "__pydantic_private__")
            return private[name] if private and name in private else super().__getattr__(name)

    def __setattr__(self, field: str, value: object) -> None:
        if not field.startswith("_") and self._owner:
            self._owner.will_change(self)
        super().__setattr__(field, value)

    @property
    def _declaration(self) -> Owner:
        if self._owner is None:
            raise FrontendError(f"tensor {self.name!r} is in no graph; use what graph.tensor returns")
        return self._owner

    def _apply(self, kind: str, *operands: Any, **settings: object) -> Any:
        return self._declaration.add_operator(kind, operands, **settings)

    @property
    def shape(self) -> Dims:
        """`get_dim` as a tuple. It raises while something that it depends on is not set."""
        return self.dim or self._declaration.shape_of(self)

    @property
    def dtype(self) -> DataType_t:
        """Short for `get_data_type`."""
        return self.get_data_type()

    @field_validator("alignment")
    @classmethod
    def _power_of_two(cls, alignment: int) -> int:
        if alignment & (alignment - 1) or alignment > 256:
            raise ValueError("an alignment is a power of two, up to 256 bytes")
        return alignment

    def set_dim(self, dim: Sequence[int]) -> Self:
        """Sets the size of each axis: batch, channels, then space, however they lie in memory."""
        return self._set(dim=dim)

    def set_stride(self, stride: Sequence[int]) -> Self:
        """Sets the distance between neighbours along each axis, in elements."""
        return self._set(stride=stride)

    def set_data_type(self, data_type: DataTypeLike) -> Self:
        """Sets the type of the elements, in place of the graph's io or intermediate type."""
        return self._set(data_type=data_type)

    def set_is_virtual(self, is_virtual: bool) -> Self:
        """The opposite of `set_output`."""
        return self._set(is_virtual=is_virtual)

    def set_output(self, is_output: bool) -> Self:
        """An output is written to the user's memory. Other results are virtual: they may never be stored."""
        return self._set(is_virtual=not is_output)

    def set_uid(self, uid: int) -> Self:
        """Sets a number that can key the tensor in a variant pack. By default the graph assigns one."""
        return self._set(uid=uid)

    def set_alignment(self, alignment: int) -> Self:
        """Promises that the tensor's address is a multiple of this many bytes."""
        return self._set(alignment=alignment)

    def set_is_pass_by_value(self, is_pass_by_value: bool) -> Self:
        """Makes this input one number, which `execute` takes from the host."""
        return self._set(is_pass_by_value=is_pass_by_value)

    def set_in_place(self, input: Tensor_attributes) -> Self:
        """Makes this an output that `execute` writes over an input. Every read of the input sees its old value."""
        self.set_output(True)._in_place_of = input
        return self

    def set_ragged_offset(self, offsets: Tensor_attributes) -> Self:
        """Takes batch + 1 integers: the element at which each sequence starts in memory, and where the last ends."""
        if self._owner:
            self._owner.will_change(self)
        self._ragged_offset = offsets
        return self

    def set_ragged_offset_multiplier(self, multiplier: int) -> Self:
        """Makes the ragged offsets count units of this many elements, such as rows."""
        return self._set(ragged_offset_multiplier=multiplier)

    def get_is_pass_by_value(self) -> bool:
        """Whether the tensor is one number that `execute` takes from the host."""
        return self.is_pass_by_value

    def get_dim(self) -> list[int]:
        """The size of each axis; empty while something that it depends on is not set."""
        return list(self.dim or (self._owner and self._owner.dims_of(self)) or ())

    def get_stride(self) -> list[int]:
        """The strides, in elements. Unless they were set, the planner may still change those of a virtual tensor."""
        value = None if self.stride or not self._owner else self._owner.value_of(self)
        return list(value.strides if value else self.stride or ())

    def get_data_type(self) -> DataType_t:
        """The type of the elements; NOT_SET while something that it depends on is not set."""
        value = self._owner.value_of(self) if self._owner and self.data_type is DataType_t.NOT_SET else None
        return value.dtype if value else self.data_type

    def get_volume(self) -> int:
        """The number of elements."""
        return prod(self.get_dim())

    def get_is_virtual(self) -> bool:
        """Whether the tensor is an intermediate result, which may never be stored."""
        return self.is_virtual

    def get_uid(self) -> int | None:
        """The uid; None until it is set, or `build_operation_graph` assigns one."""
        return self.uid

    def has_uid(self) -> bool:
        """Whether a uid has been set or assigned."""
        return self.uid is not None

    def get_alignment(self) -> int:
        """The alignment of the tensor's address, in bytes."""
        return self.alignment
