"""Registers an engine for matmul and the convolutions, so that it takes every feeder, prologue and epilogue."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from enum import Enum

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.elementwise.kernel import pointwise
from frontend.backends.gpu.elementwise.prologue import Candidates, with_prologue
from frontend.backends.gpu.indexing.engines import KERNELS
from frontend.backends.gpu.indexing.scattered_stores import copies
from frontend.backends.gpu.reduction import engines as reductions
from frontend.ir.group import Group
from frontend.ops.contraction import Contraction
from frontend.ops.experts import GroupedMatmul
from frontend.ops.scaled_matmul import ScaledMatmul
from frontend.passes.fuse.partners import end_to_end
from frontend.planner.candidate import Candidate, Declined
from frontend.planner.engines import Engine, register

from .block_scales import BlockScaled, ScalingRoute, dequantized_first, folded
from .segments import Segmented


class ReductionRoute(Enum):
    REDUCTIONS_APART = "reductions apart"


class FeederRoute(Enum):
    FEEDERS_APART = "feeders apart"


class SiblingRoute(Enum):
    SIBLINGS_APART = "products apart"


class ExpansionRoute(Enum):
    EXPANDED_FIRST = "weights expanded first"


class FollowerRoute(Enum):
    FOLLOWERS_APART = "followers apart"


def register_contraction(
    name: str,
    order: int,
    engine: Candidates,
    fuses_prologue: bool = False,
    fuses_reductions: bool = False,
    fuses_feeders: bool = False,
    fuses_followers: bool = False,
    fuses_siblings: bool = False,
    fuses_block_scales: bool = False,
    kind: type[Contraction] = Contraction,
) -> None:
    """The parts of a group that the engine cannot fuse run as kernels of their own."""
    candidates = _with_reductions(with_prologue(engine, fuses_prologue), fuses_reductions)
    candidates = _with_siblings(_with_feeders(candidates, fuses_feeders), fuses_siblings)
    candidates = _with_followers(candidates, fuses_followers)
    candidates = _with_scales(_with_expansion(candidates), fuses_block_scales)
    register(Engine(name, lambda group: group.is_anchored_by(kind | ScaledMatmul), candidates, order))


def _with_scales(engine: Candidates, can_fuse_blocks: bool) -> Candidates:
    def candidates(group: Group, target: Target) -> list[Candidate]:
        if not group.is_anchored_by(ScaledMatmul):
            return engine(group, target)
        found, codes, (before, plain) = list[Candidate](), folded(group), dequantized_first(group, target)
        if can_fuse_blocks or not codes.is_anchored_by(BlockScaled):
            with suppress(Declined):
                found += engine(codes, target)
        with suppress(Declined) if found else nullcontext():
            found += [each.via(ScalingRoute.DEQUANTIZED_FIRST).between(before) for each in engine(plain, target)]
        return found

    return candidates


def _with_expansion(engine: Candidates) -> Candidates:
    def candidates(group: Group, target: Target) -> list[Candidate]:
        if not group.expansion:
            return engine(group, target)
        before, without = [pointwise(group.expansion, target)], engine(replace(group, expansion=None), target)
        return [each.via(ExpansionRoute.EXPANDED_FIRST).between(before) for each in without]

    return candidates


def _with_followers(engine: Candidates, can_fuse: bool) -> Candidates:
    def candidates(group: Group, target: Target) -> list[Candidate]:
        if not (followers := [follower for each in group.with_siblings for follower in each.followers]):
            return engine(group, target)
        siblings = tuple(replace(sibling, followers=()) for sibling in group.siblings)
        found = engine(replace(group, followers=(), siblings=siblings), target)
        after = [(KERNELS[type(each.anchor.op)] if each.anchor else pointwise)(each, target) for each in followers]
        found = [each.via(FollowerRoute.FOLLOWERS_APART).between([], after) for each in found]
        with suppress(Declined):
            found += (each.between(copies(group, target)) for each in engine(group, target)) if can_fuse else ()
        return found

    return candidates


def _with_siblings(engine: Candidates, can_fuse: bool) -> Candidates:
    def candidates(group: Group, target: Target) -> list[Candidate]:
        if not group.siblings:
            return engine(group, target)
        found = [each.via(SiblingRoute.SIBLINGS_APART) for each in engine(replace(group, siblings=()), target)]
        for sibling in group.siblings:
            found = _after_the_best(engine(sibling, target), found)
        with suppress(Declined):
            found += engine(end_to_end(group), target) if can_fuse else ()
        return _any_of(found)

    return candidates


def _after_the_best(options: list[Candidate], candidates: list[Candidate]) -> list[Candidate]:
    """A candidate's notes must also hold for what runs before it."""
    ranked = sorted(options, key=lambda option: option.microseconds)
    pairs = ((each, [option for option in ranked if option.notes <= each.notes]) for each in candidates)
    return [each.between(allowed[:1]) for each, allowed in pairs if allowed]


def _any_of(found: list[Candidate]) -> list[Candidate]:
    if not found:
        raise Declined("it cannot compute all the products alike")
    return found


def register_grouped(name: str, order: int, engine: Candidates, fuses_feeders: bool = False) -> None:
    """Offers a tiled engine for grouped matmuls too."""

    def segmented(group: Group) -> Group:
        assert group.anchor
        return replace(group, anchor=Segmented.anchor_for(group.anchor), feeders=tuple(map(segmented, group.feeders)))

    def candidates(group: Group, target: Target) -> list[Candidate]:
        found = engine(segmented(group), target)
        return [replace(each, engines=tuple(dict.fromkeys([name, *each.engines]))) for each in found]

    fed = _with_feeders(candidates, fuses_feeders)
    register(Engine(name, lambda group: group.is_anchored_by(GroupedMatmul), fed, order))


def _with_feeders(engine: Candidates, can_fuse: bool) -> Candidates:
    def options(feeder: Group, target: Target) -> list[Candidate]:
        if feeder.anchor:
            return engine(feeder, target)
        return [reductions.best(feeder, target) if feeder.reductions else pointwise(feeder, target)]

    def candidates(group: Group, target: Target) -> list[Candidate]:
        if not group.feeders:
            return engine(group, target)
        found = [each.via(FeederRoute.FEEDERS_APART) for each in engine(group.without_feeders, target)]
        for feeder in reversed(group.feeders):
            found = _after_the_best(options(feeder, target), found)
        with suppress(Declined):
            found += engine(group, target) if can_fuse else ()
        return _any_of(found)

    return candidates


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
