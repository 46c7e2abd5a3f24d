"""A kernel with its launch shape and its arguments, as immutable data."""

from dataclasses import dataclass

from ..ir import Value
from ..layout import Dims


@dataclass(frozen=True)
class TensorMap:
    """Describes a tensor to Hopper's copy engine. Axes run from the innermost outwards."""

    value: Value
    dims: Dims
    byte_strides: Dims  # of all axes but the first
    box: Dims  # in a map of pixels: so many channels by so many pixels
    # Only in a map of pixels, for each spatial axis:
    lower: Dims = ()  # the window's first position
    upper: Dims = ()  # its last, from the end of the axis
    steps: Dims = ()


Argument = Value | TensorMap | bytes


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    source: str
    blocks: int
    threads: int
    shared_bytes: int
    arguments: tuple[Argument, ...]  # the members of its one parameter, packed without gaps
    reads: frozenset[Value]
    writes: frozenset[Value]
    may_overwrite: frozenset[Value]  # it reads each element of these only just before it writes the same one

    @property
    def tensors(self) -> list[Value]:
        """The owners of the memory that it touches, in a fixed order."""
        arguments = (argument for argument in self.arguments if not isinstance(argument, bytes))
        return [(argument.value if isinstance(argument, TensorMap) else argument).storage for argument in arguments]
