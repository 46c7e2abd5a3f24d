"""Saves the many tensors that a backward pass needs as the *parts* of a few flat ones, the *bundles*.

Each saved tensor costs the host microseconds to allocate, view, save, check and free, while the GPU waits for the
backward pass. A bundle costs the GPU nothing, as our kernels write and read its parts where they lie.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd.utils import top_saved_tensors_hooks

from frontend.ir.layout import Dims, axis_order, packed, same_strides

from .aten import ATEN
from .editing import is_plain, value_of
from .support import is_alias, is_mutation, is_view, name_of

# A bundle lives as long as any of its parts. So it holds at most this share of them all, or these bytes if more.
SHARE, MIN_BYTES = 1 / 32, 2**25
GRAIN = 16  # a part's bytes are a multiple of it, so that the next one is aligned without a gap


def part_of(bundle: Tensor, start: int, shape: Dims, strides: Dims) -> Tensor:
    return bundle.as_strided(shape, strides, bundle.storage_offset() + start)


def _bundle_of(parts: Sequence[Tensor], strides: Sequence[int]) -> Tensor:
    """`strides` has those of each part in turn."""
    bundle, start, steps = parts[0].new_empty(sum(x.numel() for x in parts)), 0, iter(strides)
    for x in parts:
        part_of(bundle, start, x.shape, tuple(islice(steps, x.dim()))).copy_(x)
        start += x.numel()
    return bundle


_library = torch.library.Library("frontend", "FRAGMENT")
_library.define("part(Tensor(a) bundle, int start, int[] shape, int[] strides) -> Tensor(a)")
_library.define("bundle(Tensor[] parts, int[] strides) -> Tensor")
_library.impl("part", part_of, "CompositeImplicitAutograd")
_library.impl("bundle", _bundle_of, "CompositeImplicitAutograd")
PART, BUNDLE = torch.ops.frontend.part.default, torch.ops.frontend.bundle.default


def bundle_saved(forward: fx.GraphModule, backward: fx.GraphModule, outputs: int) -> None:
    """The forward pass returns the saved tensors after its `outputs` other results, in the backward pass's order."""
    if top_saved_tensors_hooks():  # a hook may scale and round each tensor by itself
        return
    output, placeholders = forward.graph.output_node(), backward.graph.find_nodes(op="placeholder")
    results, arguments = output.args[0], _tensors(placeholders)
    saved = defaultdict[fx.Node, list[tuple[fx.Node, fx.Node]]](list)  # by the tensor that they are views of
    for result, argument in zip(_tensors(results[outputs:]), arguments, strict=False):
        saved[_viewed(result)].append((result, argument))
    public = {_viewed(result) for result in _tensors(results[:outputs])}
    parts = {x for x in saved.keys() - public if _may_be_part(x) and all(_is_fixed_view(v, x) for v, _ in saved[x])}
    groups = [group for group in _groups(parts) if len(group) > 1]
    if not groups:
        return

    bundles, first, body = list[fx.Node](), arguments[0], placeholders[-1].next
    for group in groups:
        with forward.graph.inserting_before(output):
            bundles.append(_bundled(group))
        with backward.graph.inserting_before(first):
            bundle = backward.graph.placeholder(bundles[-1].name)
        bundle.meta["val"], start = value_of(bundles[-1]), 0
        for x in group:
            for view, argument in saved[x]:
                with backward.graph.inserting_before(body):
                    part = backward.graph.call_function(PART, (bundle, *_layout(view, x, start)))
                part.meta["val"] = value_of(argument)
                argument.replace_all_uses_with(part)
            start += value_of(x).numel()
    replaced = dict(reversed(pair) for group in groups for x in group for pair in saved[x])
    for argument in replaced:
        backward.graph.erase_node(argument)
    bundled = set(replaced.values())
    output.args = ((*results[:outputs], *bundles, *(x for x in results[outputs:] if x not in bundled)),)
    forward.recompile()
    backward.recompile()


def _tensors(nodes: Sequence[Any]) -> list[fx.Node]:
    return [node for node in nodes if isinstance(node, fx.Node) and torch.is_tensor(node.meta.get("val"))]


def _viewed(node: fx.Node) -> fx.Node:
    while is_alias(node):
        node = node.args[0]
    return node


def _may_be_part(node: fx.Node) -> bool:
    """Whether our kernels write it, densely and at fixed sizes."""
    maker = node.args[0] if node.target is getitem else node
    if name_of(maker) not in ATEN or is_mutation(maker) or not is_plain(node) or node.meta.get("is_misshapen"):
        return False
    if (x := value_of(node))._has_symbolic_sizes_strides or x.is_complex() or not (x.is_cpu or x.is_cuda):
        return False
    shape, strides = tuple(x.shape), x.stride()
    return same_strides(shape, strides, packed(shape, axis_order(shape, strides))) and not x.nbytes % GRAIN


def _is_fixed_view(view: fx.Node, x: fx.Node) -> bool:
    """Whether a start and strides say all about it, as they do not of a conjugate or of another type."""
    is_plain_step = len(view.all_input_nodes) == 1 and (view.target is getitem or is_view(view))
    return view is x or (is_plain_step and _is_fixed_view(view.args[0], x))


def _groups(parts: Collection[fx.Node]) -> Iterator[list[fx.Node]]:
    """Parts of one type that are made one after the other, and so die at about the same time."""
    limit = max(SHARE * sum(value_of(part).nbytes for part in parts), MIN_BYTES)
    groups, nbytes = defaultdict[Any, list[fx.Node]](list), defaultdict[Any, int](int)
    for part in sorted(parts):
        x = value_of(part)
        if nbytes[kind := (x.dtype, x.device)] + x.nbytes > limit:
            yield groups.pop(kind, [])
            nbytes[kind] = 0
        groups[kind].append(part)
        nbytes[kind] += x.nbytes
    yield from groups.values()


def _bundled(parts: list[fx.Node]) -> fx.Node:
    """It first sorts the parts, so that each starts at a multiple of the greatest power of two in its size."""
    parts.sort(key=lambda part: -(value_of(part).nbytes & -value_of(part).nbytes))
    values = list(map(value_of, parts))
    bundle = parts[0].graph.call_function(BUNDLE, (parts, [step for x in values for step in x.stride()]))
    with values[0].fake_mode:
        bundle.meta["val"] = values[0].new_empty(sum(x.numel() for x in values))
    return bundle


def _layout(view: fx.Node, part: fx.Node, start: int) -> tuple[int, Dims, Dims]:
    """A view's start, shape and strides. It is made again, as our rewrites leave its traced start out of date."""

    def again(node: fx.Node) -> Any:
        return value_of(part) if node is part else node.target(*fx.map_arg(node.args, again), **node.kwargs)

    with value_of(part).fake_mode:
        x = again(view)
    return start + x.storage_offset() - value_of(part).storage_offset(), tuple(x.shape), x.stride()
