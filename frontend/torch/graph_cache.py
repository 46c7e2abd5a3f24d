"""Keeps AOTAutograd's results in the disk cache, so that a later process traces a model with Dynamo alone.

PyTorch's AOTAutogradCache gives the key, checks the guards and rebuilds the wrappers. Its own files have neither a
checksum nor a size limit, so the two methods that read and write them are replaced while we compile.
"""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache, BypassAOTAutogradCache
from torch._guards import TracingContext
from torch._inductor.output_code import OutputCode
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._python_dispatch import _disable_current_modes

from frontend.runtime import disk_cache

from .graph_key import KeyDetails, has_key, tag_for
from .settings import Settings
from .symbols import SymbolicGraph

Maker = Callable[[fx.GraphModule, SymbolicGraph], Callable[[list[Any]], Any]]


class CompiledPass(OutputCode):  # type: ignore[misc]
    """The function that `make` gives for one of AOTAutograd's graphs. It is saved as `make` and its arguments."""

    def __init__(self, make: Maker, module: fx.GraphModule) -> None:
        self._boxed_call = True
        self._use(make, module, SymbolicGraph(module.graph))

    def _use(self, make: Maker, module: fx.GraphModule, symbolic: SymbolicGraph) -> None:
        self._parts, self._function = (make, module, symbolic), make(module, symbolic)

    def __call__(self, inputs: Any) -> Any:
        return self._function(inputs)

    def prepare_for_serialization(self) -> None:
        """AOTAutograd calls this on a copy."""
        try:
            with _disable_current_modes():
                _Pickler(file := io.BytesIO()).dump(self._parts)
        except Exception as error:
            raise BypassAOTAutogradCache(str(error)) from error
        self.__dict__ = {"_boxed_call": True, "_saved": file.getvalue()}

    def post_compile(self, *_: Any) -> None:
        with _disable_current_modes():
            self._use(*pickle.loads(self.__dict__.pop("_saved")))


def uncached() -> AbstractContextManager[None]:
    return torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)  # type: ignore[no-any-return]


@contextmanager
def graphs_cached(module: fx.GraphModule, inputs: Sequence[Any], settings: Settings) -> Iterator[None]:
    """Lets AOTAutograd load and save the `CompiledPass`es of one of Dynamo's graphs."""
    if not TracingContext.try_get() or not has_key(module, inputs):
        with uncached():
            yield
        return
    with (
        torch.compiler.config.patch(cache_key_tag=tag_for(inputs, settings)),
        torch._functorch.config.patch(bundled_autograd_cache=True, enable_remote_autograd_cache=False),
        patch.object(autograd_cache, "AOTAutogradCacheDetails", KeyDetails),
        patch.object(AOTAutogradCache, "save", _disable_current_modes()(AOTAutogradCache.save)),  # constants are real
        patch.object(AOTAutogradCache, "iterate_over_candidates", _candidates),
        patch.object(AOTAutogradCache, "_write_to_local_cache", _save),
    ):
        yield


def _candidates(local: bool, remote: Any, key: str) -> Iterator[tuple[Any, bytes, bool]]:
    """AOTAutograd takes the first whose guards hold."""
    for content in disk_cache.versions(_name(key)):
        with suppress(Exception):  # such as an operator that this process has not registered
            with _disable_current_modes():
                entry = pickle.loads(content)
            TracingContext.get().fw_metadata = entry.runtime_metadata  # as tracing leaves it
            yield entry, content, True


def _save(key: str, content: bytes) -> None:
    """Loading restores only the guards on integers. So a graph is not saved if it relies on any other."""
    context = TracingContext.get()
    guards = context.fake_mode.shape_env.guards if context.fake_mode.shape_env else ()
    relies_on_floats = any(not symbol.is_integer for guard in guards for symbol in guard.expr.free_symbols)
    if not (relies_on_floats or context.guards_context.aotautograd_guards):  # the latter are on how inputs overlap
        disk_cache.add_version(_name(key), content)


def _name(key: str) -> str:
    return f"graphs/{disk_cache.digest(key)}.pickle"


class _Pickler(pickle.Pickler):
    """Writes a graph as a flat list. FX's own way traces its code again on loading, which is slow and renames nodes."""

    def reducer_override(self, given: Any) -> Any:
        if isinstance(given, HigherOrderOperator):  # it may refer to tables of this process, as Triton's kernels do
            raise pickle.PicklingError(f"{given} is a higher-order operator")
        if isinstance(given, OpOverload | OpOverloadPacket):
            return _operator, (str(given),)
        if isinstance(given, fx.GraphModule):
            read = {node.target: attrgetter(node.target)(given) for node in given.graph.find_nodes(op="get_attr")}
            return _LazyGraphModule, (read, given.graph)
        if isinstance(given, fx.Graph):
            rows = [(n.op, n.target, n.name, fx.map_arg((n.args, n.kwargs), _Named)) for n in given.nodes]
            return _graph, (rows,)
        return NotImplemented


class _Named:
    """Stands for a node among another's arguments."""

    def __init__(self, node: fx.Node) -> None:
        self.name = node.name


def _operator(name: str) -> Any:
    return attrgetter(name)(torch.ops)


def _graph(rows: Sequence[tuple[str, Any, str, Any]]) -> fx.Graph:
    graph, nodes = fx.Graph(), dict[str, fx.Node]()

    def resolved(given: Any) -> Any:
        return nodes[given.name] if isinstance(given, _Named) else given

    for op, target, name, arguments in rows:
        nodes[name] = graph.create_node(op, target, *fx.node.map_aggregate(arguments, resolved), name=name)
        nodes[name].name = name  # FX avoids some names that it gives itself elsewhere
    return graph
