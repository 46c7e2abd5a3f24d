"""Generates the struct through which a kernel finds a tensor's elements; see access.cuh."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from frontend.enums import DataType_t
from frontend.ir import Value
from frontend.ir.dtypes import TYPES
from frontend.ir.layout import Dims, packed
from frontend.ir.loops import Affine, Loop, LoopKind, Loops, Side, Walk, count
from frontend.ir.sizes import gcd, is_fixed, is_never_negative, typical

from .source import Source

VECTOR_BYTES = 16


class MergedLoops(NamedTuple):
    """Adjacent loops whose strides chain, so that they act as one loop."""

    loops: Loops
    moves: Dims  # per step: the change of the offset, then of each bounds-checked position


def merged_loops(loops: Loops, tracked: Sequence[Affine]) -> tuple[MergedLoops, ...]:
    """Merges loops wherever all the tracked indices allow it. The result goes from the innermost outwards."""
    result: list[MergedLoops] = []
    for loop in reversed([loop for loop in loops if loop.extent > 1]):
        moves = tuple(index.step(loop) for index in tracked)
        if result and moves == tuple(move * count(result[-1].loops) for move in result[-1].moves):
            result[-1] = MergedLoops((loop, *result[-1].loops), result[-1].moves)
        else:
            result.append(MergedLoops((loop,), moves))
    return tuple(result)


def place_functions(source: Source, name: str, walk: Walk, tracked: Sequence[Affine], along: Side) -> list[str]:
    """The functions that give the origin, each side's move, and one step. `tracked` is the offset, then positions."""
    prefix, place = name.lower(), f"static DEVICE Place<{len(tracked) - 1}>"
    source.reaches(*(bound for index in tracked for bound in index.extremes(walk.loops)), *map(count, walk.sides))

    def braced(items: Iterable[str]) -> str:
        offset, *positions = items
        return f"{{{offset}, {{{', '.join(positions)}}}}}"

    def argument(member: str, value: int) -> str:
        return str(value) if is_fixed(value) and abs(value) <= 1 else source.integer(f"{prefix}_{member}", value)

    origin = braced(argument(f"origin{number}", index.offset) for number, index in enumerate(tracked))
    functions, step = [f"{place} origin(const Params& p) {{ return {origin}; }}"], "{}"
    for side in Side:
        found, word = merged_loops(walk.sides[side], tracked), side.name.lower()
        moves = [
            [
                argument(f"{word}{n}", merged.moves[0]),
                *(str(x) if is_fixed(x) else argument(f"{word}{n}_{i}", x) for i, x in enumerate(merged.moves[1:])),
            ]
            for n, merged in enumerate(found)
        ]
        source.reaches(0, *(move for merged in found for move in merged.moves))
        taken = [f"const Index i{n} = take(i, {source.extent(merged.loops)}); " for n, merged in enumerate(found[:-1])]
        names = [*(f"i{n}" for n in range(len(taken))), "i"]
        sums = (
            " + ".join(f"{i} * {move[axis]}" for i, move in zip(names, moves, strict=False) if move[axis] != "0") or "0"
            for axis in range(len(tracked))
        )
        functions.append(f"{place} {word}(const Params& p, Index i) {{ {''.join(taken)}return {braced(sums)}; }}")
        step = braced(moves[0]) if side is along and moves else step
    return [*functions, f"{place} step(const Params& p) {{ return {step}; }}"]


def struct(name: str, members: Iterable[str]) -> str:
    return "\n".join([f"struct {name} {{", *(f"  {member}" for member in members), "};\n"])


class _Path(NamedTuple):
    checked_axes: list[int]
    tracked: list[Affine]
    merged_loops: list[tuple[MergedLoops, ...]]


def _stays_inside(index: Affine, loops: Loops, dim: int) -> bool:
    first, last = index.extremes(loops)
    return index.divisor == 1 and is_never_negative(first) and is_never_negative(dim - 1 - last)


@lru_cache(maxsize=4096)  # Every engine asks about the same walks, and networks repeat their layers.
def _trace(dims: Dims, strides: Dims, walk: Walk) -> _Path:
    loops, axes = walk.loops, list(zip(walk.indices, dims, strides, strict=True))
    checked = [axis for axis, (index, dim, _) in enumerate(axes) if not _stays_inside(index, loops, dim)]
    offset = sum((index * stride for index, dim, stride in axes if dim > 1 and index.divisor == 1), Affine())
    tracked = [offset, *(walk.indices[axis] for axis in checked)]
    return _Path(checked, tracked, [merged_loops(side, tracked) for side in walk.sides])


