"""Lets a kernel write a result over a large temporary that it reads for the last time.

So the gradient of some logits needs no memory of its own, and a sum of products grows in the output that it ends in.
"""

from collections.abc import Callable, Sequence
from math import prod

from frontend.ir import Role, Value
from frontend.ir.dtypes import TYPES
from frontend.ir.sizes import typical

from .kernel import Kernel

MIN_BYTES = 2**27  # a smaller temporary has little bearing on the peak of memory


def overwriting(kernels: Sequence[Kernel], may_hold: Callable[[Value], bool]) -> list[Kernel]:
    """The same launches, with each such temporary in its result's memory. `may_hold` can rule out an output."""
    firsts, lasts = dict[Value, Kernel](), dict[Value, Kernel]()
    for kernel in kernels:
        for tensor in kernel.tensors:
            firsts.setdefault(tensor, kernel)
            lasts[tensor] = kernel
    homes = dict[Value, Value]()
    for kernel in reversed(kernels):
        dying = [old for old in kernel.aligned_reads if lasts[old.storage] is kernel and _is_large_temporary(old)]
        if not dying or kernel.is_shared:
            continue
        fresh = [new for new in kernel.writes if firsts[new.storage] is kernel and _is_alone(new, kernel)]
        fresh = [new for new in fresh if new.storage.role is Role.VIRTUAL or may_hold(new.storage)]
        for old in dying:
            if _is_alone(old, kernel) and (new := next((new for new in fresh if _fits(old, new)), None)):
                fresh.remove(new)
                homes[old.storage] = homes.get(new.storage, new.storage)
    return [kernel.moved(homes) if homes.keys() & kernel.tensors else kernel for kernel in kernels]


def _is_large_temporary(value: Value) -> bool:
    return value.storage.role is Role.VIRTUAL and typical(value.nbytes) >= MIN_BYTES


def _is_alone(value: Value, kernel: Kernel) -> bool:
    """Whether it spans all of its storage, which the kernel touches in no other way."""
    return kernel.tensors.count(value.storage) == 1 and value.nbytes == value.storage.nbytes


def _fits(old: Value, new: Value) -> bool:
    """The gaps between an output's elements belong to the caller, so it must have none."""
    has_gaps = new.nbytes != prod(new.dims) * TYPES[new.dtype].size
    is_alike = old.dtype is new.dtype and old.lies_like(new) and new.storage.alignment >= old.storage.alignment
    return is_alike and (new.storage.role is Role.VIRTUAL or not has_gaps)
