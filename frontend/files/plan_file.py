"""A built plan, with its machine code and constants."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.plan import CudaPlan, SavedPlan
from frontend.declaration.attributes import Integer, NonNegative, Positive
from frontend.declaration.declaration import Declaration
from frontend.errors import FrontendError
from frontend.ir import Role, Value
from frontend.ir.dtypes import Array
from frontend.ir.layout import packed
from frontend.ir.size_text import parse, sizes_text
from frontend.ir.sizes import variable
from frontend.ir.variables import Bounds, Trace
from frontend.planner.backend import Backend
from frontend.planner.compilation import Compilation, LoadedCompilation
from frontend.planner.dynamic import (
    LoadedNamedCompilation,
    NamedCompilation,
    OverridableCompilation,
    PlannedVariant,
    compile_graph,
)
from frontend.planner.selection import Selection
from frontend.runtime.binding import Signature
from frontend.runtime.dispatch import Region

from . import graph_file
from .container import Container
from .plan_checks import check_plan, check_value
from .plan_records import PlanRecord, Writer, read_plan
from .records import NamedSize, Record, reading

MAGIC, VERSION = b"opgraph-frontend plan\n", 2
_Saved = tuple[SavedPlan, dict[int, Value], list[Value]]


class ClassRecord(Record):
    """Some of the values of the named sizes, which one plan serves."""

    bounds: dict[str, NamedSize]
    volumes: tuple[Positive, Positive]
    guards: list[str] = []
    example: dict[str, NonNegative]  # sizes that it serves, at which it is checked

    @staticmethod
    def fields_of(region: Region, example: Mapping[str, int]) -> dict[str, Any]:
        bounds = {name: NamedSize.of(bounds) for name, bounds in region.bounds.items()}
        return dict(bounds=bounds, volumes=region.volumes, guards=list(map(repr, region.guards)), example=dict(example))

    def read(self, names: Sequence[str]) -> tuple[Region, dict[str, int]]:
        """The region over these named sizes, and the variables of its plan's expressions."""
        if not set(names) == self.bounds.keys() == self.example.keys():
            raise ValueError(f"each class needs bounds and an example for the sizes {list(names)}, and no others")
        bounds, trace = {name: Bounds(**dict(self.bounds[name])) for name in names}, Trace(self.example, self.example)
        sizes = {
            name: each.min if each.min == each.max else variable(name, each, trace) for name, each in bounds.items()
        }
        region = Region(bounds, self.volumes, tuple(parse(guard, sizes) for guard in self.guards))
        if not region.holds(*(self.example[name] for name in bounds)):
            raise ValueError(f"the class for {region} does not hold its own example, {sizes_text(self.example)}")
        return region, sizes


class _Class(ClassRecord):
    plan: PlanRecord


class _Declared(Record):
    """An input or an output, in terms of the named sizes."""

    uid: Integer
    dims: tuple[str, ...]


class _File(Record):
    """A plan file's JSON: one plan, or one for each size class, or only the graph if it is for the CPU."""

    plan: PlanRecord | None = None
    graph: str | None = None  # for the CPU, which has no kernels; and for the shapes that calls override
    sizes: dict[str, NamedSize] = {}
    declared: list[_Declared] = []
    classes: list[_Class] = []


_CONTAINER = Container("plan file", MAGIC, VERSION, _File)


class PlanReader:
    """Reads and checks the plans of one file, for a back end."""

    def __init__(self, backend: Backend[Any], blobs: memoryview) -> None:
        self.backend, self.blobs, self._constants = backend, blobs, dict[Hashable, Array]()

    def read(self, record: PlanRecord, sizes: Mapping[str, int]) -> _Saved:
        target = _checked_target(record, self.backend.target, self.backend.name)
        plan, tensors, required = read_plan(record, target, self.blobs, sizes, check_value, self._constants)
        check_plan(plan, list(tensors.values()), required)
        return plan, tensors, required


