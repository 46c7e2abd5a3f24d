"""Records a plan's launches in a CUDA graph that the user owns."""

from functools import partial
from typing import Any

from frontend.errors import FrontendError, GraphNotSupportedError, bad_buffer
from frontend.runtime.binding import Pack, is_address
from frontend.runtime.execution import Runner


def record(runner: Runner, pack: Pack, workspace: Any, cuda_graph: int, is_update: bool) -> None:
    """The CUDA graph keeps the plan alive, but not the buffers."""
    if (gpu := runner.executable.gpu) is None:
        raise GraphNotSupportedError("a CUDA graph needs a plan for a GPU, but this one runs on the host")
    if not is_address(cuda_graph) or cuda_graph <= 0:
        raise FrontendError(f"a CUDA graph is given by its address, such as int(CUgraph), not {cuda_graph!r}")
    if workspace is None and runner.workspace_size:
        raise bad_buffer(f"a CUDA graph allocates nothing, so it needs a workspace of {runner.workspace_size:,} bytes")
    from frontend.backends.gpu.driver import user_graphs

    user_graphs.record(gpu, int(cuda_graph), partial(runner.execute, pack, workspace), runner, is_update)
