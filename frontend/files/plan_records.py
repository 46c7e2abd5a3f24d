"""The records of one plan in a plan file: its tensors and its launches."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import fields, replace
from functools import cache, partial
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.kernel import Argument, Capacity, Kernel, Number, TensorMap
from frontend.backends.gpu.plan import CudaPlan, SavedPlan
from frontend.declaration.attributes import Integer, NonNegative, Positive
from frontend.enums import DataType_t, NumericalNote_t
from frontend.ir import Role, Value, memory
from frontend.ir.constants import interned
from frontend.ir.dtypes import Array
from frontend.ir.size_text import parse
from frontend.ir.sizes import Size
from frontend.runtime.binding import Signature

from .records import Record

T = TypeVar("T")
Blob = tuple[NonNegative, NonNegative]  # a blob's start and end
_Position = NonNegative  # an index into the plan's list of values
_Size = Annotated[T | str, BeforeValidator(lambda size: repr(size) if isinstance(size, Size) else size)]
_Launch = Annotated[tuple[_Size[Positive], ...], Field(min_length=1, max_length=3)]
_LINKS = ("base", "in_place_of", "ragged_offset")


class _Value(Record):
    """The record of a tensor. It refers to earlier tensors by their position."""

    name: str
    dims: tuple[_Size[NonNegative], ...]
    strides: tuple[_Size[Integer], ...]
    dtype: DataType_t
    role: Literal["INPUT", "OUTPUT", "VIRTUAL", "CONSTANT"]
    alignment: Positive
    offset: _Size[NonNegative] = 0
    is_by_value: bool = False
    base: _Position | None = None
    in_place_of: _Position | None = None
    ragged_offset: _Position | None = None
    ragged_multiplier: Positive = 1
    data: Blob | None = None


class _TensorMap(Record):
    value: _Position
    dims: tuple[_Size[Positive], ...]
    byte_strides: tuple[_Size[Positive], ...]
    box: tuple[Positive, ...]
    lower: tuple[_Size[Integer], ...]
    upper: tuple[_Size[Integer], ...]
    steps: tuple[Positive, ...]


class _Capacity(Record):
    """A kernel argument that is a ragged tensor's capacity. Added in version 2."""

    capacity_of: _Position


class _Number(Record):
    """A kernel argument that depends on named sizes. Added in version 2."""

    size: _Size[Integer]
    width: Literal[4, 8]
    is_divisor: bool = False


class _Kernel(Record):
    name: str
    source: Blob
    binary: Blob
    grid: _Launch
    block: Annotated[tuple[Positive, ...], Field(min_length=1, max_length=3)]
    shared_bytes: NonNegative
    is_cooperative: bool
    arguments: list[_Position | _TensorMap | _Capacity | _Number | Blob]
    writes: list[_Position]
    reads: list[_Position]
    aligned_reads: list[_Position]


class PlanRecord(Record):
    architecture: int
    sms: Positive
    name: str
    notes: list[NumericalNote_t]
    steps: list[str]
    values: list[_Value]
    tensors: list[tuple[Integer, _Position]]  # the uid and the value of each input and output
    required: list[_Position]
    kernels: list[_Kernel]


class Writer:
    """Writes the records of a file's plans, which share its blobs."""

    def __init__(self) -> None:
        self._records: list[_Value] = []
        self.blobs: dict[bytes, Blob] = {}
        self._positions: dict[Value, int] = {}
        self._constants: dict[Hashable, tuple[Array, Blob]] = {}  # holding each array keeps its id unique
        self._end = 0

    def plan(self, plan: CudaPlan, signature: Signature, with_binaries: bool = True) -> PlanRecord:
        self._records, self._positions, binaries = [], {}, plan.binaries() if with_binaries else {}
        bound = {tensor.uid: v for v, tensor in signature.tensors.items() if v.role in (Role.INPUT, Role.OUTPUT)}
        return PlanRecord(
            architecture=plan.target.architecture,
            sms=plan.target.sms,
            name=plan.name,
            notes=plan.notes,
            steps=plan.describe(),
            tensors=[(uid, self.value(value)) for uid, value in bound.items() if uid is not None],
            required=list(map(self.value, signature.inputs)),
            kernels=[self.kernel(kernel, binaries.get(kernel.source, b"")) for kernel in plan.all_kernels],
            values=self._records,
        )

    def blob(self, content: bytes) -> Blob:
        if content not in self.blobs:
            self.blobs[content] = self._end, self._end + len(content)
            self._end += len(content)
        return self.blobs[content]

    def value(self, value: Value) -> int:
        if value not in self._positions:
            plain = {name: getattr(value, name) for name in _Value.model_fields}
            plain |= {name: self.value(plain[name]) for name in _LINKS if plain[name]}
            data = None if value.data is None else self._constant(value, value.data)
            self._positions[value] = len(self._records)
            self._records.append(_Value.model_validate(plain | {"role": value.role.name, "data": data}))
        return self._positions[value]

    def kernel(self, kernel: Kernel, binary: bytes) -> _Kernel:
        plain: dict[str, Any] = {name: getattr(kernel, name) for name in _Kernel.model_fields}
        plain |= {name: list(map(self.value, plain[name])) for name in ("writes", "reads", "aligned_reads")}
        plain |= {"source": self.blob(kernel.source.encode()), "binary": self.blob(binary)}
        return _Kernel.model_validate(plain | {"arguments": list(map(self._argument, kernel.arguments))})

    def _constant(self, value: Value, data: Array) -> Blob:
        """The plans of a file share their weights, which are laid out and hashed once."""
        if (key := (id(data), value.strides)) not in self._constants:
            self._constants[key] = data, self.blob(memory.to_bytes(value, data).tobytes())
        return self._constants[key][1]

    def _argument(self, argument: Argument) -> int | _TensorMap | _Capacity | _Number | Blob:
        if isinstance(argument, Number):
            return _Number.model_validate(vars(argument))
        if isinstance(argument, Capacity):
            return _Capacity(capacity_of=self.value(argument.value))
        if isinstance(argument, TensorMap):
            plain = {field.name: getattr(argument, field.name) for field in fields(argument)}
            return _TensorMap.model_validate(plain | {"value": self.value(argument.value)})
        return self.value(argument) if isinstance(argument, Value) else self.blob(argument)


