"""`Graph`: a declaration, and its compilation for one device. Each method checks its arguments and delegates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from threading import RLock
from typing import Any, Self, TypeVar

from frontend.backends import register_engines
from frontend.declaration.reshaping import overrides_of
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import BuildPlanPolicy_t, HeurMode_t, NumericalNote_t
from frontend.errors import FrontendError, error_code_t, expect
from frontend.inspection.listing import listing
from frontend.inspection.outline import Outline
from frontend.inspection.profile import Profile, profile
from frontend.planner.choices import EngineInfo
from frontend.planner.compilation import Compilation, not_built
from frontend.planner.dynamic import compile_graph
from frontend.planner.selection import Selection, engines_named
from frontend.runtime.binding import Pack

from . import cuda_graphs
from .builder import Builder
from .handle import Handle, create_handle

MAX_DRAWN_NODES = 500  # in a notebook; more take Graphviz long, and nobody could read them
T = TypeVar("T")
_Uids = Sequence[int | Tensor] | None
_Shapes = Sequence[Sequence[int]] | None


class Graph(Builder):
    """Declare tensors and operations, then `run`; or go through the stages, and `execute`.

    A stage first runs any earlier one that is missing. Once its plans are built, a graph cannot change.
    """

    def __init__(self) -> None:
        super().__init__()
        self._compilation: Compilation | None = None
        self._handle: Handle | None = None  # its stream is the default for calls
        self._selection = Selection()
        self._building = RLock()

    @property
    def compilation(self) -> Compilation:
        """The operation graph, its candidates and its plans, for adapters. Missing stages run first."""
        return self._compiled_for(None)

    @property
    def has_operation_graph(self) -> bool:
        """Whether `build_operation_graph` has run since the graph last changed."""
        return self._compilation is not None and self._compilation.revision == self.declaration.revision

    @property
    def selection(self) -> Selection:
        """The modes, engines, notes and limit that were selected, for adapters."""
        return self._selection

    # Stages

    def validate(self) -> Self:
        """Infers every shape, type and stride, and checks them."""
        self.declaration.validated()
        return self

    def build_operation_graph(self, handle: Handle | None = None) -> Self:
        """Fixes the device, assigns uids, drops unused nodes and folds constants."""
        self._compiled_for(handle)
        return self

    def create_plans(self, modes: Sequence[HeurMode_t] = (HeurMode_t.A,)) -> Self:
        """Fuses the nodes into kernels, and lists candidate plans, the best first."""
        if not _listed(modes, HeurMode_t, "create_plans"):
            raise FrontendError("create_plans takes a list of one or more HeurMode_t")
        self._select(modes=tuple(modes)).get_execution_plan_count()
        return self

    create_execution_plans = create_plans

    def check_support(self) -> Self:
        """Checks that the device can hold and compile the best plan."""
        self.compilation.backend.check_support(self.compilation.plan(0))
        return self

    def build_plans(self, policy: BuildPlanPolicy_t = BuildPlanPolicy_t.HEURISTICS_CHOICE) -> Self:
        """Compiles and loads the best plan, or all of them."""
        expect(policy, BuildPlanPolicy_t, "build_plans")
        compilation = self.compilation
        compilation.build(range(len(compilation.ranking)) if policy is BuildPlanPolicy_t.ALL else [compilation.chosen])
        return self

    def build(self, handle: Handle | None = None, modes: Sequence[HeurMode_t] | None = None) -> Self:
        """Runs every stage that is missing."""
        with self._building:
            self.build_operation_graph(handle)
            return (self if modes is None else self.create_plans(modes)).build_plans()

    def autotune(self, handle: Handle | None = None) -> Self:
        """Builds the plan of the kernels that were timed fastest on this device, and makes it the plan that runs."""
        with self._building:
            self._compiled_for(handle).autotune()
        return self

    # Plans by index

    def get_execution_plan_count(self) -> int:
        """The number of candidate plans. They are numbered from 0, the best first."""
        return len(self.compilation.ranking)

    def get_plan_name_at_index(self, index: int) -> str:
        """A plan's engine and tile; or, where it has several matmuls or convolutions, their engines."""
        return self.compilation.plan(index).name

    def get_workspace_size_plan_at_index(self, index: int) -> int:
        """The bytes of scratch memory that a plan needs."""
        return self.compilation.workspace_size((), index)

    def get_numeric_notes_for_plan_at_index(self, index: int) -> list[NumericalNote_t]:
        """The ways in which a plan's arithmetic differs from a plain sum of products."""
        return self.compilation.plan(index).notes

    def build_plan_at_index(self, index: int) -> Self:
        """Compiles one candidate, and makes it the plan that runs."""
        self.compilation.choose(index)
        return self

    # Engines, for convolutions, matmuls and attention

    def get_engines(self) -> list[EngineInfo]:
        """Every engine, with what it needs for this graph, or why it declined."""
        return self.compilation.choices.engines()

    def select_engines(self, names: Sequence[str]) -> Self:
        """Keeps only these engines. "implicit_gemm" names all three that begin so."""
        return self._select(engines=_engines_named(_listed(names, str, "select_engines")))

    def deselect_engines(self, names: Sequence[str]) -> Self:
        """Drops these engines."""
        more = _engines_named(_listed(names, str, "deselect_engines"))
        return self._select(without_engines=self._selection.without_engines | more)

    def select_numeric_notes(self, notes: Sequence[NumericalNote_t]) -> Self:
        """Keeps only the candidates that have all of these notes."""
        more = _listed(notes, NumericalNote_t, "select_numeric_notes")
        return self._select(notes=self._selection.notes.union(more))

    def deselect_numeric_notes(self, notes: Sequence[NumericalNote_t]) -> Self:
        """Drops the candidates that have any of these notes."""
        more = _listed(notes, NumericalNote_t, "deselect_numeric_notes")
        return self._select(without_notes=self._selection.without_notes.union(more))

    def allow_numeric_notes(self, notes: Sequence[NumericalNote_t]) -> Self:
        """Lets the heuristics take FFT or WINOGRAD_TILE_6x6 where they are fastest. Otherwise these rank last."""
        more = _listed(notes, NumericalNote_t, "allow_numeric_notes")
        return self._select(allowed_notes=self._selection.allowed_notes.union(more))

    def deselect_workspace_greater_than(self, size: int) -> Self:
        """Drops the plans that need more than so many bytes of workspace."""
        if not isinstance(size, Integral) or size < 0:
            raise FrontendError(f"a workspace limit is a number of bytes, not {size!r}")
        return self._select(workspace_limit=int(size))

    # Running

    def get_workspace_size(
        self, override_uids: _Uids = None, override_shapes: _Shapes = None, override_strides: _Shapes = None
    ) -> int:
        """The bytes of scratch memory that `execute` needs."""
        overrides = overrides_of(override_uids, override_shapes, override_strides)
        return self.compilation.workspace_size(overrides)

    def execute(
        self,
        variant_pack: Pack,
        workspace: Any = None,
        handle: Handle | None = None,
        override_uids: _Uids = None,
        override_shapes: _Shapes = None,
        override_strides: _Shapes = None,
    ) -> Self:
        """Runs the plan on arrays or addresses, keyed by tensor, uid or name. It does not wait for the GPU.

        With dynamic shapes enabled, it runs on the overriding shapes, or else on those of the arrays.
        """
        overrides = (
            overrides_of(override_uids, override_shapes, override_strides) if override_uids or override_shapes else ()
        )
        self._built().execute(variant_pack, workspace, overrides, None, self._stream(handle))
        return self

    def execute_plan_at_index(
        self, variant_pack: Pack, workspace: Any, index: int, handle: Handle | None = None
    ) -> Self:
        """As `execute`, but runs another of the plans that are built."""
        expect(index, Integral, "the index of a plan")
        self._built().execute(variant_pack, workspace, (), index, self._stream(handle))
        return self

    def run(self, inputs: Pack, handle: Handle | None = None) -> dict[Any, Any]:
        """Builds if need be, allocates the outputs, and returns them keyed by tensor and by name."""
        runner, _ = self.build(handle).compilation.fitting(inputs, stream=self._stream(handle))
        return runner.run(inputs, self._stream(handle))

    def bind(self, variant_pack: Pack, workspace: Any = None, handle: Handle | None = None) -> Callable[[], None]:
        """Builds if need be, and checks and packs everything once. The function returned only launches.

        It keeps the arrays alive. Numbers that are passed by value are read now.
        """
        runner, workspace = self.build(handle).compilation.fitting(variant_pack, workspace, stream=self._stream(handle))
        return runner.bind(variant_pack, workspace, self._own(handle).get_stream)

    def populate_cuda_graph(self, variant_pack: Pack, workspace: Any, cuda_graph: int) -> Self:
        """Records what `execute` would launch in an empty CUDA graph, given by its address. Nothing runs."""
        runner, workspace = self._built().fitting(variant_pack, workspace)
        cuda_graphs.record(runner, variant_pack, workspace, cuda_graph, is_update=False)
        return self

    def update_cuda_graph(self, variant_pack: Pack, workspace: Any, cuda_graph: int) -> Self:
        """Gives other buffers to a CUDA graph that `populate_cuda_graph` filled, or to a copy of it."""
        runner, workspace = self._built().fitting(variant_pack, workspace)
        cuda_graphs.record(runner, variant_pack, workspace, cuda_graph, is_update=True)
        return self

    # Files

    def to_json(self) -> str:
        """The declaration, with its constants, for any device. Tensors without a uid get one."""
        from frontend.files import graph_file

        if self._compilation:
            self._compilation.check_declared("written as JSON")
        return graph_file.dump(self.validate().declaration)

    def serialize(self) -> bytes:
        """Builds if need be, and returns the plan that runs, with its machine code and constants."""
        from frontend.files import plan_file

        return plan_file.dump(self.build().compilation)

    def deserialize(self, data: str | bytes, handle: Handle | None = None) -> Self:
        """Fills an empty graph from `to_json` or from `serialize`. The original's tensors also key this one.

        A plan holds machine code: trust it as you would a program.
        """
        from frontend.files import graph_file, plan_file

        if not isinstance(data, str | bytes | bytearray | memoryview):
            raise FrontendError(f"deserialize takes a file's content as str or bytes, not {type(data).__name__}")
        if self.declaration.tensors:
            raise FrontendError("deserialize needs an empty graph; call it on a new Graph")
        if isinstance(data, str) or not plan_file.MAGIC.startswith((data := bytes(data))[: len(plan_file.MAGIC)]):
            self.declaration, self._compilation = graph_file.load(data), None
            return self.build_operation_graph(handle) if handle else self
        expect(handle := handle or create_handle(), Handle, "handle")
        loaded = plan_file.load(data, handle.backend, self._selection)
        self.declaration, self._compilation, self._handle = loaded.declaration, loaded, handle
        self._selection = loaded.selection
        return self

    # Seeing inside

    def explain(self) -> str:
        """Describes each step of the plan: what is fused, the engine, the kernels, and why other engines declined."""
        return self.compilation.explain()

    def get_cuda_source(self, plan_index: int | None = None) -> str:
        """The CUDA C++ of each kernel of the plan that runs, or of another. It compiles nothing."""
        plan = self.compilation.plan(plan_index)
        if self.compilation.backend.platform == "cpu":
            remedy = 'plan with create_handle("sm_90"), which needs no GPU'
            raise FrontendError(f"a plan for the CPU has no CUDA source; {remedy}", error_code_t.HANDLE_ERROR)
        return "\n".join(f"// Kernel {n}: {name}\n{text}" for n, (name, text) in enumerate(plan.sources, 1))

    def profile(self, handle: Handle | None = None) -> Profile:
        """Builds if need be, and times the plan and each of its steps on scratch buffers."""
        compilation = self._compiled_for(handle)
        compilation.check_declared("profiled")
        compilation.backend.check_runnable()
        return profile(compilation.backend, self.build().compilation.plan(), compilation.example)

    def to_dot(self) -> str:
        """A drawing in Graphviz's language, with a box around the nodes that share a step on a GPU."""
        from frontend.inspection.drawing import drawing

        source: str = drawing(self._outline(), self.compilation if self.has_operation_graph else None).source
        return source

    def __str__(self) -> str:
        return listing(self._outline())

    def __repr__(self) -> str:
        name = self.declaration.attributes.name
        return f"<Graph{name and f' {name!r}'} of {len(self.declaration.nodes)} node(s)>"

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        """The forms in which a notebook can show the graph."""
        import graphviz

        forms = {"text/plain": str(self)}
        if 0 < len(self.declaration.nodes) <= MAX_DRAWN_NODES:
            with suppress(graphviz.ExecutableNotFound):
                forms["image/svg+xml"] = graphviz.Source(self.to_dot()).pipe(format="svg", encoding="utf-8")
        return forms

    def _outline(self) -> Outline:
        return Outline(self.declaration, self.declaration.lowered)

    def _compiled_for(self, handle: Handle | None) -> Compilation:
        if handle is not None:
            expect(handle, Handle, "handle")
        if (current := self._compilation) and current.revision == self.declaration.revision:
            if handle is None or handle.backend == current.backend:
                return current
            if current.runners:
                message = f"the graph is built for {current.backend.name}, not {handle.device}"
                raise FrontendError(f"{message}; declare one for each device", error_code_t.HANDLE_ERROR)
        self.validate()
        handle = handle or create_handle()
        self._compilation, self._handle = compile_graph(self.declaration, handle.backend, self._selection), handle
        return self._compilation

    def _select(self, **changes: Any) -> Self:
        if (selection := replace(self._selection, **changes)) != self._selection:
            self._compilation = self.compilation.selecting(selection) if self.has_operation_graph else None
            self._selection = selection
        return self

    def _built(self) -> Compilation:
        if self._compilation is None:
            raise not_built()
        return self._compilation

    def _own(self, handle: Handle | None) -> Handle:
        """Checks that a call's handle is for the graph's device, and returns the handle to use."""
        assert self._handle
        if handle is not None and getattr(handle, "backend", None) is not self._handle.backend:
            self._compiled_for(handle)
        return handle or self._handle

    def _stream(self, handle: Handle | None) -> int | None:
        return self._own(handle).get_stream()


def _engines_named(names: Sequence[str]) -> frozenset[str]:
    register_engines()
    return engines_named(names)


def _listed(items: Sequence[T], kind: type[T], method: str) -> Sequence[T]:
    if isinstance(items, str) or not isinstance(items, Sequence) or not all(isinstance(item, kind) for item in items):
        raise FrontendError(f"{method} takes a list of {kind.__name__}, not {items!r}")
    return items
