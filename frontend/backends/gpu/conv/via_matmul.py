"""The engines that rewrite a convolution as one matmul between copies or transforms: im2col and Winograd."""

from contextlib import suppress
from dataclasses import replace

from frontend.backends.algorithms import winograd
from frontend.backends.algorithms.im2col import explicit_gemm
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.elementwise import kernel as elementwise
from frontend.backends.gpu.gemm import fma, mma, wgmma
from frontend.enums import NumericalNote_t
from frontend.ir import Node
from frontend.ir.group import Group
from frontend.ops.contraction import Contraction
from frontend.planner.candidate import Candidate, Declined

from . import fused_winograd

VARIANTS = 3  # how many candidates each GEMM engine offers for the matmul


def explicit_gemm_candidates(group: Group, target: Target) -> list[Candidate]:
    assert group.anchor
    return _candidates("explicit_gemm", group, explicit_gemm(group.anchor), target, frozenset())


def winograd_candidates(group: Group, target: Target) -> list[Candidate]:
    assert group.anchor
    apart = _candidates("winograd", group, winograd.winograd(group.anchor), target, winograd.NOTES)
    return [*fused_winograd.candidates(group, target), *apart]


def _candidates(
    name: str, group: Group, nodes: list[Node], target: Target, notes: frozenset[NumericalNote_t]
) -> list[Candidate]:
    groups = [*map(Group.of, nodes[:-1]), replace(group, anchor=nodes[-1])]  # the last carries the epilogue
    middle = next(number for number, part in enumerate(groups) if part.is_anchored_by(Contraction))
    before, after = (
        [elementwise.moved(part, target) for part in parts] for parts in (groups[:middle], groups[middle + 1 :])
    )
    matmuls: list[Candidate] = []
    for engine in (wgmma, mma, fma):
        with suppress(Declined):
            matmuls += sorted(engine.candidates(groups[middle], target), key=lambda c: c.microseconds)[:VARIANTS]
    return [replace(c, engines=(name, *c.engines), notes=c.notes | notes).between(before, after) for c in matmuls]
