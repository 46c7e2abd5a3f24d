"""A ScaledMatmul as a plain one. Each scale joins the epilogue if it is the same all along K, and else the mainloop."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from frontend.backends.gpu.arch.costs import memory_microseconds
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.subgraph import kernels_for, without_data
from frontend.enums import DataType_t, PointwiseMode_t
from frontend.ir import Node, Value
from frontend.ir.group import Group
from frontend.ir.layout import Dims
from frontend.ir.loops import Side, Walk, affine, axis_loops
from frontend.ir.sizes import gcd
from frontend.ops.nested import NestedContraction, temporary
from frontend.ops.pointwise import Pointwise
from frontend.ops.scaled_matmul import ScaledMatmul
from frontend.planner.candidate import Candidate, Declined

from .operand_layouts import OUTER_SIDES


class ScalingRoute(Enum):
    DEQUANTIZED_FIRST = "dequantized first"


class BlockScale(NamedTuple):
    """An operand's scales. A block spans `outer` of M or N, and `k` of K; 0 stands for all."""

    value: Value
    outer: int
    k: int

    def expression(self, source: Source, name: str, side: Side, batches: Dims) -> str:
        """Defines a struct that walks through the blocks, and returns the scale of the element at the Point `at`."""
        batch, dims = axis_loops(batches), (1, *self.value.dims)[-2:]
        first, second = axis_loops(dims, "block")
        sides = (batch, (first,), (), (second,)) if side is Side.ROW else (batch, (), (second,), (first,))
        walk = Walk(sides, tuple(map(affine, (*batch, first, second))))
        Access.broadcast(self.value, walk).define_input(source, name, Side.K, 1)
        sizes = ((side, self.outer), (Side.K, self.k))
        outer, k = (f"quotient(at[{each.name}], {size})" if size else "0" for each, size in sizes)
        return f"cast<float>(load<{name}, 1>(p, {{at[BATCH], {outer}, {outer}, {k}}})[0])"


@dataclass(frozen=True)
class BlockScaled(NestedContraction):
    """A product of codes, with the scales that the mainloop applies to each K tile's sums; see block_scales.cuh."""

    a: BlockScale | None
    b: BlockScale | None

    label = ScaledMatmul.label

    @property
    def columns(self) -> int:
        """How many adjacent columns share a scale; 0 for all."""
        return self.b.outer if self.b else 0

    def check_blocks(self, tile_k: int) -> None:
        if gcd(tile_k, *(each.k for each in (self.a, self.b) if each)) != tile_k:
            raise Declined(f"it needs each scale to serve a multiple of {tile_k} codes along K")

    def define(self, source: Source) -> None:
        for side, scale in zip(OUTER_SIDES, (self.a, self.b), strict=True):
            value = scale.expression(source, f"{side.name.title()}Scale", side, self.dims[:-2]) if scale else "1"
            head = f"DEVICE float {side.name.lower()}_scale(const Params& p, const Point& at)"
            source.define(f"{head} {{ return {value}; }}\n")


def folded(group: Group) -> Group:
    """The product of the codes, with a longer epilogue."""
    node = group.anchor
    assert node and isinstance(node.op, ScaledMatmul)
    (a, b, *scales), (result,), (of_a, of_b) = node.inputs, node.outputs, node.op.blocks
    left, steps = list[BlockScale | None](), list[Node]()
    for scale in (BlockScale(scales[0], *of_a[-2:]), BlockScale(scales[1], *of_b[:-3:-1])):
        left.append(scale if scale.k or scale.outer > 1 else None)
        if not left[-1]:
            unscaled = Value(result.name, result.dims, result.strides, DataType_t.FLOAT)
            op = Pointwise(result.dims, PointwiseMode_t.MUL)
            steps.insert(0, replace(node, op=op, inputs=(unscaled, scale.value), outputs=(result,), origin=node))
            result = unscaled
    product = BlockScaled(result.dims, node.op.nest, *left) if any(left) else node.op.matmul
    anchor = replace(node, op=product, inputs=(a, b), outputs=(result,))
    return replace(group, anchor=anchor, epilogue=(*steps, *group.epilogue))


def dequantized_first(group: Group, target: Target) -> tuple[list[Candidate], Group]:
    """The kernels that expand both operands, and the matmul of their results."""
    assert (node := group.anchor) and isinstance(op := node.op, ScaledMatmul)
    before, operands = [], []
    for number, dtype in enumerate(op.dtypes):
        codes, _ = inputs = node.inputs[number::2]
        operands.append(temporary(codes.dims, dtype, codes.order))
        step = Node(node.name, op.dequantizing(number, inputs), inputs, (operands[-1],), node.compute)
        before.append(_alone(without_data(step), target))
    return before, replace(group, anchor=replace(node, op=op.matmul, inputs=tuple(operands)))


def _alone(node: Node, target: Target) -> Candidate:
    microseconds = target.launch_microseconds + memory_microseconds(node.values, target)
    return Candidate(("pointwise",), None, microseconds, lambda _: kernels_for([node], node.outputs, target))
