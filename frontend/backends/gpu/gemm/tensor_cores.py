"""Which types tensor cores multiply, and how PTX spells them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from frontend.backends.gpu.arch.target import Feature, Target
from frontend.backends.gpu.codegen.source import Source
from frontend.enums import DataType_t
from frontend.enums import NumericalNote_t as Note
from frontend.ir import Node, Value
from frontend.ir.dtypes import FP8, SIXTEEN_BIT
from frontend.ir.loops import Side
from frontend.ops.contraction import Contraction
from frontend.planner.candidate import Declined

MMA_K_BYTES = 32  # the K extent of one mma or wgmma instruction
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
    accumulator: DataType_t
    notes: frozenset[Note]


def arithmetic(node: Node, target: Target) -> Arithmetic:
    """The accumulator type and numerical notes of a node on tensor cores. Declines types that they cannot multiply."""
    a, b = types = [value.dtype for value in node.inputs]
    is_float = node.arithmetic is DataType_t.FLOAT
    if is_float and a is b and a in SIXTEEN_BIT:
        return Arithmetic(DataType_t.FLOAT, frozenset({Note.TENSOR_CORE}))
    if is_float and a is b is DataType_t.FLOAT:
        if not node.allows_tf32:
            raise Declined("it would round FLOAT to TF32; set_allow_tf32(True) permits that")
        return Arithmetic(DataType_t.FLOAT, frozenset({Note.TENSOR_CORE, Note.DOWN_CONVERT_INPUTS}))
    if is_float and all(dtype in FP8 for dtype in types):
        if Feature.FP8 not in target.features:
            raise Declined("it needs sm_89 or newer for FP8")
        return Arithmetic(DataType_t.FLOAT, frozenset({Note.TENSOR_CORE, Note.REDUCED_PRECISION_REDUCTION}))
    if (is_float or node.arithmetic is DataType_t.INT32) and all(dtype in _LARGEST for dtype in types):
        assert isinstance(node.op, Contraction)
        if is_float and _LARGEST[a] * _LARGEST[b] * node.op.nest.sizes[Side.K] >= 2**31:
            raise Declined("it sums in INT32, which could overflow here")
        return Arithmetic(DataType_t.INT32, frozenset({Note.TENSOR_CORE}))
    raise Declined(f"it has no instruction for {a.name} times {b.name} computed in {node.arithmetic.name}")


def spell(source: Source, operands: Sequence[Value], accumulator: DataType_t) -> tuple[str, str]:
    """Returns the PTX types of the accumulator and of the operands, and defines the accumulator's asm constraint."""
    source.macro("ACCUMULATOR_REGISTER(acc)", '"+f"(acc)' if accumulator is DataType_t.FLOAT else '"+r"(acc)')
    return "f32" if accumulator is DataType_t.FLOAT else "s32", ".".join(_PTX[value.dtype] for value in operands)


def define_mma(source: Source, element_bytes: int, types: tuple[str, str]) -> None:
    (accumulator, operands), k = types, MMA_K_BYTES // element_bytes
    source.macro("MMA_INSTRUCTION", f'"mma.sync.aligned.m16n8k{k}.row.col.{accumulator}.{operands}.{accumulator}"')


def define_wgmma(
    source: Source, columns: int, element_bytes: int, types: tuple[str, str], along: Iterable[Side], name: str = "WGMMA"
) -> None:
    """Defines the wgmma instruction for two operands in shared memory. `along` is the major side of each."""
    count, scales = columns // 2, ", 1, 1" if types[0] == "f32" else ""
    transposes = "".join(f", {int(side is not Side.K)}" for side in along) if element_bytes == 2 else ""
    instruction = f"{_wgmma(columns, element_bytes, types)}, %{count}, %{count + 1}, p{scales}{transposes};"
    source.macro(f"{name}_INSTRUCTION", f'"{{.reg .pred p; setp.ne.b32 p, %{count + 2}, 0; {instruction}}}"')
    source.macro(f"{name}_ACCUMULATORS(acc)", _accumulators(count))


def define_wgmmas_from_registers(
    source: Source, widths: Iterable[int], element_bytes: int, types: tuple[str, str]
) -> None:
    """Defines a wgmma instruction for each width, with A in registers. B is N-major if it is 16-bit, else K-major."""
    cases, transpose = [], ", 1" if element_bytes == 2 else ""
    for count in sorted({width // 2 for width in widths}):
        rows = ", ".join(f"%{count + i}" for i in range(4))
        instruction = f"{_wgmma(2 * count, element_bytes, types)}, {{{rows}}}, %{count + 4}, 1, 1, 1{transpose};"
        inputs = '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)'
        cases.append(f'if constexpr (N == {count}) asm volatile("{instruction}" : {_accumulators(count)} : {inputs});')
    source.macro("WGMMAS_FROM_REGISTERS", " ".join(cases))


def _wgmma(columns: int, element_bytes: int, types: tuple[str, str]) -> str:
    accumulators = ", ".join(f"%{i}" for i in range(columns // 2))
    shape = f"m64n{columns}k{MMA_K_BYTES // element_bytes}"
    return f"wgmma.mma_async.sync.aligned.{shape}.{'.'.join(types)} {{{accumulators}}}"


def _accumulators(count: int) -> str:
    return ", ".join(f"ACCUMULATOR_REGISTER(acc[{i}])" for i in range(count))
