"""Quantizing and dequantizing, with a scale for a tensor, a row or a block."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import Field

from frontend.declaration.attributes import Flag, Integer, NodeAttributes, Ports, Positive, Same, checked_axis
from frontend.declaration.backward import Backward, Gradients, gradient_of, no_gradient
from frontend.declaration.data_type import DataType, DataTypeLike
from frontend.declaration.kinds import register
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import FrontendError, bad_shape, not_set
from frontend.ir import Operation, layout
from frontend.ir.dtypes import CODE_RANGES, FLOATING, FOUR_BIT
from frontend.ir.layout import Dims, ceil_div
from frontend.ir.sizes import is_multiple

from .composite import Composite, Term, concatenated
from .monoid import Monoid


@dataclass(frozen=True)
class Blocks:
    """A tensor's axes, each split into blocks that share a scale. The last block of an axis may be short."""

    dims: Dims
    counts: Dims  # of blocks
    sizes: Dims  # of a block

    @staticmethod
    def of_size(dims: Dims, sizes: Sequence[int | None]) -> "Blocks":
        """None stands for a whole axis."""
        counts = tuple(1 if size is None else ceil_div(dim, size) for dim, size in zip(dims, sizes, strict=True))
        whole = (
            dim if size is None or count == 1 else size for dim, size, count in zip(dims, sizes, counts, strict=True)
        )
        return Blocks(dims, counts, tuple(whole))

    @property
    def padded(self) -> Dims:
        return tuple(count * size for count, size in zip(self.counts, self.sizes, strict=True))

    @property
    def split_dims(self) -> Dims:
        return self._interleaved(self.counts, self.sizes)

    @property
    def inner_axes(self) -> list[int]:
        """Those of a split tensor that run within a block."""
        marks = self._interleaved((0,) * len(self.dims), (1,) * len(self.dims))
        return [axis for axis, mark in enumerate(marks) if mark]

    def split(self, x: Term) -> Term:
        """Pads short blocks with zeros."""
        for axis, (dim, padded) in enumerate(zip(self.dims, self.padded, strict=True)):
            if dim != padded:
                zeros = x.lift(0).broadcast(layout.resized(x.dims, axis, padded - dim))
                x = concatenated([x, zeros.rounded(x.value.dtype)], axis)
        return x.reshaped(self.split_dims)

    def spread(self, scale: Term) -> Term:
        """A number for each block, in a shape that broadcasts to a split tensor."""
        ones = (1,) * len(self.dims)
        return scale.reshaped(self._interleaved((*ones[len(scale.dims) :], *scale.dims), ones))

    def joined(self, x: Term) -> Term:
        x = x.reshaped(self.padded)
        for axis, dim in enumerate(self.dims):
            x = x.part(0, dim, axis)
        return x

    def _interleaved(self, outer: Dims, inner: Dims) -> Dims:
        """An axis stays single if it is one block, or has a block for each element."""
        axes = zip(outer, inner, self.counts, self.sizes, strict=True)
        return tuple(n for a, b, count, size in axes for n in ((b,) if count == 1 else (a,) if size == 1 else (a, b)))


class _Blocked(NodeAttributes):
    block_size: Annotated[tuple[Positive, ...], Field(min_length=1)] | None = None
    axis: Integer = -1

    def set_block_size(self: Same, size: int | Sequence[int]) -> Same:
        """Sets how many neighbours share a scale: along one axis, or along each of several that end with it."""
        return self._set(block_size=size if isinstance(size, Sequence) else (size,))

    def set_axis(self: Same, axis: int) -> Same:
        """Sets the axis along which a block runs. The default is the last."""
        return self._set(axis=axis)

    def _blocks(self, dims: Dims) -> Blocks:
        sizes, end = self.block_size or (None,), checked_axis(self.axis, dims) + 1
        if len(sizes) > end:
            raise bad_shape(f"a block of {sizes} has more axes than {dims} has up to axis {self.axis}")
        return Blocks.of_size(dims, (*(1,) * (end - len(sizes)), *sizes, *(1,) * (len(dims) - end)))


