"""`explain`: captures a model's graphs as torch.compile does, and plans them without building them."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import fx
from torch._dynamo.eval_frame import OptimizedModule
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor

from frontend.api.handle import create_handle
from frontend.errors import FrontendError
from frontend.inspection.explanation import ExplainedGraph, ExplainedPass, Explanation, Fallback
from frontend.planner.backend import Backend
from frontend.planner.tracing import Tracer
from frontend.runtime.capture import Captured

from .compiler import is_translated, lowered
from .graph_cache import uncached
from .partition import Partition
from .planning import Planner
from .settings import Settings
from .symbols import SymbolicGraph, has_meta, meta_of

_CPU, _GPU = torch.device("cpu"), torch.device("cuda", 0)
# Where PyTorch can, it keeps these compilations from counting towards the limit of the user's own.
_ISOLATED = {"isolate_recompiles": True} if "isolate_recompiles" in inspect.signature(torch.compile).parameters else {}


@dataclass(frozen=True, eq=False)
class _Capture:
    """One of Dynamo's graphs."""

    passes: dict[str, SymbolicGraph]
    graph_break: str  # why it ends where it does, unless the function ends there too


_Call = tuple[_Capture, Settings, tuple[tuple[Any, int], ...]]  # the last has the value of each of PyTorch's symbols
_calls = ContextVar[Counter[_Call]]("calls")


def explain(
    model: Callable[..., Any], /, *args: Any, device: str | None = None, autotune: bool = False, **kwargs: Any
) -> Explanation:
    """The graphs, kernels, times and fallbacks of `model(*args, **kwargs)`, in both passes if it needs gradients.

    The model, compiled or not, is called once in eager PyTorch, which costs nothing on meta or fake tensors.
    `device` is as for `create_handle`, and defaults to that of the tensors. For "sm_90" the times are modelled.
    """
    if not callable(model):
        raise FrontendError(f"explain takes a model or a function, and then its arguments; not {type(model).__name__}")
    backend = None if device is None else create_handle(str(device)).backend
    if backend and autotune:
        backend.check_runnable()
    original: Any = model._orig_mod if isinstance(model, OptimizedModule) else model
    token = _calls.set(calls := Counter[_Call]())
    try:
        with torch._dynamo.config.patch(recompile_limit=sys.maxsize):
            torch.compile(original, backend=_capturing, dynamic=False, **_ISOLATED)(*args, **kwargs)
    finally:
        _calls.reset(token)
    captures = list(dict.fromkeys(capture for capture, _, _ in calls))
    passes = []
    for (capture, settings, symbols), count in calls.items():
        for kind, symbolic in capture.passes.items():
            found = _explained(symbolic, dict(symbols), settings._replace(autotune=autotune), backend)
            passes.append(ExplainedPass(captures.index(capture) + 1, kind, count, *found))
    return Explanation(tuple(passes), tuple(each.graph_break for each in captures if each.graph_break))


def _capturing(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """A back end whose graphs run eagerly, and note each of their calls."""
    graphs = list[SymbolicGraph]()

    def keep(graph: fx.GraphModule, symbolic: SymbolicGraph) -> Any:
        graphs.append(symbolic)
        return make_boxed_func(graph)

    with uncached():
        lowered(*_off_meta(module, example_inputs), keep)
    kinds, ending = ["inference"] if len(graphs) == 1 else ["forward", "backward"], module.compile_subgraph_reason
    capture = _Capture(dict(zip(kinds, graphs, strict=bool(graphs))), _reason(ending) if ending.graph_break else "")
    symbols = {n: x.node.expr for n, x in enumerate(example_inputs) if isinstance(x, torch.SymInt)}

    def run(*arguments: Any) -> Any:
        values = tuple((symbol, arguments[position]) for position, symbol in symbols.items())
        _calls.get()[capture, Settings.current(False), values] += 1
        return module(*arguments)

    return run


def _reason(ending: Any) -> str:
    places = [f", at {frame.filename}:{frame.lineno}" for frame in ending.user_stack[-1:]]
    return "".join([ending.reason.strip().partition("\n")[0], *places])


def _off_meta(module: fx.GraphModule, inputs: Sequence[Any]) -> tuple[fx.GraphModule, Sequence[Any]]:
    """A copy with fake CPU tensors for meta ones, for which PyTorch has neither fused attention nor autocast."""
    mode, copy = detect_fake_mode(inputs), deepcopy(module)
    for node in (node for each in copy.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes):
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda x: _CPU if isinstance(x, str | torch.device) and str(x) == "meta" else x
        )
    fakes = [mode.from_tensor(x) if torch.is_tensor(x) and x.is_meta else x for x in inputs]
    for x in fakes:
        if isinstance(x, FakeTensor) and x.fake_device.type == "meta":
            x.fake_device = _CPU
    for each in copy.modules():
        if isinstance(each, fx.GraphModule):
            each.recompile()
    return copy, fakes


@dataclass
class _PlannerFor(Planner):
    backend: Backend[Any] | None
    will_build = False

    def backend_for(self, device: torch.device) -> Backend[Any]:
        is_replaced = self.backend is not None and (device.type == "cuda") == (self.backend.platform == "gpu")
        return self.backend if self.backend and is_replaced else super().backend_for(device)


def _explained(
    symbolic: SymbolicGraph, symbols: Mapping[Any, int], settings: Settings, backend: Backend[Any] | None
) -> tuple[tuple[ExplainedGraph, ...], dict[str, Fallback]]:
    def partition_at(sizes: Mapping[str, int]) -> Partition:
        graph = symbolic.with_sizes(sizes, is_translated)
        if backend:
            _move(graph, _GPU if backend.platform == "gpu" else _CPU)
        return Partition(graph, _PlannerFor(list(sizes), settings, Captured(), backend))

    partition = Tracer(symbolic.bounds, partition_at).at(symbolic.point_given(symbols)).result
    graphs = tuple(ExplainedGraph.of(run.compilation.backend, run.compilation.plan()) for run in partition.runs)
    counts = Counter(str(node.target) for node in partition.graph.nodes if node.target is not getitem)
    return graphs, {name: Fallback(counts[name], why) for name, why in partition.fallbacks.items() if counts[name]}


def _move(graph: fx.Graph, device: torch.device) -> None:
    """Says that the tensors are on a device. If some are on a GPU already, those on the CPU are there on purpose."""
    nodes = list(filter(has_meta, graph.nodes))
    if device == _CPU or all(meta_of(node).device == _CPU for node in nodes):
        for node in nodes:
            node.meta["tensor"] = meta_of(node)._replace(device=device)
