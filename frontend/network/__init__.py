"""Networks stated by names, with ONNX's operators."""

from .network import Network

__all__ = ["Network"]
