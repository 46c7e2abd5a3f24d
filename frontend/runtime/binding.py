"""Matches a variant pack to a graph's tensors, and refuses memory that does not fit them."""

from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from copy import copy
from math import prod
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.errors import FrontendError, bad_buffer, error_code_t
from frontend.ir import Role, Value, layout
from frontend.ir.dtypes import FLOATING, TYPES, cast, to_numpy
from frontend.ir.memory import place_name
from frontend.ir.sizes import Size

from .arrays import Buffer, adopt

Pack = Mapping[Any, Any]  # keyed by tensor, uid or name
WORKSPACE_ALIGNMENT = 16


class Signature:
    """The tensors that a user binds to memory."""

    def __init__(self, values: Mapping[Tensor, Value], read: Iterable[Value], is_copy: bool = False) -> None:
        self.is_copy = is_copy
        self.tensors: MutableMapping[Value, Tensor] = {value: tensor for tensor, value in values.items()}
        self.outputs = [value for value in values.values() if value.role is Role.OUTPUT]
        # No kernel reads an empty input, but it tells `run` which library's arrays to return.
        read = [*read, *(value for value in values.values() if value.is_empty)]
        read += [value.ragged_offset for value in (*read, *self.outputs) if value.ragged_offset]
        self.inputs = list(dict.fromkeys(value for value in read if value.role is Role.INPUT))
        self.sized: Mapping[Value, Value] = {}  # each tensor with named sizes, at the sizes of one call
        self._by_key: dict[object, list[Value]] = {}
        for tensor, value in values.items():
            for key in (tensor, tensor.uid, tensor.name):
                self._by_key.setdefault(key, []).append(value)

    def with_sized(self, sized: Mapping[Value, Value]) -> Self:
        other = copy(self)
        other.sized, other.tensors = (
            sized,
            ChainMap({new: self.tensors[old] for old, new in sized.items()}, self.tensors),
        )
        other.inputs, other.outputs = (
            [sized.get(value, value) for value in side] for side in (self.inputs, self.outputs)
        )
        return other

    def only(self, values: Collection[Value]) -> Self:
        other = copy(self)
        other.inputs, other.outputs = ([v for v in side if v in values] for side in (self.inputs, self.outputs))
        return other

    def keys_of(self, value: Value) -> list[object]:
        tensor = self.tensors[value]
        return [key for key in (tensor, tensor.uid, tensor.name) if len(self._by_key[key]) == 1]

    def has_unique_name(self, value: Value) -> bool:
        return len(self._by_key[value.name]) == 1

    def match(self, pack: Pack, required: Sequence[Value]) -> dict[Value, Any]:
        if not isinstance(pack, Mapping):
            raise bad_buffer(f"a variant pack is a dict keyed by tensor, uid or name, not {type(pack).__name__}")
        matched: dict[Value, Any] = {}
        for key, array in pack.items():
            if key is None or type(key) is Size:  # an output that was not produced, such as an index; a named size
                continue
            value = self._find(key)
            if value in matched:
                raise bad_buffer(f"tensor {value.name!r} is in the variant pack twice")
            matched[value] = array
        for value in required:
            if value.in_place_of in matched:
                matched.setdefault(value, matched[value.in_place_of])
        if missing := [repr(value.name) for value in required if matched.get(value) is None]:
            raise bad_buffer(f"the variant pack is missing a buffer for {', '.join(missing)}")
        return matched

    def _find(self, key: object) -> Value:
        found = self._by_key.get(key, [])
        if not found and self.is_copy and isinstance(key, Tensor) and key.uid is not None:
            return self._find(key.uid)
        if not found:
            if isinstance(key, Tensor):
                raise bad_buffer(f"tensor {key.name!r} belongs to another graph")
            names = ", ".join(repr(value.name) for value in (*self.inputs, *self.outputs))
            raise bad_buffer(f"the graph has no tensor with the name or uid {key!r}; it takes {names}")
        if len(found) > 1:
            message = f"{len(found)} tensors share the name {key!r}; use the tensor itself as the key"
            raise FrontendError(message, error_code_t.INVALID_TENSOR_NAME)
        (value,) = found
        if value.role is Role.VIRTUAL:
            raise bad_buffer(f"tensor {value.name!r} is virtual and takes no buffer; call set_output(True) to get it")
        if value.role is Role.CONSTANT:
            raise bad_buffer(f"tensor {value.name!r} is a constant and takes no buffer")
        return self.sized.get(value, value)


