"""Splits the joint graph of a training step into its two passes."""

from typing import Any

from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition

from .mutation import save_old_values
from .paired_attention import pair_attention


def split_step(joint: fx.GraphModule, *arguments: Any, **keywords: Any) -> Any:
    """Splits a training step into its two passes. The backward one recomputes what is cheaper than saving."""
    pair_attention(joint)
    forward, backward = min_cut_rematerialization_partition(joint, *arguments, **keywords)
    save_old_values(joint, forward, backward, keywords["num_fwd_outputs"])
    return forward, backward
