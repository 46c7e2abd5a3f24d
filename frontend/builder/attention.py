"""Scaled dot-product attention. Tensors are (batch, heads, length, head size), with any strides."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from ..declaration import expect
from ..ir import Typing
from ..ops.composite import Term
from ..ops.sdpa import AttentionAttributes, ScoreMod, SDPA_attributes, SDPA_backward_attributes
from ..ops.sdpa_formulas import Call, operation
from ..tensor import Tensor_attributes as Tensor
from .core import Core

_Formula = Callable[[Call], Sequence[Term]]


class AttentionMethods(Core):
    def sdpa(self, q: Tensor, k: Tensor, v: Tensor, attributes: SDPA_attributes) -> tuple[Tensor, Tensor | None]:
        """Returns the output and the statistics, which are None unless they were asked for."""
        expect(attributes, SDPA_attributes, "sdpa")
        nodes = _Nodes(self, "sdpa", attributes, {"q": q, "k": k, "v": v})
        nodes.add_modified("scores", Call.scaled_scores, attributes.score_mod)
        ports = {"o": "O", "stats": "Stats" if attributes.generate_stats else None, "rng_dump": attributes.rng_dump}
        found = nodes.add_last(Call.forward, ports)
        return found["o"], found.get("stats")

    def sdpa_backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        o: Tensor,
        do: Tensor,
        stats: Tensor,
        attributes: SDPA_backward_attributes,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Takes sdpa's inputs, its output, that output's gradient and its statistics. Returns dq, dk and dv."""
        expect(attributes, SDPA_backward_attributes, "sdpa_backward")
        nodes = _Nodes(self, "sdpa_backward", attributes, {"q": q, "k": k, "v": v, "o": o, "do": do, "stats": stats})
        nodes.add_modified("scores", Call.scaled_scores, attributes.score_mod)
        if attributes.score_mod_bprop:
            nodes.add_modified("bprop", Call.score_gradient, attributes.score_mod_bprop)
        given = {"dbias": attributes.dbias, "dsink": attributes.dsink_token, "rng_dump": attributes.rng_dump}
        found = nodes.add_last(Call.backward, {"dq": "dQ", "dk": "dK", "dv": "dV", **given})
        return found["dq"], found["dk"], found["dv"]


class _Nodes:
    """One call is several nodes, so that the nodes of a score_mod can lie between them."""

    def __init__(self, graph: Core, kind: str, attributes: AttentionAttributes, matrices: Mapping[str, Tensor]) -> None:
        self._graph, self._declared, self._kind = graph, graph._declared, kind
        self._attributes = attributes.model_copy().set_name(attributes.name or f"{kind}_{len(self._declared.nodes)}")
        given = {name: self._declared.operand(x) for name, x in attributes._operands().items() if x is not None}
        self._inputs = {**matrices, **given}

    def add_modified(self, name: str, formula: _Formula, modify: ScoreMod | None) -> None:
        (matrix,) = self._add(formula, [name], Typing(is_unstored=True, unrounded=(0,)))
        self._inputs[name] = modify(self._graph, matrix) if modify else matrix
        self._declared.check_own(self._inputs[name], f"what the score_mod of {self._attributes.name!r} returned")

    def add_last(
        self, formula: Callable[[Call, Sequence[str]], Sequence[Term]], ports: Mapping[str, str | Tensor | None]
    ) -> dict[str, Tensor]:
        wanted = {name: port for name, port in ports.items() if port is not None}
        rules = Typing(unrounded=tuple(number for number, name in enumerate(wanted) if name == "stats"))
        outputs = self._add(lambda call: formula(call, [*wanted]), [*wanted.values()], rules)
        return dict(zip(wanted, outputs, strict=True))

    def _add(self, formula: _Formula, ports: Sequence[str | Tensor], rules: Typing) -> tuple[Tensor, ...]:
        rule = partial(operation, label=self._kind, names=[*self._inputs], formula=formula, rules=rules)
        return self._declared.add_node(self._kind, self._attributes, [*self._inputs.values()], ports, rule)
