"""Attention's dropout on the GPU: its constants, and the kernel that writes its mask out. See dropout.cuh."""

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.codegen.access import Access
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.elementwise.kernel import Work
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div
from frontend.ir.loops import Nest, Side, axis_loops
from frontend.ops.attention.dropout import ROUNDS, DropoutMask
from frontend.planner.candidate import Candidate


def define_dropout(source: Source, op: DropoutMask | None) -> None:
    source.constants(HAS_DROPOUT=bool(op), ROUNDS=ROUNDS)
    source.macro("THRESHOLD", f"{op.threshold if op else 0}ll")
    _, heads, queries, keys = op.dims if op else (0,) * 4
    sizes = dict(mask_heads=heads, query_groups=4 * ceil_div(queries, 16), key_groups=4 * ceil_div(keys, 16))
    for name, size in sizes.items():
        source.integer(name, size, is_dynamic=bool(op))


def dropout_mask(group: Group, target: Target) -> list[Candidate]:
    assert group.anchor and isinstance(op := group.anchor.op, DropoutMask)
    free = axis_loops(op.dims)
    work = Work("dropout_mask", group, Nest.of([[0] * len(v.dims) for v in group.anchor.inputs], free, column=free))

    def configure(source: Source) -> None:
        Access.counter(op.dims, work.arranged.output).define(source, "Counter", Side.COLUMN, 1, None)
        source.divisor("queries", op.dims[2])
        source.divisor("keys", op.dims[3])
        define_dropout(source, op)

    return [work.candidate(target, configure)]
