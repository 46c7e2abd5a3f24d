"""`torch.compile(model, backend="frontend")`. It needs the package torch."""

from .compiler import backend, fallbacks

__all__ = ["backend", "fallbacks"]
