"""A pygraph's attention."""

from collections.abc import Callable, Sequence
from math import e, log, log2
from typing import Any, TypeVar

import frontend as fe
from frontend.errors import FrontendError, GraphNotSupportedError, error_code_t, not_set
from frontend.ops.attention.api import AttentionAttributes, ScoreMod

from . import enums
from .datatypes import DataType
from .declaring import Declaring, configured
from .enums import NodeType
from .masks import MASKS
from .nodes import operation
from .tensors import tensor, unwrapped

A = TypeVar("A", bound=AttentionAttributes)
FLOAT = fe.DataType_t.FLOAT
_ScoreMod = Callable[[Any, tensor], tensor]
_TOP_LEFT = enums.diagonal_alignment.TOP_LEFT
# cuDNN's arguments that map directly to a fluent setter, with that setter's name.
_SETTERS = {
    **{name: name for name in ("attn_scale", "bias", "seq_len_q", "seq_len_kv", "sliding_window_length", "rng_dump")},
    **{name: name for name in ("diagonal_band_left_bound", "diagonal_band_right_bound", "sink_token", "score_sum_exp")},
    **{f"paged_attention_{name}": f"paged_attention_{name}" for name in ("k_table", "v_table", "max_seq_len_kv")},
    **{f"use_{name}": name for name in ("alibi_mask", "padding_mask", "causal_mask", "causal_mask_bottom_right")},
    "score_max": "logit_max",
    "dBias": "dbias",
    "dSink_token": "dsink_token",
}
_FP8_NAMES = {
    "sliding_window": "sliding_window_length",
    "left_bound": "diagonal_band_left_bound",
    "right_bound": "diagonal_band_right_bound",
    "fn": "score_mod",
}
_EXCLUSIVE = (
    ("sliding_window_length", "diagonal_band_left_bound"),
    ("use_causal_mask", "use_causal_mask_bottom_right", "diagonal_band_right_bound"),
    ("seq_len_q", "cu_seq_len_q"),
    ("seq_len_kv", "cu_seq_len_kv"),
    ("attn_scale", "attn_scale_prefolded"),
)
_LENGTHS = ("seq_len_q", "seq_len_kv", "cu_seq_len_q", "cu_seq_len_kv")
_INDICES = (*_LENGTHS, "paged_attention_k_table", "paged_attention_v_table")
_BLOCK_SCALING = ("block_descale_k", "block_descale_v", "block_descale_v_layout")


