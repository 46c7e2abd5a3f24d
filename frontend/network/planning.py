"""Plans a network for the size classes near a call, and picks the plan for each later call."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

from frontend.api.graph import Graph
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.errors import FrontendError, bad_buffer
from frontend.ir.layout import Dims
from frontend.ir.size_text import evaluator, sizes_text
from frontend.ir.sizes import at, gcd, is_fixed, sizes_in, variable
from frontend.ir.variables import Bounds
from frontend.planner.backend import Backend
from frontend.planner.compilation import build_together
from frontend.planner.tracing import Refused, Tracer
from frontend.runtime.capture import Captured
from frontend.runtime.dispatch import Dispatcher, Point, Region, SizedRunners, Variant
from frontend.runtime.execution import Runner

from .axes import FREE, Form, axes_of, disagreement, form_of
from .plan import Feed, Plan, Source


class Call(NamedTuple):
    """A plan, readied for the shapes of a call."""

    plan: Plan
    region: Region
    runner: Runner | None  # None if all outputs are constants
    shapes: Mapping[str, Dims]  # of the outputs
    planned_here: Callable[[], Plan]  # the same plan, unbuilt, whose grids and byte counts are given at these shapes

    def run(self, arrays: Mapping[str, Any], stream: int | None) -> tuple[dict[str, Any], Any]:
        """Returns the outputs, and an array that says for each of the plan's messages whether its check passed."""
        plan = self.plan
        feeds = {name: x if x.ndim else x.reshape(1) for name, x in arrays.items() if name in plan.inputs}
        computed = self.runner.run(feeds, stream) if self.runner else {}
        outputs = {
            name: computed[y.content].reshape(self.shapes[name]) if isinstance(y.content, Tensor) else y.content.copy()
            for name, y in plan.outputs.items()
        }
        return outputs, None if plan.flags is None else computed[plan.flags]


_Classes = Dispatcher[Plan, Call]


class Planner:
    """Serves the calls whose inputs have one set of types and ranks. Its points list the axes of all inputs."""

    def __init__(
        self,
        source: Source,
        backend: Backend[Any],
        captured: Captured,
        on_built: Callable[[Plan], None],
        may_vary: bool,
    ) -> None:
        self._source, self._backend, self._captured, self._on_built = source, backend, captured, on_built
        self._axes, self._may_vary = axes_of(source.model, source.feeds), may_vary and backend.has_symbolic_plans
        self._by_form = WeakValueDictionary[Hashable, _Classes]()
        self.at = Dispatcher(self._plan_form).at

    def _plan_form(self, point: Point) -> list[Variant[_Classes, Call]]:
        self._source.check(point)
        form, region = form_of(self._source, self._axes, point, self._may_vary)
        free = {each.text for size in sizes_in(tuple(form.values())) for each in size.variables}
        bounds = {name: FREE._replace(multiple=gcd(size)) for name, size in form.items() if name in free}
        positions = [number for number, name in enumerate(form) if name in free]
        classes = self._by_form.setdefault(repr(form), self._classes(form, bounds))

        def call_at(point: Point) -> Call:
            sizes = tuple(point[number] for number in positions)
            try:
                return classes.variant_at(sizes).at(sizes)
            except Refused as refused:
                error: FrontendError = refused.cause
            if clash := disagreement(self._axes, point):
                error.args = (f"{clash}; {error}",)
            raise error

        call_at(point)  # so that invalid shapes displace no form
        return [Variant(region, classes, call_at)]

    def _classes(self, form: Form, bounds: Mapping[str, Bounds]) -> _Classes:
        def plan(sizes: Mapping[str, int]) -> Plan:
            return Plan.of(self._source, [at(size, sizes) for size in form.values()], self._backend, self._captured)

        def plan_near(point: Point) -> list[Variant[Plan, Call]]:
            traced = tracer.near(point, classes.find)
            build_together(each.result.compilation for each in traced if each.result.compilation)
            for each in traced:
                self._on_built(each.result)
            return [_variant(each.result, each.region, lambda point: tracer.at(point).result) for each in traced]

        tracer = Tracer(bounds, plan)
        classes: _Classes = Dispatcher(plan_near)
        return classes


class SavedPlans:
    """Serves the calls within a network file's ranges, from its built plans."""

    def __init__(
        self,
        feeds: Mapping[str, Feed],
        bounds: Mapping[str, Bounds],
        plans: Sequence[tuple[Region, Plan]],
        recorders: Mapping[int, Graph],
    ) -> None:
        self.feeds, self.bounds, self.plans = feeds, bounds, [plan for _, plan in plans]
        self.recorders = recorders  # for FailureLog, by the number of checks
        axes = [(size, name, axis) for name, feed in feeds.items() for axis, size in enumerate(feed.shape)]
        self._places = [
            next((name, axis) for size, name, axis in axes if size == variable(*each)) for each in bounds.items()
        ]
        self._shapes_at = evaluator([feed.shape for feed in feeds.values()], list(bounds))
        self._classes: _Classes = Dispatcher(self._refuse)
        self._classes.add((_variant(plan, region) for region, plan in plans), may_drop=False)

    def at(self, given: Mapping[str, Feed]) -> Call:
        for name, feed in self.feeds.items():
            if (given[name].held, len(given[name].shape)) != (feed.held, len(feed.shape)):
                found, saved = (f"{each.held.name} {each.shape}" for each in (given[name], feed))
                raise bad_buffer(f"input {name!r} is {found}, but the network was saved for {saved}")
        point = tuple(given[name].shape[axis] for name, axis in self._places)
        for (size, bounds), value, (name, axis) in zip(self.bounds.items(), point, self._places, strict=True):
            if not bounds.holds(value):
                raise bad_buffer(f"size {size!r} is {value} in axis {axis} of {name!r}, but was saved as {bounds}")
        for (name, feed), shape in zip(self.feeds.items(), self._shapes_at(*point), strict=True):
            if given[name].shape != shape:
                here = f", which is {shape} here" * (not is_fixed(*feed.shape))
                raise bad_buffer(f"input {name!r} is {given[name].shape}, but was saved as {feed.shape}{here}")
        return self._classes.at(point)

    def _refuse(self, point: Point) -> NoReturn:
        sizes = sizes_text(dict(zip(self.bounds, point, strict=True)))
        raise bad_buffer(f"the saved network has no kernels for {sizes}; save it with narrower ranges around those")


def _variant(plan: Plan, region: Region, plan_at: Callable[[Point], Plan] | None = None) -> Variant[Plan, Call]:
    names = list(region.bounds)
    runners = plan.compilation and SizedRunners(plan.compilation.runner(), names)
    shapes_at = evaluator([y.shape for y in plan.outputs.values()], names)

    def call_at(point: Point) -> Call:
        shapes = dict(zip(plan.outputs, shapes_at(*point), strict=True))
        return Call(
            plan, region, runners.at(point) if runners else None, shapes, lambda: plan_at(point) if plan_at else plan
        )

    return Variant(region, plan, call_at)
