"""Cuts a declaration with gradients into two, for a caller that runs the backward pass later than the forward one."""

from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Any

from frontend.ir.dtypes import TYPES
from frontend.ir.layout import Dims
from frontend.ir.sizes import typical

from .declaration import Declaration
from .declared_graph import nodes_leading_to
from .gradients import VIEWS
from .tensor import Tensor_attributes as Tensor


def worth_saving(graph: Declaration, count: int, outputs: Collection[Tensor], targets: Sequence[Tensor]) -> set[Tensor]:
    """The tensors that the later nodes need of the first `count`, to compute the targets. Outputs exist in any case.

    Views are made again, and so are pointwise results, unless they are smaller than what that would take.
    """
    values, needs = graph.lowered().values, dict[Tensor, frozenset[Tensor]]()

    def added_bytes(tensors: Collection[Tensor]) -> int:
        new = (values[x] for x in tensors if graph.is_produced(x) and x not in outputs)
        return sum(typical(prod(value.dims)) * TYPES[value.dtype].size for value in new)

    for node, op in zip(graph.nodes[:count], graph.operations(), strict=False):
        sources = frozenset[Tensor]().union(*(needs.get(x, [x]) for x in node.inputs))
        is_cheap = op.is_elementwise or node.kind == "rng"
        for y in node.outputs:
            is_free = node.kind in VIEWS or op.typing.is_unstored
            if y not in outputs and (is_free or (is_cheap and added_bytes(sources) <= added_bytes([y]))):
                needs[y] = sources
    later = nodes_leading_to(graph.nodes[count:], targets)
    read = {x for node in later for x in node.inputs} - {y for node in later for y in node.outputs}
    return {each for x in read for each in needs.get(x, [x])} - graph.constants.keys() - graph.named_numbers.keys()


def extracted(
    graph: Declaration, inputs: Mapping[Tensor, Dims], outputs: Mapping[Tensor, Dims]
) -> tuple[Declaration, dict[Tensor, Tensor]]:
    """The part that computes some tensors from others, each with the strides given. Also maps tensors to the part's."""
    part, values = Declaration(), graph.lowered().values
    part.attributes = graph.attributes.model_copy(update={"is_dynamic_shape_enabled": False})

    def copy(x: Tensor, **changes: object) -> Tensor:
        fields: dict[str, Any] = vars(x) | {"uid": None, "data_type": values[x].dtype, "is_virtual": False} | changes
        return part.add_tensor(Tensor(**fields))

    own = {x: copy(x, dim=values[x].dims, stride=strides) for x, strides in inputs.items()}
    for node in nodes_leading_to(graph.nodes, outputs, inputs):
        for x in node.inputs:
            if x not in own:
                own[x] = copy(x)
                if x in graph.named_numbers:
                    part.named_numbers[own[x]] = graph.named_numbers[x]
                else:
                    part.constants[own[x]] = graph.constants[x]
                    part.numbers.update([own[x]] if x in graph.numbers else [])
        made = {y: copy(y, is_virtual=True) for y in node.outputs}
        part.add_copy(node, {x: own[x] for x in node.inputs} | made)
        own |= {y: new for y, new in made.items() if y not in inputs}
    for y, strides in outputs.items():
        own[y].set_output(True).set_dim(values[y].dims).set_stride(strides)
    return part, own
