"""Plans for one size class at a time, and finds the guards under which each plan serves."""

from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from frontend.errors import FrontendError
from frontend.ir.size_text import sizes_text
from frontend.ir.sizes import variable
from frontend.ir.variables import Bounds, Pinned, Trace
from frontend.runtime.dispatch import Point, Region

from .progress import progress
from .size_classes import class_of, points_near, typical_of

T = TypeVar("T")


@dataclass(frozen=True)
class Traced(Generic[T]):
    result: T
    trace: Trace
    unguarded: Region

    @property
    def region(self) -> Region:
        """The sizes that the result serves. Generating more plans from it may add guards, and so narrow this."""
        return self.unguarded.guarded(self.trace.guards)


class Refused(FrontendError):
    """The graph is invalid at some sizes, and most likely throughout `region`."""

    def __init__(self, error: FrontendError, sizes: Mapping[str, int], region: Region) -> None:
        super().__init__(f"with {sizes_text(sizes)}: {error}" if sizes else str(error), error.code)
        self.cause, self.region = error, region


@dataclass(frozen=True)
class Tracer(Generic[T]):
    """Runs `plan` for a size class. `plan` takes each named size as a Size or an int, and may declare the graph too."""

    bounds: Mapping[str, Bounds]
    plan: Callable[[Mapping[str, int]], T]

    def at(self, point: Point, may_pin: Set[str] | None = None) -> Traced[T]:
        """Plans the class of a point. If planning pins a size, it starts again with that size as a plain int.

        Raises Pinned instead if `may_pin` is given and lacks that size.
        """
        sizes = dict(zip(self.bounds, point, strict=True))
        current, doubtful = Trace(sizes, {}), None
        while may_pin is None or current.pinned <= may_pin:
            region = class_of(self._narrowed(current), point)
            current.typical = dict(zip(self.bounds, typical_of(region), strict=True))
            free = {name: each for name, each in region.bounds.items() if each.min != each.max}
            try:
                with current.planning():
                    result = self.plan(sizes | {name: variable(name, each, current) for name, each in free.items()})
            except (Pinned, Exception) as error:
                if current.pinned.isdisjoint(free):
                    if not isinstance(error, FrontendError) or isinstance(error, MemoryError):
                        raise
                    if not free:
                        raise Refused(error, sizes, doubtful or region) from None
                    # Two expressions that differ may still be equal at these sizes.
                    doubtful = region.guarded(current.guards)
                    current.pinned.update(free)
            else:
                if current.pinned.isdisjoint(free):
                    return Traced(result, current, region)
        raise Pinned

    def ahead(self, first: Traced[T], points: Iterable[Point], may_pin: Set[str] = frozenset()) -> list[Traced[T]]:
        """Returns `first`, and a plan for each unserved point that is valid and pins nothing outside `may_pin`."""
        found = [first]
        for point in progress(list(points), "Planning size classes"):
            if not any(each.region.holds(*point) for each in found):
                with suppress(Refused, Pinned):
                    found.append(self.at(point, may_pin))
        return found

    def near(self, point: Point, is_served: Callable[[Point], object]) -> list[Traced[T]]:
        """The plan for a point, and then those of the classes around it, so that they can be compiled together."""
        first = self.at(point)
        around = () if 0 in point else points_near(self._narrowed(first.trace), point)
        return self.ahead(first, (each for each in around if not is_served(each)), first.trace.pinned)

    def _narrowed(self, trace: Trace) -> dict[str, Bounds]:
        return dict(self.bounds) | {name: Bounds(trace.actual[name], trace.actual[name]) for name in trace.pinned}
