"""Which types tensor cores multiply, and how PTX spells them."""

from typing import NamedTuple

from ...backend import Declined
from ...dtypes import FP8, SIXTEEN_BIT
from ...enums import DataType_t
from ...enums import NumericalNote_t as Note
from ...ir import Node
from ...loops import Side
from ...ops.product import Product
from ..source import Source
from ..target import Target

STEP_BYTES = 32  # the depth of one instruction
_PTX = {
    DataType_t.HALF: "f16",
    DataType_t.BFLOAT16: "bf16",
    DataType_t.FLOAT: "tf32",
    DataType_t.INT8: "s8",
    DataType_t.UINT8: "u8",
    DataType_t.FP8_E4M3: "e4m3",
    DataType_t.FP8_E5M2: "e5m2",
}
_LARGEST = {DataType_t.INT8: 128, DataType_t.UINT8: 255}


class Arithmetic(NamedTuple):
    sum_type: DataType_t
    notes: frozenset[Note]


def arithmetic(node: Node, target: Target) -> Arithmetic:
    a, b = types = [value.dtype for value in node.inputs]
    is_float = node.arithmetic is DataType_t.FLOAT
    if is_float and a is b and a in SIXTEEN_BIT:
        return Arithmetic(DataType_t.FLOAT, frozenset({Note.TENSOR_CORE}))
    if is_float and a is b is DataType_t.FLOAT:
        if not node.allows_tf32:
            raise Declined("it would round FLOAT to TF32; set_allow_tf32(True) permits that")
        return Arithmetic(DataType_t.FLOAT, frozenset({Note.TENSOR_CORE, Note.DOWN_CONVERT_INPUTS}))
    if is_float and all(dtype in FP8 for dtype in types):
        if target.architecture < 89:
            raise Declined("it needs sm_89 or newer for FP8")
        return Arithmetic(DataType_t.FLOAT, frozenset({Note.TENSOR_CORE, Note.REDUCED_PRECISION_REDUCTION}))
    if (is_float or node.arithmetic is DataType_t.INT32) and all(dtype in _LARGEST for dtype in types):
        assert isinstance(node.op, Product)
        if is_float and _LARGEST[a] * _LARGEST[b] * node.op.nest.sizes[Side.DEPTH] >= 2**31:
            raise Declined("it sums in INT32, which could overflow here")
        return Arithmetic(DataType_t.INT32, frozenset({Note.TENSOR_CORE}))
    raise Declined(f"it has no instruction for {a.name} times {b.name} computed in {node.arithmetic.name}")


def spell(source: Source, node: Node, sum_type: DataType_t) -> tuple[str, str]:
    """PTX's names for the type of the sums, and for those of the operands."""
    source.macro("SUM_REGISTER(sum)", '"+f"(sum)' if sum_type is DataType_t.FLOAT else '"+r"(sum)')
    return "f32" if sum_type is DataType_t.FLOAT else "s32", ".".join(_PTX[value.dtype] for value in node.inputs)
