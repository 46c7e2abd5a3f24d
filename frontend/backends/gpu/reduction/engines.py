"""The engine for groups that reduce: one kernel, or several that pass partial results through global memory."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from math import inf
from typing import NamedTuple

from frontend.backends.gpu.arch.costs import memory_microseconds
from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.kernel import Kernel
from frontend.ir import Node, Value, layout, leading_to
from frontend.ir.group import Group
from frontend.ops.monoid import Reduce
from frontend.planner.candidate import Candidate
from frontend.planner.engines import Engine, register

from .config import RowConfig, ranked_configs
from .kernel import Rows

VARIANTS = 4  # candidates with a kernel for each sweep
HOPELESS = 1.25  # those are not ranked if their memory traffic alone takes so many times as long as one kernel


class Stages(NamedTuple):
    """The config of a reduction that takes a kernel for each sweep."""

    stages: tuple[RowConfig, ...]

    @property
    def name(self) -> str:
        return f"in stages: {'; '.join(stage.name for stage in self.stages)}"


def candidates(group: Group, target: Target) -> list[Candidate]:
    whole = Rows.of(group)
    stages = _stages(whole)
    generator = partial(_kernels, whole, target)
    found = [
        Candidate(("reduction",), config, time, generator) for time, config in ranked_configs(whole.problem, target)
    ]
    best_whole = min((candidate.microseconds for candidate in found), default=inf)
    if len(stages) > 1 and sum(_least_microseconds(stage, target) for stage in stages) < HOPELESS * best_whole:
        options = [ranked_configs(stage.problem, target) for stage in stages]

        def kernels(config: Stages) -> list[Kernel]:
            each = zip(stages, config.stages, strict=True)
            return [kernel for rows, stage in each for kernel in _kernels(rows, target, stage)]

        for rank in range(VARIANTS):
            times, configs = zip(*(each[: rank + 1][-1] for each in options), strict=True)
            found.append(Candidate(("reduction",), Stages(configs), sum(times), kernels))
    return found


def best(group: Group, target: Target) -> Candidate:
    return min(candidates(group, target), key=lambda candidate: candidate.microseconds)


def apart(group: Group) -> tuple[Group, Group]:
    """Splits a group into its anchor with the work that needs no reduction, and the rest."""
    assert group.anchor
    early = [value for value in group.stores if value.dims == group.dims]
    late = tuple(value for value in group.stores if value not in early)
    known = {*group.anchor.outputs, *early}
    after = Group(None, leading_to(group.epilogue, late, known), late)
    stores = tuple(dict.fromkeys([*early, *(value for value in after.loads if value in known)]))
    return replace(group, epilogue=leading_to(group.epilogue, stores), stores=stores), after


def in_parts(group: Group, reductions: Sequence[Node], dims: layout.Dims) -> tuple[Group, Group]:
    """Splits a group in two: one stores partial results of dimensions `dims`, and one reduces them and goes on."""
    shape = reductions[0].op.dims
    order = next(value.order for value in reductions[0].inputs if value.dims == group.dims)
    strides = layout.packed(dims, sorted(order, key=lambda axis: shape[axis] > 1))
    partial = {
        node: tuple(Value("partials", dims, strides, node.arithmetic) for _ in node.outputs) for node in reductions
    }

    following = [node for node in group.epilogue if node.op.dims == shape and node not in partial]
    merges = [
        replace(node, op=replace(node.op, source=dims), inputs=partial[node])
        for node in reductions
        if isinstance(node.op, Reduce)
    ]
    finishing = Group(None, (*merges, *following), tuple(value for value in group.stores if value.dims == shape))
    nodes = (replace(n, outputs=partial[n]) if n in partial else n for n in group.epilogue if n not in following)
    stores = (*(value for value in group.stores if value.dims != shape), *chain(*partial.values()))
    return replace(group, epilogue=tuple(nodes), stores=stores), finishing


def _least_microseconds(rows: Rows, target: Target) -> float:
    return target.launch_microseconds + memory_microseconds([*rows.group.loads, *rows.group.stores], target)


def _finish(group: Group, target: Target) -> list[Kernel]:
    """The kernels that reduce partial results, which are too few to be worth splitting again."""
    rows = Rows.of(group)
    return rows.kernels(ranked_configs(rows.problem._replace(may_split=False), target)[0][1], target)


def _kernels(rows: Rows, target: Target, config: RowConfig) -> list[Kernel]:
    """The kernels of a config. Split rows and column reductions need a second one to finish them."""
    if not (unfinished := rows.column_reductions or (rows.group.reductions if config.splits > 1 else ())):
        return rows.kernels(config, target)
    assert isinstance(op := unfinished[0].op, Reduce)
    dims = layout.resized(op.dims, op.axes[0], config.block_groups if rows.column_reductions else config.splits)
    first, finishing = in_parts(rows.group, unfinished, dims)
    return [*replace(rows, group=first).kernels(config, target), *_finish(finishing, target)]


def _stages(whole: Rows) -> list[Rows]:
    """A kernel for each sweep. Each recomputes the full-size values, so only reduced ones pass between them."""
    group, stages = whole.group, list[Rows]()
    steps = [*whole.levels, *([whole.following(whole.column_reductions)] if whole.column_reductions else [])]
    reduced = {value for step in steps for node in step for value in node.outputs}
    elements = tuple(value for value in group.stores if value not in reduced)
    if len(steps) == 1 and not whole.has_last_sweep:
        return [whole]
    for step in steps:
        made = [value for node in step for value in node.outputs]
        later = {value for node in group.epilogue if node not in step for value in node.inputs}
        stores = tuple(value for value in made if value in later or value in group.stores)
        nodes = leading_to(group.epilogue, stores, reduced - set(made))
        stages.append(Rows(Group(None, nodes, stores), step[0].op.dims))
    if elements:
        stages.append(Rows(Group(None, leading_to(group.epilogue, elements, reduced), elements), whole.shape))
    return stages


register(Engine("reduction", lambda group: not group.anchor and bool(group.reductions), candidates))
