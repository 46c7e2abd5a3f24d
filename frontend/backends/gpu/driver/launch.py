"""Loads kernels, and launches them."""

import ctypes
import threading
from collections.abc import Sequence
from ctypes import byref
from itertools import accumulate, starmap
from math import prod
from typing import Any

from cuda.bindings import driver

from frontend.backends.gpu.kernel import Kernel
from frontend.errors import FrontendError, error_code_t
from frontend.runtime.capture import relaxed_capture_mode

from .context import Context, checked, direct, pointer
from .device import CONFIG

_TAIL_PADDING = 64  # bytes; the driver copies a whole Params, which C++ pads to its alignment
_ATTRIBUTES: dict[tuple[tuple[str, int], ...], ctypes.Array[Any]] = {}


class Function:
    """A loaded kernel."""

    def __init__(self, context: Context, cubin: bytes, name: str, shared_bytes: int) -> None:
        attributes = driver.CUfunction_attribute
        with context, relaxed_capture_mode():
            module = checked(driver.cuModuleLoadData(cubin))
            context.release_with(self, driver.cuModuleUnload, module)
            self.handle = int(checked(driver.cuModuleGetFunction(module, name.encode())))
            # Launches of one function differ in their shared memory, so it is allowed all that there is.
            static = checked(driver.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self.handle))
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self.handle, limit, shared_bytes - static))


class Launches(threading.local):
    """Launches some kernels in order, from a buffer that each call fills anew. Each thread has a buffer of its own.

    The driver copies what it is given, so the arguments of the calls into it are made only once.
    """

    def __init__(self, kernels: Sequence[Kernel], functions: Sequence[Function]) -> None:
        *starts, end = accumulate((kernel.parameter_bytes for kernel in kernels), initial=len(kernels) * CONFIG.size)
        buffer = (ctypes.c_uint64 * ((end + _TAIL_PADDING) // 8 + 1))()
        self._kernels, self._buffer, first = kernels, memoryview(buffer).cast("B")[:end], ctypes.addressof(buffer)
        # Each kernel has one parameter, so a pointer to its address is a whole list of parameters.
        self._parameters = [ctypes.c_void_p(first + start) for start in starts]
        self._calls = [
            (pointer(first + n * CONFIG.size), pointer(function.handle), byref(parameter), None)
            for n, (function, parameter) in enumerate(zip(functions, self._parameters, strict=True))
        ]

    def launch(self, packed: bytes, stream: int) -> None:
        """The packed configs name the stream."""
        self._buffer[:] = packed
        for error in filter(None, starmap(direct("cuLaunchKernelEx"), self._calls)):
            if error == driver.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE:
                number = next(n for n, kernel in enumerate(self._kernels) if kernel.is_cooperative)
                raise too_few_sms(self._kernels[number], blocks_of(packed, number), "fewer")
            checked((driver.CUresult(error),))


def attributes_of(kernel: Kernel, is_dependent: bool, carveout: int | None) -> tuple[int, int]:
    """With `is_dependent`, a kernel may start before the last has ended; see await_previous_kernel."""
    ordering = "COOPERATIVE" if kernel.is_cooperative else "PROGRAMMATIC_STREAM_SERIALIZATION"
    values = [(ordering, 1)] if kernel.is_cooperative or is_dependent else []
    values += [] if carveout is None else [("PREFERRED_SHARED_MEMORY_CARVEOUT", carveout)]
    return ctypes.addressof(_attribute_array(*values)), len(values)


def _attribute_array(*values: tuple[str, int]) -> ctypes.Array[Any]:
    """CUlaunchAttributes, each of 72 bytes. Packed launches point to them, so the first copy is never replaced."""
    array = (ctypes.c_uint64 * 9 * len(values))()
    for row, (name, value) in zip(array, values, strict=True):
        row[:2] = int(getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")), value
    return _ATTRIBUTES.setdefault(values, array)


def blocks_of(packed: bytes, number: int) -> int:
    """The size of the grid of the kernel with this number."""
    return int(prod(CONFIG.unpack_from(packed, number * CONFIG.size)[:3]))


def too_few_sms(kernel: Kernel, blocks: int, available: int | str) -> FrontendError:
    return FrontendError(
        f"kernel {kernel.name} needs {blocks} SMs at once, but the stream's context has {available}; "
        'use a stream of the whole GPU, or build a plan that is not "spread" with build_plan_at_index',
        error_code_t.GRAPH_EXECUTION_FAILED,
    )
