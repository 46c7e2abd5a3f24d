"""Pooling and resizing, forward and backward."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Self

import numpy as np

from frontend.declaration.attributes import Flag, Sizes
from frontend.declaration.backward import SECOND_ORDER, Backward, Gradients, gradient_of, no_gradient
from frontend.declaration.kinds import register
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t, PaddingMode_t, ResampleMode_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import FrontendError, bad_shape, not_set
from frontend.ir import Operation, Typing
from frontend.ir.layout import Dims, ceil_div
from frontend.ir.sizes import is_fixed, maximum
from frontend.ops.composite import Composite, Term
from frontend.ops.lookup import Entries, Formula, Recipe, Table, check_table, looked_up, transposed
from frontend.ops.pad import FILLS, padding_tables
from frontend.ops.window import Axis, WindowAttributes, spatial_rank

from .primitive import Pool, Unpool, check_index

_RESIZING = (ResampleMode_t.NEAREST, ResampleMode_t.BILINEAR)


class Resample_attributes(WindowAttributes):
    """In pooling the stride defaults to the window, dilation to 1 and padding to 0. Resizing takes only a size."""

    resampling_mode: ResampleMode_t = ResampleMode_t.NOT_SET
    padding_mode: PaddingMode_t = PaddingMode_t.NOT_SET
    window: Sizes | None = None
    ceil_mode: Flag = False
    generate_index: Flag = False
    size: Sizes | None = None
    align_corners: Flag = False

    def set_resampling_mode(self, mode: ResampleMode_t) -> Self:
        """Chooses a kind of pooling or of resizing."""
        return self._set(resampling_mode=mode)

    def set_padding_mode(self, mode: PaddingMode_t) -> Self:
        """Sets what the padding holds. The default is -inf for max pooling, and 0 for the averages."""
        return self._set(padding_mode=mode)

    def set_window(self, window: Sequence[int]) -> Self:
        """Sets the size of the pooling window along each spatial axis."""
        return self._set(window=window)

    def set_ceil_mode(self, ceil_mode: bool) -> Self:
        """Keeps a last window that reaches past the padding, unless it starts after the input's end."""
        return self._set(ceil_mode=ceil_mode)

    def set_generate_index(self, generate_index: bool) -> Self:
        """Asks max pooling for the position of each maximum inside its window."""
        return self._set(generate_index=generate_index)

    def set_is_inference(self, is_inference: bool) -> Self:
        """The opposite of `set_generate_index`."""
        return self._set(generate_index=not is_inference)

    def set_size(self, size: Sequence[int]) -> Self:
        """Sets the spatial dimensions that NEAREST and BILINEAR resize to. The output's `set_dim` does as well."""
        return self._set(size=size)

    def set_align_corners(self, align_corners: bool) -> Self:
        """Makes BILINEAR align the centres of the corner pixels, rather than their outer edges."""
        return self._set(align_corners=align_corners)

    def _has_index(self) -> bool:
        return self.generate_index and self.resampling_mode is ResampleMode_t.MAXPOOL

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        if self.resampling_mode in _RESIZING:
            tables = self._resizing(inputs[0], output)
            op = Composite.of(self.resampling_mode.name.lower(), lambda x: [looked_up(x, tables)], inputs)
            return replace(op, rules=Typing(int(self.resampling_mode is ResampleMode_t.NEAREST), wants_io_type=True))
        padding, pool = self._pooling(inputs[0])
        if not padding:
            return pool
        op = Composite.of(pool.label, lambda x: self._padded(x, padding).apply(pool, outputs=pool.output_count), inputs)
        return replace(op, rules=pool.typing, primitive=pool)

    def _follow(self, before: Sequence[Dims], declared: Dims, inputs: Sequence[Dims]) -> Dims:
        """The result's dimensions at new shapes: a resized image keeps its spatial size."""
        return (*inputs[0][:2], *declared[2:]) if declared and self.resampling_mode in _RESIZING else ()

    def _backward(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        op = Composite.of("resample_backward", self._gradient, inputs)
        return replace(op, rules=Typing(wants_io_type=True), like=1)

    def _gradient(self, dy: Term, x: Term, index: Term | None = None) -> list[Term]:
        if index and self.resampling_mode is not ResampleMode_t.MAXPOOL:
            raise FrontendError(f"only MAXPOOL takes an index, not {self.resampling_mode.name}")
        y = self._operation([x.dims], dy.dims).dims
        if dy.dims != y or (index and index.dims != y):
            raise bad_shape(f"resampling {x.dims} gives {y}, which the gradient and any index must match")
        if self.resampling_mode in _RESIZING:
            return [looked_up(dy, transposed(self._resizing(x.dims, y)))]
        padding, pool = self._pooling(x.dims)
        image = (*y[:2], *(axis.size for axis in pool.axes))
        if pool.is_max:
            index = index or self._padded(x, padding).apply(replace(pool, has_index=True), outputs=2)[1]
            if index.value.dtype is not DataType_t.NOT_SET:
                check_index(index.value, pool.axes)
            (dx,) = dy.apply(Unpool(image, pool.axes), index)
        elif pool.whole_axes:
            dx = (dy / prod(axis.window for axis in pool.axes)).broadcast(image)
        else:
            check_table(*(axis.positions * axis.window for axis in pool.axes))
            shares = [_shares(pool, axis) for axis in pool.axes]
            dx = looked_up(dy, transposed(dict(enumerate(shares, 2))))
        return [looked_up(dx, transposed(padding))]

    def _padded(self, x: Term, padding: dict[int, Recipe]) -> Term:
        return looked_up(x, padding, FILLS.get(self.padding_mode, 0))

    def _pooling(self, x: Dims) -> tuple[dict[int, Recipe], Pool]:
        """The padding that the pooling kernels cannot supply themselves, and the pooling after it."""
        mode = self.resampling_mode
        if mode is ResampleMode_t.NOT_SET:
            raise not_set("there is no mode; call set_resampling_mode")
        if self.window is None:
            raise not_set("there is no window; call set_window")
        if self.size or self.align_corners:
            raise FrontendError(f"{mode.name} takes a window; a size and align_corners are for resizing")
        axes = self._checked(self._axes(x, self.window, default_stride=self.window, ceil_mode=self.ceil_mode))
        pool = Pool((*x[:2], *(axis.positions for axis in axes)), axes, mode, self._has_index())
        natural = PaddingMode_t.NEG_INF_PAD if pool.is_max else PaddingMode_t.ZERO_PAD
        if self.padding_mode in (PaddingMode_t.NOT_SET, natural) or mode is ResampleMode_t.AVGPOOL_EXCLUDE_PADDING:
            return {}, pool
        padding = padding_tables(x, {n: (a.pre, a.post) for n, a in enumerate(axes, 2)}, self.padding_mode)
        inner_mode = mode if pool.is_max else ResampleMode_t.AVGPOOL_EXCLUDE_PADDING
        return padding, replace(pool, axes=tuple(map(_with_padding_inside, axes)), mode=inner_mode)

    def _resizing(self, x: Dims, output: Dims | None) -> dict[int, Recipe]:
        rank, size, mode = spatial_rank(x), self.size or (output and output[2:]), self.resampling_mode
        if any((self.window, self.stride, self.dilation, self.pre_padding, self.post_padding, self.ceil_mode)):
            raise FrontendError(f"{mode.name} takes a size, and no window, stride, dilation, padding or ceil mode")
        if self.align_corners and mode is ResampleMode_t.NEAREST:
            raise FrontendError("only BILINEAR takes align_corners")
        if not size:
            raise not_set("there is no size; call set_size, or set_dim on the output")
        if len(size) != rank or 0 in size:
            raise bad_shape(f"the size {size} does not fit the {rank} spatial axes of {x}")
        check_table(*size, *x[2:])
        make = _nearest if mode is ResampleMode_t.NEAREST else partial(_linear, align_corners=self.align_corners)
        return {axis: make(x[axis], new) for axis, new in enumerate(size, 2) if new != x[axis]}


def _with_padding_inside(axis: Axis) -> Axis:
    """An axis whose padding counts as part of the image. Ceil mode's overhang past the padding stays outside."""
    overhang = (axis.positions - 1) * axis.stride + axis.reach - axis.padded
    return replace(axis, size=axis.padded, pre=0, post=max(0, overhang), ceil_mode=False)


def _shares(pool: Pool, axis: Axis) -> Recipe:
    """Average pooling along one axis, as a table of weights."""
    is_padded = pool.mode is ResampleMode_t.AVGPOOL_INCLUDE_PADDING
    counted = (0, axis.padded) if is_padded else (axis.pre, axis.pre + axis.size)

    def table() -> Table:
        return Table.of(axis.size, axis.cells(), 1 / pool.counted_cells(axis).clip(1)[:, None])

    def entries(rows: Term, cells: Term) -> Entries:
        # For each end of the counted pixels: how many of the window's cells lie before it.
        distances = ((rows * -axis.stride + end).map(Mode.MAX, 0) for end in counted)
        skipped, last = (
            ((each + (axis.dilation - 1)) / axis.dilation).map(Mode.MIN, axis.window) for each in distances
        )
        positions = rows * axis.stride + cells * axis.dilation - axis.pre
        return Entries(positions, rows.lift(1), (last - skipped).map(Mode.MAX, 1))

    def first_reader(pixels: Term) -> Term:
        return (pixels + (axis.pre - axis.reach + axis.stride)).map(Mode.MAX, 0) / axis.stride

    formula = Formula(entries, axis.window, first_reader, ceil_div(axis.reach, axis.stride))
    return Recipe(axis.size, axis.positions, table, formula)


def _nearest(old: int, new: int) -> Recipe:
    formula = Formula(
        lambda rows, _: Entries(rows * old / new),
        1,
        lambda pixels: (pixels * new + (old - 1)) / old,
        ceil_div(new, old),
    )
    return Recipe(old, new, lambda: Table.of(old, np.arange(new) * old // new), formula)


def _linear(old: int, new: int, align_corners: bool) -> Recipe:
    """The table of linear interpolation. Output r lies at (slope * r + offset) / whole, between two pixels."""
    slope, offset, whole = (old - 1, 0, maximum(1, new - 1)) if align_corners else (2 * old, old - new, 2 * new)

    def table() -> Table:
        left, share = np.divmod((np.arange(new) * slope + offset).clip(0, whole * (old - 1)), whole)
        return Table.of(old, np.stack([left, left + 1], 1), np.stack([whole - share, share], 1) / whole)

    def entries(rows: Term, taps: Term) -> Entries:
        place = (rows * slope + offset).map(Mode.MAX, 0).map(Mode.MIN, whole * (old - 1))
        pixels = place / whole + taps
        return Entries(pixels, (pixels * whole - place).map(Mode.ABS).map(Mode.NEG) + whole, whole)

    def first_reader(pixels: Term) -> Term:
        return (pixels * whole + (slope - whole - offset)).map(Mode.MAX, 0) / slope  # dividing by 0 gives 0

    return Recipe(old, new, table, Formula(entries, 2, first_reader, ceil_div(2 * whole, slope) if slope else new))


@gradient_of("resample")
def _resample_gradient(node: Backward, dy: Tensor | None, *_: Tensor | None) -> Gradients:
    (x,), index = node.inputs, []
    if node.attributes.resampling_mode is ResampleMode_t.MAXPOOL:
        cells = prod(node.attributes.window)
        dtype = DataType_t.UINT8 if is_fixed(cells) and cells <= 256 else DataType_t.INT32
        index = [node.saved("Index", dtype, generate_index=True)]
    if dy is not None:
        yield x, node.add("resample_backward", dy, x, *index)


register("resample", Resample_attributes, [1], "Y Index", follow=Resample_attributes._follow)
register("resample_backward", Resample_attributes, [2, 3], "DX", "_backward")
no_gradient("resample_backward", reason=SECOND_ORDER)
