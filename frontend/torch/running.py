"""Runs a plan on PyTorch's tensors."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import starmap
from math import gcd
from operator import add, is_
from typing import Any, NamedTuple

import torch

from frontend.ir import Value
from frontend.ir.layout import Dims
from frontend.ir.size_text import evaluator
from frontend.planner.compilation import Compilation
from frontend.runtime.addresses import picker
from frontend.runtime.arrays import PYTORCH
from frontend.runtime.binding import bits_of
from frontend.runtime.dispatch import Point
from frontend.runtime.executable import Launch, NamedSizes
from frontend.runtime.execution import MAX_CALLS, Runner

from .planning import Interface

ALIGNMENT = 16  # bytes; what a graph assumes of its tensors by default
Inside = Mapping[int, tuple[int, int]]  # for a uid: the position of the tensor that it lies in, and its offset in bytes
_Tensors = Sequence[torch.Tensor]
_Function = Callable[[_Tensors], _Tensors]
_Picker = Callable[[Sequence[Any]], tuple[Any, ...]]
_guards: Any = torch._C._dynamo.guards
_address_of = torch.Tensor.data_ptr


class _Stage(NamedTuple):
    """One launch of a run. A call lists its tensors as the stages need them: each one's inputs, then its outputs."""

    runner: Runner
    inputs: _Picker  # those that no earlier stage needs
    outputs: _Picker  # likewise. The workspace counts as the last output
    bound: _Picker  # from that list, the runner's tensors and then the workspace
    offsets: list[int]  # of those within them, in bytes
    by_value: list[tuple[int, Value]]  # by their places in that list


class _Schedule(NamedTuple):
    stages: list[_Stage]
    updates: list[tuple[int, int]]  # an input's position, and its place in the call's list
    results: _Picker
    flags: _Picker


class Run:
    """A function from the named sizes and a run's inputs to new tensors for its outputs. It may update inputs.

    PyTorch's guards have checked the inputs' shapes and types, so the plan gets only their addresses. An idle GPU waits
    for all that precedes the first launch, and a model has hundreds of tensors. So no loop over them runs in Python,
    and most of them are readied while the head of the plan runs.
    """

    def __init__(self, interface: Interface, compilation: Compilation, inside: Inside, names: Sequence[str]) -> None:
        self.compilation, self._inside = compilation, inside
        self._names, self._device = names, interface.device
        self._read = list(interface.inputs.values())
        self._written = interface.outputs + [port for port, _ in interface.checks]
        self._updates = interface.updates
        self._messages = [message for _, message in interface.checks]
        self._schedule: _Schedule | None = None

        def frontend_graph(ready: dict[object, _Function], point: Point, inputs: _Tensors) -> _Tensors:
            """`ready` belongs to these sizes, so what is made for them goes when the dispatcher drops them."""
            return (ready.get(self) or ready.setdefault(self, self._function_at(point, inputs)))(inputs)

        self.function = frontend_graph

    @cached_property
    def _layouts(self) -> Callable[..., list[Any]]:
        """From the named sizes: the inputs' strides, and the shapes and strides of the outputs and the workspace."""
        workspace = (self.compilation.runner().workspace_size,), (1,)
        written = *(meta[:2] for _, meta in self._written), workspace
        return evaluator([tuple(meta.strides for _, meta in self._read), written], self._names)

    @cached_property
    def _runners(self) -> list[Runner]:
        return self.compilation.runner().stages()

    def warm(self) -> None:
        for runner in self._runners:
            runner.warm()

    def _scheduled(self, inputs: _Tensors) -> _Schedule:
        """Positions count through the inputs, the outputs and the workspace."""
        ports, runners = self._read + self._written, self._runners
        whole = [*((uid, position) for position, (uid, _) in enumerate(ports)), *self._updates]
        homes = {uid: (position, 0) for uid, position in whole} | dict(self._inside)
        updated, first_output, workspace = [position for _, position in self._updates], len(inputs), len(ports)
        stages, places = [], dict[int, int]()
        for runner in runners:
            found = [homes[runner.signature.tensors[value].uid] for value in runner.bound]
            bound = [position for position, _ in found]
            # A view of an updated input may need a copy, which must have the old values.
            needed = range(workspace + 1) if runner is runners[-1] else {*bound, workspace, *_views_of(inputs, updated)}
            new = sorted(set(needed) - places.keys())
            places |= {position: place for place, position in enumerate(new, len(places))}
            stages.append(
                _Stage(
                    runner,
                    picker([position for position in new if position < first_output]),
                    picker([position - first_output for position in new if position >= first_output]),
                    picker([places[position] for position in (*bound, workspace)]),
                    [*(offset for _, offset in found), 0],
                    [(places[n], v) for n, v in zip(bound, runner.bound, strict=True) if v.is_by_value and n in new],
                )
            )
        written = [places[position] for position in range(first_output, workspace)]
        count = len(written) - len(self._messages)
        return _Schedule(stages, [(n, places[n]) for n in updated], picker(written[:count]), picker(written[count:]))

    def _function_at(self, point: Point, inputs: _Tensors) -> _Function:
        stages, updates, results, flags = self._schedule = self._schedule or self._scheduled(inputs)
        sizes, (strides, layouts) = dict(zip(self._names, point, strict=True)), self._layouts(*point)
        dtypes = [*(meta.dtype for _, meta in self._written), torch.uint8]
        made = [(*layout, dtype) for layout, dtype in zip(layouts, dtypes, strict=True)]
        gpu = self._device.index if self._device.type == "cuda" else -1
        launchers = [_launcher(stage, sizes, stage.inputs(strides), stage.outputs(made), gpu) for stage in stages]

        def function(inputs: _Tensors) -> _Tensors:
            tensors: list[torch.Tensor] = []
            addresses: list[int] = []
            for launch in launchers:
                launch(inputs, tensors, addresses)
            for position, place in updates:
                if tensors[place] is not inputs[position]:
                    inputs[position].detach().copy_(tensors[place])
            for flag, message in zip(flags(tensors), self._messages, strict=True):
                _check_indices(flag, message)
            return results(tensors)

        def on_gpu(inputs: _Tensors) -> _Tensors:
            if torch.cuda.current_device() == gpu:  # asking is quicker than switching
                return function(inputs)
            with torch.cuda.device(gpu):
                return function(inputs)

        return function if gpu < 0 else on_gpu


