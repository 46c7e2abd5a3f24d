"""Records a plan's launches in a CUDA graph that the user owns."""

from functools import partial
from typing import Any

from frontend.errors import FrontendError, GraphNotSupportedError
from frontend.runtime.arrays import CUPY
from frontend.runtime.binding import Pack, is_address
from frontend.runtime.execution import Runner


def record(runner: Runner, pack: Pack, workspace: Any, cuda_graph: int, replaces: bool) -> None:
    """The CUDA graph keeps the plan alive, and the workspace if that has to be allocated here."""
    if (gpu := runner.executable.gpu) is None:
        raise GraphNotSupportedError("a CUDA graph needs a plan for a GPU, but this one runs on the host")
    if not is_address(cuda_graph) or cuda_graph <= 0:
        raise FrontendError(f"a CUDA graph is given by its address, such as int(CUgraph), not {cuda_graph!r}")
    from frontend.backends.gpu.driver import user_graphs

    own = None
    if workspace is None and runner.workspace_size:
        workspace = own = runner.new_workspace(runner.workspace_size, CUPY, 0)
    user_graphs.record(gpu, int(cuda_graph), partial(runner.execute, pack, workspace), (runner, own), replaces)
