"""A 3x3 convolution by Winograd's F(4x4, 3x3), with 36 products for 16 outputs, or F(2x2, 3x3), with 16 for 4.

The matrices are those of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from frontend.enums import DataType_t, NumericalNote_t
from frontend.ir import Node, Value
from frontend.ir.layout import ceil_div
from frontend.ir.loops import Affine, Loop, LoopKind, Loops, Nest, Side, Walk, count, flat
from frontend.ops.conv.primitive import Dgrad, Fprop
from frontend.ops.matmul import Matmul
from frontend.ops.nested import Transform, temporary
from frontend.planner.candidate import Declined

Matrix = tuple[tuple[float, ...], ...]

INPUT: Matrix = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
FILTER: Matrix = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
OUTPUT: Matrix = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))
NOTES = frozenset({NumericalNote_t.WINOGRAD, NumericalNote_t.WINOGRAD_TILE_6x6})


@dataclass(frozen=True)
class Tiles:
    """A convolution that is cut into square tiles, as large as the filter's transform."""

    node: Node
    nest: Nest
    matrix: Matrix  # of the filter's transform

    @staticmethod
    def of(node: Node, matrix: Matrix) -> "Tiles":
        if not isinstance(node.op, Fprop | Dgrad):
            raise Declined("it only does conv_fprop and conv_dgrad")
        conv = node.op.geometry
        if [(axis.window, axis.stride, axis.dilation) for axis in conv.axes] != [(3, 1, 1)] * 2 or conv.groups > 1:
            raise Declined("it needs a 3x3 filter with stride 1, dilation 1 and one group")
        if not {node.arithmetic, *(value.dtype for value in node.inputs)} <= {DataType_t.FLOAT, DataType_t.DOUBLE}:
            raise Declined("it needs FLOAT or DOUBLE operands")
        return Tiles(node, node.op.phases[0], matrix)

    @property
    def produced(self) -> Loop:
        return self.nest.sides[Side.COLUMN][0]

    @property
    def summed(self) -> Loop:
        return self.nest.sides[Side.K][-1]

    @cached_property
    def places(self) -> Loops:
        """The loops over images, and over the tiles down and across one."""
        (image, *pixels), step = self.nest.sides[Side.ROW], self.outputs[0].extent
        return image, *(Loop(f"tile{n}", ceil_div(at.extent, step), LoopKind.DYNAMIC) for n, at in enumerate(pixels))

    @property
    def points(self) -> Loops:
        return _square("point", len(self.matrix))

    @property
    def cells(self) -> Loops:
        return _square("cell", len(self.matrix))

    @property
    def outputs(self) -> Loops:
        return _square("output", len(self.matrix) - 2)

    @property
    def x_at(self) -> list[Affine]:
        """The input's indices, by place and cell."""
        return self._at(self.nest.inputs[0], {**self._tiled(self.cells), **self._from_left([0, 0])})

    def by_output(self, walk: Walk) -> list[Affine]:
        """The indices of one of the convolution's walks, with places and outputs for its pixels."""
        return self._at(walk, self._tiled(self.outputs))

    def transformed_filter(self) -> Node:
        """Its result is indexed by point, then by the channel that is produced, then by the one that is summed."""
        w, channels, weights = self.node.inputs[1], [self.produced, self.summed], _square("weight", 3)
        dims = count(self.points), self.produced.extent, self.summed.extent
        w_at = self._at(self.nest.inputs[1], self._from_left(weights))
        nest = Nest.of([w_at], [flat(self.points), *channels], [], self.points, channels, weights)
        return _transform(self.node, w, temporary(dims, self.node.arithmetic, (0, 2, 1), source=w), self.matrix, nest)

    def _tiled(self, inside: Loops) -> dict[Loop, Affine]:
        paths = zip(self.nest.sides[Side.ROW][1:], self.places[1:], self.outputs, inside, strict=True)
        return {pixel: tile * outputs.extent + offset for pixel, tile, outputs, offset in paths}

    def _from_left(self, offsets: Sequence[Loop | int]) -> dict[Loop, Affine | Loop | int]:
        """The taps at these distances from the window's first pixel. In dgrad, taps run from right to left."""
        is_reversed, taps = isinstance(self.node.op, Dgrad), self.nest.sides[Side.K][:-1]
        return {tap: at * -1 + 2 if is_reversed else at for tap, at in zip(taps, offsets, strict=True)}

    def _at(self, walk: Walk, values: Mapping[Loop, Affine | Loop | int]) -> list[Affine]:
        return [index.substitute({self.nest.sides[Side.BATCH][0]: 0, **values}) for index in walk.indices]


def winograd(node: Node) -> list[Node]:
    """F(4x4, 3x3): the filter's transform, the input's, a batched matmul over the 36 points, and the output's."""
    tiles = Tiles.of(node, FILTER)
    assert isinstance(node.op, Fprop | Dgrad)
    (x, _), (y,), nest, first = node.inputs, node.outputs, tiles.nest, tiles.transformed_filter()
    (u,), places, points, produced, summed = first.outputs, tiles.places, tiles.points, tiles.produced, tiles.summed
    v, m = (
        temporary((u.dims[0], channel.extent, count(places)), node.arithmetic, (0, 2, 1) if t.order[-1] == 1 else None)
        for channel, t in ((summed, x), (produced, y))
    )
    forwards = Nest.of([tiles.x_at], [flat(points), summed, flat(places)], [], points, [summed, *places], tiles.cells)
    sides = (), tiles.outputs, (produced, *places)
    back = Nest.of([[flat(points), produced, flat(places)]], tiles.by_output(nest.output), *sides, points)
    plain = Nest.of([tiles.by_output(walk) for walk in nest.inputs], [], *sides, nest.sides[Side.K])
    last = Transform(y.dims, replace(back, inputs=back.inputs + plain.inputs), OUTPUT, node.op)
    return [
        first,
        _transform(node, x, v, INPUT, forwards),
        Node(node.name, Matmul(m.dims, u.dims, v.dims), (u, v), (m,), node.compute),
        Node(node.name, last, (m, *node.inputs), (y,), node.compute),
    ]


def _transform(node: Node, source: Value, target: Value, matrix: Matrix, nest: Nest) -> Node:
    return Node(node.name, Transform(target.dims, nest, matrix), (source,), (target,), node.compute)


def _square(name: str, size: int) -> Loops:
    return Loop(f"{name}0", size), Loop(f"{name}1", size)
