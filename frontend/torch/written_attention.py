"""Replaces both passes of attention that a model writes out by a pair of operators, so that no scores are saved.

In inference `passes/find_attention.py` fuses it. A training step is split before it is translated, and the split
decides what is saved, so here the choice is made on the joint graph.
"""

import json
from collections.abc import Collection, Sequence
from math import inf, prod
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from frontend.passes.find_attention import SWAMPING

from .dropout import SEEDS
from .editing import CASTS, adding_after, is_backward, is_plain, value_of
from .modelling import microseconds
from .settings import Settings
from .stand_in import define_attention
from .support import is_alias
from .written_backward import DBIAS, Backward, added_by_matmul, backward_of
from .written_forward import Forward, Step, forward_ending_in, has_same_matrices, keeps_elements, number_of
from .written_translation import MASKING, OPERATORS, Program

_aten = torch.ops.aten
_RANDOM_MASK = torch.ops.frontend.random_mask.default


def fuse_written_attention(joint: fx.GraphModule) -> None:
    if any([_fuse(joint, node) for node in joint.graph.find_nodes(op="call_function", target=_aten.bmm.default)]):
        joint.graph.eliminate_dead_code()


def _fuse(joint: fx.GraphModule, second: fx.Node) -> bool:
    if is_backward(second) or not _suits_tensor_cores(second) or not (forward := forward_ending_in(second)):
        return False
    if not (is_plain(forward.first) and (backward := backward_of(forward))):
        return False
    matrices = [_unstacked(x) for x in (*forward.first.args[-2:], second.args[1])]
    if not (described := _program(joint, forward, backward, matrices)):
        return False
    given, written = {*matrices, *described[1], backward.do}, [second, *backward.gradients.values()]
    if not _is_closed(forward, backward, given) or not all(value_of(x).is_contiguous() for x in written):
        return False

    before = set(joint.graph.nodes)
    o, stats, *gradients = _added(second, backward, matrices, *described)
    # Each fused pass draws dropout's mask in a kernel of its own. The written softmax draws it as it goes.
    inputs = {x for x in given if x.target is not _RANDOM_MASK} | {
        *joint.graph.find_nodes(op="call_function", target=SEEDS)
    }
    fused = microseconds([o, stats], inputs) + microseconds(gradients, {*inputs, o, stats})
    if not fused < microseconds(written, given) < inf:
        for node in [node for node in reversed(joint.graph.nodes) if node not in before]:
            joint.graph.erase_node(node)
        return False
    for old, new in zip(written, (o, *gradients), strict=True):
        old.replace_all_uses_with(new)
    return True


def _suits_tensor_cores(product: fx.Node) -> bool:
    """As in inference, float32 matmuls stay off them unless TF32 is allowed."""
    if not (is_plain(product) and value_of(product).device.type in ("cpu", "cuda")):
        return False
    dtype = value_of(product).dtype
    return dtype in (torch.float16, torch.bfloat16) or (dtype == torch.float32 and Settings.current(False).matmul_tf32)


def _unstacked(matrices: fx.Node) -> fx.Node:
    """An operand of bmm with its batch and heads, from before the copy that may have merged them."""
    found = node = matrices
    while keeps_elements(node):
        x = value_of(node := node.args[0])
        found = node if x.dim() == 4 and has_same_matrices(x, value_of(matrices)) else found
    return found


def _is_closed(forward: Forward, backward: Backward, given: Collection[fx.Node]) -> bool:
    """Whether nothing else reads the scores, weights or their gradients, and one checkpointing policy covers them."""
    ends, inside = {forward.second, *backward.gradients.values()}, {forward.first, backward.dweights}
    pending = list(inside)
    while pending:
        for user in pending.pop().users.keys() - ends - inside:
            if user.op == "output" or user in given or user.is_impure():
                return False
            inside.add(user)
            pending.append(user)
    nodes = forward.first, forward.softmax, forward.second, *(step.node for step in forward.steps)
    return len({(node.meta.get("recompute"), node.meta.get("ac_graph_id")) for node in nodes}) == 1


