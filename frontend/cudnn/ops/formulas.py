"""Turns a function that declares a graph into one of PyTorch tensors, with a graph for each set of types and widths."""

from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import Any

import torch

import frontend as fe
from frontend.cudnn.errors import translated
from frontend.errors import bad_buffer, bad_shape
from frontend.ir.layout import packed
from frontend.torch import function

Tensor = fe.Tensor_attributes
Formula = Callable[..., Any]  # takes a graph, its inputs and settings by name, and returns its outputs
_Inputs = tuple[tuple[str, tuple[int | str, ...], torch.dtype], ...]  # each one's name, sizes and type
_Settings = tuple[tuple[str, Hashable], ...]


def differentiable(**axes: str) -> Callable[[Formula], Callable[..., Any]]:
    """`axes` names each input's axes. One graph serves all sizes of those in capitals. The rest are settings.

    The function made takes everything by name, and None for an optional input. Its results have the first input's type.
    """

    def decorate(formula: Formula) -> Callable[..., Any]:
        @cache  # compiled code refers to these functions, so none is ever dropped
        def function_for(inputs: _Inputs, settings: _Settings) -> Callable[..., Any]:
            graph = fe.Graph()
            results = formula(graph, **declared(graph, inputs), **dict(settings))
            for result in results if isinstance(results, tuple) else [results]:
                result.set_output(True).set_data_type(inputs[0][2])
                result.set_stride(packed(result.shape))
            return function(graph)

        @translated
        def call(**given: Any) -> Any:
            tensors = {name: x for name in axes if (x := given.pop(name, None)) is not None}
            settings = tuple((name, float(x) if isinstance(x, torch.SymFloat) else x) for name, x in given.items())
            return function_for(described(axes, tensors), settings)(**tensors)

        opaque: Callable[..., Any] = torch.compiler.allow_in_graph(call)  # Dynamo cannot trace the declaring
        return opaque

    return decorate


def described(axes: Mapping[str, str], tensors: Mapping[str, torch.Tensor]) -> _Inputs:
    """What a graph depends on, once the tensors are checked against their axes."""
    found, sizes = [], dict[str, int]()
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor):
            raise bad_buffer(f"{name} must be a PyTorch tensor, not {type(x).__name__}")
        names = axes[name].split()
        if x.dim() != len(names) or any(sizes.setdefault(a, n) != n for a, n in zip(names, x.shape, strict=True)):
            wanted = ", ".join(f"{a.lower()}={sizes[a]}" if a in sizes else a.lower() for a in names)
            raise bad_shape(f"{name} is {tuple(x.shape)}, but must be ({wanted})")
        found.append((name, tuple(a.lower() if a.isupper() else int(sizes[a]) for a in names), x.dtype))
    return tuple(found)


def declared(graph: fe.Graph, inputs: _Inputs) -> dict[str, Tensor]:
    return {
        name: graph.tensor(
            Tensor(name=name, dim=tuple(fe.Dim(n) if isinstance(n, str) else n for n in sizes), data_type=dtype)
        )
        for name, sizes, dtype in inputs
    }
