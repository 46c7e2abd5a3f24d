"""What sdpa_fp8 and sdpa_fp8_backward mean: attention on the stored numbers, between descales and scales."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf

from frontend.declaration.kinds import register_with_ports
from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import FrontendError
from frontend.ir.dtypes import FP8
from frontend.ir.layout import Dims
from frontend.ops.composite import Term
from frontend.ops.monoid import Monoid

from .api import SDPA_attributes, SDPA_backward_attributes
from .formulas import OPTIONAL, Call, operation
from .primitive import SCALE_DP, SCALE_S, Attention

FORWARD_SCALES = "descale_q descale_k descale_v descale_s scale_s scale_o"
BACKWARD_SCALES = (
    "descale_q descale_k descale_v descale_o descale_do descale_s descale_dp "
    "scale_s scale_dq scale_dk scale_dv scale_dp"
)


class Fp8Call(Call):
    LABEL = "sdpa_fp8"

    def forward(self, wanted: Sequence[str]) -> dict[str, Term]:
        found = super().forward([*wanted, "logit_max"])
        sees_any = found["peak"].map(Mode.CMP_NEQ, -inf)  # which both read, so that one kernel reduces both
        found["amax_s"] = _amax((found["peak"] - found["stats"]).map(Mode.EXP).where(sees_any))
        found["amax_o"] = _amax((found["o_amax"] / self._terms["scale_o"]).where(sees_any))
        return found

    def backward(self, wanted: Sequence[str]) -> dict[str, Term]:
        terms = self._terms
        # In the units of V, dO times O can be subtracted from dO times V.
        self._terms = {**terms, "o": terms["o"] * (terms["descale_o"] / terms["descale_v"])}
        found = super().backward(wanted)
        found |= {name: found[name] * self._unit() for name in ("dbias", "dsink", "doperand") if name in found}
        if "dq" in found:
            for name, left, right in (("dq", "dp", "k"), ("dk", "dp", "q"), ("dv", "s", "do")):
                gradient = found[name] * (terms[f"descale_{left}"] * terms[f"descale_{right}"])
                found[name], found[f"amax_{name}"] = gradient * terms[f"scale_{name}"], _amax(gradient)
            found["amax_dp"] = _amax(found["gradient_amax"] * self._gradient_unit())
        return found

    def _unit(self) -> Term:
        """What turns the primitive's gradient of the scores into the true one."""
        return self._terms["descale_do"] * self._terms["descale_v"]

    def _gradient_unit(self) -> Term:
        """Likewise for the gradient of the products, which are those of the stored Q and K."""
        return self._unit() / (self._terms["descale_q"] * self._terms["descale_k"])

    def _attention(self, inputs: Mapping[str, Term], results: Mapping[str, Dims]) -> dict[str, Term]:
        if "o" in results:
            results = {**results, "o_amax": self._row_dims}
        if "dq" in results:
            results = {**results, "gradient_amax": self._row_dims}
            scale_dp = self._terms["scale_dp"] * self._gradient_unit()
            inputs = {**inputs, SCALE_S: self._terms["scale_s"], SCALE_DP: scale_dp}
        return super()._attention(inputs, results)

    def _primitive(self, ports: tuple[str, ...], results: Mapping[str, Dims]) -> Attention:
        op = super()._primitive(ports, results)
        if "dq" in results:
            return replace(op, weight_type=self._q.value.dtype, gradient_type=self._terms["do"].value.dtype)
        return replace(op, weight_type=self._q.value.dtype) if "o" in results else op

    def _check_matrices(self) -> None:
        super()._check_matrices()
        for name in filter(self._terms.__contains__, ("q", "k", "v", "do")):
            if (dtype := self._terms[name].value.dtype) not in (*FP8, DataType_t.NOT_SET):
                raise FrontendError(f"{name} is {dtype.name}, but must be FP8_E4M3 or FP8_E5M2")


def _amax(x: Term) -> Term:
    return x.map(Mode.ABS).reduce(Monoid.MAX, range(4)).map(Mode.MAX, 0)  # which is 0 for an empty batch


register_with_ports(
    "sdpa_fp8",
    SDPA_attributes,
    partial(operation, Fp8Call),
    f"q k v {FORWARD_SCALES} {OPTIONAL} k_table v_table scores",
    "O Stats Amax_S Amax_O rng_dump logit_max score_sum_exp scores",
)
register_with_ports(
    "sdpa_fp8_backward",
    SDPA_backward_attributes,
    partial(operation, Fp8Call),
    f"q k v o do stats {BACKWARD_SCALES} {OPTIONAL} scores bprop operand",
    "dQ dK dV Amax_dQ Amax_dK Amax_dV Amax_dP rng_dump dbias dsink doperand scores bprop",
)
