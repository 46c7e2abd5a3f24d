"""Turns the pointwise work that expands a matmul's weights into the functions that quantized.cuh calls.

The work starts from decoded pairs of 16-bit floats. It stays on pairs for as long as that gives the very same numbers,
which halves the instructions, and then goes on as any other fused work.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import ml_dtypes
import numpy as np

from frontend.backends.gpu.codegen.access import VECTOR_BYTES, Access, struct
from frontend.backends.gpu.codegen.expressions import Statements, indented, instructions
from frontend.backends.gpu.codegen.fused import define_loads
from frontend.backends.gpu.codegen.source import Source
from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.ir import Node, Value, layout
from frontend.ir.dtypes import CODE_RANGES, FP8, NIBBLE_VALUES, TYPES, Array, cast, to_numpy
from frontend.ir.group import Group
from frontend.ir.loops import Affine, LoopKind, Side, Walk, affine, axis_loops, count
from frontend.ir.sizes import gcd, is_fixed
from frontend.ops.nibbles import CUDA_NAMES, Unpack
from frontend.ops.pointwise import Pointwise, mode_of
from frontend.passes.fuse.views import fills
from frontend.planner.candidate import Declined

MIN_SPAN = 8  # the codes of a lane that two mma.sync take
_BYTES = (DataType_t.INT8, DataType_t.UINT8, *FP8)
# The multiplication that ends FP4's decoding joins that by a scale of E4M3, if the weights may come out 2**7 times too
# small: both 16-bit types then hold the factor, and each weight exactly.
_E4M3, E4M3_SHIFT = DataType_t.FP8_E4M3, 7
# Instructions for a pair of codes.
_DECODING = (
    dict.fromkeys(_BYTES, 3.5) | dict.fromkeys(FP8, 1.5) | dict.fromkeys(CUDA_NAMES, 3) | {DataType_t.FP4_E2M1: 4}
)
_OPERATORS: dict[Mode | None, str] = {Mode.ADD: "+", Mode.SUB: "-", Mode.MUL: "*"}


@dataclass(frozen=True)
class Dequantization:
    group: Group
    walk: Walk  # through the group's dimensions, by columns and K
    codes: Value
    unpacking: Node | None

    @staticmethod
    def of(group: Group, weights: Value) -> Dequantization:
        """`weights` is the matmul's view of the group's result."""
        (result,), (k, n), (k_stride, n_stride) = group.stores, weights.dims[-2:], weights.strides[-2:]
        if not is_fixed(*result.dims):
            raise Declined("it takes no weights of named sizes")
        along_k = [axis for axis in result.order if result.strides[axis] < k and result.dims[axis] > 1]
        across = [axis for axis in result.order if axis not in along_k]
        runs = [layout.runs(result.dims, result.strides, axes) for axes in (across, along_k)]
        if k_stride != 1 or runs != [[(n, n_stride)] * (n > 1), [(k, 1)]]:
            raise Declined("it takes only weights that are contiguous along K")
        loops = axis_loops(result.dims, kind=LoopKind.FIXED)
        sides = (), (), tuple(loops[axis] for axis in across), tuple(loops[axis] for axis in along_k)
        unpacking = next((node for node in group.epilogue if isinstance(node.op, Unpack)), None)
        full = (value for value in group.loads if fills(value, group.dims) and value.dtype in _BYTES)
        if not (codes := unpacking.inputs[0] if unpacking else next(full, None)):
            raise Declined("it takes only weights of 4 bits, INT8, UINT8, FP8_E4M3 or FP8_E5M2")
        found = Dequantization(group, Walk(sides, tuple(map(affine, loops))), codes, unpacking)
        found._check()
        return found

    def _check(self) -> None:
        if self.unpacking:
            pair, shifts = self.walk.sides[Side.K][-1], Access.broadcast(self.unpacking.inputs[1], self.walk)
            if pair.extent != 2 or not shifts.stride(pair):
                raise Declined("it takes only weights that are packed along K")
        if self.access.vector(Side.K) != VECTOR_BYTES:
            raise Declined("it takes only weights whose columns are contiguous and aligned to 16 bytes")
        if self.span < MIN_SPAN:
            raise Declined(f"it needs each scale and zero point to serve a multiple of {MIN_SPAN} weights along K")

    @property
    def format(self) -> DataType_t:
        return self.unpacking.op.dtype if self.unpacking else self.codes.dtype  # type: ignore[attr-defined]

    @property
    def per_byte(self) -> int:
        return 2 if self.unpacking else 1

    @cached_property
    def access(self) -> Access:
        """The walk through the codes, whose K counts bytes."""
        if not self.unpacking:
            return Access(self.codes, self.walk)
        *outer, pair = self.walk.sides[Side.K]
        indices = tuple(Affine() if index.step(pair) else index for index in self.walk.indices)
        return Access.broadcast(self.codes, replace(self.walk.with_side(Side.K, outer), indices=indices))

    @cached_property
    def scaling(self) -> list[Value]:
        """The loads other than the codes."""
        made = {self._first, *(node.outputs[0] for node in self._nodes)}
        return list(dict.fromkeys(v for node in self._nodes for v in node.inputs if v not in made and not v.is_scalar))

    @cached_property
    def span(self) -> int:
        """How many of a lane's adjacent codes share all else that is loaded."""
        inner = (Access.broadcast(value, self.walk).merged_loops[Side.K][0] for value in self.scaling)
        return gcd(VECTOR_BYTES * self.per_byte, *(1 if any(each.moves) else count(each.loops) for each in inner))

    @property
    def instructions(self) -> float:
        """Roughly those for each weight."""
        (paired, rest, _), (_, taken, _) = self._steps, self._decoding
        pair = _DECODING[self.format] + sum(mode_of(node) in _OPERATORS for node in paired) - len(taken)
        return pair / 2 + (1.5 + instructions(rest)) * bool(rest)

    def define(self, source: Source) -> None:
        decoded, (result,) = TYPES[self._decoded].cuda, self.group.stores
        format_ = CUDA_NAMES.get(self.format) or TYPES[self.format].cuda
        varies = any(Access.broadcast(value, self.walk).moves_with(Side.K) for value in self.scaling)
        source.constants(SPAN=self.span, IS_SCALED_BY_LINE=not varies)
        source.define(f'#include "codes.cuh"\nusing Format = {format_};\nusing Decoded = {decoded};\n')
        self.access.define_input(source, "Codes", Side.K, VECTOR_BYTES)
        loads = define_loads(source, "Scale", self.scaling, self.walk, Side.K, is_elementwise=False)
        source.define(struct("Scaling", (f"{name}::Type {name.lower()};" for name in loads.values())))
        gets = ", ".join(f"site.get<{name}>()[0]" for name in loads.values())
        source.define(f"DEVICE Scaling fetch_scaling(const Memory<1>& site) {{ return {{{gets}}}; }}\n")

        paired, rest, last = self._steps
        names = {value: f"scaling.{name.lower()}" for value, name in loads.items()}
        (decoding, taken, shift), operands = self._decoding, Statements(source, names)
        source.constants(SHIFT=shift)
        others = (f"cast<float>({operands[self._operand(node)]})" for node in taken)
        lines = [f"x = {decoding.format(*others)};"]
        for node in paired:
            if (operator := _OPERATORS.get(mode_of(node))) and node not in taken:
                terms = (f"x.both({operands[v]})" if v in names or v.is_scalar else "x" for v in node.inputs)
                lines.append(f"x = {f' {operator} '.join(terms)};")
        if rest or self._decoded is not result.dtype:
            # The last rounding is left to the instruction that narrows two floats at once.
            wide = {result: replace(result, dtype=DataType_t.FLOAT)}
            each = Statements(source, names | {wide.get(last, last): "x[i]"})
            each.compute(node.given(wide) for node in rest)
            each.assign({wide[result]: "y"})
            lines += [
                "float y[2];",
                *each.loop("2"),
                f"return narrow_pair(y[0], y[1], {TYPES[result.dtype].cuda}{{}});",
            ]
        else:
            lines.append("return x.bits;")
        head = "DEVICE u32 dequantize(const Params& p, Pair<Decoded> x, const Scaling& scaling) {"
        source.define("\n".join([head, *indented(lines), "}\n"]))

    @property
    def _decoded(self) -> DataType_t:
        return DataType_t.HALF if self.format in FP8 else self.group.stores[0].dtype

    @cached_property
    def _decoding(self) -> tuple[str, list[Node], int]:
        """The step that `Decoder` leaves undone; the node that it takes in, if any; and the result's SHIFT."""
        (paired, rest, _), limits = self._steps, ml_dtypes.finfo(to_numpy(self._decoded))
        steps = [node for node in paired if mode_of(node) in _OPERATORS]
        operand = self._operand(steps[0]) if steps else None
        numbers = _numbers_of(operand) if operand else None
        if self.format is DataType_t.FP4_E2M1:
            power = -limits.minexp
            if len(steps) == 1 and not rest and mode_of(steps[0]) is Mode.MUL and operand and operand.dtype is _E4M3:
                return f"x * x.both({{}} * 0x1p{power - E4M3_SHIFT}f)", steps, E4M3_SHIFT
            return f"x * x.both(0x1p{power}f)", [], 0
        if self.format in FP8 or 8 // self.per_byte > limits.nmant:
            return "x", [], 0
        offset = 2**limits.nmant + CODE_RANGES[self.format][1]
        if numbers is not None and mode_of(steps[0]) is Mode.SUB and steps[0].inputs[1] is operand:
            if _holds(self._decoded, numbers - offset):
                return f"x - x.both({{}} - {offset})", steps[:1], 0
        return f"x + x.both({offset}.f)", [], 0

    def _operand(self, node: Node) -> Value:
        """The scale or the zero point of a step on pairs."""
        return next(value for value in node.inputs if value in self.scaling or value.is_scalar)

    @property
    def _first(self) -> Value:
        return self.unpacking.outputs[0] if self.unpacking else self.codes

    @property
    def _nodes(self) -> list[Node]:
        return [node for node in self.group.epilogue if node is not self.unpacking]

    @cached_property
    def _steps(self) -> tuple[list[Node], list[Node], Value]:
        """The nodes that run on pairs, the others, and the value that passes between them."""
        nodes, value, numbers, done = self._nodes, self._first, _numbers(self.format), 0
        while done < len(nodes) and not any(value in node.inputs for node in nodes[done + 1 :]):
            node, (result,) = nodes[done], nodes[done].outputs
            others = [v for v in node.inputs if v is not value]
            if type(node.op) is not Pointwise or len(others) != len(node.inputs) - 1:
                break
            if not all((v in self.scaling or v.is_scalar) and self._fits_pair(v) for v in others):
                break
            if (exact := _exact_results(node, value, numbers)) is not None and _holds(self._decoded, exact):
                value, numbers, done = result, exact, done + 1
            elif taken := self._rounding_once(nodes[done:]):
                value, numbers, done = taken[-1].outputs[0], None, done + len(taken)
            else:
                break
        return nodes[:done], nodes[done:], value

    def _fits_pair(self, operand: Value) -> bool:
        numbers = _numbers_of(operand)
        return operand.dtype is self._decoded or (numbers is not None and _holds(self._decoded, numbers))

    def _rounding_once(self, nodes: list[Node]) -> list[Node]:
        """The leading sum or product, with any copy of it, if together they round from FLOAT to the pairs' type."""
        (first, *later), (result,) = nodes, nodes[0].outputs
        assert isinstance(first.op, Pointwise)
        if first.op.mode not in _OPERATORS or first.arithmetic is not DataType_t.FLOAT:
            return []
        if result.dtype is self._decoded:
            return [first]
        if result.dtype is not DataType_t.FLOAT or len(later) != 1 or later[0].inputs != (result,):
            return []
        is_copy = later[0].op == Pointwise(first.op.dims, Mode.IDENTITY) and later[0].arithmetic is DataType_t.FLOAT
        return nodes if is_copy and later[0].outputs[0].dtype is self._decoded else []


