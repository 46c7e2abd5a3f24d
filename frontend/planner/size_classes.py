"""Cuts the values of named sizes into classes, each of which gets the plan that suits its largest sizes.

A class has each size fixed at 0 or 1, or else larger, and a range for the product of the sizes. That product stands for
the amount of work, on which the best tiles and splits depend.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise, product
from math import inf, prod

from frontend.ir.layout import ceil_div
from frontend.ir.variables import EXAMPLE, Bounds
from frontend.runtime.dispatch import Point, Region, volume_of

RATIO = 4  # the ratio between the greatest products of two neighbouring classes
REACH = 64  # unbounded sizes are planned ahead for products up to this many times smaller or larger than a call's
STEPS = 32  # the points tried on each leg of `_path`
MAX_EXAMPLE = EXAMPLE**3  # the greatest product of the reference's sizes, so that its tensors fit in memory


def class_of(bounds: Mapping[str, Bounds], point: Point) -> Region:
    volume, top = volume_of(point), 1
    while top < volume:
        top *= RATIO
    return _region(dict(zip(bounds, _ranges(bounds, point), strict=True)), top)


def typical_of(region: Region) -> Point:
    """The sizes that cost models assume for a class: likely ones, with the class's greatest product."""
    path = _path(region)
    return max((point for point in path if volume_of(point) <= region.volumes[1]), key=volume_of, default=path[0])


def example_of(bounds: Mapping[str, Bounds]) -> Point:
    """The sizes of the plan that a graph lists and profiles."""
    side = min(EXAMPLE, MAX_EXAMPLE ** (1 / len(bounds))) if bounds else 0
    return tuple(each.example(side) for each in bounds.values())


def points_ahead(bounds: Mapping[str, Bounds]) -> list[Point]:
    """Points to plan ahead for bounded sizes: some in each class in which none, one or all of the sizes are 1."""
    largest = tuple(each.nearest(each.max or 0) for each in bounds.values())
    ones = [number for number, each in enumerate(bounds.values()) if each.holds(1)]
    patterns = (
        tuple(1 if number in small else size for number, size in enumerate(largest))
        for small in ([], *([n] for n in ones), ones)
    )
    return list(dict.fromkeys(near for point in patterns for near in points_near(bounds, point, inf)))


def points_near(bounds: Mapping[str, Bounds], point: Point, reach: float = REACH) -> Iterator[Point]:
    """The least and greatest points of each class within reach of `point` that has the same sizes at 0 and 1."""
    ranges = _ranges(bounds, point)
    volume, top = volume_of(point), 1
    most = min(volume * reach, prod(inf if each.max is None else max(each.max, 1) for each in ranges))
    while top // RATIO < most:
        if top >= volume / reach:
            region = _region(dict(zip(bounds, ranges, strict=True)), top)
            inside = [each for each in _path(region) if region.holds(*each)]
            yield from dict.fromkeys([*inside[-1:], *inside[:1]])
        top *= RATIO


def all_classes(bounds: Mapping[str, Bounds]) -> Iterator[Region]:
    """Of bounded sizes. Some may be empty."""
    kinds = (sorted(filter(each.holds, {0, 1, each.nearest(each.max or 0)})) for each in bounds.values())
    for largest in product(*kinds):
        ranges, top = dict(zip(bounds, _ranges(bounds, largest), strict=True)), 1
        while top // RATIO < volume_of(largest):
            if top >= volume_of(each.min for each in ranges.values()):
                yield _region(ranges, top)
            top *= RATIO


def _ranges(bounds: Mapping[str, Bounds], point: Point) -> list[Bounds]:
    return [
        _larger(each) if size > 1 else Bounds(size, size) for each, size in zip(bounds.values(), point, strict=True)
    ]


def _region(ranges: Mapping[str, Bounds], top: int) -> Region:
    """The class whose greatest product is `top`, with each range narrowed to what the others leave it."""
    bottom, narrow = top // RATIO + 1, {}
    for name, each in ranges.items():
        others = [other for other_name, other in ranges.items() if other_name != name]
        most, least = top // volume_of(other.min for other in others), 0
        if all(other.max is not None for other in others) and each.min > 1:
            least = ceil_div(bottom, volume_of(other.max or 0 for other in others))
        narrow[name] = _tight(max(each.min, least), min(most, inf if each.max is None else each.max), each.multiple)
    return Region(narrow, (bottom, top))


def _path(region: Region) -> list[Point]:
    """Likely points of a class, from least to greatest. The first size, usually a batch, grows after the others."""
    bounds = list(region.bounds.values())
    least, most = [each.min for each in bounds], [each.max or 0 for each in bounds]
    usual = [each.nearest(EXAMPLE) for each in bounds[1:]]
    corners = least, [*least[:1], *usual], [*most[:1], *usual], most
    legs = (zip(start, end, strict=True) for start, end in pairwise(corners))
    along = (
        tuple(
            each.nearest(a if a == b else a * (b / a) ** (step / STEPS))
            for each, (a, b) in zip(bounds, leg, strict=True)
        )
        for leg in map(list, legs)
        for step in range(STEPS + 1)
    )
    return list(dict.fromkeys(along))


def _larger(bounds: Bounds) -> Bounds:
    return _tight(max(bounds.min, 2), inf if bounds.max is None else bounds.max, bounds.multiple)


def _tight(least: int, most: float, multiple: int) -> Bounds:
    return Bounds(
        ceil_div(least, multiple) * multiple, None if most == inf else int(most) // multiple * multiple, multiple
    )
