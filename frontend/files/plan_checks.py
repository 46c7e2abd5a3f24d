"""Checks that a loaded plan's tensors and launches fit together. Its machine code cannot be checked."""

from collections.abc import Sequence
from math import prod
from operator import le

from frontend.backends.gpu.kernel import Kernel, Number, TensorMap
from frontend.backends.gpu.plan import CudaPlan
from frontend.declaration.lowering import MAX_BYTES
from frontend.ir import ALIGNMENT, Role, Value, layout
from frontend.ir.dtypes import TYPES
from frontend.ops.custom import MAX_BLOCK, MAX_GRID, MAX_THREADS


def check_value(value: Value) -> None:
    label = f"tensor {value.name!r}, of dimensions {value.dims} and strides {value.strides},"
    _require(len(value.dims) == len(value.strides) and value.dtype in TYPES, f"{label} lacks a stride or a type")
    most = 2**62 if value.role is Role.VIRTUAL else MAX_BYTES  # an engine may store what a user could not declare
    _require(min(value.strides, default=0) >= 0 and value.nbytes <= most, f"{label} has an impossible size")
    _require(ALIGNMENT % value.alignment == 0, f"{label} has the alignment {value.alignment}")
    is_inside = value.offset + value.nbytes <= value.storage.nbytes and not value.storage.base
    _require(is_inside, f"{label} at byte {value.offset}, lies outside its memory")
    _require(not value.is_by_value or prod(value.dims) == 1, f"{label} cannot be passed by value")


def check_plan(plan: CudaPlan, bound: Sequence[Value], required: Sequence[Value]) -> None:
    """Raises if a plan is inconsistent. `bound` has its inputs and outputs; `required`, the inputs a call must give."""
    is_plain = all(value.role in (Role.INPUT, Role.OUTPUT) and not value.base for value in bound)
    _require(is_plain and len(set(bound)) == len(bound), "its inputs and outputs are not distinct, whole tensors")
    linked = (link for value in bound for link in (value.in_place_of, value.ragged_offset) if link)
    inputs = {value for value in (*required, *linked) if value.role is not Role.CONSTANT}
    _require(inputs <= {value for value in bound if value.role is Role.INPUT}, "it needs an input that it lacks")

    filled, outputs = set(required), {value for value in bound if value.role is Role.OUTPUT}
    filled |= {value.ragged_offset for value in outputs if value.ragged_offset}
    for kernel in plan.all_kernels:
        _check_kernel(kernel, plan)
        writes = {value.storage for value in kernel.writes}
        _require(all(v in outputs or v.role in (Role.VIRTUAL, Role.CONSTANT) for v in writes), "it writes to an input")
        filled |= writes
        for value in kernel.tensors:
            _require(value in filled or value.data is not None, f"{kernel.name!r} reads {value.name!r}, which is unset")
    _require(all(v.role is Role.CONSTANT for k in plan.setup for v in k.tensors), "a constant depends on an input")
    _require(all(value in filled for value in outputs if value.nbytes), "an output is never written")


def _check_kernel(kernel: Kernel, plan: CudaPlan) -> None:
    label, tensors = f"kernel {kernel.name!r}", set(kernel.tensors)
    is_within = all(map(le, kernel.grid, MAX_GRID)) and all(map(le, kernel.block, MAX_BLOCK))
    is_within &= prod(kernel.block) <= MAX_THREADS and kernel.shared_bytes <= plan.target.shared_bytes
    _require(is_within, f"{label} has a grid, a block or shared memory that CUDA cannot launch")
    _require(bool(kernel.binary), f"{label} has no machine code")
    for argument in kernel.arguments:
        if isinstance(argument, TensorMap):
            _require(_fits(argument), f"{label} has a tensor map that does not fit {argument.value.name!r}")
        if not isinstance(argument, bytes | Number):
            value = argument if isinstance(argument, Value) else argument.value
            _require(value.storage in tensors, f"{label} takes {value.name!r}, but neither reads nor writes it")


def _fits(tensor_map: TensorMap) -> bool:
    value, rank, size = tensor_map.value, len(tensor_map.dims), TYPES[tensor_map.value.dtype].size
    if not 2 <= rank <= 5 or len(tensor_map.byte_strides) != rank - 1 or size > 4 or not tensor_map.box:
        return False
    # Two equal axes are a segment's start and the position in it, whose sum stays within one of them.
    dims, strides = zip(*set(zip(tensor_map.dims, (size, *tensor_map.byte_strides), strict=True)), strict=True)
    last = layout.span(dims, strides) - 1
    # A ragged tensor's end is not known.
    is_inside = value.offset + last < value.storage.nbytes or bool(value.ragged_offset)
    return is_inside and tensor_map.box[0] * size in (32, 64, 128)


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)
