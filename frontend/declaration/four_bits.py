"""Turns each tensor of 4 bits, which is lowered as if each element had a byte, into bytes and conversions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from frontend.enums import DataType_t
from frontend.errors import FrontendError, bad_shape
from frontend.ir import Node, Role, Value, layout
from frontend.ir.constants import interned
from frontend.ir.dtypes import pack_nibbles
from frontend.ir.layout import Dims
from frontend.ir.nibbles import Conversion, Direction
from frontend.ir.sizes import is_multiple, using_examples


@using_examples()
def check_packable(value: Value, dtype: DataType_t) -> None:
    if value.is_by_value or value.in_place_of or value.ragged_offset:
        raise FrontendError(f"{value.name!r} is {dtype.name}, so it cannot be passed by value, in place or ragged")
    dims, strides, (*others, axis) = value.dims, value.strides, _order(value)
    evens = [dims[axis], *(strides[other] for other in others if dims[other] != 1)]
    if value.role is not Role.VIRTUAL and not (strides[axis] == 1 and all(is_multiple(size, 2) for size in evens)):
        raise bad_shape(
            f"{dtype.name} {value.name!r} has dimensions {dims} and strides {strides}, but two elements share a byte: "
            "one axis needs a stride of 1 and an even size, and the other strides must be even"
        )


@using_examples()
def in_bytes(nodes: Sequence[Node], types: Mapping[Value, DataType_t]) -> tuple[list[Node], dict[Value, Value]]:
    """Returns the nodes with their conversions, and the memory of each tensor that has any."""
    stored = {value: _memory(value, dtype) for value, dtype in types.items() if value.role is not Role.VIRTUAL}
    numbers = {value: Value.free(value.name, value.dims, value.dtype) for value in stored}

    def converting(direction: Direction, value: Value, source: Value, result: Value) -> Node:
        op = Conversion(result.dims, direction, types[value], _order(value))
        return Node(value.name, op, (source,), (result,), source.dtype)

    given = [value for value in stored if value.role is not Role.OUTPUT]
    result = [converting(Direction.UNPACK, value, stored[value], numbers[value]) for value in given]
    for node in nodes:
        unrounded = {value: _unrounded(value, types[value]) for value in node.outputs if value in types}
        result.append(node.given(numbers | unrounded))
        for value, source in unrounded.items():
            result.append(converting(Direction.ROUND, value, source, numbers.get(value, value)))
            if value in stored:
                result.append(converting(Direction.PACK, value, numbers[value], stored[value]))
    return result, stored


def unpacked_layout(dims: Dims, strides: Dims) -> tuple[Dims, Dims]:
    """The dimensions and strides of the tensor of 4 bits that an array of bytes holds."""
    axis = _packed_axis(dims, strides) if dims else 0
    if not dims or (dims[axis] != 1 and strides[axis] != 1):
        raise bad_shape(f"bytes of shape {dims} and strides {strides} have no contiguous axis to hold pairs along")
    return layout.resized(dims, axis, 2 * dims[axis]), layout.resized(tuple(2 * each for each in strides), axis, 1)


def _packed_axis(dims: Dims, strides: Dims) -> int:
    return max((axis for axis, dim in enumerate(dims) if strides[axis] == 1 and dim != 1), default=len(dims) - 1)


def _unrounded(value: Value, dtype: DataType_t) -> Value:
    """Integers may saturate twice, but FP4 must not be rounded to FP8 first."""
    return Value.free(value.name, value.dims, DataType_t.FLOAT if dtype is DataType_t.FP4_E2M1 else value.dtype)


def _order(value: Value) -> Dims:
    """The axes in memory. The last is the packed one."""
    axis = _packed_axis(value.dims, value.strides)
    return (*(other for other in value.order if other != axis), axis)


def _memory(value: Value, dtype: DataType_t) -> Value:
    axis = _order(value)[-1]
    dims = layout.resized(value.dims, axis, value.dims[axis] // 2)
    strides = layout.resized(tuple(stride // 2 for stride in value.strides), axis, 1)
    data = None if value.data is None else interned(pack_nibbles(value.data, dtype, axis))
    return replace(value, dims=dims, strides=strides, dtype=DataType_t.UINT8, data=data)
