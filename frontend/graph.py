"""The graph: the methods that declare it, and the stages that take it to execution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import RLock
from typing import Any, Self

from .arrays import adopt
from .backend import Plan
from .binding import Pack, Signature
from .declaration import Declaration, expect
from .enums import BuildPlanPolicy_t, DataType_t, HeurMode_t
from .errors import FrontendError, error_code_t
from .execution import Runner
from .handle import Handle, create_handle
from .ir import Node
from .lowering import Lowered, check_complete, lower
from .ops.conv import Conv_attributes
from .ops.matmul import Matmul_attributes
from .ops.pointwise import Pointwise_attributes
from .ops.resample import Resample_attributes
from .ops.reshape import Reshape_attributes
from .planning.fold import fold_constants
from .planning.prune import prune
from .tensor import Tensor_attributes as Tensor


@dataclass(frozen=True)
class _OperationGraph:
    handle: Handle
    nodes: list[Node]
    signature: Signature


@dataclass
class _Progress:
    """What the stages have made of one revision of the declaration."""

    revision: int
    lowered: Lowered | None = None
    operations: _OperationGraph | None = None
    modes: Sequence[HeurMode_t] = ()
    plans: list[Plan] = field(default_factory=list)
    runners: dict[int, Runner] = field(default_factory=dict)
    chosen: int = 0


class Graph:
    """Declare tensors and operations, then `run`; or go through the stages, and `execute`.

    A stage first runs any earlier one that is missing. Once its plans are built, a graph cannot change.
    """

    def __init__(self) -> None:
        self._declared = Declaration()
        self._latest = _Progress(self._declared.revision)
        self._building = RLock()

    # Settings

    def set_name(self, name: str) -> Self:
        return self._set(name=name)

    def set_io_data_type(self, data_type: DataType_t) -> Self:
        return self._set(io_data_type=data_type)

    def set_intermediate_data_type(self, data_type: DataType_t) -> Self:
        return self._set(intermediate_data_type=data_type)

    def set_compute_data_type(self, data_type: DataType_t) -> Self:
        return self._set(compute_data_type=data_type)

    # Tensors

    def tensor(self, attributes: Tensor) -> Tensor:
        """Declares an input. The graph keeps, and returns, a copy of the attributes."""
        return self._declared.add_tensor(attributes)

    def tensor_like(self, array: Any, name: str = "") -> Tensor:
        """Declares an input with an array's shape, strides, type and alignment."""
        library, array = adopt(array)
        buffer = library.describe(array)
        alignment = min(16, buffer.address & -buffer.address or 16)
        return self.tensor(
            Tensor(name=name, dim=buffer.dims, stride=buffer.strides, data_type=buffer.dtype, alignment=alignment)
        )

    def constant(self, array: Any, name: str = "") -> Tensor:
        """Declares a tensor that holds a copy of an array. What depends only on constants is computed at build."""
        library, array = adopt(array)
        buffer = library.describe(array)
        tensor = self.tensor(Tensor(name=name, dim=buffer.dims or (1,), data_type=buffer.dtype))
        self._declared.constants[tensor] = library.to_host(array).reshape(buffer.dims or (1,)).copy()
        return tensor

    # Operations

    def conv_fprop(self, x: Tensor, w: Tensor, attributes: Conv_attributes) -> Tensor:
        """Convolves x (batch, channels, spatial...) with w (filters, channels per group, spatial...)."""
        expect(attributes, Conv_attributes, "conv_fprop")
        return self._declared.add_node("conv_fprop", attributes, [x, w], ["Y"])[0]

    def matmul(self, a: Tensor, b: Tensor, attributes: Matmul_attributes) -> Tensor:
        expect(attributes, Matmul_attributes, "matmul")
        return self._declared.add_node("matmul", attributes, [a, b], ["C"])[0]

    def pointwise(self, *arguments: Tensor | Pointwise_attributes) -> Tensor:
        """Takes one to three tensors, then the attributes."""
        given: list[Any] = list(arguments)
        attributes = given.pop() if given else None
        expect(attributes, Pointwise_attributes, "the last argument of pointwise")
        assert attributes is not None
        return self._declared.add_node("pointwise", attributes, given, ["OUT_0"])[0]

    def resample(self, x: Tensor, attributes: Resample_attributes) -> tuple[Tensor, Tensor | None]:
        """Returns the result and the index, which is None unless max pooling was asked for one."""
        expect(attributes, Resample_attributes, "resample")
        ports = ["Y", "Index"] if attributes._has_index() else ["Y"]
        y, *index = self._declared.add_node("resample", attributes, [x], ports)
        return y, index[0] if index else None

    def reshape(self, x: Tensor, attributes: Reshape_attributes) -> Tensor:
        expect(attributes, Reshape_attributes, "reshape")
        (y,) = self._declared.add_node("reshape", attributes, [x], ["Y"])
        return y.set_stride(attributes.stride) if attributes.stride else y

    # Stages

    def validate(self) -> Self:
        """Infers every shape, type and stride, and checks them."""
        self._lowered()
        return self

    def build_operation_graph(self, handle: Handle | None = None) -> Self:
        """Fixes the device, assigns uids, drops unused nodes and folds constants."""
        self._operation_graph(handle)
        return self

    def create_plans(self, modes: Sequence[HeurMode_t] = (HeurMode_t.A,)) -> Self:
        """Fuses the nodes into kernels, and lists candidate plans, the best first."""
        if not isinstance(modes, Sequence) or not modes or not all(isinstance(mode, HeurMode_t) for mode in modes):
            raise FrontendError(f"create_plans takes a list of one or more HeurMode_t, not {modes!r}")
        graph, progress = self._operation_graph(), self._progress
        if tuple(modes) != progress.modes:
            if progress.runners:
                raise FrontendError("the graph is built with other heuristic modes; declare a new Graph")
            progress.plans, progress.modes = graph.handle._backend.plans(graph.nodes, modes), tuple(modes)
        return self

    create_execution_plans = create_plans

    def check_support(self) -> Self:
        """Checks that the device can hold and compile the best plan."""
        self._operation_graph().handle._backend.check_support(self._plans()[0])
        return self

    def build_plans(self, policy: BuildPlanPolicy_t = BuildPlanPolicy_t.HEURISTICS_CHOICE) -> Self:
        """Compiles and loads the best plan, or all of them."""
        expect(policy, BuildPlanPolicy_t, "build_plans")
        self._build(range(len(self._plans())) if policy is BuildPlanPolicy_t.ALL else [self._progress.chosen])
        return self

    def build_plan_at_index(self, index: int) -> Self:
        """Compiles one candidate, and makes it the plan that runs."""
        self._plan_at(index)
        self._build([index])
        self._progress.chosen = index
        return self

    def build(self, handle: Handle | None = None, modes: Sequence[HeurMode_t] | None = None) -> Self:
        """Runs every stage that is missing."""
        with self._building:
            self.build_operation_graph(handle)
            return (self if modes is None else self.create_plans(modes)).build_plans()

    def get_execution_plan_count(self) -> int:
        return len(self._progress.plans)

    def get_plan_name_at_index(self, index: int) -> str:
        return self._plan_at(index).name

    def get_workspace_size(self) -> int:
        """The bytes of scratch memory that `execute` needs."""
        return self._plan_at(self._progress.chosen).workspace_size

    def explain(self) -> str:
        """Describes the plan: each kernel, what is fused into it, and the engine that runs it."""
        plan = self._plan_at(self._progress.chosen)
        steps = plan.describe()
        device = self._operation_graph().handle.device
        heading = f"Plan on {device}: {len(steps)} step(s), workspace of {plan.workspace_size:,} bytes"
        return "\n".join([heading, *(f"{number:4}. {step}" for number, step in enumerate(steps, 1))])

    def execute(self, variant_pack: Pack, workspace: Any = None, handle: Handle | None = None) -> Self:
        """Runs the plan on arrays or addresses, keyed by tensor, uid or name. It does not wait for the GPU."""
        progress = self._progress
        if progress.chosen not in progress.runners:
            message = "the graph is not built; call build() before execute, or use run"
            raise FrontendError(message, error_code_t.GRAPH_EXECUTION_FAILED)
        progress.runners[progress.chosen].execute(variant_pack, workspace, self._stream(handle))
        return self

    def run(self, inputs: Pack, handle: Handle | None = None) -> dict[Any, Any]:
        """Builds if need be, allocates the outputs, and returns them keyed by tensor and by name."""
        progress = self.build(handle)._progress
        return progress.runners[progress.chosen].run(inputs, self._stream(handle))

    @property
    def _progress(self) -> _Progress:
        if self._latest.revision != self._declared.revision:
            self._latest = _Progress(self._declared.revision)
        return self._latest

    def _set(self, **fields: object) -> Self:
        self._declared.will_change()
        self._declared.attributes._set(**fields)
        return self

    def _lowered(self) -> Lowered:
        if self._progress.lowered is None:
            lowered = lower(self._declared)
            check_complete(lowered)
            self._progress.lowered = lowered
        return self._progress.lowered

    def _operation_graph(self, handle: Handle | None = None) -> _OperationGraph:
        if handle is not None:
            expect(handle, Handle, "handle")
        graph = self._progress.operations
        if graph and (handle is None or handle._backend == graph.handle._backend):
            return graph
        if graph and handle and self._progress.runners:
            message = f"the graph is built for {graph.handle.device}, not {handle.device}; declare one for each device"
            raise FrontendError(message, error_code_t.HANDLE_ERROR)
        lowered = self._lowered()
        self._declared.assign_uids()
        nodes = prune(fold_constants(prune(lowered.nodes)))
        graph = _OperationGraph(handle or create_handle(), nodes, Signature(lowered.values, nodes))
        self._latest = _Progress(self._declared.revision, lowered, graph)
        return graph

    def _plans(self) -> list[Plan]:
        return self._progress.plans or self.create_plans()._progress.plans

    def _plan_at(self, index: int) -> Plan:
        plans = self._plans()
        if not isinstance(index, int) or not 0 <= index < len(plans):
            raise FrontendError(f"there is no plan {index!r}; the graph has {len(plans)}, numbered from 0")
        return plans[index]

    def _build(self, indices: Sequence[int]) -> None:
        plans, graph, runners = self._plans(), self._operation_graph(), self._progress.runners
        backend, missing = graph.handle._backend, [index for index in indices if index not in runners]
        if not missing:
            return
        for index in missing:
            backend.check_support(plans[index])
        for index, executable in zip(missing, backend.build([plans[index] for index in missing]), strict=True):
            runners[index] = Runner(backend, graph.signature, plans[index], executable)
        self._declared.is_frozen = True

    def _stream(self, handle: Handle | None) -> int | None:
        own = self._operation_graph(handle).handle
        return (handle or own).get_stream()
