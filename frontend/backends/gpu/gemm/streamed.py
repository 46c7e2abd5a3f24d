"""What the kernels for thin products share: the matrices that they stream, and the work on the sums."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.fused import define_epilogue
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.indexing.scattered_stores import scattering
from frontend.backends.gpu.kernel import Kernel
from frontend.ir import Node, Value
from frontend.ir.group import Group
from frontend.ir.layout import Dims
from frontend.ir.loops import Loop, LoopKind, Side, Walk, affine, axis_loops, count
from frontend.ir.sizes import typical
from frontend.passes.fuse.followers import parts_read
from frontend.passes.fuse.products import ThinProduct
from frontend.passes.fuse.rules import has_random

MIN_LINES_PER_SM = 16
STREAMING = 0.915  # the time of reading the matrices, relative to that of a copy which moves as many bytes


@dataclass(frozen=True)
class Streamed:
    """One or two matrices times the same vectors. The operands have the axes of `dims`, followed by K."""

    group: Group
    has_one_vector: bool
    dims: Dims
    vectors: Value
    matrices: tuple[Value, ...]
    sums: tuple[Value, ...]  # one for each matrix
    finishing: tuple[Node, ...]  # the pointwise work on the sums
    stores: tuple[Value, ...]

    @staticmethod
    def of(group: Group) -> Streamed | None:
        if not (group.anchor and (product := ThinProduct.of(group))):
            return None
        whole, others = group.side_by_side, filter(None, map(ThinProduct.of, group.partners))
        assert whole.anchor
        matrices = product.matrix, *(other.matrix for other in others)
        finishing = whole.anchor.outputs, whole.epilogue, whole.stores
        plain = Streamed(group, product.has_one_vector, group.dims, product.vectors, matrices, *finishing)
        return next((plain._for_parts(each) for each in group.followers if not each.anchor), plain)

    def _for_parts(self, reader: Group) -> Streamed:
        """Has a matrix for each part of the result that some pointwise work reads, and ends with that work."""
        (result,), matrices, sums, nodes = self.stores, list[Value](), list[Value](), list[Node]()
        for part, window in parts_read(reader, result).items():
            assert window
            values = (*self.sums, *(value for node in self.finishing for value in node.values))
            views = {value: window.onto(value) for value in values} | {result: part}
            vectors = window.onto(self.vectors, kept=1)
            matrices.append(window.onto(self.matrices[0], kept=1))
            sums.append(views[self.sums[0]])
            nodes += (replace(node.given(views), op=replace(node.op, dims=reader.dims)) for node in self.finishing)
        results = tuple(sums), (*nodes, *reader.nodes), reader.stores
        return Streamed(self.group, self.has_one_vector, reader.dims, vectors, tuple(matrices), *results)

    @cached_property
    def walk(self) -> Walk:
        """Through the operands. The columns are the matrices' rows, in the order of their memory."""
        matrix = self.matrices[0]
        columns = [axis for axis in range(len(self.dims)) if matrix.dims[axis] != 1]
        columns.sort(key=lambda axis: -typical(matrix.strides[axis]))
        loops, k = axis_loops(self.dims, fixed=columns[1:]), Loop("k", matrix.dims[-1], LoopKind.DYNAMIC)
        rows = tuple(loop for axis, loop in enumerate(loops) if axis not in columns)
        return Walk(((), rows, tuple(loops[axis] for axis in columns), (k,)), tuple(map(affine, (*loops, k))))

    def size(self, side: Side) -> int:
        return count(self.walk.sides[side])

    @property
    def lines(self) -> int:
        """The rows of all the matrices, for cost models."""
        return typical(self.size(Side.COLUMN)) * len(self.matrices)

    def lines_in_launch(self, target: Target) -> int:
        """A small product mostly shares its launch. So it is tiled as a part of a larger one, and takes its share."""
        return max(self.lines, MIN_LINES_PER_SM * target.sms)

    def define(self, source: Source, width: int) -> None:
        """Defines the structs `Matrix0` and `Matrix1`, which are one if MATRICES is 1, and the epilogue."""
        assert self.group.anchor
        source.constants(MATRICES=len(self.matrices))
        source.integer("columns", self.size(Side.COLUMN))
        for number, matrix in enumerate(self.matrices):
            Access.broadcast(matrix, self.walk).define_input(source, f"Matrix{number}", Side.K, width)
        if len(self.matrices) == 1:
            source.define("using Matrix1 = Matrix0;\n")
        finishing = Group(replace(self.group.anchor, outputs=self.sums), self.finishing, self.stores)
        finishing, storing = scattering(finishing, self.group.followers)
        through = replace(self.walk.with_side(Side.K, ()), indices=self.walk.indices[:-1])
        define_epilogue(source, finishing, through, storing=storing)

    def sharing(self, kernel: Kernel) -> Kernel:
        """Lets a kernel share its launch with the other products of its vectors."""
        return replace(kernel, allows_spare_blocks=True, allows_variants=not has_random(self.finishing))
