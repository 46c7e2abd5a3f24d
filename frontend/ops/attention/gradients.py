"""The gradient rule of sdpa: the nodes of sdpa_backward, around a copy of those that the score_mod declared."""

from collections.abc import Mapping

from frontend.declaration.backward import SECOND_ORDER, Backward, Gradients, gradient_of, no_gradient
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import GraphNotSupportedError


@gradient_of("sdpa")
def _gradient(node: Backward, *gradients: Tensor | None) -> Gradients:
    given = node.named_inputs
    known = {port: each for port, each in zip(node.declared.ports.outputs, gradients, strict=True) if each is not None}
    known.pop("rng_dump", None)
    if others := known.keys() - {"O", "Stats"}:
        raise GraphNotSupportedError(f"its {min(others)} has no gradient; only its output and its statistics have one")
    if "k_table" in given or "v_table" in given:
        raise GraphNotSupportedError("it has no gradient, as only the forward pass takes pages")
    if "descale_k" in given or "descale_v" in given:
        raise GraphNotSupportedError("it has no gradient, as only the forward pass takes descales")
    for name in ("dropout_mask", "dropout_scale"):
        if given.get(name) in node.wanted:
            raise GraphNotSupportedError(f"its {name} has no gradient")

    o, dtype = node.outputs[0], node.gradient_type(node.outputs[0])
    given["stats"] = node.saved("Stats", node.arithmetic, generate_stats=True)
    if (do := known.get("O")) is not None:
        yield from _backward(node, given | {"o": node.cast(o, dtype), "do": do})
    if (dstats := known.get("Stats")) is not None:
        # A score's gradient is its weight times (do . v - do . o). These operands make that factor `dstats`.
        operands = {"v": node.zeros_like(given["v"]), "do": node.full(o.shape, 1.0, dtype)}
        yield from _backward(node, given | operands | {"o": node.full(o.shape, dstats / -o.shape[3], dtype)})


def _backward(node: Backward, given: Mapping[str, Tensor]) -> Gradients:
    # An operand's gradient covers all paths from it to the scores. So each gets a copy, which has no others.
    operands: dict[Tensor, Tensor] = {}

    def operand(x: Tensor) -> Tensor:
        return node.map(Mode.IDENTITY, x).set_data_type(node.types[x]) if x in node.wanted else x

    def shared(x: Tensor) -> Tensor:
        return operands[x] if x in operands else operands.setdefault(x, operand(x))

    name = f"{node.declared.name}::backward_{len(node.graph.nodes)}"  # which all the nodes of one call share
    inputs = {port: x for port, x in given.items() if port != "scores"} | {"scale": shared(given["scale"])}
    first, steps = _score_mod(node)
    copies = {first: node.add_several("sdpa_backward", inputs, ["scores"], name=name)[0]}
    for index in steps:
        step = node.graph.nodes[index]
        attributes = step.attributes.model_copy(update={"name": "", "compute_data_type": node.computes[index]})
        read = [copies[x] if x in copies else shared(x) for x in step.inputs]
        (copy,) = node.graph.add_node(step.kind, attributes, read, step.ports)
        copies[step.outputs[0]] = copy.set_data_type(node.types[step.outputs[0]])
    if inside := [x.name for x in copies if x in node.asked]:
        raise GraphNotSupportedError(f"{inside[0]!r} exists only inside it, and so has no gradient")
    inputs["scores"] = copies[scores] if (scores := given["scores"]) in copies else shared(scores)

    extras = [port for port in ("bias", "sink") if given.get(port) in node.wanted]
    found = node.add_several("sdpa_backward", inputs, ["dQ", "dK", "dV", *(f"d{port}" for port in extras)], name=name)
    yield from zip((given[port] for port in ("q", "k", "v", *extras)), found, strict=True)
    for x, copy in operands.items():
        if x in node.wanted:
            yield x, node.add_several("sdpa_backward", inputs | {"operand": copy}, ["doperand"], name=name)[0]


def _score_mod(node: Backward) -> tuple[Tensor, list[int]]:
    """The scaled scores, and the indices of the pointwise nodes that lead from them to the modified ones."""
    nodes, start = node.graph.nodes, node.index - 1
    while start >= 0 and (nodes[start].name, nodes[start].ports.outputs) != (node.declared.name, ("scores",)):
        start -= 1
    if start < 0:
        raise GraphNotSupportedError("it has no gradient, as no node of its name gives its scores")
    reached, needed, steps = set(nodes[start].outputs), {node.named_inputs["scores"]}, []
    for each in nodes[start + 1 : node.index]:
        if each.kind in ("pointwise", "broadcast") and not reached.isdisjoint(each.inputs):
            reached.update(each.outputs)
    for index in range(node.index - 1, start, -1):
        if (y := nodes[index].outputs[0]) in reached and y in needed:
            needed.update(nodes[index].inputs)
            steps.append(index)
    return nodes[start].outputs[0], steps[::-1]


no_gradient("sdpa_backward", "sdpa_fp8_backward", reason=SECOND_ORDER)
no_gradient("sdpa_fp8", reason="its gradients need scales of their own; declare them with sdpa_fp8_backward")
