"""Reports the checks that fail while a network runs, such as a Gather's index that is out of range."""

import ctypes
from collections.abc import Sequence
from threading import Lock
from typing import Any

import numpy as np

from frontend.api.graph import Graph
from frontend.api.handle import Handle
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.errors import FrontendError
from frontend.ir.dtypes import Array
from frontend.ops.custom import Custom_kernel_attributes
from frontend.runtime.capture import relaxed_capture_mode

# It never clears a byte, so a later call that passes cannot hide a failure, on whichever stream it runs.
_SOURCE = """
__global__ void record_failures(const bool* passed, bool* failed) {
  if (!passed[blockIdx.x]) failed[blockIdx.x] = true;
}
"""
_PAGE_BYTES = 4096
_PORTABLE_AND_MAPPED = 3  # cudaHostAllocPortable | cudaHostAllocMapped


def raise_first_failure(messages: Sequence[str], passed: Array) -> None:
    if not passed.all():
        raise FrontendError(messages[int(passed.argmin())])


def recorder(count: int, handle: Handle) -> Graph:
    """The built graph with which a FailureLog records so many checks."""
    graph, kernel = Graph(), Custom_kernel_attributes().set_source(_SOURCE, "record_failures").set_launch([count], [1])
    flags = graph.tensor(Tensor(name="passed", dim=(count,), data_type=DataType_t.BOOLEAN))
    (log,) = graph.custom_kernel([flags], kernel.add_output([count], DataType_t.BOOLEAN))
    log.set_name("failed").set_output(True).set_alignment(1)
    return graph.build(handle)


class FailureLog:
    """Brings failed checks from a GPU to the host without a synchronization.

    A kernel sets a byte of pinned host memory for each check that failed. Reading those takes no CUDA call, so it is
    legal during a stream capture, and it also sees the failures of a CUDA graph's replays.
    """

    def __init__(self, messages: Sequence[str], recorder: Graph, gpu: int) -> None:
        self._messages, self._failed, self._recorder = messages, _PINNED.allocate(len(messages), gpu), recorder

    def record(self, passed: Any) -> None:
        """Takes one run's flags, on the GPU."""
        self._recorder.execute({"passed": passed, "failed": self._failed.ctypes.data})

    def raise_if_failed(self) -> None:
        """Each failure is raised once."""
        if (failed := self._failed.nonzero()[0]).size:
            self._failed[failed] = False
            raise FrontendError(f"{self._messages[failed[0]]} (found on the GPU, in this call or an earlier one)")


class _PinnedBytes:
    """Hands out host memory that GPUs can write. No byte is freed or reused, as a kernel may outlive its network."""

    def __init__(self) -> None:
        self._unused, self._lock = np.zeros(0, bool), Lock()

    def allocate(self, count: int, gpu: int) -> Array:
        import cupy

        with self._lock, cupy.cuda.Device(gpu):
            if len(self._unused) < count:
                size = max(count, _PAGE_BYTES)
                with relaxed_capture_mode():
                    address = cupy.cuda.runtime.hostAlloc(size, _PORTABLE_AND_MAPPED)
                self._unused = np.ctypeslib.as_array((ctypes.c_bool * size).from_address(address))
                self._unused[:] = False
            taken, self._unused = self._unused[:count], self._unused[count:]
        return taken


_PINNED = _PinnedBytes()