class Block_scale_quantize_attributes(_Blocked):
    """Without a block size, a whole row shares a scale. Scales are FLOAT by default."""

    data_type: DataType = DataType_t.NOT_SET
    scale_data_type: DataType = DataType_t.FLOAT
    has_zero_point: Flag = False

    def set_data_type(self, data_type: DataTypeLike) -> Self:
        """Sets the type of the codes: an integer or a float of 8 or 4 bits."""
        return self._set(data_type=data_type)

    def set_scale_data_type(self, data_type: DataTypeLike) -> Self:
        """Sets the type of the scales: FP8_E8M0 for MXFP8 and MXFP4, and FP8_E4M3 for NVFP4."""
        return self._set(scale_data_type=data_type)

    def set_has_zero_point(self, has_zero_point: bool) -> Self:
        """Maps each block's range to that of an integer type, and gives the code that stands for 0."""
        return self._set(has_zero_point=has_zero_point)

    def _ports(self) -> Ports:
        return Ports((), ("Y", "SCALE", "ZERO_POINT")[: 2 + self.has_zero_point])

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        if self.data_type is DataType_t.NOT_SET:
            raise not_set("the codes have no type; call set_data_type on the attributes")
        if self.data_type not in CODE_RANGES:
            raise FrontendError(f"codes are {', '.join(each.name for each in CODE_RANGES)}, not {self.data_type.name}")
        if self.scale_data_type not in FLOATING:
            raise FrontendError(f"scales are floats of 8 bits or more, not {self.scale_data_type.name}")
        if self.has_zero_point and FOUR_BIT.get(self.data_type, self.data_type) in FLOATING:
            raise FrontendError(f"only integer codes have a zero point, and these are {self.data_type.name}")
        return Composite.of("block_scale_quantize", self._formula, inputs)

    def _formula(self, x: Term) -> list[Term]:
        blocks, (least, greatest) = self._blocks(x.dims), CODE_RANGES[self.data_type]
        x, axes = blocks.split(x), blocks.inner_axes
        if self.has_zero_point:
            low = x.reduce(Monoid.MIN, axes).map(Mode.MIN, 0)
            scale = (x.reduce(Monoid.MAX, axes).map(Mode.MAX, 0) - low) / (greatest - least)
        else:
            scale = x.map(Mode.ABS).reduce(Monoid.MAX, axes) / greatest
        scale = scale.rounded(self.scale_data_type)
        divisor = scale.where(scale.map(Mode.CMP_NEQ, 0), 1)  # Such a block's codes do not matter, but must be numbers.
        codes, zeros = x / divisor, []
        if self.has_zero_point:
            zero = (low.lift(least) - low / divisor).map(Mode.ROUND).map(Mode.MIN, greatest)
            codes, zeros = codes.map(Mode.ROUND) + zero, [zero.as_output(2)]
        return [blocks.joined(codes.as_output(0)), *(each.reshaped(blocks.counts) for each in (scale, *zeros))]


@dataclass(frozen=True)
class Dequantize(Composite):
    block: Dims = ()  # its size along each axis of the codes


class Block_scale_dequantize_attributes(_Blocked):
    """Without a block size, each axis of the scales divides that of the codes into equal blocks."""

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        whole = Composite.of("block_scale_dequantize", self._formula, inputs)
        return Dequantize(whole.dims, whole.name, whole.formula, whole.shapes, block=self._blocks_of(*inputs).sizes)

    def _blocks_of(self, codes: Dims, *scales: Dims) -> Blocks:
        """Takes the dimensions of a node's inputs."""
        if any(len(dims) > len(codes) for dims in scales):
            raise bad_shape(f"the scales {' and '.join(map(str, scales))} have more axes than the codes {codes}")
        padded = [(1,) * (len(codes) - len(dims)) + dims for dims in scales]
        if self.block_size:
            blocks = self._blocks(codes)
        else:
            counts = tuple(next((n for n in each if n != 1), 1) for each in zip(*padded, strict=True))
            if not all(n == dim or (n and is_multiple(dim, n)) for dim, n in zip(codes, counts, strict=True)):
                raise bad_shape(f"scales of {counts} do not divide codes of {codes} evenly; call set_block_size")
            sizes = (1 if n == dim else dim // n for dim, n in zip(codes, counts, strict=True))
            blocks = Blocks(codes, counts, tuple(sizes))
        for given, dims in zip(scales, padded, strict=True):
            if any(own not in (1, count) for own, count in zip(dims, blocks.counts, strict=True)):
                raise bad_shape(f"codes of {codes} have {blocks.counts} blocks, to which {given} does not broadcast")
        return blocks

    def _formula(self, codes: Term, scale: Term, zero: Term | None = None) -> list[Term]:
        blocks = self._blocks_of(*(each.dims for each in (codes, scale, zero) if each))
        x = blocks.split(codes)
        return [blocks.joined(((x - blocks.spread(zero) if zero else x) * blocks.spread(scale)).as_output(0))]


@gradient_of("block_scale_dequantize")
def _gradient(node: Backward, dy: Tensor) -> Gradients:
    codes, scale, *zeros = node.inputs
    blocks: Blocks = node.attributes._blocks_of(*(each.shape for each in node.inputs))

    def block_sums(x: Tensor, like: Tensor) -> Tensor:
        for axis, (dim, padded) in enumerate(zip(blocks.dims, blocks.padded, strict=True)):
            if dim != padded:
                x = node.concatenate(
                    [x, node.full(layout.resized(x.shape, axis, padded - dim), 0.0, node.arithmetic)], axis
                )
        x = x.reshape(blocks.split_dims)
        return (x.sum(blocks.inner_axes, keepdims=True) if blocks.inner_axes else x).reshape(blocks.counts)

    def wide(x: Tensor) -> Tensor:
        return x.set_data_type(node.arithmetic)

    yield codes, (scaled := wide(node.add("block_scale_dequantize", dy, scale)))
    ones = node.full(scale.shape, 1.0, node.arithmetic)
    yield scale, block_sums(wide(dy * wide(node.add("block_scale_dequantize", codes, ones, *zeros))), scale)
    for zero in zeros:
        yield zero, -block_sums(scaled, zero)


no_gradient("block_scale_quantize", reason="it rounds, so its codes do not follow a small change of the input")
register("block_scale_quantize", Block_scale_quantize_attributes, [1], "Y SCALE ZERO_POINT")
register("block_scale_dequantize", Block_scale_dequantize_attributes, [2, 3], "Y")
