"""Evaluates one node."""

from collections.abc import Sequence

import numpy as np

from ..dtypes import Array, cast
from ..ir import Node


def evaluate(node: Node, inputs: Sequence[Array]) -> list[Array]:
    with np.errstate(all="ignore"):  # NaN and infinity are results like any other
        results = node.op.evaluate(*node.op.operands(inputs, node.arithmetic))
    return [np.broadcast_to(cast(r, value.dtype), value.dims) for r, value in zip(results, node.outputs, strict=True)]
