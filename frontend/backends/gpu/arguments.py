"""Packs the launches of a plan's kernels, for the addresses and the named sizes of one call."""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from threading import Lock
from typing import Any

from frontend.ir import Value
from frontend.ir.size_text import Code
from frontend.ir.sizes import is_fixed
from frontend.runtime.executable import NO_CAPACITIES, NO_SIZES, Capacities, Launch, NamedSizes

from .driver.device import CONFIG_FORMATS, Device
from .kernel import Argument, Capacity, Kernel, Number, TensorMap, argument_bytes

ABSOLUTE, WORKSPACE = "0", "workspace"  # what an offset counts from, in the generated code
Places = Mapping[Value, tuple[str, int]]  # for each tensor that is not bound: one of those two, and an offset
_Field = tuple[str, str] | bytes  # a format of `struct` with an expression, or what is the same in every call


class Packer:
    """Generates one function that computes each distinct argument once, and packs all of them with one `struct`."""

    def __init__(self, device: Device, kernels: Sequence[Kernel], places: Places) -> None:
        self._launcher, self._lock = device.launcher(kernels), Lock()
        self._pack = _Writer(device, places).function(kernels)

    def prepare(
        self,
        addresses: Mapping[Value, int],
        workspace: int,
        stream: int,
        capacities: Capacities = NO_CAPACITIES,
        sizes: NamedSizes = NO_SIZES,
    ) -> Launch:
        with self._lock:  # for the encoders of tensor maps
            return self._launcher(self._pack(addresses, workspace, stream, capacities, sizes), stream)


class _Writer:
    def __init__(self, device: Device, places: Places) -> None:
        self._device, self._places, self._code, self._has_maps = device, places, Code(), False

    def function(self, kernels: Sequence[Kernel]) -> Callable[..., bytes]:
        fields = [field for kernel in kernels for field in self._config(kernel)]
        fields += [self._field(argument) for kernel in kernels for argument in kernel.arguments]
        merged: list[Any] = []
        for kind, group in groupby(fields, type):
            run: list[Any] = list(group)
            merged += [(f"{sum(map(len, run))}s", repr(b"".join(run)))] if kind is bytes else run
        pack = self._code.constant(struct.Struct("<" + "".join(form for form, _ in merged)).pack)
        result = f"{pack}({', '.join(text for _, text in merged)})"
        function = self._code.function("addresses, workspace, stream, capacities, sizes", result)
        return self._device.within(function) if self._has_maps else function

    def _config(self, kernel: Kernel) -> Iterator[_Field]:
        shared_bytes, *attributes = self._device.resources(kernel)
        shape = *(*kernel.grid, 1, 1)[:3], *(*kernel.block, 1, 1)[:3], shared_bytes
        items: tuple[Any, ...] = *shape, "stream", *attributes
        for form, item in zip(CONFIG_FORMATS, items, strict=True):
            yield (form, item) if isinstance(item, str) else self._integer(form, item)

    def _field(self, argument: Argument) -> _Field:
        code, raw = self._code, f"{argument_bytes(argument)}s"
        match argument:
            case Value():
                return "Q", self._pointer(argument)
            case Capacity():
                return "q", f"capacities.get({code.constant(argument.value)}, -1)"
            case Number(is_divisor=False):
                return self._integer({4: "i", 8: "q"}[argument.width], argument.size)
            case Number():
                return raw, code.assigned(
                    argument, lambda: f"{code.constant(argument.packed)}({code.of(argument.size)})"
                )
            case TensorMap():
                return raw, self._tensor_map(argument)
        return argument

    def _integer(self, form: str, size: int) -> _Field:
        return struct.pack(f"<{form}", size) if is_fixed(size) else (form, self._code.of(size))

    def _pointer(self, value: Value) -> str:
        code = self._code
        base, offset = self._places.get(value.storage) or (f"addresses[{code.constant(value.storage)}]", 0)
        text = base if (start := code.of(offset + value.offset)) == "0" else f"{base} + {start}"
        return code.assigned(("pointer", text), lambda: text)

    def _tensor_map(self, tensor_map: TensorMap) -> str:
        def call() -> str:
            encode = self._device.encoder(tensor_map)
            if is_fixed(*tensor_map.geometry):  # as a weight's, which stays where it is from call to call
                encode = lru_cache(1)(encode)
            return f"{self._code.constant(encode)}({arguments})"

        arguments = f"{self._code.of(tensor_map.geometry)}, {self._pointer(tensor_map.value)}"
        self._has_maps = True
        return self._code.assigned((arguments, tensor_map.value.dtype, tensor_map.box, tensor_map.steps), call)
