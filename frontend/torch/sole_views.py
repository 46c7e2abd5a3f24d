"""Makes a view of one of our results without PyTorch's operators, if PyTorch sees that result in no other way.

A forward pass saves hundreds of such views, and autograd detaches each again. A plain tensor on the same memory spares
the host both. It has its own version counter, which is safe only as no other tensor can change it.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import fx

from frontend.ir.layout import Dims
from frontend.ir.size_text import evaluator

from .support import is_view
from .symbols import has_meta, meta_of

_guards: Any = torch._C._dynamo.guards


def shorten_sole_views(results: Iterable[fx.Node], runs: Collection[fx.Node], point: Sequence[fx.Node]) -> None:
    """The `runs` give these new tensors, and may also read them. `point` has the named sizes."""
    names = [str(node.target) for node in point]

    @cache
    def viewer(shape: Dims, strides: Dims) -> Callable[..., Any]:
        layout = evaluator([shape, strides], names)

        def sole_view(x: torch.Tensor, *sizes: int) -> Any:
            return _guards._reinterpret_tensor(x, *layout(*sizes))

        return sole_view

    for result in filter(_starts_storage, results):
        chain = [result]
        while len(readers := [user for user in chain[-1].users if user not in runs]) == 1:
            if not (is_view(readers[0]) and _starts_storage(readers[0])):
                break
            chain += readers
        if len(chain) > 1:
            last = chain[-1]
            last.target, last.args, last.kwargs = viewer(*meta_of(last)[:2]), (result, *point), {}
            for node in chain[-2:0:-1]:
                node.graph.erase_node(node)


def _starts_storage(node: fx.Node) -> bool:
    return has_meta(node) and meta_of(node).starts_storage
