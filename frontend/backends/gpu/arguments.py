"""Packs the arguments of a plan's kernels, for the addresses and the named sizes of one call."""

import struct
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from operator import add
from threading import Lock
from typing import Any

from frontend.ir import Value
from frontend.ir.size_text import named_evaluator
from frontend.runtime.addresses import picker
from frontend.runtime.executable import NO_CAPACITIES, NO_SIZES, Capacities, Launch, NamedSizes

from .driver.device import Device
from .kernel import Argument, Capacity, Kernel, Number, TensorMap, argument_bytes

ABSOLUTE, WORKSPACE = "absolute", "workspace"
Places = Mapping[Value, tuple[str, int]]  # for each tensor that is not bound: one of those two, and an offset in it
_INTEGERS = {4: "i", 8: "q"}  # the formats of `struct`, by width


class Packer:
    """Equal arguments of different kernels are computed once, into a table from which one `struct` packs them all."""

    def __init__(self, device: Device, kernels: Sequence[Kernel], places: Places) -> None:
        # Each of these gives its distinct items their positions.
        bases: dict[Any, int] = {ABSOLUTE: 0, WORKSPACE: 1}
        sizes, pointers, fixed, capacities, divisors, maps = (dict[Any, int]() for _ in range(6))
        encoders = {}

        def position(table: dict[Any, int], item: Hashable) -> int:
            return table.setdefault(item, len(table))

        def pointer(value: Value) -> int:
            base, offset = places.get(value.storage, (value.storage, 0))
            return position(pointers, (position(bases, base), position(sizes, offset + value.offset)))

        def slot(argument: Argument) -> tuple[dict[Any, int], int, str]:
            """The part of the table that has the argument, its position there, and its format."""
            if isinstance(argument, Value):
                return pointers, pointer(argument), "Q"
            if isinstance(argument, Capacity):
                return capacities, position(capacities, argument.value), "q"
            if isinstance(argument, Number) and not argument.is_divisor:
                return sizes, position(sizes, argument.size), _INTEGERS[argument.width]
            raw = f"{argument_bytes(argument)}s"
            if isinstance(argument, Number):
                return divisors, position(divisors, (argument, position(sizes, argument.size))), raw
            if isinstance(argument, TensorMap):
                layout = argument.value.dtype, argument.box, argument.steps, len(argument.dims)
                number = position(maps, (layout, position(sizes, argument.geometry), pointer(argument.value)))
                if number not in encoders:  # the map of a weight stays the same from call to call
                    encoders[number] = lru_cache(1)(device.encoder(argument))
                return maps, number, raw
            return fixed, position(fixed, argument), raw

        slots = [slot(argument) for kernel in kernels for argument in kernel.arguments]
        self._grids = position(sizes, tuple(blocks for kernel in kernels for blocks in (*kernel.grid, 1, 1)[:3]))
        starts, length = {}, 0
        for part in (pointers, sizes, fixed, capacities, divisors, maps):
            starts[id(part)], length = length, length + len(part)
        self._arguments = picker([starts[id(part)] + number for part, number, _ in slots])
        self._pack = struct.Struct("<" + "".join(code for _, _, code in slots)).pack
        self._evaluate, self._bound = named_evaluator(sizes), picker(list(bases)[2:])
        self._bases, self._offsets = (picker([each[side] for each in pointers]) for side in (0, 1))
        self._fixed, self._capacities = list(fixed), list(capacities)
        self._divisors = [(number.packed, size) for number, size in divisors]
        self._encoded = device.within(_Maps([(encoders[n], *key[1:]) for key, n in maps.items()])) if maps else None
        self._launcher = device.launcher(kernels)

    def prepare(
        self,
        addresses: Mapping[Value, int],
        workspace: int,
        stream: int,
        capacities: Capacities = NO_CAPACITIES,
        sizes: NamedSizes = NO_SIZES,
    ) -> Launch:
        values, bases = self._evaluate(sizes), (0, workspace, *self._bound(addresses))
        table = [*map(add, self._bases(bases), self._offsets(values)), *values, *self._fixed]
        table += [capacities.get(value, -1) for value in self._capacities]
        table += [packed(values[size]) for packed, size in self._divisors]
        if self._encoded:
            table += self._encoded(values, table)
        return self._launcher(values[self._grids], self._pack(*self._arguments(table)), stream)


class _Maps:
    """Encodes tensor maps. Each has an encoder, and the positions of its geometry and of its pointer."""

    def __init__(self, maps: Sequence[tuple[Any, ...]]) -> None:
        self._maps, self._lock = maps, Lock()

    def __call__(self, values: Sequence[Any], pointers: Sequence[int]) -> list[bytes]:
        with self._lock:
            return [encode(values[geometry], pointers[pointer]) for encode, geometry, pointer in self._maps]
