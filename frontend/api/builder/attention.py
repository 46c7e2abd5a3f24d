"""Scaled dot-product attention. Tensors are (batch, heads, length, head size), with any strides."""

from collections.abc import Mapping, Sequence

from frontend.declaration.attributes import Ports
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.ops.attention import formulas  # noqa: F401  # registers the kinds
from frontend.ops.attention.api import AttentionAttributes, ScoreMod, SDPA_attributes, SDPA_backward_attributes

from .core import Core, MaybeTensor, or_default


class AttentionMethods(Core):
    def sdpa(
        self, q: Tensor, k: Tensor, v: Tensor, attributes: SDPA_attributes | None = None
    ) -> tuple[Tensor, MaybeTensor]:
        """Returns the output and the statistics, which are None unless they were asked for."""
        attributes = or_default(attributes, SDPA_attributes, "sdpa")
        nodes = _Nodes(self, "sdpa", attributes, {"q": q, "k": k, "v": v})
        nodes.add_modified("scores", attributes.score_mod)
        o, *rest = nodes.add(["O", "Stats"][: 1 + attributes.generate_stats], attributes._outputs())
        return o, rest[0] if attributes.generate_stats else None

    def sdpa_backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        o: Tensor,
        do: Tensor,
        stats: Tensor,
        attributes: SDPA_backward_attributes | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Takes sdpa's inputs, its output, that output's gradient and its statistics. Returns dq, dk and dv."""
        attributes = or_default(attributes, SDPA_backward_attributes, "sdpa_backward")
        nodes = _Nodes(self, "sdpa_backward", attributes, {"q": q, "k": k, "v": v, "o": o, "do": do, "stats": stats})
        nodes.add_modified("scores", attributes.score_mod)
        for operand, gradient in attributes.operand_gradients:
            nodes.add([], {"doperand": gradient}, operand=operand)
        if attributes.score_mod_bprop:
            nodes.add_modified("bprop", attributes.score_mod_bprop)
        dq, dk, dv, *_ = nodes.add(["dQ", "dK", "dV"], attributes._outputs())
        return dq, dk, dv


class _Nodes:
    """Declares the nodes of one call of attention."""

    def __init__(self, graph: Core, kind: str, attributes: AttentionAttributes, matrices: Mapping[str, Tensor]) -> None:
        self._graph, self.declaration, self._kind = graph, graph.declaration, kind
        self._attributes = attributes.model_copy().set_name(attributes.name or f"{kind}_{len(self.declaration.nodes)}")
        given = {name: self.declaration.operand(x) for name, x in attributes._operands().items() if x is not None}
        self._inputs = {**matrices, **given}

    def add_modified(self, name: str, modify: ScoreMod | None) -> None:
        (matrix,) = self.add([name], {})
        self._inputs[name] = modify(self._graph, matrix) if modify else matrix
        self.declaration.check_own(self._inputs[name], f"what the score_mod of {self._attributes.name!r} returned")

    def add(self, new: Sequence[str], declared: Mapping[str, Tensor | None], **more: Tensor) -> tuple[Tensor, ...]:
        given = {name: tensor for name, tensor in declared.items() if tensor is not None}
        inputs = self._inputs | more
        ports = Ports(tuple(inputs), (*new, *given))
        return self.declaration.add_node(self._kind, self._attributes, [*inputs.values()], ports, given)
