"""What a plan depends on besides its graph: torch.compile's arguments and PyTorch's global flags."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch


class Settings(NamedTuple):
    autotune: bool
    matmul_tf32: bool
    conv_tf32: bool

    @classmethod
    def current(cls, autotune: bool) -> Self:
        """`fp32_precision` also reflects the older `allow_tf32` flags and `set_float32_matmul_precision`."""
        cudnn: Any = torch.backends.cudnn
        # Every plan is deterministic, but which one autotuning picks depends on timing.
        autotune = autotune and not (torch.are_deterministic_algorithms_enabled() or cudnn.deterministic)
        if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":  # cuBLAS and cuDNN obey it, and so eager PyTorch does
            return cls(autotune, False, False)
        matmul = torch.backends.cuda.matmul.fp32_precision == "tf32"
        # Without cuDNN, PyTorch convolves by matmuls.
        return cls(autotune, matmul, cudnn.conv.fp32_precision == "tf32" if cudnn.enabled else matmul)


def wants_autotuning(mode: str | None, options: Mapping[str, Any]) -> bool:
    """The other modes and options tune Inductor's code generator, and are accepted so that programs need no edit."""
    return (mode or "").startswith("max-autotune") or bool(options.get("max_autotune", options.get("max-autotune")))
