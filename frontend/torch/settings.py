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
        """Every call reads the flags, so it skips the slow properties of `torch.backends`.

        `fp32_precision` also reflects the older `allow_tf32` flags and `set_float32_matmul_precision`.
        """
        # Every plan is deterministic, but which one autotuning picks depends on timing.
        autotune = autotune and not (torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic)
        if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":  # cuBLAS and cuDNN obey it, and so eager PyTorch does
            return cls(autotune, False, False)
        precision = torch._C._get_fp32_precision_getter
        convolving = "conv" if torch._C._get_cudnn_enabled() else "matmul"  # as PyTorch does without cuDNN
        return cls(autotune, precision("cuda", "matmul") == "tf32", precision("cuda", convolving) == "tf32")


def wants_autotuning(mode: str | None, options: Mapping[str, Any]) -> bool:
    """The other modes and options tune Inductor's code generator, and are accepted so that programs need no edit."""
    return (mode or "").startswith("max-autotune") or bool(options.get("max_autotune", options.get("max-autotune")))
