"""Scaled dot-product attention. Tensors are (batch, heads, length, head size), with any strides."""

from collections.abc import Mapping, Sequence

from frontend.declaration.attributes import Ports
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.errors import FrontendError
from frontend.ops.attention.api import AttentionAttributes, ScoreMod, SDPA_attributes, SDPA_backward_attributes
from frontend.ops.attention.fp8 import BACKWARD_SCALES, FORWARD_SCALES

from .core import Core, MaybeTensor, or_default


class AttentionMethods(Core):
    def sdpa(
        self, q: Tensor, k: Tensor, v: Tensor, attributes: SDPA_attributes | None = None
    ) -> tuple[Tensor, MaybeTensor]:
        """Returns the output and the statistics, which are None unless they were asked for."""
        attributes = or_default(attributes, SDPA_attributes, "sdpa")
        found = _forward(self, "sdpa", attributes, {"q": q, "k": k, "v": v})
        return found["O"], found.get("Stats")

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
        inputs = {"q": q, "k": k, "v": v, "o": o, "do": do, "stats": stats}
        dq, dk, dv = _backward(self, "sdpa_backward", attributes, inputs)
        return dq, dk, dv

    def sdpa_fp8(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        descale_q: Tensor | float,
        descale_k: Tensor | float,
        descale_v: Tensor | float,
        descale_s: Tensor | float = 1.0,
        scale_s: Tensor | float = 1.0,
        scale_o: Tensor | float = 1.0,
        attributes: SDPA_attributes | None = None,
    ) -> tuple[Tensor, MaybeTensor, Tensor, Tensor]:
        """As sdpa, on FP8. Returns the output times scale_o, the statistics, and the amax of weights and of output."""
        attributes = or_default(attributes, SDPA_attributes, "sdpa_fp8")
        if attributes.descale_k is not None or attributes.descale_v is not None:
            raise FrontendError(
                "sdpa_fp8 takes its descales as arguments; set_descale_k and set_descale_v are for sdpa"
            )
        scales = descale_q, descale_k, descale_v, descale_s, scale_s, scale_o
        inputs = {"q": q, "k": k, "v": v} | self._scales(FORWARD_SCALES, scales)
        found = _forward(self, "sdpa_fp8", attributes, inputs, "Amax_S", "Amax_O")
        return found["O"], found.get("Stats"), found["Amax_S"], found["Amax_O"]

    def sdpa_fp8_backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        o: Tensor,
        do: Tensor,
        stats: Tensor,
        descale_q: Tensor | float,
        descale_k: Tensor | float,
        descale_v: Tensor | float,
        descale_o: Tensor | float,
        descale_do: Tensor | float,
        descale_s: Tensor | float,
        descale_dp: Tensor | float,
        scale_s: Tensor | float,
        scale_dq: Tensor | float,
        scale_dk: Tensor | float,
        scale_dv: Tensor | float,
        scale_dp: Tensor | float,
        attributes: SDPA_backward_attributes | None = None,
    ) -> tuple[Tensor, ...]:
        """As sdpa_backward, on FP8. Returns dq, dk and dv times their scales, then the amax of dq, dk, dv and dp."""
        attributes = or_default(attributes, SDPA_backward_attributes, "sdpa_fp8_backward")
        descales = descale_q, descale_k, descale_v, descale_o, descale_do, descale_s, descale_dp
        inputs = {"q": q, "k": k, "v": v, "o": o, "do": do, "stats": stats}
        inputs |= self._scales(BACKWARD_SCALES, (*descales, scale_s, scale_dq, scale_dk, scale_dv, scale_dp))
        return _backward(self, "sdpa_fp8_backward", attributes, inputs, "Amax_dQ", "Amax_dK", "Amax_dV", "Amax_dP")

    def _scales(self, ports: str, scales: Sequence[Tensor | float]) -> dict[str, Tensor]:
        return dict(zip(ports.split(), map(self.declaration.operand, scales), strict=True))


def _forward(
    graph: Core, kind: str, attributes: SDPA_attributes, inputs: Mapping[str, Tensor], *more: str
) -> dict[str, Tensor]:
    nodes, ports = _Nodes(graph, kind, attributes, inputs), ["O", *["Stats"] * attributes.generate_stats, *more]
    nodes.add_modified("scores", attributes.score_mod)
    return dict(zip(ports, nodes.add(ports, attributes._outputs()), strict=False))


def _backward(
    graph: Core, kind: str, attributes: SDPA_backward_attributes, inputs: Mapping[str, Tensor], *more: str
) -> tuple[Tensor, ...]:
    nodes, ports = _Nodes(graph, kind, attributes, inputs), ["dQ", "dK", "dV", *more]
    nodes.add_modified("scores", attributes.score_mod)
    for operand, gradient in attributes.operand_gradients:
        nodes.add([], {"doperand": gradient}, operand=operand)
    if attributes.score_mod_bprop:
        nodes.add_modified("bprop", attributes.score_mod_bprop)
    return nodes.add(ports, attributes._outputs())[: len(ports)]


class _Nodes:
    """Declares the nodes of one call of attention."""

    def __init__(self, graph: Core, kind: str, attributes: AttentionAttributes, inputs: Mapping[str, Tensor]) -> None:
        self._graph, self.declaration, self._kind = graph, graph.declaration, kind
        self._attributes = attributes.model_copy().set_name(attributes.name or f"{kind}_{len(self.declaration.nodes)}")
        given = {name: self.declaration.operand(x) for name, x in attributes._operands().items() if x is not None}
        self._inputs = {**inputs, **given}

    def add_modified(self, name: str, modify: ScoreMod | None) -> None:
        (matrix,) = self.add([name], {})
        self._inputs[name] = modify(self._graph, matrix) if modify else matrix
        self.declaration.check_own(self._inputs[name], f"what the score_mod of {self._attributes.name!r} returned")

    def add(self, new: Sequence[str], declared: Mapping[str, Tensor | None], **more: Tensor) -> tuple[Tensor, ...]:
        given = {name: tensor for name, tensor in declared.items() if tensor is not None}
        inputs = self._inputs | more
        ports = Ports(tuple(inputs), (*new, *given))
        return self.declaration.add_node(self._kind, self._attributes, [*inputs.values()], ports, given)
