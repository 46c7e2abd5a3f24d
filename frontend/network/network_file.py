"""A network file: for a GPU, the built plans of a range of shapes; for the CPU, the operations and their weights."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, cast

import numpy as np
from pydantic import ConfigDict

from frontend.api.graph import Graph
from frontend.api.handle import Handle
from frontend.backends.gpu.plan import CudaPlan
from frontend.declaration.attributes import Integer, NonNegative, Positive
from frontend.declaration.declaration import Declaration, check_counts
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.errors import FrontendError
from frontend.files import plan_file
from frontend.files.container import Container
from frontend.files.plan_file import ClassRecord, PlanReader
from frontend.files.plan_records import Blob, PlanRecord, Writer, part_of
from frontend.files.records import NamedSize, Record, reading
from frontend.importing.dtypes import type_named
from frontend.ir import Role, Value
from frontend.ir.dtypes import Array
from frontend.ir.size_text import parse
from frontend.ir.sizes import actual
from frontend.ir.variables import Bounds
from frontend.planner.compilation import LoadedCompilation, build_together
from frontend.planner.tracing import Traced
from frontend.runtime.binding import Signature
from frontend.runtime.capture import Captured
from frontend.runtime.dispatch import Region

from .checks import recorder
from .plan import Declared, Feed, Model, Output, Plan
from .planning import SavedPlans
from .ranges import bounds_of
from .translation import Op

MAGIC, VERSION = b"opgraph-frontend network\n", 1


class _Array(Record):
    dtype: str
    shape: tuple[NonNegative, ...]
    data: Blob


class _Type(Record):
    dtype: str


_Plain = None | bool | int | float | str


class _Op(Record):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    name: str
    type: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, _Plain | list[_Plain] | _Array | _Type] = {}


class _Declared(Record):
    dtype: str
    shape: tuple[NonNegative | str | None, ...] | None = None


class _Model(Record):
    opset: Positive
    inputs: dict[str, _Declared | None]
    ops: list[_Op]


class _Input(Record):
    dtype: DataType_t
    shape: tuple[str, ...]


class _Output(Record):
    dtype: str
    shape: tuple[str, ...]
    content: Integer | _Array  # a uid in the plan, or a constant


class _Class(ClassRecord):
    plan: PlanRecord | None = None  # None if all outputs are constants
    outputs: list[_Output]
    checks: list[str] = []
    flags: Integer | None = None  # the uid of a boolean for each check


class _File(Record):
    precision: DataType_t
    outputs: list[str]
    model: _Model | None = None
    sizes: dict[str, NamedSize] = {}
    inputs: dict[str, _Input] = {}
    classes: list[_Class] = []
    recorders: dict[int, Blob] = {}  # by the number of checks: the plan file that reports them to the host


_CONTAINER = Container("network file", MAGIC, VERSION, _File)


def dump_model(model: Model, precision: DataType_t) -> bytes:
    writer = Writer()

    def attribute(value: Any) -> Any:
        if isinstance(value, np.dtype | type):
            return _Type(dtype=type_named(np.dtype(value).name).name)
        if isinstance(value, np.ndarray | np.generic):
            return _array(np.asarray(value), writer) if value.ndim or isinstance(value, np.ndarray) else value.item()
        if not isinstance(value, list | tuple | range):
            return value
        return _array(np.array(value), writer) if np.ndim(value) > 1 else list(map(attribute, value))

    inputs = {name: own and _Declared(dtype=own.dtype.name, shape=own.shape) for name, own in model.inputs.items()}
    ops = []
    for op in model.ops:
        try:
            attributes = {key: attribute(value) for key, value in op.attributes.items()}
            ops.append(
                _Op(name=op.name, type=op.type, inputs=[*op.inputs], outputs=[*op.outputs], attributes=attributes)
            )
        except (TypeError, ValueError) as error:
            raise FrontendError(f"{op.type} {op.name!r} has an attribute that a file cannot hold") from error
    file = _File(precision=precision, outputs=[*model.outputs], model=_Model(opset=model.opset, inputs=inputs, ops=ops))
    return _CONTAINER.sealed(file, b"".join(writer.blobs))


def dump_plans(
    model: Model, precision: DataType_t, feeds: Mapping[str, Feed], plans: Sequence[Traced[Plan]], handle: Handle
) -> bytes:
    """Builds the plans. The feeds' shapes are in terms of named sizes."""
    build_together(each.result.compilation for each in plans if each.result.compilation)
    writer = Writer()

    def output(y: Output) -> _Output:
        content = (y.content.uid or 0) if isinstance(y.content, Tensor) else _array(y.content, writer)
        return _Output(dtype=y.dtype.name, shape=tuple(map(repr, y.shape)), content=content)

    def class_record(traced: Traced[Plan]) -> _Class:
        plan, own = traced.result, traced.result.compilation
        return _Class(
            **ClassRecord.fields_of(traced.region, traced.trace.actual),
            plan=writer.plan(cast(CudaPlan, own.plan()), own.signature) if own else None,
            outputs=[output(plan.outputs[name]) for name in model.outputs],
            checks=list(plan.messages),
            flags=None if plan.flags is None else plan.flags.uid,
        )

    counts = {len(each.result.messages) for each in plans} - {0}
    file = _File(
        precision=precision,
        outputs=list(model.outputs),
        sizes={name: NamedSize.of(bounds) for name, bounds in bounds_of(feeds).items()},
        inputs={name: _Input(dtype=feed.held, shape=tuple(map(repr, feed.shape))) for name, feed in feeds.items()},
        classes=list(map(class_record, plans)),
        recorders={count: writer.blob(recorder(count, handle).serialize()) for count in sorted(counts)},
    )
    return _CONTAINER.sealed(file, b"".join(writer.blobs))


