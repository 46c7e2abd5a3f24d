"""The engines, one in each file, and the parts that they share. An engine turns a group into candidates."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from ...backend import Candidate
from ...ops.resample import Pool
from ...planning.fuse import Group
from ..target import Target
from . import fma, mma, narrow_groups, rewritten, threads, wgmma

Engine = Callable[..., list[Candidate]]  # takes a group and a target


def _with_prologue_apart(engine: Engine) -> Engine:
    def candidates(group: Group, target: Target) -> list[Candidate]:
        before = [threads.pointwise(group.prologue, target)] if group.prologue else []
        return [candidate.between(before) for candidate in engine(replace(group, prologue=None), target)]

    return candidates


def _mma(group: Group, target: Target) -> list[Candidate]:
    apart = _with_prologue_apart(mma.candidates)(group, target)
    fused = mma.candidates(group, target) if group.prologue else []
    return [*apart, *(replace(candidate, config=f"{candidate.config}, prologue fused") for candidate in fused)]


_FOR_PRODUCTS: Mapping[str, Engine] = {
    wgmma.NAME: _with_prologue_apart(wgmma.candidates),
    mma.NAME: _mma,
    fma.NAME: _with_prologue_apart(fma.candidates),
    narrow_groups.NAME: _with_prologue_apart(narrow_groups.candidates),
    "explicit_gemm": _with_prologue_apart(rewritten.explicit_gemm_candidates),
    "winograd": _with_prologue_apart(rewritten.winograd_candidates),
    "direct": _with_prologue_apart(threads.direct_candidates),
}


def engines_for(group: Group) -> Mapping[str, Engine]:
    if group.is_product:
        return _FOR_PRODUCTS
    if group.anchor and isinstance(group.anchor.op, Pool):
        return {"pooling": lambda group, target: [threads.pooling(group, target)]}
    return {"pointwise": lambda group, target: [threads.pointwise(group, target)]}
