"""Evaluates one node."""

from collections.abc import Sequence

import numpy as np

from .. import memory
from ..dtypes import Array, cast
from ..ir import Node
from ..ops.pointwise import Pointwise


def evaluate(node: Node, inputs: Sequence[Array]) -> list[Array]:
    if isinstance(node.op, Pointwise):
        inputs = [memory.compact(array) for array in inputs]
    with np.errstate(all="ignore"):  # NaN and infinity are results like any other
        results = node.op.evaluate(*(cast(array, node.arithmetic) for array in inputs))
    return [np.broadcast_to(cast(r, value.dtype), value.dims) for r, value in zip(results, node.outputs, strict=True)]
