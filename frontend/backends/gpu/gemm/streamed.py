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
from frontend.ir import Value
from frontend.ir.group import Group
from frontend.ir.loops import Loop, LoopKind, Side, Walk, affine, axis_loops, count
from frontend.ir.sizes import typical
from frontend.passes.fuse.followers import for_parts, pointwise_follower
from frontend.passes.fuse.products import ThinProduct
from frontend.passes.fuse.rules import has_random

MIN_LINES_PER_SM = 16
STREAMING = 0.915  # the time of reading the matrices, relative to that of a copy which moves as many bytes


@dataclass(frozen=True)
class Streamed:
    """One or two matrices times the same vectors. The operands have the axes of the sums, followed by K."""

    group: Group
    has_one_vector: bool
    vectors: Value
    matrices: tuple[Value, ...]
    finishing: Group  # the work on the sums, which its anchor gives for each matrix

    @staticmethod
    def of(group: Group) -> Streamed | None:
        if not (group.anchor and (product := ThinProduct.of(group))):
            return None
        whole, others = group.side_by_side, filter(None, map(ThinProduct.of, group.partners))
        matrices = product.matrix, *(other.matrix for other in others)
        if not (reader := pointwise_follower(group)):
            return Streamed(group, product.has_one_vector, product.vectors, matrices, whole)
        finishing, windows = for_parts(group, reader)  # Each part has a matrix.
        matrices = tuple(window.onto(product.matrix, kept=1) for window in windows)
        return Streamed(group, product.has_one_vector, windows[0].onto(product.vectors, kept=1), matrices, finishing)

    @cached_property
    def walk(self) -> Walk:
        """Through the operands. The columns are the matrices' rows, in the order of their memory."""
        matrix = self.matrices[0]
        columns = [axis for axis in range(len(self.finishing.dims)) if matrix.dims[axis] != 1]
        columns.sort(key=lambda axis: -typical(matrix.strides[axis]))
        loops, k = axis_loops(self.finishing.dims, fixed=columns[1:]), Loop("k", matrix.dims[-1], LoopKind.DYNAMIC)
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
        source.constants(MATRICES=len(self.matrices))
        source.integer("columns", self.size(Side.COLUMN))
        for number, matrix in enumerate(self.matrices):
            Access.broadcast(matrix, self.walk).define_input(source, f"Matrix{number}", Side.K, width)
        if len(self.matrices) == 1:
            source.define("using Matrix1 = Matrix0;\n")
        finishing, storing = scattering(self.finishing, self.group.followers)
        through = replace(self.walk.with_side(Side.K, ()), indices=self.walk.indices[:-1])
        define_epilogue(source, finishing, through, storing=storing)

    def sharing(self, kernel: Kernel) -> Kernel:
        """Lets a kernel share its launch with the other products of its vectors."""
        return replace(kernel, allows_spare_blocks=True, allows_variants=not has_random(self.finishing.epilogue))
