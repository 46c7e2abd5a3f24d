"""Adds nodes to a graph of AOTAutograd, with the metadata that its partitioner needs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import getitem
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

Add = Callable[..., fx.Node]  # takes an operator and its arguments
CASTS = (torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default)
ALIASES = (getitem, torch.ops.aten.detach.default, torch.ops.aten.alias.default)  # between a result and its saved form
_OF_THE_VALUE = ("val", "tensor_meta", "desc", "unbacked_bindings")  # the metadata that a new node must not inherit


@contextmanager
def adding_after(node: fx.Node) -> Iterator[Add]:
    """New nodes follow this one and its results, and belong to its pass. Its first argument must be plain."""

    def add(operator: Any, *arguments: Any, **keywords: Any) -> fx.Node:
        new = node.graph.call_function(operator, arguments, keywords)
        new.meta = {key: value for key, value in node.meta.items() if key not in _OF_THE_VALUE}
        new.meta["val"] = operator(*fx.map_arg(arguments, value_of), **keywords)
        return new

    last = max([node, *(user for user in node.users if user.target is getitem)])
    with node.graph.inserting_before(last.next), value_of(node.args[0]).fake_mode, enable_python_dispatcher():
        yield add


def replace(old: fx.Node, new: fx.Node) -> None:
    """Does nothing if the layouts differ, as the views that follow rely on the old one."""
    a, b = value_of(old), value_of(new)
    if (a.dtype, a.dim()) == (b.dtype, b.dim()) and all(
        statically_known_true(size == 1) or statically_known_true(step == other)
        for size, step, other in zip(a.shape, a.stride(), b.stride(), strict=True)
    ):
        old.replace_all_uses_with(new)


def picked(node: fx.Node) -> dict[int, fx.Node]:
    """The nodes that pick an operator's results, by their numbers."""
    return {user.args[1]: user for user in node.users}


def is_plain(node: fx.Node) -> bool:
    """Whether it gives a strided tensor that is known to have elements."""
    value = node.meta.get("val")
    return isinstance(value, FakeTensor) and value.layout == torch.strided and statically_known_true(value.numel() > 0)


def is_backward(node: fx.Node) -> bool:
    return bool(node.meta.get("partitioner_tag") == "is_backward")


def is_same_shape(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dim() == b.dim() and all(statically_known_true(m == n) for m, n in zip(a.shape, b.shape, strict=True))


def value_of(node: fx.Node) -> Any:
    return node.meta["val"]
