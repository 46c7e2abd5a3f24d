"""Attention and RotaryEmbedding, as sdpa and rope."""

from functools import reduce
from math import inf
from typing import NamedTuple

import numpy as np

from frontend.api.graph import Graph
from frontend.declaration.attributes import broadcast_dims
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DiagonalAlignment_t, ReductionMode_t
from frontend.errors import FrontendError, bad_shape
from frontend.ir.sizes import is_multiple
from frontend.ops.attention.api import SDPA_attributes
from frontend.ops.language.rope import Rope_attributes

from .dtypes import BOOL, DType
from .indexing import gather, positions
from .layers import matmul
from .model_tensor import ModelTensor
from .operators import operator
from .repeats import Repeats
from .shapes import concat, pad
from .statistics import reduced, softmax

_BY_HEAD = (0, 2, 1, 3)  # swaps the heads and the positions


class _Band(NamedTuple):
    """Query i sees key j if -left <= j - (i + offset) <= right, and j is less than its sequence's length."""

    left: int | None
    right: int | None
    past: int  # the offset, unless there are lengths; then the last query stands at the last key
    lengths: ModelTensor | None

    def mask(self, q: ModelTensor, k: ModelTensor) -> ModelTensor | None:
        """The band, written out."""
        keys = k.scope.arange(k.shape[2])
        lengths = self.lengths and self.lengths.reshaped([q.shape[0], 1, 1, 1])
        distance = keys - positions(q, 2) - (lengths - q.shape[2] if lengths else self.past)
        tests = [keys < lengths] if lengths else []
        tests += [] if self.left is None else [distance.map("cmp_ge", -self.left)]
        tests += [] if self.right is None else [distance.map("cmp_le", self.right)]
        return reduce(lambda a, b: a.map("logical_and", b), tests) if tests else None

    def set_on(self, attributes: SDPA_attributes, q: ModelTensor, k: ModelTensor) -> bool:
        """Returns False, and sets nothing, if neither of sdpa's diagonals has this offset."""
        if self.lengths:
            attributes.set_seq_len_kv(q.scope.tensor(self.lengths))
        if self.lengths or self.past == k.shape[2] - q.shape[2]:
            attributes.set_diagonal_alignment(DiagonalAlignment_t.BOTTOM_RIGHT)
        elif self.past:
            return False
        if self.left is not None:
            attributes.set_diagonal_band_left_bound(self.left + 1)
        if self.right is not None:
            attributes.set_diagonal_band_right_bound(self.right)
        return True


@operator("Attention")
def attention(
    q: ModelTensor,
    k: ModelTensor,
    v: ModelTensor,
    mask: ModelTensor | None = None,
    past_key: ModelTensor | None = None,
    past_value: ModelTensor | None = None,
    lengths: ModelTensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: DType | None = None,
    outputs: int = 1,
) -> list[ModelTensor]:
    """The softmax is computed in FLOAT, or in DOUBLE for such inputs, whatever `softmax_precision` is."""
    is_merged = q.rank == 3
    q, k, v = (_by_head(x.stored(), heads) for x, heads in ((q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads)))
    if bool(past_key) != bool(past_value) or (past_key and lengths):
        raise FrontendError("it takes both past_key and past_value, or nonpad_kv_seqlen, or none of them")
    if past_key and past_value:
        k, v = concat(past_key, k, axis=2), concat(past_value, v, axis=2)
    fits = k.shape[:3] == v.shape[:3] and k.shape[::3] == q.shape[::3] and is_multiple(q.shape[1], k.shape[1])
    if q.size and not fits:
        raise bad_shape(f"as (batch, heads, length, head size), Q {q.shape}, K {k.shape} and V {v.shape} do not fit")
    if min(left_window_size, right_window_size) < -1 or qk_matmul_output_mode not in range(4):
        raise FrontendError("a window's size is -1 or more, and qk_matmul_output_mode is 0, 1, 2 or 3")
    left, right = (None if size < 0 else size for size in (left_window_size, 0 if is_causal else right_window_size))
    band = _Band(left, right, past_key.shape[2] if past_key else 0, lengths)
    mask, scale = mask and _fitted(mask, q, k), q.shape[3] ** -0.5 if scale is None else scale

    y = _attended(q, k, v, mask, band, scale, softcap)
    y = y.transposed(_BY_HEAD).reshaped([y.shape[0], y.shape[2], y.shape[1] * y.shape[3]]) if is_merged else y
    if outputs < 4:
        return [y, k, v]
    return [y, k, v, _scores(q, k, _bias(q, mask, band.mask(q, k)), scale, softcap)[qk_matmul_output_mode]]


