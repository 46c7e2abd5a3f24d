"""pygraph: all its families of methods, and those that run, save and load it."""

from collections.abc import Mapping, Sequence
from typing import Any

import frontend as fe
from frontend.api import cuda_graphs
from frontend.errors import bad_buffer

from .arguments import integer, renamed
from .attention import Attention
from .buffers import address_of, bounded, number_in, size_of
from .built import BuiltPlan
from .declaring import allows_tf32
from .enums import cuda_graph_retention
from .errors import with_translated_errors
from .experts import Experts
from .handles import callers_stream, handle_of
from .inspecting import Inspecting
from .norms import Norms
from .operations import Operations
from .plans import Plans, Shapes, Uids, overrides
from .pointwise import Pointwise
from .quantization import Quantization
from .tensors import tensor

_Pack = Mapping[tensor | int | str | None, Any]


@with_translated_errors
class pygraph(Pointwise, Operations, Experts, Norms, Attention, Quantization, Plans, Inspecting):
    """A graph, with the methods of cuDNN's."""

    def __repr__(self) -> str:
        try:
            self.validate()
            return self._graph.to_json()
        except Exception as error:
            return f"<pygraph that has no JSON: {error}>"

    @renamed(tensor_to_device_buffer="tensor_dict")
    def execute(
        self,
        tensor_dict: _Pack | Sequence[Any],
        workspace: Any = None,
        handle: int | None = None,
        override_uids: Uids = None,
        override_shapes: Shapes = None,
        override_strides: Shapes = None,
        tensor_uids: Uids = None,
        context: None = None,
    ) -> None:
        """Builds if need be. Takes addresses or arrays, in a dict or in the order of `tensor_uids`.

        As in cuDNN, an array's shape, strides and type are not checked.
        """
        pack, index = self._by_key(tensor_dict, tensor_uids, context), self._compiled().chosen
        self._run(pack, workspace, index, handle, override_uids, override_shapes, override_strides)

    @renamed(tensor_to_device_buffer="tensor_dict")
    def execute_plan_at_index(
        self,
        tensor_dict: _Pack | Sequence[Any],
        workspace: Any = None,
        index: int = 0,
        handle: int | None = None,
        override_uids: Uids = None,
        override_shapes: Shapes = None,
        override_strides: Shapes = None,
        *,
        tensor_uids: Uids = None,
        context: None = None,
    ) -> None:
        pack, position = self._by_key(tensor_dict, tensor_uids, context), self._position(index)
        self._compiled()
        self._run(pack, workspace, position, handle, override_uids, override_shapes, override_strides)

    def populate_cuda_graph(self, handle: int | None, variant_pack: _Pack, workspace: Any, cuda_graph: int) -> None:
        """Records what `execute` would launch in an empty CUDA graph."""
        self._record(handle, variant_pack, workspace, cuda_graph, is_update=False)

    def update_cuda_graph(self, handle: int | None, variant_pack: _Pack, workspace: Any, cuda_graph: int) -> None:
        """Gives other buffers to a CUDA graph that `populate_cuda_graph` filled."""
        self._record(handle, variant_pack, workspace, cuda_graph, is_update=True)

    def serialize(self, *, as_bytes: bool = False, include_kernels: bool = True) -> list[int] | bytes:
        """The built plan, with its kernels in any case, as bytes or as a list of their values."""
        self._compiled()
        return self._graph.serialize() if as_bytes else list(self._graph.serialize())

    def deserialize(
        self,
        *arguments: Any,
        handle_: int | None = None,
        pyobj: Any = None,
        enforce_precompiled: bool = False,
        run_warmup: bool = True,
    ) -> None:
        """Takes an optional handle, then a graph's JSON as a str, or a built plan, then the two flags."""
        rest = list(arguments)
        if rest and (rest[0] is None or isinstance(rest[0], int)):
            handle_ = rest.pop(0)
        content, enforce_precompiled, *_ = *([] if pyobj is None else [pyobj]), *rest, enforce_precompiled
        if handle_:
            self._handle = handle_of(handle_)
        if isinstance(content, str):
            if enforce_precompiled:
                raise fe.GraphNotSupportedError("enforce_precompiled needs a built plan, not a graph's JSON")
            self._graph.deserialize(content)
            if not allows_tf32():
                self._graph.set_allow_tf32(False)
        else:
            self._graph.deserialize(bytes(content), self._handle)
            if not allows_tf32() and fe.NumericalNote_t.DOWN_CONVERT_INPUTS in self._graph.compilation.plan().notes:
                raise fe.GraphNotSupportedError(
                    "the plan uses TF32, which NVIDIA_TF32_OVERRIDE=0 forbids; build it anew"
                )
            self._list_all()
        self._all_wrapped(list(self._graph.declaration.tensors))

    def _by_key(self, buffers: Any, uids: Uids = None, context: None = None) -> dict[int | None, Any]:
        """The buffers of a call by uid."""
        if context is not None:
            raise bad_buffer("no plan here takes a context; get_context_size() is 0")
        if uids is not None and len(uids) != len(buffers):
            raise bad_buffer(f"there are {len(buffers)} buffers for {len(uids)} tensor_uids")
        pairs = buffers.items() if uids is None else zip(uids, buffers, strict=True)
        return {
            key if type(key) is int else key._fluent.uid if type(key) is tensor else self._uid_of(key): buffer
            for key, buffer in ((*self._arrays.items(), *pairs) if self._arrays else pairs)
        }

    def _run(self, given: dict[int | None, Any], workspace: Any, index: int, handle: int | None, *shapes: Any) -> None:
        own = handle_of(handle) if handle else self._handle
        plan, addresses, scratch = self._addresses(given, workspace, index, own)
        runner = plan.runner
        if (shapes[0] is not None or shapes[1] is not None) and (changes := overrides(*shapes)):
            runner = plan.compilation.runner_for(addresses, changes, plan.index)
            fits = 0 < runner.workspace_size <= size_of(workspace, plan.runner.workspace_size if scratch else 0)
            scratch = address_of("workspace", workspace, plan.gpu) if fits else None
        if (stream := own.get_stream()) is None:
            stream = 0 if plan.gpu is None else callers_stream(plan.gpu)
        if stream and self._retention is cuda_graph_retention.PER_GRAPH:
            plan.retain_if_captured(stream)
        runner.execute(addresses, scratch, stream)

    def _record(self, handle: int | None, pack: _Pack, workspace: Any, cuda_graph: int, is_update: bool) -> None:
        own, index = handle_of(handle) if handle else self._handle, self._compiled().chosen
        plan, addresses, scratch = self._addresses(self._by_key(pack), workspace, index, own)
        cuda_graphs.record(plan.runner, addresses, scratch, integer(cuda_graph), is_update)

    def _addresses(
        self, given: dict[int | None, Any], workspace: Any, index: int, handle: fe.Handle
    ) -> tuple[BuiltPlan, dict[int, Any], int | None]:
        """The variant of a plan that serves these buffers, their addresses, and that of the workspace if it is used."""
        plan = self._built.get((index, handle)) or self._plan_for(index, handle)
        size, gpu = plan.runner.workspace_size, plan.gpu
        if self._runtime_scalars and (uids := tuple(s.uid or 0 for s in self._runtime_scalars if s.uid in given)):
            plan = plan.taking(uids)
        addresses: dict[int, Any] = {
            uid: number_in(value, buffer) if value.is_by_value else address_of(value.name, buffer, gpu)
            for uid, value in plan.values.items()
            if (buffer := given.get(uid)) is not None
        }
        if plan.unsafe and (pairs := tuple(p for p in plan.unsafe if addresses.get(p[0], -1) == addresses.get(p[1]))):
            plan = plan.sharing(pairs)
        for uid in plan.ragged:
            if uid in addresses:
                addresses[uid] = bounded(plan.values[uid], given[uid], addresses[uid], gpu)
        # The program sized its workspace for the original plan. A variant that needs more allocates its own.
        needed = plan.runner.workspace_size
        is_usable = workspace is not None and (0 < size >= needed or 0 < needed <= size_of(workspace, 0))
        return plan, addresses, address_of("workspace", workspace, gpu) if is_usable else None

    def _plan_for(self, index: int, handle: fe.Handle) -> BuiltPlan:
        """Prepares a built plan for a handle. One that was compiled without a GPU is loaded onto the handle's."""
        graph = self._graph
        graph.compilation.runner(index)
        if self._handle.device.startswith("sm_") and not handle.device.startswith("sm_"):
            plan = BuiltPlan.of(
                fe.Graph().deserialize(graph.build_plan_at_index(index).serialize(), handle).compilation, 0
            )
        else:
            plan = BuiltPlan.of(graph.build_operation_graph(handle).compilation, index)
        self._built[index, handle] = plan
        return plan
