"""Runs a plan on PyTorch's tensors."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch

from frontend.ir.size_text import evaluator
from frontend.runtime.arrays import PYTORCH
from frontend.runtime.binding import bits_of
from frontend.runtime.dispatch import Point, SizedRunners

from .planning import PlannedRun

ALIGNMENT = 16  # bytes; what a graph assumes of its tensors by default
_Function = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


class Run:
    """A function from the named sizes and a run's inputs to new tensors for its outputs. It may update inputs.

    PyTorch's guards have checked the inputs' shapes and types, so the plan gets only their addresses.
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
    def _runners(self) -> SizedRunners:
        return SizedRunners(self.compilation.runner(), self._names)

    @cached_property
    def _layouts(self) -> Callable[..., list[Any]]:
        return evaluator([meta[:2] for _, meta in self._read + self._written], self._names)

    @cached_property
    def _positions(self) -> list[int]:
        """Where each tensor that the runner binds stands among the inputs and the outputs."""
        runner, ports = self.compilation.runner(), self._read + self._written
        positions = {uid: position for position, (uid, _) in enumerate(ports)} | dict(self._updates)
        return [positions[runner.signature.tensors[value].uid] for value in runner.bound]

    def _function_at(self, point: Point) -> _Function:
        runner, layouts, device, positions = (
            self._runners.at(point),
            self._layouts(*point),
            self._device,
            self._positions,
        )
        strides, count = [steps for _, steps in layouts[: len(self._read)]], len(self._written) - len(self._messages)
        results = [
            (*layout, meta.dtype) for layout, (_, meta) in zip(layouts[len(strides) :], self._written, strict=True)
        ]
        by_value = [(number, value) for number, value in enumerate(runner.bound) if value.is_by_value]
        size, messages, is_cuda = runner.workspace_size, self._messages, device.type == "cuda"
        updated = [position for _, position in self._updates]

        def function(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            outputs = [torch.empty_strided(shape, steps, dtype=dtype, device=device) for shape, steps, dtype in results]
            tensors = [*map(_conformed, inputs, strides), *outputs]
            addresses = [tensors[position].data_ptr() for position in positions]
            for number, value in by_value:
                addresses[number] = bits_of(value, tensors[positions[number]].item())
            workspace = torch.empty(size, dtype=torch.uint8, device=device)
            runner.launch(addresses, workspace.data_ptr(), PYTORCH.current_stream(device.index) if is_cuda else 0)
            for position in updated:
                if tensors[position] is not inputs[position]:
                    inputs[position].detach().copy_(tensors[position])
            for flag, message in zip(outputs[count:], messages, strict=True):
                _check_indices(flag, message)
            return outputs[:count]

        return function


def _conformed(x: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """The tensor, or a copy of it if it lacks the layout that the graph was built for."""
    address = x.data_ptr()  # 0 for an empty tensor, and for autograd's zero tensors, which have no memory
    if x.stride() == strides and address and not address % ALIGNMENT and not x.is_neg():
        return x
    distinct = x.detach()[tuple(slice(None if step else 1) for step in strides)]
    return x.new_empty_strided(distinct.shape, strides).copy_(distinct)


def _check_indices(are_valid: torch.Tensor, message: str) -> None:
    """Fails as eager PyTorch does: at once on the CPU, and on a GPU by a device-side assert, without waiting."""
    if are_valid.is_cuda:
        torch._assert_async(are_valid, message)
    elif not are_valid:
        raise IndexError(message)
