"""Keeps results right where a graph updates its inputs and AOTAutograd assumes too much."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

from frontend.ir.layout import span
from frontend.runtime.addresses import overlapping, picker

from .editing import is_backward, value_of
from .partition import report
from .support import is_mutation


class _Mistraced(Exception):
    """Has an operator's name, and why AOTAutograd's graph differs from the function."""


def check_updates_through_windows(graph: fx.Graph) -> None:
    """AOTAutograd writes an updated `unfold` back as if it were a gradient, which zeroes what no window covers."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.unfold_backward.default):
        windows, whole = value_of(node.args[0]), value_of(node)
        if not is_backward(node) and not statically_known_true(windows.numel() >= whole.numel()):
            raise _Mistraced("aten.unfold.default", "it is updated in place, and its windows leave elements out")


def eager_if_mistraced(lower: Callable[..., Callable[..., Any]]) -> Callable[..., Callable[..., Any]]:
    @wraps(lower)
    def lower_or_keep(module: fx.GraphModule, *arguments: Any) -> Any:
        try:
            return lower(module, *arguments)
        except _Mistraced as error:
            report(dict([error.args]))
            return module

    return lower_or_keep


def save_old_values(joint: fx.GraphModule, forward: fx.GraphModule, backward: fx.GraphModule, outputs: int) -> None:
    """Saves a copy in place of an input that the step overwrites, or of a view of it.

    The min-cut partitioner may save such an input to recompute from, and the backward pass would see its new values.
    The forward pass returns the saved tensors after its `outputs` other results.
    """
    graph = forward.graph
    output, copies = graph.output_node(), graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    # An update that autograd must record is not in the graph: AOTAutograd applies it afterwards.
    later = [
        each.mutated_input for each in joint.graph.output_node().meta.get("desc", ()) if hasattr(each, "mutated_input")
    ]
    updated = [node for node in joint.graph.find_nodes(op="placeholder") if node.meta.get("desc") in later]
    storages = set(map(_traced_storage, updated + [copy.args[0] for copy in copies])) - {None}
    # The backward pass must get the very tensors that it updates itself.
    storages -= {_traced_storage(node.args[0]) for node in backward.graph.nodes if is_mutation(node)}
    if not storages:
        return
    results = list(output.args[0])
    for position, saved in enumerate(results[outputs:], outputs):
        if _traced_storage(saved) in storages and saved not in copies:
            with graph.inserting_before(output):
                results[position] = graph.call_function(torch.ops.aten.clone.default, (saved,))
            with saved.meta["val"].fake_mode:
                results[position].meta["val"] = saved.meta["val"].clone()
    output.args = (tuple(results),)
    for copy in copies:
        if set(copy.users) <= {output}:
            output.prepend(copy)
    forward.recompile()


def guarded_against_aliases(
    compiled: Callable[..., Any], module: fx.GraphModule, example_inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Runs a graph that updates inputs eagerly if inputs overlap otherwise than when it was traced.

    PyTorch has no guard for that. Parameters are left out, as they are many and seldom alias.
    """
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    if metadata is None or not any(each.mutates_data for each in metadata.input_info):
        return compiled
    in_memory = picker([n for n, x in enumerate(example_inputs) if _is_in_memory(x)])
    traced = _overlaps(in_memory(example_inputs))
    values = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    is_static = not any(isinstance(x, torch.SymInt | torch.Tensor) and has_free_symbols(x) for x in values)
    latest: list[int] | None = None  # addresses that passed. With fixed sizes, they alone say how inputs overlap

    def run(*arguments: Any) -> Any:
        nonlocal latest
        tensors = in_memory(arguments)
        addresses = list(map(torch.Tensor.data_ptr, tensors)) if is_static else None
        if (is_static and addresses == latest) or _overlaps(tensors) == traced:
            latest = addresses
            return compiled(*arguments)
        report({"aten.copy_.default": "inputs overlap otherwise than when the graph was traced"})
        return module(*arguments)

    return run


def _is_in_memory(x: Any) -> bool:
    return type(x) is torch.Tensor and not x.is_nested and torch._C._has_storage(x)


def _overlaps(tensors: Sequence[torch.Tensor]) -> set[tuple[int, int, int]]:
    """Each two tensors whose spans in one storage meet: their positions, and the bytes between their starts."""
    storages = [x.untyped_storage()._cdata for x in tensors]
    if len(set(storages)) == len(storages):
        return set()
    # Storages are set so far apart that no span reaches the next.
    starts = [(storage << 64) + _start(x) for storage, x in zip(storages, tensors, strict=True)]
    ends = [start + _length(x) for start, x in zip(starts, tensors, strict=True)]
    return {(a, b, starts[b] - starts[a]) for a, b in overlapping(starts, ends)}


def _start(x: torch.Tensor) -> int:
    return int(x.storage_offset() * x.itemsize)


def _length(x: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    return int(span(tuple(x.shape), x.stride()) * x.itemsize)


def _traced_storage(node: Any) -> StorageWeakRef | None:
    value: Any = getattr(node, "meta", {}).get("val")
    return StorageWeakRef(value.untyped_storage()) if torch.is_tensor(value) and torch._C._has_storage(value) else None
