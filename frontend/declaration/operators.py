"""Python's operators on tensors. Each adds one node to the tensor's graph."""

from collections.abc import Callable
from functools import cached_property
from numbers import Integral, Real
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import FrontendError
from frontend.ir import Node
from frontend.ir.dtypes import FLOATING
from frontend.ir.sizes import Size

T = TypeVar("T", bound="Operators")


def _unary(mode: Mode) -> Callable[[T], T]:
    return lambda x: x._apply("pointwise", x, mode=mode)


def _binary(mode: Mode) -> Callable[[T, T | float], T]:
    return lambda a, b: a._apply("pointwise", a, b, mode=mode)


def _reflected(mode: Mode) -> Callable[[T, float], T]:
    return lambda b, a: b._apply("pointwise", a, b, mode=mode)


class Operators:
    """The operators of a tensor. Each means what it does on NumPy's arrays, or raises."""

    __array_ufunc__ = None  # so that a NumPy number on the left defers to us

    __neg__, __abs__, __invert__ = _unary(Mode.NEG), _unary(Mode.ABS), _unary(Mode.BITWISE_NOT)
    __add__, __radd__ = _binary(Mode.ADD), _reflected(Mode.ADD)
    __sub__, __rsub__ = _binary(Mode.SUB), _reflected(Mode.SUB)
    __mul__, __rmul__ = _binary(Mode.MUL), _reflected(Mode.MUL)
    __truediv__, __rtruediv__ = _binary(Mode.DIV), _reflected(Mode.DIV)
    __rpow__ = _reflected(Mode.POW)
    __floordiv__, __rfloordiv__ = _binary(Mode.FLOOR_DIV), _reflected(Mode.FLOOR_DIV)
    __mod__, __rmod__ = _binary(Mode.REMAINDER), _reflected(Mode.REMAINDER)
    __and__, __rand__ = _binary(Mode.BITWISE_AND), _reflected(Mode.BITWISE_AND)
    __or__, __ror__ = _binary(Mode.BITWISE_OR), _reflected(Mode.BITWISE_OR)
    __xor__, __rxor__ = _binary(Mode.BITWISE_XOR), _reflected(Mode.BITWISE_XOR)
    __lshift__, __rlshift__ = _binary(Mode.SHIFT_LEFT), _reflected(Mode.SHIFT_LEFT)
    __rshift__, __rrshift__ = _binary(Mode.SHIFT_RIGHT), _reflected(Mode.SHIFT_RIGHT)
    __lt__, __le__ = _binary(Mode.CMP_LT), _binary(Mode.CMP_LE)
    __gt__, __ge__ = _binary(Mode.CMP_GT), _binary(Mode.CMP_GE)

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return self._compared(Mode.CMP_EQ, other)

    def __ne__(self, other: object) -> Any:
        return self._compared(Mode.CMP_NEQ, other)

    def __bool__(self) -> bool:
        raise TypeError(
            "a tensor has no truth value while it is declared. Write `(0 < X) & (X < 2)` for `0 < X < 2`; `&`, `|` and "
            "`~` for `and`, `or` and `not`; graph.binary_select for `if`; and `X is not None` to see whether it exists"
        )

    def __iter__(self) -> NoReturn:
        raise TypeError("a tensor cannot be iterated over; index it, as in X[0]")

    def __pow__(self, exponent: Self | float) -> Self:
        is_reciprocal = isinstance(exponent, Integral) and int(exponent) < 0  # a fraction, even for an integer base
        return self._apply("pointwise", self, float(exponent) if is_reciprocal else exponent, mode=Mode.POW)  # type: ignore[arg-type]

    def __matmul__(self, other: Self) -> Self:
        return self._apply("matmul", self, other)

    def _compared(self, mode: Mode, other: object) -> Any:
        if isinstance(other, Operators):
            return Comparison(self, other, mode)
        if isinstance(other, Real | np.generic | Size) or hasattr(
            other, "__dlpack__"
        ):  # an array is then refused by name
            return self._apply("pointwise", self, other, mode=mode)
        return NotImplemented

    def _apply(self, kind: str, *operands: Any, **settings: object) -> Self:
        raise NotImplementedError


class Comparison(Operators):
    """`==` or `!=` of two tensors.

    Lists and dicts ask for its truth, which is whether the two are one tensor. Any other use makes it a node.
    """

    def __init__(self, a: Operators, b: Operators, mode: Mode) -> None:
        self._operands, self._mode = (a, b), mode

    def __bool__(self) -> bool:
        a, b = (each.tensor if isinstance(each, Comparison) else each for each in self._operands)
        return (a is b) == (self._mode is Mode.CMP_EQ)

    def __hash__(self) -> int:
        return hash(self.tensor)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.tensor, name)

    def __getitem__(self, key: Any) -> Any:
        return self.tensor[key]

    @cached_property
    def tensor(self) -> Any:
        return self._operands[0]._apply("pointwise", *self._operands, mode=self._mode)

    def _apply(self, kind: str, *operands: Any, **settings: object) -> Any:
        return self.tensor._apply(kind, *operands, **settings)


def check_operator(mode: Mode | None, node: Node) -> None:
    """Refuses the operands on which a pointwise mode does not mean what its operator says."""
    if mode is Mode.DIV and node.compute not in FLOATING:
        raise FrontendError("`/` would round these integers; write one as a float, or use `//` or graph.div to round")
