"""Compilations that serve many shapes: through named sizes, or through overrides, which become named sizes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from math import inf
from typing import Any, NamedTuple, NoReturn, Self

from frontend.declaration.declaration import Declaration
from frontend.declaration.overrides import Pattern, checked, pattern_of
from frontend.declaration.reshaping import Override, reshaped, substituted
from frontend.errors import FrontendError, GraphNotSupportedError, bad_buffer, bad_shape, error_code_t
from frontend.ir import layout
from frontend.ir.size_text import sizes_text
from frontend.ir.sizes import actual, interval, sizes_in
from frontend.ir.variables import Bounds
from frontend.runtime.binding import Pack, Signature
from frontend.runtime.capture import Captured
from frontend.runtime.dispatch import Dispatcher, Point, Region, SizedRunners, Variant
from frontend.runtime.execution import Runner
from frontend.runtime.named_sizes import SizeReader
from frontend.runtime.shortcut import Shortcuts

from . import coverage, size_classes
from .backend import Backend
from .choices import Choices
from .compilation import BEST, Compilation, LoadedCompilation, Preference, build_together, not_built
from .plan import Plan
from .progress import progress
from .selection import Selection
from .tracing import Refused, Traced, Tracer

MAX_SHAPES = 256  # sets of overrides whose runners are kept
MAX_PATTERNS = 32  # ways in which overrides have differed from the declared shapes
MAX_SAVED = 256  # plans in one file
_ANY = Selection()


def compile_graph(declaration: Declaration, backend: Backend[Any], selection: Selection) -> Compilation:
    if declaration.named_sizes():
        return NamedCompilation.of(declaration, backend, selection)
    is_dynamic = declaration.attributes.is_dynamic_shape_enabled
    return (OverridableCompilation if is_dynamic else Compilation).of(declaration, backend, selection)


def plan_traced(
    declaration: Declaration,
    backend: Backend[Any],
    captured: Captured,
    selection: Selection = _ANY,
    preference: Preference | None = BEST,
    compiles_ahead: bool = False,
) -> Compilation:
    """Plans, without building, a declaration whose sizes are those of a Tracer. No preference means autotuning."""
    for tensor in declaration.tensors:
        if any(size < 0 for size in (*(tensor.dim or ()), *(tensor.stride or ()))):
            raise bad_shape(f"tensor {tensor.name!r} has a negative dimension or stride")
    declared = [declaration.known_dims(tensor) for tensor in declaration.tensors if not declaration.is_produced(tensor)]
    made = (op.output_dims(port) for op in declaration.operations() for port in range(op.output_count))
    for size in sizes_in((*declared, *made)):
        if size <= 1:  # such a dimension changes how tensors broadcast, so it must be a plain int
            int(size)
    for size in () if backend.has_symbolic_plans else declaration.sizes():
        int(size)
    compilation = Compilation.of(declaration, backend, selection)
    compilation.captured, compilation.compiles_ahead = captured, compiles_ahead
    compilation.prefer(preference) if preference else compilation.tune()
    backend.check_limits(compilation.plan())
    return compilation


class Built(NamedTuple):
    plan: Plan
    runner: Runner
    example: Mapping[str, int]  # the sizes at which it was planned


PlannedVariant = Variant[Built, Runner]


@dataclass(eq=False)
class NamedCompilation(Compilation):
    """A compilation with a plan for each size class. Its candidates and plan list are the reference class's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.bounds = self.declaration.named_sizes()
        self.reader = SizeReader(self.signature, self.bounds)
        self.dispatchers: dict[int, Dispatcher[Built, Runner]] = {}  # by the index of the plan
        self._preferences: dict[int, Preference | None] = {}  # of the plans that are built; None if autotuned
        self._shortcuts = Shortcuts(self._symbolic_runner)
        self._largest_workspace = lru_cache(self._find_largest_workspace)

    @classmethod
    def of(cls, declaration: Declaration, backend: Backend[Any], selection: Selection) -> Self:
        values = declaration.validated().in_bytes().values
        declaration.assign_uids()
        originals = {declaration.originals.get(tensor, tensor): value for tensor, value in values.items()}
        return cls(declaration, backend, [], Signature(originals, (), declaration.is_copy), selection)

    @property
    def is_bounded(self) -> bool:
        return all(each.max is not None for each in self.bounds.values())

    @property
    def _is_planned_ahead(self) -> bool:
        return self.is_bounded and self.backend.has_symbolic_plans

    @cached_property
    def choices(self) -> Choices:
        return self._tracer(BEST).at(size_classes.example_of(self.bounds)).result.choices

    def build(self, indices: Iterable[int]) -> None:
        for index in indices:
            if index not in self.runners:
                self._start(index, self.preference_of(index))

    def autotune(self) -> None:
        self.backend.check_runnable()
        self._start(index := len(self.ranking), None)
        self.ranking.append(self.ranking[0])
        self.chosen = index

    @property
    def example(self) -> Mapping[str, int]:
        return dict(zip(self.bounds, size_classes.example_of(self.bounds), strict=True))

    def explain(self) -> str:
        lines = []
        for region, plan in sorted(self._class_plans(self.chosen), key=lambda pair: pair[0].volumes):
            lines.append(f"For {region}")
            if plan.traced_sizes:
                lines.append(f"  blocks and bytes are counted at {sizes_text(plan.traced_sizes)}")
            lines.append(plan.explain(self.backend.name))
        return "\n".join(lines + ["Other sizes are planned when they first come."] * (not self._is_planned_ahead))

    def variants(self) -> list[PlannedVariant]:
        """The variants of the chosen plan that have been built so far."""
        return list(self.dispatchers[self.chosen])

    def workspace_size(self, overrides: tuple[Override, ...] = (), index: int | None = None) -> int:
        """The workspace's bytes. Without overrides: enough for all sizes, or the reference's if one is unbounded."""
        self.plan(index := self.chosen if index is None else index)
        if not overrides:
            return self._largest_workspace(index)
        self.build([index])
        return self.runner_for({}, overrides, index).workspace_size

    def runner_for(
        self, pack: Pack, overrides: tuple[Override, ...] = (), index: int | None = None, stream: int | None = None
    ) -> Runner:
        overrides = checked(self.declaration, overrides) if overrides else ()
        runner = self.runner_at(self.reader.read(pack, overrides, stream), index)
        if overrides and (misfit := _misfit(runner, overrides)):
            raise bad_buffer(misfit)
        return runner

    def execute(
        self, pack: Pack, workspace: Any, overrides: tuple[Override, ...], index: int | None, stream: int | None
    ) -> None:
        if overrides or type(pack) is not dict:
            return super().execute(pack, workspace, overrides, index, stream)
        if self._shortcuts.execute(index := self.chosen if index is None else index, pack, workspace, stream):
            return None
        runner, given = self.fitting(pack, workspace, (), index, stream)
        runner.execute(pack, given, stream)
        if given is workspace:
            self._shortcuts.learn(index, pack, workspace, runner, self.reader)
        return None

    def _symbolic_runner(self, index: int, point: Point) -> Runner | None:
        variant = self.dispatchers[index].find(point)
        return variant.built.runner if variant else None

    def runner_at(self, point: Point, index: int | None = None) -> Runner:
        index = self.chosen if index is None else index
        if index not in self.dispatchers:
            raise not_built(index if self.dispatchers else None)
        return self.dispatchers[index].at(point)

    def open(self, preference: Preference) -> Self:
        """Replaces `build` when no sizes are known yet. Each call then plans the classes near its own sizes."""
        self.dispatchers[self.chosen] = Dispatcher(partial(self._plan_near, self.chosen, preference))
        self.declaration.is_frozen = True
        return self

    def cover(self) -> list[PlannedVariant]:
        """Plans all sizes, so that a saved plan needs no compiler."""
        if not self.is_bounded:
            name = next(name for name, each in self.bounds.items() if each.max is None)
            raise FrontendError(f"a saved plan serves every size, but size {name!r} has no end; give its Dim a max")
        variants, traced = self.variants(), list[Traced[Compilation]]()
        regions, tracer = [variant.region for variant in variants], self._tracer(self._preferences[self.chosen])

        def region_at(point: Point) -> Region:
            if known := next((region for region in regions if region.holds(*point)), None):
                return known
            if len(regions) >= MAX_SAVED:
                raise GraphNotSupportedError(
                    f"the sizes take more than {MAX_SAVED} plans, the last for {regions[-1]}; "
                    "narrow them with min, max or multiple"
                )
            try:
                traced.append(tracer.at(point))
                regions.append(traced[-1].region)
            except Refused as error:
                regions.append(error.region)
            return regions[-1]

        for size_class in progress(list(size_classes.all_classes(self.bounds)), "Planning size classes"):
            coverage.cover(size_class, region_at)
        self.dispatchers[self.chosen].add(more := _built(traced), may_drop=False)
        return [*variants, *more]

    def _class_plans(self, index: int) -> list[tuple[Region, Plan]]:
        """Those that are built, or else those that `build` would compile."""
        if index in self.dispatchers:
            return [(each.region, each.built.plan) for each in self.dispatchers[index]]
        return [(each.region, each.result.plan()) for each in self._trace_ahead(self.preference_of(index))]

    def _find_largest_workspace(self, index: int) -> int:
        if not self._is_planned_ahead:
            return actual(self.plan(index).workspace_size)
        sizes = [plan.workspace_size for _, plan in self._class_plans(index)]
        largest = int(max(most if (most := interval(size)[1]) < inf else actual(size) for size in sizes))
        limit = self.selection.workspace_limit  # which the plans' guards keep to, but an interval does not see those
        return largest if limit is None else min(largest, limit)

    def _start(self, index: int, preference: Preference | None) -> None:
        variants = _built(self._trace_ahead(preference))
        dispatcher = Dispatcher(partial(self._plan_near, index, preference))
        dispatcher.add(variants)
        self.dispatchers[index], self._preferences[index] = dispatcher, preference
        self.plans[index], self.runners[index], _ = variants[0].built
        self.declaration.is_frozen = True

    def _trace_ahead(self, preference: Preference | None) -> list[Traced[Compilation]]:
        """Plans the reference class, and then the other classes if the sizes are bounded."""
        tracer, points = self._tracer(preference), size_classes.points_ahead(self.bounds) if self.is_bounded else ()
        return tracer.ahead(tracer.at(size_classes.example_of(self.bounds)), points)

    def _plan_near(self, index: int, preference: Preference | None, point: Point) -> Sequence[PlannedVariant]:
        return _built(self._tracer(preference).near(point, self.dispatchers[index].find))

    def _tracer(self, preference: Preference | None) -> Tracer[Compilation]:
        def plan(sizes: Mapping[str, int]) -> Compilation:
            declaration = substituted(self.declaration, sizes)
            return plan_traced(declaration, self.backend, self.captured, self.selection, preference)

        return Tracer(self.bounds, plan)


