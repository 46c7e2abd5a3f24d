"""Our errors, as the exceptions that cuDNN raises."""

import threading
from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any, NoReturn, TypeVar, cast

from frontend.errors import FrontendError, error_code_t

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)


class cudnnGraphNotSupportedError(Exception):
    """The graph is valid, but cannot run as asked."""


_TYPES: dict[error_code_t, type[Exception]] = {
    error_code_t.GRAPH_NOT_SUPPORTED: cudnnGraphNotSupportedError,
    error_code_t.ATTRIBUTE_NOT_SET: ValueError,
    error_code_t.SHAPE_DEDUCTION_FAILED: ValueError,
    error_code_t.INVALID_TENSOR_NAME: ValueError,
    error_code_t.INVALID_VARIANT_PACK: ValueError,
}
_last = threading.local()


def get_last_error_string() -> str:
    return str(getattr(_last, "message", ""))


def translated(function: F) -> F:
    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except FrontendError as error:
            _last.message = str(error)
            raise _TYPES.get(error.code, RuntimeError)(str(error)) from error

    return cast(F, call)


def with_translated_errors(kind: C) -> C:
    for name, member in list(vars(kind).items()):
        if isinstance(member, FunctionType) and (name == "__init__" or not name.startswith("_")):
            setattr(kind, name, translated(member))
    return kind


def unsupported(name: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise cudnnGraphNotSupportedError(f"{name} is not supported")

    vars(refuse)["is_refusal"] = True
    return refuse
