"""Decides which attention that is written out should run as one node: that which a fused engine runs faster."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from frontend.ir import Node, Role, Value
from frontend.ir.group import Group
from frontend.ops.attention.primitive import Attention
from frontend.passes.find_attention import Match, find_attention

from .backend import Backend
from .choices import Choice, Choices
from .selection import Selection
from .structure import structure_of


def with_fused_attention(nodes: Sequence[Node], backend: Backend[Any], selection: Selection) -> list[Node]:
    verdicts: dict[Hashable, bool] = {}  # so that equal layers are modelled once

    def is_faster(match: Match) -> bool:
        written, fused = (_alone(way, match.result, backend) for way in (match.written, match.fused))
        key = tuple(structure_of(group)[0] for group in (*written, *fused))
        if key not in verdicts:
            new = Choices(backend, fused, selection).choices
            verdicts[key] = all(_is_usable(choice, selection) for choice in new) and (
                _microseconds(new) < _microseconds(Choices(backend, written, selection).choices)
            )
        return verdicts[key]

    return find_attention(nodes, is_faster) if backend.platform == "gpu" else list(nodes)


def _alone(nodes: Sequence[Node], result: Value, backend: Backend[Any]) -> list[Group]:
    """The groups of some nodes, as a graph of their own."""
    made = {value for node in nodes for value in node.outputs}
    outside = (value for node in nodes for value in node.inputs if value not in made and value.role is Role.VIRTUAL)
    fixed = {value: replace(value, role=Role.INPUT, free_layout=False) for value in outside}
    fixed[result] = replace(result, role=Role.OUTPUT, free_layout=False, in_place_of=None)
    return backend.groups([node.given(fixed) for node in nodes])


def _is_usable(choice: Choice, selection: Selection) -> bool:
    """A user who names the engines gets attention only by naming one of its own."""
    if not (choice.candidates and choice.group.is_anchored_by(Attention)):
        return bool(choice.candidates)
    engine = choice.candidates[0].engines[0]
    return engine != "direct" and (selection.engines is None or engine in selection.engines)


def _microseconds(choices: Sequence[Choice]) -> float:
    return sum(choice.candidates[0].microseconds if choice.candidates else float("inf") for choice in choices)
