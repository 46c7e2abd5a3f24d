"""A declaration as far as it is known, for the table and the drawing. It may be incomplete, or wrong."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from frontend.declaration.declaration import Declaration
from frontend.declaration.declared_graph import DeclaredNode
from frontend.declaration.lowering import Lowered
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.errors import FrontendError
from frontend.ir.dtypes import FOUR_BIT
from frontend.ir.layout import Dims


class Outline:
    def __init__(self, declared: Declaration, lower: Callable[[], Lowered]) -> None:
        self.declared, self.lowered, self.problem = declared, Lowered([], {}), ""
        try:
            self.lowered = lower()
        except FrontendError as error:
            self.problem = str(error)

    @property
    def sources(self) -> list[Tensor]:
        """The tensors that no node produces, except numbers, which are shown where they are used."""
        return [t for t in self.declared.tensors if not self.declared.is_produced(t) and not self.is_number(t)]

    def is_number(self, tensor: Tensor) -> bool:
        """Whether a tensor is a constant that is named by its value, as Python's numbers are."""
        array = self.declared.constants.get(tensor)
        return array is not None and array.size == 1 and tensor.name == str(array.item())

    def role(self, tensor: Tensor) -> str:
        if value := self.lowered.values.get(tensor):
            return value.role.name.lower()
        if self.declared.is_produced(tensor):
            return "virtual" if tensor.is_virtual else "output"
        return "constant" if tensor in self.declared.constants else "input"

    def data_type(self, tensor: Tensor) -> str:
        dtype = value.dtype if (value := self.lowered.values.get(tensor)) else tensor.data_type
        dtype = tensor.data_type if tensor.data_type in FOUR_BIT else dtype
        return "?" if dtype is DataType_t.NOT_SET else dtype.name

    def dims(self, tensor: Tensor) -> str:
        with suppress(FrontendError):
            return _listed(self.declared.dims_of(tensor))
        return "?"

    def strides(self, tensor: Tensor) -> str:
        value = self.lowered.values.get(tensor)
        return "free" if value and value.free_layout else _listed(value.strides if value else tensor.stride)


def operation_of(node: DeclaredNode) -> str:
    """A node's operation for display: its mode, where the method's name says too little."""
    if node.ports.outputs in (("scores",), ("bprop",)):  # what attention hands to a score_mod
        return f"{node.kind} {node.ports.outputs[0]}"
    attributes: Any = node.attributes
    mode = getattr(attributes, "mode", None) or getattr(attributes, "resampling_mode", None)
    if mode is None or mode.name == "NOT_SET":
        return node.kind
    word: str = mode.name.lower().removesuffix("_fwd")
    return word if node.kind in ("pointwise", "resample") else f"{node.kind} {word}"


def _listed(sizes: Dims | None) -> str:
    return "?" if sizes is None else str(list(sizes))
