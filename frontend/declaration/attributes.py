"""The base of the fluent builders."""

import reprlib
from collections.abc import Mapping
from itertools import zip_longest
from numbers import Integral
from typing import Annotated, Any, NamedTuple, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapSerializer, WrapValidator

from frontend.enums import DataType_t
from frontend.errors import FrontendError, bad_shape, unknown
from frontend.ir.layout import Dims
from frontend.ir.sizes import Size, is_fixed

from .data_type import DataType, DataTypeLike

MAX_RANK = 8
T = TypeVar("T")


def _plain_integer(value: object) -> object:
    """Lets NumPy's integers through a strict check, which still refuses bools, floats and strings."""
    return int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value


Integer = Annotated[int, Field(strict=True, lt=2**63), BeforeValidator(_plain_integer)]
Positive = Annotated[Integer, Field(gt=0)]
NonNegative = Annotated[Integer, Field(ge=0)]
# Where a shape takes an integer, it also takes an expression of named sizes.
OrNamed = Annotated[
    T,
    WrapValidator(lambda value, check: value if isinstance(value, Size) else check(value)),
    WrapSerializer(lambda value, dump: {"size": repr(value)} if isinstance(value, Size) else dump(value)),
]
Sizes = Annotated[tuple[OrNamed[Positive], ...], Field(min_length=1, max_length=MAX_RANK)]
Shape = Annotated[tuple[OrNamed[NonNegative], ...], Field(min_length=1, max_length=MAX_RANK)]  # sizes may be 0
Offsets = Shape
Real = Annotated[float, Field(strict=True)]
Finite = Annotated[Real, Field(allow_inf_nan=False)]
Axes = Annotated[tuple[Integer, ...], Field(min_length=1, max_length=MAX_RANK)]
Flag = Annotated[bool, Field(strict=True)]
# The return type of inherited setters. Jedi, which completes in notebooks, would take Self for the base class.
Same = TypeVar("Same", bound="Attributes")


class Attributes(BaseModel):
    """The base of all attribute classes. Each value is validated as it is set."""

    model_config = ConfigDict(validate_assignment=True, extra="forbid", ser_json_inf_nan="strings", defer_build=True)

    name: Annotated[str, Field(min_length=0)] = ""  # any constraint makes pydantic refuse what UTF-8 cannot hold

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise self._explained(error, fields.get("name")) from None

    def __setattr__(self, field: str, value: object) -> None:
        try:
            super().__setattr__(field, value)
        except ValidationError as error:
            raise self._explained(error, self.name) from None

    def _explained(self, error: ValidationError, name: object) -> FrontendError:
        first = error.errors()[0]
        field, *position = first["loc"]
        owner = type(self).__name__ + (f" {name!r}" if name else "")
        if first["type"] == "extra_forbidden":
            return FrontendError(f"{owner}: {unknown('key', field, type(self).model_fields)}")
        where = f"{field}{[each for each in position if isinstance(each, int)] or ''}"
        cause = first["msg"].removeprefix("Value error, ")
        return FrontendError(f"{owner}: {where} cannot be {reprlib.repr(first['input'])}. {cause}")

    def _set(self, **fields: object) -> Self:
        for field, value in fields.items():
            setattr(self, field, value)
        return self

    def set_name(self: Same, name: str) -> Same:
        """Sets the name that errors, tables and variant packs use."""
        return self._set(name=name)

    def get_name(self) -> str:
        """The name that was set, or else the one that the graph gave a tensor."""
        return self.name


class Ports(NamedTuple):
    """The roles of a node's inputs and outputs. Inputs that go by position have no names."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class NodeAttributes(Attributes):
    compute_data_type: DataType = DataType_t.NOT_SET
    allow_tf32: Flag | None = None

    def set_allow_tf32(self: Same, allow: bool) -> Same:
        """Sets whether this matmul or convolution of FLOAT may use TF32, in place of the graph's setting."""
        return self._set(allow_tf32=allow)

    def set_compute_data_type(self: Same, data_type: DataTypeLike) -> Same:
        """Sets the type of this node's arithmetic, in place of the graph's."""
        return self._set(compute_data_type=data_type)

    def _settled(self, inputs: Mapping[str, Dims]) -> Self:
        """These attributes, with the defaults that depend on the inputs' shapes filled in."""
        return self


def checked_axis(axis: int, dims: Dims) -> int:
    """Checks that an axis is in range, and returns it as non-negative. A negative axis counts from the last."""
    if not -len(dims) <= axis < len(dims):
        raise bad_shape(f"the input {dims} has no axis {axis}")
    return axis % len(dims)


def distinct_axes(axes: Dims, x: Dims) -> Dims:
    found = tuple(checked_axis(axis, x) for axis in axes)
    if len(set(found)) < len(found):
        raise bad_shape(f"the axes {axes} name one axis of {x} twice")
    return found


def broadcast_dims(*dims: Dims) -> Dims:
    if len(set(dims)) == 1 and is_fixed(*dims[0]):
        return dims[0]
    result = []
    for sizes in zip_longest(*map(reversed, dims), fillvalue=1):
        size, *others = [size for size in sizes if size != 1] or [1]
        if any(other != size for other in others):
            shapes = " and ".join(map(str, dims))
            raise bad_shape(f"{shapes} do not broadcast: along each axis, sizes must be equal or 1")
        result.append(size)
    return tuple(reversed(result))
