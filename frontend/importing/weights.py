"""Converts, unpacks and hashes each of a model's weights once, however many plans read it."""

from collections.abc import Callable, Hashable, Iterable

import numpy as np

from frontend.enums import DataType_t
from frontend.ir.constants import interned
from frontend.ir.dtypes import Array, cast


class Weights:
    def __init__(self, attributes: Iterable[object]) -> None:
        """The arrays among the operations' attributes must never change."""
        owners = (_owner(each) for each in attributes if isinstance(each, np.ndarray))
        self._owners = {id(owner): owner for owner in owners}  # holding them keeps their addresses unique
        self._derived: dict[Hashable, Array] = {}

    def converted(self, array: Array, held: DataType_t) -> Array:
        return self.derived(held, lambda: cast(array, held), array)

    def derived(self, label: Hashable, compute: Callable[[], Array], *read: Array) -> Array:
        """Remembers only what follows from weights and their views, as other constants may differ for each shape."""
        if not any(array.ndim for array in read) or any(id(_owner(array)) not in self._owners for array in read):
            return compute()
        key = label, *((array.ctypes.data, array.shape, array.strides, array.dtype) for array in read)
        if key not in self._derived:
            result = self._derived[key] = interned(compute())
            self._owners[id(_owner(result))] = _owner(result)
        return self._derived[key]


def _owner(array: Array) -> Array:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array
