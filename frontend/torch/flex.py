"""Replaces FlexAttention's higher-order operators by a pair of plain ones, which take its functions as text.

The passes of one call are replaced together or not at all, as PyTorch's eager ones ignore a BlockMask's blocks.
"""

from collections.abc import Callable, Sequence
from functools import cache
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._ops import HigherOrderOperator

from frontend.api.handle import create_handle
from frontend.errors import FrontendError, GraphNotSupportedError
from frontend.importing.model_tensor import Scope
from frontend.ir.dtypes import from_library
from frontend.ir.layout import packed

from . import flex_translation
from .editing import ALIASES
from .flex_program import Recorder
from .pointwise import numpy_type
from .stand_in import define_attention

_FORWARD = "query key value score_mod block_mask scale options score_captured mask_captured".split()
_BACKWARD = [*_FORWARD[:3], "out", "stats", "dout", "dstats", "score_mod", "joint", *_FORWARD[4:]]
_PARAMETERS = {"flex_attention": _FORWARD, "flex_attention_backward": _BACKWARD}
_REASON = "FRONTEND_REFUSAL"  # among the kernel options, where it stays with the node through every copy of the graph
_ONE_BLOCK = 2**30  # PyTorch's block size for a call without a BlockMask


class _Replacement(NamedTuple):
    target: Any
    arguments: Sequence[Any]
    results: Sequence[Tensor]  # fake ones


def replace_flex_attention(module: fx.GraphModule) -> None:
    calls: dict[fx.Node, list[fx.Node]] = {}  # the passes, by the forward one
    for node in filter(_parameters, module.graph.nodes):
        source = _arguments(node).get("out", node)
        while source.target in ALIASES:
            source = source.args[0]
        calls.setdefault(source, []).append(node)
    for nodes in calls.values():
        try:
            replacements = [_replacement(module, node) for node in nodes]
        except Exception as error:  # PyTorch can run whatever we fail to translate
            for node in nodes:
                _leave(node, str(error) if isinstance(error, FrontendError) else repr(error))
        else:
            for node, replacement in zip(nodes, replacements, strict=True):
                _replace(node, replacement)


def refusal(node: fx.Node) -> str:
    """Why a FlexAttention was left to PyTorch; "" for any other node."""
    return str(_arguments(node)["options"].get(_REASON, "")) if _parameters(node) else ""


def _parameters(node: fx.Node) -> list[str]:
    is_higher_order = isinstance(node.target, HigherOrderOperator)
    return _PARAMETERS.get(node.target.name(), []) if is_higher_order else []


def _arguments(node: fx.Node) -> dict[str, Any]:
    return {"score_captured": (), "mask_captured": ()} | dict(zip(_parameters(node), node.args, strict=False))


def _learned(node: fx.Node) -> dict[int, fx.Node]:
    """The gradients of captured tensors that are read, by the number of their tensor."""
    groups = [user for user in node.users if user.args[1] == 3]
    return {each.args[1]: each for group in groups for each in group.users if each.users}


def _replacement(module: fx.GraphModule, node: fx.Node) -> _Replacement:
    """Raises if the pass cannot be translated."""
    given, learned, recorder = _arguments(node), _learned(node), Recorder()
    matrices = [given[name] for name in _FORWARD[:3]]
    q, k, v = (each.meta["val"] for each in matrices)
    if not (q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16, torch.float32)):
        raise GraphNotSupportedError("its queries, keys and values are not all of one type of 16 or 32 bits")
    if len(learned) > 1:
        raise GraphNotSupportedError("several captured tensors need gradients")

    _, _, *blocks = given["block_mask"][:6]
    *block_size, mask_mod = given["block_mask"][-3:]
    score_mod, mask_mod = (getattr(module, each.target) for each in (given["score_mod"], mask_mod))
    captured = given["score_captured"], given["mask_captured"]
    text = recorder.text(score_mod, mask_mod, captured, next(iter(learned), None))
    blocks = [] if block_size == [_ONE_BLOCK] * 2 else [each for each in blocks if each is not None]
    settings = text, _fixed(given["scale"]), recorder.tensors, recorder.sizes, blocks, block_size

    if "dout" not in given:
        results, wants_peak = node.meta["val"], any(user.args[1] == 2 and user.users for user in node.users)
        arguments = *matrices, list(results[0].dim_order()), wants_peak, *settings
        _try(flex_translation.forward, arguments)
        return _Replacement(torch.ops.frontend.flex_attention.default, arguments, results[: 2 + wants_peak])
    if given["dstats"] is not None or given["dout"] is None:
        raise GraphNotSupportedError("its log-sum-exp has a gradient")
    if _example(q.shape[0]) != _example(k.shape[0]):
        raise GraphNotSupportedError("keys that the batch shares need a gradient")
    results = [*node.meta["val"][:3], *(each.meta["val"] for each in learned.values())]
    layouts = [axis for result in results[:3] for axis in result.dim_order()]
    number = next((recorder.tensors.index(given["score_captured"][n]) for n in learned), -1)
    arguments = *matrices, given["out"], given["dout"], given["stats"], layouts, number, *settings
    _try(flex_translation.backward, arguments)
    return _Replacement(torch.ops.frontend.flex_attention_backward.default, arguments, results)


