"""ONNX models as networks. It needs the package onnx."""

from . import backend
from .loading import load

__all__ = ["backend", "load"]
