"""Adds up the many partial sums of a filter's gradient, in a fixed order."""

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.elementwise import kernel as elementwise
from frontend.ir import Value
from frontend.ir.group import Group
from frontend.ir.layout import ceil_div
from frontend.ir.loops import Loop, Loops, Nest, count, flat
from frontend.ops.nested import remap, temporary
from frontend.planner.candidate import Candidate

from .tiling import sum_of_splits

MERGED_PARTS = 32  # the most partial sums that one thread adds in the first merging kernel


def parts(most: int) -> Loops:
    """The loops over nearly so many partial sums: that of the second merging kernel, and that of the first."""
    outer = ceil_div(most, MERGED_PARTS)
    return Loop("outer", outer), Loop("inner", most // outer)


def merged(group: Group, nest: Nest, partials: Value, parts: Loops, weights: Loops, target: Target) -> list[Candidate]:
    """The kernels that add up the partial sums: two if there are many, or else one."""
    (outer, inner), at, steps = parts, [flat(parts), flat(weights)], []
    if outer.extent > 1:
        fewer, fewer_at = temporary((outer.extent, count(weights)), partials.dtype), [flat([outer]), flat(weights)]
        adding = Nest.of([at], fewer_at, column=[outer, *weights], k=[inner])
        steps.append(elementwise.copy(remap("sum_of_splits", partials, fewer, adding), target))
        partials, at, parts = fewer, fewer_at, (outer,)
    adding = Nest.of([at], nest.output.indices, column=weights, k=parts)
    return [*steps, sum_of_splits(group, partials, adding, target)]
