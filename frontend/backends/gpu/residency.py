"""Spreads a small grid evenly over the SMs, by the shared memory that its launch asks for.

With programmatic dependent launch, blocks pile up on the SMs that have room first, and the others then idle. An SM that
never drains also keeps its carveout, the share of L1 that is shared memory. The default is for as many blocks as could
be resident, which leaves the next kernels too little L1 for their loads in flight.
"""

from math import prod
from typing import NamedTuple

from frontend.ir.layout import ceil_div, round_up
from frontend.ir.sizes import is_fixed

from .arch.target import RESERVED_BYTES, Target
from .kernel import Kernel

MIN_BYTES = 8192  # blocks with less shared memory are padded, until only their share fits in PADDED_CARVEOUT
PADDED_CARVEOUT, GRANULE = 32768, 128  # in bytes: a size that every architecture has, and the unit of allocation
MIN_PADDED_BLOCKS = 2  # with fewer, a tiny grid could not all start early on the idle SMs
SPARE_BYTES = 16384  # for the blocks of the kernels before and after


class Residency(NamedTuple):
    shared_bytes: int  # for each block
    carveout: int | None = None  # a percentage, or None for the default


def residency(kernel: Kernel, target: Target) -> Residency:
    default, whole = Residency(kernel.shared_bytes), target.shared_bytes + RESERVED_BYTES
    if not is_fixed(*kernel.grid) or kernel.is_cooperative or kernel.has_clusters or kernel.is_custom:
        return default
    blocks = ceil_div(prod(kernel.grid), target.sms)
    most = min(target.blocks_by_memory(kernel.shared_bytes), target.threads_per_sm // prod(kernel.block))
    if prod(kernel.grid) == 1 or blocks >= most:
        return default
    if kernel.shared_bytes >= MIN_BYTES:
        needed = blocks * (kernel.shared_bytes + RESERVED_BYTES) + SPARE_BYTES
        return Residency(kernel.shared_bytes, min(100, ceil_div(100 * needed, whole)))
    padded = round_up(PADDED_CARVEOUT // (max(blocks, MIN_PADDED_BLOCKS) + 1) + 1, GRANULE)
    if padded < kernel.shared_bytes + RESERVED_BYTES or padded * blocks > PADDED_CARVEOUT:
        return default
    return Residency(padded - RESERVED_BYTES, 100 * PADDED_CARVEOUT // whole)
