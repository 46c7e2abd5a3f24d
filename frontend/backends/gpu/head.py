"""Cuts off a long plan's head: the kernels that keep the GPU busy while the host readies the tensors of the others."""

from collections.abc import Sequence
from itertools import accumulate, takewhile
from math import prod

from frontend.ir import Role
from frontend.ir.sizes import typical

from .arch.costs import LAUNCH_MICROSECONDS, stored_bytes
from .arch.target import Target
from .kernel import Kernel

MIN_KERNELS, MAX_SHARE = 64, 1 / 4
# The host's time to check an input, to allocate an output and to launch a kernel in a CUDA graph.
HOST_MICROSECONDS, NODE_MICROSECONDS = {Role.INPUT: 0.4, Role.OUTPUT: 2.5}, 0.3
THREAD_BYTES = 4096  # a gather or a scatter leaves most of a large tensor alone, which shows in its few threads


def head_length(kernels: Sequence[Kernel], target: Target) -> int:
    """The GPU waits while the head's own tensors are readied, so it is as short as will do; 0 for a short plan."""
    if len(kernels) < MIN_KERNELS:
        return 0
    tensors = {tensor for kernel in kernels for tensor in kernel.tensors}
    host = NODE_MICROSECONDS * len(kernels) + sum(HOST_MICROSECONDS.get(tensor.role, 0) for tensor in tensors)
    ends = accumulate(_microseconds(kernel, target) for kernel in kernels[: int(MAX_SHARE * len(kernels)) - 1])
    return 1 + len(list(takewhile(lambda end: end < host, ends)))


def _microseconds(kernel: Kernel, target: Target) -> float:
    threads = typical(prod(kernel.grid)) * prod(kernel.block)
    traffic = min(sum(map(stored_bytes, kernel.values)), THREAD_BYTES * threads)
    return LAUNCH_MICROSECONDS + traffic / target.bytes_per_microsecond
