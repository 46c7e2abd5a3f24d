"""The Python API of NVIDIA's cudnn-frontend, on our graphs. `install()` makes `import cudnn` give this module.

docs/cudnn.md says what works, and what differs on purpose.
"""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from . import datatypes, wrapper
from .declaring import GraphContext, Node
from .decorators import graph, graph_cache, jit
from .enums import (
    FRONTEND_KNOB_TYPE_BASE,
    NodeType,
    attention_implementation,
    behavior_note,
    build_plan_policy,
    convolution_mode,
    cuda_graph_retention,
    data_type,
    diagonal_alignment,
    heur_mode,
    is_frontend_knob_type,
    knob_type,
    moe_grouped_matmul_mode,
    norm_forward_phase,
    numerical_note,
    reduction_mode,
    resample_mode,
    reshape_mode,
    scalar_type,
    tensor_reordering,
)
from .errors import cudnnGraphNotSupportedError, get_last_error_string
from .handles import (
    Handle,
    create_device_properties,
    create_handle,
    create_kernel_cache,
    destroy_handle,
    get_stream,
    set_stream,
)
from .plans import knob
from .running import pygraph
from .tensors import tensor
from .wrapper import Graph

# The frontend and backend releases whose API this follows. Programs choose their code paths by them.
# 9.27 would make FlashInfer ask for statistics in base 2, which cost more here than its own conversion does.
__version__ = "1.35.1"
_BACKEND = (9, 25, 0)
_compiled_module = sys.modules[__name__]
Tensor, handle = tensor, Handle

__all__ = [
    "FRONTEND_KNOB_TYPE_BASE",
    "Graph",
    "GraphContext",
    "Handle",
    "Node",
    "NodeType",
    "Tensor",
    "__version__",
    "attention_implementation",
    "backend_version",
    "backend_version_string",
    "behavior_note",
    "build_plan_policy",
    "convolution_mode",
    "create_device_properties",
    "create_handle",
    "create_kernel_cache",
    "cudnnGraphNotSupportedError",
    "cuda_graph_retention",
    "data_type",
    "datatypes",
    "destroy_handle",
    "diagonal_alignment",
    "get_last_error_string",
    "get_stream",
    "graph",
    "graph_cache",
    "handle",
    "heur_mode",
    "install",
    "is_frontend_knob_type",
    "jit",
    "knob",
    "knob_type",
    "moe_grouped_matmul_mode",
    "norm_forward_phase",
    "numerical_note",
    "pygraph",
    "reduction_mode",
    "resample_mode",
    "reshape_mode",
    "scalar_type",
    "sdpa_capabilities",
    "set_stream",
    "tensor",
    "tensor_reordering",
    "wrapper",
]


def backend_version() -> int:
    major, minor, patch = _BACKEND
    return 10000 * major + 100 * minor + patch


def backend_version_string() -> str:
    return ".".join(map(str, _BACKEND))


def sdpa_capabilities() -> frozenset[str]:
    """The optional features of NVIDIA's attention kernels in Python, of which there are none here."""
    return frozenset()


def __getattr__(name: str) -> Any:
    if name in ("ops", "experimental"):  # which import PyTorch
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"{__name__} has no {name!r}; it lacks cuDNN's kernels outside the graph API")


class _Aliases(MetaPathFinder, Loader):
    """Makes `import cudnn.ops` give our own module, rather than a second copy of it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_ours = name.startswith("cudnn.") and sys.modules.get("cudnn") is _compiled_module
        return ModuleSpec(name, self) if is_ours and find_spec(f"frontend.{name}") else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(f"frontend.{module.__name__}")


def install() -> None:
    """Makes `import cudnn` give this module, in this process."""
    own = sys.modules[__name__]
    if (other := sys.modules.get("cudnn", own)) is not own:
        raise RuntimeError(f"{other!r} is already imported; call install() before anything imports cudnn")
    if "cudnn" not in sys.modules:
        sys.meta_path.insert(0, _Aliases())
    sys.modules.update({"cudnn": own, "cudnn._compiled_module": own})
