"""`X[key]`, with NumPy's meaning, as slices, reshapes and gathers."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import FrontendError, bad_shape
from frontend.ir.sizes import Size, is_fixed

from .operators import Operators

_ALL = slice(None)
_NO_MASKS = "a mask cannot be an index, as the result's shape would depend on data; use graph.binary_select"


def subscripted(x: Any, given: Sequence[Any]) -> Any:
    keys = list(map(_checked, given))
    if all(key is ... or (isinstance(key, slice) and not _is_reversed(key)) for key in keys):
        return x._apply("slice", x, slices=keys)  # which needs no shape yet
    keys = _without_ellipsis(keys, x.shape)
    by_axis = [key for key in keys if key is not None]
    for axis, (key, size) in enumerate(zip(by_axis, x.shape, strict=True)):
        if isinstance(key, int | np.ndarray) and is_fixed(size):
            if (outside := np.extract((key < -size) | (key >= size), key)).size:
                raise bad_shape(f"index {outside[0]} is outside axis {axis} of {x.name!r}, which is {x.shape}")

    # Beside an index tensor, NumPy takes an integer for one too. That decides where their axes go.
    has_tensors = any(isinstance(key, Operators | np.ndarray) for key in keys)
    x = _sliced(x, [key if isinstance(key, slice) else _ALL if has_tensors else _one(key) for key in by_axis])
    axes = iter(range(len(by_axis)))
    sources = [None if key is None else next(axes) for key in keys]
    if not has_tensors:
        sources = [axis for axis, key in zip(sources, keys, strict=True) if key is None or isinstance(key, slice)]
    if sources != list(range(len(by_axis))):
        x = x._apply("reshape", x, axes=sources or [None])
    if not has_tensors:
        return x
    indices = {n: _as_tensor(x, key) for n, key in enumerate(keys) if key is not None and not isinstance(key, slice)}
    if len(indices) == 1:
        return x._apply("gather", x, *indices.values(), axis=min(indices))
    return x._apply("index", x, *indices.values(), axes=list(indices))


def _checked(key: Any) -> Any:
    """An index in one of the forms that `subscripted` knows. A list becomes an array."""
    if isinstance(key, slice):
        bounds = [each for each in (key.start, key.stop) if each is not None and not isinstance(each, Size)]
        if not all(map(_is_integer, bounds)) or not (key.step is None or (_is_integer(key.step) and key.step)):
            raise FrontendError("a slice's bounds are integers or named sizes, and its step is an integer other than 0")
        return key
    if key is None or key is ... or isinstance(key, Size):
        return key
    if isinstance(key, Operators):
        if key.get_data_type() is DataType_t.BOOLEAN:  # type: ignore[attr-defined]
            raise FrontendError(_NO_MASKS)
        return key
    if _is_integer(key):
        return int(key)
    if isinstance(key, bool | list | tuple | range | np.ndarray | np.bool_):
        numbers = np.array(key, object)
        if all(_is_integer(each) and abs(int(each)) < 2**63 for each in numbers.flat):
            return numbers.astype(np.int64) if numbers.ndim else int(numbers.item())
        if all(isinstance(each, bool | np.bool_) for each in numbers.flat):
            raise FrontendError(_NO_MASKS)
    raise FrontendError(
        f"an index is an integer, a slice, ..., None, or a tensor, list or NumPy array of integers, "
        f"not this {type(key).__name__}"
    )


def _is_integer(given: object) -> bool:
    return isinstance(given, Integral) and not isinstance(given, bool)


def _is_reversed(key: slice) -> bool:
    return bool(key.step and key.step < 0)


def _without_ellipsis(keys: list[Any], shape: tuple[int, ...]) -> list[Any]:
    gaps = [place for place, key in enumerate(keys) if key is ...]
    count = sum(key is not None and key is not ... for key in keys)
    if len(gaps) > 1:
        raise FrontendError("an index can have only one `...`")
    if count > len(shape):
        raise bad_shape(f"there are {count} indices for the {len(shape)} axes of {shape}")
    gap = gaps[0] if gaps else len(keys)
    return [*keys[:gap], *[_ALL] * (len(shape) - count), *keys[gap + 1 :]]


def _one(index: int) -> slice:
    return slice(index, None if is_fixed(index) and index == -1 else index + 1)


def _sliced(x: Any, slices: list[slice]) -> Any:
    for axis, key in enumerate(slices):
        if _is_reversed(key):  # element i of an axis is element -1 - i, or ~i, of that axis reversed
            positions = x._apply("pointwise", x, mode=Mode.GEN_INDEX, axis=axis, compute_data_type=DataType_t.INT32)
            x = x._apply("gather_elements", x, ~positions, axis=axis)
            start, stop = (None if bound is None else -1 - bound for bound in (key.start, key.stop))
            slices[axis] = slice(start, stop, None if key.step == -1 else -key.step)
    return x if all(key == _ALL for key in slices) else x._apply("slice", x, slices=slices)


def _as_tensor(x: Any, key: Any) -> Any:
    return x._declaration.add_constant(key) if isinstance(key, np.ndarray) else key
