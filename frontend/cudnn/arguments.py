"""Reads arguments as cuDNN's bindings do, in the orders and under the keywords of both 1.23 and 1.35."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import EnumMeta
from functools import wraps
from inspect import Parameter, Signature
from types import NoneType, UnionType
from typing import Any, SupportsFloat, SupportsIndex, SupportsInt, Union, cast, get_args, get_origin

from .errors import F


def integer(given: Any) -> int:
    """Takes whatever converts itself to an integer, such as a tracer's proxy for a size, but no float."""
    if type(given) is int:
        return given
    if isinstance(given, float) or not isinstance(given, SupportsIndex | SupportsInt):
        raise TypeError(f"expected an integer, not {given!r}")
    return int(given)


def integers(given: Iterable[Any]) -> tuple[int, ...]:
    return tuple(map(integer, given))


def is_array(given: object) -> bool:
    return hasattr(given, "__dlpack__")


class Operand:
    """The base of `tensor`. Where an operation takes one, it also takes an array or a number."""


def converted(given: Any, kind: Any) -> Any:
    """An argument as the type that its parameter is annotated with. Raises TypeError if it is no such thing."""
    origin = get_origin(kind) or kind
    if origin in (Union, UnionType):
        for member in get_args(kind):
            with suppress(TypeError):
                return converted(given, member)
    elif kind is Any:
        return given
    elif kind is int:
        return integer(given)
    elif kind is float:
        if isinstance(given, SupportsFloat):
            return float(given)
    elif kind is bool:
        if isinstance(given, SupportsInt):
            return bool(given)
    elif origin is Sequence:
        if isinstance(given, Iterable) and not isinstance(given, str):
            return [converted(item, get_args(kind)[0]) for item in given]
    elif isinstance(given, origin):
        return given
    elif issubclass(origin, Operand) and (is_array(given) or isinstance(given, int | float)):
        return given
    raise TypeError(f"expected {_described(kind)}, not {type(given).__name__}")


def _described(kind: Any) -> str:
    if get_origin(kind) in (Union, UnionType):
        return " or ".join(_described(member) for member in get_args(kind) if member is not NoneType)
    if get_origin(kind) is Sequence:
        return f"a list of {_described(get_args(kind)[0])}"
    is_cudnns = isinstance(kind, type) and issubclass(kind, Operand) or isinstance(kind, EnumMeta)
    return f"{'cudnn.' * is_cudnns}{kind.__name__}"


def bound(
    signature: Signature, orders: Sequence[Sequence[str]], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """A call's converted arguments by name, in the first order that they fit. None stands for a default."""
    errors = []
    for order in orders:
        try:
            return _bound(signature, order, arguments, keywords)
        except TypeError as error:
            errors.append(error)
    raise errors[0]


def _bound(
    signature: Signature, order: Sequence[str], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    if len(arguments) > len(order):
        raise TypeError("too many positional arguments")
    given, found = dict(zip(order, arguments, strict=False)), {}
    if repeated := given.keys() & keywords.keys():
        raise TypeError(f"multiple values for argument {min(repeated)!r}")
    for name, value in signature.bind(**given, **keywords).arguments.items():
        parameter = signature.parameters[name]
        try:
            if value is not None or parameter.default is Parameter.empty:
                found[name] = converted(value, parameter.annotation)
        except TypeError as error:
            raise TypeError(f"argument {name!r}: {error}") from None
    return found


def renamed(**names: str) -> Callable[[F], F]:
    """Also takes the keywords of 1.23, each given here with its name in 1.35."""

    def decorate(function: F) -> F:
        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            for old, new in names.items():
                if old in keywords and new not in keywords:
                    keywords[new] = keywords.pop(old)
            return function(*arguments, **keywords)

        return cast(F, call)

    return decorate