def _fixed(scale: fx.Node | float) -> float:
    if isinstance(scale, fx.Node) and not (scale := scale.meta["val"].node.expr).is_number:
        raise GraphNotSupportedError("its scale changes between calls")
    return float(scale)


def _example(size: Any) -> int:
    if (hint := size.node.hint if isinstance(size, torch.SymInt) else size) is None:
        raise GraphNotSupportedError("a size depends on data")
    return int(hint)


def _try(translation: Callable[..., Any], arguments: Sequence[Any]) -> None:
    """Translates a pass at the sizes of this call, as far as its operation graph."""
    scope = Scope(max_folded=0)

    def operand(node: fx.Node) -> Any:
        if not torch.is_tensor(x := node.meta["val"]):
            return _example(x)
        return scope.input(node.name, tuple(map(_example, x.shape)), numpy_type(x.dtype), from_library(x.dtype))

    for result in translation(*fx.map_arg(arguments, cache(operand))):
        result.as_output(packed(result.shape))
    scope.graph.build_operation_graph(create_handle("cpu"))


def _replace(node: fx.Node, replacement: _Replacement) -> None:
    graph, given = node.graph, node.all_input_nodes
    for gradient in _learned(node).values():
        gradient.args = node, 3
    node.target, node.args, node.meta["val"] = replacement.target, tuple(replacement.arguments), replacement.results
    for user in list(node.users):
        for each in (*user.users, user):
            if each.target is getitem and not each.users:
                graph.erase_node(each)
    for function in given:
        if function.op == "get_attr" and not function.users:
            graph.erase_node(function)


def _leave(node: fx.Node, reason: str) -> None:
    given, parameters = _arguments(node), _parameters(node)
    node.update_arg(parameters.index("options"), {**given["options"], _REASON: reason})
    captured = list(given["score_captured"])
    for number in _learned(node):
        with node.graph.inserting_before(node):
            marked = node.graph.call_function(_as_learned, (captured[number], given["dout"] or given["dstats"]))
        marked.meta, captured[number] = node.meta | {"val": captured[number].meta["val"]}, marked
        node.update_arg(parameters.index("score_captured"), tuple(captured))


def _as_learned(x: Tensor, tangent: Tensor) -> Tensor:
    """PyTorch's eager backward pass gives no gradient for a tensor without this flag, which saving it clears.

    The tangent only keeps this call in the backward pass.
    """
    return x.detach().requires_grad_()


# The operators. Where PyTorch has to execute one, its translation runs as a graph of its own.


def _empty(shape: Sequence[int], order: Sequence[int], like: Tensor) -> Tensor:
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def _empty_outputs(q: Tensor, k: Tensor, v: Tensor, layouts: Sequence[int], wants_peak: bool, *_: Any) -> list[Tensor]:
    statistics = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(1 + wants_peak))
    return [_empty((*q.shape[:3], v.shape[3]), layouts, q), *statistics]


def _empty_gradients(*arguments: Any) -> list[Tensor]:
    layouts, learned, _, _, tensors = arguments[6:11]
    gradients = [_empty(x.shape, layouts[4 * n : 4 * n + 4], x) for n, x in enumerate(arguments[:3])]
    return gradients + ([] if learned < 0 else [tensors[learned].new_empty(tensors[learned].shape)])


def _define(name: str, parameters: str, empty: Callable[..., list[Tensor]]) -> None:
    shared = "str program, float scale, Tensor[] tensors, SymInt[] sizes, Tensor[] blocks, SymInt[] block_size"
    define_attention(name, f"{parameters}, {shared}", flex_translation.OPERATORS[name], empty)


_define("flex_attention", "int[] layouts, bool wants_peak", _empty_outputs)
_define("flex_attention_backward", "Tensor o, Tensor do, Tensor stats, int[] layouts, int learned", _empty_gradients)
