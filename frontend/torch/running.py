"""Runs a plan on PyTorch's tensors."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import starmap
from math import gcd
from operator import is_
from typing import Any

import torch

from frontend.ir.size_text import evaluator
from frontend.runtime.addresses import picker
from frontend.runtime.arrays import PYTORCH
from frontend.runtime.binding import bits_of
from frontend.runtime.dispatch import Point
from frontend.runtime.executable import Launch
from frontend.runtime.execution import MAX_CALLS

from .planning import PlannedRun

ALIGNMENT = 16  # bytes; what a graph assumes of its tensors by default
_Function = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
_guards: Any = torch._C._dynamo.guards
_address_of = torch.Tensor.data_ptr


class Run:
    """A function from the named sizes and a run's inputs to new tensors for its outputs. It may update inputs.

    PyTorch's guards have checked the inputs' shapes and types, so the plan gets only their addresses. An idle GPU
    waits for all that precedes the launch, and a model has hundreds of tensors, so no loop over them runs in Python.
    """

    def __init__(self, planned: PlannedRun, names: Sequence[str]) -> None:
        interface, self.compilation = planned
        self._names, self._device = names, interface.device
        self._read = list(interface.inputs.values())
        self._written = interface.outputs + [port for port, _ in interface.checks]
        self._updates = interface.updates
        self._messages = [message for _, message in interface.checks]

        def frontend_graph(ready: dict[object, _Function], point: Point, *inputs: torch.Tensor) -> list[torch.Tensor]:
            """`ready` belongs to these sizes, so what is made for them goes when the dispatcher drops them."""
            return (ready.get(self) or ready.setdefault(self, self._function_at(point)))(inputs)

        self.function = frontend_graph

    @cached_property
    def _layouts(self) -> Callable[..., list[Any]]:
        """From the named sizes: the inputs' strides, the outputs' shapes and strides, and the workspace's bytes."""
        strides, written = tuple(meta.strides for _, meta in self._read), tuple(meta[:2] for _, meta in self._written)
        return evaluator([strides, written, self.compilation.runner().workspace_size], self._names)

    @cached_property
    def _positions(self) -> list[int]:
        """Where each tensor that the runner binds stands among the inputs and the outputs."""
        runner, ports = self.compilation.runner(), self._read + self._written
        positions = {uid: position for position, (uid, _) in enumerate(ports)} | dict(self._updates)
        return [positions[runner.signature.tensors[value].uid] for value in runner.bound]

    def _function_at(self, point: Point) -> _Function:
        runner, sizes = self.compilation.runner(), dict(zip(self._names, point, strict=True))
        strides, layouts, workspace_size = self._layouts(*point)
        made = [(*layout, meta.dtype) for layout, (_, meta) in zip(layouts, self._written, strict=True)]
        made.append(((workspace_size,), (1,), torch.uint8))
        conform, bound, messages = _Conformer(strides), picker(self._positions), self._messages
        by_value = [pair for pair in zip(self._positions, runner.bound, strict=True) if pair[1].is_by_value]
        count, gpu = len(layouts) - len(messages), self._device.index if self._device.type == "cuda" else -1
        # Inductor's code allocates with these too. They take half the time of torch.empty_strided.
        allocate = _guards._empty_strided_cpu if gpu < 0 else _guards._empty_strided_cuda

        @lru_cache(MAX_CALLS)
        def launch_for(addresses: tuple[int, ...], stream: int) -> Launch:
            return runner.prepare(sizes, bound(addresses), addresses[-1], stream)

        def function(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            with torch.cuda.device(gpu):  # which does nothing for -1
                outputs = list(starmap(allocate, made))
            tensors, addresses = conform(inputs)
            for position, value in by_value:
                addresses[position] = bits_of(value, tensors[position].item())
            launch_for((*addresses, *map(_address_of, outputs)), 0 if gpu < 0 else PYTORCH.current_stream(gpu))()
            for _, position in self._updates:
                if tensors[position] is not inputs[position]:
                    inputs[position].detach().copy_(tensors[position])
            for flag, message in zip(outputs[count:-1], messages, strict=True):
                _check_indices(flag, message)
            return outputs[:count]

        return function


class _Conformer:
    """Gives inputs the layouts that the graph was built for. It remembers the latest that had them already."""

    def __init__(self, strides: Sequence[tuple[int, ...]]) -> None:
        self._strides = strides
        self._are_like_latest: Callable[..., bool] = lambda *_: False

    def __call__(self, inputs: Sequence[torch.Tensor]) -> tuple[Sequence[torch.Tensor], list[int]]:
        """The inputs, with copies in place of those that need one, and their addresses."""
        addresses = list(map(_address_of, inputs))
        if self._are_like_latest(*inputs) and gcd(ALIGNMENT, *addresses) == ALIGNMENT:
            return inputs, addresses
        tensors = list(map(_conformed, inputs, self._strides))
        if all(map(is_, tensors, inputs)):
            self._are_like_latest = PYTORCH.guard(inputs)
        return tensors, list(map(_address_of, tensors))


def _conformed(x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """The tensor, or a copy of it if it lacks the layout that the graph was built for."""
    address = x.data_ptr()  # 0 for an empty tensor, and for autograd's zero tensors, which have no memory
    if x.stride() == strides and (address or not x.numel()) and not address % ALIGNMENT and not x.is_neg():
        return x
    distinct = x.detach()[tuple(slice(None if step else 1) for step in strides)]
    return x.new_empty_strided(distinct.shape, strides).copy_(distinct)


def _check_indices(are_valid: torch.Tensor, message: str) -> None:
    """Fails as eager PyTorch does: at once on the CPU, and on a GPU by a device-side assert, without waiting."""
    if are_valid.is_cuda:
        torch._assert_async(are_valid, message)
    elif not are_valid:
        raise IndexError(message)
