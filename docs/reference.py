"""Writes reference.md from the code: `python docs/reference.py`. A test fails while the two differ."""

import inspect
from collections.abc import Iterator
from enum import Enum
from itertools import pairwise
from pathlib import Path

import frontend as fe
from frontend.api.builder.attention import AttentionMethods
from frontend.api.builder.core import Core
from frontend.api.builder.gradients import Differentiation
from frontend.api.builder.indexing import Indexing
from frontend.api.builder.language import Language
from frontend.api.builder.norms import Norms
from frontend.api.builder.ordering import Ordering
from frontend.api.builder.pointwise import PointwiseMethods
from frontend.declaration.attributes import NodeAttributes
from frontend.ops.functions import FUNCTIONS

PAGE = Path(__file__).with_suffix(".md")
GRAPH_SECTIONS = {
    "Settings, tensors, matmul and convolution": Core,
    "Moving elements, and pooling": Indexing,
    "Cumulative sums, sorting and searching": Ordering,
    "Language models": Language,
    "Reductions and norms": Norms,
    "Attention": AttentionMethods,
    "Pointwise": PointwiseMethods,
    "Gradients": Differentiation,
}
# Graph's own methods are cut into sections, each of which starts at one of these.
FIRST_METHODS = {
    "validate": "Stages, plans and engines",
    "get_workspace_size": "Running and saving",
    "explain": "Seeing inside",
}


def page() -> str:
    return "\n\n".join(_sections()) + "\n"


def _sections() -> Iterator[str]:
    yield "# Reference"
    yield "Generated from the code by `python docs/reference.py`. [Operations](operations.md) has the rules."
    yield f"## Graph\n\n{_text(fe.Graph)}"
    for title, owner in GRAPH_SECTIONS.items():
        yield f"### {title}"
        if owner is PointwiseMethods:
            yield _pointwise()
        else:
            yield _methods(vars(owner))
    own = list(vars(fe.Graph).items())
    starts = [number for number, (name, _) in enumerate(own) if name in FIRST_METHODS]
    for start, end in pairwise([*starts, None]):
        yield f"### {FIRST_METHODS[own[start][0]]}\n\n{_methods(dict(own[start:end]))}"
    tensor = _members(fe.Tensor_attributes)
    yield f"## Tensor_attributes\n\n{_text(fe.Tensor_attributes)}\n\n{_methods(tensor)}"
    properties = [[f"`{name}`", _text(p)] for name, p in tensor.items() if isinstance(p, property) and name[0] != "_"]
    yield _table(["Property", "What it is"], properties)
    yield f"## Attributes of nodes\n\nAll of them have these.\n\n{_methods(common := _members(NodeAttributes))}"
    classes = [value for name in fe.__all__ if inspect.isclass(value := getattr(fe, name)) and value.__name__ == name]
    for kind in (kind for kind in classes if issubclass(kind, NodeAttributes)):
        own = {name: member for name, member in _members(kind).items() if name not in common}
        yield f"### {kind.__name__}\n\n{_text(kind)}\n\n{_methods(own)}".strip()
    yield f"## Handle\n\n{_methods({'create_handle': fe.create_handle} | _members(fe.Handle))}"
    methods = _members(fe.Network) | {"load": fe.Network.load.__func__}
    yield f"## Network\n\n{_text(fe.Network)}\n\n{_methods(methods)}"
    enums = [
        [f"`{kind.__name__}`", " ".join(kind.__members__), _text(kind)] for kind in classes if issubclass(kind, Enum)
    ]
    yield f"## Enumerations\n\n{_table(['Name', 'Members', 'Meaning'], enums)}"


def _pointwise() -> str:
    """Each method is declared once, to learn its mode."""
    rows, others = [], {name: vars(PointwiseMethods)[name] for name in ("pointwise", "gen_index")}
    for name, method in vars(PointwiseMethods).items():
        if not name.startswith("_") and name not in others:
            operands = [p for p in inspect.signature(method).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
            method(graph := fe.Graph(), *[1] * len(operands[1:]))
            function = FUNCTIONS[mode := graph.declaration.nodes[0].attributes.mode]
            types = "Any, giving BOOLEAN" if function.is_test else "Any" if function.integers else "Floating"
            types = "Integers" if function.is_bitwise else types
            rows.append([_call(name, method), mode.name, types, _text(method)])
    remark = "These also take `name` and `compute_data_type`, and any operand may be a Python number."
    return "\n\n".join([_methods(others), remark, _table(["Method", "Mode", "Computes in", "Result"], rows)])


def _members(kind: type) -> dict[str, object]:
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("frontend")]
    return {name: member for base in ours for name, member in vars(base).items()}


def _methods(members: dict[str, object]) -> str:
    rows = [
        [_call(name, member), _text(member) if name == member.__name__ else f"Another name for `{member.__name__}`."]
        for name, member in members.items()
        if inspect.isfunction(member) and not name.startswith(("_", "model_"))
    ]
    return _table(["Method", "What it does"], rows) if rows else ""


def _call(name: str, function: object) -> str:
    def spelled(parameter: inspect.Parameter) -> str:
        text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        default = parameter.default[0] if isinstance(parameter.default, tuple) else parameter.default
        shown = f"[{default}]" if isinstance(parameter.default, tuple) else repr(default) if default == "" else default
        return text if default is parameter.empty else f"{text}={shown}"

    parameters = (p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls", "node"))
    return f"`{name}({', '.join(map(spelled, parameters))})`"


def _text(documented: object) -> str:
    assert documented.__doc__, f"{documented} has no docstring"
    return " ".join(documented.__doc__.split()).replace("*", r"\*").replace("<", r"\<")


def _table(heading: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
