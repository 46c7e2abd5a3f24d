"""Runs the translation of one operator as a graph of its own.

Our operators that draw random numbers run so when PyTorch has to execute them, as inside `torch.cond` or after a graph
failed to build. No formula in PyTorch would give the mask that the other pass gets from our kernels.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

import torch

from frontend.api.graph import Graph
from frontend.api.handle import create_handle
from frontend.errors import FrontendError
from frontend.importing.model_tensor import Scope
from frontend.importing.operators import call
from frontend.importing.repeats import Repeats
from frontend.ir.dtypes import from_library
from frontend.ir.layout import Dims, packed

from .pointwise import numpy_type

MAX_GRAPHS = 64


class _Input(NamedTuple):
    shape: Dims
    dtype: torch.dtype


def run_alone(translation: Callable[..., Any], *arguments: Any) -> list[torch.Tensor]:
    """The results, which are contiguous. The first argument is a tensor, and every argument is hashable."""
    tensors = {f"in{n}": x.detach() for n, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
    described = tuple(_Input(tuple(x.shape), x.dtype) if isinstance(x, torch.Tensor) else x for x in arguments)
    graph, outputs, device = _built(translation, described, str(arguments[0].device))
    results = graph.run(
        {name: x.to(device, copy=True, memory_format=torch.contiguous_format) for name, x in tensors.items()}
    )
    return [results[name].to(arguments[0].device) for name in outputs]


def _regrouped(q: Any, translation: Callable[..., Any], lengths: Sequence[int | None], *flat: Any) -> Any:
    items = iter(flat)
    return translation(q, *(next(items) if n is None else list(islice(items, n)) for n in lengths))


def define_attention(
    name: str, parameters: str, translation: Callable[..., Any], empty: Callable[..., list[torch.Tensor]]
) -> None:
    """Defines an operator that takes Q, K, V and these parameters. `empty` makes tensors like its results."""
    qualified = f"frontend::{name}"
    torch.library.define(qualified, f"(Tensor q, Tensor k, Tensor v, {parameters}) -> Tensor[]")
    torch.library.impl(qualified, "default", partial(_run_with_lists, translation, empty))
    torch.library.register_fake(qualified, empty)


def _run_with_lists(
    translation: Callable[..., Any], empty: Callable[..., list[torch.Tensor]], q: torch.Tensor, *rest: Any
) -> list[torch.Tensor]:
    """As `run_alone`, for arguments that may be lists. The results go into the tensors that `empty` makes."""
    lengths = tuple(len(each) if isinstance(each, list) else None for each in rest)
    flat = [x for each in rest for x in (each if isinstance(each, list) else [each])]
    results = run_alone(_regrouped, q, translation, lengths, *flat)
    return [home.copy_(x.reshape(home.shape)) for home, x in zip(empty(q, *rest), results, strict=True)]


@lru_cache(MAX_GRAPHS)
def _built(translation: Callable[..., Any], arguments: Sequence[Any], device: str) -> tuple[Graph, list[str], str]:
    """The graph, its outputs' names and its device: the CPU, which draws the same numbers, if the GPU cannot build."""
    scope = Scope()
    operands = [
        scope.input(f"in{n}", x.shape, numpy_type(x.dtype), from_library(x.dtype)) if isinstance(x, _Input) else x
        for n, x in enumerate(arguments)
    ]
    given = call(translation, operands, {}, repeats=Repeats())
    results = {f"out{n}": y for n, y in enumerate(given if isinstance(given, list) else [given])}
    for name, y in results.items():
        scope.tensor(y.as_output(packed(y.shape))).set_name(name)
    try:
        return scope.graph.build(create_handle(device)), list(results), device
    except FrontendError:
        if device == "cpu":
            raise
        return _built(translation, arguments, "cpu")
