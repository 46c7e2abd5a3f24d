"""Loop nests: operations written as sums over indices, which is the form that kernels are generated from.

A convolution, for one, is  y[n, k, p] = sum over r, c of  x[n, c, p * stride + r - padding] * w[k, c, r].
An index outside a tensor reads as zero, and is not written.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from functools import cached_property
from math import prod

from .sizes import is_fixed


@dataclass(frozen=True)
class Affine:
    """An index: (offset + the sum of step * loop) / divisor. A remainder puts the index out of range."""

    steps: tuple[tuple[str, int], ...] = ()  # each loop's name, with its step
    offset: int = 0
    divisor: int = 1

    def __add__(self, other: Affine | Loop | int) -> Affine:
        other = affine(other)
        return Affine(self.steps + other.steps, self.offset + other.offset)

    def __sub__(self, other: int) -> Affine:
        return self + -other

    def __mul__(self, factor: int) -> Affine:
        return Affine(tuple((name, step * factor) for name, step in self.steps), self.offset * factor)

    def __truediv__(self, divisor: int) -> Affine:
        return replace(self, divisor=divisor)

    def step(self, loop: Loop) -> int:
        total = 0
        for name, step in self.steps:  # a plain loop, as a generator would slow planning down
            if name == loop.name:
                total += step
        return total

    def extremes(self, loops: Iterable[Loop]) -> tuple[int, int]:
        """The index's least and greatest value, before the division."""
        moves = [self.step(loop) * (loop.extent - 1) for loop in loops]
        return self.offset + sum(m for m in moves if m < 0), self.offset + sum(m for m in moves if m > 0)

    def substitute(self, values: Mapping[Loop, Affine | Loop | int]) -> Affine:
        names = {loop.name for loop in values}
        rest = Affine(tuple(term for term in self.steps if term[0] not in names), self.offset)
        return sum((affine(value) * self.step(loop) for loop, value in values.items()), rest) / self.divisor


class LoopKind(Enum):
    FIXED = auto()  # channels and taps: the extent is compiled into the kernel
    DYNAMIC = auto()  # a batch or a number of rows: the extent is a launch argument, so that layers share kernels
    PIXEL = auto()  # a spatial axis of a convolution's image, whose extent is also a launch argument
    SEGMENT = auto()  # where a grouped matmul's segment of K starts; nothing before that start may be read
    GROUPED = auto()  # a grouped matmul's M, where a tile may start at any row; so no vector along it is aligned


@dataclass(frozen=True)
class Loop:
    name: str
    extent: int
    kind: LoopKind = LoopKind.FIXED

    @property
    def is_dynamic(self) -> bool:
        return self.kind is not LoopKind.FIXED or not is_fixed(self.extent)

    def __mul__(self, step: int) -> Affine:
        return Affine(((self.name, step),))


Loops = tuple[Loop, ...]  # from outermost to innermost


def affine(index: Affine | Loop | int) -> Affine:
    return index * 1 if isinstance(index, Loop) else index if isinstance(index, Affine) else Affine((), index)


def count(loops: Iterable[Loop]) -> int:
    return prod(loop.extent for loop in loops)


def flat(loops: Iterable[Loop]) -> Affine:
    """The index that counts the iterations of nested loops."""
    index = Affine()
    for loop in loops:
        index = index * loop.extent + loop
    return index


class Side(IntEnum):
    """The roles that loops play in a batched matrix product. K is summed over."""

    BATCH = 0
    ROW = 1
    COLUMN = 2
    K = 3


@dataclass(frozen=True)
class Walk:
    """How the loops of each side move through one tensor."""

    sides: tuple[Loops, ...]  # the loops of each Side
    indices: tuple[Affine, ...]  # the index along each of the tensor's axes
    has_tail: bool = False  # the columns after the last whole vector are visited one by one

    @property
    def loops(self) -> Loops:
        return tuple(loop for side in self.sides for loop in side)

    def axes(self, loop: Loop) -> list[int]:
        return [axis for axis, index in enumerate(self.indices) if index.step(loop)]

    def with_side(self, side: Side, loops: Sequence[Loop]) -> Walk:
        return replace(self, sides=(*self.sides[:side], tuple(loops), *self.sides[side + 1 :]))

    def substitute(self, values: Mapping[Loop, Affine | Loop | int]) -> Walk:
        return replace(self, indices=tuple(index.substitute(values) for index in self.indices))

    def transposed(self) -> Walk:
        return self.with_side(Side.ROW, self.sides[Side.COLUMN]).with_side(Side.COLUMN, self.sides[Side.ROW])


@dataclass(frozen=True)
class Nest:
    """A loop nest: output[batch, row, column] = the sum over K of the product of the inputs.

    The walks agree in how many iterations each side has, though not always in how it is cut into loops.
    """

    inputs: tuple[Walk, ...]
    output: Walk

    @staticmethod
    def of(
        inputs: Sequence[Sequence[Affine | Loop | int]],
        output: Sequence[Affine | Loop | int],
        batch: Sequence[Loop] = (),
        row: Sequence[Loop] = (),
        column: Sequence[Loop] = (),
        k: Sequence[Loop] = (),
    ) -> Nest:
        sides = (tuple(batch), tuple(row), tuple(column), tuple(k))
        *read, written = (Walk(sides, tuple(map(affine, indices))) for indices in (*inputs, output))
        return Nest(tuple(read), written.with_side(Side.K, ()))

    @property
    def sides(self) -> tuple[Loops, ...]:
        return (self.inputs or [self.output])[0].sides

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(count, self.sides))

    def with_free_sides(self, *sides: Sequence[Loop]) -> Nest:
        """The same nest, with the loops outside K assigned anew to the batch, the rows and the columns."""
        walks = (*self.inputs, self.output)
        *inputs, output = (replace(walk, sides=(*map(tuple, sides), walk.sides[Side.K])) for walk in walks)
        return Nest(tuple(inputs), output)

    def substitute(self, values: Mapping[Loop, Affine | Loop | int]) -> Nest:
        return Nest(tuple(walk.substitute(values) for walk in self.inputs), self.output.substitute(values))

    def with_tail(self) -> Nest:
        *inputs, output = (replace(walk, has_tail=True) for walk in (*self.inputs, self.output))
        return Nest(tuple(inputs), output)

    def with_input_side(self, side: Side, loops: Sequence[Loop]) -> Nest:
        return replace(self, inputs=tuple(walk.with_side(side, loops) for walk in self.inputs))


def axis_loops(
    dims: Sequence[int], name: str = "axis", kind: LoopKind = LoopKind.DYNAMIC, fixed: Sequence[int] = ()
) -> Loops:
    """One loop for each dimension. All are of one kind, except for the axes in `fixed`."""
    return tuple(Loop(f"{name}{axis}", dim, LoopKind.FIXED if axis in fixed else kind) for axis, dim in enumerate(dims))
