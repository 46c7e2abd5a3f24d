"""Tells which groups are equal but for their tensors, so that the layers of a network are planned once."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from frontend.ir import Node, Value
from frontend.ir.group import Group

from .candidate import Step


def structure_of(group: Group) -> tuple[Hashable, list[Value]]:
    """A key for all that engines can see of a group, and the group's tensors in the order that the key uses."""
    numbers: dict[Value, int] = {}
    described: list[Hashable] = []

    def number(value: Value) -> int:
        if value not in numbers:
            links = tuple(None if link is None else number(link) for link in (value.base, value.ragged_offset))
            scalar = (
                value.data.flat[0].tobytes()
                if value.is_scalar and value.data is not None
                else (value.is_by_value, value.number, value.counts_from)
            )
            numbers[value] = len(numbers)
            place = value.dims, value.strides, value.offset, value.alignment, value.ragged_multiplier
            described.append((*place, value.dtype, value.role, scalar, links))
        return numbers[value]

    def computation(node: Node) -> Hashable:
        label = node.origin and node.origin.op.label  # the label becomes the kernel's name
        return node.op.structure, node.compute, node.allows_tf32, label, tuple(map(number, node.values))

    parts = tuple(
        (part.anchor is None, tuple(map(computation, part.nodes)), tuple(map(number, part.stores)))
        for each in group.with_siblings
        for part in (*each.inner, each, *each.followers)
    )
    counts = tuple((len(each.feeders), len(each.followers)) for each in group.with_siblings)
    return (parts, counts, tuple(described)), list(numbers)


def rebound(steps: Sequence[Step], old: Sequence[Value], new: Sequence[Value]) -> list[Step]:
    """Rebinds one group's steps to the tensors of an equal group. The engine's temporaries are made anew."""
    values = dict(zip(old, new, strict=True))

    def twin(value: Value) -> Value:
        if value not in values:
            links = {name: twin(link) for name in ("base", "ragged_offset") if (link := getattr(value, name))}
            values[value] = replace(value, name=links["base"].name if value.base else value.name, **links)  # type: ignore[arg-type]
        return values[value]

    return [step.given({value: twin(value) for value in step.values}) for step in steps]
