"""Finds which axes of a network's inputs are free to vary, and how the model ties the others to those.

Each axis starts as a size of its own, or as that of an earlier axis with its name and value. Where an operation then
fails to translate, its operands get the fewest ties that make them fit. Nothing but the call's shapes enters.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, count
from math import inf
from typing import NamedTuple, TypeVar

from frontend.errors import FrontendError
from frontend.importing.model_tensor import Scope, Unknown
from frontend.importing.size_arithmetic import Operand, SizeTensor, are_equal, elements_of, tensor_of
from frontend.ir.sizes import Size, actual, at, gcd, is_fixed, is_never_negative, sizes_in, variable
from frontend.ir.variables import Bounds, Pinned, Trace
from frontend.runtime.dispatch import Point, Region

from .plan import Feed, Model, Source
from .ranges import identifier, size_name
from .translation import Op, apply_op

T = TypeVar("T")
FREE = Bounds(min=2)  # 0 and 1 change how tensors broadcast, so an axis of that size is a plain int
MULTIPLES = (2, 3, 4, 5, 8, 16, 32, 64)  # that an axis may need to be, as where an image is halved and doubled again

Form = dict[str, int]  # each axis, by its name, as a number or an expression of the axes that are free


class Axis(NamedTuple):
    name: str  # an identifier that no other axis has
    place: str  # for messages
    stated: int | str | None  # the model's size, or its name for the size


class _Misfit(NamedTuple):
    op: Op
    operands: dict[str, Operand]


def axes_of(model: Model, feeds: Mapping[str, Feed]) -> list[Axis]:
    """The axes of all inputs, in order."""
    axes: dict[str, Axis] = {}
    for name, feed in feeds.items():
        declared = model.inputs[name]
        for number, size in enumerate(feed.shape):
            stated = declared.shape[number] if declared and declared.shape and number < len(declared.shape) else None
            stem = identifier(size_name(name, number, stated))
            unique = next(each for n in count(1) if (each := f"{stem}_{n}" if n > 1 else stem) not in axes)
            axes[unique] = Axis(unique, f"axis {number} of {name!r}", stated if feed.content is None else size)
    return list(axes.values())


def disagreement(axes: Sequence[Axis], point: Point) -> str:
    """Names two axes that have one name in the model but different sizes; empty if there are none."""
    for (a, size), (b, other) in combinations(zip(axes, point, strict=True), 2):
        if isinstance(a.stated, str) and a.stated == b.stated and size != other:
            return f"size {a.stated!r} is {size} in {a.place}, but {other} in {b.place}"
    return ""


def form_of(source: Source, axes: Sequence[Axis], point: Point, may_vary: bool) -> tuple[Form, Region]:
    """The form of a call's shapes, and the sizes of all axes that have the same form."""
    values = {axis.name: size for axis, size in zip(axes, point, strict=True)}
    trace = Trace(values, values)
    own = {name: variable(name, FREE, trace) for name in values}
    form = dict(values)
    if may_vary:
        for number, axis in enumerate(axes):
            if values[axis.name] > 1 and not isinstance(axis.stated, int):
                namesakes = (form[a.name] for a in axes[:number] if axis.stated and a.stated == axis.stated)
                equal = (size for size in namesakes if not is_fixed(size) and are_equal(size, own[axis.name]))
                form[axis.name] = next(equal, own[axis.name])
    with trace.planning():
        while not is_fixed(*form.values()) and (misfit := _first_misfit(source, form)):
            ties = _ties_for(source, misfit, own)
            tied = {name: at(size, ties) for name, size in form.items()}
            form = values if tied == form else tied  # if nothing helps, planning at the exact shapes says why
    if is_fixed(*form.values()):
        trace.guards.clear()
    excesses = sizes_in(tuple(own[name] - size for name, size in form.items() if not is_fixed(size)))
    bounds = {name: Bounds(size, size) if is_fixed(size) else FREE for name, size in form.items()}
    guards = [*trace.guards, *excesses, *(-excess for excess in excesses)]
    return form, Region(bounds, (0, inf)).guarded(guards)  # type: ignore[arg-type]


