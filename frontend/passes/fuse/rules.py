"""Which nodes can run as one kernel."""

from collections.abc import Sequence

from frontend.ir import Node, Role, Value
from frontend.ir.loops import Side
from frontend.ops.contraction import Contraction
from frontend.ops.monoid import Reduce
from frontend.ops.pointwise import Pointwise
from frontend.ops.rng import Random
from frontend.ops.scaled_matmul import ScaledMatmul

# These limits keep a kernel's arguments few, and its compilation short.
MAX_NODES = 96
MAX_OPERANDS = 14
_FUSED = Pointwise | Random | Reduce


def is_anchor(node: Node) -> bool:
    return not isinstance(node.op, _FUSED)


def has_random(nodes: Sequence[Node]) -> bool:
    return any(isinstance(node.op, Random) for node in nodes)


def loads_of(nodes: Sequence[Node]) -> list[Value]:
    """The tensors that the nodes read from memory."""
    made = {value for node in nodes for value in node.outputs}
    return list({v: None for node in nodes for v in node.inputs if v not in made and not v.is_scalar})


def is_one_kernel(nodes: Sequence[Node]) -> bool:
    """Takes nodes in an order in which they can run, of which only the first may be an anchor."""
    first, domain, has_anchor = nodes[0], nodes[0].op.domain, is_anchor(nodes[0])
    made = {value for node in nodes for value in node.outputs}
    operands = len(loads_of(nodes)) + sum(value.role is Role.OUTPUT for value in made)
    if len(nodes) > MAX_NODES or operands > MAX_OPERANDS or not first.op.takes_epilogue:
        return False

    reductions = [node for node in nodes if isinstance(node.op, Reduce)]
    if any(node.op.domain != domain for node in reductions):
        return False
    shapes = list(dict.fromkeys(node.op.dims for node in reductions))
    if has_anchor and (len(shapes) > 1 or not all(_reduces_rows(node, first) for node in reductions)):
        return False
    # A kernel that reduces rows can also reduce across them, but can broadcast only one of the two results.
    if len(shapes) > 1 and (len(shapes) > 2 or any(a * b != dim for a, b, dim in zip(*shapes, domain, strict=True))):
        return False
    broadcast = set()
    for node in nodes[has_anchor:]:
        read = {value.dims for value in node.inputs if value in made}
        if node.op.domain == domain:
            broadcast |= read - {domain}
        elif read != {node.op.dims} or isinstance(node.op, Random):
            return False
    return broadcast <= set(shapes) and len(broadcast) <= (not has_anchor)


def _reduces_rows(reduction: Node, anchor: Node) -> bool:
    """Whether a reduction is one over rows that a GEMM's epilogue can compute."""
    if not isinstance(anchor.op, Contraction | ScaledMatmul) or not isinstance(reduction.op, Reduce):
        return False
    walk = anchor.op.nest.output
    rows = [axis for loop in walk.sides[Side.ROW] if loop.extent > 1 for axis in walk.axes(loop)]
    return reduction.op.source == anchor.op.dims and bool(rows) and set(rows) <= set(reduction.op.axes)
