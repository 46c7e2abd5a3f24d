"""The operators that make, measure or move elements."""

from collections.abc import Sequence
from itertools import accumulate
from math import ceil, prod
from typing import Any

import numpy as np

from frontend.declaration.attributes import broadcast_dims
from frontend.errors import FrontendError, bad_shape
from frontend.ir.dtypes import Array
from frontend.ir.layout import ceil_div, resized
from frontend.ir.sizes import is_fixed
from frontend.ops.pad import Pad_attributes

from .dtypes import INT64
from .model_tensor import ModelTensor, Scope, check_computed, concatenated
from .operators import choice, listed, operator
from .quantized import Dequantized
from .repeats import Repeats
from .size_arithmetic import Operand, elements_of, tensor_of
from .spans import Span, Spans, Stacks

_List = Operand | Sequence[int]


@operator("Constant")
def constant(*, scope: Scope, **given: Any) -> ModelTensor:
    types = {"value": None, "value_float": np.float32, "value_floats": np.float32}
    types |= {"value_int": np.int64, "value_ints": np.int64}  # type: ignore[dict-item]
    if len(given) != 1:
        raise FrontendError(f"it takes one of the attributes {', '.join(types)}")
    ((name, value),) = given.items()
    return scope.constant(np.asarray(value, types[choice("the attribute", name, list(types))]))


@operator("ConstantOfShape")
def constant_of_shape(shape: Operand, *, value: Array | None = None) -> ModelTensor:
    fill = np.float32(0) if value is None else np.reshape(value, ())
    return shape.scope.filled(elements_of(shape), fill, fill.dtype)


@operator("Range")
def arange(start: Operand, limit: Operand, delta: Operand, *, stash_type: int = 1) -> ModelTensor:
    """Floats are computed in float64, which is at least as exact as any `stash_type`."""
    (first,), (end,), (step,) = map(elements_of, (start, limit, delta))
    if not step:
        raise FrontendError("delta is 0")
    count = max(0, ceil_div(end - first, step) if start.dtype.kind in "iu" else ceil((end - first) / step))
    if start.dtype == INT64 and is_fixed(first, step) and (first, step) == (0, 1):
        indices = start.scope.arange(count).stored()
        start.scope.notes(Spans)[indices] = Span(0, count - 1, 0)
        return indices
    if not is_fixed(first, step, count):
        steps: ModelTensor = start.scope.arange(count).stored() * step
        return steps.map("add", first).retyped(start.dtype)
    check_computed(count)
    return start.scope.constant((first + step * np.arange(count)).astype(start.dtype))


@operator("Shape")
def shape(x: ModelTensor, *, start: int = 0, end: int | None = None) -> Operand:
    sizes = x.shape[start:end]
    return tensor_of(x.scope, sizes, (len(sizes),))


@operator("Size")
def size(x: ModelTensor) -> Operand:
    return tensor_of(x.scope, [x.size], ())


@operator("Reshape")
def reshape(x: ModelTensor, shape: _List, *, allowzero: int = 0) -> ModelTensor:
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(listed(shape) or ())]
    if sizes.count(-1) > 1 or (allowzero and -1 in sizes and 0 in sizes):
        raise bad_shape(f"the shape {sizes} leaves a size open")
    # In an empty batch, -1 stands for what it would in any other, so the sizes that are 0 on both sides cancel.
    old, new = (prod(filter(None, each)) if 0 in sizes else prod(each) for each in (x.shape, sizes))
    rest = old // max(1, -new)
    y = x.reshaped(rest if size == -1 else size for size in sizes)
    x.scope.notes(Repeats).note_reshape(x, y)
    return y


@operator("Flatten")
def flatten(x: ModelTensor, *, axis: int = 1) -> ModelTensor:
    axis = axis if axis == x.rank else x.axis(axis)
    return x.reshaped([prod(x.shape[:axis]), prod(x.shape[axis:])])


@operator("Squeeze")
def squeeze(x: ModelTensor, axes: _List | None = None) -> ModelTensor:
    gone = [x.axis(axis) for axis in listed(axes) or ()] or [axis for axis, size in enumerate(x.shape) if size == 1]
    if any(x.shape[axis] != 1 for axis in gone):
        raise bad_shape(f"the axes {gone} of {x.shape} are not all of size 1")
    return x.reshaped(size for axis, size in enumerate(x.shape) if axis not in gone)


@operator("Unsqueeze")
def unsqueeze(x: ModelTensor, axes: _List) -> ModelTensor:
    given, sizes = listed(axes) or [], iter(x.shape)
    new = {x.axis(axis, len(given)) for axis in given}
    if len(new) < len(given):
        raise bad_shape(f"the axes {given} name one axis twice")
    return x.reshaped([1 if axis in new else next(sizes) for axis in range(x.rank + len(new))])


@operator("Transpose")
def transpose(x: ModelTensor, *, perm: Sequence[int] | None = None) -> ModelTensor:
    y = x.transposed(axes := range(x.rank)[::-1] if perm is None else perm)
    x.scope.notes(Dequantized).note_transpose(x, y, axes)
    return y


@operator("Expand")
def expand(x: ModelTensor, shape: _List) -> ModelTensor:
    return x.scope.notes(Repeats).expanded(x, broadcast_dims(x.shape, tuple(listed(shape) or ())))


