"""Turns PyTorch's symbolic sizes into named sizes, in a copy of an FX graph."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from frontend.ir.layout import ceil_div, round_up
from frontend.ir.sizes import Size, is_fixed, maximum, minimum
from frontend.ir.variables import Bounds
from frontend.runtime.dispatch import Point

from .equalities import confined_symbols, solved_symbols

_Expression = Any  # an int, or one of SymPy's
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_UNBOUNDED = 2**40  # PyTorch's upper bounds beyond this only say that a size fits an int64
# By the name of its class in SymPy or PyTorch, each function of integers that sizes have too.
_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    **dict.fromkeys(["Pow", "PowByNatural"], lambda a, b: a ** int(b)),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], lambda a, b: a // b),
    **dict.fromkeys(["Mod", "PythonMod"], lambda a, b: a % b),
    "CeilDiv": ceil_div,
    "Max": maximum,
    "Min": minimum,
}


class TensorMeta(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    starts_storage: bool = False  # whether its storage offset is known to be 0

    @property
    def size(self) -> int:
        return prod(self.shape)


def meta_of(node: fx.Node) -> TensorMeta:
    """The result of a node for which `has_meta` holds."""
    meta: TensorMeta = node.meta["tensor"]
    return meta


def has_meta(node: fx.Node) -> bool:
    """Whether a node of `with_sizes` gives one plain strided tensor whose sizes do not depend on data."""
    return "tensor" in node.meta


def mark_misshapen(graph: fx.Graph) -> None:
    """PyTorch 2.11 traces `_unique`, which index_fill's gradient uses, on zeros. The shapes that follow are wrong.

    This runs on the joint graph, so that a saved tensor carries its mark into the backward pass.
    """
    for node in graph.nodes:
        if node.target is torch.ops.aten._unique.default or any(
            x.meta.get("is_misshapen") for x in node.all_input_nodes
        ):
            node.meta["is_misshapen"] = True


class SymbolicGraph:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._tensors: dict[str, TensorMeta] = {}  # by node name, with expressions for sizes and strides
        self._numbers: dict[str, _Expression] = {}
        shape_env = None
        # Numbers that follow from a tensor's contents are left to PyTorch, with the assertions on them.
        from_data: set[fx.Node] = set()
        for node in graph.nodes:
            if _DATA_DEPENDENT & set(getattr(node.target, "tags", ())) or from_data.intersection(node.all_input_nodes):
                from_data.add(node)
            if _is_plain(value := node.meta.get("val")) and not node.meta.get("is_misshapen"):
                shape, strides = (tuple(map(_expression, sizes)) for sizes in (value.shape, value.stride()))
                starts_storage = _expression(value.storage_offset()) == 0
                self._tensors[node.name] = TensorMeta(shape, strides, value.dtype, value.device, starts_storage)
                shape_env = shape_env or value.fake_mode.shape_env
            elif isinstance(value, _SYMBOLIC) and node not in from_data and not _is_ragged(value):
                self._numbers[node.name] = _expression(value)
        self._sources = self._find_sources()
        if solved := solved_symbols(shape_env, self._sources):
            self._substitute(solved)
        sizes = {size for x in self._tensors.values() for size in x.shape}
        self._confined = confined_symbols(shape_env, self._sources, sizes)  # these are pinned
        self._names = {symbol: f"size{number}" for number, symbol in enumerate(self._sources)}
        self.bounds = {name: _bounds(symbol, shape_env) for symbol, name in self._names.items()}

    def point_of(self, arguments: Sequence[Any]) -> Point:
        """The value of each named size in a call."""
        return tuple(
            getattr(arguments[position], method)(axis) if method else arguments[position]
            for position, method, axis in self._sources.values()
        )

    def point_given(self, symbols: Mapping[_Expression, int]) -> Point:
        """The named sizes for some values of PyTorch's symbols. One that depends on data gets an example."""
        sizes = [_evaluated(expression, symbols, may_pin=True) for expression in self._sources]
        return tuple(b.example() if size is None else size for size, b in zip(sizes, self.bounds.values(), strict=True))

    def is_implied(self, position: int, name: str) -> bool:
        """Whether an argument is a plain tensor whose sizes follow from the other arguments."""
        meta, known = self._tensors.get(name), dict.fromkeys(self._sources, 2)
        if not meta or any(position == source[0] for source in self._sources.values()):
            return False
        return all(_evaluated(size, known, True) is not None for size in meta.shape + meta.strides)

    def meta_at(self, name: str, point: Point) -> TensorMeta:
        """A tensor's layout in a call."""
        meta, known = self._tensors[name], dict(zip(self._sources, point, strict=True))
        shape, strides = (tuple(_evaluated(size, known, True) for size in part) for part in meta[:2])
        return meta._replace(shape=shape, strides=strides)

    def with_sizes(self, sizes: Mapping[str, int], is_read: Callable[[fx.Node], bool]) -> fx.Graph:
        """A copy in which numbers are literal ints or Sizes, and tensors have a `TensorMeta`.

        A number that no Size can express stays a node, unless a node that `is_read` needs its value.
        """
        known = {s: int(sizes[name]) if s in self._confined else sizes[name] for s, name in self._names.items()}
        graph, copies = fx.Graph(), dict[fx.Node, Any]()
        # In a GPU's graph, no size is pinned for the sake of an operator on the CPU.
        uses_gpu = any(x.device.type == "cuda" for x in self._tensors.values())
        on_cpu = {name for name, x in self._tensors.items() if uses_gpu and x.device.type == "cpu"}
        for node in self._graph.nodes:
            number = None
            if node.name in self._numbers:
                is_needed = any(is_read(user) and user.name not in on_cpu for user in node.users)
                number = _evaluated(self._numbers[node.name], known, may_pin=is_needed)
            if number is None or node.op == "placeholder":
                copy = graph.node_copy(node, copies.__getitem__)
                copy.meta = {}  # a graph from the disk cache has none of PyTorch's metadata, so no plan may rely on it
            copies[node] = copy if number is None else number
            if meta := self._tensors.get(node.name):
                shape, strides = (tuple(_evaluated(size, known, True) for size in part) for part in meta[:2])
                if not any(size is None for size in shape + strides):
                    copy.meta["tensor"] = meta._replace(shape=shape, strides=strides)
        graph.eliminate_dead_code()
        return graph

    def _substitute(self, solved: Mapping[_Expression, _Expression]) -> None:
        def rewritten(size: _Expression) -> _Expression:
            return size if isinstance(size, int) else size.xreplace(solved)

        for name, x in self._tensors.items():
            shape, strides = (tuple(map(rewritten, part)) for part in x[:2])
            self._tensors[name] = x._replace(shape=shape, strides=strides)
        self._numbers = {name: rewritten(number) for name, number in self._numbers.items()}
        self._sources = {rewritten(each): source for each, source in self._sources.items() if each not in solved}

    def _find_sources(self) -> dict[_Expression, tuple[int, str, int]]:
        """For each symbol: an argument's position and, if that is a tensor, the method and axis that give the value.

        A symbol that the graph never uses has none, so that it does not split the size classes.
        """
        arguments = list(enumerate(self._graph.find_nodes(op="placeholder")))
        tensors = [(position, self._tensors[node.name]) for position, node in arguments if node.name in self._tensors]
        found: list[tuple[_Expression, tuple[int, str, int]]]
        found = [(size, (position, "size", axis)) for position, x in tensors for axis, size in enumerate(x.shape)]
        found += [
            (self._numbers[node.name], (position, "", 0)) for position, node in arguments if node.name in self._numbers
        ]
        found.sort(key=lambda each: arguments[each[1][0]][1].name.startswith("tangents"))  # these may be missing
        # Inputs are copied if their strides are not those traced, so only a stride with its own symbol is a source.
        strides = [(step, (position, "stride", axis)) for position, x in tensors for axis, step in enumerate(x.strides)]
        used = [size for x in self._tensors.values() for size in (*x.shape, *x.strides)]
        used += [self._numbers[node.name] for node in self._graph.nodes if node.name in self._numbers and node.users]
        symbols = set().union(*(getattr(each, "free_symbols", ()) for each in set(used)))
        sources: dict[_Expression, tuple[int, str, int]] = {}
        for expression, source in found + strides:
            if expression in symbols and expression.is_integer:
                sources.setdefault(expression, source)
        # A backward graph may get an expression, such as s // 2, without its symbol.
        for expression, source in found:
            if getattr(expression, "free_symbols", set()) - sources.keys() and expression.is_integer:
                sources.setdefault(expression, source)
        return sources


