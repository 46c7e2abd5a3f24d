"""Captures launches into a CUDA graph."""

from collections.abc import Callable, Sequence

from cuda.bindings import driver

from frontend.runtime.executable import Launch

from .context import Context, checked, direct, pointer


class CudaGraph:
    """The launches that some functions prepare for a stream, ready to be replayed on any stream."""

    def __init__(self, context: Context, launchers: Sequence[Callable[[int], Launch]]) -> None:
        self.nodes = list[int]()  # the last of each launch
        with context.private_stream() as stream:
            launches = [prepare(stream) for prepare in launchers]
            checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                for launch in launches:
                    launch()
                    self.nodes += map(int, driver.cuStreamGetCaptureInfo(stream)[4])
            finally:
                ended = driver.cuStreamEndCapture(stream)
            context.release_with(self, driver.cuGraphDestroy, graph := checked(ended))  # it owns the nodes
            self.handle = int(checked(driver.cuGraphInstantiate(graph, 0)))
        context.release_with(self, driver.cuGraphExecDestroy, self.handle)

    def launch(self, stream: int) -> None:
        if error := direct("cuGraphLaunch")(pointer(self.handle), pointer(stream)):
            checked((driver.CUresult(error),))
