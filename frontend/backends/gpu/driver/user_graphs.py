"""Puts launches into a user's CUDA graph, and keeps what they refer to alive as long as that graph."""

import ctypes
import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import cache
from typing import Any

from cuda.bindings import driver

from frontend.errors import FrontendError
from frontend.runtime.capture import relaxed_capture_mode

from .context import Context, checked

# The driver says from a thread of its own that a graph is gone, perhaps after the interpreter has ended. So it is
# given one of the interpreter's plain C locks to release, which runs no Python, and we look at the locks later.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_RELEASE = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value

_retained: dict[Hashable, tuple[int, object]] = {}  # each owner with its lock
_retaining = threading.Lock()


def record(gpu: int, graph: int, launch: Callable[[int], None], owner: object, replaces: bool) -> None:
    """Makes what `launch` does on a stream the one node of an empty graph, or `replaces` such a node.

    The node is a child graph, so the user's graph keeps its shape, and its executable graphs can be updated from it.
    """
    with _context(gpu).private_stream() as stream, ExitStack() as cleanup:
        old = _nodes_of(graph)
        kinds = [checked(driver.cuGraphNodeGetType(node)) for node in old]
        if kinds != [driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_GRAPH] * replaces:
            wanted = "be as populate_cuda_graph left it" if replaces else "be empty"
            raise FrontendError(f"the CUDA graph must {wanted}, but has {len(old)} node(s)")
        checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            launch(stream)
            retain_in_capture(gpu, stream, owner)
        finally:
            error, child = ended = driver.cuStreamEndCapture(stream)
            if not error:
                cleanup.callback(driver.cuGraphDestroy, child)
        checked(driver.cuGraphAddChildGraphNode(graph, None, 0, checked(ended)))  # which copies the child
        for node in old:
            checked(driver.cuGraphDestroyNode(node))


def retain_in_capture(gpu: int, stream: int, owner: object) -> None:
    """Keeps an object alive as long as the graph that this stream is captured into, its copies and its instances."""
    with _context(gpu), relaxed_capture_mode(), _retaining:
        checked(found := driver.cuStreamGetCaptureInfo(stream))
        _, status, capture, graph, *_ = found
        if status != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
            return
        if (key := (int(capture), id(owner))) in _retained:
            return
        for gone in [other for other, (lock, _) in _retained.items() if _acquire(lock, 0)]:
            _free(_retained.pop(gone)[0])
        _acquire(lock := _new_lock(), 0)
        flags = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        reference = checked(driver.cuUserObjectCreate(lock, driver.CUhostFn(_RELEASE), 1, flags))
        _retained[key] = lock, owner
        move = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
        checked(driver.cuGraphRetainUserObject(graph, reference, 1, move))


def _nodes_of(graph: int) -> list[Any]:
    count = checked(driver.cuGraphGetNodes(graph))
    return list(driver.cuGraphGetNodes(graph, count)[1]) if count else []


@cache
def _context(gpu: int) -> Context:
    return Context(checked(driver.cuDeviceGet(gpu)))