def _program(
    joint: fx.GraphModule, forward: Forward, backward: Backward, matrices: Sequence[fx.Node]
) -> tuple[Program, list[fx.Node]] | None:
    """The operators' program and tensors. It is None if a view of the scores has outer axes that text cannot state."""
    first, tensors, outers = forward.first, list[fx.Node](), list[list[int]]()
    outer = next((tuple(value_of(x).shape[:2]) for x in matrices if value_of(x).dim() == 4), ())

    def argument(given: Any, scores: fx.Node) -> Any:
        if not isinstance(given, fx.Node):
            return given
        own = tuple(value_of(scores).shape[:-2])
        is_by_head = statically_known_true(sym_eq(own, outer))
        tensors.append(given)
        outers.append([] if is_by_head else [size if isinstance(size, int) else -1 for size in own] or [1])
        return [len(tensors) - 1]

    alpha = number_of(first.kwargs.get("alpha", 1))
    unrounded = [*([Step("mul", first, (None, alpha))] if alpha != 1 else []), *added_by_matmul(first)]
    steps, written, learned = [*unrounded, Step("cast", first, (None,)), *forward.steps], [], None
    for number, step in enumerate(steps):
        dtype = torch.float32 if number < len(unrounded) else value_of(step.node).dtype
        written.append((step.name, str(dtype).removeprefix("torch."), [argument(x, step.node) for x in step.arguments]))
        learned = len(tensors) - 1 if step == backward.learned else learned
    if forward.kept:
        argument(forward.kept, forward.kept)
    if any(each.count(-1) > 1 for each in outers):
        return None
    heads = next((each[1] for each in outers if len(each) == 2 and each[1] > 0), 1)
    only_masks = learned is None and _only_masks(joint, steps)
    return Program(written, outers, heads, forward.scale if forward.kept else None, learned, only_masks), tensors


def _only_masks(joint: fx.GraphModule, steps: Sequence[Step]) -> bool:
    """See `Program.only_masks`."""
    steps = [step for step in steps if step.name != "cast"]
    if [step.name in MASKING for step in steps] != [False] * (len(steps) - 1) + [True]:
        return False
    operands = [x for x in steps[-1].arguments if x is not None]
    if steps[-1].name != "add":
        return _constant(joint, operands[1]) < -SWAMPING
    selection = _origin(operands[0])
    if getattr(selection, "target", None) is not _aten.where.self:
        return False
    numbers = [_constant(joint, x) for x in selection.args[1:]]
    return 0 in numbers and any(number < -SWAMPING for number in numbers)


def _origin(given: Any) -> Any:
    """The tensor of which it is a view, perhaps after casts between floating types."""
    while isinstance(given, fx.Node) and given.target is not _aten.view.dtype:
        is_cast = given.target in CASTS and value_of(given).is_floating_point()
        if not (is_cast or is_alias(given) or given.target is _aten.lift_fresh_copy.default):
            break
        given = given.args[0]
    return given


def _constant(joint: fx.GraphModule, given: Any) -> float:
    """The one number that an operand holds, or infinity if that is not known."""
    if isinstance(given := _origin(given), fx.Node) and given.op == "get_attr" and not value_of(given).dim():
        with unset_fake_temporarily():
            return float(getattr(joint, given.target))
    position = {_aten.scalar_tensor.default: 0, _aten.full.default: 1}.get(getattr(given, "target", None))
    number = number_of(given if position is None else given.args[position])
    return inf if number is None else number


def _added(
    second: fx.Node, backward: Backward, matrices: Sequence[fx.Node], program: Program, tensors: list[fx.Node]
) -> list[fx.Node]:
    """Adds the operators, and returns their nodes for the output, the statistics and each written gradient."""
    settings = json.dumps(program), tensors
    with adding_after(second) as add:
        results = add(torch.ops.frontend.written_attention.default, *matrices, *settings)
        o, stats = (add(getitem, results, number) for number in range(2))
    with adding_after(min(backward.dweights, *backward.gradients.values())) as add:
        results = add(
            torch.ops.frontend.written_attention_backward.default, *matrices, o, backward.do, stats, *settings
        )
        gradients = {number: add(getitem, results, number) for number in backward.gradients}
        if DBIAS in gradients:
            dtype = value_of(backward.gradients[DBIAS]).dtype
            gradients[DBIAS] = add(_aten._to_copy.default, gradients[DBIAS], dtype=dtype)
    return [o, stats, *gradients.values()]


# The operators. Where PyTorch has to execute one, its translation runs as a graph of its own.


def _empty_outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    rows = prod(q.shape[:-2]), q.shape[-2]
    return [q.new_empty((*rows, v.shape[-1])), q.new_empty((*rows, 1), dtype=torch.float32)]


def _empty_gradients(*arguments: Any) -> list[Tensor]:
    gradients = [x.new_empty((prod(x.shape[:-2]), *x.shape[-2:])) for x in arguments[:3]]
    program, tensors = Program(*json.loads(arguments[6])), arguments[7]
    if program.learned is None:
        return gradients
    bias, rank = tensors[program.learned], (len(program.outers[program.learned]) or 2) + 2
    return [*gradients, bias.new_empty((1,) * (rank - bias.dim()) + tuple(bias.shape), dtype=torch.float32)]


for _name, _saved, _empty in (
    ("written_attention", "", _empty_outputs),
    ("written_attention_backward", "Tensor o, Tensor do, Tensor stats, ", _empty_gradients),
):
    define_attention(_name, f"{_saved}str program, Tensor[] tensors", OPERATORS[_name], _empty)
