"""Loads plans onto a device, and launches them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import NoReturn

from frontend.errors import FrontendError, error_code_t
from frontend.ir import Value
from frontend.runtime.executable import NO_CAPACITIES, NO_SIZES, Capacities, Executable, Launch, NamedSizes

from .arguments import ABSOLUTE, WORKSPACE, Packer
from .constants import place_constants
from .driver import nvtx
from .driver.device import MIN_GRAPH_KERNELS, Device
from .head import head_length
from .plan import CudaPlan


class Program(Executable):
    """A plan whose kernels are loaded. It launches those at the positions in `part`, or else all."""

    def __init__(self, device: Device, plan: CudaPlan, part: Sequence[int] | None = None) -> None:
        self._device, self._plan, self._loaded = device, plan, device.load(plan.all_kernels)
        self._part = range(len(plan.kernels)) if part is None else part
        self._kernels, self._has_ranges = [plan.kernels[n] for n in self._part], nvtx.is_on()
        self._constants = place_constants(device, plan)
        self._places = {value: (WORKSPACE, offset) for value, offset in plan.workspace[0].items()}
        self._places |= {value: (ABSOLUTE, allocation.address) for value, allocation in self._constants.items()}

    @property
    def workspace_size(self) -> int:
        return self._plan.workspace_size

    @property
    def gpu(self) -> int | None:
        return self._device.ordinal

    @cached_property
    def may_skip_elements(self) -> bool:
        return any(kernel.is_custom for kernel in self._kernels)

    @property
    def repays_recording(self) -> bool:
        return len(self._kernels) >= MIN_GRAPH_KERNELS

    def capture_query(self, stream: int) -> Callable[[], bool] | None:
        return self._device.capture_query(stream)

    def may_share(self, source: Value, output: Value) -> bool:
        return self._plan.may_share(source, output)

    def stages(self) -> tuple[list[tuple[Executable, Collection[Value]]], Executable]:
        busy = [n for n in self._part if not self._plan.kernels[n].is_idle_in_place]
        count = head_length([self._plan.kernels[n] for n in busy], self._plan.target)
        last = self if len(busy) - count == len(self._part) else Program(self._device, self._plan, busy[count:])
        heads = [Program(self._device, self._plan, busy[:count])] if count else []
        return [(head, {value for kernel in head._kernels for value in kernel.tensors}) for head in heads], last

    def warm(self) -> None:
        _ = self._packer

    def recorded(self, prepare: Callable[[int], Launch], stream: int) -> Launch:
        is_worth_it = len(self._kernels) > 1 and not self._has_ranges  # a CUDA graph would replay no ranges
        return self._device.record(prepare, stream) if is_worth_it else prepare(stream)

    def prepare(
        self,
        addresses: Mapping[Value, int],
        workspace: int,
        stream: int,
        capacities: Capacities = NO_CAPACITIES,
        sizes: NamedSizes = NO_SIZES,
    ) -> Launch:
        if not self._has_ranges:
            return self._packer.prepare(addresses, workspace, stream, capacities, sizes)
        launches = (each.prepare(addresses, workspace, stream, capacities, sizes) for each in self._single_packers)
        return nvtx.in_ranges(list(zip((self._plan.titles[n] for n in self._part), launches, strict=True)))

    @cached_property
    def _packer(self) -> Packer:
        return Packer(self._device, self._kernels, self._places)

    @cached_property
    def _single_packers(self) -> list[Packer]:
        return [Packer(self._device, [kernel], self._places) for kernel in self._kernels]


class Compiled(Executable):
    """A plan that was compiled for an architecture, with no device to run it."""

    def __init__(self, plan: CudaPlan, name: str) -> None:
        self._plan, self._name = plan, name

    @property
    def workspace_size(self) -> int:
        return self._plan.workspace_size

    @property
    def gpu(self) -> NoReturn:
        raise no_device(self._name)

    def may_share(self, source: Value, output: Value) -> bool:
        return self._plan.may_share(source, output)

    def prepare(
        self,
        addresses: Mapping[Value, int],
        workspace: int,
        stream: int,
        capacities: Capacities = NO_CAPACITIES,
        sizes: NamedSizes = NO_SIZES,
    ) -> NoReturn:
        raise no_device(self._name)


def no_device(name: str) -> FrontendError:
    message = f"a handle for {name} only plans and compiles; build with create_handle('cuda') to run"
    return FrontendError(message, error_code_t.HANDLE_ERROR)
