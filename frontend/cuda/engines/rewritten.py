"""The algorithms that are rewrites of a convolution into copies, transforms and one plain product."""

from contextlib import suppress
from dataclasses import replace

from ...backend import Candidate, Declined
from ...enums import NumericalNote_t
from ...ir import Node
from ...planning import winograd
from ...planning.explicit_gemm import explicit_gemm
from ...planning.group import Group
from ..target import Target
from . import fma, mma, threads, wgmma

VARIANTS = 3  # of each engine for the product


def explicit_gemm_candidates(group: Group, target: Target) -> list[Candidate]:
    assert group.anchor
    return _candidates("explicit_gemm", group, explicit_gemm(group.anchor), target, frozenset())


def winograd_candidates(group: Group, target: Target) -> list[Candidate]:
    assert group.anchor
    return _candidates("winograd", group, winograd.winograd(group.anchor), target, winograd.NOTES)


def _candidates(
    name: str, group: Group, nodes: list[Node], target: Target, notes: frozenset[NumericalNote_t]
) -> list[Candidate]:
    groups = [*map(Group.of, nodes[:-1]), replace(group, anchor=nodes[-1])]  # the last carries the epilogue
    middle = next(number for number, part in enumerate(groups) if part.is_product)
    before, after = (
        [threads.moved(part, target) for part in parts] for parts in (groups[:middle], groups[middle + 1 :])
    )
    products: list[Candidate] = []
    for engine in (wgmma, mma, fma):
        with suppress(Declined):
            products += sorted(engine.candidates(groups[middle], target), key=lambda c: c.microseconds)[:VARIANTS]
    return [replace(c, engines=(name, *c.engines), notes=c.notes | notes).between(before, after) for c in products]
