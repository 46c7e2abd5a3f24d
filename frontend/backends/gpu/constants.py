"""Places a plan's constants on a device. Plans share one copy of each, and of each form that kernels derive from it."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from frontend.ir import Role, Value, memory
from frontend.ir.constants import interned

from .arguments import ABSOLUTE, Packer
from .driver.device import Allocation, Device
from .kernel import Argument, Kernel, TensorMap
from .plan import CudaPlan


def place_constants(device: Device, plan: CudaPlan) -> dict[Value, Allocation]:
    tensors = dict.fromkeys(value for kernel in plan.all_kernels for value in kernel.tensors)
    placed = {
        value: _uploaded(device, value) for value in tensors if value.role is Role.CONSTANT and value.data is not None
    }
    for kernel in plan.setup:
        placed |= _derived(device, kernel, placed)
    return placed


def _uploaded(device: Device, value: Value) -> Allocation:
    assert value.data is not None
    data = interned(value.data)
    if (allocation := device.constants.get(key := (id(data), value.strides))) is None:
        with memory.room_for(value, None):
            content = memory.to_bytes(value, data)
        with memory.room_for(value, device.ordinal):
            # It holds the array, so that the identity in its key is not reused.
            allocation = device.constants.setdefault(key, replace(device.allocate(value.nbytes, content), sources=data))
    return allocation


def _derived(device: Device, kernel: Kernel, placed: dict[Value, Allocation]) -> dict[Value, Allocation]:
    """Runs a setup kernel, unless another plan has run the same on the same memory."""
    made = list(dict.fromkeys(value.storage for value in kernel.writes))

    def identity(argument: Argument) -> Hashable:
        if isinstance(argument, TensorMap):
            return identity(argument.value), argument.geometry, argument.box, argument.steps
        if not isinstance(argument, Value):
            return argument
        return (
            made.index(argument.storage) if argument.storage in made else placed[argument.storage].address
        ), argument.offset

    launch = kernel.source, kernel.grid, tuple(map(identity, kernel.arguments))
    found = {value: allocation for n, value in enumerate(made) if (allocation := device.constants.get((launch, n)))}
    if len(found) == len(made):
        return found
    sources = [placed[value] for value in kernel.tensors if value not in made]  # whose addresses are in the key
    for value in made:
        with memory.room_for(value, device.ordinal):
            found[value] = replace(device.allocate(value.nbytes), sources=sources)
    places = {value: (ABSOLUTE, (found.get(value) or placed[value]).address) for value in kernel.tensors}
    device.run(partial(Packer(device, [kernel], places).prepare, {}, 0))
    device.constants.update({(launch, number): found[value] for number, value in enumerate(made)})
    return found
