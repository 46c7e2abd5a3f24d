"""Sizes as Python expressions: read from files, and compiled for evaluating many at once."""

import ast
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from .sizes import FUNCTIONS, Function, Size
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


class Code:
    """Writes a function without branches or loops, in which common subexpressions are computed once.

    The code has only numbers, operators, quoted text and our own names, so nothing in a file can become code.
    """

    def __init__(self, names: Sequence[str] = ()) -> None:
        """These named sizes are the parameters `v0`, `v1` and so on. Others are looked up in a parameter `sizes`."""
        self._known: dict[Hashable, str] = {name: f"v{number}" for number, name in enumerate(names)}
        self._lines, self._constants = list[str](), dict[int, tuple[str, object]]()

    def of(self, item: Any) -> str:
        """The expression for an int, a size, or nested tuples of them."""
        if isinstance(item, Size):
            return self.assigned((repr(item),), lambda: item.spelled(self._of_atom))
        if isinstance(item, tuple):
            return f"({''.join(f'{self.of(each)}, ' for each in item)})"
        return str(operator.index(item))

    def constant(self, item: object) -> str:
        return self._constants.setdefault(id(item), (f"c{len(self._constants)}", item))[0]

    def assigned(self, key: Hashable, text: Callable[[], str]) -> str:
        """The variable for a key. If it is new, it is assigned the expression that `text` gives."""
        if key not in self._known:
            line = text()
            self._known[key] = f"v{len(self._known)}"
            self._lines.append(f"{self._known[key]} = {line}")
        return self._known[key]

    def function(self, parameters: str, result: str) -> Callable[..., Any]:
        scope: dict[str, Any] = {"__name__": __name__, **dict(self._constants.values())}
        exec("\n    ".join([f"def generated({parameters}):", *self._lines, f"return {result}"]), scope)
        function: Callable[..., Any] = scope.pop("generated")
        return function

    def _of_atom(self, atom: Atom) -> str:
        if not isinstance(atom, Function):
            return self.assigned(atom.text, lambda: f"sizes[{atom.text!r}]")
        return self.assigned(atom.text, lambda: FUNCTIONS[atom.name].code.format(self.of(atom.a), self.of(atom.b)))


def evaluator(sizes: Iterable[Any], names: Sequence[str]) -> Callable[..., list[Any]]:
    """Compiles ints, sizes and nested tuples of them into one function of the variables' values, in order."""
    code = Code(names)
    return code.function(", ".join(f"v{n}" for n in range(len(names))), f"[{', '.join(map(code.of, sizes))}]")
