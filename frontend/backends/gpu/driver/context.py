"""A GPU's primary context, and calls of the driver that leave a user's stream captures valid."""

import ctypes
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, TypeVar

from cuda.bindings import driver

from frontend.errors import FrontendError, error_code_t
from frontend.runtime.capture import relaxed_capture_mode

T = TypeVar("T")
LEGACY_STREAMS = (0, 1)  # the null stream and CU_STREAM_LEGACY, which cannot be captured
_LIBRARY = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a call of the driver returned. Raises if the call failed."""
    if result[0]:
        raise FrontendError(f"the CUDA driver failed with {result[0].name}", error_code_t.CUDA_API_FAILED)
    return result[-1]


@cache
def direct(name: str) -> Callable[..., int]:
    """A function of the driver, called without the bindings, which take microseconds to convert its arguments.

    It states no types, as converting to those is slow too. So an int passes as C's int, and a `pointer` as itself.
    """
    return ctypes.CDLL(_LIBRARY)[name]


pointer = ctypes.c_void_p.from_param


def is_capturing(stream: int) -> bool:
    """It needs a current context."""
    if stream in LEGACY_STREAMS:
        return False
    if error := direct("cuStreamIsCapturing")(pointer(stream), ctypes.byref(status := ctypes.c_int())):
        checked((driver.CUresult(error),))
    return bool(status)


class Context:
    """Makes a GPU current for a while, in any thread, and then restores the caller's context."""

    def __init__(self, device: Any) -> None:
        self._context, self._process = checked(driver.cuDevicePrimaryCtxRetain(device)), os.getpid()
        self._handle, self._unreleased = int(self._context), deque[Callable[[], object]]()

    def __enter__(self) -> None:
        checked(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *error: object) -> None:
        driver.cuCtxPopCurrent()

    def around(self, function: Callable[..., T]) -> Callable[..., T]:
        def within(*arguments: Any) -> T:
            if int(driver.cuCtxGetCurrent()[1]) == self._handle:  # the usual case, and asking is quicker than pushing
                return function(*arguments)
            with self:
                return function(*arguments)

        return within

    @contextmanager
    def private_stream(self) -> Iterator[int]:
        """A stream for work that is no part of any capture that may be under way. Waits for that work at the end."""
        with self, relaxed_capture_mode():
            stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            try:
                yield int(stream)
                checked(driver.cuStreamSynchronize(stream))
            finally:
                driver.cuStreamDestroy(stream)

    def release_with(self, owner: object, release: Callable[[Any], object], resource: Any) -> None:
        """Calls `release(resource)` once the owner is collected, which may happen in any thread during any capture.

        Nothing here may synchronize the context, which ends a capture in every mode. The driver itself waits for
        running kernels before it frees memory or unloads a module.
        """
        weakref.finalize(owner, self._release, release, resource).atexit = False

    def _release(self, release: Callable[[Any], object], resource: Any) -> None:
        if os.getpid() == self._process:  # a forked child cannot use its parent's context
            self._unreleased.append(partial(release, resource))
            with self, relaxed_capture_mode(), suppress(IndexError):
                # The query fails while a blocking stream is captured, which waiting for the default stream would end.
                while not driver.cuStreamIsCapturing(0)[0]:
                    self._unreleased.popleft()()