def dump(compilation: Compilation) -> bytes:
    """The plan file of a compilation's chosen plan."""
    if compilation.backend.platform == "cpu":
        return _CONTAINER.sealed(_File(graph=graph_file.dump(compilation.declaration)), b"")
    writer = Writer()
    if isinstance(compilation, NamedCompilation):
        tensors = compilation.signature.tensors.items()
        file = _File(
            sizes={name: NamedSize.of(bounds) for name, bounds in compilation.bounds.items()},
            declared=[
                _Declared(uid=tensor.uid or 0, dims=tuple(map(repr, value.dims)))
                for value, tensor in tensors
                if value.role in (Role.INPUT, Role.OUTPUT)
            ],
            classes=[_class_record(variant, writer) for variant in compilation.cover()],
        )
    else:
        graph = graph_file.dump(compilation.declaration) if isinstance(compilation, OverridableCompilation) else None
        file = _File(plan=writer.plan(cast(CudaPlan, compilation.plan()), compilation.signature), graph=graph)
    return _CONTAINER.sealed(file, b"".join(writer.blobs))


def load(data: bytes, backend: Backend[Any], selection: Selection) -> Compilation:
    """Builds the file's plan. `selection` applies where it holds a graph instead."""
    file, blobs = _CONTAINER.opened(data)
    with reading("plan file", _File):
        read = PlanReader(backend, blobs).read
        if file.classes:
            return _load_classes(file, read, backend)
        saved = read(file.plan, {}) if file.plan else None
    if saved is None:
        compilation = compile_graph(graph_file.load(file.graph or ""), backend, selection)
        compilation.choose(0)
        return compilation
    plan, tensors, required = saved
    if file.graph is not None:
        declaration = graph_file.load(file.graph)
        with reading("plan file", _File):
            bound = {each: tensors[each.uid] for each in declaration.tensors if each.uid and each.uid in tensors}
            own = Signature(bound, required, is_copy=True)
        return OverridableCompilation.of(declaration, backend, selection).with_plan(plan, own)
    declaration, bound = Declaration.of_values(tensors)
    signature = Signature(bound, required, is_copy=True)
    return LoadedCompilation(declaration, backend, [], signature).with_plan(plan, signature)


def _class_record(variant: PlannedVariant, writer: Writer) -> _Class:
    plan = writer.plan(cast(CudaPlan, variant.built.plan), variant.built.runner.signature)
    return _Class(**ClassRecord.fields_of(variant.region, variant.built.example), plan=plan)


def _load_classes(file: _File, read: Callable[..., _Saved], backend: Backend[Any]) -> Compilation:
    plans = []
    for record in file.classes:
        region, sizes = record.read(sorted(file.sizes))
        plans.append((region, *read(record.plan, sizes), record.example))
    named, first = {name: size.declared(name) for name, size in file.sizes.items()}, plans[0][2]
    dims = {each.uid: tuple(parse(dim, named) for dim in each.dims) for each in file.declared}
    declared = {uid: replace(first[uid], dims=dims[uid], strides=packed(dims[uid])) for uid in dims}
    declaration, bound = Declaration.of_values(declared)
    by_class = [
        (
            region,
            Signature({tensor: values[tensor.uid or 0] for tensor in bound}, required, is_copy=True),
            plan,
            example,
        )
        for region, plan, values, required, example in plans
    ]
    bounds = {name: Bounds(**dict(size)) for name, size in sorted(file.sizes.items())}
    return LoadedNamedCompilation.of_plans(by_class, declaration, Signature(bound, (), is_copy=True), bounds, backend)


def _checked_target(plan: PlanRecord, target: Target | None, device: str) -> Target:
    remedy = "compile the graph for that device"
    if target is None or target.architecture != plan.architecture:
        found = f"{device} is sm_{target.architecture}" if target else "the device is the CPU"
        raise FrontendError(f"the plan is for sm_{plan.architecture}, but {found}; {remedy}")
    if plan.sms > target.sms and any(kernel.is_cooperative for kernel in plan.kernels):
        raise FrontendError(f"the plan needs {plan.sms} SMs at once, but {device} has {target.sms}; {remedy}")
    return replace(target, sms=plan.sms)