def _built(traced: Sequence[Traced[Compilation]]) -> list[PlannedVariant]:
    build_together(each.result for each in traced)
    return [
        _variant(each.region, Built(each.result.plan(), each.result.runner(), each.trace.actual)) for each in traced
    ]


def _variant(region: Region, built: Built) -> PlannedVariant:
    built.runner.warm()
    return Variant(region, built, SizedRunners(built.runner, region.bounds).at)


class LoadedNamedCompilation(NamedCompilation, LoadedCompilation):
    """A compilation with named sizes that was loaded from a plan file, and has only that file's classes."""

    @classmethod
    def of_plans(
        cls,
        plans: Sequence[tuple[Region, Signature, Plan, Mapping[str, int]]],
        declaration: Declaration,
        signature: Signature,
        bounds: dict[str, Bounds],
        backend: Backend[Any],
    ) -> Self:
        loaded = cls(declaration, backend, [], signature)
        loaded.bounds, loaded.reader = bounds, SizeReader(signature, bounds)
        for _, _, plan, _ in plans:
            backend.check_support(plan)
        executables = backend.build([plan for _, _, plan, _ in plans])
        variants = [
            _variant(region, Built(plan, Runner(own, executable, loaded.captured), example))
            for (region, own, plan, example), executable in zip(plans, executables, strict=True)
        ]
        loaded.dispatchers[0] = Dispatcher(loaded._refuse)
        loaded.dispatchers[0].add(variants, may_drop=False)
        loaded.ranking, loaded.plans, loaded.runners = [()], {0: variants[0].built.plan}, {0: variants[0].built.runner}
        declaration.is_frozen = True
        return loaded

    choices = LoadedCompilation.choices

    def cover(self) -> list[PlannedVariant]:
        return self.variants()

    def _refuse(self, point: Point) -> NoReturn:
        sizes = sizes_text(dict(zip(self.bounds, point, strict=True)))
        message = f"the saved plan has no kernels for {sizes}; the graph's JSON would say if it is valid there"
        raise FrontendError(message, error_code_t.INVALID_VARIANT_PACK)


