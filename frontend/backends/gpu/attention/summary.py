"""The kernel that summarizes a mask by blocks, and the functions through which attention reads the summary."""

from collections.abc import Mapping
from math import prod

from frontend.backends.gpu.arch.costs import memory_microseconds
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import struct
from frontend.backends.gpu.codegen.expressions import instructions
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import Kernel
from frontend.ir import Value
from frontend.ir.group import Group
from frontend.ir.layout import broadcast_strides, ceil_div
from frontend.ir.sizes import typical
from frontend.ops.attention.masks import BLOCK, MaskSummary
from frontend.planner.candidate import Candidate

from .scores import SIDES, define_functions

THREADS = 128
_LANES_PER_SM, _INSTRUCTIONS = 128, 8  # the latter for each score, beyond the mask's own


def summarize(group: Group, target: Target) -> list[Candidate]:
    assert (node := group.anchor) and isinstance(op := node.op, MaskSummary)

    def kernels(config: None) -> list[Kernel]:
        source = Source(op.label)
        source.constants(THREADS=THREADS)
        for name, size in dict(blocks=prod(op.dims), queries=op.extents[2], keys=op.extents[3]).items():
            source.integer(name, size)
        for name, size in zip(("heads", "query_blocks", "key_blocks"), op.dims[1:], strict=True):
            source.divisor(name, size)
        for name, value in zip(("Flags", "QueryBits", "KeyBits"), node.outputs, strict=True):
            if value in group.stores:
                pointer = source.pointer(name.lower(), value, is_written=True)
                source.define(struct(name, [f"static DEVICE auto address(const Params& p) {{ return {pointer}; }}"]))
            else:
                source.define(f"using {name} = void;")
        define_functions(source, op.scoring.called_with(node.inputs), op.extents, {})
        return [source.kernel("attention_summary.cuh", ceil_div(prod(op.dims), THREADS // 32), THREADS)]

    cycles = typical(prod(op.dims)) * BLOCK**2 * (_INSTRUCTIONS + instructions(op.scoring.nodes)) / _LANES_PER_SM
    microseconds = max(cycles / target.sms / target.megahertz, memory_microseconds(node.inputs, target))
    return [Candidate((op.label,), None, target.launch_microseconds + microseconds, kernels)]


def define_summary(source: Source, inputs: Mapping[str, Value], is_transposed: bool) -> None:
    """Defines `flags_at` and `bits_at`, which give the address of a score's block."""
    flags, bits = inputs.get("flags"), inputs.get("key_bits" if is_transposed else "query_bits")
    source.constants(HAS_SUMMARY=bool(flags), HAS_BITS=bool(bits))
    block = "0"
    if flags:
        strides = broadcast_strides(flags.dims, flags.strides, 4)
        indices = (
            f"at[{side.name}]" if axis < 2 else f"Index(u32(at[{side.name}]) / {BLOCK})"
            for axis, side in enumerate(SIDES)
        )
        terms = [
            f"{index} * {source.integer(f'flags{n}', strides[n], n < 3)}"
            for n, index in enumerate(indices)
            if strides[n]
        ]
        block = " + ".join(terms) or "0"
    for name, dtype, value, size in (("flags", "u8", flags, 1), ("bits", "int", bits, BLOCK)):
        address = f"{source.pointer(name, value)} + ({block}) * {size}" if value else "nullptr"
        source.define(f"DEVICE const {dtype}* {name}_at(const Params& p, const Point& at) {{ return {address}; }}")
