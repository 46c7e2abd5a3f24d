"""A pygraph's settings and tensors."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from frontend.api.graph import Graph
from frontend.api.handle import Handle
from frontend.declaration.attributes import NodeAttributes
from frontend.declaration.four_bits import unpacked_layout
from frontend.declaration.tensor import Tensor_attributes
from frontend.ir import layout
from frontend.ir.dtypes import PACKED_FP4
from frontend.runtime.arrays import adopt

from . import enums, handles
from .arguments import converted, integer, renamed
from .datatypes import DataType, fluent_type
from .errors import with_translated_errors
from .tensors import Uids
from .tensors import tensor as Tensor

A = TypeVar("A", bound=NodeAttributes)


@dataclass
class GraphContext:
    """A graph's default types."""

    io_data_type: Any = None
    intermediate_data_type: Any = None
    compute_data_type: Any = None


@dataclass(eq=False)
class Node:
    """The record of one operation, with its tensors and its other arguments by name."""

    name: str
    node_type: enums.NodeType
    compute_data_type: Any = None
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)


@with_translated_errors
class Declaring:
    def __init__(
        self,
        name: str = "test_graph",
        io_data_type: DataType = None,
        intermediate_data_type: DataType = None,
        compute_data_type: DataType = None,
        handle: int | None = None,
        sm_count: int | None = None,
        sm_version: int | None = None,
        kernel_cache: handles.kernel_cache | None = None,
        device_property: handles.device_properties | None = None,
        is_dynamic_shape_enabled: bool = False,
        is_override_shape_enabled: bool = False,
        cuda_graph_retention: enums.cuda_graph_retention | None = None,
        *,
        is_cuda_graph_replay_expected: bool = False,
    ) -> None:
        self._graph = graph = Graph().set_name(name).set_allow_tf32(allows_tf32())
        graph.set_io_data_type(fluent_type(io_data_type))
        graph.set_intermediate_data_type(fluent_type(intermediate_data_type))
        graph.set_compute_data_type(fluent_type(compute_data_type))
        graph.set_dynamic_shape_enabled(bool(kernel_cache or is_dynamic_shape_enabled or is_override_shape_enabled))
        self._context = GraphContext(io_data_type, intermediate_data_type, compute_data_type)
        self._handle: Handle = (
            handles.handle_of(handle)
            if handle
            else device_property.handle()
            if device_property
            else handles.new_handle().set_stream(None)
        )
        self._retention = cuda_graph_retention or _default_retention()
        self.is_cuda_graph_replay_expected = bool(is_cuda_graph_replay_expected)
        self._tensors: dict[Tensor_attributes, Tensor] = {}
        self._by_uid = Uids()
        self._records: list[Node] = []
        self._uses = Counter[str]()  # of each method, without a name
        self._arrays: dict[Tensor, Any] = {}  # the arrays that operations took in place of tensors
        self._views: list[tuple[Tensor_attributes, Tensor_attributes]] = []  # VIEW_ONLY reshapes, as input and result
        self._runtime_scalars: list[Tensor_attributes] = []  # constants that a variant pack may replace
        self._listed: list[int] = []  # for each plan index that the program sees, the fluent graph's index
        self._configs: dict[int, Any] = {}  # each plan's engine and knobs, by the fluent graph's index
        self._selected: int | None = None  # the fluent graph's index of the plan that the program chose
        self._lists_when_asked = False  # whether `build` has left the choice of plans open
        self._built: dict[tuple[int, Handle], Any] = {}  # by the fluent graph's plan index, and handle

    @property
    def context(self) -> GraphContext:
        return self._context

    def get_cuda_graph_retention(self) -> enums.cuda_graph_retention:
        return self._retention

    def tensor(
        self,
        dim: Sequence[int],
        stride: Sequence[int] | None = None,
        data_type: DataType = None,
        is_virtual: bool = False,
        is_pass_by_value: bool = False,
        ragged_offset: Tensor | None = None,
        reordering_type: enums.tensor_reordering | None = None,
        name: str = "",
        uid: int | None = None,
        ragged_offset_multiplier: int = 1,
        alignment_value: int = 1,
    ) -> Tensor:
        """Without strides, it is row-major."""
        new = Tensor().set_dim(dim).set_data_type(data_type).set_name(name).set_reordering_type(reordering_type)
        new.set_stride(layout.packed(new.dim) if stride is None else stride).set_is_virtual(is_virtual)
        new.set_is_pass_by_value(is_pass_by_value).set_ragged_offset_multiplier(ragged_offset_multiplier)
        new = self._wrapped(self._graph.tensor(new._fluent)).set_alignment_value(alignment_value)
        if ragged_offset:
            new.set_ragged_offset(ragged_offset)
        return new if uid is None or integer(uid) == -1 else new.set_uid(uid)

    @renamed(input="template")
    def tensor_like(self, template: Any, name: str = "", is_virtual: bool = False) -> Tensor:
        """On a GPU, a host array of one element becomes a tensor that is passed by value."""
        if isinstance(template, Tensor):
            like = template.dim, template.stride, template.data_type, is_virtual, template.is_pass_by_value
            return self.tensor(*like, name=name)
        library, array = adopt(template)
        buffer = library.describe(array)
        by_value = buffer.gpu is None and prod(buffer.dims) == 1 and self._handle.device != "cpu"
        if str(array.dtype) == PACKED_FP4:
            return self.tensor(*unpacked_layout(buffer.dims, buffer.strides), array.dtype, is_virtual, name=name)
        dtype = enums.data_type[buffer.dtype.name]
        return self.tensor(buffer.dims or (1,), buffer.strides or (1,), dtype, is_virtual, by_value, name=name)

    def tensor_scalar(
        self, value: float, scalar_type: enums.scalar_type = enums.scalar_type.RUNTIME_PARAM, name: str = ""
    ) -> Tensor:
        """The value is compiled in. A variant pack may give another for a RUNTIME_PARAM."""
        number = int(value) if isinstance(value, Integral) else np.float64(converted(value, float))
        scalar = self._wrapped(self._graph.declaration.operand(number))
        scalar.pass_by_value, scalar.scalar_type = value, scalar_type
        if scalar_type is enums.scalar_type.RUNTIME_PARAM:
            self._runtime_scalars.append(scalar._fluent)
        return scalar.set_name(name) if name else scalar

    def _new_name(self, method: str) -> str:
        self._uses[method] += 1
        return f"{method}.{self._uses[method] - 1}"

    def _wrapped(self, own: Tensor_attributes) -> Tensor:
        if own not in self._tensors:
            self._tensors[own] = self._by_uid.admit(own)
            self._tensors[own]._declared_in = self._graph.declaration
        return self._tensors[own]

    def _all_wrapped(self, results: Sequence[Tensor_attributes | None]) -> list[Any]:
        return [None if result is None else self._wrapped(result) for result in results]


def _default_retention() -> enums.cuda_graph_retention:
    is_off = os.environ.get("CUDNN_CUDA_GRAPH_RETENTION", "").lower() == "none"
    return enums.cuda_graph_retention.NONE if is_off else enums.cuda_graph_retention.PER_GRAPH


def allows_tf32() -> bool:
    """cuDNN multiplies FLOAT in TF32, unless the environment forbids that to all of NVIDIA's libraries."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def configured(attributes: A, compute_data_type: DataType, name: str, **settings: Any) -> A:
    """Calls the setter of each setting that is not None."""
    for setting, value in settings.items():
        if value is not None:
            getattr(attributes, f"set_{setting}")(value._fluent if isinstance(value, Tensor) else value)
    return attributes.set_name(name).set_compute_data_type(fluent_type(compute_data_type))
