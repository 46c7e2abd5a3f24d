"""FlexAttention's score_mod and mask_mod as text, which an operator can take as an argument, and their translation.

A program is a list of steps, each on one score and its position. Their translation applies them to all at once.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from frontend.declaration.attributes import broadcast_dims
from frontend.enums import DataType_t
from frontend.errors import GraphNotSupportedError
from frontend.importing.model_tensor import ModelTensor, Scope
from frontend.importing.operators import call
from frontend.ir.layout import Dims, resized

from . import indexing, pointwise
from .pointwise import number, numpy_type

_FUNCTIONS = pointwise.ANY_TYPE | pointwise.FLOATING
_ALIASES = ("alias", "clone", "detach", "detach_", "lift_fresh", "lift_fresh_copy")
_CASTS = ("_to_copy", "convert_element_type")
_ACCESSES = ("index", "select")
_FILLS = {"ones": 1, "ones_like": 1, "new_ones": 1, "zeros": 0, "zeros_like": 0, "new_zeros": 0}
_FILL_ARGUMENTS = {"scalar_tensor": 0, "full": 1, "full_like": 1, "new_full": 2}


class Step(NamedTuple):
    kind: str  # "score", "position", "tensor", "size", "constant", or an ATen operator
    arguments: Sequence[Any] = ()  # in which {"step": n} stands for an earlier result
    keywords: dict[str, Any] | None = None
    dtype: str = ""


class Program(NamedTuple):
    steps: Sequence[Step]
    score: int  # the step that gives the modified score, but for the bias
    mask: int
    bias: int | None  # the step that reads a tensor whose gradient is wanted; it is added last

    @staticmethod
    def of(text: str) -> "Program":
        steps, *results = json.loads(text)
        return Program([Step(*step) for step in steps], *results)


class Recorder:
    """Writes a program. What the functions capture is gathered in `tensors` and `sizes`."""

    def __init__(self) -> None:
        self.tensors, self.sizes = list[fx.Node](), list[fx.Node | int]()
        self._steps = [Step("score"), *(Step("position", [axis]) for axis in range(4))]
        self._numbers: dict[fx.Node, int] = {}

    def text(
        self,
        score_mod: fx.GraphModule,
        mask_mod: fx.GraphModule,
        captured: Sequence[Sequence[Any]],
        learned: int | None,
    ) -> str:
        """`captured` has each function's further arguments, of which score_mod's number `learned` needs a gradient."""
        score, bias = self._recorded(score_mod, range(5), captured[0]), None
        if learned is not None:
            score, bias = _without_bias(score, score_mod.graph.find_nodes(op="placeholder")[5 + learned])
        mask = self._recorded(mask_mod, range(1, 5), captured[1])
        return json.dumps([self._steps, self._numbers[score], self._numbers[mask], bias and self._numbers[bias]])

    def _recorded(self, function: fx.GraphModule, given: Sequence[int], captured: Sequence[Any]) -> fx.Node:
        *nodes, output = function.graph.nodes
        arguments = function.graph.find_nodes(op="placeholder")
        self._numbers |= zip(arguments, [*given, *(self._added(self._captured(x)) for x in captured)], strict=True)
        for node in nodes:
            if _name(node) in _ALIASES:
                self._numbers[node] = self._numbers[node.args[0]]
            elif node.op != "placeholder":
                self._numbers[node] = self._added(self._step(node, function))
        return output.all_input_nodes[0]

    def _added(self, step: Step) -> int:
        self._steps.append(step)
        return len(self._steps) - 1

    def _captured(self, given: Any) -> Step:
        value = given.meta["val"] if isinstance(given, fx.Node) else given
        if not isinstance(value, torch.Tensor | torch.SymInt | int):
            raise GraphNotSupportedError("a function captures a float that changes between calls")
        kind, side = ("tensor", self.tensors) if torch.is_tensor(value) else ("size", self.sizes)
        side.append(given)
        return Step(kind, [len(side) - 1])

    def _step(self, node: fx.Node, function: fx.GraphModule) -> Step:
        name, value = _name(node), getattr(function, node.target) if node.op == "get_attr" else node.meta.get("val")
        if not torch.is_tensor(value) or (value.ndim and name not in _ACCESSES):
            raise GraphNotSupportedError(f"a function's {node.target} gives something other than one number")
        # The functions are traced in the type of the queries, but PyTorch's kernels run them in float32.
        is_widened = value.dtype in (torch.float16, torch.bfloat16) and name not in _CASTS
        dtype = str(torch.float32 if is_widened else value.dtype).removeprefix("torch.")
        arguments, keywords = fx.map_arg((node.args, node.kwargs), lambda x: {"step": self._numbers[x]})
        if node.op == "get_attr":
            with unset_fake_temporarily():
                return Step("constant", [value.item()], None, dtype)
        if name in _FILLS or name in _FILL_ARGUMENTS:
            return Step("constant", [_FILLS[name] if name in _FILLS else arguments[_FILL_ARGUMENTS[name]]], None, dtype)
        if name in _CASTS:
            return Step("_to_copy", arguments[:1], None, dtype)
        if name not in (*_FUNCTIONS, *_ACCESSES):
            raise GraphNotSupportedError(f"a function uses {node.target}, which has no pointwise translation")
        return Step(name, arguments, keywords, dtype)


def _name(node: fx.Node) -> str:
    is_known = getattr(node.target, "namespace", "") in ("aten", "prims")
    return str(node.target.overloadpacket.__name__) if is_known else ""


def _without_bias(score: fx.Node, tensor: fx.Node) -> tuple[fx.Node, fx.Node]:
    """The rest of the score, and the element of the tensor that is added to it."""
    while len(tensor.users) == 1 and _name(reader := next(iter(tensor.users))) in _ACCESSES:
        tensor = reader
    others = [node for node in score.all_input_nodes if node is not tensor]
    if _name(score) != "add" or score.kwargs or list(tensor.users) != [score] or len(others) != 1:
        raise GraphNotSupportedError("a captured tensor needs a gradient, and is not a bias that score_mod adds last")
    return others[0], tensor


@dataclass(frozen=True)
class Access:
    """A captured tensor, with the index of each of its axes: a step, a fixed entry, or None if it has none yet."""

    tensor: ModelTensor
    indices: tuple[Any, ...]

    def further(self, given: dict[int, Any]) -> "Access":
        """`given` counts only the axes that are left."""
        left = [axis for axis, index in enumerate(self.indices) if index is None]
        new = {left[axis]: index for axis, index in given.items()}
        return replace(self, indices=tuple(new.get(axis, index) for axis, index in enumerate(self.indices)))


class Interpreter:
    """Translates a program's steps. Each result broadcasts to the scores."""

    def __init__(
        self, program: Program, scope: Scope, dims: Dims, tensors: Sequence[ModelTensor], sizes: Sequence[int]
    ) -> None:
        self.scores: ModelTensor | None = None  # which exist only once attention calls its score_mod
        self._steps, self._scope, self._dims, self._tensors, self._sizes = program.steps, scope, dims, tensors, sizes
        self._results: dict[tuple[int, bool], Any] = {}

    def result(self, step: int, is_index: bool = False) -> Any:
        """Attention's kernels compute a result for each score. An index must be in memory, so it is kept small."""
        if (step, is_index) not in self._results:
            self._results[step, is_index] = self._computed(step, is_index)
        return self._results[step, is_index]

    def position(self, axis: int, is_index: bool = False) -> ModelTensor:
        int32 = numpy_type(torch.int32)
        if is_index or axis < 2:
            return (
                self._scope.arange(self._dims[axis]).retyped(int32).reshaped(resized((1,) * 4, axis, self._dims[axis]))
            )
        matrix = self._scope.filled((1, 1, *self._dims[2:]), 0, int32)
        return self._scope.apply(lambda g, x: g.gen_index(x, axis), [matrix], int32, DataType_t.INT32, matrix.shape)

    def gradient(self, step: int, of_result: ModelTensor) -> ModelTensor:
        """The gradient of the tensor that a step reads."""
        access = self._access(step)
        x, axes = access.tensor, self._plain_axes(access)
        if axes is not None and x.size == of_result.size:
            order = sorted(range(x.rank), key=axes.__getitem__)
            return of_result.reshaped(x.shape[axis] for axis in order).transposed(map(order.index, range(x.rank)))
        zeros = self._scope.filled(x.shape, 0, numpy_type(torch.float32))
        return indexing.OPERATORS["_unsafe_index_put"](zeros, self._indices(access), of_result, True)  # type: ignore[no-any-return]

    def _computed(self, number_of_step: int, is_index: bool) -> Any:
        step = self._steps[number_of_step]
        if step.kind == "score":
            if is_index or not self.scores:
                raise GraphNotSupportedError("an index depends on the score")
            return self.scores
        if step.kind == "position":
            return self.position(step.arguments[0], is_index)
        if step.kind == "size":
            return self._sizes[step.arguments[0]]
        if step.kind in ("tensor", *_ACCESSES):
            return self._read(self._access(number_of_step))

        def given(x: Any) -> Any:
            return self.result(x["step"], is_index) if isinstance(x, dict) else x

        dtype, arguments = getattr(torch, step.dtype), list(map(given, step.arguments))
        if step.kind == "constant":
            return self._scope.constant(number(arguments[0], dtype))
        keywords = {name: given(x) for name, x in (step.keywords or {}).items()}
        result = call(_FUNCTIONS[step.kind], arguments, keywords, dtype=dtype, is_cpu=False)
        return result.retyped(numpy_type(dtype)).stored()

    def _access(self, number_of_step: int) -> Access:
        kind, arguments, *_ = self._steps[number_of_step]
        if kind == "tensor":
            return Access(tensor := self._tensors[arguments[0]], (None,) * tensor.rank)
        if kind not in _ACCESSES:
            raise GraphNotSupportedError("a function indexes a tensor that it has computed")
        given = dict(enumerate(arguments[1])) if kind == "index" else {arguments[1]: arguments[2]}
        return self._access(arguments[0]["step"]).further({axis: self._settled(x) for axis, x in given.items()})

    def _settled(self, index: Any) -> Any:
        """PyTorch makes a tensor of a number that stands among tensor indices."""
        step = self._steps[index["step"]] if isinstance(index, dict) else None
        return step.arguments[0] if step and step.kind == "constant" else index

    def _plain_axes(self, access: Access) -> list[int] | None:
        """The axis of the scores that each axis follows, or -1 for a fixed entry; None if an index is computed."""
        steps = [self._steps[index["step"]] if isinstance(index, dict) else None for index in access.indices]
        if any(step and step.kind != "position" for step in steps):
            return None
        axes = [step.arguments[0] if step else -1 for step in steps]
        followed = [(axis, size) for axis, size in zip(axes, access.tensor.shape, strict=True) if axis >= 0]
        is_plain = len(dict(followed)) == len(followed) and all(size >= self._dims[axis] for axis, size in followed)
        return axes if is_plain else None

    def _read(self, access: Access) -> ModelTensor:
        """A view if positions index the tensor directly; else a gather, as large as its indices together."""
        if None in access.indices:
            raise GraphNotSupportedError("a function uses a captured tensor without indexing all of its axes")
        x, axes = access.tensor, self._plain_axes(access)
        if axes is None:
            indices = self._indices(access)
            return indexing.OPERATORS["_unsafe_index"](x, indices, shape=broadcast_dims(*(i.shape for i in indices)))  # type: ignore[no-any-return]
        for own, (axis, index) in enumerate(zip(axes, access.indices, strict=True)):
            x = (
                x.sliced(own, index, index + 1 or None)
                if isinstance(index, int)
                else x.sliced(own, 0, self._dims[axis])
            )
        ordered = x.transposed(sorted(range(x.rank), key=axes.__getitem__))
        return ordered.reshaped(size if axis in axes else 1 for axis, size in enumerate(self._dims)) if axes else x

    def _indices(self, access: Access) -> list[ModelTensor]:
        found = (self.result(x["step"], True) if isinstance(x, dict) else x for x in access.indices)
        indices = (x if isinstance(x, ModelTensor) else self._scope.integer(x) for x in found)
        return [x.reshaped((1,) * (4 - x.rank) + x.shape) for x in indices]