@operator("Concat")
def concat(*parts: ModelTensor, axis: int) -> ModelTensor:
    first, axis = parts[0], parts[0].axis(axis)
    for part in parts:
        if part.rank != first.rank or resized(part.shape, axis, 0) != resized(first.shape, axis, 0):
            raise bad_shape(f"{first.shape} and {part.shape} may differ only along axis {axis}")
        if part.dtype != first.dtype and not first.is_floating:
            raise FrontendError(f"its inputs are {first.dtype.name} and {part.dtype.name}; Cast them to one type")
    joined = concatenated(parts, axis)
    if first.dtype.kind in "iu" and axis == first.rank - 1 and all(part.shape[axis] == 1 for part in parts):
        first.scope.notes(Stacks)[joined] = parts
    return joined


@operator("Tile")
def tile(x: ModelTensor, repeats: _List) -> ModelTensor:
    if len(counts := listed(repeats) or []) != x.rank or min(counts, default=0) < 0:
        raise bad_shape(f"the repeats {counts} must be a count for each axis of {x.shape}")
    for axis, count in enumerate(counts):
        outer, inner = prod(x.shape[:axis]), prod(x.shape[axis:])
        if count != 1:
            copies = x.reshaped([outer, 1, inner]).expanded((outer, count, inner))
            x = copies.reshaped(resized(x.shape, axis, count * x.shape[axis]))
    return x


@operator("DepthToSpace")
def depth_to_space(x: ModelTensor, *, blocksize: int, mode: str = "DCR") -> ModelTensor:
    if x.rank != 4 or blocksize < 1 or x.shape[1] % blocksize**2:
        raise bad_shape(f"{x.shape} is no batch of images whose channels make blocks of {blocksize} by {blocksize}")
    (batch, _, height, width), channels, order = x.shape, x.shape[1] // blocksize**2, _block_order(mode)
    pixels = (batch, channels, height, blocksize, width, blocksize)
    y = x.reshaped(pixels[axis] for axis in order).transposed(map(order.index, range(6)))
    return y.reshaped([batch, channels, height * blocksize, width * blocksize])


@operator("SpaceToDepth")
def space_to_depth(x: ModelTensor, *, blocksize: int, mode: str = "DCR") -> ModelTensor:
    if x.rank != 4 or blocksize < 1 or any(size % blocksize for size in x.shape[2:]):
        raise bad_shape(f"{x.shape} is no batch of images that split into blocks of {blocksize} by {blocksize}")
    (batch, channels), (height, width) = x.shape[:2], (size // blocksize for size in x.shape[2:])
    y = x.reshaped([batch, channels, height, blocksize, width, blocksize]).transposed(_block_order(mode))
    return y.reshaped([batch, channels * blocksize**2, height, width])


def _block_order(mode: str) -> list[int]:
    """Turns (batch, channel, row, row in the block, column, column in the block) into the deep tensor's order."""
    return [0, 3, 5, 1, 2, 4] if choice("mode", mode, ["DCR", "CRD"]) == "DCR" else [0, 1, 3, 5, 2, 4]


@operator("Slice")
def sliced(
    x: ModelTensor, starts: _List, ends: _List, axes: _List | None = None, steps: _List | None = None
) -> ModelTensor:
    firsts = listed(starts) or []
    each = zip(
        listed(axes) or range(len(firsts)), firsts, listed(ends) or [], listed(steps) or [1] * len(firsts), strict=True
    )
    for axis, start, end, step in each:
        size = x.shape[x.axis(axis)]
        x = x.sliced(x.axis(axis), max(start, -size), end, step)
    return x


@operator("Split")
def split(
    x: ModelTensor, split: _List | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[ModelTensor]:
    size, count = x.shape[x.axis(axis)], num_outputs or outputs
    if count > max(size, outputs):
        raise bad_shape(f"an axis of {size} does not make {count} parts")
    sizes = listed(split) or [ceil_div(size, count)] * count
    if listed(split) and (sum(sizes) != size or min(sizes) < 0):
        raise bad_shape(f"the parts {sizes} do not add up to {size}")
    if len(sizes) < outputs:
        raise bad_shape(f"it has {outputs} outputs, but makes {len(sizes)} parts")
    starts = accumulate(sizes, initial=0)
    return [x.sliced(x.axis(axis), start, start + n) for start, n in zip(starts, sizes, strict=False)]


@operator("Pad")
def pad(
    x: ModelTensor,
    pads: _List,
    constant_value: ModelTensor | None = None,
    axes: _List | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> ModelTensor:
    widths, before, after, shape = listed(pads) or [], [0] * x.rank, [0] * x.rank, list(x.shape)
    named = listed(axes) or range(x.rank if widths else 0)
    if len(widths) != 2 * len(named):
        raise bad_shape(f"it has {len(widths)} pads, but needs 2 for each of {len(named)} axes")
    each = zip(named, widths[: len(widths) // 2], widths[len(widths) // 2 :], strict=True)
    for axis, pre, post in ((x.axis(axis), pre, post) for axis, pre, post in each):
        shape[axis] += pre + post
        x = x.sliced(axis, max(0, -pre), max(0, x.shape[axis] + min(0, post)))
        before[axis], after[axis] = max(0, pre), max(0, post)
        if choice("mode", mode, ["constant", "edge", "reflect", "wrap"]) != "constant" and (pre > 0 or post > 0):
            check_computed(shape[axis])
            positions = np.pad(np.arange(x.shape[axis]), (before[axis], after[axis]), mode)  # type: ignore[call-overload]
            x = x.taken(x.scope.constant(positions), axis)
    if mode != "constant" or not any(before + after):
        return x
    given = constant_value.known.item() if constant_value and constant_value.size else value
    fill = float(given) if x.is_floating else int(given)
    if not x.size:
        return x.scope.filled(shape, fill, x.dtype)
    attributes = Pad_attributes().set_pre_padding(before).set_post_padding(after).set_value(fill)
    return x.moved(lambda graph, x: graph.pad(x, attributes))