def _launcher(
    stage: _Stage, sizes: NamedSizes, strides: Sequence[Dims], made: Sequence[tuple[Any, ...]], gpu: int
) -> Callable[[_Tensors, list[torch.Tensor], list[int]], None]:
    """A function that adds a stage's tensors and their addresses to the call's lists, and launches."""
    conform = _Conformer(strides)
    # Inductor's code allocates with these too. They take half the time of torch.empty_strided.
    allocate = _guards._empty_strided_cpu if gpu < 0 else _guards._empty_strided_cuda

    @lru_cache(MAX_CALLS)
    def prepared(addresses: tuple[int, ...], stream: int) -> Launch:
        *bound, workspace = map(add, stage.bound(addresses), stage.offsets)
        return stage.runner.prepare(sizes, bound, workspace, stream)

    def launch(inputs: _Tensors, tensors: list[torch.Tensor], addresses: list[int]) -> None:
        (given, starts), outputs = conform(stage.inputs(inputs)), list(starmap(allocate, made))
        tensors += *given, *outputs
        addresses += *starts, *map(_address_of, outputs)
        for place, value in stage.by_value:
            addresses[place] = bits_of(value, _number_in(tensors[place]))
        prepared(tuple(addresses), 0 if gpu < 0 else PYTORCH.current_stream(gpu))()

    return launch


class _Conformer:
    """Gives inputs the layouts that the graph was built for. It remembers the latest that had them already."""

    def __init__(self, strides: Sequence[Dims]) -> None:
        self._strides = strides
        self._are_like_latest: Callable[..., bool] = lambda *_: False

    def __call__(self, inputs: _Tensors) -> tuple[_Tensors, list[int]]:
        """The inputs, with copies in place of those that need one, and their addresses."""
        addresses = list(map(_address_of, inputs))
        if self._are_like_latest(*inputs) and gcd(ALIGNMENT, *addresses) == ALIGNMENT:
            return inputs, addresses
        tensors = list(map(_conformed, inputs, self._strides))
        if all(map(is_, tensors, inputs)):
            self._are_like_latest = PYTORCH.guard(inputs)
        return tensors, list(map(_address_of, tensors))


def _conformed(x: torch.Tensor, strides: Dims) -> torch.Tensor:
    """The tensor, or a copy of it if it lacks the layout that the graph was built for."""
    address = x.data_ptr()  # 0 for an empty tensor, and for autograd's zero tensors, which have no memory
    if x.stride() == strides and (address or not x.numel()) and not address % ALIGNMENT and not x.is_neg():
        return x
    distinct = x.detach()[tuple(slice(None if step else 1) for step in strides)]
    return x.new_empty_strided(distinct.shape, strides).copy_(distinct)


def _number_in(x: torch.Tensor) -> Any:
    """Compiled autograd passes tensors that wrap Python's numbers. Under a dispatch mode, their `item` fails."""
    with torch._C._DisableTorchDispatch():
        return x.item()


def _views_of(inputs: _Tensors, positions: Sequence[int]) -> set[int]:
    """The positions of the other inputs that share a storage with one of these."""
    storages = [x.untyped_storage()._cdata for x in inputs]
    shared = {storages[position] for position in positions}
    return {position for position, storage in enumerate(storages) if storage in shared} - set(positions)


def _check_indices(are_valid: torch.Tensor, message: str) -> None:
    """Fails as eager PyTorch does: at once on the CPU, and on a GPU by a device-side assert, without waiting."""
    if are_valid.is_cuda:
        torch._assert_async(are_valid, message)
    elif not are_valid:
        raise IndexError(message)