class Attention(Declaring):
    @operation(NodeType.SDPA, "O Stats")
    def sdpa(
        self,
        q: tensor,
        k: tensor,
        v: tensor,
        is_inference: bool | None = None,
        attn_scale: tensor | float | None = None,
        bias: tensor | None = None,
        block_mask: tensor | None = None,
        use_alibi_mask: bool = False,
        use_padding_mask: bool = False,
        seq_len_q: tensor | None = None,
        seq_len_kv: tensor | None = None,
        use_causal_mask: bool = False,
        use_causal_mask_bottom_right: bool = False,
        sliding_window_length: int | None = None,
        diagonal_alignment: enums.diagonal_alignment = _TOP_LEFT,
        diagonal_band_left_bound: int | None = None,
        diagonal_band_right_bound: int | None = None,
        dropout: Sequence[tensor | float] | None = None,
        rng_dump: tensor | None = None,
        paged_attention_k_table: tensor | None = None,
        paged_attention_v_table: tensor | None = None,
        paged_attention_max_seq_len_kv: int | None = None,
        compute_data_type: DataType = None,
        name: str = "",
        score_mod: _ScoreMod | None = None,
        generate_stats: bool | None = None,
        implementation: enums.attention_implementation = enums.attention_implementation.AUTO,
        score_max: tensor | None = None,
        score_sum_exp: tensor | None = None,
        sink_token: tensor | None = None,
        unfuse_fma: bool = False,
        *,
        max_total_seq_len_q: int | None = None,
        max_total_seq_len_kv: int | None = None,
        cu_seq_len_q: tensor | None = None,
        cu_seq_len_kv: tensor | None = None,
        stats_use_log2: bool = False,
        kv_mask: tensor | None = None,
        key_mask: tensor | None = None,
        descale_k: tensor | None = None,
        descale_v: tensor | None = None,
        attn_scale_prefolded: bool = False,
        softmax_precision: DataType = None,
        block_descale_k: tensor | None = None,
        block_descale_v: tensor | None = None,
        block_descale_v_layout: Any = None,
    ) -> list[Any]:
        given = dict(locals())
        if refused := [each for each in _BLOCK_SCALING if given[each] is not None]:
            raise GraphNotSupportedError(f"{refused[0]}, for keys and values with block scales, is not supported")
        attributes = self._forward_attributes(given)
        if descale_k:
            attributes.set_descale_k(unwrapped(descale_k))
        if descale_v:
            attributes.set_descale_v(unwrapped(descale_v))
        o, stats = self._graph.sdpa(unwrapped(q), unwrapped(k), unwrapped(v), attributes)
        return self._all_wrapped([o, self._in_base_2(stats) if stats_use_log2 else stats])

    @operation(NodeType.SDPA_BWD, "dQ dK dV")
    def sdpa_backward(
        self,
        q: tensor,
        k: tensor,
        v: tensor,
        o: tensor,
        dO: tensor,
        stats: tensor,
        attn_scale: tensor | float | None = None,
        bias: tensor | None = None,
        dBias: tensor | None = None,
        use_alibi_mask: bool = False,
        use_padding_mask: bool = False,
        seq_len_q: tensor | None = None,
        seq_len_kv: tensor | None = None,
        max_total_seq_len_q: int | None = None,
        max_total_seq_len_kv: int | None = None,
        use_causal_mask: bool = False,
        use_causal_mask_bottom_right: bool = False,
        sliding_window_length: int | None = None,
        diagonal_alignment: enums.diagonal_alignment = _TOP_LEFT,
        diagonal_band_left_bound: int | None = None,
        diagonal_band_right_bound: int | None = None,
        dropout: Sequence[tensor | float] | None = None,
        rng_dump: tensor | None = None,
        use_deterministic_algorithm: bool = False,
        compute_data_type: DataType = None,
        name: str = "",
        score_mod: _ScoreMod | None = None,
        score_mod_bprop: _ScoreMod | None = None,
        sink_token: tensor | None = None,
        dSink_token: tensor | None = None,
        *,
        attn_scale_prefolded: bool = False,
        softmax_precision: DataType = None,
    ) -> list[tensor]:
        attributes = self._configured(fe.SDPA_backward_attributes(), locals())
        arguments: list[Any] = [*map(unwrapped, (q, k, v, self._rescaled(o, dropout), dO, stats)), attributes]
        return self._all_wrapped(self._graph.sdpa_backward(*arguments))

    scaled_dot_product_flash_attention = sdpa
    scaled_dot_product_flash_attention_backward = sdpa_backward

    @operation(NodeType.SDPA_FP8, "O Stats Amax_S Amax_O")
    def sdpa_fp8(
        self,
        q: tensor,
        k: tensor,
        v: tensor,
        descale_q: tensor,
        descale_k: tensor,
        descale_v: tensor,
        descale_s: tensor,
        scale_s: tensor,
        scale_o: tensor,
        is_inference: bool | None = None,
        attn_scale: tensor | float | None = None,
        bias: tensor | None = None,
        use_alibi_mask: bool = False,
        use_padding_mask: bool = False,
        seq_len_q: tensor | None = None,
        seq_len_kv: tensor | None = None,
        use_causal_mask: bool = False,
        use_causal_mask_bottom_right: bool = False,
        sliding_window: int | None = None,
        diagonal_alignment: enums.diagonal_alignment = _TOP_LEFT,
        left_bound: int | None = None,
        right_bound: int | None = None,
        dropout: Sequence[tensor | float] | None = None,
        rng_dump: tensor | None = None,
        paged_attention_k_table: tensor | None = None,
        paged_attention_v_table: tensor | None = None,
        paged_attention_max_seq_len_kv: int | None = None,
        compute_data_type: DataType = None,
        name: str = "",
        fn: _ScoreMod | None = None,
        generate_stats: bool | None = None,
        score_max: tensor | None = None,
        score_sum_exp: tensor | None = None,
        sink_token: tensor | None = None,
        *,
        unfuse_fma: bool = False,
        implementation: enums.attention_implementation = enums.attention_implementation.AUTO,
        max_total_seq_len_q: int | None = None,
        max_total_seq_len_kv: int | None = None,
        cu_seq_len_q: tensor | None = None,
        cu_seq_len_kv: tensor | None = None,
        stats_use_log2: bool = False,
        softmax_precision: DataType = None,
        attn_scale_prefolded: bool = False,
    ) -> list[Any]:
        attributes = self._forward_attributes(_in_sdpas_words(locals()))
        inputs = q, k, v, descale_q, descale_k, descale_v, descale_s, scale_s, scale_o
        arguments: list[Any] = [*map(unwrapped, inputs), attributes]
        o, stats, amax_s, amax_o = self._graph.sdpa_fp8(*arguments)
        return self._all_wrapped([o, self._in_base_2(stats) if stats_use_log2 else stats, amax_s, amax_o])

    @operation(NodeType.SDPA_FP8_BWD, "dQ dK dV amax_dQ amax_dK amax_dV amax_dP")
    def sdpa_fp8_backward(
        self,
        q: tensor,
        k: tensor,
        v: tensor,
        o: tensor,
        dO: tensor,
        stats: tensor,
        descale_q: tensor,
        descale_k: tensor,
        descale_v: tensor,
        descale_o: tensor,
        descale_dO: tensor,
        descale_s: tensor,
        descale_dP: tensor,
        scale_s: tensor,
        scale_dQ: tensor,
        scale_dK: tensor,
        scale_dV: tensor,
        scale_dP: tensor,
        attn_scale: tensor | float | None = None,
        use_padding_mask: bool = False,
        seq_len_q: tensor | None = None,
        seq_len_kv: tensor | None = None,
        use_causal_mask: bool = False,
        use_causal_mask_bottom_right: bool = False,
        diagonal_alignment: enums.diagonal_alignment = _TOP_LEFT,
        left_bound: int | None = None,
        right_bound: int | None = None,
        use_deterministic_algorithm: bool = False,
        dropout: Sequence[tensor | float] | None = None,
        compute_data_type: DataType = None,
        name: str = "",
        sink_token: tensor | None = None,
        dSink_token: tensor | None = None,
        *,
        max_total_seq_len_q: int | None = None,
        max_total_seq_len_kv: int | None = None,
        softmax_precision: DataType = None,
        attn_scale_prefolded: bool = False,
    ) -> list[tensor]:
        attributes = self._configured(fe.SDPA_backward_attributes(), _in_sdpas_words(locals()))
        descale_o = self._rescaled(descale_o, dropout)
        descales = descale_q, descale_k, descale_v, descale_o, descale_dO, descale_s, descale_dP
        inputs = q, k, v, o, dO, stats, *descales, scale_s, scale_dQ, scale_dK, scale_dV, scale_dP
        arguments: list[Any] = [*map(unwrapped, inputs), attributes]
        return self._all_wrapped(self._graph.sdpa_fp8_backward(*arguments))

    def _forward_attributes(self, given: dict[str, Any]) -> fe.SDPA_attributes:
        is_inference, generate_stats = given["is_inference"], given["generate_stats"]
        if (is_inference is None) == (generate_stats is None):
            raise FrontendError("sdpa takes one of is_inference and generate_stats", error_code_t.ATTRIBUTE_NOT_SET)
        attributes = self._configured(fe.SDPA_attributes(), given)
        attributes.set_generate_stats(bool(generate_stats) if is_inference is None else not is_inference)
        if given["cu_seq_len_q"]:
            attributes.set_seq_len_q(self._lengths(given["cu_seq_len_q"]))
        if given["cu_seq_len_kv"]:
            attributes.set_seq_len_kv(self._lengths(given["cu_seq_len_kv"]))
        if masks := {each: unwrapped(given[each]) for each in MASKS if given.get(each)}:
            attributes.set_score_mod(_with_masks(attributes.score_mod, masks))
        return attributes

    def _product(self, a: fe.Tensor_attributes | float, b: tensor | float) -> fe.Tensor_attributes:
        return self._graph.mul(a, unwrapped(b), compute_data_type=FLOAT)

    def _in_base_2(self, stats: fe.Tensor_attributes | None) -> fe.Tensor_attributes | None:
        """The statistics as logarithms to base 2, under the same name."""
        if stats is None:
            return None
        name = stats.name
        natural = stats.set_name(f"{name}_unscaled").set_data_type(FLOAT)
        return self._product(natural, log2(e)).set_name(name).set_data_type(FLOAT)

    def _lengths(self, cumulative: tensor) -> fe.Tensor_attributes:
        """The length of each sequence, from where each starts."""
        starts, whole = unwrapped(cumulative), fe.DataType_t.INT64
        return self._graph.sub(starts[1:], starts[:-1], compute_data_type=whole).set_data_type(whole)

    def _rescaled(self, o: tensor, dropout: Sequence[Any] | None) -> tensor:
        """cuDNN multiplies the row sums of O * dO by both of dropout's scales, whose product is normally 1."""
        if not (dropout and len(dropout) == 3 and isinstance(dropout[0], tensor)):
            return o
        product = self._product(self._product(unwrapped(dropout[1]), dropout[2]).set_data_type(FLOAT), o)
        return self._wrapped(product.set_data_type(unwrapped(o).get_data_type()))

    def _configured(self, attributes: A, given: dict[str, Any]) -> A:
        def on_our_tensors(function: _ScoreMod | None) -> ScoreMod | None:
            return function and (lambda _, scores: unwrapped(function(self, self._wrapped(scores))))

        settings: dict[str, Any] = {
            "diagonal_alignment": enums.fluent(given["diagonal_alignment"], fe.DiagonalAlignment_t)
        }
        settings |= {s: bool(given.get(a)) if a.startswith("use_") else given.get(a) for a, s in _SETTERS.items()}
        settings |= {name: on_our_tensors(given.get(name)) for name in ("score_mod", "score_mod_bprop")}
        _check_masks(given)
        for name in _INDICES:
            if given.get(name):
                given[name]._allow_any_alignment()
        if given["attn_scale_prefolded"]:  # Q holds the scale already, for a softmax in base 2
            settings["attn_scale"] = log(2)
        if not given["use_padding_mask"]:  # the lengths are then for a score_mod alone
            settings |= {"seq_len_q": None, "seq_len_kv": None}
        if dropout := given["dropout"]:
            has_mask = isinstance(dropout[0], tensor) and len(dropout) == 3  # the third is then the inverse scale
            attributes.set_dropout(*map(unwrapped, dropout[:2] if has_mask else dropout))
        return configured(attributes, given["compute_data_type"], given["name"], **settings)


def _in_sdpas_words(given: dict[str, Any]) -> dict[str, Any]:
    return {_FP8_NAMES.get(name, name): value for name, value in given.items()}


def _check_masks(given: dict[str, Any]) -> None:
    """Refuses, as cuDNN does, the combinations in which an argument would have no effect."""
    for rivals in _EXCLUSIVE:
        if len(used := [name for name in rivals if _is_set(given.get(name))]) > 1:
            raise FrontendError(f"{used[0]} and {used[1]} cannot both be set")
    lengths = [name for name in _LENGTHS if given.get(name) and (name.startswith("cu_") or not given.get("score_mod"))]
    if lengths and not given["use_padding_mask"]:
        raise not_set(f"the lengths in {lengths[0]} need use_padding_mask=True, as nothing else reads them")


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def _with_masks(before: ScoreMod | None, masks: dict[str, fe.Tensor_attributes]) -> ScoreMod:
    def score_mod(graph: fe.Graph, scores: fe.Tensor_attributes) -> fe.Tensor_attributes:
        scores = before(graph, scores) if before else scores
        for name, mask in masks.items():
            scores = MASKS[name](graph, scores, mask)
        return scores

    return score_mod