@operator("RotaryEmbedding")
def rotary_embedding(
    x: ModelTensor,
    cos: ModelTensor,
    sin: ModelTensor,
    position_ids: ModelTensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> ModelTensor:
    heads, tables = _split(x, num_heads), [gather(each, position_ids) if position_ids else each for each in (cos, sin)]
    if any(table.rank != 3 for table in tables):
        raise bad_shape(f"the angles must be (batch, length, pairs), not {tables[0].shape} and {tables[1].shape}")
    axis = 2 if x.rank == 3 else 1  # of the heads
    tables = [table.reshaped([*table.shape[:axis], 1, *table.shape[axis:]]) for table in tables]
    attributes = Rope_attributes().set_interleaved(bool(interleaved))
    if rotary_embedding_dim:
        attributes.set_rope_dim(rotary_embedding_dim)
    return heads.moved(lambda graph, *xs: graph.rope(*xs, attributes), *tables, shape=heads.shape).reshaped(x.shape)


def _attended(
    q: ModelTensor, k: ModelTensor, v: ModelTensor, mask: ModelTensor | None, band: _Band, scale: float, softcap: float
) -> ModelTensor:
    scope, shape = q.scope, (*q.shape[:3], v.shape[3])
    if 0 in shape or not k.shape[2]:
        return scope.filled(shape, 0, q.dtype)
    attributes = SDPA_attributes().set_attn_scale(scale)
    masks = [*filter(None, [mask, None if band.set_on(attributes, q, k) else band.mask(q, k)])]

    def modified(graph: Graph, scores: Tensor) -> Tensor:
        scores = graph.tanh(scores / softcap) * softcap if softcap > 0 else scores
        for each in masks:
            given = scope.tensor(each)
            scores = graph.binary_select(scores, -inf, given) if each.dtype == BOOL else scores + given
        return scores

    attributes.set_score_mod(modified)
    others = (*map(scope.notes(Repeats).grouped, (k, v)), *masks, *filter(None, [band.lengths]))
    return q.through_several(lambda graph, *xs: graph.sdpa(*xs[:3], attributes)[:1], *others, held=[q.held])[0]


def _scores(
    q: ModelTensor, k: ModelTensor, bias: ModelTensor | None, scale: float, softcap: float
) -> list[ModelTensor]:
    """The matrices that sdpa never stores: the scores, then capped, then masked, and the weights."""
    k = k.taken(k.scope.constant(np.arange(q.shape[1]) * k.shape[1] // q.shape[1]), 1)
    scaled = matmul(q, k.transposed([0, 1, 3, 2])) * scale
    capped = (scaled / softcap).map("tanh") * softcap if softcap > 0 else scaled
    if not bias:
        return [scaled, capped, capped, softmax("softmax", capped, 3)]
    sees_nothing = reduced(bias, ReductionMode_t.MAX, [-1]).map("cmp_eq", -inf)
    weights = sees_nothing.select(q.lift(0), softmax("softmax", masked := capped + bias, 3)).retyped(q.dtype)
    return [scaled, capped, masked, weights]


def _split(x: ModelTensor, heads: int | None) -> ModelTensor:
    """Gives a tensor of rank 3 an axis of heads, before its last."""
    if x.rank == 4:
        return x
    if x.rank != 3 or not heads or heads < 0 or x.shape[2] % heads:
        raise bad_shape(f"{x.shape} needs rank 4, or rank 3 and a number of heads that divides its last axis")
    return x.reshaped([*x.shape[:2], heads, x.shape[2] // heads])


def _by_head(x: ModelTensor, heads: int | None) -> ModelTensor:
    return x if x.rank == 4 else _split(x, heads).transposed(_BY_HEAD)


def _fitted(mask: ModelTensor, q: ModelTensor, k: ModelTensor) -> ModelTensor:
    """The mask as booleans or floats that broadcast to the scores. It hides the keys past its end."""
    scores, missing = (*q.shape[:3], k.shape[2]), k.shape[2] - mask.shape[mask.axis(-1)]
    if missing < 0 or broadcast_dims(mask.shape[:-1], scores[:3]) != scores[:3]:
        raise bad_shape(f"the mask {mask.shape} does not broadcast to the scores, {scores}")
    mask = mask if missing else mask.scope.notes(Repeats).unexpanded(mask)
    mask = mask if mask.is_floating or mask.dtype == BOOL else mask.cast(q.dtype)
    return pad(mask, [0, missing], axes=[-1], value=-inf if mask.is_floating else 0) if missing else mask


def _bias(q: ModelTensor, *masks: ModelTensor | None) -> ModelTensor | None:
    terms = [mask.select(q.lift(0), -inf) if mask.dtype == BOOL else mask for mask in masks if mask]
    return sum(terms[1:], terms[0]) if terms else None
