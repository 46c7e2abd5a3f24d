"""What sdpa and sdpa_backward mean, in terms of the attention primitive. Making a `Call` checks the operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import inf, lcm, prod
from operator import mul

import numpy as np

from frontend.declaration.attributes import Ports, broadcast_dims
from frontend.declaration.kinds import register_with_ports
from frontend.enums import DataType_t, DiagonalAlignment_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import FrontendError, bad_shape, not_set
from frontend.ir import Operation, Typing
from frontend.ir.dtypes import FLOATING, Array
from frontend.ir.layout import Dims, resized
from frontend.ops.composite import Composite, Term
from frontend.ops.pointwise import Iota
from frontend.ops.rng import check_seed

from .api import AttentionAttributes, SDPA_attributes, SDPA_backward_attributes
from .dropout import DropoutMask
from .primitive import GRADIENT, KEEP, OPERAND, PRODUCTS, SCORE, SCORE_GRADIENT, Attention, Band, Placeholder

MAX_LENGTH, MAX_HEADS = 2**29, 2**20
_MATRICES = ("q", "k", "v", "o", "do")
_UNROUNDED = ("scores", "bprop", "stats", "logit_max", "score_sum_exp", "amax_")
_OUTPUT_FACTORS = ("descale_v", "descale_s", "scale_s", "scale_o")
_PASSED_ON = ("q", "k", "v", "seq_len_q", "seq_len_kv", "k_table", "v_table")


def operation(
    kind: type[Call], attributes: AttentionAttributes, inputs: Sequence[Dims], output: Dims | None, ports: Ports
) -> Operation:
    """The shape rule. One call is several nodes, told apart by their outputs, so that a score_mod's can lie between."""
    is_backward, wanted = "do" in ports.inputs, tuple(map(str.lower, ports.outputs))

    def formula(*terms: Term) -> list[Term]:
        call = kind(attributes, dict(zip(ports.inputs, terms, strict=True)))
        if wanted in (("scores",), ("bprop",)):
            return [call.scaled_scores() if "scores" in wanted else call.score_gradient()]
        found = call.backward(wanted) if is_backward else call.forward(wanted)
        if missing := [name for name in wanted if name not in found]:
            raise not_set("set_rng_dump needs set_dropout" if "rng_dump" in missing else f"it gives no {missing[0]}")
        return [found[name] for name in wanted]

    rules = Typing(
        wants_io_type=True,
        io_inputs=sum(name in _MATRICES for name in ports.inputs),
        is_unstored=wanted[0] in ("scores", "bprop"),
        unrounded=tuple(number for number, name in enumerate(wanted) if name.startswith(_UNROUNDED)),
    )
    return replace(Composite.of(kind.LABEL + "_backward" * is_backward, formula, inputs), rules=rules)


