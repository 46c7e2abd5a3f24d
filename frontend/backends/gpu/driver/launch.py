"""Loads kernels, and launches them."""

import ctypes
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from itertools import accumulate, count
from math import prod

from cuda.bindings import driver

from frontend.backends.gpu.kernel import Kernel
from frontend.errors import FrontendError, error_code_t
from frontend.ir.layout import Dims
from frontend.runtime.capture import relaxed_capture_mode
from frontend.runtime.executable import Launch

from .context import Context, checked, direct
from .device import Call

_TAIL_PADDING = bytes(64)  # the driver copies a whole Params, which C++ pads to its alignment
_CONFIG = struct.Struct("7I2PI4x")  # CUlaunchConfig: the grid, the block, shared bytes, the stream and the attributes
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


def launcher(calls: Sequence[Call], functions: Sequence[Function], stream: int, is_dependent: bool) -> Launch:
    """With `is_dependent`, a kernel may start before the last has ended; see await_previous_kernel."""
    configs = [_config(grid, k.block, k.shared_bytes, k.is_cooperative, is_dependent, stream) for k, grid, _ in calls]
    kernels, packed = [kernel for kernel, _, _ in calls], [arguments for _, _, arguments in calls]
    joined = ctypes.c_char_p(b"".join([*packed, _TAIL_PADDING]))
    # Each kernel has one parameter, so each of these pointers is a whole list of parameters.
    pointers = array("Q", accumulate(map(len, packed), initial=ctypes.c_void_p.from_buffer(joined).value))
    launch_kernel = _launch_kernel()

    def launch(_alive: object = joined) -> None:
        for config, function, parameters in zip(configs, functions, count(pointers.buffer_info()[0], 8), strict=False):
            if error := launch_kernel(config, function.handle, parameters, None):
                if error == driver.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE:
                    raise too_few_sms(next(kernel for kernel in kernels if kernel.is_cooperative), "fewer")
                checked((driver.CUresult(error),))

    return launch


@lru_cache(maxsize=1024)
def _config(grid: Dims, block: Dims, shared_bytes: int, is_cooperative: bool, is_dependent: bool, stream: int) -> bytes:
    attribute = ctypes.addressof(_COOPERATIVE if is_cooperative else _DEPENDENT)
    shape = *(*grid, 1, 1)[:3], *(*block, 1, 1)[:3], shared_bytes
    return _CONFIG.pack(*shape, stream, attribute, is_cooperative or is_dependent)


def too_few_sms(kernel: Kernel, available: int | str) -> FrontendError:
    return FrontendError(
        f"kernel {kernel.name} needs {prod(kernel.grid)} SMs at once, but the stream's context has {available}; "
        'use a stream of the whole GPU, or build a plan that is not "spread" with build_plan_at_index',
        error_code_t.GRAPH_EXECUTION_FAILED,
    )


@cache
def _launch_kernel() -> Callable[..., int]:
    return direct("cuLaunchKernelEx", *[ctypes.c_void_p] * 4)
