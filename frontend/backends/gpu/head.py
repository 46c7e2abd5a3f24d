"""Cuts off a long plan's head: the kernels that keep the GPU busy while the host readies the tensors of the others."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, takewhile
from math import prod

from frontend.ir import Role
from frontend.ir.sizes import typical

from .arch.costs import stored_bytes
from .arch.target import Target
from .kernel import Kernel

MIN_KERNELS, MAX_SHARE = 64, 1 / 3
# A slow host's microseconds for the tail, and for each input, output and kernel. A head that is too short leaves the
# GPU idle, which costs several times what too long a one does.
STARTING, CHECKING, ALLOCATING, LAUNCHING = 25, 0.45, 1.6, 0.15
THREAD_BYTES = 4096  # a gather or a scatter leaves most of a large tensor alone, which shows in its few threads


def head_length(kernels: Sequence[Kernel], target: Target) -> int:
    """The GPU waits while the head's own tensors are readied, so it is as short as will do; 0 for a short plan."""
    if len(kernels) < MIN_KERNELS:
        return 0
    tensors = {tensor for kernel in kernels for tensor in kernel.tensors}
    roles = Counter(tensor.role for tensor in tensors if not tensor.in_place_of)
    host = STARTING + CHECKING * roles[Role.INPUT] + ALLOCATING * roles[Role.OUTPUT] + LAUNCHING * len(kernels)
    ends = accumulate(_microseconds(kernel, target) for kernel in kernels[: int(MAX_SHARE * len(kernels)) - 1])
    return 1 + len(list(takewhile(lambda end: end < host, ends)))


def _microseconds(kernel: Kernel, target: Target) -> float:
    threads = typical(prod(kernel.grid)) * prod(kernel.block)
    traffic = min(sum(map(stored_bytes, kernel.values)), THREAD_BYTES * threads)
    return target.launch_microseconds + traffic / target.bytes_per_microsecond
