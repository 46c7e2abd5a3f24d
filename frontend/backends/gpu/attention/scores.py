"""Generates the functions that attention's kernels apply to each score; see attention_scores.cuh."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property, reduce
from math import prod
from operator import mul
from typing import NamedTuple

from frontend.backends.gpu.codegen.access import VECTOR_BYTES, Access
from frontend.backends.gpu.codegen.expressions import Statements, indented, instructions, literal
from frontend.backends.gpu.codegen.source import Source
from frontend.backends.gpu.kernel import TensorMap
from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.ir import Node, Value, leading_to
from frontend.ir.dtypes import TYPES
from frontend.ir.layout import Dims, broadcast_strides, ceil_div
from frontend.ir.loops import Side, Walk, affine, axis_loops
from frontend.ir.sizes import is_multiple
from frontend.ops.attention.dropout import DropoutMask
from frontend.ops.attention.masks import BIAS, VISIBLE, number_of, separated
from frontend.ops.attention.primitive import (
    GRADIENT,
    KEEP,
    PRODUCTS,
    SCALE_DP,
    SCALE_S,
    SCORE,
    SCORE_GRADIENT,
    Attention,
    Scoring,
)
from frontend.ops.composite import Term
from frontend.ops.pointwise import Iota, Pointwise

from .dropout import define_dropout

SIDES = (Side.BATCH, Side.K, Side.ROW, Side.COLUMN)  # of a Point, for each axis of the scores
SLAB_BYTES = 128
_SEED, _OFFSET = "dropout_seed", "dropout_offset"
# Each function's result type, its arguments, and what it returns if the scoring has no such result.
_FUNCTIONS = {
    SCORE: ("float", [PRODUCTS], PRODUCTS),
    BIAS: ("float", [], "0"),
    VISIBLE: ("bool", [], "true"),
    KEEP: ("float", [], "1"),
    GRADIENT: ("float", [PRODUCTS, SCORE_GRADIENT], SCORE_GRADIENT),
    _SEED: ("i64", [], "0"),
    _OFFSET: ("i64", [], "0"),
    **{f"{name}_factor": ("float", [], "1") for name in (SCORE, KEEP, GRADIENT)},
    **dict.fromkeys((SCALE_S, SCALE_DP), ("float", [], "1")),
}
# The hardware's tanh errs by at most 2**-11 of its result, which is no more than rounding the weights does.
_ROUGH = {Mode.TANH_FWD: "rough_tanh({0})", Mode.TANH_BWD: "{0} * (1 - rough_tanh({1}) * rough_tanh({1}))"}
_LOAD, _STAGED_LOAD, _DROPOUT, _TANH, _MANY = 4, 2, 4, 3, 20  # instructions


class _Factors(NamedTuple):
    """What multiplies all scores alike."""

    number: float = 1.0
    tensors: tuple[Value, ...] = ()  # of one element each


class Scores:
    """An attention node's work on its scores, without the common factors, which kernels fold into other work."""

    def __init__(self, node: Node, differentiates: bool) -> None:
        assert isinstance(op := node.op, Attention)
        self.is_strict = node.inputs[0].dtype is DataType_t.FLOAT and not node.allows_tf32
        self._dims, scoring = op.scores, separated(op.scoring_of(node.inputs), op.scores)
        results, nodes = dict(scoring.results), list(scoring.nodes)
        self._factors = factors = dict.fromkeys((SCORE, GRADIENT, KEEP), _Factors())
        rest, found = _without_factors(scoring, results[SCORE])
        is_tanh = getattr(getattr(scoring.maker(rest), "op", None), "mode", None) is Mode.TANH_FWD
        self.is_moderate = (is_tanh or rest in scoring.placeholders(PRODUCTS)) and 2**-60 < found.number < 2**60
        self.is_plain = self.is_moderate and not is_tanh  # the products times one number, before any bias
        if self.is_moderate:
            results[SCORE], factors[SCORE] = rest, found
        self.dropout = None
        if (gradient := results.pop(GRADIENT, None)) and differentiates:
            gradient, factors[GRADIENT] = _without_factors(scoring, gradient)
            results |= {} if gradient in scoring.placeholders(SCORE_GRADIENT) else {GRADIENT: gradient}
        if KEEP in results:
            results[KEEP], factors[KEEP] = _without_factors(scoring, results[KEEP])
            if (mask := scoring.maker(results[KEEP])) and isinstance(mask.op, DropoutMask):
                self.dropout, (results[_SEED], results[_OFFSET]) = mask.op, mask.inputs
                del results[KEEP]
        self.has_derivative = GRADIENT in results
        self.has_mask, self.has_bias = VISIBLE in results, BIAS in results
        if "query_bits" in op.ports:
            del results[VISIBLE]
        for name, (_, tensors) in factors.items():
            if tensors:
                results[f"{name}_factor"] = reduce(mul, (Term(x, DataType_t.FLOAT, nodes) for x in tensors)).value
        self.scoring = Scoring.leading_to(nodes, results)
        self.instructions, self.registers = cache(self._instructions), cache(self._registers)  # asked for every tile

    @cached_property
    def stageable(self) -> list[Value]:
        """The tensors whose tiles TMA can load: those with aligned rows of keys, one for each query."""

        def suits_tma(value: Value) -> bool:
            *outer, step = broadcast_strides(value.dims, value.strides, 4)
            size = TYPES[value.dtype].size
            offsets = (value.alignment, *(stride * size for stride in outer))
            return step == 1 and outer[2] != 0 and size <= 4 and all(is_multiple(n, VECTOR_BYTES) for n in offsets)

        return list(filter(suits_tma, self.loads(SCORE, BIAS, GRADIENT)))

    @property
    def drops_weights(self) -> bool:
        return bool(self.dropout or self.loads(KEEP))

    def loads(self, *names: str) -> list[Value]:
        return self.scoring.loads(value for name, value in self.scoring.results.items() if name in names)

    def _instructions(self, is_staged: bool) -> int:
        """An estimate of what each score takes, beyond the softmax. A mask is taken to leave most steps alone."""
        names = (SCORE, BIAS, KEEP, GRADIENT)
        nodes = leading_to(self.scoring.nodes, [v for name, v in self.scoring.results.items() if name in names])
        total: int = sum(_TANH if _rough(n) else instructions([n]) for n in nodes if isinstance(n.op, Pointwise))
        total += sum(_STAGED_LOAD if is_staged and value in self.stageable else _LOAD for value in self.loads(*names))
        return total + _DROPOUT * bool(self.dropout) + 2 * (self.has_bias or not self.is_moderate)

    def _registers(self, is_staged: bool) -> float:
        """An estimate of the extra registers, for each column of a step. Loads from global memory need the most."""
        loads = sum(not (is_staged and value in self.stageable) for value in self.loads(SCORE, BIAS, KEEP, GRADIENT))
        return min(0.75, 0.375 * (loads + (self.instructions(is_staged) > _MANY)))

    def staged_bytes(self, queries: int, keys: int) -> int:
        return sum(_slabs(value, keys) * queries * SLAB_BYTES for value in self.stageable)

    def define(self, source: Source, staged_tile: tuple[int, int] | None = None) -> None:
        """`staged_tile` has the queries and the keys of a step, if TMA is to load tiles."""
        members, start = dict[Value, list[str]](), 0
        for number, value in enumerate(self.stageable) if staged_tile else ():
            assert staged_tile
            members[value] = [f"static constexpr int STAGED_AT = {start};", *_map(source, number, value, *staged_tile)]
            start += _slabs(value, staged_tile[1]) * staged_tile[0] * SLAB_BYTES
        names = define_functions(source, self.scoring, self._dims, members, is_rough=not self.is_strict)
        calls = "".join(f" visit({names[value]}{{}});" for value in members)
        source.define(f"template <class Visit> DEVICE void each_staged(Visit visit) {{{calls} }}")
        is_always = any(value in members for value in self.loads(SCORE, GRADIENT))
        source.constants(STAGED_BYTES=start, ALWAYS_STAGED=is_always, HAS_DERIVATIVE=self.has_derivative)
        source.constants(IS_MODERATE=self.is_moderate, HAS_MASK=self.has_mask, HAS_BIAS=self.has_bias)
        source.constants(HAS_SCORE_FACTOR=bool(self._factors[SCORE].tensors))
        for name, factors in self._factors.items():
            factor = f"float({literal(factors.number)}) * {name}_factor(Memory<1>{{p}})"
            source.define(f"DEVICE float {name}_scale(const Params& p) {{ return {factor}; }}")
        define_dropout(source, self.dropout)


