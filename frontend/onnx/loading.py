"""Reads a model into a Network."""

import os
from collections.abc import Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper

from frontend.api.handle import Handle
from frontend.declaration.data_type import DataTypeLike
from frontend.declaration.declaration import check_counts
from frontend.enums import DataType_t
from frontend.errors import MISFITS, FrontendError, GraphNotSupportedError
from frontend.importing.dtypes import DType
from frontend.network.network import NEWEST_OPSET, Network
from frontend.network.plan import Declared, Model
from frontend.network.translation import Op, check_types

from .files import read_model

OLDEST_OPSET = 9
_STANDARD = ("", "ai.onnx")
_TYPE_ATTRIBUTES = ("to", "output_dtype", "precision", "softmax_precision")
_PACKED = {"int2": "int8", "int4": "int8", "uint2": "uint8", "uint4": "uint8"}


def load(
    model: str | os.PathLike[str] | onnx.ModelProto,
    precision: DataTypeLike = DataType_t.FLOAT,
    handle: Handle | None = None,
) -> Network:
    """Takes a model, or the path of one with any external weights beside it. The network comes frozen."""
    if not isinstance(model, onnx.ModelProto | str | os.PathLike):
        raise FrontendError(f"load takes an onnx.ModelProto or a path, not {type(model).__name__}")
    proto = model if isinstance(model, onnx.ModelProto) else read_model(model)
    try:
        return Network.from_model(_model(proto), precision, handle)
    except MISFITS as error:
        raise FrontendError(f"the model is damaged: {error}") from error


def _model(proto: onnx.ModelProto) -> Model:
    check_counts(len(proto.graph.initializer), _inlined_length(proto))
    graph = (inliner.inline_local_functions(proto) if proto.functions else proto).graph
    opset = _opset(proto)
    ops = [Op(node.name, _type(node), list(node.input), list(node.output)) for node in graph.node]
    check_types(ops)
    _check_unchanged({op.type for op in ops}, opset)

    for op, node in zip(ops, graph.node, strict=True):
        op.attributes = {attribute.name: _value(attribute) for attribute in node.attribute}
    ops[:0] = (
        Op(tensor.name, "Constant", [], [tensor.name], {"value": _array(tensor)}) for tensor in graph.initializer
    )
    _widen_packed_weights(ops, {value.name for value in graph.output})
    taken: set[str] = set()
    for op in ops:
        op.name = next(name for name in _names(op) if name not in taken)
        taken.add(op.name)
    made = {name for op in ops for name in op.outputs}
    inputs = {value.name: _declared(value) for value in graph.input if value.name not in made}
    return Model.checked(ops, inputs, [value.name for value in graph.output], opset)


def _widen_packed_weights(ops: Sequence[Op], outputs: set[str]) -> None:
    """Graphs have no integers of under 8 bits. Constants that are only dequantized mean the same in 8."""
    exposed = outputs.union(*(op.inputs for op in ops if op.type != "DequantizeLinear"))
    for op in ops:
        if op.type == "Constant" and exposed.isdisjoint(op.outputs):
            if isinstance(value := op.attributes.get("value"), np.ndarray) and value.dtype.name in _PACKED:
                op.attributes["value"] = value.astype(_PACKED[value.dtype.name])


def _inlined_length(model: onnx.ModelProto) -> int:
    """The number of nodes once functions are inlined, which nested calls can make exponentially large."""
    bodies = {(f.domain, f.name, f.overload): list(_calls(f.node)) for f in model.functions}
    lengths: dict[tuple[str, str, str], int] = {}
    try:
        for key in TopologicalSorter(bodies).static_order():
            lengths[key] = max(1, sum(lengths[callee] for callee in bodies.get(key, ())))
    except CycleError as error:
        raise FrontendError(f"the model's functions call themselves, through {error.args[1][0][1]!r}") from None
    return sum(lengths.get(key, 1) for key in _calls(model.graph.node))


def _calls(nodes: Iterable[onnx.NodeProto]) -> Iterator[tuple[str, str, str]]:
    for node in nodes:
        yield node.domain, node.op_type, node.overload
        for graph in (graph for attribute in node.attribute for graph in (attribute.g, *attribute.graphs)):
            yield from _calls(graph.node)


def _opset(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD]
    if not versions or not model.graph.output:
        raise FrontendError("the model has no outputs, or states no ONNX opset; is the file whole?")
    if len(set(versions)) > 1:
        raise FrontendError(f"the model states several ONNX opsets: {versions}")
    if not 1 <= versions[0] <= NEWEST_OPSET:
        advice = f"convert the model to an opset from {OLDEST_OPSET} to {NEWEST_OPSET}"
        raise GraphNotSupportedError(f"opset {versions[0]} is unknown; {advice}")
    return int(versions[0])


def _check_unchanged(types: set[str], opset: int) -> None:
    """Accepts an opset before OLDEST_OPSET only if the model's operators did not change in between."""
    known = (name for name in types if opset < OLDEST_OPSET and onnx.defs.has(name, OLDEST_OPSET))
    if changed := sorted(name for name in known if onnx.defs.get_schema(name, OLDEST_OPSET).since_version > opset):
        advice = f"convert the model to opset {OLDEST_OPSET} or newer"
        raise GraphNotSupportedError(f"{', '.join(changed)} of opset {opset} is not supported; {advice}")


def _type(node: onnx.NodeProto) -> str:
    return str(node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}")


def _names(op: Op) -> Iterator[str]:
    yield (name := op.name or next(iter(op.outputs), op.type))
    yield from (f"{name} ({number})" for number in count(2))


def _dtype(number: int) -> DType:
    if number == onnx.TensorProto.UNDEFINED or number not in helper.get_all_tensor_dtypes():
        raise GraphNotSupportedError(f"the ONNX type {number} is not supported")
    dtype: DType = helper.tensor_dtype_to_np_dtype(number)
    return dtype


def _array(tensor: onnx.TensorProto) -> Any:
    if onnx.external_data_helper.uses_external_data(tensor):
        raise FrontendError(f"the weights {tensor.name!r} are in another file; pass the model's path to load")
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise FrontendError(f"the model's tensor {tensor.name!r} is damaged: {error}") from error


def _value(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.name in _TYPE_ATTRIBUTES:
        return _dtype(value) if value or attribute.name == "to" else None
    if isinstance(value, onnx.TensorProto):
        return _array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _declared(value: onnx.ValueInfoProto) -> Declared:
    if not value.type.HasField("tensor_type"):
        raise GraphNotSupportedError(
            f"input {value.name!r} is a {value.type.WhichOneof('value')}, which is not supported"
        )
    tensor = value.type.tensor_type
    sizes = (
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or None
        for size in tensor.shape.dim
    )
    return Declared(_dtype(tensor.elem_type), tuple(sizes) if tensor.HasField("shape") else None)
