"""A matmul with one column, or a few rows.

Tiled kernels need split-K and a second kernel to keep memory busy there. A matrix with long, contiguous rows has
its own kernels, for one vector (`streaming.py`) and for a few (`few_rows.py`). Any other product with one vector is a
reduction: that engine gives each output a few threads, and then runs the epilogue as work on a reduction's results.
"""

from dataclasses import replace
from typing import Any

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.reduction import engines as reductions
from frontend.enums import PointwiseMode_t
from frontend.ir import Node, Value, layout
from frontend.ir.group import Group
from frontend.ops.monoid import Monoid, Reduce
from frontend.ops.pointwise import Pointwise
from frontend.passes.fuse.products import operands
from frontend.planner.candidate import Candidate, Declined

from . import tensor_cores
from .few_rows import FewRows
from .streamed import Streamed
from .streaming import Streaming

NAME = "matvec"


def candidates(group: Group, target: Target) -> list[Candidate]:
    assert group.anchor
    if not (work := Streamed.of(group)):
        return [replace(each, engines=(NAME,)) for each in reductions.candidates(_as_reduction(group), target)]
    kernel: Any = (Streaming if work.has_one_vector else FewRows)(work, target)
    notes = frozenset() if work.has_one_vector else tensor_cores.arithmetic(group.anchor, target).notes
    return [Candidate((NAME,), each, kernel.microseconds(each), kernel.kernels, notes) for each in kernel.configs()]


def _as_reduction(group: Group) -> Group:
    """The same work over the axes of the result, followed by K."""
    matmul = group.anchor
    assert matmul
    (left, right), (result,) = operands(matmul), matmul.outputs
    domain = (*group.dims, left.dims[-1])
    matrix = next((value for value in (right, left) if value.dims == domain), None)
    if matrix is None or domain[-1] == 1:
        raise Declined("it takes only a vector for each matrix, or a few long 16-bit ones contiguous along K")
    if group.feeders or group.followers:
        raise Declined("it reduces one product at a time")
    if not all(isinstance(node.op, Pointwise) for node in group.epilogue):
        raise Declined("it draws no random numbers")

    tensors = (value for node in group.epilogue for value in node.values if not value.is_scalar)
    columns = {value: value.viewed((*value.dims, 1), (*value.strides, 1)) for value in (result, *tensors)}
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
