"""Differentiation. Each operation's rule is with that operation, in `ops/`."""

from collections.abc import Iterator, Sequence, ValuesView
from typing import Any, overload

from frontend.declaration.gradients import Seed, add_gradients
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.errors import FrontendError
from frontend.ops import derivatives  # noqa: F401  # these three register rules
from frontend.ops.attention import gradients as _attention  # noqa: F401
from frontend.ops.norms import gradients as _norms  # noqa: F401

from .core import Core

Several = Sequence[Tensor] | ValuesView[Tensor] | Iterator[Tensor]
Tensors = Tensor | Several
Seeds = Seed | Sequence[Seed]


class Differentiation(Core):
    @overload
    def gradients(self, outputs: Tensors, inputs: Tensor, grad_outputs: Seeds = None) -> Tensor: ...

    @overload
    def gradients(self, outputs: Tensors, inputs: Several, grad_outputs: Seeds = None) -> list[Tensor]: ...

    def gradients(self, outputs: Tensors, inputs: Tensors, grad_outputs: Seeds = None) -> Tensor | list[Tensor]:
        """Declares the backward pass, and returns each input's gradient. An input may be any floating tensor.

        `grad_outputs` has each output's own gradient: a tensor or a number. An output of one element needs none.
        """
        ys, xs = _listed(outputs, "outputs"), _listed(inputs, "inputs")
        seeds = [None] * len(ys) if grad_outputs is None else _listed(grad_outputs, "grad_outputs")
        found = add_gradients(self.declaration, ys, xs, seeds)
        return found[0] if isinstance(inputs, Tensor) else found


def _listed(given: Any, name: str) -> Sequence[Any]:
    if not isinstance(given, list | tuple | ValuesView | Iterator):
        return [given]
    if not (items := list(given)):
        raise FrontendError(f"gradients: the list of {name} is empty")
    return items
