"""Evaluates one node with NumPy, for the CPU back end and for folding constants."""

from collections.abc import Sequence

import numpy as np

from frontend.ir import Node
from frontend.ir.dtypes import Array, cast
from frontend.ir.memory import room_for

from .pointwise import keeps_bits


def evaluate(node: Node, inputs: Sequence[Array]) -> list[Array]:
    if keeps_bits(node):
        return [np.broadcast_to(inputs[0], node.op.dims)]
    with room_for(node.outputs[0], None), np.errstate(all="ignore"):  # NaN and infinity are results like any other
        results = zip(node.op.evaluate(*node.op.operands(inputs, node.arithmetic)), node.outputs, strict=True)
        return [np.broadcast_to(cast(result, value.dtype), value.dims) for result, value in results]
