"""Sizes that are expressions of named variables, so that one plan serves many shapes.

A `Size` stands wherever an int does, and planning does not tell the two apart. Planning runs once, in a `Trace` of one
set of actual sizes, and whatever it learns from those is recorded:

- `<`, `>` and `==` with 0 or 1 are answered from the variables' bounds, or else from the actual sizes under a *guard*.
  The plan then serves all sizes that pass its guards.
- Any other `==` holds only if the two sides are the same expression.
- `int()`, and arithmetic with floats or arrays, *pin* the variables: the plan is made again with plain ints.
- `typical()` records nothing. It is for cost models, whose choices are valid at any size.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np

from . import intervals
from .variables import Atom, Bounds, Pinned, Trace, Variable

if TYPE_CHECKING:
    _Int = int  # to a type checker a Size is an int, as it stands wherever one does
else:
    _Int = object

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
_may_use_examples = ContextVar("may_use_examples", default=False)


class Function(Atom):
    def __init__(self, name: str, a: int, b: int) -> None:
        self.name, self.a, self.b = name, a, b
        self.text = FUNCTIONS[name].text.format(
            *(f"({x!r})" if name in "//%" and not _is_simple(x) else repr(x) for x in (a, b))
        )
        self.low, self.high = FUNCTIONS[name].bounds(*interval(a), *interval(b))
        self.trace = next(x.trace for x in (a, b) if isinstance(x, Size))


Monomial = tuple[Atom, ...]  # sorted by text


def _remembered(function: F) -> F:
    """Caches a function's results in the trace, as planning repeats the same questions about the same sizes."""

    @wraps(function)
    def answer(size: Any, other: Any, *rest: int) -> Any:
        if not (type(size) is Size and type(other) in (int, Size) and (trace := size.trace) and trace.is_planning):
            return function(size, other, *rest)
        if (result := trace.results.get(key := (function, size, other, rest))) is None:
            result = trace.results[key] = function(size, other, *rest)
        return result

    return cast(F, answer)


