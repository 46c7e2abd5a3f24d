"""The terms that the engines' cost models share."""

from collections.abc import Sequence
from math import prod

from frontend.ir import Value
from frontend.ir.dtypes import TYPES
from frontend.ir.sizes import typical

from .target import Target

SECTOR_BYTES = 32  # the unit in which L2 moves memory


def stored_bytes(value: Value) -> int:
    """The bytes of a tensor's distinct elements, without gaps between them."""
    return min(typical(value.nbytes), prod(map(typical, value.dims)) * TYPES[value.dtype].size)


def memory_microseconds(values: Sequence[Value], target: Target) -> float:
    return sum(map(stored_bytes, values)) / target.bytes_per_microsecond


def soft_maximum(a: float, b: float, sharpness: float = 4) -> float:
    """A smooth maximum of two times: two bottlenecks of similar size cost more than either does alone."""
    return float((a**sharpness + b**sharpness) ** (1 / sharpness))