def is_address(array: object) -> bool:
    return isinstance(array, Integral) and not isinstance(array, bool)


def bits_of(value: Value, given: Any) -> int:
    """The bits of the number given for a tensor that is passed by value."""
    if not isinstance(given, Real | np.generic):
        library, array = adopt(given) if hasattr(given, "__dlpack__") else (None, given)
        if not library or library.describe(array).gpu is not None or prod(array.shape) != 1:
            raise bad_buffer(f"tensor {value.name!r} is passed by value, so it takes one number on the host")
        given = library.to_host(array)
    if value.dtype not in (*FLOATING, DataType_t.BOOLEAN):
        number, limits = np.asarray(given).item(), np.iinfo(to_numpy(value.dtype))
        if not limits.min <= number <= limits.max or number != int(number):
            raise bad_buffer(f"tensor {value.name!r} is {value.dtype.name}, which cannot hold {number}")
    return int.from_bytes(cast(np.asarray(given), value.dtype).tobytes(), "little")


def is_plain_storage(value: Value, buffer: Buffer) -> bool:
    """Whether a buffer is a flat array that is large enough to hold the tensor with its declared strides.

    Only its offsets tell a ragged tensor's size. Its array is contiguous, or (rows, heads, columns) with its strides.
    """
    if value.ragged_offset:
        own = (value.strides[2], value.strides[1], value.strides[3])
        allowed = [layout.packed(buffer.dims), *([own] if buffer.dims[1:] == value.dims[1::2] else [])]
        return any(layout.same_strides(buffer.dims, buffer.strides, strides) for strides in allowed)
    is_flat = len(buffer.dims) == 1 and layout.same_strides(buffer.dims, buffer.strides, (1,))
    return is_flat and buffer.dims[0] >= layout.span(value.dims, value.strides)


def has_layout(value: Value, buffer: Buffer) -> bool:
    if buffer.dims != value.dims:
        return is_plain_storage(value, buffer)
    has_strides = layout.same_strides(value.dims, buffer.strides, value.strides)
    return has_strides or bool(value.ragged_offset and is_plain_storage(value, buffer))


def check_contents(value: Value, buffer: Buffer) -> None:
    if buffer.dtype is not value.dtype:
        raise bad_buffer(f"tensor {value.name!r} has type {value.dtype.name}, but its array is {buffer.dtype.name}")
    if value.ragged_offset and not has_layout(value, buffer):
        raise bad_buffer(f"ragged {value.name!r} takes a contiguous array, or (rows, heads, columns) with its strides")
    if buffer.dims != value.dims and not is_plain_storage(value, buffer):
        raise bad_buffer(f"tensor {value.name!r} has shape {value.dims}, but its array has shape {buffer.dims}")


def check_device(what: str, buffer: Buffer, gpu: int | None) -> None:
    if buffer.gpu != gpu:
        raise bad_buffer(f"{what} is on {place_name(buffer.gpu)}, but the graph's device is {place_name(gpu)}")


def check_buffer(value: Value, buffer: Buffer, gpu: int | None) -> None:
    check_device(f"the array for {value.name!r}", buffer, gpu)
    check_contents(value, buffer)
    if not has_layout(value, buffer):
        raise bad_buffer(
            f"tensor {value.name!r} has strides {value.strides}, but its array has strides {buffer.strides}; "
            "declare those with set_stride, or use run, which copies"
        )
    if value.role is Role.OUTPUT and not buffer.is_writable:
        raise bad_buffer(f"the array for output {value.name!r} is read-only")


def size_of(buffer: Buffer) -> int:
    return layout.span(buffer.dims, buffer.strides) * TYPES[buffer.dtype].size


def check_workspace(buffer: Buffer, size: int, gpu: int | None) -> None:
    check_device("the workspace", buffer, gpu)
    runs = layout.runs(buffer.dims, buffer.strides, range(len(buffer.dims)))
    if 0 not in buffer.dims and (not buffer.is_writable or any(stride != 1 for _, stride in runs)):
        raise bad_buffer("the workspace must be contiguous and writable")
    if (available := size_of(buffer)) < size:
        raise bad_buffer(f"the workspace has {available} bytes, but the plan needs {size}; see get_workspace_size")


def workspace_value(size: int) -> Value:
    return Value("workspace", (size,), (1,), DataType_t.UINT8, alignment=WORKSPACE_ALIGNMENT)