def define_functions(
    source: Source, scoring: Scoring, dims: Dims, staged: Mapping[Value, list[str]], is_rough: bool = False
) -> dict[Value, str]:
    """Defines a struct for each tensor, whose names it returns, and a function for each possible result."""
    loops = axis_loops(dims)
    walk = Walk(tuple((loops[SIDES.index(side)],) for side in Side), tuple(map(affine, loops)))
    loads = {value: f"In{number}" for number, value in enumerate(scoring.loads(scoring.results.values()))}
    for value, name in loads.items():
        members = staged.get(value, ["static constexpr int STAGED_AT = -1;"])
        Access.broadcast(value, walk).define_input(source, name, Side.COLUMN, 1, *members)
    for name, (dtype, arguments, default) in _FUNCTIONS.items():
        body = _body(source, scoring, name, loads, is_rough) if name in scoring.results else [f"return {default};"]
        parameters = "".join(f", float {argument}" for argument in arguments)
        source.define("\n".join([f"DEVICE {dtype} {name}(const auto& site{parameters}) {{", *indented(body), "}"]))
    return loads


def _slabs(value: Value, keys: int) -> int:
    return ceil_div(keys * TYPES[value.dtype].size, SLAB_BYTES)


def _map(source: Source, number: int, value: Value, queries: int, keys: int) -> list[str]:
    """The members through which TMA loads a tile. It copies bytes, as it would round FLOAT to TF32."""
    size, strides = TYPES[value.dtype].size, broadcast_strides(value.dims, value.strides, 4)
    dims = [dim if stride else 1 for dim, stride in zip((1, 1, *value.dims)[-4:], strides, strict=True)]
    in_bytes = replace(value.viewed((value.nbytes,), (1,)), dtype=DataType_t.UINT8)
    steps = tuple(stride * size or VECTOR_BYTES for stride in strides[2::-1])
    tensor_map = TensorMap(in_bytes, (dims[3] * size, *dims[2::-1]), steps, (SLAB_BYTES, queries, 1, 1))
    outer = (f"int(at[{SIDES[axis].name}])" if strides[axis] else "0" for axis in (2, 1, 0))
    member, coordinates = (
        source.tensor_map(f"staged{number}", tensor_map),
        f"int(at[COLUMN]) * {size}, {', '.join(outer)}",
    )
    return [
        f"static constexpr int SLABS = {_slabs(value, keys)};",
        f"static DEVICE const TensorMap& map(const Params& p) {{ return {member}; }}",
        f"static DEVICE Vec<int, 4> coordinates(const Point& at) {{ return {{{coordinates}}}; }}",
    ]


