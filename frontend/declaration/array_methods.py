"""The members that a tensor shares with NumPy's arrays. Each is short for one or a few builder methods."""

from abc import abstractmethod
from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from frontend.enums import ReductionMode_t
from frontend.errors import FrontendError, bad_shape
from frontend.ir.layout import Dims

from .attributes import distinct_axes
from .operators import Operators
from .subscripts import subscripted

Axis = int | Sequence[int] | None
Same = TypeVar("Same", bound="ArrayMethods")  # see attributes.Same


class ArrayMethods(Operators):
    """No tensor has rank 0: where NumPy would give a scalar, these give the shape (1,)."""

    @property
    @abstractmethod
    def shape(self) -> Dims: ...

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def T(self: Same) -> Same:
        """The tensor with its axes reversed."""
        return self.permute(*reversed(range(self.ndim)))

    @property
    def mT(self: Same) -> Same:
        """The tensor with its last two axes swapped."""
        if self.ndim < 2:
            raise bad_shape(f"mT swaps the last two axes, but the tensor is {self.shape}")
        return self.permute(*range(self.ndim - 2), -1, -2)

    def __getitem__(self: Same, key: Any) -> Same:
        return subscripted(self, key if isinstance(key, tuple) else (key,))  # type: ignore[no-any-return]

    def permute(self: Same, *axes: int | Sequence[int]) -> Same:
        """Short for `graph.transpose`: axis i of the result is axis `axes[i]` of this tensor."""
        return self._apply("transpose", self, permutation=_unpacked(axes))

    def reshape(self: Same, *shape: int | Sequence[int]) -> Same:
        """Short for `graph.reshape`. It takes the sizes, or a list of them. One may be -1."""
        return self._apply("reshape", self, dim=_unpacked(shape))

    def sum(self: Same, axis: Axis = None, *, keepdims: bool = False) -> Same:
        """The sum over an axis, over several, or by default over all."""
        return self._reduced(ReductionMode_t.ADD, axis, keepdims)

    def mean(self: Same, axis: Axis = None, *, keepdims: bool = False) -> Same:
        """The mean over an axis, over several, or by default over all."""
        return self._reduced(ReductionMode_t.AVG, axis, keepdims)

    def max(self: Same, axis: Axis = None, *, keepdims: bool = False) -> Same:
        """The greatest element along an axis, along several, or by default of all."""
        return self._reduced(ReductionMode_t.MAX, axis, keepdims)

    def min(self: Same, axis: Axis = None, *, keepdims: bool = False) -> Same:
        """The least element along an axis, along several, or by default of all."""
        return self._reduced(ReductionMode_t.MIN, axis, keepdims)

    def _reduced(self: Same, mode: ReductionMode_t, axis: Any, keepdims: bool) -> Same:
        given = range(self.ndim) if axis is None else axis if isinstance(axis, tuple | list | range) else [axis]
        if not all(isinstance(each, Integral) and not isinstance(each, bool) for each in given):
            raise FrontendError(f"a reduction takes an axis, a list of axes or None, not {type(axis).__name__}")
        if not (axes := distinct_axes(tuple(given), self.shape)):
            return self[...]
        y = self._apply("reduction", self, mode=mode, axes=axes)
        kept = [each for each in range(self.ndim) if each not in axes]
        return y if keepdims or self.ndim == 1 else y._apply("reshape", y, axes=kept or [None])


def _unpacked(arguments: tuple[Any, ...]) -> Any:
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence | np.ndarray) else arguments
