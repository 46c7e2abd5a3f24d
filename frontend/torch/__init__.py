"""`torch.compile(model, backend="frontend")`. It needs the package torch."""

from .compiler import backend
from .explaining import explain
from .partition import fallbacks

__all__ = ["backend", "explain", "fallbacks"]
