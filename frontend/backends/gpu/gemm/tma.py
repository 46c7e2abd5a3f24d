"""Describes a GEMM's operands to Hopper's TMA as tensor maps, or declines those that TMA cannot load."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from frontend.backends.gpu.codegen.access import VECTOR_BYTES, Access, place_functions, struct
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import TensorMap
from frontend.ir import Value
from frontend.ir.dtypes import TYPES
from frontend.ir.layout import Dims, round_up
from frontend.ir.loops import Affine, LoopKind, Loops, Side
from frontend.ir.sizes import is_multiple
from frontend.planner.candidate import Declined

from .operand_layouts import is_pixels

MAX_RANK, MAX_BOX, MAX_STEP, MAX_DIM = 5, 256, 8, 2**30
OFFSET_BITS = {1: 16, 2: 8, 3: 5}  # of an im2col corner or offset, by the number of spatial axes


@dataclass(frozen=True)
class TmaOperand:
    """An operand that TMA loads in boxes. `along` is its contiguous side; `outer` is M for A, and N for B."""

    access: Access
    along: Side
    outer: Side

    @property
    def strided_loops(self) -> Loops:
        """The loops over the rows of a box. If they are pixels, the tensor map is in im2col mode."""
        return self.access.walk.sides[self.outer if self.along is Side.K else Side.K]

    def check(self) -> None:
        """Declines an operand that is beyond the limits of a tensor map."""
        value, walk = self.access.value, self.access.walk
        inner = walk.indices[self._axes[0]]
        starts = (inner.step(loop) for loop in walk.loops if loop.extent > 1 and loop != walk.sides[self.along][-1])
        if not all(is_multiple(start * self.access.size, VECTOR_BYTES) for start in starts):
            raise Declined("it needs each group's channels to start on 16 bytes")
        if self._segment_start and self.along is Side.K:
            raise Declined("it cannot start a segment in the middle of 16 bytes")
        if len(self._axes) > MAX_RANK or any(dim > MAX_DIM for dim in value.dims):
            raise Declined(f"it addresses at most {MAX_RANK} axes of at most {MAX_DIM:,} elements")
        if not is_pixels(self.strided_loops):
            if self.along is Side.K and sum(loop.extent > 1 for loop in self.strided_loops[:-1]):
                raise Declined("it needs the filter's channels to be contiguous")
            if any(index.step(self.strided_loops[-1]) < 0 for index in walk.indices):
                raise Declined("it cannot fetch a filter backwards")
            return
        lower, upper, steps = self._window
        bits = OFFSET_BITS[len(steps)]
        if max(steps) > MAX_STEP:
            raise Declined(f"it takes strides of up to {MAX_STEP}")
        reach = max(tap.extremes(walk.loops)[1] for tap in self._taps)
        if reach >= 2**bits or not all(-(2 ** (bits - 1)) <= corner < 2 ** (bits - 1) for corner in (*lower, *upper)):
            raise Declined(f"it takes padding and filter sizes of under {2 ** (bits - 1)}")

    def define(self, source: Source, name: str, box: int, k: int, others: Sequence[Value] = ()) -> None:
        """Defines the operand's struct for wgmma.cuh. One box spans `box` of M or N, and `k` of K.

        The `others` have their axes in the operand's order, and each gets a map too.
        """
        value, walk = self.access.value, self.access.walk
        shape = (k, box) if self.along is Side.K else (box, k)
        tensor_map = TensorMap(value, (), (), shape)
        coordinates, taps = [walk.indices[axis] for axis in self._axes], "void"
        if is_pixels(self.strided_loops):
            lower, upper, steps = self._window
            tensor_map, taps = replace(tensor_map, lower=lower, upper=upper, steps=steps), f"{name}Taps"
            coordinates[1:-1] = [
                p * step + first for p, step, first in zip(self.strided_loops[:0:-1], steps, lower, strict=True)
            ]
            source.define(struct(taps, place_functions(source, taps, walk, [Affine(), *self._taps], self.along)))
        else:
            for start in self._segment_start:  # On an axis of its own, so that TMA takes a negative K as out of range.
                coordinates[1:] = coordinates[1].substitute({start: 0}), start * 1
            tensor_map = replace(tensor_map, box=shape + (1,) * (len(self._axes) - 2))
        maps = (self._onto(tensor_map, each) for each in (value, *others))
        first, *rest = (source.tensor_map(f"{name.lower()}_map{n}", each) for n, each in enumerate(maps))
        chosen = "".join(f"n == {n} ? {each} : " for n, each in enumerate(rest, 1)) + first
        members = [
            f"using Type = {TYPES[value.dtype].cuda};",
            f"using Taps = {taps};",
            f"static constexpr Side MAJOR = {self.along.name};",
            f"static constexpr int RANK = {len(self._axes)}, BOX = {box};",
            f"static DEVICE const TensorMap& map(const Params& p, int n) {{ return {chosen}; }}",
            *place_functions(source, name, walk, [Affine(), *coordinates], self.along),
        ]
        source.define(struct(name, members))

    def _onto(self, tensor_map: TensorMap, value: Value) -> TensorMap:
        size, unused = self.access.size, round_up(value.nbytes, VECTOR_BYTES)
        strides = tuple(value.strides[axis] * size if value.dims[axis] > 1 else unused for axis in self._axes[1:])
        dims = tuple(value.dims[axis] for axis in self._axes)
        return replace(tensor_map, value=value, dims=dims, byte_strides=strides)

    @property
    def _segment_start(self) -> Loops:
        return tuple(loop for loop in self.access.walk.sides[Side.BATCH] if loop.kind is LoopKind.SEGMENT)

    @cached_property
    def _axes(self) -> list[int]:
        """The tensor's axes in the order of the map."""
        value, walk = self.access.value, self.access.walk
        (inner,) = walk.axes(walk.sides[self.along][-1])
        if is_pixels(self.strided_loops):
            return [inner, *(axis for loop in self.strided_loops[::-1] for axis in walk.axes(loop))]
        (stacked,) = walk.axes(self.strided_loops[-1])
        moving = [axis for axis in value.order[::-1] if value.dims[axis] > 1 and value.strides[axis]]
        return [*dict.fromkeys([inner, stacked, *moving]), *(stacked for _ in self._segment_start)]

    @cached_property
    def _window(self) -> tuple[Dims, Dims, Dims]:
        """The im2col bounding box: its lower corner, upper corner and traversal stride along each spatial axis."""
        value, walk, axes = self.access.value, self.access.walk, []
        for axis, pixel in zip(self._axes[1:-1], self.strided_loops[:0:-1], strict=True):
            index = walk.indices[axis]
            lower, step = index.extremes(walk.loops)[0], index.step(pixel) if pixel.extent > 1 else 1
            axes.append((lower, lower + (pixel.extent - 1) * step + 1 - value.dims[axis], step))
        lower_corner, upper_corner, steps = zip(*axes, strict=True)
        return lower_corner, upper_corner, steps

    @cached_property
    def _taps(self) -> list[Affine]:
        """The im2col offset along each spatial axis."""
        spatial = zip(self._axes[1:-1], self.strided_loops[:0:-1], self._window[0], strict=True)
        return [self.access.walk.indices[axis].substitute({pixel: 0}) - lower for axis, pixel, lower in spatial]
