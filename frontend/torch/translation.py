"""Declares a run of FX nodes as one graph."""

from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import replace
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch import fx

from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.errors import GraphNotSupportedError
from frontend.importing.model_tensor import ModelTensor, Scope
from frontend.importing.operators import call
from frontend.importing.repeats import Repeats
from frontend.ir.dtypes import from_library
from frontend.ir.layout import Dims, axis_order, packed, same_strides
from frontend.ir.sizes import is_multiple, typical

from .aten import ATEN, BROADCASTING, MAX_FOLDED, RESHAPES
from .pointwise import numpy_type
from .settings import Settings
from .support import device_of, is_by_value, is_mutation, name_of
from .symbols import TensorMeta, has_meta, meta_of

Port = tuple[Tensor | None, TensorMeta]  # a tensor of the graph, or None if it is empty, and its layout in PyTorch


class Translation:
    """The `inlined` nodes that the run reads are translated with it. Whatever else it reads becomes an input."""

    def __init__(
        self, run: Sequence[fx.Node], outputs: Sequence[fx.Node], inlined: Collection[fx.Node], settings: Settings
    ) -> None:
        self._scope, self._repeats = Scope(max_folded=MAX_FOLDED), Repeats()
        self._settings, self._values = settings, dict[fx.Node, Any]()
        self.graph = self._scope.graph.set_allow_tf32(settings.matmul_tf32)
        self.inputs: dict[fx.Node, Port] = {}
        self.device = device_of(run[0])
        # Where inputs are updated, those with gaps are copied, as they may interleave with one that is.
        self._allows_gaps = not any(map(is_mutation, run))
        for node in run:
            for needed in dependencies(node, inlined, self._values):
                is_input = needed is not node and needed not in inlined
                self._values[needed] = self._input(needed) if is_input else self._translated(needed)
        # Each is a result that overwrites an input, and that input's position.
        self.updates = [self._update(node) for node in run if is_mutation(node)]
        self.outputs: list[Port] = [self._output(self._values[node], meta_of(node)) for node in outputs]
        flag = TensorMeta((), (), torch.bool, self.device)
        # Each is a boolean that the graph computes, and the error to report if it is false.
        self.checks = [(self._output(holds, flag), message) for message, holds in self._conditions().items()]

    def _input(self, node: fx.Node) -> ModelTensor:
        """An expanded tensor is read where it lies, and so are slices such as those of a packed QKV."""
        meta = meta_of(node)
        shape = tuple(size if step or not size else 1 for size, step in zip(*meta[:2], strict=True))
        dense = _readable_strides(meta._replace(shape=shape), self._allows_gaps)
        value = self._scope.input(node.name, shape, numpy_type(meta.dtype), from_library(meta.dtype), dense)
        if is_by_value(meta, self.device):
            self._scope.tensor(value).set_is_pass_by_value(True)
        strides = tuple(step if new == old else 0 for step, new, old in zip(dense, shape, meta.shape, strict=True))
        self.inputs[node] = self._scope.tensor(value) if value.size else None, meta._replace(strides=strides)
        return self._repeats.expanded(value, meta.shape)

    def _translated(self, node: fx.Node) -> Any:
        if node.target is getitem:
            results, number = self._values[node.args[0]], node.args[1]
            return self._fitted(results[number] if number < len(results) else None, meta_of(node))
        name, repeats = name_of(node), self._repeats
        broadcasts = name in BROADCASTING
        arguments, keywords = fx.map_arg(
            (node.args, node.kwargs), lambda x: repeats.unexpanded(self._values[x]) if broadcasts else self._values[x]
        )
        meta = meta_of(node) if has_meta(node) else None
        context = {"shape": meta.shape, "dtype": meta.dtype, "is_cpu": meta.device.type == "cpu"} if meta else {}
        context |= {"scope": self._scope, "repeats": repeats, "conv_tf32": self._settings.conv_tf32}
        result = call(ATEN[name], arguments, keywords, **context)
        if meta and broadcasts:
            return repeats.expanded(self._fitted(result, meta._replace(shape=result.shape)), meta.shape)
        result = self._fitted(result, meta) if meta else result
        if name in RESHAPES:
            repeats.note_reshape(arguments[0], result)
        return result

    def _fitted(self, result: ModelTensor | None, expected: TensorMeta) -> ModelTensor:
        """Rounds a result to the type that PyTorch gives it."""
        if not expected.size:
            return self._scope.constant(np.empty(expected.shape, numpy_type(expected.dtype)))
        if result is None or result.shape != expected.shape:
            raise GraphNotSupportedError("a result that we do not make is used")
        return result.retyped(numpy_type(expected.dtype)).stored()

    def _output(self, value: ModelTensor, meta: TensorMeta) -> Port:
        if not value.size:
            return None, meta
        if not value.inputs:  # a constant cannot be an output, but its copy can
            copy = self.graph.identity(self._scope.tensor(value)).set_data_type(value.held)
            value = replace(value, content=copy)
        return self._scope.tensor(value.as_output(meta.strides)), meta

    def _update(self, copy: fx.Node) -> tuple[Tensor, int]:
        home, meta = self.inputs[copy.args[0]]
        result, _ = self._output(self._values[copy], meta)
        assert result is not None and home is not None
        return result.set_in_place(home), list(self.inputs).index(copy.args[0])

    def _conditions(self) -> dict[str, ModelTensor]:
        """One for each message, as every flag costs a tensor and an assertion at each call."""
        merged: dict[str, ModelTensor] = {}
        for message, tensor in self._scope.checks:
            holds = tensor.reshaped(())
            merged[message] = merged[message].map("logical_and", holds) if message in merged else holds
        return merged


def _readable_strides(x: TensorMeta, allows_gaps: bool) -> Dims:
    """Its own strides if they are dense, or if gaps leave its rows aligned; else dense strides in the same order."""
    dense = packed(x.shape, axis_order(*(tuple(map(typical, sizes)) for sizes in x[:2])))
    steps = [step for size, step in zip(*x[:2], strict=True) if size != 1]
    has_rows = sum(step == 1 for step in steps) == 1 and all(
        s == 1 or is_multiple(s * x.dtype.itemsize, 16) for s in steps
    )
    return x.strides if same_strides(x.shape, x.strides, dense) or (allows_gaps and has_rows) else dense


def dependencies(node: fx.Node, inlined: Container[fx.Node], done: Container[fx.Node]) -> Iterator[fx.Node]:
    """Yields what the node reads, directly or through inlined nodes, and then the node; each after its inputs.

    The caller adds each to `done`. It uses no recursion, as chains of views can be long.
    """
    pending = [node]
    while pending:
        last = pending[-1]
        inputs = last.all_input_nodes if last is node or last in inlined else []
        if last in done:
            pending.pop()
        elif missing := [each for each in inputs if each not in done]:
            pending += reversed(missing)
        else:
            yield pending.pop()
