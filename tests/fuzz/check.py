"""Checks the graph of one seed: at each of its sizes, with several plans, and called in several ways."""

import random
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import frontend as fe
from frontend.declaration.reshaping import substituted
from frontend.files import graph_file
from frontend.ir.sizes import sizes_in
from frontend.planner import size_classes
from tests.fuzz.arena import CALLS, STREAMS, Arena
from tests.fuzz.case import NoReference
from tests.fuzz.generate import ELEMENTS, generate
from tests.helpers import TRANSFORMS

UNFUSED = "unfused"
STATIC, NAMED, OVERRIDDEN = SHAPES = ("static", "named", "overridden")


def check(seed, handle, plans=None, elements=ELEMENTS, length=1, shapes=SHAPES):
    """Checks the CPU back end, then so many of the handle's plans, or all. Returns counts of what ran."""
    rng, kind = random.Random(seed), shapes[seed % len(shapes)]
    draw = partial(generate, seed, elements, length, handle.device != "emulator", has_names=kind != STATIC)
    first = draw()
    text, declaration = first.graph.to_json(), first.graph.declaration
    counts = Counter({f"node {node.kind}": 1 for node in declaration.nodes}, graphs=1)
    arenas, invalid = [], []
    for point in first.named.points if declaration.named_sizes() else first.named.points[:1]:
        try:
            (static := substituted(declaration, point)).validated()
        except fe.FrontendError:
            if point is first.point:
                raise
            invalid.append(point)
            continue
        try:
            case = first if point is first.point else draw(point=point, answers=first.answers)
        except NoReference:
            counts["sizes without a reference"] += 1
            continue
        assert case is first or case.graph.to_json() == text, f"the generator drew another graph at {point}"
        arenas.append(Arena(case, static))

    stating = [node for node in declaration.nodes if sizes_in((*vars(node.attributes).values(), node.outputs[0].dim))]
    if not declaration.named_sizes():
        kind = STATIC
    elif kind == OVERRIDDEN and all(map(_follows_overrides, stating)) and not declaration.named_numbers:
        # At a size of 1 the graph would not say which axes broadcast, nor how they lie in memory.
        declared = rng.choice([a for a in arenas if min(a.case.point.values()) > 1 and not _is_small(a)] or arenas[:1])
        declaration = substituted(declaration, declared.case.point)
        declaration.attributes.is_dynamic_shape_enabled, invalid = True, []
        text = graph_file.dump(declaration)
    elif kind == OVERRIDDEN:
        kind = NAMED
    counts.update({kind: 1, "sizes": len(arenas)})

    def loaded(device):
        graph = fe.Graph().deserialize(text)
        if device.device == "cpu":  # which needs what no file holds: a custom kernel's NumPy twin
            graph.declaration, _ = declaration.copy()
        if not first.allows_transforms:
            graph.deselect_numeric_notes(TRANSFORMS)
        return graph.build_operation_graph(device)

    def check_sizes(graph, device, label):
        for arena in rng.sample(arenas, len(arenas)):
            call, stream = rng.choice(CALLS), rng.choice(STREAMS if device.device.startswith("cuda") else STREAMS[:1])
            try:
                arena.runner(graph)
                if not device.device.startswith("sm_"):
                    arena.check(graph, device, f"{label}, {kind} {arena.case.point}", call, stream)
            except fe.FrontendError as error:
                if not (kind == OVERRIDDEN and stating and arena is not declared):
                    error.add_note(f"{label}, {kind} {arena.case.point}, {call}\n{graph}")
                    raise
                counts["overrides refused"] += 1
        for point in invalid:
            _check_refused(graph, {first.named.dims[name]: point[name] for name in graph.compilation.bounds})

    graph = loaded(cpu := fe.create_handle("cpu"))
    for index in range(graph.get_execution_plan_count() if kind == STATIC else 1):
        check_sizes(graph.build_plan_at_index(index), cpu, f"plan {index} on the CPU")
    if handle.device == "cpu":
        return counts

    fused = loaded(handle)
    for way in _ways(fused, rng)[:plans]:
        is_saved = handle.device != "emulator" and rng.random() < _share_to_save(fused, kind)
        with _planning(way, arenas):
            graph = loaded(handle).build() if way == UNFUSED else fused.build_plan_at_index(way)
            plan = graph.compilation.plan()
            counts.update({f"engine {engine}" for pick in plan.picks for engine in pick.candidate.engines})
            counts.update({"plans": 1, "kernels": len(plan.all_kernels), UNFUSED: way == UNFUSED, "saved": is_saved})
            check_sizes(fe.Graph().deserialize(graph.serialize(), handle) if is_saved else graph, handle, f"plan {way}")
        counts["pinned"] += kind == NAMED and _is_pinned(graph.compilation, first.point)
    return counts


