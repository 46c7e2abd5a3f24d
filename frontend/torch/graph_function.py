"""`function`: a graph as a differentiable PyTorch operator.

Dynamo sees one operator, `call_graph`. AOTAutograd traces through that, down to a `run_pass` in each of its graphs.
Both name their graph by a digest, so what PyTorch caches on disk for one graph never serves another.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.autograd.function import once_differentiable

from frontend.api.graph import Graph
from frontend.declaration.declaration import Declaration
from frontend.errors import FrontendError, GraphNotSupportedError, bad_buffer, expect
from frontend.files import graph_file
from frontend.planner.selection import Selection
from frontend.runtime import disk_cache
from frontend.runtime.binding import Signature
from frontend.runtime.named_sizes import SizeReader

from .graph_passes import Pass, Passes, layout_of, ports_of


def function(graph: Graph) -> Callable[..., Any]:
    """The graph as a function of PyTorch tensors, which autograd and `torch.compile` see through.

    It takes the inputs in the order of their declaration, or by name. It returns the output, or a tuple of them.
    """
    expect(graph, Graph, "function")
    if graph.has_operation_graph:
        graph.compilation.check_declared("a PyTorch function")
    operator = _Operator(graph.validate().declaration.copy()[0], graph.selection)
    operator = _OPERATORS.setdefault(operator.key, operator)

    def call_graph(*by_position: Any, **by_name: Any) -> Any:
        tensors = operator.arranged(by_position, by_name)
        # A result in place of an input is written afterwards, and the backward pass may need the old values.
        homes = [(tensors[x], y) for x, y in operator.updates]
        for x, _ in operator.updates:
            tensors[x] = tensors[x].clone()
        outputs = torch.ops.frontend.call_graph(operator.key, tensors)
        for home, y in homes:
            home.copy_(outputs[y].detach())
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return call_graph


class _Operator:
    def __init__(self, graph: Declaration, selection: Selection) -> None:
        graph.attributes.is_dynamic_shape_enabled, values = False, graph.validated().values
        inputs, outputs = ports_of(graph)
        self._inputs, self._values, self.output_count = inputs, [values[x] for x in inputs], len(outputs)
        if ragged := [value.name for value in values.values() if value.ragged_offset]:
            raise GraphNotSupportedError(
                f"a PyTorch function takes no ragged tensor, such as {ragged[0]!r}; use execute"
            )
        if packed := [value.name for value in graph.lowered().four_bit]:
            raise GraphNotSupportedError(
                f"a PyTorch function takes no tensor of 4 bits, such as {packed[0]!r}; use run"
            )
        if all(value.is_by_value for value in self._values):
            raise GraphNotSupportedError("a PyTorch function needs an input in memory, which tells its device")
        self._names = [x.name for x in inputs]
        self._is_by_value = [value.is_by_value for value in self._values]
        homes = [(values[y].in_place_of, position) for position, y in enumerate(outputs)]
        self.updates = [(self._values.index(home), position) for home, position in homes if home]
        self._reader = SizeReader(Signature(values, ()), graph.named_sizes())
        self.passes = cache(lambda wanted: Passes(graph, selection, wanted))
        references = [str(id(node.attributes.reference)) for node in graph.nodes if node.kind == "custom_kernel"]  # type: ignore[attr-defined]
        self.key = disk_cache.digest(disk_cache.sources(), graph_file.dump(graph), repr(selection), *references)

    def arranged(self, by_position: Sequence[Any], by_name: dict[str, Any]) -> list[torch.Tensor]:
        """A tensor for each input. Dynamo traces this."""
        rest = self._names[len(by_position) :]
        if len(by_position) > len(self._names) or sorted(rest) != sorted(by_name):
            given = f"{len(by_position)} by position" + (f" and {', '.join(by_name)} by name" if by_name else "")
            raise bad_buffer(
                f"the graph takes the {len(self._names)} input(s) {', '.join(self._names)}, but got {given}"
            )
        tensors = [*by_position, *[by_name[name] for name in rest]]
        for position, x in enumerate(tensors):
            if not isinstance(x, torch.Tensor):
                if not (self._is_by_value[position] and isinstance(x, int | float)):
                    raise bad_buffer(f"input {self._names[position]!r} takes a PyTorch tensor, not {type(x).__name__}")
                # As a factor, a number that changes does not make Dynamo compile again.
                dtype = torch.float64 if isinstance(x, float) else torch.int64
                tensors[position] = torch.ones((), dtype=dtype, device="cpu") * x
        for position, _ in self.updates:
            if tensors[position].requires_grad and torch.is_grad_enabled():
                raise bad_buffer(
                    f"the graph writes over {self._names[position]!r}, which requires grad; autograd cannot record that"
                )
        return tensors

    def checked(self, tensors: Sequence[torch.Tensor]) -> tuple[list[Any], torch.device]:
        """The named sizes and the device of a call."""
        stored = {x: tensor for x, tensor in zip(self._inputs, tensors, strict=True) if not x.is_pass_by_value}
        device = next(iter(stored.values())).device
        sizes = dict(zip(self._reader.bounds, self._reader.read(stored, (), None), strict=True))
        for value, tensor in zip(self._values, tensors, strict=True):
            (dims, _, dtype), got = layout_of(value, sizes), f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
            if value.is_by_value:
                if tensor.numel() != 1 or tensor.device.type != "cpu":
                    raise bad_buffer(f"input {value.name!r} takes one number on the host, not {got}")
            elif (list(tensor.shape), tensor.dtype, tensor.device) != (dims, dtype, device):
                raise bad_buffer(f"input {value.name!r} must be {dtype} {tuple(dims)} on {device}, but is {got}")
        return list(sizes.values()), device


_OPERATORS = WeakValueDictionary[str, _Operator]()


def _operator(key: str) -> _Operator:
    if (operator := _OPERATORS.get(key)) is None:
        raise FrontendError("compiled code calls a graph whose function is gone; keep what `function` returned")
    return operator


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, key: str, wanted: tuple[int, ...], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.operator = operator = _operator(key)
        ctx.wanted, (ctx.sizes, ctx.device) = wanted, operator.checked(tensors)
        ctx.likes = [(x.shape, x.dtype, x.device) for x in tensors]
        results = torch.ops.frontend.run_pass(key, wanted, (), ctx.sizes, ctx.device, tensors)
        every = (*tensors, *results)
        ctx.save_for_backward(*(every[position] for position in operator.passes(wanted).saved))
        ctx.set_materialize_grads(False)
        return tuple(results[: operator.output_count])

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        seeds = {position: seed for position, seed in enumerate(given) if seed is not None}
        gradients: list[torch.Tensor | None] = [None] * len(ctx.likes)
        if seeds:
            tensors = [*seeds.values(), *ctx.saved_tensors]
            found = torch.ops.frontend.run_pass(ctx.operator.key, ctx.wanted, [*seeds], ctx.sizes, ctx.device, tensors)
            for position, gradient in zip(ctx.wanted, found, strict=True):
                shape, dtype, device = ctx.likes[position]  # which differ for FP8, and for a number on the host
                gradients[position] = gradient.reshape(shape).to(device, dtype)
        return None, None, *gradients


def _call_graph(key: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    wanted = tuple(position for position, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled())
    return list(_Differentiable.apply(key, wanted, *tensors))


def _pass(key: str, wanted: Sequence[int], seeded: Sequence[int]) -> Pass:
    """The backward pass for the gradients of some outputs; for those of none, the forward pass."""
    passes = _operator(key).passes(tuple(wanted))
    return passes.backward(tuple(seeded)) if seeded else passes.forward


def _run_pass(key: str, wanted: Any, seeded: Any, sizes: Any, device: torch.device, tensors: Any) -> list[torch.Tensor]:
    return _pass(key, wanted, seeded).run(tensors, sizes, device)


def _trace_pass(key: str, wanted: Any, seeded: Any, sizes: Any, device: torch.device, _: Any) -> list[torch.Tensor]:
    return _pass(key, wanted, seeded).empty_outputs(sizes, device)


_library = torch.library.Library("frontend", "FRAGMENT")
_library.define("call_graph(str key, Tensor[] tensors) -> Tensor[]")
_library.impl("call_graph", _call_graph, "CompositeImplicitAutograd")
_library.define(
    "run_pass(str key, int[] wanted, int[] seeded, SymInt[] sizes, Device device, Tensor[] tensors) -> Tensor[]"
)
_library.impl("run_pass", _run_pass, "CompositeExplicitAutograd")
torch.library.register_fake("frontend::run_pass", _trace_pass, lib=_library)
RUN_PASS = torch.ops.frontend.run_pass.default