def _without_factors(scoring: Scoring, value: Value) -> tuple[Value, _Factors]:
    node = scoring.maker(value)
    if node and isinstance(node.op, Pointwise) and node.op.mode is Mode.MUL and value.dtype is DataType_t.FLOAT:
        for rest, other in (node.inputs, node.inputs[::-1]):
            if other in scoring.parameters and prod(other.dims) == 1:
                rest, (number, tensors) = _without_factors(scoring, rest)
                if (factor := number_of(other)) is None:
                    return rest, _Factors(number, (*tensors, other))
                if abs(number * factor) < 2**60:
                    return rest, _Factors(number * factor, tensors)
    return value, _Factors()


def _body(source: Source, scoring: Scoring, name: str, loads: dict[Value, str], is_rough: bool) -> list[str]:
    names = {value: f"site.template get<{struct}>()[0]" for value, struct in loads.items()}
    names |= {value: kind for kind in (PRODUCTS, SCORE_GRADIENT) for value in scoring.placeholders(kind)}
    statements, result = Statements(source, names), scoring.results[name]
    for node in leading_to(scoring.nodes, [result]):
        if isinstance(node.op, Iota):
            side = SIDES[node.op.axis - len(node.op.dims)]
            statements.define(node.outputs[0], f"site.at[{side.name}]" if node.op.dims[node.op.axis] > 1 else "0")
        elif is_rough and name in (SCORE, GRADIENT) and (expression := _rough(node)):
            operands = (f"cast<float>({statements[value]})" for value in node.inputs)
            statements.define(node.outputs[0], expression.format(*operands))
        else:
            statements.compute([node])
    return [
        "const Params& p = site.p;",
        *statements.lines,
        f"return cast<{_FUNCTIONS[name][0]}>({statements[result]});",
    ]


def _rough(node: Node) -> str | None:
    """A quicker expression for a node, whose error is small beside that of the tensor cores' operands."""
    if not isinstance(node.op, Pointwise) or node.arithmetic is not DataType_t.FLOAT:
        return None
    return _ROUGH.get(node.op.mode)
