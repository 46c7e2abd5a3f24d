"""The buffers of a variant pack. `pygraph` takes only their addresses, as cuDNN does; `Graph` checks their layout."""

import ctypes
from typing import Any, SupportsIndex

import numpy as np

from frontend.errors import FrontendError, bad_buffer
from frontend.ir import Role, Value, layout, memory
from frontend.ir.dtypes import TYPES, to_numpy
from frontend.ir.memory import place_name
from frontend.runtime import binding
from frontend.runtime.arrays import PYTORCH, adopt

_DLPACK_HOST = 1, 3  # plain and pinned


def address_of(name: str, buffer: Any, gpu: int | None) -> int:
    """Refuses a buffer that says it is on another device. A bare address says nothing, and is trusted."""
    if type(buffer) is int:
        return buffer
    if hasattr(buffer, "is_cuda"):  # PyTorch's tensors, whose own attributes are the quickest way
        if gpu is None:
            is_reachable = not buffer.is_cuda and getattr(buffer, "is_cpu", True)
        else:
            is_reachable = buffer.get_device() == gpu or buffer.is_pinned()
        if not is_reachable:
            raise _elsewhere(name, str(getattr(buffer, "device", "a GPU")), gpu)
        return int(buffer.data_ptr())
    if not hasattr(buffer, "__dlpack_device__"):
        if hasattr(buffer, "data_ptr"):
            return int(buffer.data_ptr())
        if isinstance(buffer, SupportsIndex):
            return int(buffer)
    if gpu is None and hasattr(buffer, "__dlpack_device__") and buffer.__dlpack_device__()[0] not in _DLPACK_HOST:
        raise _elsewhere(name, "a GPU", gpu)  # before `adopt`, which would need CuPy
    library, array = adopt(buffer)
    if (described := library.describe(array)).gpu != gpu:
        raise _elsewhere(name, place_name(described.gpu), gpu)
    return described.address


def size_of(workspace: Any, promised: int) -> int:
    """A workspace's bytes. A bare address is trusted to have what the plan's declared shapes need."""
    size: int = getattr(workspace, "nbytes", promised) if hasattr(workspace, "__dlpack__") else promised
    return size


def bounded(value: Value, buffer: Any, address: int, gpu: int | None) -> Any:
    """A ragged tensor's array in a form that the runtime takes, so that its size bounds accesses; else its address."""
    if not hasattr(buffer, "__dlpack__"):
        return address
    library, array = adopt(buffer)
    found = library.describe(array)
    if found.dtype is not value.dtype or found.gpu != gpu:
        return address
    if library is PYTORCH:
        return array.detach().as_strided((layout.span(found.dims, found.strides),), (1,))
    return array if layout.same_strides(found.dims, found.strides, layout.packed(found.dims)) else address


def number_in(value: Value, buffer: Any) -> float:
    """The number that a host buffer holds for a tensor that is passed by value."""
    try:
        address = address_of(value.name, buffer, None)
    except FrontendError as error:
        raise bad_buffer(f"tensor {value.name!r} is passed by value, so it takes memory on the host") from error
    number: float = np.frombuffer(ctypes.string_at(address, TYPES[value.dtype].size), to_numpy(value.dtype)).item()
    return number


def as_declared(value: Value, given: Any, stream: int) -> Any:
    """The array if it has the tensor's layout, or a copy of an input that has other strides. Other misfits raise."""
    if type(given) is int:
        return given
    library, array = adopt(given, stream)
    buffer = library.describe(array)
    if value.ragged_offset:
        binding.check_contents(value, buffer)
        return array
    if buffer.dtype is not value.dtype:
        raise bad_buffer(f"tensor {value.name!r} has type {value.dtype.name}, but its array is {buffer.dtype.name}")
    # Programs leave out axes of size 1, which cuDNN's operations need.
    sizes, strides = _squeezed(value.dims, value.strides)
    given_sizes, given_strides = _squeezed(buffer.dims, buffer.strides)
    if given_sizes != sizes:
        raise bad_buffer(f"tensor {value.name!r} has shape {value.dims}, but its array has shape {buffer.dims}")
    if layout.same_strides(sizes, given_strides, strides):
        return array
    if value.role is Role.OUTPUT or memory.overlaps_itself(value.dims, value.strides):
        raise bad_buffer(f"tensor {value.name!r} has strides {value.strides}, but its array has {buffer.strides}")
    with library.working_on(buffer.gpu, stream):
        copy = library.empty(value, buffer.gpu)
        library.assign(copy, array.reshape(value.dims))
    return copy


def _squeezed(dims: layout.Dims, strides: layout.Dims) -> tuple[layout.Dims, layout.Dims]:
    axes = [axis for axis, size in enumerate(dims) if size != 1]
    return tuple(dims[axis] for axis in axes), tuple(strides[axis] for axis in axes)


def _elsewhere(name: str, place: str, gpu: int | None) -> FrontendError:
    remedy = "; handles are for the CPU when no GPU can be used, and `frontend doctor` says why" * (gpu is None)
    return bad_buffer(f"the buffer for {name!r} is on {place}, but the handle's device is {place_name(gpu)}{remedy}")
