"""Gives each axis of a network's inputs a range, and plans every size in those ranges."""

import re
from collections.abc import Mapping
from contextlib import suppress
from keyword import iskeyword
from numbers import Integral

from frontend.errors import FrontendError, GraphNotSupportedError, not_set, unknown
from frontend.ir.size_text import parse
from frontend.ir.sizes import Size, at, sizes_in, variable
from frontend.ir.variables import Bounds
from frontend.planner import coverage, size_classes
from frontend.planner.dynamic import MAX_SAVED
from frontend.planner.progress import progress
from frontend.planner.tracing import Traced, Tracer
from frontend.runtime.dispatch import Point, Region

from .plan import Feed, Model, Plan


def size_name(input: str, axis: int, stated: int | str | None) -> str:
    """The model's name for an axis's size, or else one such as `image_2`."""
    return stated if isinstance(stated, str) else f"{input}_{axis}"


def identifier(name: str) -> str:
    """A name that expressions of sizes can hold."""
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII) + "_" * iskeyword(name)


def ranged_feeds(model: Model, set_feeds: Mapping[str, Feed], sizes: Mapping[str, int]) -> dict[str, Feed]:
    """Each input's shape. A size comes from the model's number, else from `sizes`, else from the shape that was set."""
    for name, size in sizes.items():
        if not isinstance(size, Size) and not (isinstance(size, Integral) and size >= 0):
            raise FrontendError(f"size {name!r} takes a number, a Dim or an expression of Dims, not {size!r}")
    feeds, names, missing = {}, list[str](), list[str]()
    for input, declared in model.inputs.items():
        given, stated = set_feeds.get(input), declared.shape if declared else None
        if stated is None and not given:
            raise not_set(f"the shape of input {input!r} is unknown; call set_input_shape")
        shape = list(given.shape if given else [0] * len(stated or ()))
        for axis, own in enumerate(stated or [None] * len(shape)):
            if isinstance(own, int):
                shape[axis] = own
                continue
            names.append(name := size_name(input, axis, own))
            if (found := _size(name, sizes)) is not None:
                shape[axis] = found if isinstance(found, Size) else int(found)
            elif not given:
                missing.append(name)
        feeds[input] = given._replace(shape=tuple(shape)) if given else Feed(tuple(shape), model.held_as(input))
    if strangers := [name for name in sizes if name not in names]:
        raise FrontendError(unknown("size", strangers[0], names) + ("" if names else "; the model fixes all its sizes"))
    if missing:
        raise not_set(f"these sizes need a range or a number: {', '.join(map(repr, dict.fromkeys(missing)))}")
    return feeds


def bounds_of(feeds: Mapping[str, Feed]) -> dict[str, Bounds]:
    """The ranges of the Dims in the inputs' shapes, in the order of their first use."""
    sizes, bounds = sizes_in(tuple(feed.shape for feed in feeds.values())), dict[str, Bounds]()
    for each in (each for size in sizes for each in sorted(size.variables, key=lambda each: each.text)):
        if bounds.setdefault(each.text, each.bounds) != each.bounds:
            raise FrontendError(f"size {each.text!r} is both {bounds[each.text]} and {each.bounds}")
        if each.bounds.max is None:
            raise FrontendError(f"a saved network serves every size, but {each.text!r} has no end; give its Dim a max")
        if variable(each.text, each.bounds) not in sizes:
            raise FrontendError(f"no input has an axis of just the size {each.text!r}, so a call could not show it")
    return bounds


def axes_at(feeds: Mapping[str, Feed], sizes: Mapping[str, int]) -> list[int]:
    return [at(size, sizes) for feed in feeds.values() for size in feed.shape]


def covering(tracer: Tracer[Plan]) -> list[Traced[Plan]]:
    """Plans that serve all sizes within the tracer's bounds. Raises at sizes that the model does not take."""
    traced, regions = list[Traced[Plan]](), list[Region]()

    def region_at(point: Point) -> Region:
        if known := next((region for region in regions if region.holds(*point)), None):
            return known
        if len(regions) >= MAX_SAVED:
            last = str(regions[-1]).partition("\n")[0]
            raise GraphNotSupportedError(
                f"the sizes take more than {MAX_SAVED} plans, the last for {last}; narrow them"
            )
        traced.append(tracer.at(point))
        regions.append(traced[-1].region)
        return regions[-1]

    # The largest come first, as they are the likeliest to be refused.
    for size_class in progress(list(size_classes.all_classes(tracer.bounds))[::-1], "Planning size classes"):
        coverage.cover(size_class, region_at)
    return traced


def _size(name: str, sizes: Mapping[str, int]) -> int | None:
    """A model may name a size by an expression of others, such as "past + length"."""
    with suppress(ValueError):
        return sizes[name] if name in sizes else parse(name, sizes)
    return None
