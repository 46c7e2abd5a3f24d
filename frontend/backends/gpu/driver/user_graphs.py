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


def record(gpu: int, graph: int, launch: Callable[[int], None], owner: object, is_update: bool) -> None:
    """Makes what `launch` does on a stream the one node of an empty graph, a child graph; or updates such a node."""
    with _context(gpu).private_stream() as stream, ExitStack() as cleanup:
        old = _nodes_of(graph)
        if list(map(_kind_of, old)) != [driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_GRAPH] * is_update:
            wanted = "be as populate_cuda_graph left it" if is_update else "be empty"
            raise FrontendError(f"the CUDA graph must {wanted}, but has {len(old)} node(s)")
        checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            launch(stream)
        finally:
            error, new = ended = driver.cuStreamEndCapture(stream)
            if not error:
                cleanup.callback(driver.cuGraphDestroy, new)
        checked(ended)
        if old and _took_arguments(child := checked(driver.cuGraphChildGraphNodeGetGraph(old[0])), new):
            return _retain(child, owner, ("graph", int(child), id(owner)))
        _retain(new, owner, object())
        checked(driver.cuGraphAddChildGraphNode(graph, None, 0, new))  # which copies it, with its references
        for node in old:
            checked(driver.cuGraphDestroyNode(node))


def retain_in_capture(gpu: int, stream: int, owner: object) -> None:
    """Keeps an object alive as long as the graph that this stream is captured into."""
    with _context(gpu), relaxed_capture_mode():
        checked(found := driver.cuStreamGetCaptureInfo(stream))
        _, status, capture, graph, *_ = found
        if status == driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
            _retain(graph, owner, ("capture", int(capture), id(owner)))


def _retain(graph: Any, owner: object, key: Hashable) -> None:
    """Keeps an object alive as long as a graph, its copies and its instances; once for each key."""
    with _retaining:
        for gone in [other for other, (lock, _) in _retained.items() if _acquire(lock, 0)]:
            _free(_retained.pop(gone)[0])
        if key not in _retained:
            _acquire(lock := _new_lock(), 0)
            flags = driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
            reference = checked(driver.cuUserObjectCreate(lock, driver.CUhostFn(_RELEASE), 1, flags))
            _retained[key] = lock, owner
            move = driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
            checked(driver.cuGraphRetainUserObject(graph, reference, 1, move))


def _took_arguments(graph: Any, source: Any) -> bool:
    """If both graphs launch the same kernels, gives the first the arguments of the second.

    Its nodes must stay, as cudaGraphExecChildGraphNodeSetParams finds an instance's kernels by them.
    """
    nodes, others = _nodes_of(graph), _nodes_of(source)
    if any(_kind_of(node) != driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL for node in (*nodes, *others)):
        return False
    old, new = ([checked(driver.cuGraphKernelNodeGetParams(node)) for node in side] for side in (nodes, others))
    if [int(launch.func) for launch in old] != [int(launch.func) for launch in new]:
        return False
    for node, launch in zip(nodes, new, strict=True):
        checked(driver.cuGraphKernelNodeSetParams(node, launch))
    return True


def _kind_of(node: Any) -> Any:
    return checked(driver.cuGraphNodeGetType(node))


def _nodes_of(graph: Any) -> list[Any]:
    count = checked(driver.cuGraphGetNodes(graph))
    return list(driver.cuGraphGetNodes(graph, count)[1]) if count else []


@cache
def _context(gpu: int) -> Context:
    return Context(checked(driver.cuDeviceGet(gpu)))
