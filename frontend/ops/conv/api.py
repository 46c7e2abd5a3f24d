"""The attributes and shape rules of the three convolutions. `primitive.py` has their meaning."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from frontend.declaration.attributes import Offsets, Positive
from frontend.declaration.backward import Backward, Gradients, gradient_of
from frontend.declaration.kinds import register
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import ConvolutionMode_t
from frontend.errors import bad_shape, not_set
from frontend.ir import Operation
from frontend.ir.layout import Dims
from frontend.ops.window import Axis, WindowAttributes

from .primitive import Dgrad, Fprop, Geometry, Wgrad


class Conv_attributes(WindowAttributes):
    """Stride and dilation default to 1, padding to 0. The number of groups follows from the shapes where it can."""

    convolution_mode: ConvolutionMode_t = ConvolutionMode_t.CROSS_CORRELATION
    output_padding: Offsets | None = None
    group_count: Positive | None = None

    def set_padding(self, padding: Sequence[int]) -> Self:
        """Sets the zeros on both sides of each spatial axis."""
        return self._set(pre_padding=padding, post_padding=padding)

    def set_convolution_mode(self, mode: ConvolutionMode_t) -> Self:
        """CONVOLUTION flips the filter. The default, CROSS_CORRELATION, does not."""
        return self._set(convolution_mode=mode)

    def set_output_padding(self, padding: Sequence[int]) -> Self:
        """Enlarges the size that conv_dgrad infers for its result, as in a transposed convolution."""
        return self._set(output_padding=padding)

    def set_group_count(self, count: int) -> Self:
        """Sets the number of groups, where a gradient's shape must be inferred from it."""
        return self._set(group_count=count)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        geometry = self._geometry(*inputs)
        return Fprop(geometry.y, geometry)

    def _dgrad(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        dy, w = inputs
        geometry = self._geometry(output or self._transposed_dims(dy, w), w, dy)
        return Dgrad(geometry.x, geometry)

    def _wgrad(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        dy, x = inputs
        geometry = self._geometry(x, output or self._filter_dims(dy, x), dy)
        return Wgrad(geometry.w, geometry)

    def _follow_dgrad(self, before: Sequence[Dims], declared: Dims, inputs: Sequence[Dims]) -> Dims:
        """A dgrad's result at new shapes: it keeps its groups, and its excess over the inferred image size."""
        if not declared:
            return ()
        old, new = (self._transposed_sizes(*each) for each in (before, inputs))
        (dy, w), groups = inputs, declared[1] // before[1][1]
        return (dy[0], groups * w[1], *(n + size - o for n, o, size in zip(new, old, declared[2:], strict=True)))

    def _follow_wgrad(self, before: Sequence[Dims], declared: Dims, inputs: Sequence[Dims]) -> Dims:
        """A wgrad's result at new shapes: it keeps its filter size, and also its channels if it is grouped."""
        dy, x = inputs
        return declared and (dy[1], x[1] if declared[1] == before[1][1] else declared[1], *declared[2:])

    def _transposed_sizes(self, dy: Dims, w: Dims) -> list[int]:
        return [(a.size - 1) * a.stride + a.reach - a.pre - a.post for a in self._filter_axes(dy, w)]

    def _geometry(self, x: Dims, w: Dims, dy: Dims | None = None) -> Geometry:
        axes = self._filter_axes(x, w)
        if 0 in w:
            raise bad_shape(f"the filter is {w}, but may not be empty")
        groups, extra = divmod(x[1], w[1])
        if extra or self.group_count not in (None, groups):
            raise bad_shape(
                f"the input {x} has {x[1]} channels and the filter {w} has {w[1]}; the input's must be the filter's "
                f"times the number of groups{f', {self.group_count}' if self.group_count else ''}"
            )
        if w[0] % groups:
            raise bad_shape(
                f"the input's {x[1]} channels and the filter's {w[1]} make {groups} groups, "
                f"which cannot share {w[0]} filters equally"
            )
        flipped = self.convolution_mode is ConvolutionMode_t.CONVOLUTION
        geometry = Geometry(x[0], groups, w[1], w[0] // groups, self._checked(axes), flipped)
        if dy not in (None, geometry.y):
            raise bad_shape(f"the gradient is {dy}, but convolving {x} with the filter {w} gives {geometry.y}")
        return geometry

    def _filter_axes(self, x: Dims, w: Dims) -> tuple[Axis, ...]:
        if len(x) != len(w):
            raise bad_shape(f"{x} and {w} differ in rank")
        return self._axes(x, w[2:], default_stride=(1,) * len(w[2:]))

    def _transposed_dims(self, dy: Dims, w: Dims) -> Dims:
        axes = self._filter_axes(dy, w)
        extras = self.output_padding or (0,) * len(axes)
        if len(extras) != len(axes) or any(extra >= axis.stride for extra, axis in zip(extras, axes, strict=True)):
            strides = tuple(axis.stride for axis in axes)
            raise bad_shape(f"output_padding is {extras}, but must be less than the stride {strides} along each axis")
        sizes = [size + extra for size, extra in zip(self._transposed_sizes(dy, w), extras, strict=True)]
        if any(size < 1 for size in sizes):
            raise bad_shape(f"the padding leaves nothing of the result, whose image would be {tuple(sizes)}")
        return (dy[0], w[1] * (self.group_count or 1), *sizes)

    def _filter_dims(self, dy: Dims, x: Dims) -> Dims:
        windows = []
        for axis in self._filter_axes(x, dy):
            positions, room = axis.window, axis.padded - (axis.window - 1) * axis.stride
            largest = max(1, (room - 1) // axis.dilation + 1)
            if largest > 1 and replace(axis, window=largest - 1).positions == positions:
                raise not_set("filters of several sizes fit these shapes; call set_dim on the result")
            windows.append(largest)
        return (dy[1], max(1, x[1] // (self.group_count or 1)), *windows)


@gradient_of("conv_fprop")
def _fprop_gradient(node: Backward, dy: Tensor) -> Gradients:
    x, w = node.inputs
    yield x, node.add("conv_dgrad", dy, w).set_dim(x.shape)
    yield w, node.add("conv_wgrad", dy, x).set_dim(w.shape)


@gradient_of("conv_dgrad")
def _dgrad_gradient(node: Backward, ddx: Tensor) -> Gradients:
    dy, w = node.inputs
    yield dy, node.add("conv_fprop", ddx, w)
    yield w, node.add("conv_wgrad", dy, ddx).set_dim(w.shape)


@gradient_of("conv_wgrad")
def _wgrad_gradient(node: Backward, ddw: Tensor) -> Gradients:
    dy, x = node.inputs
    yield dy, node.add("conv_fprop", x, ddw)
    yield x, node.add("conv_dgrad", dy, ddw).set_dim(x.shape)


register("conv_fprop", Conv_attributes, [2], "Y")
register("conv_dgrad", Conv_attributes, [2], "DX", "_dgrad", Conv_attributes._follow_dgrad)
register("conv_wgrad", Conv_attributes, [2], "DW", "_wgrad", Conv_attributes._follow_wgrad)
