"""Picks, for the named sizes of a call, the plan that serves them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import inf, prod
from threading import RLock
from typing import Generic, TypeVar

from frontend.ir import Value
from frontend.ir.size_text import Code, evaluator
from frontend.ir.sizes import gcd
from frontend.ir.variables import Bounds

from .execution import Runner

T = TypeVar("T")
R = TypeVar("R")
MAX_SIZES = 256  # sets of sizes whose launches are kept
MAX_PINNED = 32  # plans that serve one value of a size only
MAX_LISTED_GUARDS = 6
Point = tuple[int, ...]  # a value for each named size, in the order of their first use


def volume_of(point: Iterable[int]) -> int:
    return prod(max(size, 1) for size in point)


@dataclass(frozen=True)
class Region:
    """The sizes that one plan serves: those of a size class that pass some guards."""

    bounds: Mapping[str, Bounds]
    volumes: tuple[int, int]  # the least and the greatest product of the sizes
    guards: tuple[int, ...] = ()  # each must be at least 0

    @property
    def is_pinned(self) -> bool:
        return any(each.min == each.max and each.min not in (0, 1) for each in self.bounds.values())

    def guarded(self, guards: Iterable[int]) -> "Region":
        """This region under these guards. Of guards that differ only in their constant, the strictest is kept."""
        slack: dict[int, int] = {}
        for guard in guards:
            constant = guard.terms.get((), 0)  # type: ignore[attr-defined]
            scale = gcd(guard - constant)
            size, constant = (guard - constant) // scale, constant // scale
            slack[size] = min(constant, slack.get(size, constant))
        return replace(self, guards=tuple(size + constant for size, constant in slack.items()))

    @cached_property
    def holds(self) -> Callable[..., bool]:
        """A function that tells whether the named sizes are in this region. It is generated, as each new size asks."""
        code, sizes = Code(), [f"v{number}" for number in range(len(self.bounds))]

        def between(text: str, low: float, high: float | None) -> str:
            return f"{code.constant(low)} <= {text} <= {code.constant(inf if high is None else high)}"

        tests = [between(" * ".join(f"({size} or 1)" for size in sizes) or "1", *self.volumes)]
        for size, each in zip(sizes, self.bounds.values(), strict=True):
            tests += between(size, each.min, each.max), f"not {size} % {code.constant(each.multiple)}"
        if self.guards:
            tests.append(f"min({code.constant(evaluator(self.guards, list(self.bounds)))}({', '.join(sizes)})) >= 0")
        return code.function(", ".join(sizes), " and ".join(tests))

    def __str__(self) -> str:
        ranges = [f"{name} = {b.min}" if b.min == b.max else f"{name} {b}" for name, b in self.bounds.items()]
        if len(free := [name for name, each in self.bounds.items() if each.min != each.max]) > 1:
            ranges.append(
                f"a product of {', '.join(free[:-1])} and {free[-1]} from {self.volumes[0]} to {self.volumes[1]}"
            )
        guards = [f"{guard!r} >= 0" for guard in self.guards[:MAX_LISTED_GUARDS]]
        more = [f"{len(self.guards) - len(guards)} more"] * (len(self.guards) > len(guards))
        return "; ".join(ranges) + (f"\n  guards: {', '.join(guards + more)}" if guards else "")


class SizedRunners:
    """Makes runners for actual sizes from one whose tensors and launches are expressions of the named sizes."""

    def __init__(self, runner: Runner, names: Iterable[str]) -> None:
        self.runner, self._names = runner, list(names)
        bound = (value for value in runner.signature.tensors if value.role.name in ("INPUT", "OUTPUT"))
        # Outputs come last, as one may be in place of an input.
        self._sized = sorted((v for v in bound if not _is_fixed(v)), key=lambda v: (v.role.name, bool(v.ragged_offset)))
        layouts = (layout for value in self._sized for layout in (value.dims, value.strides))
        self._evaluate = evaluator([runner.workspace_size, *layouts], self._names)

    def at(self, point: Point) -> Runner:
        workspace_size, *layouts = self._evaluate(*point)
        sized: dict[Value, Value] = {}
        for value, dims, strides in zip(self._sized, layouts[::2], layouts[1::2], strict=True):
            home, offsets = (link and sized.get(link, link) for link in (value.in_place_of, value.ragged_offset))
            sized[value] = Value(
                value.name,
                dims,
                strides,
                value.dtype,
                value.role,
                value.alignment,
                in_place_of=home,
                ragged_offset=offsets,
            )
        return self.runner.at(dict(zip(self._names, point, strict=True)), sized, workspace_size)


@dataclass(frozen=True)
class Variant(Generic[T, R]):
    """What is built for a region, and a function that readies it for the sizes of a call."""

    region: Region
    built: T
    at: Callable[[Point], R]


class Dispatcher(Generic[T, R]):
    """Finds the variant that serves a call's sizes, planning one if need be. Earlier calls never change the plan."""

    def __init__(self, plan_more: Callable[[Point], Sequence[Variant[T, R]]]) -> None:
        """`plan_more` is called for sizes that no variant serves. The first variant that it returns must serve them."""
        self._plan_more, self._planning = plan_more, RLock()
        self._general, self._pinned = list[Variant[T, R]](), deque[Variant[T, R]](maxlen=MAX_PINNED)
        self.at = lru_cache(maxsize=MAX_SIZES)(self._at)

    def __iter__(self) -> Iterator[Variant[T, R]]:
        return iter((*self._general, *self._pinned))

    def add(self, variants: Iterable[Variant[T, R]], may_drop: bool = True) -> None:
        for variant in variants:
            (self._pinned if may_drop and variant.region.is_pinned else self._general).append(variant)

    def find(self, point: Point) -> Variant[T, R] | None:
        for variant in self:
            if variant.region.holds(*point):
                return variant
        return None

    def variant_at(self, point: Point) -> Variant[T, R]:
        if variant := self.find(point):
            return variant
        with self._planning:
            if not (variant := self.find(point)):
                variant, *others = self._plan_more(point)
                self.add([*others, variant])
            return variant

    def _at(self, point: Point) -> R:
        return self.variant_at(point).at(point)


def _is_fixed(value: Value) -> bool:
    return value.is_fixed and (value.ragged_offset is None or value.ragged_offset.is_fixed)
