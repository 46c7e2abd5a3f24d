"""Dropout, as a pure function of a seed.

A call draws one tensor of seeds from PyTorch's generator, and each mask has an entry of it. So `torch.manual_seed`
and activation checkpointing reproduce the masks, a replayed CUDA graph gets new ones, and the backward pass
regenerates them from the saved seeds.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils.checkpoint import CheckpointPolicy

from frontend.enums import DataType_t, RngDistribution_t
from frontend.errors import GraphNotSupportedError
from frontend.importing.dtypes import BOOL
from frontend.importing.model_tensor import ModelTensor
from frontend.ops.rng import Rng_attributes

from .stand_in import run_alone

# `custom_op` would add its own wrappers to every call of `seeds`.
_library = torch.library.Library("frontend", "FRAGMENT")
_library.define("seeds(int count, Device device) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_library.impl("seeds", lambda n, device: torch.randint(2**63 - 1, [n], device=device), "CompositeExplicitAutograd")
SEEDS = torch.ops.frontend.seeds.default


def _stand_in(seeds: Tensor, index: int, shape: Sequence[int], probability: float) -> Tensor:
    """Booleans that are true with this probability, from `seeds[index]`."""
    count = prod(shape)  # a longer stream starts with the same numbers, so a few lengths serve every shape
    (mask,) = run_alone(_random_mask, seeds[index, None], 0, (1 << count.bit_length(),), probability)
    return mask[:count].view(shape)


random_mask = torch.library.custom_op("frontend::random_mask", _stand_in, mutates_args=())
random_mask.register_fake(lambda seeds, index, shape, probability: seeds.new_empty(shape, dtype=torch.bool))


def _random_mask(seeds: ModelTensor, index: int, sizes: Sequence[int], probability: float) -> ModelTensor:
    attributes = Rng_attributes().set_distribution(RngDistribution_t.BERNOULLI).set_dim(sizes or [1])
    attributes.set_bernoulli_probability(probability)
    operands = [seeds.sliced(0, index, index + 1)]
    return seeds.scope.apply(
        lambda graph, seed: graph.rng(seed, 0, attributes), operands, BOOL, DataType_t.BOOLEAN, tuple(sizes)
    )


def _mask_for(x: Tensor, probability: float) -> Tensor | None:
    """None where we would not run the operators around it."""
    if x.device.type not in ("cpu", "cuda") or has_free_unbacked_symbols(x) or x.numel() == 0:
        return None
    mask: Tensor = random_mask(SEEDS(1, x.device), 0, x.shape, probability)
    return mask


def _native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if not 0 <= p <= 1 or not x.is_floating_point():
        return NotImplemented
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if p == 1 and x.is_cuda:  # on the CPU, eager multiplies by 0, and so keeps NaN
        return torch.zeros_like(x), torch.zeros_like(x, dtype=torch.bool)
    kept = _mask_for(x, 1 - p)
    return NotImplemented if kept is None else (x * kept * (1 / (1 - p) if p < 1 else 0), kept)


def _bernoulli_like(x: Tensor, p: float = 0.5, *, generator: Any = None) -> Any:
    """Dropout in place, dropout of whole channels and stochastic depth all use it."""
    mask = _mask_for(x, p) if generator is None and 0 <= p <= 1 else None
    return NotImplemented if mask is None else torch.zeros_like(x) + mask


def share_seeds(graph: fx.Graph) -> None:
    """Draws each pass's seeds at once, and tells the partitioner to save them and not the masks.

    The masks are numbered in order, unused ones too: reentrant checkpointing runs a function as an inference graph and
    again as a training graph, and both must draw the same.
    """
    groups = defaultdict[Any, list[fx.Node]](list)
    for node in graph.nodes:
        if node.target is SEEDS:
            groups[node.args[1], node.meta.get("partitioner_tag") == "is_backward"].append(node)
    for (device, is_backward), nodes in groups.items():
        shared, count = nodes[0], 0
        for node in nodes:
            for user in [user for user in node.users if user.op != "output"]:
                position = user.args.index(node)  # the index follows the seeds
                user.update_arg(position + 1, user.args[position + 1] + count)
                if user.target is torch.ops.frontend.random_mask.default:
                    user.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            count += node.args[0]
            if node is not shared:
                node.replace_all_uses_with(shared)
                graph.erase_node(node)
        shared.args = count, device
        shared.meta.pop("tensor_meta", None)
        shared.meta |= {"val": shared.meta["val"].new_empty(count), "recompute": CheckpointPolicy.MUST_SAVE}
        if not is_backward:  # first, so that it does not cut a run of our operators in two
            first = next(node for node in graph.nodes if node.op != "placeholder")
            if first is not shared:
                first.prepend(shared)


def check_seeds_are_saved(forward: fx.Graph, backward: fx.Graph) -> None:
    drawn = [
        {node.name for node in graph.nodes if node.target is SEEDS and node.users} for graph in (forward, backward)
    ]
    if drawn[0] & drawn[1]:
        raise GraphNotSupportedError(
            "the backward pass would draw other dropout masks than the forward pass, as PyTorch's partitioner did not "
            "save their seeds; set torch._functorch.config.activation_memory_budget above 0"
        )


OPERATORS: dict[str, Callable[..., Any]] = {"random_mask": _random_mask}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.native_dropout.default: _native_dropout,
    torch.ops.aten.bernoulli.p: _bernoulli_like,
}
