"""The attributes of scaled dot-product attention. `formulas.py` says what they mean."""

from collections.abc import Callable
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field, InstanceOf

from frontend.declaration.attributes import Finite, Flag, NodeAttributes, NonNegative, Positive, Real
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DiagonalAlignment_t
from frontend.errors import FrontendError

ScoreMod = Callable[[Any, Tensor], Tensor]  # takes the graph first
_Tensor = InstanceOf[Tensor]
_Seed = Annotated[int, Field(strict=True)] | _Tensor
Same = TypeVar("Same", bound="AttentionAttributes")  # see attributes.Same


class AttentionAttributes(NodeAttributes):
    attn_scale: Finite | _Tensor = 1.0
    score_mod: ScoreMod | None = None
    bias: _Tensor | None = None
    alibi_mask: Flag = False
    padding_mask: Flag = False
    seq_len_q: _Tensor | None = None
    seq_len_kv: _Tensor | None = None
    diagonal_alignment: DiagonalAlignment_t = DiagonalAlignment_t.TOP_LEFT
    left_bound: Positive | None = None
    right_bound: NonNegative | None = None
    dropout_probability: Annotated[Real, Field(ge=0, lt=1)] = 0.0
    dropout_seed: _Seed | None = None
    dropout_offset: _Seed | None = None
    dropout_mask: _Tensor | None = None
    dropout_scale: Finite | _Tensor | None = None
    rng_dump: _Tensor | None = None
    sink_token: _Tensor | None = None

    def set_attn_scale(self: Same, scale: Tensor | float) -> Same:
        """Takes a number, or a tensor of one element. The default is 1, so most models need 1 / sqrt(head size)."""
        return self._set(attn_scale=scale)

    def set_score_mod(self: Same, score_mod: ScoreMod) -> Same:
        """Takes a function of the graph and the scaled scores, which returns new scores by pointwise operations."""
        return self._set(score_mod=score_mod)

    def set_bias(self: Same, bias: Tensor) -> Same:
        """Takes a tensor that broadcasts to (batch, heads, queries, keys), and is added after score_mod."""
        return self._set(bias=bias)

    def set_alibi_mask(self: Same, is_on: bool) -> Same:
        """Adds each head's ALiBi slope times (key - query)."""
        return self._set(alibi_mask=is_on)

    def set_padding_mask(self: Same, is_on: bool) -> Same:
        """Requires sequence lengths to be set. Lengths that are set apply in any case."""
        return self._set(padding_mask=is_on)

    def set_seq_len_q(self: Same, lengths: Tensor) -> Same:
        """Takes an integer for each sequence. Later queries see nothing."""
        return self._set(seq_len_q=lengths)

    def set_seq_len_kv(self: Same, lengths: Tensor) -> Same:
        """Takes an integer for each sequence. Later keys are masked."""
        return self._set(seq_len_kv=lengths)

    def set_diagonal_alignment(self: Same, alignment: DiagonalAlignment_t) -> Same:
        """Sets the diagonal from which the bounds count. The default is TOP_LEFT."""
        return self._set(diagonal_alignment=alignment)

    def set_diagonal_band_left_bound(self: Same, keys: int) -> Same:
        """Sets how many keys a query sees up to the diagonal, the key on the diagonal included."""
        return self._set(left_bound=keys)

    set_sliding_window_length = set_diagonal_band_left_bound

    def set_diagonal_band_right_bound(self: Same, keys: int) -> Same:
        """Sets how many keys a query sees past the diagonal."""
        return self._set(right_bound=keys)

    def set_causal_mask(self: Same, is_on: bool) -> Same:
        """True sets a right bound of 0 on the top-left diagonal. False changes nothing."""
        return self._causal(is_on, DiagonalAlignment_t.TOP_LEFT)

    def set_causal_mask_bottom_right(self: Same, is_on: bool) -> Same:
        """True sets a right bound of 0 on the bottom-right diagonal. False changes nothing."""
        return self._causal(is_on, DiagonalAlignment_t.BOTTOM_RIGHT)

    def set_dropout(self: Same, *arguments: Tensor | float) -> Same:
        """Takes the probability of dropping, a seed and an offset; or a mask of the weights to keep, and a scale."""
        if len(arguments) not in (2, 3):
            raise FrontendError("set_dropout takes a probability, a seed and an offset, or a mask and a scale")
        probability, seed, offset, mask, scale = (
            (*arguments, None, None) if len(arguments) == 3 else (0.0, None, None, *arguments)
        )
        self._set(dropout_probability=probability, dropout_seed=seed, dropout_offset=offset)
        return self._set(dropout_mask=mask, dropout_scale=scale)

    def set_rng_dump(self: Same, dump: Tensor) -> Same:
        """Makes a declared tensor an output: 1 where dropout keeps a weight, and 0 elsewhere."""
        return self._set(rng_dump=dump)

    def set_sink_token(self: Same, sink: Tensor) -> Same:
        """Takes a score for each head, as (1, heads, 1, 1), which joins every softmax and has no value."""
        return self._set(sink_token=sink)

    def _causal(self, is_on: bool, alignment: DiagonalAlignment_t) -> Self:
        if not isinstance(is_on, bool):
            raise FrontendError(f"a causal mask is True or False, not {is_on!r}")
        return self._set(diagonal_alignment=alignment, right_bound=0) if is_on else self

    def _operands(self) -> dict[str, Tensor | float | None]:
        """The tensor operands that are set on the attributes."""
        return {
            "scale": self.attn_scale,
            "bias": self.bias,
            "seq_len_q": self.seq_len_q,
            "seq_len_kv": self.seq_len_kv,
            "sink": self.sink_token,
            "seed": self.dropout_seed,
            "offset": self.dropout_offset,
            "dropout_mask": self.dropout_mask,
            "dropout_scale": self.dropout_scale,
        }

    def _outputs(self) -> dict[str, Tensor | None]:
        return {"rng_dump": self.rng_dump}


