"""Launches many kernels as one CUDA graph, whose nodes get new grids and arguments before each launch."""

import ctypes
from collections.abc import Sequence
from functools import partial
from itertools import starmap

import numpy as np
from cuda.bindings import driver

from frontend.backends.gpu.kernel import Kernel
from frontend.runtime.executable import Launch

from .context import Context, checked, direct, is_capturing, pointer
from .cuda_graph import CudaGraph
from .device import CONFIG
from .launch import Function, Launches

STREAK = 8  # launches in a row on one stream before a graph is made for it, which costs about as much as those
# CUDA_KERNEL_NODE_PARAMS_v2. The shape is the grid, the block and the shared bytes, as at the start of a CONFIG.
_NODE = np.dtype([("function", "u8"), ("shape", "u4", 7), ("parameters", "u8"), ("unused", "u8", 3)], align=True)


class PatchingLaunches(Launches):
    """Patching a node takes the host a sixth as long as launching its kernel.

    Launches of one graph never overlap, so it serves one stream, and the others launch kernel by kernel.
    """

    def __init__(self, kernels: Sequence[Kernel], functions: Sequence[Function], context: Context) -> None:
        super().__init__(kernels, functions)
        self._context, self._stream, self._streak = context, 0, 0
        self._graph: CudaGraph | None = None
        self._nodes = np.zeros(len(kernels), _NODE)
        self._nodes["function"] = [function.handle for function in functions]
        self._nodes["parameters"] = list(map(ctypes.addressof, self._parameters))
        self._node_shapes = self._nodes["shape"]
        self._shapes = np.ndarray((len(kernels), 7), "u4", self._buffer, 0, (CONFIG.size, 4))

    def launch(self, packed: bytes, stream: int) -> None:
        if is_capturing(stream):
            return super().launch(packed, stream)
        if stream != self._stream:
            self._graph, self._stream, self._streak = None, stream, 0
        self._streak += 1
        if self._streak <= STREAK:
            return super().launch(packed, stream)
        self._buffer[:] = packed
        graph = self._graph or self._recorded()
        self._node_shapes[:] = self._shapes
        for error in filter(None, starmap(direct("cuGraphExecKernelNodeSetParams_v2"), self._patches)):
            checked((driver.CUresult(error),))
        graph.launch(stream)

    def _recorded(self) -> CudaGraph:
        def prepare(number: int, stream: int) -> Launch:
            *shape, _, attributes, count = CONFIG.unpack_from(self._buffer, number * CONFIG.size)
            CONFIG.pack_into(self._buffer, number * CONFIG.size, *shape, stream, attributes, count)
            return lambda: checked((driver.CUresult(direct("cuLaunchKernelEx")(*self._calls[number])),))

        self._graph = graph = CudaGraph(self._context, [partial(prepare, n) for n in range(len(self._nodes))])
        starts = range(self._nodes.ctypes.data, self._nodes.ctypes.data + self._nodes.nbytes, _NODE.itemsize)
        self._patches = [tuple(map(pointer, (graph.handle, *pair))) for pair in zip(graph.nodes, starts, strict=True)]
        return graph