class Call:
    LABEL = "sdpa"

    def __init__(self, attributes: AttentionAttributes, terms: Mapping[str, Term]) -> None:
        self._attributes, self._terms, self._q = attributes, terms, terms["q"]
        self._check_matrices()
        self._dims = (*self._q.dims[:3], self._count_keys())
        self._check_others()

    def scaled_scores(self) -> Term:
        return self._scaled(self._placeholder(PRODUCTS))

    def score_gradient(self) -> Term:
        return self._placeholder(SCORE_GRADIENT)

    def forward(self, wanted: Sequence[str]) -> dict[str, Term]:
        results = {"o": self._output_dims, "stats": self._row_dims}
        results |= {"peak": self._row_dims} if {"logit_max", "score_sum_exp"} & set(wanted) else {}
        found = self._attention({"sink": self._terms["sink"]} if "sink" in self._terms else {}, results)
        if peak := found.get("peak"):
            found["logit_max"] = peak
            found["score_sum_exp"] = (found["stats"] - peak).map(Mode.EXP).where(peak.map(Mode.CMP_NEQ, -inf))
        return found

    def backward(self, wanted: Sequence[str]) -> dict[str, Term]:
        terms = self._terms
        heads = lcm(terms["k"].dims[1], terms["v"].dims[1])  # the primitive needs as many key heads as value heads
        inputs = {"q": self._q, "k": _repeated(terms["k"], heads), "v": _repeated(terms["v"], heads)}
        results = {f"d{name}": term.dims for name, term in inputs.items()}
        inputs |= {name: terms[name] for name in ("o", "do", "stats")}
        if operand := terms.get(OPERAND):
            dims = resized(self._dims, 0, _of_rank_4(operand.dims)[0])
            found = self._attention(inputs | {OPERAND: operand}, {"doperand": dims})
            return {"doperand": _summed_like(found["doperand"].map(Mode.IDENTITY), operand)}
        if "bprop" in terms:
            inputs[GRADIENT] = self._scaled(terms["bprop"])
        if "dbias" in wanted:
            bias = _of_rank_4(self._given("bias", "set_dbias needs set_bias").dims)
            results["dscore"] = resized(self._dims, 0, bias[0])
        found = self._attention(inputs, results)
        found |= {f"d{name}": _merged(found[f"d{name}"], terms[name].dims) for name in "kv"}
        if "dbias" in wanted:
            # The copy keeps the sum over the batch in the compute type.
            found["dbias"] = _summed_like(found["dscore"].map(Mode.IDENTITY), terms["bias"])
        if "dsink" in wanted:
            sink = self._given("sink", "set_dsink_token needs set_sink_token")
            shares = (sink - terms["stats"]).map(Mode.EXP) * delta_of(terms["o"], terms["do"]).map(Mode.NEG)
            is_real = terms["stats"].map(Mode.CMP_NEQ, -inf)
            if "seq_len_q" in terms:
                is_real = is_real.map(
                    Mode.LOGICAL_AND, positions(shares, 2).map(Mode.CMP_LT, by_batch(terms["seq_len_q"]))
                )
            found["dsink"] = _summed_like(shares.where(is_real), sink)
        return found

    def _attention(self, inputs: Mapping[str, Term], results: Mapping[str, Dims]) -> dict[str, Term]:
        terms, dropout = self._terms, self._dropout()
        named = {name: terms[name] for name in _PASSED_ON if name in terms} | dict(inputs) | {SCORE: self._score()}
        factors = [terms[name] for name in _OUTPUT_FACTORS if name in terms and "o" in results]
        if dropout or factors:  # As large as the scores, these products move into attention.
            mask, *scale = dropout or (self._q.lift(1),)
            named[KEEP] = reduce(mul, [*scale, *factors], mask.broadcast(self._dims))
        op = self._primitive(tuple(named), results)
        found = op.named_outputs(self._q.apply(op, *list(named.values())[1:], outputs=len(results)))
        if dropout:
            found["rng_dump"] = dropout[0].broadcast(self._dims)
        return found

    def _primitive(self, ports: tuple[str, ...], results: Mapping[str, Dims]) -> Attention:
        attributes = self._attributes
        low = None if attributes.left_bound is None else 1 - min(attributes.left_bound, MAX_LENGTH)
        high = None if attributes.right_bound is None else min(attributes.right_bound, MAX_LENGTH)
        band = Band(low, high, attributes.diagonal_alignment is DiagonalAlignment_t.BOTTOM_RIGHT)
        return Attention(next(iter(results.values())), self._dims, band, ports, tuple(results.items()))

    def _scaled(self, x: Term) -> Term:
        return reduce(mul, (self._terms[n] for n in ("scale", "descale_q", "descale_k") if n in self._terms), x)

    def _score(self) -> Term:
        score = self._terms["scores"]
        if self._attributes.alibi_mask:
            queries, keys = (score.apply(Iota(self._dims, axis))[0] for axis in (2, 3))
            distance = keys.computed_in(DataType_t.INT32) - queries
            score += score.constant(_alibi_slopes(self._dims[1]).reshape(-1, 1, 1)) * distance
        return score + self._terms["bias"] if "bias" in self._terms else score

    def _dropout(self) -> tuple[Term, Term | float] | None:
        """Dropout's mask of the weights that are kept, and their scale."""
        terms, probability = self._terms, self._attributes.dropout_probability
        if "dropout_mask" in terms:
            return terms["dropout_mask"], terms["dropout_scale"]
        if "seed" not in terms:
            return None
        check_seed(terms["seed"], terms["offset"])
        return terms["seed"].apply(DropoutMask(self._dims, probability), terms["offset"])[0], 1 / (1 - probability)

    def _placeholder(self, kind: str) -> Term:
        return self._q.apply(Placeholder(self._dims, kind))[0]

    def _given(self, name: str, otherwise: str) -> Term:
        if name not in self._terms:
            raise not_set(otherwise)
        return self._terms[name]

    @property
    def _output_dims(self) -> Dims:
        return (*self._q.dims[:3], self._terms["v"].dims[3])

    @property
    def _row_dims(self) -> Dims:
        return (*self._q.dims[:3], 1)

    def _check_matrices(self) -> None:
        for name in filter(self._terms.__contains__, _MATRICES):
            term = self._terms[name]
            if len(term.dims) != 4:
                raise bad_shape(f"{name} is {term.dims}, but must be (batch, heads, length, head size)")
            if 0 in term.dims[1:]:
                raise bad_shape(f"{name} is {term.dims}, but only its batch may be 0")
            if term.value.dtype not in (*FLOATING, DataType_t.NOT_SET):
                raise FrontendError(f"{name} is {term.value.dtype.name}, but must have a floating type")
        q, k = self._q.dims, self._terms["k"].dims
        if q[3] != k[3]:
            raise bad_shape(f"q {q} and k {k} must have the same head size, along their last axis")
        if q[1] > MAX_HEADS:
            raise bad_shape(f"q {q} has {q[1]:,} heads, but the limit is {MAX_HEADS:,}")
        for name in "kv":
            dims = self._terms[name].dims
            if q[1] % dims[1]:
                raise bad_shape(f"the {q[1]} heads of q {q} must be a multiple of the {dims[1]} of {name} {dims}")
            if dims[0] != q[0] and f"{name}_table" not in self._terms:
                raise bad_shape(f"q {q} and {name} {dims} must have the same batch size")

    def _count_keys(self) -> int:
        held, plain = {}, []
        for name in "kv":
            held[name], table = self._terms[name].dims[2], self._terms.get(f"{name}_table")
            if not table:
                plain.append(held[name])
            elif table.dims != (self._q.dims[0], 1, *table.dims[2:3], 1):
                raise bad_shape(f"the {name} table is {table.dims}, but must be ({self._q.dims[0]}, 1, pages, 1)")
            elif not table.dims[2] or not self._terms[name].dims[0]:
                raise bad_shape(f"{name} is {self._terms[name].dims} and its table {table.dims}, which leaves no page")
            else:
                held[name] *= table.dims[2]
        keys = getattr(self._attributes, "paged_max_seq_len_kv", None) or min(plain or held.values())
        if keys > min(held.values()) or any(length != keys for length in plain):
            raise bad_shape(f"k holds {held['k']} keys and v {held['v']} values, but each must have {keys}")
        if keys > MAX_LENGTH or self._q.dims[2] > MAX_LENGTH:
            raise bad_shape(f"there are {self._q.dims[2]:,} queries and {keys:,} keys; the limit is {MAX_LENGTH:,}")
        return keys

    def _check_others(self) -> None:
        terms, batch = self._terms, self._dims[0]
        exact = {"o": self._output_dims, "do": self._output_dims, "stats": self._row_dims}
        within = dict.fromkeys(["scores", "bprop", "bias", "dropout_mask", OPERAND], self._dims)
        within |= {"sink": (*self._dims[:2], 1, 1)} | {name: (1, 1, 1, 1) for name in terms if "scale" in name}
        for name, term in terms.items():
            if term.dims != exact.get(name, term.dims):
                raise bad_shape(f"{name} is {term.dims}, but must be {exact[name]}")
            if name in within and not _broadcasts(term.dims, within[name]):
                raise bad_shape(f"{name} is {term.dims}, but must broadcast to {within[name]}")
            if name.startswith("seq_len") and not (prod(term.dims) == batch and batch in term.dims):
                raise bad_shape(f"{name} is {term.dims}, but must have one length for each of {batch} sequences")
            is_index = name.startswith("seq_len") or name.endswith("_table")
            if is_index and term.value.dtype not in (DataType_t.INT32, DataType_t.INT64, DataType_t.NOT_SET):
                raise FrontendError(f"{name} is {term.value.dtype.name}, but must be INT32 or INT64")
            lengths = "seq_len_kv" if name in ("k", "v") else "seq_len_q"
            if term.value.ragged_offset and name in (*_MATRICES, "stats") and lengths not in terms:
                raise not_set(f"{name} is ragged, so its lengths are needed; call set_{lengths}")
            if term.value.ragged_offset and f"{name}_table" in terms:
                raise FrontendError(f"{name} cannot be both ragged and paged")
        if self._attributes.padding_mask and not {"seq_len_q", "seq_len_kv"} & terms.keys():
            raise not_set("the padding mask has no lengths; call set_seq_len_q and set_seq_len_kv")


