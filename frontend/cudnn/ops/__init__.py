"""cuDNN's operators on PyTorch tensors. Autograd and `torch.compile` see through them."""

from . import norm
from .convolutions import b2b_causal_conv1d, causal_conv1d, causal_conv1d_nwh, causal_conv1d_update

__all__ = ["b2b_causal_conv1d", "causal_conv1d", "causal_conv1d_nwh", "causal_conv1d_update", "norm"]
