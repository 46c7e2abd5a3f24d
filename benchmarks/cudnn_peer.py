"""A convolution or matmul with its epilogue fused by cuDNN, under the fastest of its first plans."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice

import cudnn
import torch

from benchmarks.problem import Problem, Workload
from benchmarks.timing import microseconds

MAX_PLANS = 10
TYPES = {
    torch.float16: cudnn.data_type.HALF,
    torch.bfloat16: cudnn.data_type.BFLOAT16,
    torch.float32: cudnn.data_type.FLOAT,
}


def time_best_plan(row: Workload, problem: Problem) -> float:
    cudnn.set_stream(handle(), torch.cuda.current_stream().cuda_stream)
    graph, tensors = declare(row, problem.operands)
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    if row["dtype"] == "float32":
        graph.deselect_numeric_notes([cudnn.numerical_note.TENSOR_CORE])
    graph.check_support()

    calls = list(islice(launchers(graph, tensors, problem.operands), MAX_PLANS))
    if not calls:
        raise RuntimeError("none of cuDNN's plans runs")
    return min(microseconds(call, problem.copies) for call in calls)


@cache
def handle() -> int:
    return cudnn.create_handle()


def declare(row: Workload, operands: list[torch.Tensor]) -> tuple[cudnn.pygraph, list[cudnn.tensor]]:
    graph = cudnn.pygraph(
        io_data_type=TYPES[operands[0].dtype],
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        handle=handle(),
    )
    geometry = {key: row[key] for key in ("padding", "stride", "dilation") if key in row}
    if row["op"] == "conv_fprop" and operands[0].ndim == 3:  # cuDNN's fused engines want an image: one row high.
        operands = [x.unflatten(2, (1, -1)) for x in operands]
        geometry = {key: [0 if key == "padding" else 1, *value] for key, value in geometry.items()}

    *inputs, output = operands
    tensors = [graph.tensor(dim=list(x.shape), stride=list(x.stride()), data_type=TYPES[x.dtype]) for x in inputs]
    a, b, *addends = tensors
    y = getattr(graph, row["op"])(a, b, **geometry)
    shape, strides = list(output.shape), list(output.stride())
    for step in row["epilogue"]:
        y.set_dim(shape).set_stride(strides)  # Left alone, a convolution's result is channels last even for NCHW.
        if step == "bias":
            y = graph.bias(input=y, bias=addends.pop(0))
        elif step == "residual":
            y = graph.add(a=y, b=addends.pop(0))
        else:
            y = getattr(graph, step)(input=y)
    y.set_output(True).set_dim(shape).set_stride(strides)
    return graph, [*tensors, y]


def launchers(
    graph: cudnn.pygraph, tensors: list[cudnn.tensor], operands: list[torch.Tensor]
) -> Iterator[Callable[..., None]]:
    """The plans that build and run; the heuristics also list some that do not."""
    for index in range(graph.get_execution_plan_count()):
        try:
            call = launcher(graph, tensors, index)
            call(*operands)
        except (cudnn.cudnnGraphNotSupportedError, RuntimeError):
            continue
        yield call


def launcher(graph: cudnn.pygraph, tensors: list[cudnn.tensor], index: int) -> Callable[..., None]:
    graph.build_plan_at_index(index)
    workspace = torch.empty(max(1, graph.get_workspace_size_plan_at_index(index)), dtype=torch.uint8, device="cuda")

    def call(*operands: torch.Tensor) -> None:
        graph.execute_plan_at_index(dict(zip(tensors, operands, strict=True)), workspace, index, handle=handle())

    return call
