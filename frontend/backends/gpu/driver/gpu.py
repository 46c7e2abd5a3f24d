"""A real GPU, through the driver."""

import statistics
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from cuda.bindings import driver

from frontend.backends.gpu.arch.tables import with_table
from frontend.backends.gpu.arch.target import Feature, Target, typical_target
from frontend.backends.gpu.kernel import Kernel, TensorMap
from frontend.backends.gpu.residency import Residency, residency
from frontend.errors import FrontendError, error_code_t
from frontend.ir.dtypes import Array
from frontend.runtime.arrays import CUPY
from frontend.runtime.executable import Launch

from . import tensor_maps
from .context import LEGACY_STREAMS, Context, checked, is_capturing
from .cuda_graph import CudaGraph
from .device import MIN_GRAPH_KERNELS, Allocation, Device, Encoder, Launcher, T, binaries
from .launch import Function, Launches, attributes_of, blocks_of, too_few_sms
from .patched_graph import PatchingLaunches

_NOISE_BYTES, _NOISE_MASK = 2**18, 0xBF  # the mask keeps noise small and finite in every floating type
_REPLAYS = 5
# The first driver versions whose CUDA graphs have edges for programmatic dependent launch, and with green contexts.
_GRAPH_EDGE_DATA, _GREEN_CONTEXTS = 12030, 12040
_LAUNCH_CARVEOUTS = 12080  # one whose launches take a carveout
KEPT_KERNELS = 4096  # the latest stay loaded without a plan, as the next plan may need them


def open_gpu(ordinal: int | None) -> "Gpu":
    """A GPU with a number, as PyTorch's are, opens without CuPy, which is slow to import."""
    try:
        if ordinal is None:
            import cupy

            ordinal = cupy.cuda.runtime.getDevice()
        checked(driver.cuInit(0))
        count = checked(driver.cuDeviceGetCount())
    except (RuntimeError, FrontendError) as error:
        raise FrontendError(f"CUDA finds no GPU: {error}", error_code_t.INVALID_CUDA_DEVICE) from error
    if ordinal >= count:
        raise FrontendError(f"there is no cuda:{ordinal}; CUDA finds {count} GPU(s)", error_code_t.INVALID_CUDA_DEVICE)
    return _gpu(ordinal)


class _Memory:
    """Not from a pool, which could hand it out again while kernels on other streams still read it."""

    def __init__(self, context: Context, size: int) -> None:
        error, pointer = result = driver.cuMemAlloc(max(size, 1))
        if error == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            _, free, total = driver.cuMemGetInfo()
            raise MemoryError(f"{free:,} of {total:,} bytes are free")
        self.address = int(checked(result))
        context.release_with(self, driver.cuMemFree, pointer)


