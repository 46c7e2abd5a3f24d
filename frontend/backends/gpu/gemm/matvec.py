"""A matmul with one row or one column.

Tensor cores gain nothing there, and need split-K and a second kernel to keep memory busy. One matrix with long,
contiguous rows has a kernel of its own (`streaming.py`). Any other product is a reduction: that engine gives each
output a few threads, and then runs the epilogue as work on a reduction's results. `few_rows.py` extends the
engine to a few vectors that share a matrix.
"""

from dataclasses import replace

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.reduction import engines as reductions
from frontend.enums import PointwiseMode_t
from frontend.ir import Node, Value, layout
from frontend.ir.group import Group
from frontend.ops.monoid import Monoid, Reduce
from frontend.ops.pointwise import Pointwise
from frontend.passes.fuse.feeders import VectorProduct
from frontend.planner.candidate import Candidate, Declined

from . import few_rows
from .streaming import Streaming

NAME = "matvec"


def candidates(group: Group, target: Target) -> list[Candidate]:
    if products := tuple(filter(None, (VectorProduct.of(part.anchor) for part in (group, *group.feeders)))):
        work = Streaming(group, products)
        return [Candidate((NAME,), each, work.microseconds(each, target), work.kernels) for each in work.configs()]
    if found := few_rows.candidates(NAME, group, target):
        return found
    return [replace(each, engines=(NAME,)) for each in reductions.candidates(_as_reduction(group), target)]


def _as_reduction(group: Group) -> Group:
    """The same work over the axes of the result, followed by K."""
    matmul = group.anchor
    assert matmul
    (a, b), (result,) = matmul.inputs, matmul.outputs
    left = a.viewed((*a.dims[:-1], 1, a.dims[-1]), (*a.strides[:-1], 0, a.strides[-1]))
    right = b.viewed((*b.dims[:-2], 1, *b.dims[:-3:-1]), (*b.strides[:-2], 0, *b.strides[:-3:-1]))
    domain, rank = (*group.dims, a.dims[-1]), len(group.dims) + 1
    left, right = (_with_rank(value, rank) for value in (left, right))
    matrix = next((value for value in (right, left) if value.dims == domain), None)
    if matrix is None or a.dims[-1] == 1:
        raise Declined("it takes only a vector for each matrix, or a few long 16-bit ones contiguous along K")
    if not all(isinstance(node.op, Pointwise) for node in group.epilogue):
        raise Declined("it draws no random numbers")

    operands = (value for node in group.epilogue for value in node.values if not value.is_scalar)
    columns = {value: value.viewed((*value.dims, 1), (*value.strides, 1)) for value in (result, *operands)}
    products = Value(result.name, domain, layout.packed(domain, matrix.order), matmul.arithmetic)
    shape = (*group.dims, 1)
    nodes = [
        Node(matmul.name, Pointwise(domain, PointwiseMode_t.MUL), (left, right), (products,), matmul.compute),
        Node(matmul.name, Reduce(shape, domain, Monoid.SUM), (products,), (columns[result],), matmul.compute),
        *(replace(node.given(columns), op=replace(node.op, dims=shape)) for node in group.epilogue),
    ]
    return Group(
        None, tuple(replace(node, origin=matmul) for node in nodes), tuple(map(columns.__getitem__, group.stores))
    )


def _with_rank(value: Value, rank: int) -> Value:
    missing = rank - len(value.dims)
    return value.viewed((1,) * missing + value.dims, (0,) * missing + value.strides)