def load(data: bytes, handle: Handle, captured: Captured) -> tuple[Model, DataType_t, SavedPlans | None]:
    """With plans, the model has only its inputs and outputs."""
    if not MAGIC.startswith(data[: len(MAGIC)]):
        is_converted = data.startswith(MAGIC[:-1])
        raise FrontendError(
            "its line ends were changed; copy it as binary" if is_converted else "it is no network file"
        )
    file, blobs = _CONTAINER.opened(data)
    with reading(_CONTAINER.name, _File):
        if bool(file.model) == bool(file.classes):
            raise ValueError("it must hold either a model or plans")
        if file.model:
            return _model(file.model, file.outputs, blobs), file.precision, None
        named = {name: size.declared(name) for name, size in file.sizes.items()}
        shapes = {name: tuple(parse(size, named) for size in each.shape) for name, each in file.inputs.items()}
        feeds = {name: Feed(shapes[name], each.dtype) for name, each in file.inputs.items()}
        bounds, reader = bounds_of(feeds), PlanReader(handle.backend, blobs)
        plans = [_class(record, file, bounds, reader, captured) for record in file.classes]
        counts = {len(plan.messages) for _, plan in plans} - {0}
        recorders = {
            count: _recorder(count, part_of(blobs, file.recorders.get(count, (0, 0))), handle) for count in counts
        }
        model = Model([], {name: Declared.of(feed) for name, feed in feeds.items()}, file.outputs, 0)
    build_together(plan.compilation for _, plan in plans if plan.compilation)
    return model, file.precision, SavedPlans(feeds, bounds, plans, recorders)


def _recorder(count: int, data: memoryview, handle: Handle) -> Graph:
    """Its output is bound to a raw address, so nothing later would check its size."""
    if bytes(data[: len(plan_file.MAGIC)]) == plan_file.MAGIC:
        graph = Graph().deserialize(bytes(data), handle)
        if {each.name: each.dim for each in graph.declaration.tensors} == {"passed": (count,), "failed": (count,)}:
            return graph
    raise ValueError(f"it has no kernel to record {count} check(s)")


def _array(array: Array, writer: Writer) -> _Array:
    dtype = type_named(array.dtype.name)
    return _Array(dtype=dtype.name, shape=array.shape, data=writer.blob(array.astype(dtype, copy=False).tobytes()))


def _read_array(record: _Array, blobs: memoryview) -> Array:
    return np.frombuffer(part_of(blobs, record.data), type_named(record.dtype)).reshape(record.shape).copy()


def _model(record: _Model, outputs: list[str], blobs: memoryview) -> Model:
    arrays: dict[str, Array] = {}  # so that a file cannot multiply its size by naming one blob many times

    def attribute(value: Any) -> Any:
        if isinstance(value, _Array):
            return arrays[key] if (key := repr(value)) in arrays else arrays.setdefault(key, _read_array(value, blobs))
        return type_named(value.dtype) if isinstance(value, _Type) else value

    check_counts(len(record.inputs), len(record.ops))
    ops = [
        Op(op.name, op.type, op.inputs, op.outputs, {key: attribute(value) for key, value in op.attributes.items()})
        for op in record.ops
    ]
    inputs = {name: Declared(type_named(own.dtype), own.shape) if own else None for name, own in record.inputs.items()}
    return Model.checked(ops, inputs, outputs, record.opset)


def _class(
    record: _Class, file: _File, bounds: Mapping[str, Bounds], reader: PlanReader, captured: Captured
) -> tuple[Region, Plan]:
    region, sizes = record.read(list(bounds))
    compilation, inputs, results = None, frozenset[str](), dict[int | None, tuple[Tensor, Value]]()
    if record.plan:
        plan, values, required = reader.read(record.plan, sizes)
        declaration, bound = Declaration.of_values(values)
        signature = Signature(bound, required, is_copy=True)
        compilation = LoadedCompilation(declaration, reader.backend, [], signature, captured=captured)
        compilation.ranking, compilation.plans = [()], {0: plan}
        inputs = frozenset(value.name for value in signature.inputs)
        results = {tensor.uid: (tensor, value) for tensor, value in bound.items() if value.role is Role.OUTPUT}
    if not inputs <= file.inputs.keys():
        raise ValueError(f"a plan reads {min(inputs - file.inputs.keys())!r}, which is no input")

    def content(given: int | _Array | None, shape: Sequence[int]) -> Tensor | Array:
        if isinstance(given, _Array) and given.shape == tuple(shape):
            return _read_array(given, reader.blobs)
        if not isinstance(given, int) or given not in results or prod(results[given][1].dims) != prod(shape):
            raise ValueError(f"no plan or constant gives an output of the shape {tuple(map(actual, shape))}")
        return results[given][0]

    outputs = {}
    for name, each in zip(file.outputs, record.outputs, strict=True):
        shape = tuple(parse(size, sizes) for size in each.shape)
        outputs[name] = Output(shape, type_named(each.dtype), content(each.content, shape))
    flags = cast(Tensor, content(record.flags, [len(record.checks)])) if record.checks else None
    return region, Plan(outputs, tuple(record.checks), flags, inputs, compilation)