class Size(_Int):
    """A polynomial in atoms, with integer coefficients. Arithmetic whose result is constant gives an int."""

    __array_ufunc__ = None  # so that a NumPy number on the left defers to us
    terms: dict[Monomial, int]

    @cached_property
    def trace(self) -> Trace | None:
        return next(atom.trace for atoms in self.terms for atom in atoms)

    @cached_property
    def variables(self) -> frozenset[Variable]:
        atoms = [atom for atoms in self.terms for atom in atoms]
        inner = (x.variables for f in atoms if isinstance(f, Function) for x in (f.a, f.b) if isinstance(x, Size))
        return frozenset(atom for atom in atoms if isinstance(atom, Variable)).union(*inner)

    def at(self, sizes: Mapping[str, int]) -> int:
        """Evaluates the size at these values of the variables, which may be sizes themselves."""

        def of(atom: Atom) -> int:
            if isinstance(atom, Function):
                return FUNCTIONS[atom.name].apply(at(atom.a, sizes), at(atom.b, sizes))
            return sizes[atom.text]

        return sum(factor * math.prod(map(of, atoms)) for atoms, factor in self.terms.items())

    @property
    def actual(self) -> int:
        if self.trace:
            return self.at(self.trace.actual)
        if not _may_use_examples.get():
            raise TypeError(f"this depends on the size {self}, which is not known until the graph runs")
        return self.typical

    @cached_property
    def typical(self) -> int:
        return self.at(self.trace.typical if self.trace else {v.text: v.bounds.example() for v in self.variables})

    @cached_property
    def interval(self) -> tuple[float, float]:
        return intervals.polynomial((n, [(a.low, a.high) for a in atoms]) for atoms, n in self.terms.items())

    def spelled(self, atom_text: Callable[[Atom], str]) -> str:
        words: list[str] = []
        for atoms, factor in sorted(self.terms.items(), key=lambda term: _order(term[0]), reverse=True):
            factors = [*([str(abs(factor))] if abs(factor) != 1 or not atoms else []), *map(atom_text, atoms)]
            is_bare = len(factors) == 1 and (factor > 0 or words)
            product = "*".join(
                f"({x})" if not is_bare and not x.isalnum() and not x.isidentifier() else x for x in factors
            )
            words.append(f"{' + ' * bool(words) if factor > 0 else ' - ' if words else '-'}{product}")
        return "".join(words)

    @cached_property
    def _text(self) -> str:
        return self.spelled(lambda atom: atom.text)

    def __repr__(self) -> str:
        return self._text

    def __format__(self, specification: str) -> str:
        """`f"{size}"` may end up in code, so it pins. A format such as `:,` is for display, and records nothing."""
        if not self.trace:
            return repr(self)
        return format(self.actual, specification) if specification else str(int(self))

    def __str__(self) -> str:
        return format(self)

    def __copy__(self) -> Size:
        return self

    def __deepcopy__(self, memo: object) -> Size:
        return self

    # Arithmetic

    @_remembered
    def __add__(self, other: Any) -> Any:
        if not _is_integer(other):
            return int(self) + other if _needs_value(other) else NotImplemented
        terms = dict(self.terms)
        for atoms, factor in _terms(other).items():
            terms[atoms] = terms.get(atoms, 0) + factor
        return _polynomial(terms)

    @_remembered
    def __mul__(self, other: Any) -> Any:
        if not _is_integer(other):
            is_pinning = _needs_value(other) or isinstance(other, tuple | list | str)
            return int(self) * other if is_pinning else NotImplemented
        terms: dict[Monomial, int] = {}
        for right, b in _terms(other).items():
            for left, a in self.terms.items():
                atoms = tuple(sorted(left + right, key=_TEXT)) if right else left
                terms[atoms] = terms.get(atoms, 0) + a * b
        return _polynomial(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1  # type: ignore[no-any-return]

    @_remembered
    def __sub__(self, other: Any) -> Any:
        return self + -other if _is_integer(other) or _needs_value(other) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        if _needs_value(other):
            return int(self) // other
        return _floor_divide(self, other) if _is_integer(other) else NotImplemented

    def __rfloordiv__(self, other: Any) -> Any:
        return other // int(self) if _needs_value(other) else _floor_divide(operator.index(other), self)

    def __mod__(self, other: Any) -> Any:
        if _needs_value(other):
            return int(self) % other
        return _remainder(self, other) if _is_integer(other) else NotImplemented

    def __rmod__(self, other: Any) -> Any:
        return other % int(self) if _needs_value(other) else _remainder(operator.index(other), self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other if _is_integer(other) or _needs_value(other) else NotImplemented

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __pow__(self, exponent: Any) -> Any:  # type: ignore[override]
        return math.prod([self] * exponent) if isinstance(exponent, int) and exponent >= 0 else int(self) ** exponent

    # Operations that depend on the actual sizes, and so guard or pin

    def __index__(self) -> int:
        if self.trace and self.trace.is_planning:
            self.trace.pinned.update(variable.text for variable in self.variables)
            raise Pinned
        return self.actual

    def __int__(self) -> int:
        return self.__index__()

    def __float__(self) -> float:
        return float(self.__index__())

    def bit_length(self) -> int:
        return int(self).bit_length()

    def __ge__(self, other: Any) -> Any:
        return _compare(self, other, 1, 0)

    def __gt__(self, other: Any) -> Any:
        return _compare(self, other, 1, 1)

    def __le__(self, other: Any) -> Any:
        return _compare(self, other, -1, 0)

    def __lt__(self, other: Any) -> Any:
        return _compare(self, other, -1, 1)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Size):
            return self is other or self.terms == other.terms
        if not _is_integer(other):
            return int(self) == other if _is_array(other) else NotImplemented
        return self.trace is not None and other in (0, 1) and self.interval[0] <= other and self <= other <= self

    def __ne__(self, other: object) -> Any:
        if _is_array(other):
            return int(self) != other
        return NotImplemented if (is_equal := self.__eq__(other)) is NotImplemented else not is_equal

    def __bool__(self) -> bool:
        return not self == 0

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))


def variable(name: str, bounds: Bounds, trace: Trace | None = None) -> int:
    """A named size. A multiple of m is written in a form from which arithmetic can tell that m divides it."""
    size = _polynomial({(Variable(name, bounds, trace),): 1})
    return size // bounds.multiple * bounds.multiple


@contextmanager
def using_examples() -> Iterator[None]:
    """Lets shape rules compare sizes that are in no trace. The rules are applied again when the graph is planned."""
    token = _may_use_examples.set(True)
    try:
        yield
    finally:
        _may_use_examples.reset(token)


# Functions that take ints and sizes alike


def at(size: int, sizes: Mapping[str, int]) -> int:
    return size.at(sizes) if isinstance(size, Size) else size


def actual(size: int) -> int:
    """A size's value at the sizes that it was traced at. Unlike `int`, this does not pin."""
    return size.actual if isinstance(size, Size) else size


def typical(size: int) -> int:
    """It is positive, although the graph need not be valid at the typical sizes."""
    return abs(size.typical) or 1 if isinstance(size, Size) else size