def read_plan(
    record: PlanRecord,
    target: Target,
    blobs: memoryview,
    sizes: Mapping[str, int],
    check: Callable[[Value], None],
    constants: dict[Hashable, Array] | None = None,
) -> tuple[SavedPlan, dict[int, Value], list[Value]]:
    """The plan, its inputs and outputs by uid, and the inputs that a call must give. `sizes` has the variables.

    `constants` collects those that are read, for the file's other plans.
    """
    size = cache(partial(parse, variables=sizes))

    def sized(field: Any) -> Any:
        return (
            size(field) if isinstance(field, str) else tuple(map(sized, field)) if isinstance(field, tuple) else field
        )

    values = _values(record, blobs, sized, check, {} if constants is None else constants)
    kernels = tuple(_kernel(each, values, blobs, sized) for each in record.kernels)
    saved = SavedPlan((), target, kernels, record.name, tuple(record.notes), tuple(record.steps))
    tensors, required = {uid: values[at] for uid, at in record.tensors}, [values[at] for at in record.required]
    return saved, tensors, required


def part_of(blobs: memoryview, blob: Blob) -> memoryview:
    if not blob[0] <= blob[1] <= len(blobs):
        raise ValueError(f"it has no bytes from {blob[0]} to {blob[1]}")
    return blobs[slice(*blob)]


def _values(
    plan: PlanRecord,
    blobs: memoryview,
    sized: Callable[[Any], Any],
    check: Callable[[Value], None],
    constants: dict[Hashable, Array],
) -> list[Value]:
    values: list[Value] = []
    for record in plan.values:
        plain: dict[str, Any] = dict(record) | {"role": Role[record.role], "data": None}
        plain |= {name: values[plain[name]] for name in _LINKS if plain[name] is not None}
        plain |= {name: sized(plain[name]) for name in ("dims", "strides", "offset")}
        check(value := Value(**plain))
        if record.data:
            content = np.frombuffer(part_of(blobs, record.data), np.uint8)
            if value.role is not Role.CONSTANT or not value.is_fixed or len(content) != value.nbytes:
                raise ValueError(f"only a constant has data, and {value.name!r} needs {value.nbytes:,} bytes of it")
            if (key := (record.data, value.dims, value.strides, value.dtype)) not in constants:
                constants[key] = interned(memory.typed(value, content), may_change=True)
            value = replace(value, data=constants[key])
        values.append(value)
    return values


def _kernel(record: _Kernel, values: list[Value], blobs: memoryview, sized: Callable[[Any], Any]) -> Kernel:
    def argument(saved: int | _TensorMap | _Capacity | _Number | Blob) -> Argument:
        if isinstance(saved, _Number):
            return Number(sized(saved.size), saved.width, saved.is_divisor)
        if isinstance(saved, _Capacity):
            return Capacity(values[saved.capacity_of])
        if isinstance(saved, _TensorMap):
            return TensorMap(values[saved.value], **{name: sized(field) for name, field in saved if name != "value"})
        return values[saved] if isinstance(saved, int) else bytes(part_of(blobs, saved))

    plain: dict[str, Any] = dict(record) | {
        "arguments": tuple(map(argument, record.arguments)),
        "grid": sized(record.grid),
    }
    plain |= {name: tuple(values[at] for at in plain[name]) for name in ("writes", "reads", "aligned_reads")}
    source, binary = (bytes(part_of(blobs, blob)) for blob in (record.source, record.binary))
    # Loaded kernels are keyed by source, but another release may have compiled the same text with other headers.
    mark = f"// {hashlib.sha256(binary).hexdigest()}\n" if binary else ""
    plain |= {"source": source.decode().removesuffix(mark) + mark, "binary": binary}
    return Kernel(**plain)
