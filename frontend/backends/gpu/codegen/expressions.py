"""Turns pointwise and reduction nodes into C++ statements, for the fused work of every kernel."""

from collections.abc import Iterable, Mapping, Sequence
from math import isinf, isnan

from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.ir import Node, Value
from frontend.ir.dtypes import FLOATING, TYPES
from frontend.ops.monoid import Monoid, Reduce
from frontend.ops.pointwise import Pointwise, keeps_bits
from frontend.ops.rng import Random

from .access import struct
from .source import Source

# Roughly the instructions that an element costs, where that is more than one.
_COSTLY, _MOMENTS, _RANDOM = 14, 7, 24
_CHEAP = {Mode.IDENTITY, Mode.ADD, Mode.SUB, Mode.MUL, Mode.MAX, Mode.MIN, Mode.NEG, Mode.ABS, Mode.RELU_FWD}


def instructions(nodes: Iterable[Node]) -> int:
    def each(node: Node) -> int:
        if isinstance(node.op, Pointwise):
            function = node.op.function
            return function.instructions or (1 if node.op.mode in _CHEAP else 2 if function.integers else _COSTLY)
        if isinstance(node.op, Random):
            return _RANDOM + 2 * _COSTLY * node.op.is_normal
        return _MOMENTS if isinstance(node.op, Reduce) and node.op.monoid is Monoid.MOMENTS else 1

    return sum(map(each, nodes))


class Statements:
    """The body of a loop over the elements `i` of some vectors."""

    def __init__(self, source: Source, names: Mapping[Value, str], generators: Mapping[Node, str] = {}) -> None:
        """The `generators` are those of `define_generators`, which draw for the elements of `site`."""
        self._source, self._names, self._generators = source, dict(names), generators
        self._widened: dict[Value, str] = {}  # the same numbers as floats
        self._before_loop: list[str] = []
        self.lines: list[str] = []

    def __getitem__(self, value: Value) -> str:
        if not value.is_scalar:
            return self._names[value]
        if value.data is None:
            return self._source.scalar(value)
        number = value.data.flat[0]
        return f"cast<{TYPES[value.dtype].cuda}>({literal(float(number) if value.dtype in FLOATING else int(number))})"

    def define(self, value: Value, expression: str) -> None:
        """Names an expression, rounded to the value's type even if the value is never stored."""
        self._names[value], dtype = f"t{len(self.lines)}", TYPES[value.dtype].cuda
        if value.dtype is DataType_t.BFLOAT16:  # a store and a later computation each have a faster way to round
            self._widened[value], exact = f"wide{len(self.lines)}", f"exact{len(self.lines)}"
            self.lines.append(f"const auto {exact} = {expression};")
            self.lines.append(f"const float {self._widened[value]} = round_to_bf16({exact});")
            expression = exact
        self.lines.append(f"const {dtype} {self[value]} = cast<{dtype}>({expression});")

    def compute(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if keeps_bits(node):
                self.define(node.outputs[0], self[node.inputs[0]])
            elif isinstance(node.op, Pointwise):
                numbers = node.op.typed_parameters(node.arithmetic).tolist()
                parameters = [f"{TYPES[node.arithmetic].cuda}({literal(number)})" for number in numbers]
                self.define(node.outputs[0], node.op.function.cuda.format(*self._operands(node), *parameters))
            elif node in self._generators:
                name, (seed, offset) = f"random{len(self.lines)}", map(self.__getitem__, node.inputs)
                self._before_loop.append(f"{self._generators[node]} {name};")
                self.define(node.outputs[0], f"{name}.next(site, i, {seed}, {offset})")

    def assign(self, vectors: Mapping[Value, str]) -> None:
        self.lines += [f"{name}[i] = {self[value]};" for value, name in vectors.items()]

    def assign_terms(self, vector: str, reductions: Sequence[Node]) -> None:
        """Assigns the element's contribution to each reduction, as the struct that `define_totals` made."""
        terms = ", ".join(f"{{{', '.join(self._operands(node))}}}" for node in reductions)
        self.lines.append(f"{vector}[i] = {{{terms}}};")

    def unpack(self, vector: str, reductions: Sequence[Node]) -> None:
        for number, node in enumerate(reductions):
            fields = ("count", "mean", "squares") if len(node.outputs) > 1 else ("value",)
            for value, field in zip(node.outputs, fields, strict=True):
                self.define(value, f"{vector}[i].member{number}.{field}")

    def loop(self, length: str) -> list[str]:
        head = f"for (int i = 0; i < {length}; ++i) {{"
        return [*self._before_loop, "#pragma unroll", head, *indented(self.lines), "}"]

    def _operands(self, node: Node) -> list[str]:
        return [f"cast<{TYPES[node.arithmetic].cuda}>({self._widened.get(v) or self[v]})" for v in node.inputs]


def define_totals(source: Source, name: str, reductions: Sequence[Node]) -> None:
    """Defines a struct that joins the states of several reductions into one; see monoids.cuh."""
    ops = [(node.op, TYPES[node.arithmetic].cuda) for node in reductions if isinstance(node.op, Reduce)]
    members = [f"{op.monoid.value}<{dtype}> member{number};" for number, (op, dtype) in enumerate(ops)]
    merged = ", ".join(f"member{number}.with(other.member{number})" for number in range(len(ops)))
    members.append(f"DEVICE {name} with(const {name}& other) const {{ return {{{merged}}}; }}")
    counting = [n for n, node in enumerate(reductions) if len(node.inputs) > 1 and node.inputs[0].is_scalar]
    counts = "".join(f" member{number}.count = other.member{number}.count;" for number in counting)
    source.define(struct(name, [*members, f"DEVICE void count_like(const {name}& other) {{{counts} }}"]))


def total_words(reductions: Iterable[Node]) -> int:
    """The 32-bit registers that the states of these reductions take."""
    return sum(len(node.outputs) * TYPES[node.arithmetic].size // 4 for node in reductions)


def declared(vectors: Mapping[Value, str], length: str) -> list[str]:
    return [f"Vec<{TYPES[value.dtype].cuda}, {length}> {name};" for value, name in vectors.items()]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def literal(number: float) -> str:
    if isinstance(number, int):
        return f"i64({number % 2**64}ull)"
    if isnan(number):
        return "reinterpret<float>(0x7FC00000u)"
    return repr(number).replace("inf", "infinity()") if isinf(number) else repr(number)
