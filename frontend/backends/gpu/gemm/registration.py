"""Registers an engine for matmul and the convolutions, so that it takes every prologue and epilogue."""

from contextlib import suppress
from enum import Enum

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.elementwise.prologue import Candidates, with_prologue
from frontend.backends.gpu.reduction import engines as reductions
from frontend.ir.group import Group
from frontend.ops.contraction import Contraction
from frontend.planner.candidate import Candidate, Declined
from frontend.planner.engines import Engine, register


class ReductionRoute(Enum):
    REDUCTIONS_APART = "reductions apart"


def register_contraction(
    name: str,
    order: int,
    engine: Candidates,
    fuses_prologue: bool = False,
    fuses_reductions: bool = False,
    kind: type[Contraction] = Contraction,
) -> None:
    """Prologues and reductions that the engine cannot fuse run as kernels of their own."""
    candidates = _with_reductions(with_prologue(engine, fuses_prologue), fuses_reductions)
    register(Engine(name, lambda group: group.is_anchored_by(kind), candidates, order))


def _with_reductions(engine: Candidates, can_fuse: bool) -> Candidates:
    def candidates(group: Group, target: Target) -> list[Candidate]:
        if not group.reductions:
            return engine(group, target)
        contraction, rest = reductions.apart(group)
        after = [reductions.best(rest, target)]
        found = [each.via(ReductionRoute.REDUCTIONS_APART).between([], after) for each in engine(contraction, target)]
        with suppress(Declined):
            found += engine(group, target) if can_fuse else ()
        return found

    return candidates
