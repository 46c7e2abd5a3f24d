"""What is known of integer tensors whose shapes have named sizes, and so cannot be folded.

Exporters build masks and positions from ranges and constant tables. Such indices need no check, and may be a slice.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from frontend.ir.sizes import is_never_negative

from .model_tensor import ModelTensor

_RESHAPING = {"Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_SELECTING = {"Expand", "Gather", "GatherElements", "Slice", "Tile", "Transpose"}


class Span(NamedTuple):
    low: int
    high: int
    axis: int | None = None  # if each element is its own index along an axis


class Spans(dict[ModelTensor, Span]):
    def of(self, x: ModelTensor) -> Span | None:
        if x not in self and not x.inputs and x.size and x.dtype.kind in "iu":
            self[x] = Span(int(x.known.min()), int(x.known.max()))
        return self.get(x)

    def proves_at_least(self, a: ModelTensor, b: ModelTensor) -> bool:
        """Whether no element of a is less than one of b, whatever the named sizes are."""
        return bool((above := self.get(a)) and (below := self.of(b)) and is_never_negative(above.low - below.high))

    def note(self, operator: str, x: ModelTensor, y: ModelTensor) -> None:
        """Carries what is known of an operator's first input over to its result."""
        if y.dtype.kind in "iu" and y is not x and operator in _RESHAPING | _SELECTING and (span := self.of(x)):
            axes = () if span.axis is None else _places(operator, x.shape, y.shape, span.axis)
            self[y] = span._replace(axis=next(iter(axes), None))


def _places(operator: str, old: Sequence[int], new: Sequence[int], axis: int) -> list[int]:
    """The axes of the result that are an axis of the input, unchanged."""
    same = [n for n, size in enumerate(new) if size == old[axis]]
    if operator == "Expand":
        return [n for n in same if len(new) - n == len(old) - axis]
    return [n for n in same if operator in _RESHAPING and prod(new[:n]) == prod(old[:axis])]


class Stacks(dict[ModelTensor, Sequence[ModelTensor]]):
    """The parts of each integer tensor that was joined along its last axis from parts of width 1."""