def _follows_overrides(node):
    """Whether a node that states named sizes must, once they are numbers, follow its inputs or else refuse."""
    if node.kind == "reshape":
        sizes = sizes_in(node.attributes.dim)
        return -1 not in node.attributes.dim and len({each for size in sizes for each in size.variables}) == 1
    if node.kind == "conv_dgrad":  # with a stride, images of several sizes have the same gradient
        return max(node.attributes.stride) == 1 or not sizes_in(node.outputs[0].dim[2:])
    if node.kind == "conv_wgrad":  # more channels may be more groups, or larger ones
        return not sizes_in(node.outputs[0].dim[1:])
    return node.kind == "custom_kernel"


def _is_small(arena):
    """Whether an axis with a named size is 0 or 1."""
    tensors = (*arena.case.sources, *arena.case.results)
    return any(arena.case.actual(size) <= 1 for known in tensors for size in sizes_in(known.shape))


def _is_pinned(compilation, point):
    """Whether these sizes have a plan that serves less than the ranges of their class."""
    point = tuple(point[name] for name in compilation.bounds)
    variant = compilation.dispatchers[compilation.chosen].find(point)
    return bool(variant) and variant.region.bounds != size_classes.class_of(compilation.bounds, point).bounds


def _share_to_save(graph, kind):
    """A saved plan needs bounds, and is slow to make, as it holds the kernels of every size class."""
    if kind != NAMED:
        return 0.25
    return 0.15 * (graph.compilation.is_bounded and len(graph.compilation.bounds) == 1)


def _check_refused(graph, sizes):
    try:
        graph.compilation.runner_for(sizes)
    except fe.FrontendError:
        return
    raise AssertionError(f"it takes {sizes}, at which the static graph is refused\n{graph}")


@contextmanager
def _planning(way, arenas):
    """Compiling takes nearly all the time, so only the size classes that will run are planned ahead."""
    points_near = size_classes.points_near

    def wanted(bounds, point, *reach):
        if not bounds.keys() <= arenas[0].case.point.keys():  # the names that overrides are given
            return []
        points = (tuple(arena.case.point[name] for name in bounds) for arena in arenas)
        classes = [size_classes.class_of(bounds, each) for each in points]
        return [near for near in points_near(bounds, point, *reach) if size_classes.class_of(bounds, near) in classes]

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(size_classes, "points_near", wanted))
        if way == UNFUSED:
            patches.enter_context(mock.patch("frontend.passes.fuse.rules.MAX_NODES", 1))
            patches.enter_context(mock.patch("frontend.passes.fuse.drafts.MAX_RECOMPUTED_NODES", 0))
        yield


def _ways(graph, rng):
    """Gives each candidate a plan. Returns their indices and UNFUSED, in an order whose first few are varied."""
    choices, weights = graph.compilation.choices, Counter()
    engines = sorted({candidate.engines[0] for choice in choices.choices for candidate in choice.candidates})
    for engine in engines:
        for rank in range(count := choices.count(engine)):
            picks = tuple(choices.favouring(engine, rank))
            weights[picks] += count**-0.5 * (3 if any(pick.notes for pick in picks) else 1)  # tensor cores, mostly
    best = tuple(choice.candidates[0] for choice in choices.choices)  # which most users get
    weights = {best: 0} | weights | {best: 2}
    graph.compilation.ranking = list(weights)
    chances = dict(enumerate(weights.values())) | {UNFUSED: 0.4}
    return sorted(chances, key=lambda way: rng.expovariate(chances[way]))
