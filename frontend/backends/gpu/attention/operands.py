"""The form in which a fused engine takes Q, K, V and dO, and the copies that bring them into it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from frontend.enums import DataType_t, PaddingMode_t
from frontend.ir import Node, Value
from frontend.ir.dtypes import FP8, SIXTEEN_BIT
from frontend.ir.layout import packed, resized, round_up
from frontend.ops.attention.primitive import Attention
from frontend.ops.composite import Composite
from frontend.ops.lookup import looked_up
from frontend.ops.pad import padding_tables
from frontend.ops.pointwise import copy_node
from frontend.planner.candidate import Declined

from .varlen import Sequences

OPERANDS = ("q", "k", "v", "do")
HEAD_MULTIPLE = 8


class Form(NamedTuple):
    dtype: DataType_t  # what the tensor cores multiply
    widens: bool = False  # whether the kernel converts FP8 to that itself

    @staticmethod
    def wide(node: Node, widens: bool = False) -> Form:
        """FP8 takes the type of the other operands, or else HALF. Both 16-bit types hold it exactly."""
        assert isinstance(node.op, Attention)
        types = {value.dtype for name, value in node.op.named(node.inputs).items() if name in OPERANDS}
        dtype, *others = types - set(FP8) or {DataType_t.HALF}
        if others or not (dtype in SIXTEEN_BIT or types == {DataType_t.FLOAT}):
            raise Declined("it needs operands that are all HALF, all BFLOAT16 or all FLOAT; FP8 counts as 16 bits")
        return Form(dtype, widens)

    def given_to(self, node: Node) -> tuple[Node, list[Node]]:
        """The node on operands of this form, whose rows are aligned 16-byte vectors, and the copies that make those.

        The zeros that fill a row's last vector change no score, and no column of a result that is stored.
        """
        assert isinstance(node.op, Attention)
        inputs, copies = list(node.inputs), []
        for number, (name, value) in enumerate(node.op.named(node.inputs).items()):
            if name not in (*OPERANDS, "o"):
                continue
            dtype = value.dtype if name == "o" else self.dtype
            is_aligned = Sequences(value, 1).vector > 1 and (value.dims[2] <= 1 or value.strides[2])
            dims = resized(value.dims, 3, round_up(value.dims[3], HEAD_MULTIPLE))
            if not is_aligned or dims != value.dims or (value.dtype is not dtype and not self.widens):
                inputs[number] = Value(value.name, dims, packed(dims), dtype)
                copies.append((copy_node if dims == value.dims else _padding)(node, value, inputs[number]))
        return replace(node, inputs=tuple(inputs)), copies


def _padding(cause: Node, source: Value, target: Value) -> Node:
    tables = padding_tables(source.dims, {3: (0, target.dims[3] - source.dims[3])}, PaddingMode_t.ZERO_PAD)
    formula = Composite.of("pad", lambda x: [looked_up(x, tables, 0)], [source.dims])
    return Node(cause.name, formula, (source,), (target,), target.dtype)
