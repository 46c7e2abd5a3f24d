"""`torch.compile(model, backend="frontend")`, and a graph as a PyTorch operator. It needs the package torch."""

import torch

OLDEST_PYTORCH = "2.11"  # as in pyproject.toml
# This comes first, as the imports below may fail on an older version. Its nightly builds pass.
if torch.__version__ < f"{OLDEST_PYTORCH}.0.dev0":
    raise ImportError(f"frontend.torch needs PyTorch {OLDEST_PYTORCH} or newer, but this is {torch.__version__}")

from .compiler import backend  # noqa: E402
from .explaining import explain  # noqa: E402
from .graph_function import function  # noqa: E402
from .partition import fallbacks  # noqa: E402

__all__ = ["backend", "explain", "fallbacks", "function"]