def interval(size: int) -> tuple[float, float]:
    return size.interval if isinstance(size, Size) else (size, size)


def least(size: int) -> float:
    """A lower bound on a declared size. One that is in a trace stays as it is, so that comparing it adds a guard."""
    return size.interval[0] if isinstance(size, Size) and not size.trace else size


def interval_within(size: int, box: Mapping[str, tuple[int, int]]) -> tuple[float, float]:
    """Bounds on a size, given the least and the greatest value of each variable. They are exact for single values."""

    def of(atom: Atom) -> tuple[float, float]:
        if not isinstance(atom, Function):
            return box[atom.text]
        a, b, meaning = interval_within(atom.a, box), interval_within(atom.b, box), FUNCTIONS[atom.name]
        is_point = a[0] == a[1] and b[0] == b[1]
        return intervals.point(meaning.apply(int(a[0]), int(b[0]))) if is_point else meaning.bounds(*a, *b)

    return intervals.polynomial((factor, map(of, atoms)) for atoms, factor in _terms(size).items())


def is_fixed(*sizes: int) -> bool:
    return Size not in map(type, sizes)


def gcd(*sizes: int) -> int:
    """The greatest integer that divides all the sizes, whatever values their variables have."""
    return math.gcd(*(factor for size in sizes for factor in _terms(size).values()))


def is_multiple(size: int, divisor: int) -> bool:
    """Whether `divisor` divides the size, whatever values its variables have."""
    return size % divisor == 0 if is_fixed(size, divisor) else _exact_quotient(size, divisor) is not None


def is_never_negative(size: int) -> bool:
    """Whether the variables' bounds prove that the size is at least 0."""
    if not isinstance(size, Size) or size.interval[0] >= 0:
        return interval(size)[0] >= 0
    if all(atom.low >= 0 for atoms in size.terms for atom in atoms):
        # Write each atom as its minimum plus an excess: interval arithmetic alone cannot show that b*s >= s.
        terms = size.terms.items()
        shifted = sum(n * math.prod(_polynomial({(a,): 1, (): int(a.low)}) for a in atoms) for atoms, n in terms)
        if min(_terms(shifted).values()) >= 0:
            return True
    # Interval arithmetic ignores that x // n grows with x, so replace each quotient by a linear bound.
    for atoms, factor in size.terms.items():
        if len(atoms) == 1 and isinstance(f := atoms[0], Function) and f.name == "//" and is_fixed(f.b):
            rest = size - _polynomial({atoms: factor})
            return is_never_negative(rest * f.b + factor * (f.a - (f.b - 1) * (factor > 0)) + f.b - 1)
    return False


def maximum(a: int, b: int) -> int:
    """The greater of two sizes, as an expression. Unlike `max`, this records no guard."""
    return pair[1] if (pair := _ascending(a, b)) else _function("max", *sorted((a, b), key=repr))


def minimum(a: int, b: int) -> int:
    return pair[0] if (pair := _ascending(a, b)) else _function("min", *sorted((a, b), key=repr))


def _ascending(a: int, b: int) -> tuple[int, int] | None:
    return (b, a) if is_never_negative(a - b) else (a, b) if is_never_negative(b - a) else None


def mapped(function: Callable[[Size], Any], item: T) -> T:
    """Applies a function to each size in a tuple, however deeply nested."""
    if isinstance(item, Size):
        return function(item)  # type: ignore[no-any-return]
    if not isinstance(item, tuple):
        return item
    make: Callable[[Iterable[Any]], T] = getattr(item, "_make", tuple)  # type: ignore[arg-type]
    return make(mapped(function, each) for each in item)


def sizes_in(item: object) -> list[Size]:
    if not isinstance(item, tuple):
        return [item] if isinstance(item, Size) else []
    return [size for each in item if isinstance(each, (tuple, Size)) for size in sizes_in(each)]


def _terms(size: Any) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Size) else {(): operator.index(size)}


def _is_integer(given: object) -> bool:
    return isinstance(given, int | Size) or (hasattr(given, "__index__") and getattr(given, "shape", ()) == ())


def _is_array(given: object) -> bool:
    """Whether an operand is a NumPy array, or a NumPy number that is not an integer."""
    return isinstance(given, np.ndarray | np.generic) and not _is_integer(given)


def _needs_value(operand: object) -> bool:
    return isinstance(operand, float) or _is_array(operand)


def _is_simple(size: int) -> bool:
    return repr(size).isidentifier() or repr(size).isdigit()


