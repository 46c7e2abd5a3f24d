"""Stores a matmul's constant B K-major, as PyTorch stores weights.

wgmma takes N-major operands only in 16 bits, and only in tiles of 64 columns, which leave small products few choices.
"""

from collections.abc import Sequence
from dataclasses import replace

from frontend.ir import Node, Value
from frontend.ir.dtypes import TYPES
from frontend.ops.matmul import Matmul


def transpose_weights(nodes: Sequence[Node]) -> list[Node]:
    """A constant that is also read otherwise stays as it is, so that it is stored once."""
    weights, others = set[Value](), set[Value]()
    for node in nodes:
        for position, value in enumerate(node.inputs):
            (weights if isinstance(node.op, Matmul) and position == 1 else others).add(value)
    moved = {value: replace(value, strides=(1, value.dims[0])) for value in weights - others if _gains(value)}
    return [node.given(moved) if moved.keys() & set(node.inputs) else node for node in nodes]


def _gains(value: Value) -> bool:
    """Wider types may run on the CUDA cores, which take either order."""
    if value.data is None or len(value.dims) != 2 or value.strides != (value.dims[1], 1):
        return False
    return (size := TYPES[value.dtype].size) <= 2 and value.dims[0] * size % 16 == 0
