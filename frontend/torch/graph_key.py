"""The key under which AOTAutograd's result for one of Dynamo's graphs is kept."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails
from torch._functorch._aot_autograd.utils import top_saved_tensors_hooks
from torch._inductor.codecache import FxGraphHashDetails
from torch._ops import OpOverload, OpOverloadPacket

from frontend.runtime import disk_cache

from .settings import Settings

_PYTORCH_NAMESPACES = {"aten", "prims", "_c10d_functional"}


class _BackendDetails(FxGraphHashDetails):  # type: ignore[misc]
    """Stands in for Inductor's part of the key, which takes a second to import its code generators and hash them."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], *_: Any) -> None:
        self.gm, self.example_inputs, self.tag = module, inputs, torch.compiler.config.cache_key_tag
        self.inductor_config = torch._inductor.config.save_config_portable()  # the partitioner reads some of it


class KeyDetails(AOTAutogradCacheDetails, _BackendDetails):  # type: ignore[misc]
    """What AOTAutograd hashes: its own settings, and then, through `super`, the back end's."""

    def get_triton_source_codes_from_gm(self, gm: fx.GraphModule) -> list[str]:
        """Only custom operators have any, and those have no key."""
        return []


def has_key(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """No key would notice an edit of a custom operator or a tensor subclass, or new values in a graph's own tensors."""
    graphs = [each for each in module.modules() if isinstance(each, fx.GraphModule)]
    targets = {node.target for each in graphs for node in each.graph.nodes}
    namespaces = {str(each).partition(".")[0] for each in targets if isinstance(each, OpOverload | OpOverloadPacket)}
    packages = {type(x).__module__.partition(".")[0] for x in inputs if torch.is_tensor(x)}
    held = [attrgetter(node.target)(each) for each in graphs for node in each.graph.find_nodes(op="get_attr")]
    is_bare = len(graphs) == len(list(module.modules())) and all(isinstance(each, fx.GraphModule) for each in held)
    return namespaces <= _PYTORCH_NAMESPACES and packages <= {"torch"} and is_bare


def software() -> str:
    """A digest of the code that traces and plans, and of the tag by which users set PyTorch's caches apart."""
    versions = torch.__version__, str(torch.version.git_version), np.__version__
    return disk_cache.digest(disk_cache.sources(), *versions, torch.compiler.config.cache_key_tag)


def tag_for(inputs: Sequence[Any], settings: Settings) -> str:
    """A digest of what else tracing depends on."""
    cuda = torch.backends.cuda
    attention = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled, cuda.math_sdp_enabled
    gpus = sorted({x.device.index for x in inputs if torch.is_tensor(x) and x.is_cuda})
    state = (
        settings,
        _sharing(inputs),
        [torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")],
        [is_enabled() for is_enabled in (*attention, cuda.fp16_bf16_reduction_math_sdp_allowed)],
        torch._C._get_sdp_priority_order(),
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
        bool(top_saved_tensors_hooks()),
        torch.backends.cudnn.enabled,
        torch.backends.mkldnn.enabled,
        # The architecture decides which attention PyTorch takes, and "cuda" means the current GPU.
        torch.cuda.is_initialized() and (torch.cuda.current_device(), [*map(torch.cuda.get_device_capability, gpus)]),
    )
    return disk_cache.digest(software(), repr(state))


def _sharing(inputs: Sequence[Any]) -> list[list[tuple[int, int]]]:
    """For each storage that holds several inputs, their positions and offsets."""
    by_storage: dict[int, list[tuple[int, int]]] = {}
    for position, x in enumerate(inputs):
        if torch.is_tensor(x) and torch._C._has_storage(x):
            by_storage.setdefault(x.untyped_storage()._cdata, []).append((position, x.storage_offset()))
    return [each for each in by_storage.values() if len(each) > 1]