def _first_misfit(source: Source, form: Form) -> _Misfit | None:
    scope = source.scope()
    tensors = source.inputs(scope, form.values())
    for op in source.model.ops:
        try:
            tensors |= apply_op(op, tensors, scope, source.model.opset)
        except (FrontendError, Pinned):
            return _Misfit(op, {name: tensors[name] for name in op.inputs if name})
    return None


def _ties_for(source: Source, misfit: _Misfit, own: Form) -> Form:
    """A replacement for each size, with which the operation fits. Equalities and multiples come before numbers."""

    def fits(ties: Form) -> bool:
        scope = source.scope()
        try:
            operands = {name: _resized(scope, name, x, ties) for name, x in misfit.operands.items()}
            apply_op(misfit.op, operands, scope, source.model.opset)
        except (FrontendError, Pinned, Unknown):
            return False
        return True

    def fixing(names: Iterable[str]) -> Form:
        return own | {name: actual(own[name]) for name in names}

    def tying(equations: Iterable[tuple[int, int]]) -> Form:
        ties = own
        for a, b in equations:
            solution = _solved(at(a, ties), at(b, ties), own)
            ties = {name: at(size, solution) for name, size in ties.items()}
        return ties

    listed = (x.elements if isinstance(x, SizeTensor) else x.shape for x in misfit.operands.values())
    sizes = {size: back for each in listed for back, size in enumerate(reversed(each)) if isinstance(size, Size)}
    read = {each.text for size in sizes for each in size.variables}
    names = [name for name in own if name in read]
    if not fits(fixing(names)):
        return own
    involved = _pruned(names, lambda rest: fits(fixing(rest)))
    suspects = [size for size in sizes if any(each.text in involved for each in size.variables)]
    equalities = [(a, b) for a, b in combinations(suspects, 2) if a.actual == b.actual]
    # Axes that broadcast together are pruned last, as others may be equal by chance.
    equalities.sort(key=lambda pair: sizes[pair[0]] == sizes[pair[1]])
    multiples = [(own[n], own[n] // m * m) for m in MULTIPLES[::-1] for n in involved if not actual(own[n]) % m]
    for equations in (equalities, [*multiples, *equalities]):
        if fits(tying(equations)):
            return tying(_pruned(equations, lambda rest: fits(tying(rest))))
    return fixing(involved)


def _pruned(items: Sequence[T], suffice: Callable[[Sequence[T]], bool]) -> Sequence[T]:
    """Drops each item in turn, if the rest suffice."""
    for item in items:
        rest = [each for each in items if each is not item]
        items = rest if suffice(rest) else items
    return items


def _solved(a: int, b: int, own: Form) -> Form:
    """Replaces one size so that two expressions agree, if either is a size alone or the two differ by one."""

    def solutions() -> Iterator[tuple[str, int]]:
        for name, size in reversed(own.items()):
            for solution in (size + b - a, size + a - b) if a != b else ():
                is_rounded = (multiple := gcd(solution)) > 1 and solution == size // multiple * multiple
                if isinstance(solution, Size) and (is_rounded or all(v.text != name for v in solution.variables)):
                    yield name, solution

    # A sum is the better one to replace, as the terms may then take any values.
    return own | dict(sorted(solutions(), key=lambda pair: not is_never_negative(pair[1]))[:1])


def _resized(scope: Scope, name: str, x: Operand, ties: Form) -> Operand:
    """A stand-in for an operand, in another scope."""
    if isinstance(x, SizeTensor):
        return tensor_of(scope, (at(size, ties) for size in elements_of(x)), x.shape, x.dtype)
    if not x.inputs:
        return replace(x, scope=scope, shape=tuple(at(size, ties) for size in x.shape))
    return scope.input(name, tuple(at(size, ties) for size in x.shape), x.dtype, x.held)
