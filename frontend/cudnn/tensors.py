"""cuDNN's `tensor`, which wraps a fluent tensor. Unlike that, it is truthy and compares by identity."""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import count
from operator import methodcaller
from typing import Any, Self

from frontend.declaration.declaration import Declaration
from frontend.declaration.tensor import Tensor_attributes
from frontend.errors import FrontendError, GraphNotSupportedError
from frontend.ir.dtypes import TYPES

from . import enums
from .arguments import Operand, integer, integers, renamed
from .datatypes import DataType, fluent_type
from .defaults import coming_strides
from .enums import tensor_reordering
from .errors import with_translated_errors


class Uids(dict[int, "tensor"]):
    """A graph's tensors by uid. Each has one from the start, which it gives up if the program wants it for another."""

    def __init__(self) -> None:
        super().__init__()
        self._free = (uid for uid in count(1) if uid not in self)

    def admit(self, own: Tensor_attributes) -> tensor:
        """The wrapper of one of the graph's fluent tensors, which gets a uid if it has none."""
        if (known := self.get(-1 if own.uid is None else own.uid)) and known._fluent is own:
            return known
        new = tensor()
        new._fluent, new._uids = own, self
        self.give(new, own.uid)
        return new

    def give(self, own: tensor, uid: int | None = None) -> None:
        uid = next(self._free) if uid is None else uid
        if (holder := self.get(uid, own)) is not own:
            if holder.uid_assigned:
                raise ValueError(f"tensors {holder.name!r} and {own.name!r} cannot both have the uid {uid}")
            self.give(holder)
        before = own._fluent.uid
        own._change(uid=uid)
        if before is not None and self.get(before) is own:
            del self[before]
        self[uid] = own


def _attribute(name: str) -> Any:
    """An attribute that stands for a getter and a setter, as in 1.35."""
    return property(methodcaller(f"get_{name}"), lambda self, value: getattr(self, f"set_{name}")(value))


@with_translated_errors
class tensor(Operand):
    name, uid, dim, stride, data_type = map(_attribute, ["name", "uid", "dim", "stride", "data_type"])
    is_virtual, is_pass_by_value = map(_attribute, ["is_virtual", "is_pass_by_value"])
    reordering_type, ragged_offset_multiplier = map(_attribute, ["reordering_type", "ragged_offset_multiplier"])

    def __init__(self) -> None:
        self._fluent = Tensor_attributes()
        self._uids: Uids | None = None
        self._declared_in: Declaration | None = None
        self._offsets: tensor | None = None
        self.uid_assigned = False
        self.alignment_value = 1
        self.pass_by_value: float | None = None
        self.scalar_type: enums.scalar_type | None = None

    def __repr__(self) -> str:
        known = {"dim": self.get_dim(), "stride": self.get_stride(), "data_type": self.get_data_type().name}
        return json.dumps(json.loads(self._fluent.model_dump_json()) | known)

    def _change(self, **fields: Any) -> Self:
        # A built graph refuses changes, but programs repeat its settings, so equal values are skipped.
        for name, new in fields.items():
            if new != getattr(self._fluent, name):
                setattr(self._fluent, name, new)
        return self

    def _allow_any_alignment(self) -> None:
        """For lengths, offsets and page tables, which programs slice from larger arrays, and kernels read singly."""
        dtype = self._fluent.data_type
        self._change(alignment=min(self._fluent.alignment, TYPES[dtype].size if dtype in TYPES else 8))

    def get_name(self) -> str:
        return self._fluent.name

    def set_name(self, name: str) -> Self:
        return self._change(name=name)

    def get_data_type(self) -> enums.data_type:
        return enums.data_type[self._fluent.get_data_type().name]

    @renamed(data_type="dtype")
    def set_data_type(self, dtype: DataType = None) -> Self:
        return self._change(data_type=fluent_type(dtype))

    def get_dim(self) -> list[int]:
        return self._fluent.get_dim()

    def set_dim(self, dim: Sequence[int]) -> Self:
        return self._change(dim=integers(dim) or None)

    def get_stride(self) -> list[int]:
        if self._fluent.stride or not self._declared_in:
            return self._fluent.get_stride()
        return list(coming_strides(self._declared_in, self._fluent))

    def set_stride(self, stride: Sequence[int]) -> Self:
        return self._change(stride=integers(stride) or None)

    def get_is_virtual(self) -> bool:
        return self._fluent.is_virtual

    def set_is_virtual(self, value: bool) -> Self:
        return self._change(is_virtual=bool(value))

    def set_output(self, value: bool) -> Self:
        return self._change(is_virtual=not value)

    def get_is_pass_by_value(self) -> bool:
        return self._fluent.is_pass_by_value or self.pass_by_value is not None

    def set_is_pass_by_value(self, value: bool) -> Self:
        return self._change(is_pass_by_value=bool(value))

    def get_uid(self) -> int:
        return self._fluent.uid or 0

    def set_uid(self, uid: int) -> Self:
        if self._uids is None:
            self._change(uid=integer(uid))
        else:
            self._uids.give(self, integer(uid))
        self.uid_assigned = True
        return self

    def get_alignment(self) -> int:
        return self._fluent.alignment

    def set_alignment(self, alignment: int) -> Self:
        return self._change(alignment=integer(alignment))

    def set_alignment_value(self, value: int) -> Self:
        """Promises that every element is a multiple of this. No kernel here relies on that."""
        if (value := integer(value)) < 1:
            raise ValueError(f"alignment_value must be 1 or more, not {value}")
        self.alignment_value = value
        return self

    def set_ragged_offset(self, ragged_offset: tensor) -> Self:
        self._fluent.set_ragged_offset(unwrapped(ragged_offset))
        self._offsets = ragged_offset
        ragged_offset._allow_any_alignment()
        return self

    ragged_offset = property(lambda self: self._offsets, lambda self, offsets: self.set_ragged_offset(offsets))

    def get_ragged_offset_multiplier(self) -> int:
        return self._fluent.ragged_offset_multiplier

    def set_ragged_offset_multiplier(self, multiplier: int) -> Self:
        return self._change(ragged_offset_multiplier=integer(multiplier))

    def get_has_compile_time_constant(self) -> bool:
        return self.pass_by_value is not None

    def get_reordering_type(self) -> tensor_reordering:
        return tensor_reordering.NONE

    def set_reordering_type(self, reordering_type: tensor_reordering | None) -> Self:
        if reordering_type not in (None, tensor_reordering.NONE):
            raise GraphNotSupportedError(f"{reordering_type} is not supported")
        return self

    def get_vector_count(self) -> int:
        return 1

    def get_vector_dimension(self) -> int:
        return -1

    def set_vector_count_and_dimension(self, count: int, dimension: int) -> Self:
        if integer(count) != 1:
            raise GraphNotSupportedError("vectorized layouts are not supported")
        return self


def unwrapped(given: Any) -> Any:
    """The fluent tensor inside a `tensor`. Numbers and None pass through."""
    if isinstance(given, tensor):
        return given._fluent
    if given is not None and not isinstance(given, int | float):
        raise FrontendError(f"expected a cudnn.tensor, not {type(given).__name__}")
    return given
