"""cuDNN's helpers for functions that make graphs."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar

from .enums import data_type, heur_mode
from .running import pygraph
from .tensors import tensor

T = TypeVar("T")
_Declare = Callable[..., tuple[pygraph, Sequence[tensor]]]


@contextmanager
def graph(
    handle: int,
    name: str = "cudnn_graph",
    io_data_type: Any = data_type.HALF,
    intermediate_data_type: Any = data_type.FLOAT,
    compute_data_type: Any = data_type.FLOAT,
    **graph_kwargs: Any,
) -> Iterator[tuple[pygraph, list[tensor]]]:
    yield pygraph(name, io_data_type, intermediate_data_type, compute_data_type, handle, **graph_kwargs), []


def jit(
    heur_modes: Sequence[heur_mode] | heur_mode = heur_mode.A, **ignored: Any
) -> Callable[[_Declare], Callable[..., tuple[pygraph, list[int]]]]:
    """Builds the graph that a function returns with some tensors, and gives their uids in their place."""

    def decorate(declare: _Declare) -> Callable[..., tuple[pygraph, list[int]]]:
        @wraps(declare)
        def build(*arguments: Any, **keywords: Any) -> tuple[pygraph, list[int]]:
            declared, tensors = declare(*arguments, **keywords)
            if not declared.get_execution_plan_count():
                declared.build([heur_modes] if isinstance(heur_modes, heur_mode) else heur_modes)
            return declared, list(map(tensor.get_uid, tensors))

        return build

    return decorate


def graph_cache(key_fn: Callable[..., Hashable], maxsize: int = 256) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Keeps a function's latest results, by the key that `key_fn` makes of its arguments."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        kept: dict[Hashable, T] = {}

        @wraps(function)
        def cached(*arguments: Any, **keywords: Any) -> T:
            if (key := key_fn(*arguments, **keywords)) not in kept:
                kept[key] = function(*arguments, **keywords)
            result = kept[key]
            if len(kept) > maxsize:
                del kept[next(iter(kept))]
            return result

        return cached

    return decorate
