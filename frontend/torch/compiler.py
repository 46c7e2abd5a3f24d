"""The back end: partitions and plans each graph of AOTAutograd for a class of sizes, and runs the result."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from frontend.errors import GraphNotSupportedError
from frontend.ir.variables import Bounds
from frontend.planner.compilation import build_together
from frontend.planner.tracing import Traced, Tracer
from frontend.runtime.capture import Captured
from frontend.runtime.dispatch import Dispatcher, Point, Region, Variant, volume_of

from .aten import ATEN
from .boxing import boxed_forward
from .classification import reason_of
from .decompositions import decompositions
from .mutation import guarded_against_aliases
from .partition import Partition, report
from .planning import Planner
from .settings import Settings, wants_autotuning
from .support import name_of
from .symbols import SymbolicGraph
from .training import split_step, use_own_operators

_Function = Callable[..., Any]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """What the name "frontend" stands for. The "max-autotune" modes, or the option "max_autotune", autotune."""
    compiler = partial(_compiled, autotune=wants_autotuning(mode, options or {}))
    return guarded_against_aliases(lowered(module, example_inputs, compiler), module, example_inputs)


def lowered(module: fx.GraphModule, example_inputs: Sequence[Any], compiler: _Function) -> _Function:
    """Has AOTAutograd give the compiler a graph of ATen operators for inference, or for each pass of training."""

    def without_donation(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """We never overwrite a saved tensor. If any counts as donated, AOTAutograd refuses `retain_graph=True`."""
        if donated := getattr(TracingContext.get().fw_metadata, "bw_donated_idxs", None):
            donated.clear()
        return compiler(graph, inputs)

    def for_inference(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        use_own_operators(graph)
        return compiler(graph, inputs)

    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        compiled: _Function = aot_autograd(
            fw_compiler=without_donation,
            inference_compiler=for_inference,
            decompositions=decompositions(),
            partition_fn=split_step,
            keep_inference_input_mutations=True,
        )(module, example_inputs)
    return compiled


def is_translated(node: fx.Node) -> bool:
    return name_of(node) in ATEN


def _compiled(module: fx.GraphModule, example_inputs: Sequence[Any], *, autotune: bool) -> Any:
    symbolic = SymbolicGraph(module.graph)
    dispatcher_for = cache(partial(_dispatcher, module, symbolic, Captured()))

    def run(arguments: list[Any]) -> Any:
        if any(map(_intercepts_operators, set(map(type, arguments)))):
            return module(*arguments)
        return dispatcher_for(Settings.current(autotune)).at(symbolic.point_of(arguments))(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _dispatcher(
    module: fx.GraphModule, symbolic: SymbolicGraph, captured: Captured, settings: Settings
) -> Dispatcher[Partition | None, _Function]:
    """No tensor of a call is passed in, so a plan depends on nothing but the sizes and the settings."""

    def partition(sizes: Mapping[str, int]) -> Partition:
        graph = symbolic.with_sizes(sizes, is_read=is_translated)
        return Partition(graph, Planner(list(sizes), settings, captured))

    def plan_near(point: Point) -> list[Variant[Partition | None, _Function]]:
        exact = {name: Bounds(size, size) for name, size in zip(symbolic.bounds, point, strict=True)}
        region = Region(exact, (volume_of(point), volume_of(point)))
        try:
            if min(point, default=0) < 0:
                raise GraphNotSupportedError("an integer that changes between calls is negative")
            traced = Tracer(symbolic.bounds, partition).near(point, dispatcher.find)
            region = traced[0].region
            build_together(run.compilation for each in traced for run in each.result.runs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # PyTorch can run whatever we fail to plan or build
            report({str(node.target): reason_of(error) for node in module.graph.nodes if is_translated(node)})
            return [Variant(region, None, lambda _: lambda arguments: module(*arguments))]
        return [_variant(module, each) for each in traced]

    dispatcher: Dispatcher[Partition | None, _Function] = Dispatcher(plan_near)
    return dispatcher


def _variant(module: fx.GraphModule, traced: Traced[Partition]) -> Variant[Partition | None, _Function]:
    forward = cache(lambda: boxed_forward(module, traced.result.graph, 1 + len(traced.region.bounds)))

    def at(point: Point) -> _Function:
        report(traced.result.fallbacks)  # only now, as a class that was planned ahead may never be used
        return partial(forward(), {}, *point)

    return Variant(traced.region, traced.result, at)


def _intercepts_operators(kind: Any) -> bool:
    """A subclass with its own `__torch_dispatch__`, such as FakeTensor, may hold no elements in memory."""
    return issubclass(kind, torch.Tensor) and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
