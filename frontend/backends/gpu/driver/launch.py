"""Loads kernels, and launches them."""

import ctypes
import threading
from collections.abc import Sequence
from itertools import accumulate, starmap
from math import prod

import numpy as np
from cuda.bindings import driver

from frontend.backends.gpu.kernel import Kernel
from frontend.errors import FrontendError, error_code_t
from frontend.ir.layout import Dims
from frontend.runtime.capture import relaxed_capture_mode

from .context import Context, checked, direct, pointer

_TAIL_PADDING = 64  # bytes; the driver copies a whole Params, which C++ pads to its alignment
_CONFIG = np.dtype(  # CUlaunchConfig
    [
        ("grid", "3u4"),
        ("block", "3u4"),
        ("shared_bytes", "u4"),
        ("stream", "u8"),
        ("attributes", "u8"),
        ("count", "u4"),
    ],
    align=True,
)
_COOPERATIVE, _DEPENDENT = (  # each a CUlaunchAttribute of 72 bytes, whose value is 1
    (ctypes.c_uint64 * 9)(int(getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")), 1)
    for name in ("COOPERATIVE", "PROGRAMMATIC_STREAM_SERIALIZATION")
)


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
    """Launches some kernels in order, from buffers that each call fills anew. Each thread has buffers of its own.

    The driver copies what it is given, so the arguments of the calls into it are made only once.
    """

    def __init__(self, kernels: Sequence[Kernel], functions: Sequence[Function], is_dependent: bool) -> None:
        """With `is_dependent`, a kernel may start before the last has ended; see await_previous_kernel."""
        self._kernels = kernels
        configs = np.array([_config(kernel, is_dependent) for kernel in kernels], _CONFIG)
        self._grids, self._streams = configs["grid"], configs["stream"]
        *starts, end = accumulate((kernel.parameter_bytes for kernel in kernels), initial=0)
        arguments = np.zeros(end + _TAIL_PADDING, np.uint8)
        self._arguments = arguments.data[:end]
        # Each kernel has one parameter, so each of these pointers is a whole list of parameters.
        self._parameters = np.array(starts, np.uint64) + np.uint64(arguments.ctypes.data)
        config, parameters = configs.ctypes.data, self._parameters.ctypes.data
        self._calls = [
            (pointer(config + n * _CONFIG.itemsize), pointer(function.handle), pointer(parameters + 8 * n), None)
            for n, function in enumerate(functions)
        ]

    def launch(self, grids: Dims, arguments: bytes, stream: int) -> None:
        self._grids.flat[:] = grids
        self._streams.fill(stream)
        self._arguments[:] = arguments
        for error in filter(None, starmap(direct("cuLaunchKernelEx"), self._calls)):
            if error == driver.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE:
                number = next(n for n, kernel in enumerate(self._kernels) if kernel.is_cooperative)
                raise too_few_sms(self._kernels[number], grids[3 * number :][:3], "fewer")
            checked((driver.CUresult(error),))


def _config(kernel: Kernel, is_dependent: bool) -> tuple[object, ...]:
    attribute = ctypes.addressof(_COOPERATIVE if kernel.is_cooperative else _DEPENDENT)
    return 0, (*kernel.block, 1, 1)[:3], kernel.shared_bytes, 0, attribute, kernel.is_cooperative or is_dependent


def too_few_sms(kernel: Kernel, grid: Dims, available: int | str) -> FrontendError:
    return FrontendError(
        f"kernel {kernel.name} needs {prod(grid)} SMs at once, but the stream's context has {available}; "
        'use a stream of the whole GPU, or build a plan that is not "spread" with build_plan_at_index',
        error_code_t.GRAPH_EXECUTION_FAILED,
    )
