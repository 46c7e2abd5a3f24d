"""A kernel with its launch shape and its arguments, as immutable data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from frontend.ir import Value
from frontend.ir.layout import Dims


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. Axes run from the innermost outwards."""

    value: Value
    dims: Dims
    byte_strides: Dims  # of all axes but the first
    box: Dims  # in im2col mode: so many channels by so many pixels
    # Only in im2col mode, for each spatial axis:
    lower: Dims = ()  # the window's first position
    upper: Dims = ()  # its last, from the end of the axis
    steps: Dims = ()

    @property
    def geometry(self) -> Dims:
        """The fields that may depend on named sizes."""
        return (*self.dims, *self.byte_strides, *self.lower, *self.upper)


@dataclass(frozen=True)
class Capacity:
    """The number of elements in the array that is bound to a ragged tensor, as an i64; -1 for a raw address."""

    value: Value


@dataclass(frozen=True)
class Number:
    """An integer argument that depends on named sizes."""

    size: int
    width: int  # in bytes
    is_divisor: bool = False  # the constants for fast division follow it; see Extent in access.cuh

    def packed(self, value: int) -> bytes:
        """For a divisor and i below 2**31, i // value is (i + (i * multiplier >> 32)) >> shift."""
        plain = value.to_bytes(self.width, "little", signed=True)
        if not self.is_divisor:
            return plain
        shift = (max(value, 1) - 1).bit_length()
        multiplier = (2**32 * (2**shift - value) // value + 1) % 2**32 if value else 0
        return plain + (multiplier | shift << 32).to_bytes(8, "little")


Argument = Value | TensorMap | Capacity | Number | bytes
POINTER_BYTES, TENSOR_MAP_BYTES = 8, 128


def argument_bytes(argument: Argument) -> int:
    if isinstance(argument, Number):
        return len(argument.packed(0))
    if isinstance(argument, bytes):
        return len(argument)
    return TENSOR_MAP_BYTES if isinstance(argument, TensorMap) else POINTER_BYTES


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    source: str
    grid: Dims
    block: Dims
    shared_bytes: int
    arguments: tuple[Argument, ...]  # the members of its one parameter, packed without gaps
    writes: tuple[Value, ...]
    reads: tuple[Value, ...]
    aligned_reads: tuple[Value, ...] = ()  # it reads each element of these before it writes the one at that position
    is_cooperative: bool = False  # its blocks wait for each other, and so must all run at once
    binary: bytes | None = field(default=None, repr=False)  # of one from a plan file, which needs no compiler
    allows_spare_blocks: bool = False  # blocks beyond its grid would do nothing
    allows_variants: bool = False  # its code can stand in a namespace, beside that of other kernels; see sharing.py
    untouched_bytes: int = 0  # of its tensors, such as the rest of a cache that it writes a row of

    @property
    def is_custom(self) -> bool:
        return '#include "custom.cuh"' in self.source

    @property
    def has_clusters(self) -> bool:
        return "#define CLUSTER_SIZE " in self.source

    @property
    def is_idle_in_place(self) -> bool:
        """Whether it only copies inputs to the outputs that are declared to take their places."""
        homes = {value.storage.in_place_of for value in self.writes}
        return self.name == "copy_if_apart" and homes == {value.storage for value in self.aligned_reads}

    @property
    def is_shared(self) -> bool:
        """Whether it joins several independent launches; see sharing.py."""
        return self.source.startswith("#define MEMBERS ")

    @property
    def parameter_bytes(self) -> int:
        return sum(map(argument_bytes, self.arguments))

    @property
    def tensors(self) -> list[Value]:
        """The owners of the memory that it touches, in a fixed order."""
        return [value.storage for value in self.values]

    @property
    def values(self) -> list[Value]:
        return [*self.reads, *self.aligned_reads, *self.writes]

    def given(self, values: Mapping[Value, Value]) -> Kernel:
        """The same launch on other tensors."""

        def argument(old: Argument) -> Argument:
            if isinstance(old, TensorMap | Capacity):
                return replace(old, value=values[old.value])
            return values[old] if isinstance(old, Value) else old

        writes, reads, aligned = (
            tuple(map(values.__getitem__, each)) for each in (self.writes, self.reads, self.aligned_reads)
        )
        arguments = tuple(map(argument, self.arguments))
        return replace(self, arguments=arguments, writes=writes, reads=reads, aligned_reads=aligned)

    def moved(self, homes: Mapping[Value, Value]) -> Kernel:
        """The same launch, with some tensors in other memory."""
        places = {value: homes.get(value.storage) for value in self.values}
        return self.given({v: replace(v, base=home, role=home.role) if home else v for v, home in places.items()})