def delta_of(o: Term, do: Term) -> Term:
    """What the softmax's gradient subtracts in each row."""
    return (o * do).sum([3])


def positions(like: Term, axis: int) -> Term:
    """The indices along one of the four axes of `like`, as a tensor that broadcasts to it."""
    indices = like.computed_in(DataType_t.INT32).counting(resized((1, 1, 1, 1), axis, like.dims[axis]))
    return indices.computed_in(DataType_t.INT64)


def by_batch(lengths: Term) -> Term:
    return lengths.reshaped((prod(lengths.dims), 1, 1, 1)).computed_in(DataType_t.INT64)


def _repeated(x: Term, heads: int) -> Term:
    batch, own, *matrix = x.dims
    if own == heads:
        return x
    copies = (
        x.computed_in(x.value.dtype).reshaped((batch, own, 1, *matrix)).broadcast((batch, own, heads // own, *matrix))
    )
    return copies.reshaped((batch, heads, *matrix))


def _merged(x: Term, dims: Dims) -> Term:
    """The gradient of `_repeated`."""
    return x if x.dims == dims else x.reshaped((*dims[:2], x.dims[1] // dims[1], *dims[2:])).sum([2]).reshaped(dims)


def _of_rank_4(dims: Dims) -> Dims:
    return broadcast_dims(dims, (1, 1, 1, 1))


def _broadcasts(dims: Dims, to: Dims) -> bool:
    return len(dims) <= 4 and all(size in (1, full) for size, full in zip(_of_rank_4(dims), to, strict=True))


def _summed_like(x: Term, parameter: Term) -> Term:
    return x.sum(axis for axis, dim in enumerate(_of_rank_4(parameter.dims)) if dim == 1).reshaped(parameter.dims)


def _alibi_slopes(heads: int) -> Array:
    """As Press, Smith and Lewis define them: heads past a power of two take every other slope of the next one."""
    whole = 1 << heads.bit_length() - 1
    ranks = np.concatenate([np.arange(whole) + 1, np.arange(heads - whole) + 0.5])
    return np.asarray(2 ** (-8 * ranks / whole))


OPTIONAL = "scale bias seq_len_q seq_len_kv sink seed offset dropout_mask dropout_scale"
register_with_ports(
    "sdpa",
    SDPA_attributes,
    partial(operation, Call),
    f"q k v {OPTIONAL} k_table v_table descale_k descale_v scores",
    "O Stats rng_dump logit_max score_sum_exp scores bprop",
)
register_with_ports(
    "sdpa_backward",
    SDPA_backward_attributes,
    partial(operation, Call),
    f"q k v o do stats {OPTIONAL} scores bprop operand",
    "dQ dK dV rng_dump dbias dsink doperand scores bprop",
)
