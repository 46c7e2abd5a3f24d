"""Prefix sums. Long lines take three steps: sum each chunk, scan those totals, and scan each chunk from its start."""

from dataclasses import dataclass, replace
from math import prod

from frontend.backends.gpu.arch.costs import memory_microseconds
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.fused import define_epilogue
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import Kernel
from frontend.ir import Value
from frontend.ir.dtypes import TYPES
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div, packed, resized
from frontend.ir.loops import Side, axis_loops, count
from frontend.ir.sizes import typical
from frontend.ops.scan import Scan
from frontend.planner.candidate import Candidate

from .walks import along, by_stride

THREADS, WARP = 128, 32
MAX_ITEMS = 8  # the loads that a thread has in flight
CHUNK_STEPS, MAX_WHOLE_STEPS = 4, 8  # loop steps in a chunk, and in a line that is too short to cut
ENOUGH_THREADS = 2**15  # to keep the memory busy without cutting lines


def scan(group: Group, target: Target) -> Candidate:
    node = group.anchor
    assert node and isinstance(op := node.op, Scan)
    (x,), length = node.inputs, typical(op.dims[op.axis])
    lines = prod(map(typical, resized(x.dims, op.axis, 1)))
    # Adjacent threads read adjacent memory: along a line if that is contiguous, and otherwise across the lines.
    is_across = lines >= WARP and any(
        typical(dim) > 1 and 0 < typical(stride) < typical(x.strides[op.axis])
        for dim, stride in zip(x.dims, x.strides, strict=True)
    )
    lanes = 1 if is_across else min(WARP, 1 << (length - 1).bit_length())
    items = min(MAX_ITEMS, ceil_div(length, lanes))
    if length <= MAX_WHOLE_STEPS * items * lanes or lines * lanes >= ENOUGH_THREADS:
        return _Pass(group, op, lanes, items, op.dims[op.axis], 1).candidate(target)

    chunk = CHUNK_STEPS * items * lanes
    dims = resized(x.dims, op.axis, chunks := ceil_div(op.dims[op.axis], chunk))
    totals, starts = (Value(node.name, dims, packed(dims, x.order), node.arithmetic) for _ in range(2))
    summing = _Pass(Group.of(replace(node, outputs=(totals,))), op, lanes, items, chunk, chunks, is_total=True)
    middle = replace(node, op=Scan(dims, op.axis, is_exclusive=True), inputs=(totals,), outputs=(starts,))
    last = _Pass(group, op, lanes, items, chunk, chunks, starts)
    return last.candidate(target).between([summing.candidate(target), scan(Group.of(middle), target)])


@dataclass(frozen=True)
class _Pass:
    """One launch of scan.cuh."""

    group: Group
    op: Scan
    lanes: int
    items: int
    chunk: int
    chunks: int
    starts: Value | None = None
    is_total: bool = False

    def candidate(self, target: Target) -> Candidate:
        memory = memory_microseconds([self.group.nodes[0].inputs[0], *self.group.loads, *self.group.stores], target)
        latency = target.load_microseconds * ceil_div(typical(self.chunk), self.items * self.lanes)
        return Candidate(("scan",), None, target.launch_microseconds + max(memory, latency), lambda _: [self._kernel()])

    def _kernel(self) -> Kernel:
        source, node, op = Source(self.op.label), self.group.nodes[0], self.op
        (x,), loops = node.inputs, axis_loops(resized(op.dims, op.axis, 1))
        lines = by_stride(dict(zip(loops, x.strides, strict=True)))
        source.constants(THREADS=THREADS, LANES=self.lanes, ITEMS=self.items, IS_TOTAL=self.is_total)
        source.constants(HAS_STARTS=bool(self.starts), IS_REVERSE=op.is_reverse, IS_EXCLUSIVE=op.is_exclusive)
        source.divisor("lines", count(lines))
        for name, size in (("length", op.dims[op.axis]), ("chunk", self.chunk), ("chunks", self.chunks)):
            source.integer(name, size)
        source.reaches(row_groups := count(lines) * self.chunks)
        source.define(f"using Accumulator = {TYPES[node.arithmetic].cuda};\n")
        Access(x, along(x, op.axis, lines, loops)).define_input(source, "A", Side.COLUMN, 1)
        if self.starts:
            Access(self.starts, along(self.starts, op.axis, lines, loops)).define_input(
                source, "Starts", Side.COLUMN, 1
            )
        else:
            source.define("using Starts = A;")
        define_epilogue(source, self.group, along(node.outputs[0], op.axis, lines, loops))
        return source.kernel("scan.cuh", ceil_div(row_groups, THREADS // self.lanes), THREADS)
