"""Turns operations that name their tensors into a graph."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from frontend.declaration.attributes import broadcast_dims
from frontend.enums import DataType_t
from frontend.errors import MISFITS, FrontendError, GraphNotSupportedError
from frontend.importing import (  # noqa: F401  # which fill the table
    attention,
    einsum,
    elementwise,
    grid_sample,
    indexing,
    layers,
    ordering,
    quantization,
    resize,
    shapes,
    statistics,
)
from frontend.importing.dtypes import FLOAT32, UINT64, UINT64_TOO_LARGE
from frontend.importing.model_tensor import SIZES, Check, ModelTensor, Scope, Unknown
from frontend.importing.operators import OPERATORS, call
from frontend.importing.repeats import Repeats
from frontend.importing.size_arithmetic import Operand, SizeTensor, as_data, folded
from frontend.importing.spans import Spans

# uint64 is held in int64, where a result of 2**63 or more reads as negative. That changes these operators' results.
_SIGN_SENSITIVE = re.compile(
    r"Abs|Arg.*|Cast.*|Clip|Div|Gemm|Greater.*|Less.*|Max|Min|Mod|OneHot|Pow|PRelu|Reduce.*|Resize|Sign|TopK"
)
_BROADCASTING = {"Add", "And", "Cast", "Mul", "Not", "Or", "Sub", "Where"}  # which skip the repeats of an Expand


@dataclass
class Op:
    name: str
    type: str
    inputs: Sequence[str]  # an empty name is an input or an output that is left out
    outputs: Sequence[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    is_unrounded: bool = False  # whether its result stays in the type of its arithmetic
    is_mask: bool = False  # whether its result stays float32, on its way to attention's scores


def check_types(ops: Iterable[Op]) -> None:
    if unknown := sorted({op.type for op in ops} - OPERATORS.keys()):
        raise GraphNotSupportedError(f"these operators are not supported: {', '.join(unknown)}")


def in_order(ops: Sequence[Op], outputs: Sequence[str]) -> list[Op]:
    """The operations that the outputs need, sorted topologically unless they already are."""
    makers: dict[str, int] = {}
    for number, op in enumerate(ops):
        for name in filter(None, op.outputs):
            if makers.setdefault(name, number) != number:
                raise FrontendError(f"operations {ops[makers[name]].name!r} and {op.name!r} both make {name!r}")
    before, pending = dict[int, list[int]](), [makers[name] for name in outputs if name in makers]
    while pending:
        if (number := pending.pop()) not in before:
            before[number] = [makers[name] for name in ops[number].inputs if name in makers]
            pending += before[number]
    if all(earlier < number for number, needed in before.items() for earlier in needed):
        return [ops[number] for number in sorted(before)]
    try:
        return [ops[number] for number in TopologicalSorter(before).static_order()]
    except CycleError as error:
        raise FrontendError(
            f"these operations form a cycle: {[ops[number].name for number in error.args[1]]}"
        ) from None


def apply_op(op: Op, tensors: Mapping[str, Operand], scope: Scope, opset: int) -> dict[str, Operand]:
    """Returns the results by name. Errors and run-time checks start with the operation's type and name."""
    culprit, earlier = f"{op.type} {op.name!r}", len(scope.checks)
    try:
        results = _results(op, [tensors[name] if name else None for name in op.inputs], scope, opset)
    except FrontendError as error:
        error.args = (f"{culprit}: {error}",)
        raise
    except Unknown as needed:
        if needed.inputs == {SIZES}:  # On an error, planning starts again with plain ints.
            raise GraphNotSupportedError(f"{culprit}: it needs the values of the named sizes") from None
        raise Unknown(needed.inputs - {SIZES}) from None
    except MISFITS as error:
        raise FrontendError(f"{culprit}: its inputs and attributes do not fit: {error}") from error
    scope.checks[earlier:] = [Check(f"{culprit}: {message}", flag) for message, flag in scope.checks[earlier:]]
    return {name: result for name, result in zip(op.outputs, results, strict=False) if name}


def _results(op: Op, inputs: list[Operand | None], scope: Scope, opset: int) -> list[Operand]:
    function, attributes = OPERATORS[op.type], dict(op.attributes)
    weights = sorted((int(match[1]), key) for key in attributes if (match := re.fullmatch(r"weight_(\d+)", key)))
    inputs += [_weight(attributes.pop(key), scope) for _, key in weights]
    while inputs and inputs[-1] is None:
        inputs.pop()
    count = max((number + 1 for number, name in enumerate(op.outputs) if name), default=0)

    def apply(operands: Sequence[Operand | None]) -> list[Operand]:
        returned = call(function, operands, attributes, scope=scope, opset=opset, outputs=count)
        return [returned] if isinstance(returned, ModelTensor | SizeTensor) else list(returned)

    results = folded(op.type, inputs, attributes, apply) if any(isinstance(x, SizeTensor) for x in inputs) else None
    if results is not None:
        return _finished(op, results, count)
    for x in filter(None, inputs):
        if x.dtype == UINT64 and _SIGN_SENSITIVE.fullmatch(op.type):
            scope.require(as_data(x).map("cmp_ge", 0), UINT64_TOO_LARGE)
    tensors, repeats = [x for x in inputs if isinstance(x, ModelTensor)], scope.notes(Repeats)
    if op.type in _BROADCASTING and tensors == inputs and (smaller := [*map(repeats.unexpanded, tensors)]) != tensors:
        shape = broadcast_dims(*(x.shape for x in tensors))
        return [repeats.expanded(as_data(y), shape) for y in _finished(op, apply(smaller), count)]
    results = _finished(op, apply(inputs), count)
    if results and tensors and tensors[0] is inputs[0] and isinstance(results[0], ModelTensor):
        scope.notes(Spans).note(op.type, tensors[0], results[0])
    return results


def _finished(op: Op, results: Sequence[Operand], count: int) -> list[Operand]:
    if len(results) < count:
        raise GraphNotSupportedError(f"it gives {len(results)} output(s), not {count}")
    return [y if isinstance(y, SizeTensor) else _rounded(op, y) for y in results[:count]]


def _rounded(op: Op, y: ModelTensor) -> ModelTensor:
    if op.is_mask and y.dtype == FLOAT32 and y.reads_inputs and not y.is_wide:
        return y.widened()
    return y if op.is_unrounded and y.is_floating else y.rounded()


def _weight(given: Any, scope: Scope) -> ModelTensor:
    array = np.asarray(given)
    return scope.constant(array if array.dtype.kind in "iub" else scope.weights.converted(array, DataType_t.FLOAT))