def _numbers(dtype: DataType_t) -> Array | None:
    """Every number of a type, if it has few."""
    if dtype in NIBBLE_VALUES:
        return NIBBLE_VALUES[dtype].astype(np.float64)
    if dtype not in (*_BYTES, DataType_t.FP8_E8M0):
        return None
    return cast(np.arange(256, dtype=np.uint8).view(to_numpy(dtype)), DataType_t.DOUBLE)


def _numbers_of(value: Value) -> Array | None:
    if value.is_scalar and value.data is not None:
        return cast(value.data.flat[:1], DataType_t.DOUBLE)
    return _numbers(value.dtype)


def _holds(dtype: DataType_t, numbers: Array) -> bool:
    return np.array_equal(cast(cast(numbers, dtype), DataType_t.DOUBLE), numbers, equal_nan=True)


def _exact_results(node: Node, value: Value, numbers: Array | None) -> Array | None:
    """Every result of a copy, a sum or a product, if the operands take few numbers and the node rounds none of them."""
    assert isinstance(node.op, Pointwise)
    operands = [numbers if each is value else _numbers_of(each) for each in node.inputs]
    known = [each for each in operands if each is not None]
    if node.op.mode not in (*_OPERATORS, Mode.IDENTITY) or len(known) < len(operands):
        return None
    with np.errstate(invalid="ignore"):
        results = np.unique(node.op.function.numpy(*np.ix_(*known)))
    is_exact = all(_holds(node.arithmetic, each) for each in (*known, results))
    return results if is_exact and _holds(node.outputs[0].dtype, results) else None
