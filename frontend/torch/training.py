"""Splits the joint graph of a training step into its two passes."""

from typing import Any

from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition

from .bundles import bundle_saved
from .complex_products import use_real_products
from .dropout import check_seeds_are_saved, share_seeds
from .equalities import guard_simple_causes
from .flex import replace_flex_attention
from .grouped_heads import group_heads
from .linear_loss import fuse_linear_losses
from .mutation import check_updates_through_windows, save_old_values
from .paired_attention import pair_attention, restore_boolean_masks
from .ratios import divide_sizes_in_kernels
from .restating import restate
from .symbols import mark_misshapen
from .written_attention import fuse_written_attention


def use_own_operators(module: fx.GraphModule) -> None:
    """Rewrites a joint graph or an inference graph, so that both draw the same masks."""
    check_updates_through_windows(module.graph)
    guard_simple_causes(module.graph)
    mark_misshapen(module.graph)
    divide_sizes_in_kernels(module.graph)
    use_real_products(module.graph)
    replace_flex_attention(module)
    restore_boolean_masks(module.graph)
    pair_attention(module.graph)
    fuse_linear_losses(module.graph)
    share_seeds(module.graph)
    module.recompile()


def split_step(joint: fx.GraphModule, *arguments: Any, **keywords: Any) -> Any:
    """Splits a training step into its two passes. The backward one recomputes what is cheaper than saving."""
    use_own_operators(joint)
    fuse_written_attention(joint)
    group_heads(joint.graph)
    restate(joint.graph)
    forward, backward = min_cut_rematerialization_partition(joint, *arguments, **keywords)
    check_seeds_are_saved(forward.graph, backward.graph)
    save_old_values(joint, forward, backward, keywords["num_fwd_outputs"])
    bundle_saved(forward, backward, keywords["num_fwd_outputs"])
    return forward, backward