class SDPA_attributes(AttentionAttributes):
    """A score is scaled, modified, biased and masked, in that order, before the softmax and dropout."""

    generate_stats: Flag = False
    logit_max: _Tensor | None = None
    score_sum_exp: _Tensor | None = None
    k_table: _Tensor | None = None
    v_table: _Tensor | None = None
    paged_max_seq_len_kv: Positive | None = None
    descale_k: Finite | _Tensor | None = None
    descale_v: Finite | _Tensor | None = None

    def set_generate_stats(self, generate: bool) -> Self:
        """Also gives each query's log-sum-exp, which `sdpa_backward` takes."""
        return self._set(generate_stats=generate)

    def set_is_inference(self, is_inference: bool) -> Self:
        """The opposite of `set_generate_stats`."""
        # The first call validates the argument.
        return self.set_generate_stats(is_inference).set_generate_stats(not is_inference)

    def set_logit_max(self, output: Tensor) -> Self:
        """Makes a declared tensor an output: each query's greatest score."""
        return self._set(logit_max=output)

    def set_score_sum_exp(self, output: Tensor) -> Self:
        """Makes a declared tensor an output: each query's sum of exp(score - greatest score)."""
        return self._set(score_sum_exp=output)

    def set_paged_attention_k_table(self, table: Tensor) -> Self:
        """Makes K paged: (pages, heads, page size, head size). The table is (batch, 1, pages per sequence, 1)."""
        return self._set(k_table=table)

    def set_paged_attention_v_table(self, table: Tensor) -> Self:
        """Makes V paged: (pages, heads, page size, head size). The table is (batch, 1, pages per sequence, 1)."""
        return self._set(v_table=table)

    def set_paged_attention_max_seq_len_kv(self, length: int) -> Self:
        """Sets the number of keys, where that is less than the tables' pages hold."""
        return self._set(paged_max_seq_len_kv=length)

    def set_descale_k(self, descale: Tensor | float) -> Self:
        """Takes a number, or a tensor of one element, that multiplies K. It is for keys that are stored in FP8."""
        return self._set(descale_k=descale)

    def set_descale_v(self, descale: Tensor | float) -> Self:
        """Takes a number, or a tensor of one element, that multiplies V. It is for values that are stored in FP8."""
        return self._set(descale_v=descale)

    def _operands(self) -> dict[str, Tensor | float | None]:
        own = ("k_table", "v_table", "descale_k", "descale_v")
        return super()._operands() | {name: getattr(self, name) for name in own}

    def _outputs(self) -> dict[str, Tensor | None]:
        return super()._outputs() | {"logit_max": self.logit_max, "score_sum_exp": self.score_sum_exp}


class SDPA_backward_attributes(AttentionAttributes):
    """The attributes of `sdpa_backward`, which must repeat the settings of the forward pass."""

    score_mod_bprop: ScoreMod | None = None
    dbias: _Tensor | None = None
    dsink_token: _Tensor | None = None
    operand_gradients: Annotated[tuple[tuple[_Tensor, _Tensor], ...], Field(exclude=True)] = ()
    deterministic_algorithm: Flag = True

    def set_score_mod_bprop(self, score_mod_bprop: ScoreMod) -> Self:
        """Takes a function from the gradient of score_mod's result to that of its scores. By default it is derived."""
        return self._set(score_mod_bprop=score_mod_bprop)

    def set_dbias(self, dbias: Tensor) -> Self:
        """Makes a declared tensor an output: the gradient of the bias."""
        return self._set(dbias=dbias)

    def add_operand_gradient(self, operand: Tensor, gradient: Tensor) -> Self:
        """Makes a declared tensor an output: the gradient of the scale, or of a tensor that score_mod reads."""
        return self._set(operand_gradients=(*self.operand_gradients, (operand, gradient)))

    def set_dsink_token(self, dsink: Tensor) -> Self:
        """Makes a declared tensor an output: the gradient of the sink token."""
        return self._set(dsink_token=dsink)

    def set_deterministic_algorithm(self, is_deterministic: bool) -> Self:
        """The gradients are deterministic, whatever is set here."""
        return self._set(deterministic_algorithm=is_deterministic)

    def _outputs(self) -> dict[str, Tensor | None]:
        return super()._outputs() | {"dbias": self.dbias, "dsink": self.dsink_token}
