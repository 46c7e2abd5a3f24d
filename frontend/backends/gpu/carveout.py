"""How much of an SM's L1 a launch asks to have as shared memory.

The driver's default makes room for as many blocks as could be resident, however few the grid has. With programmatic
dependent launch that costs twice. Blocks pile up on the SMs that have room first, and leave others idle. And an SM that
never drains keeps the setting, so the next kernels get too little L1 for their loads in flight.
"""

from math import prod

from frontend.ir.layout import ceil_div
from frontend.ir.sizes import is_fixed

from .arch.target import RESERVED_BYTES, Target
from .kernel import Kernel

MIN_BYTES = 8192  # for each block; with less, the default leaves most of L1 alone
SPARE_BYTES = 16384  # for the blocks of the kernels before and after


def carveout(kernel: Kernel, target: Target) -> int | None:
    """The percentage that an even share of the blocks needs, or None for the default."""
    if kernel.shared_bytes < MIN_BYTES or not is_fixed(*kernel.grid) or kernel.is_cooperative or kernel.has_clusters:
        return None
    blocks = ceil_div(prod(kernel.grid), target.sms)
    if blocks >= target.blocks_by_memory(kernel.shared_bytes):
        return None
    needed = blocks * (kernel.shared_bytes + RESERVED_BYTES) + SPARE_BYTES
    return min(100, ceil_div(100 * needed, target.shared_bytes + RESERVED_BYTES))
