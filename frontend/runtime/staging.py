"""The arrays that `run` makes: copies of inputs whose device or layout is not as declared, and the outputs."""

from dataclasses import dataclass
from math import prod
from typing import Any, Self

import numpy as np

from frontend.errors import bad_buffer
from frontend.ir import Value, layout, memory
from frontend.ir.dtypes import Array
from frontend.ops import ragged

from . import binding
from .addresses import MAX_ADDRESS
from .arrays import CUPY, Examined, Library


class DeviceBytes:
    """The GPU's copy of a host array. It is plain bytes, as CuPy lacks some of our types."""

    def __init__(self, value: Value, gpu: int, is_zeroed: bool = False) -> None:
        self.value = value
        with memory.room_for(value, gpu):
            self._bytes = CUPY.bytes(value.nbytes, is_zeroed)
        self.address = int(self._bytes.data.ptr)

    def upload(self, array: Array) -> Self:
        self._bytes.set(memory.to_bytes(self.value, array))
        return self

    def download(self) -> Array:
        return memory.typed(self.value, self._bytes.get())


@dataclass(frozen=True)
class Staging:
    """Allocates and copies for one call, all on its stream."""

    gpu: int | None
    stream: int
    is_capturing: bool

    def input(self, value: Value, given: Examined) -> Any:
        """The array, or a copy of it with the tensor's device, strides and alignment."""
        library, array, buffer = given
        binding.check_contents(value, buffer)
        if value.ragged_offset or buffer.dims != value.dims:  # flat storage is copied unchanged
            _check_whole(value, buffer.dims)
            value = Value(value.name, buffer.dims, buffer.strides, value.dtype, alignment=value.alignment)
        has_strides = layout.same_strides(value.dims, buffer.strides, value.strides)
        if not has_strides:
            _check_nothing_is_lost(value, given)
        if buffer.gpu is None and self.gpu is not None:
            self.check_not_capturing(f"copy {value.name!r} from the host", "pass an array that is on the GPU")
            with CUPY.working_on(self.gpu, self.stream):
                return DeviceBytes(value, self.gpu).upload(library.to_host(array))
        binding.check_device(f"the array for {value.name!r}", buffer, self.gpu)
        if has_strides and buffer.address % value.alignment == 0:
            return array
        with library.working_on(self.gpu, self.stream):
            copy = library.empty(value, self.gpu, _has_gaps(value))
            library.assign(copy, array)
        return copy

    def output(self, value: Value, library: Library | None, is_zeroed: bool, offsets: Array | None) -> Any:
        """Allocates an output, and zeroes what no kernel writes. Without a library, it is later copied to the host."""
        if offsets is not None:  # a ragged output is flat
            size = max(layout.span(value.dims, value.strides), ragged.needed_capacity(value, offsets))
            value, is_zeroed = value.viewed((size,), (1,)), True
            if value.nbytes > MAX_ADDRESS:
                raise bad_buffer(f"the offsets of ragged {value.name!r} ask for {value.nbytes:,} bytes")
        is_zeroed |= _has_gaps(value)
        if library is None:
            assert self.gpu is not None
            return DeviceBytes(value, self.gpu, is_zeroed)
        return library.empty(value, self.gpu, is_zeroed)

    def offsets(self, value: Value, given: Examined) -> Array:
        """Reads the ragged offsets of a tensor. That waits for the stream if they are on a GPU."""
        tensor = value.ragged_offset
        assert tensor
        library, array, buffer = given
        if buffer.gpu is not None:
            self.check_not_capturing(f"read the offsets that size ragged {value.name!r}", "use execute")
        with library.working_on(buffer.gpu, self.stream):
            found = library.to_host(array)
        return found if buffer.dims == tensor.dims else memory.typed(tensor, np.ascontiguousarray(found))

    def check_not_capturing(self, action: str, remedy: str) -> None:
        if self.is_capturing:
            raise bad_buffer(f"run cannot {action} while its stream is being captured; {remedy}")


def _has_gaps(value: Value) -> bool:
    return layout.span(value.dims, value.strides) > prod(value.dims)


def _check_whole(value: Value, dims: layout.Dims) -> None:
    """Raises unless flat storage is exactly the tensor's size, as `run` would otherwise ignore a part of it."""
    if not value.ragged_offset and (len(value.dims) == 1 or dims != (layout.span(value.dims, value.strides),)):
        raise bad_buffer(
            f"tensor {value.name!r} has shape {value.dims}, but its array has shape {dims}; "
            "pass a slice of it, or use execute, which takes a longer flat array as storage"
        )


def _check_nothing_is_lost(value: Value, given: Examined) -> None:
    """Raises if declared strides that overlap would store several different elements of the array in one place."""
    library, array, buffer = given
    if not memory.overlaps_itself(value.dims, value.strides):
        return
    axes = zip(value.dims, value.strides, buffer.strides, strict=True)
    distinct = tuple(dim if ours or theirs else 1 for dim, ours, theirs in axes)  # without the axes that both expand
    if not memory.overlaps_itself(distinct, value.strides):
        return
    if buffer.gpu is None:
        host = library.to_host(array)
        if memory.typed(value, memory.to_bytes(value, host)).tobytes() == host.tobytes():
            return
    raise bad_buffer(
        f"tensor {value.name!r} has the strides {value.strides}, which overlap, so it cannot hold an array with the "
        f"strides {buffer.strides}; declare it with set_stride, or like an array that is not expanded"
    )
