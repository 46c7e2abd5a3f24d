"""The forward and the backward pass of a graph that is a PyTorch operator, each as a declaration of its own."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from threading import Lock
from typing import Any

import torch

from frontend.api.handle import create_handle
from frontend.declaration.declaration import Declaration
from frontend.declaration.gradients import add_gradients
from frontend.declaration.splitting import extracted, worth_saving
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.errors import GraphNotSupportedError
from frontend.ir import Value, layout
from frontend.ir.dtypes import FLOATING, TYPES
from frontend.ir.sizes import at, using_examples, variable
from frontend.planner.compilation import BEST, Compilation
from frontend.planner.dynamic import NamedCompilation, compile_graph
from frontend.planner.selection import Selection
from frontend.runtime.execution import MAX_CALLS

Layout = tuple[list[int], list[int], torch.dtype]


def layout_of(value: Value, sizes: Mapping[str, Any]) -> Layout:
    """The sizes may be PyTorch's symbolic integers."""
    dims, strides = ([at(size, sizes) for size in each] for each in (value.dims, value.strides))
    return dims, strides, getattr(torch, TYPES[value.dtype].name)


class Pass:
    """A function from tensors to new tensors. It is planned for a device when it first runs there."""

    def __init__(
        self,
        graph: Declaration,
        inputs: Mapping[Tensor, layout.Dims],
        outputs: Mapping[Tensor, layout.Dims],
        selection: Selection,
    ) -> None:
        self._graph, own = extracted(graph, inputs, outputs)
        self._inputs, self._outputs, self._selection = [own[x] for x in inputs], [own[y] for y in outputs], selection
        self._values, self._names = self._graph.validated().values, list(graph.named_sizes())
        self._dims = {name: variable(name, bounds) for name, bounds in self._graph.named_sizes().items()}
        self._compiled, self._at = cache(self._compile), lru_cache(MAX_CALLS)(self._layouts)

    def empty_outputs(self, sizes: Sequence[Any], device: torch.device) -> list[torch.Tensor]:
        return _allocated(self._layouts(*sizes)[2], device)

    def run(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int], device: torch.device) -> list[torch.Tensor]:
        dims, given, made = self._at(*sizes)
        pack = dims | {x: tensor.detach() for x, tensor in zip(self._inputs, tensors, strict=True)}
        with torch.cuda.device(device.index if device.type == "cuda" else -1):  # which does nothing for -1
            compilation = self._compiled(device)
            if not all(map(_is_ready, tensors, self._inputs, given)):
                results = compilation.runner_for(pack).run(pack, None)  # which copies
                return [torch.as_tensor(results[y], device=device) for y in self._outputs]
            outputs = _allocated(made, device)
            compilation.execute(pack | dict(zip(self._outputs, outputs, strict=True)), None, (), None, None)
        return outputs

    def _layouts(self, *point: Any) -> tuple[dict[Any, Any], list[Layout], list[Layout]]:
        """The named sizes as entries of a variant pack, and the layouts of the inputs and of the outputs."""
        sizes = dict(zip(self._names, point, strict=True))
        given, made = ([layout_of(self._values[x], sizes) for x in side] for side in (self._inputs, self._outputs))
        return {dim: sizes[name] for name, dim in self._dims.items()}, given, made

    def _compile(self, device: torch.device) -> Compilation:
        compilation = compile_graph(self._graph, create_handle(str(device)).backend, self._selection)
        if isinstance(compilation, NamedCompilation):
            return compilation.open(BEST)
        compilation.choose(compilation.chosen)
        return compilation


def _is_ready(tensor: torch.Tensor, x: Tensor, declared: Layout) -> bool:
    dims, strides, _ = declared
    return x.is_pass_by_value or (
        layout.same_strides(tuple(dims), tensor.stride(), tuple(strides)) and not tensor.data_ptr() % x.alignment
    )


def _allocated(layouts: Sequence[Layout], device: torch.device) -> list[torch.Tensor]:
    return [torch.empty_strided(dims, strides, dtype=dtype, device=device) for dims, strides, dtype in layouts]


class Passes:
    """Both passes, for the inputs at some positions that need gradients.

    The forward pass gives the graph's outputs, and then the other results that it saves. The backward pass takes the
    gradients of some outputs, and then all that was saved.
    """

    def __init__(self, graph: Declaration, selection: Selection, wanted: Sequence[int]) -> None:
        self._graph, _ = graph.copy()
        self._gradients = cache(self._declare_gradients)
        self._selection, count = selection, len(graph.nodes)
        inputs, self._outputs = ports_of(self._graph)
        self._wanted, needed = [inputs[position] for position in wanted], set(inputs if wanted else ())
        if wanted and (floating := tuple(n for n, y in enumerate(self._outputs) if y.dtype in FLOATING)):
            # If one output has no gradient, the others still have theirs. Their pass starts again from the inputs.
            with suppress(GraphNotSupportedError):
                seeds, gradients = self._gradients(floating)
                needed = worth_saving(self._graph, count, self._outputs, gradients) - set(seeds)
        results = [y for y in self._graph.tensors if y in needed and y.is_virtual]
        every = [*inputs, *self._outputs, *results]
        self.saved = [position for position, x in enumerate(every) if x in needed]  # among the inputs, then the results
        self._saved = self._strides([every[position] for position in self.saved])
        self.forward = Pass(self._graph, self._strides(inputs), self._strides(every[len(inputs) :]), selection)
        self.backward, self._declaring = cache(self._backward), Lock()

    def _backward(self, seeded: tuple[int, ...]) -> Pass:
        with self._declaring:  # autograd has a thread for each device
            seeds, gradients = self._gradients(seeded)
            outputs = dict(zip(gradients, map(self._packed_like, self._wanted), strict=True))
            return Pass(self._graph, self._strides(seeds) | self._saved, outputs, self._selection)

    def _declare_gradients(self, seeded: tuple[int, ...]) -> tuple[list[Tensor], list[Tensor]]:
        """Declares the gradients of some outputs as inputs, and those of the wanted inputs that follow."""
        outputs = [self._outputs[position] for position in seeded]
        seeds = [
            Tensor(name=f"{y.name}::grad", dim=y.shape, stride=self._packed_like(y), data_type=y.dtype) for y in outputs
        ]
        seeds = list(map(self._graph.add_tensor, seeds))
        return seeds, add_gradients(self._graph, outputs, self._wanted, seeds)

    def _strides(self, tensors: Sequence[Tensor]) -> dict[Tensor, layout.Dims]:
        values = self._graph.lowered().values
        return {x: values[x].strides for x in tensors}

    def _packed_like(self, x: Tensor) -> layout.Dims:
        with using_examples():
            return layout.packed(x.shape, self._graph.lowered().values[x].order)


def ports_of(graph: Declaration) -> tuple[list[Tensor], list[Tensor]]:
    """The inputs and the outputs, each in the order of their declaration."""
    fixed = graph.constants.keys() | graph.named_numbers.keys()
    inputs = [x for x in graph.tensors if not graph.is_produced(x) and x not in fixed]
    return inputs, [y for node in graph.nodes for y in node.outputs if not y.is_virtual]