def _is_plain(value: Any) -> bool:
    is_strided = torch.is_tensor(value) and value.layout == torch.strided
    return is_strided and not value.is_nested and not is_traceable_wrapper_subclass(value)


def _is_ragged(number: Any) -> bool:
    """The size of a jagged tensor's ragged axis is a symbol that has no value."""
    return isinstance(hint := number.node.hint, torch.SymInt) and hint.node.is_nested_int()


def _bounds(symbol: _Expression, shape_env: Any) -> Bounds:
    """What PyTorch's guards say of a symbol: its range, and the divisors that views of its axis require."""
    if not (known := shape_env and shape_env.var_to_range.get(symbol)):
        return Bounds()
    lower, upper = int(max(float(known.lower), 0)), float(known.upper)
    divisors = (each.args[1] for each in shape_env.divisible if each.args[:1] == (symbol,))
    step = math.lcm(*(int(divisor) for divisor in divisors if divisor.is_Integer))
    return Bounds(round_up(lower, step), int(upper) // step * step if upper < _UNBOUNDED else None, step)


def _expression(number: Any) -> _Expression:
    return number.node.expr if isinstance(number, _SYMBOLIC) else number


def _evaluated(expression: _Expression, known: Mapping[_Expression, int], may_pin: bool) -> Any:
    """A Python number or a Size. None if a symbol is unknown, or if it would have to pin sizes and may not."""
    if isinstance(expression, int) or expression in known:
        return known.get(expression, expression)
    if (function := _FUNCTIONS.get(type(expression).__name__)) and expression.is_integer:
        operands = [_evaluated(operand, known, may_pin) for operand in expression.args]
        if all(isinstance(operand, int | Size) for operand in operands):
            return reduce(function, operands)
    needed = {each: size for each, size in known.items() if expression.has(each)}
    if not (may_pin or is_fixed(*needed.values())):
        return None
    value = expression.xreplace({each: sympy.Integer(int(size)) for each, size in needed.items()})
    if value.is_Boolean:
        return None if value.free_symbols else bool(value)
    return int(value) if value.is_Integer else float(value) if value.is_Float else None
