"""Convolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Self

import numpy as np

from ..dtypes import Array
from ..enums import ConvolutionMode_t
from ..errors import bad_shape
from ..ir import Operation
from ..layout import Dims
from .matmul import Product
from .window import Axis, WindowAttributes, taps


class Conv_attributes(WindowAttributes):
    """Stride and dilation default to 1, padding to 0. The number of groups follows from the shapes."""

    convolution_mode: ConvolutionMode_t = ConvolutionMode_t.CROSS_CORRELATION

    def set_padding(self, padding: Sequence[int]) -> Self:
        return self._set(pre_padding=padding, post_padding=padding)

    def set_convolution_mode(self, mode: ConvolutionMode_t) -> Self:
        return self._set(convolution_mode=mode)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        x, w = inputs
        if len(x) != len(w):
            raise bad_shape(f"the input {x} and the filter {w} differ in rank")
        axes = self._axes(x, w[2:], default_stride=(1,) * len(w[2:]))
        groups, extra = divmod(x[1], w[1])
        if extra:
            raise bad_shape(
                f"the input {x} has {x[1]} channels and the filter {w} has {w[1]}; "
                "the input's must be the filter's times the number of groups"
            )
        if w[0] % groups:
            raise bad_shape(
                f"the input's {x[1]} channels and the filter's {w[1]} make {groups} groups, "
                f"which cannot share {w[0]} filters equally"
            )
        dims = (x[0], w[0], *(axis.positions for axis in axes))
        return Conv(dims, axes, groups, flipped=self.convolution_mode is ConvolutionMode_t.CONVOLUTION)


@dataclass(frozen=True)
class Conv(Product):
    axes: tuple[Axis, ...]
    groups: int
    flipped: bool

    label = "conv_fprop"

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        x, w = inputs
        if self.flipped:
            w = np.flip(w, range(2, w.ndim))  # type: ignore[call-overload]
        batch, filters, pixels = self.dims[0], self.dims[1] // self.groups, prod(self.dims[2:])
        y = np.zeros((batch, self.groups, filters, pixels), x.dtype)
        for cell, seen in taps(x, self.axes, fill=0):
            weights = np.ascontiguousarray(w[(..., *cell)]).reshape(self.groups, filters, -1)
            y += weights @ np.ascontiguousarray(seen).reshape(batch, self.groups, -1, pixels)
        return [y.reshape(self.dims)]
