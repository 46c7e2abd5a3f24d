"""The ways to name a type: by `DataType_t`, or as NumPy, CuPy, JAX or PyTorch does."""

from contextlib import suppress
from typing import Annotated, Any, Protocol

import numpy as np
from pydantic import BeforeValidator

from frontend.enums import DataType_t
from frontend.errors import FrontendError
from frontend.ir.dtypes import FOUR_BIT_NAMES, TYPES, from_library


class _TorchType(Protocol):
    """What tells a `torch.dtype` apart, without importing it."""

    @property
    def is_floating_point(self) -> bool: ...


DataTypeLike = DataType_t | np.dtype[Any] | type | _TorchType
_HINT = f"A type is a DataType_t, or NumPy's or PyTorch's {', '.join(info.name for info in TYPES.values())}"


def _converted(given: object) -> DataType_t:
    with suppress(ValueError):
        return DataType_t(given)
    with suppress(FrontendError, TypeError, ValueError):
        dtype = np.dtype(given) if isinstance(given, type) else given
        return FOUR_BIT_NAMES.get(str(dtype)) or from_library(dtype)
    raise ValueError(_HINT)


def data_type_of(given: DataTypeLike) -> DataType_t:
    try:
        return _converted(given)
    except ValueError:
        raise FrontendError(f"the type cannot be {given!r}. {_HINT}") from None


DataType = Annotated[DataType_t, BeforeValidator(_converted)]  # as a field of attributes
