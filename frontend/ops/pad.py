"""Padding."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import Self

import numpy as np

from frontend.declaration.attributes import NodeAttributes, Offsets
from frontend.declaration.backward import Backward, Gradients, gradient_of
from frontend.declaration.kinds import register
from frontend.declaration.number import Number
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import PaddingMode_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import FrontendError, bad_shape
from frontend.ir import Operation, Typing
from frontend.ir.layout import Dims, resized

from .composite import Composite, Term
from .lookup import Entries, Formula, Recipe, Table, check_table, looked_up

FILLS = {PaddingMode_t.NEG_INF_PAD: -inf}


class Pad_attributes(NodeAttributes):
    """The paddings are those of the last axes, and default to 0. The padding is zeros unless a mode or value is set."""

    pre_padding: Offsets | None = None
    post_padding: Offsets | None = None
    padding_mode: PaddingMode_t = PaddingMode_t.NOT_SET
    value: Number | None = None

    def set_pre_padding(self, padding: Sequence[int]) -> Self:
        """Sets the elements added before each of the last axes."""
        return self._set(pre_padding=padding)

    def set_post_padding(self, padding: Sequence[int]) -> Self:
        """Sets the elements added after each of the last axes."""
        return self._set(post_padding=padding)

    def set_padding_mode(self, mode: PaddingMode_t) -> Self:
        """Pads with zeros, with -inf, or with the nearest element."""
        return self._set(padding_mode=mode)

    def set_value(self, value: float) -> Self:
        """Pads with this number, in place of a mode."""
        return self._set(value=value)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        (x,), paddings = inputs, (self.pre_padding or (0,), self.post_padding or (0,))
        if any(width < 0 for padding in paddings for width in padding):
            raise bad_shape(f"the paddings {paddings} may not be negative")
        if max(map(len, paddings)) > len(x):
            raise bad_shape(f"the paddings {paddings} are for more axes than {x} has")
        if self.value is not None and self.padding_mode is not PaddingMode_t.NOT_SET:
            raise FrontendError(f"it has both the value {self.value} and the mode {self.padding_mode.name}; set one")
        pre, post = ((0,) * (len(x) - len(padding)) + padding for padding in paddings)
        tables = padding_tables(x, dict(enumerate(zip(pre, post, strict=True))), self.padding_mode)
        fill = FILLS.get(self.padding_mode, self.value or 0)
        op = Composite.of("pad", lambda x: [looked_up(x, tables, fill)], inputs)
        return replace(op, rules=Typing(repeats=1, passes_io_type=True))


def padding_tables(dims: Dims, widths: Mapping[int, tuple[int, int]], mode: PaddingMode_t) -> dict[int, Recipe]:
    is_edge = mode is PaddingMode_t.EDGE_VAL_PAD

    def recipe(size: int, pre: int, post: int) -> Recipe:
        def table() -> Table:
            positions = np.arange(-pre, size + post)
            return Table.of(size, positions.clip(0, size - 1) if is_edge else positions)

        def entries(rows: Term, taps: Term) -> Entries:
            return Entries((rows - pre).map(Mode.MAX, 0).map(Mode.MIN, size - 1) if is_edge else rows - pre)

        if not size and is_edge:
            raise bad_shape(f"an empty axis of {dims} has no edge to repeat")
        check_table(pre + size + post)
        skipped, readers = (0, pre + 1 + post) if is_edge else (pre, 1)
        return Recipe(size, pre + size + post, table, Formula(entries, 1, lambda at: at + skipped, readers))

    return {axis: recipe(dims[axis], *width) for axis, width in widths.items() if any(width)}


@gradient_of("pad")
def _gradient(node: Backward, dy: Tensor) -> Gradients:
    (x,) = node.inputs
    before = ((0,) * x.ndim + (node.attributes.pre_padding or ()))[-x.ndim :]
    for axis, (size, pre) in enumerate(zip(x.shape, before, strict=True)):
        if size != dy.shape[axis] and node.attributes.padding_mode is PaddingMode_t.EDGE_VAL_PAD:
            sources = node.map(Mode.MIN, node.map(Mode.MAX, node.positions(dy.shape[axis]) - pre, 0), size - 1)
            dy = node.add("gather_backward", dy, sources, axis=axis).set_dim(resized(dy.shape, axis, size))
        else:
            dy = node.part(dy, axis, pre, size)
    yield x, dy


register("pad", Pad_attributes, [1], "Y")
