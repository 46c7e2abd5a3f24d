"""A built plan, with its machine code and constants."""

import hashlib
import struct
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

from frontend.backends.gpu.arch.target import Target
from frontend.backends.gpu.plan import CudaPlan, SavedPlan
from frontend.declaration.attributes import Integer, NonNegative, Positive
from frontend.declaration.declaration import Declaration
from frontend.errors import FrontendError
from frontend.ir import Role, Value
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
from frontend.runtime.dispatch import Region, volume_of

from . import graph_file
from .plan_checks import check_plan, check_value
from .plan_records import PlanRecord, Writer, read_plan
from .records import NamedSize, Record, check_size, check_version, reading

MAGIC, VERSION = b"opgraph-frontend plan\n", 2
_HEADER = struct.Struct(f"<{len(MAGIC)}sI32s")  # the magic bytes, the version, and the SHA-256 of all that follows
_LENGTH = struct.Struct("<Q")  # the length of the JSON, which the blobs follow
_Saved = tuple[SavedPlan, dict[int, Value], list[Value]]


class _Class(Record):
    """The plan for some of the values of the named sizes."""

    bounds: dict[str, NamedSize]
    volumes: tuple[Positive, Positive]
    guards: list[str] = []
    example: dict[str, NonNegative]  # sizes that it serves, at which it is checked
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


def dump(compilation: Compilation) -> bytes:
    """The plan file of a compilation's chosen plan."""
    if compilation.backend.platform == "cpu":
        return _sealed(_File(graph=graph_file.dump(compilation.declaration)), b"")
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
    return _sealed(file, b"".join(writer.blobs))


def load(data: bytes, backend: Backend[Any], selection: Selection) -> Compilation:
    """Builds the file's plan. `selection` applies where it holds a graph instead."""
    check_size("plan file", len(data))
    if len(data) < _HEADER.size:
        raise FrontendError(f"the plan file is cut short: it has {len(data)} bytes")
    (_, version, checksum), body = _HEADER.unpack_from(data), memoryview(data)[_HEADER.size :]
    check_version("plan file", version, VERSION)
    if hashlib.sha256(body).digest() != checksum or version < 1:
        raise FrontendError("the plan file is cut short or was changed: its checksum does not match; save it again")
    with reading("plan file", _File):
        end = _LENGTH.size + int.from_bytes(body[: _LENGTH.size], "little")
        file = _File.model_validate_json(bytes(body[_LENGTH.size : end]))
        read = partial(_read, backend=backend, blobs=body[end:])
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
    region, plan = variant.region, cast(CudaPlan, variant.built.plan)
    return _Class(
        bounds={name: NamedSize.of(bounds) for name, bounds in region.bounds.items()},
        volumes=region.volumes,
        guards=list(map(repr, region.guards)),
        example=dict(variant.built.example),
        plan=writer.plan(plan, variant.built.runner.signature),
    )


def _load_classes(file: _File, read: Callable[..., _Saved], backend: Backend[Any]) -> Compilation:
    plans = []
    for record in file.classes:
        if not file.sizes.keys() == record.bounds.keys() == record.example.keys():
            raise ValueError(f"each class needs bounds and an example for the sizes {list(file.sizes)}, and no others")
        bounds = {name: Bounds(**dict(record.bounds[name])) for name in sorted(file.sizes)}
        trace = Trace(record.example, record.example)
        sizes = {
            name: each.min if each.min == each.max else variable(name, each, trace) for name, each in bounds.items()
        }
        region = Region(bounds, record.volumes, tuple(parse(guard, sizes) for guard in record.guards))
        if not region.holds(point := tuple(record.example[name] for name in bounds), volume_of(point)):
            raise ValueError(f"the class for {region} does not hold its own example, {sizes_text(record.example)}")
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


def _read(record: PlanRecord, sizes: Mapping[str, int], backend: Backend[Any], blobs: memoryview) -> _Saved:
    target = _checked_target(record, backend.target, backend.name)
    plan, tensors, required = read_plan(record, target, blobs, sizes, check_value)
    check_plan(plan, list(tensors.values()), required)
    return plan, tensors, required


def _sealed(file: _File, blobs: bytes) -> bytes:
    text = file.model_dump_json(exclude_defaults=True).encode()
    body = _LENGTH.pack(len(text)) + text + blobs
    check_size("plan file", _HEADER.size + len(body))
    return _HEADER.pack(MAGIC, VERSION, hashlib.sha256(body).digest()) + body


def _checked_target(plan: PlanRecord, target: Target | None, device: str) -> Target:
    remedy = "compile the graph for that device"
    if target is None or target.architecture != plan.architecture:
        found = f"{device} is sm_{target.architecture}" if target else "the device is the CPU"
        raise FrontendError(f"the plan is for sm_{plan.architecture}, but {found}; {remedy}")
    if plan.sms > target.sms and any(kernel.is_cooperative for kernel in plan.kernels):
        raise FrontendError(f"the plan needs {plan.sms} SMs at once, but {device} has {target.sms}; {remedy}")
    return replace(target, sms=plan.sms)
