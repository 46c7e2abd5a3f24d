"""A workload as one cuDNN graph, under the fastest of its first plans."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice

import cudnn
import torch

from benchmarks.memory import EPSILON, MOMENTUM
from benchmarks.problem import Problem, Workload

MAX_PLANS = 10
TYPES = {
    torch.float16: cudnn.data_type.HALF,
    torch.bfloat16: cudnn.data_type.BFLOAT16,
    torch.float32: cudnn.data_type.FLOAT,
}


def first_plans(row: Workload, problem: Problem) -> list[Callable[..., object]]:
    if not (calls := list(islice(plans(row, problem), MAX_PLANS))):
        raise RuntimeError("none of cuDNN's plans runs")
    return calls


def plans(row: Workload, problem: Problem) -> Iterator[Callable[..., None]]:
    cudnn.set_stream(handle(), torch.cuda.current_stream().cuda_stream)
    declared = Declaration(row, problem)
    list_plans(declared.graph, allows_tensor_cores=row["dtype"] != "float32")
    return launchers(declared, problem.operands)


def list_plans(graph: cudnn.pygraph, allows_tensor_cores: bool = True) -> None:
    """Runs cuDNN's heuristics. It raises if they find no plan."""
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    if not allows_tensor_cores:
        graph.deselect_numeric_notes([cudnn.numerical_note.TENSOR_CORE])
    graph.check_support()


@cache
def handle() -> int:
    return cudnn.create_handle()


class Declaration:
    """cuDNN's graph, with its tensor for each operand and the numbers that it takes by value."""

    def __init__(self, row: Workload, problem: Problem) -> None:
        self.graph = cudnn.pygraph(
            io_data_type=TYPES[problem.operands[0].dtype],
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            handle=handle(),
        )
        self.scalars: dict[cudnn.tensor, torch.Tensor] = {}
        operands = [x if row["op"] == "matmul" else as_image(x) for x in problem.operands]
        inputs, self.outputs = operands[: problem.arity], operands[problem.arity :]
        self.tensors = [
            self.graph.tensor(dim=list(x.shape), stride=list(x.stride()), data_type=TYPES[x.dtype]) for x in inputs
        ]
        results = OPERATIONS[row["op"]](self, row, *self.tensors)
        for result, output in zip(results, self.outputs, strict=True):
            self.tensors.append(shaped_like(result, output).set_output(True).set_data_type(TYPES[output.dtype]))

    def product(self, row: Workload, a: cudnn.tensor, b: cudnn.tensor, *rest: cudnn.tensor) -> list[cudnn.tensor]:
        geometry = {
            key: row[key] for key in ("padding", "pre_padding", "post_padding", "stride", "dilation") if key in row
        }
        if len(row.get("x", ())) == 3:
            geometry = {key: [0 if "padding" in key else 1, *value] for key, value in geometry.items()}
        if row["op"] == "conv_wgrad":  # Its Python API takes x before dy.
            a, b = b, a
        y, addends = getattr(self.graph, row["op"])(a, b, **geometry), list(rest)
        for step in row["epilogue"]:
            shaped_like(y, self.outputs[0])  # Left alone, a convolution's result is channels last even for NCHW.
            if step == "bias":
                y = self.graph.bias(input=y, bias=addends.pop(0))
            elif step == "residual":
                y = self.graph.add(a=y, b=addends.pop(0))
            else:
                y = getattr(self.graph, step)(input=y)
        return [y]

    def row_norm(
        self, row: Workload, x: cudnn.tensor, scale: cudnn.tensor, bias: cudnn.tensor | None = None
    ) -> list[cudnn.tensor]:
        norm, phase = getattr(self.graph, row["op"]), cudnn.norm_forward_phase.INFERENCE
        return norm(norm_forward_phase=phase, input=x, scale=scale, bias=bias, epsilon=self.scalar(EPSILON))[:1]

    def norm_backward(self, row: Workload, *inputs: cudnn.tensor) -> list[cudnn.tensor]:
        return getattr(self.graph, row["op"])(*inputs)

    def silu_mul(self, row: Workload, gate: cudnn.tensor, x: cudnn.tensor) -> list[cudnn.tensor]:
        return [self.graph.mul(a=self.graph.swish(input=gate), b=x)]

    def batchnorm_relu(self, row: Workload, *inputs: cudnn.tensor) -> list[cudnn.tensor]:
        y, *statistics = self.graph.batchnorm(*inputs, self.scalar(EPSILON), self.scalar(MOMENTUM))
        return [self.graph.relu(input=y), *statistics]

    def sdpa(self, row: Workload, *inputs: cudnn.tensor) -> list[cudnn.tensor]:
        return self.graph.sdpa(*inputs, generate_stats=False, **attention_settings(row))[:1]

    def sdpa_backward(self, row: Workload, *inputs: cudnn.tensor) -> list[cudnn.tensor]:
        return self.graph.sdpa_backward(*inputs, **attention_settings(row))

    def scalar(self, value: float) -> cudnn.tensor:
        tensor = self.graph.tensor(dim=[1] * 4, stride=[1] * 4, data_type=cudnn.data_type.FLOAT, is_pass_by_value=True)
        self.scalars[tensor] = torch.full([1] * 4, value)
        return tensor


# Its Python API has no pooling (and so no whole ResNet), gather, softmax or group norm.
OPERATIONS = {
    **dict.fromkeys(["conv_fprop", "conv_dgrad", "conv_wgrad", "matmul"], Declaration.product),
    **dict.fromkeys(["layernorm", "rmsnorm"], Declaration.row_norm),
    **dict.fromkeys(["layernorm_backward", "batchnorm_backward"], Declaration.norm_backward),
    "silu_mul": Declaration.silu_mul,
    "batchnorm_relu": Declaration.batchnorm_relu,
    "sdpa": Declaration.sdpa,
    "sdpa_backward": Declaration.sdpa_backward,
}


def attention_settings(row: Workload) -> dict[str, object]:
    return {"attn_scale": row["head_dim"] ** -0.5, "use_causal_mask": row["causal"]}


def as_image(x: torch.Tensor) -> torch.Tensor:
    """cuDNN's fused engines want at least four dimensions."""
    if x.ndim == 2:
        return x.view(len(x), 1, 1, -1).movedim(-1, 1)
    return x.unflatten(2, (1, -1)) if x.ndim == 3 else x


def shaped_like(tensor: cudnn.tensor, array: torch.Tensor) -> cudnn.tensor:
    return tensor.set_dim(list(array.shape)).set_stride(list(array.stride()))


def launchers(declared: Declaration, operands: list[torch.Tensor]) -> Iterator[Callable[..., None]]:
    """The plans that build and run; the heuristics also list some that do not."""
    for index in range(declared.graph.get_execution_plan_count()):
        try:
            call = launcher(declared, index)
            call(*operands)
        except (cudnn.cudnnGraphNotSupportedError, RuntimeError):
            continue
        yield call


def launcher(declared: Declaration, index: int) -> Callable[..., None]:
    graph = declared.graph
    graph.build_plan_at_index(index)
    workspace = torch.empty(max(1, graph.get_workspace_size_plan_at_index(index)), dtype=torch.uint8, device="cuda")

    def call(*operands: torch.Tensor) -> None:
        pack = dict(zip(declared.tensors, operands, strict=True)) | declared.scalars
        graph.execute_plan_at_index(pack, workspace, index, handle=handle())

    return call
