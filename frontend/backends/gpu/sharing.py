"""Lets small, independent launches of one kernel share a launch, with a row of the grid for each.

Such kernels take about as long to start as to run: the K and V projections of one token, the writes to their caches,
or the work on each layer's parameters. Kernels that read the same tensor may also be *variants*, whose generated code
differs, as the epilogues of the Q, K and V projections do.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import chain
from math import prod

from frontend.ir import Role, Value
from frontend.ir.sizes import is_fixed

from .arch.costs import stored_bytes
from .kernel import POINTER_BYTES, Argument, Kernel, TensorMap

MAX_MEMBERS, MAX_VARIANTS, MAX_PARAMETER_BYTES = 32, 3, 4096
MAX_TRAFFIC = 2**26  # bytes; beyond this, a launch costs little in comparison
MAX_EARLY_BYTES = 2**20  # of the workspace, which a kernel that moves earlier holds for longer
MAX_SPARE_BLOCKS = 2048  # a GPU starts about one in a nanosecond
_PRELUDE = '#include "prelude.cuh"\n'  # only macros come before it


def shared_launches(kernels: Sequence[Kernel]) -> list[list[int]]:
    """For each launch, the positions of its kernels. A kernel joins an earlier launch if no hazard lies between."""
    launches: list[list[int]] = []
    latest: dict[Hashable, int] = {}  # the last launch with each key
    written: dict[Value, int] = {}  # the last launch that writes each tensor
    touched: dict[Value, int] = {}  # and the last that reads or writes it
    for position, kernel in enumerate(kernels):
        writes, tensors = (set(map(_memory, values)) for values in (kernel.writes, kernel.values))
        hazard = max([-1, *(written.get(each, -1) for each in tensors), *(touched.get(each, -1) for each in writes)])
        keys = _keys(kernel)
        offers = (time for key in keys if (time := latest.get(key, -1)) > hazard)
        time = next((t for t in offers if _has_room([*(kernels[n] for n in launches[t]), kernel])), len(launches))
        if time == len(launches):
            launches.append([])
        launches[time].append(position)
        latest |= {key: max(time, latest.get(key, -1)) for key in keys}
        written |= dict.fromkeys(writes, time)
        touched |= {each: max(time, touched.get(each, -1)) for each in tensors}
    return launches


def joined(members: Sequence[Kernel]) -> Kernel:
    """The one launch of these kernels. Its parameter is an array of theirs; see KERNEL in prelude.cuh."""
    first = members[0]
    if len(members) == 1:
        return first
    if any(member.source != first.source for member in members):
        return joined(_as_variants(members))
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


def _as_variants(members: Sequence[Kernel]) -> list[Kernel]:
    """The same launches with one source, which has the code of all. A new first argument chooses among them."""
    sources = list(dict.fromkeys(member.source for member in members))
    numbers, threads = range(len(sources)), prod(members[0].block)
    lines = [
        sources[0].partition(_PRELUDE)[0] + _PRELUDE + '#include "variants.cuh"',
        *(f"namespace variant{n} {{\n{source.partition(_PRELUDE)[2]}}}" for n, source in enumerate(sources)),
        f"struct Params {{ i64 variant; union {{ {' '.join(f'variant{n}::Params of{n};' for n in numbers)} }}; }};",
        f"ENTRY({threads}, least({', '.join(f'variant{n}::RESIDENT_BLOCKS' for n in numbers)})) {{",
        *(f"  if (p.variant == {n}) variant{n}::run_variant(p.of{n});" for n in numbers),
        "}\n",
    ]
    text, size = "\n".join(lines), max(member.parameter_bytes for member in members)
    shared_bytes = max(member.shared_bytes for member in members)

    def arguments(member: Kernel) -> tuple[Argument, ...]:
        number = sources.index(member.source).to_bytes(POINTER_BYTES, "little")
        return number, *member.arguments, *([bytes(gap)] if (gap := size - member.parameter_bytes) else [])

    return [replace(each, source=text, shared_bytes=shared_bytes, arguments=arguments(each)) for each in members]


def _memory(value: Value) -> Value:
    return value.storage.in_place_of or value.storage


def _keys(kernel: Kernel) -> list[Hashable]:
    """Kernels can share a launch if they have a key in common."""
    if kernel.is_cooperative or kernel.is_custom or any(isinstance(each, TensorMap) for each in kernel.arguments):
        return []
    early = (value for value in kernel.writes if value.storage.role is Role.VIRTUAL)
    traffic = sum(map(stored_bytes, kernel.values)) - kernel.untouched_bytes
    if traffic > MAX_TRAFFIC or sum(map(stored_bytes, early)) > MAX_EARLY_BYTES:
        return []
    shape = () if kernel.allows_spare_blocks and is_fixed(*kernel.grid) else kernel.grid, kernel.block
    inputs = (*kernel.reads, *kernel.aligned_reads) if kernel.allows_variants else ()
    macros = kernel.source.partition(_PRELUDE)[0] if inputs else ""
    return [(kernel.source, shape, kernel.shared_bytes), *((macros, shape, value.storage) for value in inputs)]


def _has_room(members: Sequence[Kernel]) -> bool:
    parameter_bytes = max(members[0].parameter_bytes, members[-1].parameter_bytes) + 2 * POINTER_BYTES
    variants = len({member.source for member in members})
    if len(members) > min(MAX_MEMBERS, MAX_PARAMETER_BYTES // parameter_bytes) or variants > MAX_VARIANTS:
        return False
    blocks = [member.grid[0] for member in members]
    return not is_fixed(*blocks) or len(blocks) * max(blocks) - sum(blocks) <= MAX_SPARE_BLOCKS
