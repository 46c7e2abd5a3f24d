"""Spares a backward pass the zeros that autograd makes for an unused output, such as logits beside a loss.

Autograd is told to pass None in their place. The backward pass is then planned with a constant 0 for that tangent.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.schemas import PlainTensorMeta
from torch._guards import TracingContext
from torch.autograd.function import BackwardCFunction

from frontend.ir.layout import packed, same_strides
from frontend.runtime.dispatch import Point

from .symbols import SymbolicGraph, meta_of

MIN_BYTES = 2**22  # smaller zeros cost too little to repay another plan
_TANGENT = re.compile(r"tangents_\d+")
_made = ContextVar[list["Tangents"]]("made")


class Tangents:
    """Those among the arguments of one of AOTAutograd's graphs. Only a backward pass has any."""

    def __init__(self, graph: fx.Graph, symbolic: SymbolicGraph) -> None:
        arguments = enumerate(graph.find_nodes(op="placeholder"))
        self._names = {position: node.name for position, node in arguments if _TANGENT.fullmatch(node.name)}
        self._symbolic = symbolic
        _made.get([]).append(self)

    @property
    def may_be_missing(self) -> bool:
        """Whether there are several, and zeros can be made for each from the other arguments."""
        return len(self._names) > 1 and all(self._symbolic.is_implied(*each) for each in self._names.items())

    def missing(self, arguments: list[Any], point: Point) -> tuple[int, ...]:
        """The positions of the large tangents that are None. The small ones get their zeros."""
        for position, name in self._names.items():
            if arguments[position] is None:
                x = self._symbolic.meta_at(name, point)
                if x.size * x.dtype.itemsize < MIN_BYTES or not same_strides(x.shape, x.strides, packed(x.shape)):
                    arguments[position] = self._zeros(name, point)
        return tuple(position for position in self._names if arguments[position] is None)

    def filled(self, arguments: list[Any]) -> list[Any]:
        """With zeros for all that are None, as PyTorch's own operators need."""
        for position, name in self._names.items():
            if arguments[position] is None:
                arguments[position] = self._zeros(name, self._symbolic.point_of(arguments))
        return arguments

    def _zeros(self, name: str, point: Point) -> torch.Tensor:
        x = self._symbolic.meta_at(name, point)
        return torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=x.device).zero_()


def with_zeros(graph: fx.Graph, positions: Sequence[int]) -> fx.Graph:
    """Makes a graph of `with_sizes` ignore these arguments, and take constant zeros instead."""
    placeholders = graph.find_nodes(op="placeholder")
    for tangent in map(placeholders.__getitem__, positions):
        x = meta_of(tangent)
        with graph.inserting_after(placeholders[-1]):
            zeros = graph.call_function(
                torch.ops.aten.full.default, ([*x.shape], 0), dict(dtype=x.dtype, device=x.device)
            )
        zeros.meta = dict(tangent.meta)
        tangent.replace_all_uses_with(zeros)
    return graph


def sparing_zeros(compile_passes: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """Compiles, and gives a function whose backward pass gets None for a missing tangent, if it can take that."""
    with _collected() as passes:
        compiled = compile_passes()
    metas = getattr(getattr(TracingContext.try_get(), "fw_metadata", None), "subclass_tangent_meta", None)
    if not (metas and all(type(x) is PlainTensorMeta for x in metas) and any(x.may_be_missing for x in passes)):
        return compiled

    def run(*arguments: Any) -> Any:
        first = torch.autograd._get_sequence_nr()
        results = compiled(*arguments)
        # An output may also be an input, whose node is older and belongs to someone else.
        nodes = (getattr(result, "grad_fn", None) for result in results)
        if node := next((n for n in nodes if isinstance(n, BackwardCFunction) and n._sequence_nr() >= first), None):
            node.register_prehook(_pass_none)
        return results

    return run


@contextmanager
def _collected() -> Iterator[list[Tangents]]:
    token = _made.set(passes := list[Tangents]())
    try:
        yield passes
    finally:
        _made.reset(token)


def _pass_none(_: Any) -> None:
    """It waits until the node runs, as compiled autograd traces the backward pass instead, and needs the zeros."""
    if not torch.compiler.is_compiling() and isinstance(node := torch._C._current_autograd_node(), BackwardCFunction):
        node.set_materialize_grads(False)