@dataclass(eq=False)
class OverridableCompilation(Compilation):
    """A compilation with a plan for the declared shapes. In other shapes, each size that differs is named."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._runner_with = lru_cache(maxsize=MAX_SHAPES)(self._new_runner)
        self._named = lru_cache(maxsize=MAX_PATTERNS)(self._new_named)
        self._exact = lru_cache(maxsize=MAX_PATTERNS)(self._new_exact)

    def runner_for(
        self, pack: Pack, overrides: tuple[Override, ...] = (), index: int | None = None, stream: int | None = None
    ) -> Runner:
        if not overrides and not (overrides := self.runner(index).shapes_in(pack, stream)):
            return self.runner(index)
        return self._runner_with(overrides, self.chosen if index is None else index)

    def _new_runner(self, overrides: tuple[Override, ...], index: int) -> Runner:
        overrides, preference = checked(self.declaration, overrides), self.preference_of(index)
        # No runner binds an input whose shape alone is read, so the declaration says whether the shapes are its own.
        declared = {tensor.uid: self.declaration.known_dims(tensor) for tensor in self.declaration.tensors}
        is_declared = all(override.dims == declared[override.uid] for override in overrides)
        if is_declared and index in self.runners and not _misfit(self.runners[index], overrides):
            return self.runners[index]
        pattern, sizes = pattern_of(self.declaration, overrides)
        if named := self._named(pattern, preference):
            with suppress(Refused):  # the exact shapes give the clearer error
                runner = named.runner_at(tuple(map(sizes.__getitem__, named.bounds)))
                if not _misfit(runner, overrides):
                    return runner
        return self._exact(overrides, preference)

    def _new_named(self, pattern: Pattern, preference: Preference) -> NamedCompilation | None:
        """Compiles a pattern of overrides with named sizes; None if its shapes agree only at particular values."""
        with suppress(FrontendError):
            if (declaration := reshaped(self.declaration, pattern, infers_results=True)).named_sizes():
                named = NamedCompilation.of(declaration, self.backend, self.selection)
                named.captured = self.captured
                return named.open(preference)
        return None

    def _new_exact(self, overrides: tuple[Override, ...], preference: Preference) -> Runner:
        exact = Compilation.of(reshaped(self.declaration, overrides), self.backend, self.selection)
        exact.captured = self.captured
        exact.prefer(preference)
        exact.choose(exact.chosen)
        return exact.runner()


def _misfit(runner: Runner, overrides: Sequence[Override]) -> str:
    """How a runner's tensors differ from some overrides; empty if they do not."""
    values = {runner.signature.tensors[value].uid: value for value in runner.bound}
    for override in overrides:
        if value := values.get(override.uid):
            first = int(value.ragged_offset is not None)  # ragged offsets replace the first stride
            strides = override.strides or value.strides
            if value.dims != override.dims or not layout.same_strides(
                value.dims[first:], value.strides[first:], strides[first:]
            ):
                given = f"{override.dims} with strides {strides}"
                return f"at these sizes {value.name!r} is {value.dims} with strides {value.strides}, not {given}"
    return ""
