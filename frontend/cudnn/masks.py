"""cuDNN's masks that are tensors, as modifications of attention's scores."""

from collections.abc import Callable
from math import inf
from typing import Any

import numpy as np

import frontend as fe
from frontend.errors import bad_shape

Tensor = fe.Tensor_attributes
BLOCK = 128  # queries and keys for each bit of a block mask


def block_mask(graph: fe.Graph, scores: Tensor, mask: Tensor) -> Tensor:
    """The mask is (batch, heads, blocks of queries, blocks of keys / 8), with a bit for each block that is seen."""
    queries, keys = (np.arange(size, dtype=np.int32) // BLOCK for size in scores.get_dim()[2:])
    rows = graph.gather(mask, graph.constant(queries), fe.Gather_attributes().set_axis(2))
    return graph.binary_select(scores, -inf, _bits(graph, rows, keys, 8))


def key_mask(graph: fe.Graph, scores: Tensor, mask: Tensor) -> Tensor:
    """The mask is (batch, 1, queries, keys / 32), with a bit for each key that is seen."""
    keys = np.arange(scores.get_dim()[3], dtype=np.int32)
    return graph.binary_select(scores, -inf, _bits(graph, mask, keys, 32))


def kv_mask(graph: fe.Graph, scores: Tensor, mask: Tensor) -> Tensor:
    """The mask is (batch or 1, 1, 1, keys). A BOOLEAN one says which keys are seen, and any other is added."""
    if mask.data_type is fe.DataType_t.BOOLEAN:
        return graph.binary_select(scores, -inf, mask)
    return graph.add(scores, mask, compute_data_type=fe.DataType_t.FLOAT)


MASKS: dict[str, Callable[[fe.Graph, Tensor, Tensor], Tensor]] = {
    mask.__name__: mask for mask in (kv_mask, block_mask, key_mask)
}


def _bits(graph: fe.Graph, words: Tensor, positions: Any, width: int) -> Tensor:
    """The bits at these positions along the last axis, whose words hold `width` bits each, the lowest first."""
    if len(dims := words.get_dim()) != 4 or dims[3] * width <= positions.max(initial=0):
        raise bad_shape(
            f"the mask {words.name!r} is {dims}, but needs 4 axes, and {positions.max() + 1} bits in each row"
        )
    chosen = graph.gather(words, graph.constant(positions // width), fe.Gather_attributes().set_axis(3))
    return chosen >> graph.constant(positions % width) & 1
