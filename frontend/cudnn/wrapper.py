"""cuDNN's `Graph`: operations take arrays, leaving the block builds, and the graph is then a function."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, Self

from frontend.declaration.reshaping import Override
from frontend.enums import DataType_t
from frontend.ir import Role, Value
from frontend.ir.dtypes import TYPES

from .buffers import as_declared
from .enums import heur_mode
from .errors import translated
from .handles import create_handle, get_stream, handle_of, set_stream
from .plans import overrides
from .running import pygraph
from .tensors import tensor

_BLOCKED = ("validate", "build", "create_execution_plan", "check_support", "execute")  # prefixes
_own_handle = cache(create_handle)


def get_default_handle(stream: int | None = None) -> int:
    """A handle on PyTorch's current stream."""
    import torch

    if handle_of(_own_handle()).device != "cpu":
        set_stream(_own_handle(), torch.cuda.current_stream().cuda_stream if stream is None else stream)
    return _own_handle()


class Graph:
    """An input's port is `node::keyword` or `node::position`, and an output's its tensor's name."""

    def __init__(
        self,
        *,
        handle: int | str | None = None,
        inputs: Sequence[Any] | None = None,
        outputs: Sequence[Any] | None = None,
        heuristics: Sequence[heur_mode] | None = None,
        workspace_alloc: bool = True,
        **pygraph_keywords: Any,
    ) -> None:
        self._graph = pygraph(handle=handle if isinstance(handle, int) else None, **pygraph_keywords)
        self._handle, self._modes, self._allocates = handle, heuristics or [heur_mode.A], workspace_alloc
        self._order = inputs or (), outputs or ()
        self._workspace: Any = None
        self._uses, self._names = Counter[str](), set[str]()
        self._arrays: dict[int, tuple[Any, tensor]] = {}  # by id(array); holding the array keeps that id unique
        self._ports: dict[str, tensor] = {}

    def __enter__(self) -> Self:
        if self._graph.get_execution_plan_count():
            raise RuntimeError("the graph is already built")
        return self

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        if error_type is None:
            self._graph.build(self._modes)
            if self._allocates:
                self._workspace = self._empty([self._graph.get_workspace_size()], [1], DataType_t.UINT8)
            if any(self._order):
                self.set_io_tuples(*self._order)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        method = getattr(self._graph, name)
        if name.startswith(_BLOCKED):
            raise RuntimeError(f"the Graph wrapper builds and runs by itself, so {name} cannot be called on it")
        return partial(self._add_node, name) if hasattr(method, "orders") else method

    def set_io_tuples(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Sets the order of the arguments and of the results, by port, name, uid, tensor or array."""
        self._order = inputs, outputs
        if self._graph.get_execution_plan_count():
            self._order = [self._find(key) for key in inputs], [self._find(key) for key in outputs]
            listed = [*self._order[0], *self._order[1]]
            if wrong := [own for own in listed if own.get_is_virtual() or listed.count(own) > 1]:
                raise ValueError(f"{wrong[0].get_name()!r} is virtual, or is listed twice")
            if unwritten := [
                own for own in self._order[1] if not self._graph._graph.declaration.is_produced(own._fluent)
            ]:
                raise ValueError(f"{unwritten[0].get_name()!r} is listed as an output, but nothing writes it")
            if missing := [own for own in self._bound() if own not in listed]:
                raise ValueError(f"{missing[0].get_name()!r} is listed neither as an input nor as an output")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Takes the inputs in order and returns the outputs; or takes a dict, and adds the outputs that it lacks."""
        if not self._graph.get_execution_plan_count():
            raise RuntimeError("the graph cannot be called until its block has ended")
        if len(arguments) == 1 and isinstance(given := arguments[0], dict):
            pack = {own: array for key, array in given.items() if (own := self._lookup(key))}
            given.update({self._port_of(own): array for own, array in self._execute(pack, **keywords).items()})
            return given
        inputs, outputs = self._order
        if len(arguments) != len(inputs) or not outputs:
            raise ValueError(f"got {len(arguments)} arguments, but set_io_tuples has listed {len(inputs)} inputs")
        results = self._execute(dict(zip(inputs, arguments, strict=True)), **keywords)
        return results[outputs[0]] if len(outputs) == 1 else [results[own] for own in outputs]

    def _add_node(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        node = keywords.setdefault("name", f"{method}.{self._uses[method]}")
        if node in self._names:
            raise ValueError(f"two nodes are named {node!r}")
        self._uses[method] += 1
        self._names.add(node)
        results = getattr(self._graph, method)(
            *(self._declared(value, f"{node}::{position}") for position, value in enumerate(arguments)),
            **{keyword: self._declared(value, f"{node}::{keyword}") for keyword, value in keywords.items()},
        )
        self._ports |= {own.get_name(): own for own in (results if isinstance(results, list) else [results]) if own}
        return results

    def _declared(self, value: Any, port: str) -> Any:
        if type(value) in (tuple, list):
            return type(value)(self._declared(item, f"{port}::{position}") for position, item in enumerate(value))
        if hasattr(value, "__dlpack__"):
            if id(value) not in self._arrays:
                self._arrays[id(value)] = value, self._graph.tensor_like(value)
            value = self._arrays[id(value)][1]
        if isinstance(value, tensor):
            self._ports[port] = value
        return value

    def _lookup(self, key: Any) -> tensor | None:
        if isinstance(key, str | int):
            return self._ports.get(str(key)) or self._graph.find_tensor(key)
        return key if isinstance(key, tensor) else self._arrays.get(id(key), (None, None))[1]

    def _find(self, key: Any) -> tensor:
        if own := self._lookup(key):
            return own
        raise ValueError(f"the graph has no tensor for {key!r}; its ports are {', '.join(self._ports)}")

    def _bound(self, changes: Sequence[Override] = ()) -> dict[tensor, Value]:
        """The inputs and outputs, each with the shape, strides and type that the plan expects."""
        signature = self._graph._graph.compilation.runner_for({}, tuple(changes)).signature
        by_uid = {signature.tensors[value].uid: value for value in (*signature.inputs, *signature.outputs)}
        declared = self._graph._graph.declaration.tensors
        return {self._graph._wrapped(own): by_uid[own.uid] for own in declared if own.uid in by_uid}

    def _port_of(self, own: tensor) -> str:
        return next((port for port, other in self._ports.items() if other is own), own.get_name())

    def _empty(self, dims: Sequence[int], strides: Sequence[int], dtype: DataType_t) -> Any:
        import torch

        device = self._graph._graph.compilation.backend.name
        return torch.empty_strided(dims, strides, dtype=getattr(torch, TYPES[dtype].name), device=device)

    @translated
    def _execute(
        self,
        given: dict[tensor, Any],
        handle: int | None = None,
        workspace: Any = None,
        override_uids: Sequence[int] | None = None,
        override_shapes: Sequence[Sequence[int]] | None = None,
        override_strides: Sequence[Sequence[int]] | None = None,
    ) -> dict[tensor, Any]:
        """Runs the graph, and returns the outputs that it had to allocate."""
        handle = handle or (self._handle if isinstance(self._handle, int) else get_default_handle())
        shapes = override_uids, override_shapes, override_strides
        pack, allocated = dict[Any, Any](given), {}
        for own, value in self._bound(overrides(*shapes)).items():
            if given.get(own) is not None:
                pack[own] = as_declared(value, given[own], get_stream(handle))
            elif value.role is Role.OUTPUT:
                pack[own] = allocated[own] = self._empty(value.dims, value.strides, value.dtype)
        self._graph.execute(pack, self._workspace if workspace is None else workspace, handle, *shapes)
        return allocated
