"""Generates the fused functions: the epilogue that follows every kernel's own work, and prologues."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from frontend.ir import Node, Value
from frontend.ir.group import Group
from frontend.ir.loops import Side, Walk

from .access import VECTOR_BYTES, Access
from .expressions import Statements, declared, define_totals, indented
from .random import define_generators
from .source import Source

Extras = Mapping[Value, str] | None  # a further member of each operand's struct
Storing = Callable[[Source, Sequence[Value], Walk, Extras], dict[Value, str]]  # gives the name of each value's struct
_WIDTH = "Site::WIDTH"


def define_epilogue(
    source: Source, group: Group, walk: Walk, extras: Extras = None, storing: Storing | None = None
) -> None:
    """Defines `epilogue(site, results...)`, which gets its operands from the site and puts its results there.

    `walk` goes through the group's results. The terms of reductions go to `site.fold`, as the struct `Totals`.
    `storing` defines the outputs' structs, if not the plain ones.
    """
    totals = {value for node in group.reductions for value in node.outputs}
    loads = define_loads(source, "In", group.loads, walk, Side.COLUMN, extras)
    results = [value for value in group.stores if value not in totals]
    stores = (storing or _plain_stores)(source, results, walk, extras)
    for function, names in (("each_input", loads), ("each_output", stores)):
        calls = "".join(f" visit({name}{{}});" for name in names.values())
        source.define(f"template <class Visit> DEVICE void {function}(Visit visit) {{{calls} }}")
    generators = define_generators(source, "Late", group.epilogue, walk, Side.COLUMN)
    statements, vectors = _computed(source, group, loads, generators), _vectors(stores)
    statements.assign(vectors)
    before, after = [*_gets(loads), *declared(vectors, _WIDTH)], _puts(stores)
    if group.reductions:
        statements.assign_terms("terms", group.reductions)
        before, after = [*before, f"Vec<Totals, {_WIDTH}> terms;"], [*after, "site.fold(terms);"]
    sums = "".join(f", const auto& result{n}" for n in range(len(group.anchor.outputs) if group.anchor else 0))
    _define(source, "void epilogue", f"{sums}, const auto&... unused", [*before, *statements.loop(_WIDTH), *after])


def define_prologue(source: Source, group: Group, walk: Walk, along: Side) -> None:
    """Defines `prologue(site)`, which returns the group's one result."""
    loads = define_loads(source, "Early", group.loads, walk, along, is_elementwise=False)
    generators = define_generators(source, "Early", group.epilogue, walk, along)
    statements, result = _computed(source, group, loads, generators), {group.stores[0]: "result"}
    statements.assign(result)
    body = [*_gets(loads), *declared(result, _WIDTH), *statements.loop(_WIDTH), "return result;"]
    _define(source, "auto prologue", "", body)


def define_partial_totals(source: Source, reductions: Sequence[Node], walk: Walk, along: Side) -> None:
    """Defines the struct `Totals`, and `put_totals(site, totals)`, which stores partial results for a later kernel."""
    define_totals(source, "Totals", reductions)
    stores = define_stores(source, "Part", [value for node in reductions for value in node.outputs], walk, along)
    statements, vectors = Statements(source, {}), _vectors(stores)
    statements.unpack("totals", reductions)
    statements.assign(vectors)
    body = [*declared(vectors, _WIDTH), *statements.loop(_WIDTH), *_puts(stores)]
    _define(source, "void put_totals", f", const Vec<Totals, {_WIDTH}>& totals", body)


def define_loads(
    source: Source,
    prefix: str,
    values: Iterable[Value],
    walk: Walk,
    along: Side,
    extras: Extras = None,
    is_elementwise: bool = True,
) -> dict[Value, str]:
    names = {value: f"{prefix}{number}" for number, value in enumerate(values)}
    for value, name in names.items():
        pointer = source.pointer(name.lower(), value, is_elementwise=is_elementwise)
        Access.broadcast(value, walk).define(source, name, along, VECTOR_BYTES, pointer, *extra_members(extras, value))
    return names


def define_stores(
    source: Source,
    prefix: str,
    values: Iterable[Value],
    walk: Walk,
    along: Side,
    extras: Extras = None,
) -> dict[Value, str]:
    names = {value: f"{prefix}{number}" for number, value in enumerate(values)}
    for value, name in names.items():
        pointer = source.pointer(name.lower(), value, is_written=True)
        Access(value, walk).define(source, name, along, VECTOR_BYTES, pointer, *extra_members(extras, value))
    return names


def _plain_stores(source: Source, values: Sequence[Value], walk: Walk, extras: Extras) -> dict[Value, str]:
    return define_stores(source, "Out", values, walk, Side.COLUMN, extras)


def extra_members(extras: Extras, value: Value) -> list[str]:
    return [extras[value]] if extras else []


def _computed(source: Source, group: Group, loads: dict[Value, str], generators: dict[Node, str]) -> Statements:
    statements = Statements(source, {value: f"{name}[i]" for value, name in _vectors(loads).items()}, generators)
    for number, value in enumerate(group.anchor.outputs if group.anchor else ()):
        statements.define(value, f"result{number}[i]")
    statements.compute(group.epilogue)
    return statements


def _vectors(structs: dict[Value, str]) -> dict[Value, str]:
    return {value: name.lower() for value, name in structs.items()}


def _gets(loads: dict[Value, str]) -> list[str]:
    return [f"const auto {name.lower()} = site.template get<{name}>();" for name in loads.values()]


def _puts(stores: dict[Value, str]) -> list[str]:
    return [f"site.template put<{name}>({name.lower()});" for name in stores.values()]


def _define(source: Source, head: str, parameters: str, body: list[str]) -> None:
    signature = f"\ntemplate <class Site> DEVICE {head}(const Site& site{parameters}) {{"
    source.define("\n".join([signature, *indented(["const Params& p = site.p;", *body]), "}\n"]))
