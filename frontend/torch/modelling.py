"""Models the time that some nodes of AOTAutograd's graph take on a GPU, at the sizes of the call that is traced."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from operator import getitem
from typing import Any

import torch
from torch import fx

from frontend.errors import GraphNotSupportedError
from frontend.ops.attention.primitive import Attention

from .editing import value_of
from .planning import handle_for
from .settings import Settings
from .support import refusal
from .symbols import TensorMeta
from .translation import Translation

# Tensors on the CPU are modelled on this GPU, as `explain` traces those to plan for it.
DEFAULT_GPU = "sm_90"
MAX_REMEMBERED = 64
_Row = tuple[Any, Any, TensorMeta | None]  # an operator or None for an input, its arguments, and its result


@dataclass(frozen=True)
class _Reference:
    """Stands for an earlier row among a row's arguments."""

    row: int


def microseconds(results: Sequence[fx.Node], given: Collection[fx.Node]) -> float:
    """The time to compute the results from the given nodes. It is infinite if we cannot, or if attention is unfused."""
    numbers, rows = dict[fx.Node, int](), list[_Row]()

    def described(node: fx.Node) -> Any:
        if not isinstance(value := value_of(node), torch.Tensor | list | tuple):
            return _example(value)
        if node not in numbers:
            is_input = node in given or node.op != "call_function"
            arguments = None if is_input else fx.map_arg((node.args, node.kwargs), described)
            rows.append((None if is_input else node.target, arguments, _meta(value)))
            numbers[node] = len(rows) - 1
        return _Reference(numbers[node])

    device = value_of(results[0]).device
    try:
        outputs = tuple(map(described, results))
        gpu = str(device) if device.type == "cuda" else DEFAULT_GPU
        return _modelled(tuple(rows), outputs, gpu, Settings.current(False))
    except Exception:  # the caller keeps what it has, whatever fails to translate or plan
        return inf


@lru_cache(MAX_REMEMBERED)  # so that equal layers are modelled once
def _modelled(rows: Sequence[_Row], outputs: Sequence[_Reference], gpu: str, settings: Settings) -> float:
    graph, nodes = fx.Graph(), list[fx.Node]()

    def resolved(given: Any) -> Any:
        return fx.node.map_aggregate(given, lambda x: nodes[x.row] if isinstance(x, _Reference) else x)

    for target, arguments, meta in rows:
        nodes.append(graph.call_function(target, *resolved(arguments)) if target else graph.placeholder("x"))
        nodes[-1].meta = {"tensor": meta} if meta else {}
    run = [node for node in nodes if node.op != "placeholder"]
    if any(refusal(node, set()) for node in run if node.target is not getitem):
        return inf
    declared = Translation(run, resolved(outputs), (), settings).graph
    picks = declared.build_operation_graph(handle_for(gpu)).compilation.plan().picks
    if any(pick.group.is_anchored_by(Attention) and pick.candidate.engines[0] == "direct" for pick in picks):
        return inf
    return sum(pick.candidate.microseconds for pick in picks)


def _meta(value: Any) -> TensorMeta | None:
    if not torch.is_tensor(value):
        return None
    return TensorMeta(
        tuple(map(_example, value.shape)), tuple(map(_example, value.stride())), value.dtype, value.device
    )


def _example(number: Any) -> Any:
    if (hint := number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat) else number) is None:
        raise GraphNotSupportedError("a size depends on data")
    return hint
