"""The back end: partitions and plans each graph of AOTAutograd for a class of sizes, and runs the result."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler
from torch._guards import TracingContext

from frontend.errors import GraphNotSupportedError
from frontend.ir.variables import Bounds
from frontend.planner.compilation import build_together
from frontend.planner.tracing import Tracer
from frontend.runtime.capture import Captured
from frontend.runtime.dispatch import Dispatcher, Point, Region, Variant, volume_of

from .aten import ATEN
from .boxing import boxed_forward
from .classification import reason_of
from .decompositions import decompositions
from .graph_cache import CompiledPass, Maker, graphs_cached
from .mutation import eager_if_mistraced, guarded_against_aliases
from .partition import Partition, report
from .plan_cache import CachingPlanner
from .settings import Settings, wants_autotuning
from .support import name_of
from .symbols import SymbolicGraph
from .tangents import Tangents, sparing_zeros, with_zeros
from .training import split_step, use_own_operators

MANY_OBJECTS = 50_000  # fewer new objects are not worth a search of the whole heap
_Function = Callable[..., Any]


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Any:
    """What the name "frontend" stands for. The "max-autotune" modes, or the option "max_autotune", autotune."""
    autotune = wants_autotuning(mode, options or {})
    with _without_collections(), graphs_cached(module, example_inputs, Settings.current(autotune)):
        compiled = sparing_zeros(partial(lowered, module, example_inputs, partial(_compiled, autotune=autotune)))
    return guarded_against_aliases(compiled, module, example_inputs)


@eager_if_mistraced
def lowered(module: fx.GraphModule, example_inputs: Sequence[Any], make: Maker) -> _Function:
    """Has AOTAutograd give `make` a graph of ATen operators for inference, or for each pass of training."""

    def compiler(graph: fx.GraphModule, _: Any) -> CompiledPass:
        # We never overwrite a saved tensor. If any counts as donated, AOTAutograd refuses `retain_graph=True`.
        metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
        if donated := getattr(metadata, "bw_donated_idxs", None):
            donated.clear()
        return CompiledPass(make, graph)

    def for_inference(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        use_own_operators(graph)
        return compiler(graph, inputs)

    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        compiled: _Function = aot_autograd(
            fw_compiler=SerializableAOTDispatchCompiler(CompiledPass, compiler),
            bw_compiler=SerializableAOTDispatchCompiler(CompiledPass, compiler),
            inference_compiler=SerializableAOTDispatchCompiler(CompiledPass, for_inference),
            decompositions=decompositions(),
            partition_fn=split_step,
            keep_inference_input_mutations=True,
        )(module, example_inputs)
    return compiled


@contextmanager
def _without_collections(settles: bool = False) -> Iterator[None]:
    """Tracing and planning make so many objects that Python would search the whole heap for cycles many times.

    If it `settles`, the search that is then due is made at the end. Otherwise it would stall some later step for up to
    a second, if that step keeps any new object, as one at a new size does.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if settles and gc.get_count()[0] > MANY_OBJECTS:
                gc.collect()
            gc.enable()


def is_translated(node: fx.Node) -> bool:
    return name_of(node) in ATEN


def _compiled(module: fx.GraphModule, symbolic: SymbolicGraph, *, autotune: bool) -> _Function:
    is_cached = not torch.compiler.config.force_disable_caches  # read now, as the backward pass has its own thread
    tangents = Tangents(module.graph, symbolic)

    def eagerly(arguments: list[Any]) -> Any:
        return module(*tangents.filled(arguments))

    dispatcher_for = cache(partial(_dispatcher, module, symbolic, eagerly, Captured(), is_cached))

    def run(arguments: list[Any]) -> Any:
        if any(map(_intercepts_operators, set(map(type, arguments)))):
            return eagerly(arguments)
        point = symbolic.point_of(arguments)
        return dispatcher_for(Settings.current(autotune), tangents.missing(arguments, point)).at(point)(arguments)

    return run


def _dispatcher(
    module: fx.GraphModule,
    symbolic: SymbolicGraph,
    eagerly: _Function,
    captured: Captured,
    is_cached: bool,
    settings: Settings,
    missing: tuple[int, ...],
) -> Dispatcher[Partition | None, _Function]:
    """No tensor of a call is passed in, so a plan depends only on the sizes, the settings and the missing tangents."""

    def partition(sizes: Mapping[str, int]) -> tuple[Partition, CachingPlanner]:
        planner = CachingPlanner(sizes, settings, captured, is_cached)
        return Partition(with_zeros(symbolic.with_sizes(sizes, is_read=is_translated), missing), planner), planner

    @_without_collections(settles=bool(symbolic.bounds))
    def plan_near(point: Point) -> list[Variant[Partition | None, _Function]]:
        exact = {name: Bounds(size, size) for name, size in zip(symbolic.bounds, point, strict=True)}
        region = Region(exact, (volume_of(point), volume_of(point)))
        try:
            if min(point, default=0) < 0:
                raise GraphNotSupportedError("an integer that changes between calls is negative")
            traced = Tracer(symbolic.bounds, partition).near(point, dispatcher.find)
            region = traced[0].region
            build_together(run.compilation for each in traced for run in each.result[0].runs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # PyTorch can run whatever we fail to plan or build
            report({str(node.target): reason_of(error) for node in module.graph.nodes if is_translated(node)})
            return [Variant(region, None, lambda _: eagerly)]
        for each in traced:
            each.result[1].save(each.trace.guards)
        return [_variant(module, each.result[0], each.region) for each in traced]

    dispatcher: Dispatcher[Partition | None, _Function] = Dispatcher(plan_near)
    return dispatcher


def _variant(module: fx.GraphModule, partition: Partition, region: Region) -> Variant[Partition | None, _Function]:
    forward = boxed_forward(module, partition.graph, 1 + len(region.bounds))
    for run in partition.runs:
        run.warm()

    def at(point: Point) -> _Function:
        report(partition.fallbacks)  # only now, as a class that was planned ahead may never be used
        return partial(forward, {}, *point)

    return Variant(region, partition, at)


def _intercepts_operators(kind: Any) -> bool:
    """A subclass with its own `__torch_dispatch__`, such as FakeTensor, may hold no elements in memory."""
    return issubclass(kind, torch.Tensor) and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