class Gpu(Device):
    def __init__(self, ordinal: int) -> None:
        super().__init__()
        device = checked(driver.cuDeviceGet(ordinal))
        self.ordinal, self._current = ordinal, Context(device)
        self._attribute = attribute = partial(_attribute, device)
        typical = typical_target(10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"))
        self._is_capturing = self._current.around(is_capturing)
        with self._current:  # under MPS, the count is that of the current context's share
            sms = attribute("MULTIPROCESSOR_COUNT")
        self.model = checked(driver.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        shared_bytes, l2_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"), attribute("L2_CACHE_SIZE")
        self.target = with_table(replace(typical, sms=sms, shared_bytes=shared_bytes, l2_bytes=l2_bytes), self.model)
        self._driver_version = checked(driver.cuDriverGetVersion())
        self._functions: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()
        self._latest: deque[Function] = deque(maxlen=KEPT_KERNELS)

    @property
    def rated(self) -> Target:
        clock, memory_clock = (self._attribute(name) // 1000 for name in ("CLOCK_RATE", "MEMORY_CLOCK_RATE"))
        bytes_per_cycle = 2 * self._attribute("GLOBAL_MEMORY_BUS_WIDTH") // 8  # on both edges of the clock
        bandwidth = memory_clock * bytes_per_cycle or self.target.bytes_per_microsecond  # integrated GPUs may say 0
        return replace(self.target, megahertz=clock, bytes_per_microsecond=bandwidth)

    def load(self, kernels: Sequence[Kernel]) -> object:
        found = {kernel.source: function for kernel in kernels if (function := self._functions.get(kernel.source))}
        missing = {kernel.source: kernel for kernel in kernels if kernel.source not in found}
        for source, cubin in binaries(missing.values(), self.target).items():
            function = Function(self._current, cubin, missing[source].name, self.target.shared_bytes)
            found[source] = self._functions.setdefault(source, function)
            self._latest.append(function)
        return found

    def allocate(self, size: int, content: Array | None = None) -> Allocation:
        content = _noise()[:size] if content is None else content
        with self._current.private_stream() as stream:
            memory = _Memory(self._current, size)
            start, filled = memory.address, content.nbytes
            checked(driver.cuMemcpyHtoDAsync(start, content.ctypes.data, filled, stream))
            while filled < size:
                checked(driver.cuMemcpyDtoDAsync(start + filled, start, min(filled, size - filled), stream))
                filled *= 2
        return Allocation(start, memory)

    def encoder(self, tensor_map: TensorMap) -> Encoder:
        return tensor_maps.encoder(tensor_map)

    def within(self, function: Callable[..., T]) -> Callable[..., T]:
        return self._current.around(function)

    def resources(self, kernel: Kernel) -> tuple[int, int, int]:
        # Any launch may be captured, so dependent launch needs a driver whose graphs can hold it.
        is_dependent = Feature.DEPENDENT_LAUNCH in self.target.features and self._driver_version >= _GRAPH_EDGE_DATA
        may_spread = is_dependent and self._driver_version >= _LAUNCH_CARVEOUTS
        shared_bytes, carveout = residency(kernel, self.target) if may_spread else Residency(kernel.shared_bytes)
        return shared_bytes, *attributes_of(kernel, is_dependent, carveout)

    def launcher(self, kernels: Sequence[Kernel]) -> Launcher:
        functions, is_long = [self._functions[kernel.source] for kernel in kernels], len(kernels) >= MIN_GRAPH_KERNELS
        launches = PatchingLaunches(kernels, functions, self._current) if is_long else Launches(kernels, functions)
        launch = self.within(launches.launch)
        cooperative = [number for number, kernel in enumerate(kernels) if kernel.is_cooperative]

        def prepare(packed: bytes, stream: int) -> Launch:
            for number in cooperative:
                if (blocks := blocks_of(packed, number)) > (sms := self._sms_of(stream)):
                    raise too_few_sms(kernels[number], blocks, sms)
            return partial(launch, packed, stream)

        return prepare

    def run(self, prepare: Callable[[int], Launch]) -> None:
        with self._current.private_stream() as stream:
            prepare(stream)()

    def capture_query(self, stream: int) -> Callable[[], bool] | None:
        return None if stream in LEGACY_STREAMS else partial(self._is_capturing, stream)

    def record(self, prepare: Callable[[int], Launch], stream: int) -> Launch:
        one_by_one, graph = prepare(stream), cache(lambda: CudaGraph(self._current, [prepare]))

        def launch() -> None:
            if is_capturing(stream):  # a graph cannot be launched into a capture
                return one_by_one()
            graph().launch(stream)

        return self._current.around(launch)

    def microseconds(self, launchers: Sequence[Callable[[int], Launch]]) -> float:
        import cupy

        graph = CudaGraph(self._current, launchers)
        with self._current.private_stream() as stream:
            # Work on the default stream would distort the times. The query fails if waiting would end a capture.
            if not driver.cuStreamIsCapturing(0)[0]:
                checked(driver.cuStreamSynchronize(0))
            events = []
            with CUPY.working_on(self.ordinal, stream):
                for _ in range(1 + _REPLAYS):
                    graph.launch(stream)
                    events.append(cupy.cuda.get_current_stream().record())
            checked(driver.cuStreamSynchronize(stream))
            milliseconds = list(map(cupy.cuda.get_elapsed_time, events, events[1:]))
        return float(1000 * statistics.median(milliseconds) / len(launchers))

    def _sms_of(self, stream: int) -> int:
        """The SMs that work on a stream can use: only some if the stream belongs to a green context."""
        # A query that the driver refuses would end a capture. The launch itself checks the size too.
        if self._driver_version < _GREEN_CONTEXTS or stream in LEGACY_STREAMS or self._is_capturing(stream):
            return self.target.sms
        with self._current:
            error, green = driver.cuStreamGetGreenCtx(stream)
        if error or not int(green):
            return self.target.sms
        resource = checked(driver.cuGreenCtxGetDevResource(green, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
        return int(resource.sm.smCount)


_gpu = cache(Gpu)


@cache
def _noise() -> Array:
    """The content of scratch buffers. Random data draws as much power as real data, and so gives true times."""
    return np.asarray(np.random.default_rng(0).integers(0, 256, _NOISE_BYTES, np.uint8) & _NOISE_MASK)


def _attribute(device: Any, name: str) -> int:
    key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(checked(driver.cuDeviceGetAttribute(key, device)))