@dataclass(frozen=True)
class Access:
    """A walk through the memory of one tensor."""

    value: Value
    walk: Walk

    @staticmethod
    def broadcast(value: Value, walk: Walk) -> Access:
        """The access to a value that is broadcast to the tensor that `walk` goes through."""
        indices = zip(value.dims, walk.indices[-len(value.dims) :], strict=True)
        return Access(value, replace(walk, indices=tuple(index if dim > 1 else Affine() for dim, index in indices)))

    @staticmethod
    def counter(dims: Dims, walk: Walk, strides: Dims | None = None) -> Access:
        """A tensor with no memory. An element's offset is its index along these strides, by default row-major."""
        return Access(Value("counter", dims, packed(dims) if strides is None else strides, DataType_t.INT32), walk)

    @property
    def size(self) -> int:
        return TYPES[self.value.dtype].size

    @cached_property
    def _path(self) -> _Path:
        return _trace(self.value.dims, self.value.strides, self.walk)

    @property
    def checked_axes(self) -> list[int]:
        """The axes that need a bounds check, as the walk can leave them."""
        return self._path.checked_axes

    @property
    def offset(self) -> Affine:
        """The offset in elements, without the axes whose index must first be divided."""
        return self.tracked[0]

    @property
    def tracked(self) -> list[Affine]:
        return self._path.tracked

    @property
    def merged_loops(self) -> list[tuple[MergedLoops, ...]]:
        return self._path.merged_loops

    def stride(self, loop: Loop) -> int:
        """Roughly how many elements apart a loop's iterations lie."""
        return abs(typical(sum(i.step(loop) * s for i, s in zip(self.walk.indices, self.value.strides, strict=True))))

    def moves_with(self, side: Side) -> bool:
        return any(any(merged.moves) for merged in self.merged_loops[side])

    def run(self, side: Side, most: int) -> int:
        """How many consecutive indices along a side have a constant stride: a power of two, up to `most`."""
        if self.walk.has_tail and side is Side.COLUMN and len(self.merged_loops[side]) == 1:
            return most
        return gcd(count(self.merged_loops[side][0].loops), most) if self.merged_loops[side] else 1

    def adjacent(self, side: Side) -> int:
        """How many consecutive indices along a side are adjacent in memory."""
        found = self.merged_loops[side]
        return count(found[0].loops) if found and found[0].moves[0] == 1 else 1

    def contiguous(self, side: Side, most: int) -> int:
        """How many consecutive indices along a side are adjacent in memory, aligned, and all in bounds or all out."""
        if self.adjacent(side) == 1 or any(loop.kind is LoopKind.GROUPED for loop in self.walk.sides[side]):
            return 1
        inner = self.merged_loops[side][0]
        others = [merged for found in self.merged_loops for merged in found if merged is not inner]
        multiples = [self.run(side, most)]
        if self.value.alignment < VECTOR_BYTES:
            multiples.append(self.value.alignment // self.size)
        for number, index in enumerate(self.tracked):
            if inner.moves[number]:
                multiples += [index.offset, *(merged.moves[number] for merged in others)]
        for axis, move in zip(self.checked_axes, inner.moves[1:], strict=True):
            is_divided = self.walk.indices[axis].divisor > 1
            if move:
                multiples.append(self.value.dims[axis] if move == 1 and not is_divided else 1)
            elif is_divided:
                multiples.append(self.value.strides[axis])
        return gcd(*multiples)

    def vector(self, side: Side, most: int = VECTOR_BYTES) -> int:
        """How many consecutive indices along a side one instruction can load or store."""
        return self.contiguous(side, min(most, VECTOR_BYTES // self.size))

    def define(self, source: Source, name: str, along: Side, most: int, pointer: str | None, *extras: str) -> None:
        tests, terms = [], [f"{pointer} + at.offset"]
        for number, axis in enumerate(self.checked_axes):
            position, divisor = f"at.position[{number}]", self.walk.indices[axis].divisor
            limit = source.integer(f"{name.lower()}_limit{number}", self.value.dims[axis] * divisor)
            tests.append(f"within({position}, {limit})")
            if divisor > 1:
                tests.append(f"{position} % {divisor} == 0")
                stride = source.integer(f"{name.lower()}_stride{number}", self.value.strides[axis])
                terms.append(f"{position} / {divisor} * {stride}")
        signature = f"(const Params& p, const Place<{len(self.checked_axes)}>& at)"
        members = [
            f"using Type = {TYPES[self.value.dtype].cuda};",
            f"static constexpr Side ALONG = {along.name};",
            f"static constexpr int RUN = {self.run(along, most)}, VECTOR = {self.vector(along, most)};",
            *extras,
            *place_functions(source, name, self.walk, self.tracked, along),
            f"static DEVICE bool contains{signature} {{ return {' && '.join(tests) or 'true'}; }}",
        ]
        if pointer:
            members.append(f"static DEVICE auto address{signature} {{ return {' + '.join(terms)}; }}")
        if pointer and len(terms) == 1 and (first := self.value.counts_from) is not None:
            element = f"{source.integer(f'{name.lower()}_first', first)} + at.offset"
            source.reaches(first + self.value.nbytes)
            members.append(f"static DEVICE Type counted{signature} {{ return {element}; }}")
        source.define(struct(name, members))

    def define_bounds(self, source: Source, name: str) -> None:
        """Defines a struct that has only the tensor's bounds check, and no address."""
        nowhere = self.value.viewed(self.value.dims, (0,) * len(self.value.dims))
        replace(self, value=nowhere).define(source, name, Side.COLUMN, 1, None)

    def define_input(self, source: Source, name: str, along: Side, most: int, *extras: str) -> None:
        self.define(source, name, along, most, source.pointer(name.lower(), self.value), *extras)
