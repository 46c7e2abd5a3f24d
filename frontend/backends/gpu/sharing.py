"""Lets small, independent launches of one kernel share a launch, with a row of the grid for each.

Such kernels take about as long to start as to run: the K and V projections of one token, the writes to their caches,
or the work on each layer's parameters.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import chain

from frontend.ir import Role, Value
from frontend.ir.sizes import is_fixed

from .arch.costs import stored_bytes
from .kernel import POINTER_BYTES, Kernel, TensorMap

MAX_MEMBERS, MAX_PARAMETER_BYTES = 32, 4096
MAX_TRAFFIC = 2**24  # bytes; beyond this, a launch costs little in comparison
MAX_EARLY_BYTES = 2**20  # of the workspace, which a kernel that moves earlier holds for longer
MAX_SPARE_BLOCKS = 2048  # a GPU starts about one in a nanosecond


def shared_launches(kernels: Sequence[Kernel]) -> list[list[int]]:
    """For each launch, the positions of its kernels. A kernel joins an earlier launch if no hazard lies between."""
    launches: list[list[int]] = []
    latest: dict[Hashable, int] = {}  # the last launch of each kernel
    written: dict[Value, int] = {}  # the last launch that writes each tensor
    touched: dict[Value, int] = {}  # and the last that reads or writes it
    for position, kernel in enumerate(kernels):
        writes, tensors = (set(map(_memory, values)) for values in (kernel.writes, kernel.values))
        hazard = max([-1, *(written.get(each, -1) for each in tensors), *(touched.get(each, -1) for each in writes)])
        time = latest.get(key := _key(kernel), -1)
        if time <= hazard or not _has_room([*(kernels[member] for member in launches[time]), kernel]):
            time = latest[key] = len(launches)
            launches.append([])
        launches[time].append(position)
        written |= dict.fromkeys(writes, time)
        touched |= {each: max(time, touched.get(each, -1)) for each in tensors}
    return launches


def joined(members: Sequence[Kernel]) -> Kernel:
    """The one launch of these kernels. Its parameter is an array of theirs; see KERNEL in prelude.cuh."""
    first = members[0]
    if len(members) == 1:
        return first
    padding = [bytes(gap)] if (gap := -first.parameter_bytes % POINTER_BYTES) else []
    return replace(
        first,
        source=f"#define MEMBERS {len(members)}\n{first.source}",
        grid=(max({member.grid[0] for member in members}), len(members)),  # named sizes are equal, and not compared
        arguments=tuple(argument for member in members for argument in (*member.arguments, *padding)),
        writes=tuple(chain.from_iterable(member.writes for member in members)),
        reads=tuple(chain.from_iterable(member.reads for member in members)),
        aligned_reads=tuple(chain.from_iterable(member.aligned_reads for member in members)),
    )


def _memory(value: Value) -> Value:
    return value.storage.in_place_of or value.storage


def _key(kernel: Kernel) -> Hashable:
    """Equal for kernels that can share a launch."""
    if kernel.is_cooperative or kernel.is_custom or any(isinstance(each, TensorMap) for each in kernel.arguments):
        return kernel
    early = (value for value in kernel.writes if value.storage.role is Role.VIRTUAL)
    if sum(map(stored_bytes, kernel.values)) > MAX_TRAFFIC or sum(map(stored_bytes, early)) > MAX_EARLY_BYTES:
        return kernel
    grid = () if kernel.allows_spare_blocks and is_fixed(*kernel.grid) else kernel.grid
    return kernel.source, grid, kernel.block, kernel.shared_bytes


def _has_room(members: Sequence[Kernel]) -> bool:
    if len(members) > min(MAX_MEMBERS, MAX_PARAMETER_BYTES // (members[0].parameter_bytes + POINTER_BYTES)):
        return False
    blocks = [member.grid[0] for member in members]
    return not is_fixed(*blocks) or len(blocks) * max(blocks) - sum(blocks) <= MAX_SPARE_BLOCKS
