"""Sizes as Python expressions: read from files, and compiled for evaluating many at once."""

import ast
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .sizes import FUNCTIONS, Function, Size, sizes_in
from .variables import Atom

MAX_TEXT = 2**12  # the most characters in one expression
MAX_DEGREE = 12  # the most factors in one term; proving a term's sign takes twice as long with each
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def parse(text: str, variables: Mapping[str, int]) -> int:
    """Reads a size from the text that `repr` gives. Raises ValueError for any other text."""

    def size(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name) if name in variables:
                return variables[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -size(operand)
            case ast.BinOp(left, symbol, right) if type(symbol) in _OPERATORS:
                return _bounded(_OPERATORS[type(symbol)](size(left), size(right)))
            case ast.Call(ast.Name("max" | "min" as name), [a, b], []):
                return _bounded(FUNCTIONS[name].apply(size(a), size(b)))
        raise ValueError(f"{ast.unparse(node)!r} is no expression of the sizes {', '.join(variables)}")

    if len(text) > MAX_TEXT:
        raise ValueError(f"a size has {len(text):,} characters, but the limit is {MAX_TEXT:,}")
    try:
        return size(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"{text!r} is no size: {error}") from None


def _bounded(size: int) -> int:
    """Multiplied out, a short product of sums can be very long. What `repr` writes is multiplied out already."""
    if isinstance(size, Size) and (max(map(len, size.terms)) > MAX_DEGREE or len(repr(size)) > MAX_TEXT):
        raise ValueError(f"a size multiplies out to over {MAX_TEXT:,} characters, or {MAX_DEGREE} factors in a term")
    return size


def sizes_text(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())


def evaluator(sizes: Iterable[Any], names: Sequence[str]) -> Callable[..., list[Any]]:
    """Compiles ints, sizes and nested tuples of them into one function of the variables' values, in order.

    Common subexpressions are computed once.
    """
    known: dict[Any, str] = {name: f"v{number}" for number, name in enumerate(names)}
    lines = [f"def evaluate({', '.join(known.values())}):"]

    def assigned(key: Any, text: Callable[[], str]) -> str:
        if key not in known:
            line = text()
            known[key] = f"v{len(known)}"
            lines.append(f"    {known[key]} = {line}")
        return known[key]

    def of_atom(atom: Atom) -> str:
        if not isinstance(atom, Function):
            return known[atom.text]
        return assigned(atom.text, lambda: FUNCTIONS[atom.name].code.format(of(atom.a), of(atom.b)))

    def of(item: Any) -> str:
        if isinstance(item, Size):
            return assigned((repr(item),), lambda: item.spelled(of_atom))
        return (
            f"({''.join(f'{of(each)}, ' for each in item)})" if isinstance(item, tuple) else str(operator.index(item))
        )

    results = ", ".join(map(of, sizes))
    scope: dict[str, Any] = {"__name__": __name__}
    # The code has only numbers, operators and our own names.
    exec("\n".join([*lines, f"    return [{results}]"]), scope)
    function: Callable[..., list[Any]] = scope["evaluate"]
    return function


def named_evaluator(sizes: Iterable[Any]) -> Callable[[Mapping[str, int]], list[Any]]:
    """As `evaluator`, for values that are given by name. Plain numbers take no compiling."""
    items = list(sizes)
    if not (names := sorted({each.text for size in sizes_in(tuple(items)) for each in size.variables})):
        return lambda _: items
    evaluate = evaluator(items, names)
    return lambda values: evaluate(*map(values.__getitem__, names))
