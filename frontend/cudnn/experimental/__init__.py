"""What cuDNN calls experimental."""

from . import ops

__all__ = ["ops"]