def _polynomial(terms: dict[Monomial, int]) -> int:
    terms = {atoms: factor for atoms, factor in terms.items() if factor}
    if not any(terms):
        return terms.get((), 0)
    size: Size = object.__new__(Size)
    size.terms = terms
    return size


def _order(atoms: Monomial) -> tuple[int, list[str]]:
    """A sort key for monomials, by degree first. Multiplying by a monomial preserves the order."""
    return len(atoms), [atom.text for atom in reversed(atoms)]


@_remembered
def _compare(a: Size, b: Any, sign: int, margin: int) -> Any:
    """Whether sign * (a - b) is at least the margin."""
    if isinstance(b, float):
        return (
            sign * (a.actual - b) > 0
            if math.isinf(b)
            else _compare(a, (math.ceil, math.floor)[(sign > 0) == bool(margin)](b), sign, margin)
        )
    if not _is_integer(b):
        return (operator.gt if margin else operator.ge)(*(int(a), b)[::sign]) if _is_array(b) else NotImplemented
    excess = (a - b) * sign - margin
    low, high = interval(excess)
    if low >= 0 or high < 0:
        return low >= 0
    guard = excess if (holds := excess.actual >= 0) else -excess - 1
    if a.trace and guard not in a.trace.guards and not is_never_negative(guard):
        a.trace.guards[guard] = None
    return holds


def _function(name: str, a: int, b: int) -> int:
    atom = Function(name, a, b)
    return int(atom.low) if atom.low == atom.high else _polynomial({(atom,): 1})


def _exact_quotient(a: int, b: int) -> int | None:
    """Long division of polynomials."""
    divisor, quotient = max(_terms(b).items(), key=lambda term: _order(term[0])), 0
    while not (is_fixed(a) and a == 0):
        atoms, factor = max(_terms(a).items(), key=lambda term: _order(term[0]))
        remaining = list(atoms)
        for atom in divisor[0]:
            if atom not in remaining:
                return None
            remaining.remove(atom)
        if factor % divisor[1]:
            return None
        term = _polynomial({tuple(remaining): factor // divisor[1]})
        a, quotient = a - term * b, quotient + term
    return quotient


@_remembered
def _floor_divide(a: int, b: int) -> int:
    if isinstance(b, Size):
        return exact if (exact := _exact_quotient(a, b)) is not None else _function("//", a, b)
    if (b := operator.index(b)) < 0:
        return -a // -b
    terms = _terms(a)
    whole = _polynomial({atoms: factor // b for atoms, factor in terms.items() if not atoms or factor % b == 0})
    if is_fixed(rest := a - whole * b):
        return whole
    constant = _terms(rest).get((), 0)
    if (common := gcd(rest - constant, b)) > 1:
        return whole + ((rest - constant) // common + constant // common) // (b // common)
    # (x // n + y) // m is (x + n * y) // (n * m), so that each chain of strides has one form.
    for atoms, factor in sorted(_terms(rest).items(), key=lambda term: _order(term[0])):
        if factor == 1 and len(atoms) == 1 and isinstance(f := atoms[0], Function) and f.name == "//" and is_fixed(f.b):
            return whole + (f.a + f.b * (rest - _polynomial({atoms: 1}))) // (f.b * b)
    return whole + _function("//", rest, b)


@_remembered
def _remainder(a: int, b: int) -> int:
    if is_multiple(a, b):
        return 0
    if isinstance(b, Size):
        return _function("%", a, b)
    rest = _polynomial({atoms: factor % operator.index(b) for atoms, factor in _terms(a).items()})
    return _function("%", rest, b) if isinstance(rest, Size) else rest


class _Meaning(NamedTuple):
    apply: Callable[[int, int], int]
    text: str
    code: str  # the function's Python code, for operands that are names or numbers
    bounds: Callable[[float, float, float, float], tuple[float, float]]


_TEXT = operator.attrgetter("text")
FUNCTIONS = {
    "//": _Meaning(lambda a, b: a // b if b else 0, "{}//{}", "{0} // {1} if {1} else 0", intervals.quotient),
    "%": _Meaning(
        lambda a, b: a % b if b else 0,
        "{}%{}",
        "{0} % {1} if {1} else 0",
        lambda _, __, low, high: (0, high - 1) if low > 0 else (-math.inf, math.inf),
    ),
    "max": _Meaning(maximum, "max({}, {})", "{0} if {0} > {1} else {1}", lambda a, b, c, d: (max(a, c), max(b, d))),
    "min": _Meaning(minimum, "min({}, {})", "{0} if {0} < {1} else {1}", lambda a, b, c, d: (min(a, c), min(b, d))),
}
