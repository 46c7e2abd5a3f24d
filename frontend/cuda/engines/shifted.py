"""Whole vectors from rows that start anywhere, as those of odd lengths do.

A shifted sweep starts at the aligned address before its row, so that its first and last vectors hang over the ends.
An operand that all the rows share is then misaligned for most of them, and so is copied once for each lead.
"""

from collections.abc import Sequence

from ...backend import Candidate
from ...layout import round_up
from ...loops import Loop, Nest, Side, count
from ...ops.nested import remap, temporary
from ..access import VECTOR_BYTES, Access
from ..source import Source
from ..target import Target
from . import threads


def is_possible(largest: Access, full: Sequence[Access], shared: Sequence[Access]) -> bool:
    """All must be contiguous along the depth, and the full-size tensors' rows must start where the largest's do."""
    steps = {tuple(digit.moves for digit in access.digits[Side.DEPTH]) for access in (*full, *shared)}
    return steps == {((1,),)} and all(
        access.offset == largest.offset and access.size <= largest.size and access.value.alignment >= VECTOR_BYTES
        for access in full
    )


def copies(shared: Access, width: int, target: Target) -> tuple[Candidate, Access]:
    """The kernel that makes them, and a walk through them whose row is the lead."""
    depth = count(shared.walk.sides[Side.DEPTH])
    lead, position = Loop("lead", width), Loop("position", round_up(depth + width - 1, width), is_dynamic=True)
    line = shared.value.viewed((depth,), (1,))
    made = temporary((width, position.extent), line.dtype, source=line)
    nest = Nest.of([[lead * -1 + position]], [lead, position], row=[lead], column=[position])
    walk = nest.output.with_side(Side.COLUMN, ()).with_side(Side.DEPTH, [position])
    return threads.copy(remap("shift", line, made, nest), target), Access(made, walk)


def define_lead(source: Source, largest: Access | None) -> None:
    """Defines `lead(p, row)`: how many elements before its row a sweep starts. Without a tensor, that is none."""
    if largest:
        largest.define(source, "Largest", Side.DEPTH, 1, None)
    lead = "u32(Largest::row(p, row).offset) % WIDTH" if largest else "0"
    source.define(f"DEVICE Index lead(const Params& p, Index row) {{ return {lead}; }}\n")
