"""Pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Self

import numpy as np

from ..attributes import Flag, Sizes
from ..dtypes import FLOATING, Array, cast, from_library, promote, to_numpy
from ..enums import DataType_t, PaddingMode_t, ResampleMode_t
from ..errors import FrontendError, GraphNotSupportedError, not_set
from ..ir import Operation, Value
from ..layout import Dims
from ..loops import Nest, axis_loops
from .window import Axis, WindowAttributes, taps

_INDEX_TYPES = (DataType_t.INT8, DataType_t.UINT8, DataType_t.INT32, DataType_t.INT64)


class Resample_attributes(WindowAttributes):
    """The stride defaults to the window, dilation to 1 and padding to 0."""

    resampling_mode: ResampleMode_t = ResampleMode_t.NOT_SET
    padding_mode: PaddingMode_t = PaddingMode_t.NOT_SET
    window: Sizes | None = None
    ceil_mode: Flag = False
    generate_index: Flag = False

    def set_resampling_mode(self, mode: ResampleMode_t) -> Self:
        return self._set(resampling_mode=mode)

    def set_padding_mode(self, mode: PaddingMode_t) -> Self:
        return self._set(padding_mode=mode)

    def set_window(self, window: Sequence[int]) -> Self:
        return self._set(window=window)

    def set_ceil_mode(self, ceil_mode: bool) -> Self:
        return self._set(ceil_mode=ceil_mode)

    def set_generate_index(self, generate_index: bool) -> Self:
        """Asks max pooling for the position of each maximum inside its window."""
        return self._set(generate_index=generate_index)

    def set_is_inference(self, is_inference: bool) -> Self:
        return self._set(generate_index=not is_inference)

    def _has_index(self) -> bool:
        return self.generate_index and self.resampling_mode is ResampleMode_t.MAXPOOL

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        (x,), mode = inputs, self.resampling_mode
        if mode is ResampleMode_t.NOT_SET:
            raise not_set("there is no mode; call set_resampling_mode")
        if self.window is None:
            raise not_set("there is no window; call set_window")
        axes = self._checked(self._axes(x, self.window, default_stride=self.window, ceil_mode=self.ceil_mode))
        natural = PaddingMode_t.NEG_INF_PAD if mode is ResampleMode_t.MAXPOOL else PaddingMode_t.ZERO_PAD
        if self.padding_mode not in (PaddingMode_t.NOT_SET, natural) and any(a.pre or a.post for a in axes):
            raise GraphNotSupportedError(f"{mode.name} pads with {natural.name}, not {self.padding_mode.name}")
        return Pool((*x[:2], *(axis.positions for axis in axes)), axes, mode, self._has_index())


@dataclass(frozen=True)
class Pool(Operation):
    axes: tuple[Axis, ...]
    mode: ResampleMode_t
    has_index: bool

    wants_io_type = True

    @property
    def is_max(self) -> bool:
        return self.mode is ResampleMode_t.MAXPOOL

    @property
    def label(self) -> str:
        return "maxpool" if self.is_max else "avgpool"

    @property
    def nest(self) -> Nest:
        image, channel, *positions = free = axis_loops(self.dims, fixed=[1])
        cells = axis_loops([axis.window for axis in self.axes], "cell", fixed=range(len(self.axes)))
        seen = [
            p * a.stride + cell * a.dilation - a.pre for a, p, cell in zip(self.axes, positions, cells, strict=True)
        ]
        return Nest.of([[image, channel, *seen]], free, column=free, depth=cells)

    @property
    def keeps_type(self) -> bool:
        return self.is_max

    def compute_type(self, inputs: Sequence[DataType_t], requested: DataType_t | None) -> DataType_t:
        if self.is_max:
            return promote(inputs)  # a maximum is exact in its input's own type
        return requested if requested in FLOATING else promote([*inputs, DataType_t.FLOAT])

    def fixed_type(self, output: int) -> DataType_t | None:
        return DataType_t.INT32 if output == 1 else None

    def check_outputs(self, outputs: Sequence[Value]) -> None:
        cells = prod(axis.window for axis in self.axes)
        for index in outputs[1:]:
            if index.dtype not in _INDEX_TYPES or cells - 1 > np.iinfo(to_numpy(index.dtype)).max:
                raise FrontendError(
                    f"index {index.name!r} is {index.dtype.name}, which cannot number a window of {cells} cells; "
                    "use INT32"
                )

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        return self._maximum(*inputs) if self.is_max else [self._average(*inputs)]

    def _maximum(self, x: Array) -> list[Array]:
        lowest = cast(np.array(-np.inf), from_library(x.dtype))
        y = reduce(np.maximum, taps(x, self.axes, lowest))
        if not self.has_index:
            return [y]
        index = np.full(self.dims, -1, np.int32)
        real_cells = taps(np.ones((1, 1, *x.shape[2:]), bool), self.axes, False)
        for position, (seen, real) in enumerate(zip(taps(x, self.axes, lowest), real_cells, strict=True)):
            index[(index < 0) & real & ((seen == y) | (seen != seen))] = position
        return [y, index.clip(0)]

    def _average(self, x: Array) -> Array:
        total = np.zeros(self.dims, x.dtype)
        for seen in taps(x, self.axes, 0):
            total += seen
        counts = reduce(np.multiply.outer, map(self._counted_cells, self.axes))
        return np.asarray(total / counts.clip(1).astype(x.dtype))

    def _counted_cells(self, axis: Axis) -> Array:
        cells = np.add.outer(np.arange(axis.positions) * axis.stride, np.arange(axis.window) * axis.dilation)
        if self.mode is ResampleMode_t.AVGPOOL_INCLUDE_PADDING:
            return np.asarray((cells < axis.padded).sum(axis=1))
        return np.asarray(((cells >= axis.pre) & (cells < axis.pre + axis.size)).sum(axis=1))
