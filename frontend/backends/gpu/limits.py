"""Checks a kernel's launch against the limits of a GPU, as the CUDA programming guide lists them."""

import re
from math import prod

from frontend.errors import GraphNotSupportedError
from frontend.ops.custom import MAX_GRID, MAX_THREADS

from .arch.target import Target
from .kernel import Kernel

MAX_PARAMETER_BYTES = 32764


def check_limits(kernel: Kernel, target: Target) -> None:
    """Raises if the GPU cannot launch the kernel."""
    threads = prod(kernel.block)
    limits = [
        *((blocks, most, "blocks") for blocks, most in zip(kernel.grid, MAX_GRID, strict=False)),
        (threads, MAX_THREADS, "threads in a block"),
        (kernel.shared_bytes, target.shared_bytes, "bytes of shared memory"),
        (kernel.parameter_bytes, MAX_PARAMETER_BYTES, "bytes of parameters"),
        (_cluster_size(kernel), target.max_cluster_size, "blocks in a cluster"),
    ]
    if kernel.is_cooperative:  # registers are no limit here, as the kernel's launch bounds make them fit
        per_sm = min(target.blocks_by_memory(kernel.shared_bytes), target.threads_per_sm // threads)
        limits.append((prod(kernel.grid), target.sms * per_sm, "blocks resident at once"))
    for needed, most, what in limits:
        if needed > most:
            raise GraphNotSupportedError(f"{kernel.name} needs {needed:,} {what}, but {target.name} allows {most:,}")


def _cluster_size(kernel: Kernel) -> int:
    """The cluster size is no part of the launch: prelude.cuh compiles this macro into the kernel."""
    found = re.search(r"^#define CLUSTER_SIZE (\d+)$", kernel.source, re.MULTILINE)
    return int(found[1]) if found else 1
