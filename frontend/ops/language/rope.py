"""Rotary position embedding: turns each pair of a head's elements by an angle."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import numpy as np

from frontend.declaration.attributes import Finite, Flag, NodeAttributes, Positive
from frontend.declaration.backward import Backward, Gradients, gradient_of
from frontend.declaration.kinds import register
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.errors import bad_shape
from frontend.ir import Operation
from frontend.ir.layout import Dims
from frontend.ir.sizes import is_fixed, is_multiple
from frontend.ops.composite import Composite, Term, concatenated


class Rope_attributes(NodeAttributes):
    """By default all of the last axis turns, and element i of its first half pairs with element i of its second."""

    rope_dim: Positive | None = None
    trailing: Flag = False
    interleaved: Flag = False
    output_scale: Finite = 1.0

    def set_rope_dim(self, size: int) -> Self:
        """Turns only the first so many elements of the last axis."""
        return self._set(rope_dim=size)

    def set_trailing(self, trailing: bool) -> Self:
        """Turns the last `rope_dim` elements instead, as cuDNN does."""
        return self._set(trailing=trailing)

    def set_interleaved(self, interleaved: bool) -> Self:
        """Pairs element 2i with 2i + 1."""
        return self._set(interleaved=interleaved)

    def set_output_scale(self, scale: float) -> Self:
        """Multiplies the whole result, the elements that do not turn included."""
        return self._set(output_scale=scale)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        return self._turning("rope", inputs, is_inverse=False)

    def _backward(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        return self._turning("rope_backward", inputs, is_inverse=True)

    def _turning(self, name: str, inputs: Sequence[Dims], is_inverse: bool) -> Operation:
        x, *tables = inputs
        size = self.rope_dim or x[-1]
        if not is_multiple(size, 2) or size > x[-1]:
            raise bad_shape(f"it would turn {size} elements of {x}, but needs an even number, of at most {x[-1]}")
        pairs = (*x[:-1], size // 2)
        for table in tables:
            fits = all(own in (1, dim) for own, dim in zip(table[::-1], pairs[::-1], strict=False))
            if not fits or len(table) > len(x) or table[-1] != pairs[-1]:
                raise bad_shape(
                    f"cos is {tables[0]} and sin is {tables[1]}, but each must broadcast to {pairs}, "
                    f"with one column for each of the {pairs[-1]} pairs"
                )
        return Composite.of(name, partial(self._formula, size, is_inverse), inputs)

    def _formula(self, size: int, is_inverse: bool, x: Term, cos: Term, sin: Term) -> list[Term]:
        rest = x.dims[-1] - size
        # Where the rest splits into blocks like the one that turns, one kernel can run over all the blocks.
        if not self.rope_dim or (is_fixed(rest) and rest % size == 0):
            return [self._turned(x, cos, sin, 1 + rest // size if self.rope_dim else 1, is_inverse)]
        turned = self._turned(x.part(rest if self.trailing else 0, size), cos, sin, 1, is_inverse)
        kept = self._finished(x.part(0 if self.trailing else size, rest))
        return [concatenated([kept, turned] if self.trailing else [turned, kept])]

    def _turned(self, x: Term, cos: Term, sin: Term, blocks: int, is_inverse: bool) -> Term:
        """Splits the last axis into equal blocks, and turns the first or the last of them."""
        half, axis = cos.dims[-1], -1 if self.interleaved else -2
        pairs = x.reshaped((*x.dims[:-1], blocks, *((half, 2) if self.interleaved else (2, half))))
        row = (half, 1) if self.interleaved else (1, half)
        cos, sin = (table.reshaped((*table.dims[:-1], 1, *row)) for table in (cos, sin))
        a, b = old = pairs.part(0, 1, axis), pairs.part(1, 1, axis)
        new = [a * cos + b * sin, b * cos - a * sin] if is_inverse else [a * cos - b * sin, b * cos + a * sin]
        if blocks > 1:
            turns = np.arange(blocks).reshape(-1, 1, 1) == (blocks - 1 if self.trailing else 0)
            new = [part.where(x.constant(turns, DataType_t.BOOLEAN), kept) for part, kept in zip(new, old, strict=True)]
        return concatenated([self._finished(part) for part in new], axis).reshaped(x.dims)

    def _finished(self, part: Term) -> Term:
        return (part if self.output_scale == 1 else part * self.output_scale).as_output(0)


@gradient_of("rope", "rope_backward")
def _gradient(node: Backward, dy: Tensor) -> Gradients:
    (x, cos, sin), attributes, is_inverse = node.inputs, node.attributes, node.declared.kind == "rope_backward"
    yield x, node.add("rope" if is_inverse else "rope_backward", dy, cos, sin)

    def pairs(whole: Tensor) -> tuple[Tensor, Tensor]:
        half = cos.shape[-1]
        turned = node.part(whole, -1, whole.shape[-1] - 2 * half if attributes.trailing else 0, 2 * half)
        if attributes.interleaved:
            return turned[..., 0::2], turned[..., 1::2]
        return node.part(turned, -1, 0, half), node.part(turned, -1, half, half)

    (a, b), (da, db) = pairs(x), pairs(dy)
    yield cos, (da * a + db * b) * attributes.output_scale
    yield sin, (db * a - da * b) * (-attributes.output_scale if is_inverse else attributes.output_scale)


register("rope", Rope_attributes, [3], "Y")
register("rope_backward", Rope_attributes, [3], "DX", "_backward")
