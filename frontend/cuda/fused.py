"""Generates the fused pointwise functions: the epilogue that follows every kernel's own work, and prologues."""

from collections.abc import Mapping, Sequence
from math import isinf

from ..dtypes import TYPES
from ..enums import PointwiseMode_t as Mode
from ..ir import Node, Value
from ..loops import Side, Walk
from ..ops.pointwise import Pointwise
from ..planning.fuse import Group
from .access import VECTOR_BYTES, Access
from .source import Source

# Roughly the instructions that an element costs, where that is more than one.
_COSTLY = 14
_CHEAP = {Mode.IDENTITY, Mode.ADD, Mode.SUB, Mode.MUL, Mode.MAX, Mode.MIN, Mode.NEG, Mode.ABS, Mode.RELU_FWD}


def instructions(nodes: Sequence[Node]) -> int:
    functions = [node.op for node in nodes if isinstance(node.op, Pointwise)]
    return sum(1 if op.mode in _CHEAP else 2 if op.function.integers else _COSTLY for op in functions)


def define_epilogue(
    source: Source,
    group: Group,
    walk: Walk,
    load_extras: Mapping[Value, str] | None = None,
    store_extras: Mapping[Value, str] | None = None,
) -> None:
    """Defines `epilogue(site, results...)`, which gets its operands from the site and puts its results there.

    `walk` goes through the group's results. The extras are further members of the operands' structs.
    """
    loads = _define_loads(source, "In", group, walk, Side.COLUMN, load_extras or {})
    stores = {value: f"Out{number}" for number, value in enumerate(group.stores)}
    for value, name in stores.items():
        pointer = source.pointer(name.lower(), value, is_written=True)
        extras = filter(None, [(store_extras or {}).get(value)])
        Access(value, walk).define(source, name, Side.COLUMN, VECTOR_BYTES, pointer, *extras)
    for function, names in (("each_input", loads), ("each_output", stores)):
        calls = "".join(f" visit({name}{{}});" for name in names.values())
        source.define(f"template <class Visit> DEVICE void {function}(Visit visit) {{{calls} }}")
    puts = [f"site.template put<{name}>({name.lower()});" for name in stores.values()]
    source.define(_function("void epilogue", group, loads, stores, puts))


def define_prologue(source: Source, group: Group, walk: Walk, along: Side) -> None:
    """Defines `prologue(site)`, which returns the group's one result."""
    loads = _define_loads(source, "Early", group, walk, along, {}, is_elementwise=False)
    source.define(_function("auto prologue", group, loads, {group.stores[0]: "Result"}, ["return result;"]))


def _define_loads(
    source: Source,
    prefix: str,
    group: Group,
    walk: Walk,
    along: Side,
    extras: Mapping[Value, str],
    is_elementwise: bool = True,
) -> dict[Value, str]:
    names = {value: f"{prefix}{number}" for number, value in enumerate(group.loads)}
    for value, name in names.items():
        pointer = source.pointer(name.lower(), value, is_elementwise=is_elementwise)
        members = filter(None, [extras.get(value)])
        Access.broadcast(value, walk).define(source, name, along, VECTOR_BYTES, pointer, *members)
    return names


def _function(head: str, group: Group, loads: dict[Value, str], stores: dict[Value, str], ending: list[str]) -> str:
    names, steps = {value: f"{name.lower()}[i]" for value, name in loads.items()}, list[str]()

    def compute(value: Value, expression: str) -> None:
        """Every tensor is rounded to its type, even if it is never stored."""
        names[value], dtype = f"t{len(steps)}", TYPES[value.dtype].cuda
        steps.append(f"const {dtype} {names[value]} = cast<{dtype}>({expression});")

    results = group.anchor.outputs if group.anchor else ()
    for number, value in enumerate(results):
        compute(value, f"result{number}[i]")
    for node in group.epilogue:
        compute(node.outputs[0], _expression(node, [names[value] for value in node.inputs]))
    parameters = "".join(f", const auto& result{number}" for number in range(len(results)))
    body = [
        *(f"const auto {name.lower()} = site.template get<{name}>();" for name in loads.values()),
        *(f"Vec<{TYPES[value.dtype].cuda}, Site::WIDTH> {name.lower()};" for value, name in stores.items()),
        "#pragma unroll",
        "for (int i = 0; i < Site::WIDTH; ++i) {",
        *(f"  {step}" for step in steps),
        *(f"  {name.lower()}[i] = {names[value]};" for value, name in stores.items()),
        "}",
        *ending,
    ]
    signature = f"\ntemplate <class Site> DEVICE {head}(const Site& site{parameters}, const auto&... unused) {{"
    return "\n".join([signature, *(f"  {line}" for line in body), "}\n"])


def _expression(node: Node, inputs: list[str]) -> str:
    assert isinstance(node.op, Pointwise)
    dtype = TYPES[node.arithmetic].cuda
    parameters = [f"{dtype}({_literal(value)})" for value in node.op.typed_parameters(node.arithmetic).tolist()]
    return node.op.function.cuda.format(*(f"cast<{dtype}>({name})" for name in inputs), *parameters)


def _literal(value: float) -> str:
    if isinstance(value, int):
        return f"{value % 2**64}ull"
    return repr(value).replace("inf", "infinity()") if isinf(value) else repr(value)
