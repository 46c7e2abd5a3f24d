"""The depthwise causal convolution of state-space models, its gradients, and its update of a state."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add, mul
from typing import Literal, Self

from frontend.declaration.attributes import NodeAttributes
from frontend.declaration.backward import SECOND_ORDER, Backward, Gradients, gradient_of, no_gradient
from frontend.declaration.kinds import register
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import bad_shape
from frontend.ir import Operation
from frontend.ir.layout import Dims
from frontend.ops.composite import Composite, Term, concatenated
from frontend.ops.conv.primitive import Dgrad, Fprop, Geometry, Wgrad
from frontend.ops.pointwise import Pointwise
from frontend.ops.window import Axis

Activation = Literal["identity", "silu"]
MAX_UNROLLED = 8  # filters and states of up to this many columns are written out as pointwise work


class Causal_conv1d_attributes(NodeAttributes):
    """x is (batch, channels, length), the weight (channels, width) and the bias (channels,)."""

    activation: Activation = "identity"

    def set_activation(self, activation: Activation) -> Self:
        """Takes "identity", the default, or "silu"."""
        return self._set(activation=activation)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        _check(*inputs)
        return Composite.of("causal_conv1d", self._forward_formula, inputs)

    def _backward(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        dy, x, *parameters = inputs
        _check(x, *parameters)
        if dy != x:
            raise bad_shape(f"the gradient is {dy}, but must have the shape of x, {x}")
        return replace(Composite.of("causal_conv1d_backward", self._backward_formula, inputs), like=1)

    def _update(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        x, state, weight, *bias = inputs
        _check(x, weight, *bias)
        if state[:-1] != x[:-1] or state[-1] < weight[1] - 1:
            raise bad_shape(f"the state is {state}, but must be ({x[0]}, {x[1]}, {weight[1] - 1} or more)")
        return Composite.of("causal_conv1d_update", self._update_formula, inputs)

    def _forward_formula(self, x: Term, weight: Term, bias: Term | None = None) -> list[Term]:
        return [concatenated([self._activated(y).as_output(0) for y in _filtered(x, weight, bias)])]

    def _backward_formula(self, dy: Term, x: Term, weight: Term, bias: Term | None = None) -> list[Term]:
        geometry = _geometry(x, weight, weight.dims[1] - 1)
        if self.activation == "silu":  # The convolution writes the layout that the two gradients read best.
            dy = _silu(Mode.SWISH_BWD, dy, _biased(_convolved(x, weight, geometry), bias))
        (dx,) = dy.apply(Dgrad(geometry.x, geometry), weight.reshaped(geometry.w))
        dweight = dy.apply(Wgrad(geometry.w, geometry), x)[0].as_output(1).reshaped(weight.dims)
        return [dx, dweight, *([dy.sum([0, 2]).as_output(2).reshaped(bias.dims)] if bias else [])]

    def _update_formula(self, x: Term, state: Term, weight: Term, bias: Term | None = None) -> list[Term]:
        length, kept = x.dims[2], state.dims[2]
        y = concatenated([self._activated(y).as_output(0) for y in _filtered(x, weight, bias, state)])
        if not x.is_trial and 0 < kept <= MAX_UNROLLED:  # One thread takes a channel's columns, to shift them in place.
            return [y, concatenated([_column(x, state, length - kept + n).as_output(1) for n in range(kept)])]
        return [y, concatenated([state.as_output(1), x.as_output(1)]).part(length, kept)]

    def _activated(self, y: Term) -> Term:
        return _silu(Mode.SWISH_FWD, y) if self.activation == "silu" else y


def _check(x: Dims, weight: Dims, bias: Dims | None = None) -> None:
    if len(x) != 3 or len(weight) != 2 or weight[0] != x[1] or 0 in weight:
        raise bad_shape(
            f"x is {x} and the weight {weight}, but must be (batch, channels, length) and (channels, width)"
        )
    if bias not in (None, weight[:1]):
        raise bad_shape(f"the bias is {bias}, but must be {weight[:1]}")


def _geometry(x: Term, weight: Term, padding: int) -> Geometry:
    batch, channels, length = x.dims
    return Geometry(batch, channels, 1, 1, (Axis(length, weight.dims[1], pre=padding),), flipped=False)


def _filtered(x: Term, weight: Term, bias: Term | None, state: Term | None = None) -> list[Term]:
    """The biased convolution, in parts along the length.

    A short filter is a sum of shifted slices, which needs no copy of x in any layout. Each of the first positions,
    whose window reaches back into the state, is a part of its own.
    """
    length, width = x.dims[2], weight.dims[1]
    if x.is_trial or width > MAX_UNROLLED or length == 0:
        if state:
            past = state.part(state.dims[2] + 1 - width, width - 1)
            x = concatenated([past.rounded(x.compute), x.rounded(x.compute)])
        return [_biased(_convolved(x, weight, _geometry(x, weight, 0 if state else width - 1)), bias)]
    windows = [
        [_column(x, state, position) for position in range(last + 1 - width, last + 1) if state or position >= 0]
        for last in range(width - 1)
        if last < length
    ]
    if length >= width:
        windows.append([x.part(tap, length + 1 - width) for tap in range(width)])
    taps = [weight.part(tap, 1) for tap in range(width)]
    return [_biased(reduce(add, map(mul, window, taps[-len(window) :])), bias) for window in windows]


def _convolved(x: Term, weight: Term, geometry: Geometry) -> Term:
    return x.apply(Fprop(geometry.y, geometry), weight.reshaped(geometry.w))[0]


def _biased(y: Term, bias: Term | None) -> Term:
    return y + bias.reshaped((*bias.dims, 1)) if bias else y


def _column(x: Term, state: Term | None, position: int) -> Term:
    """A column of x, or at a negative position one of the state."""
    return state.part(state.dims[2] + position, 1) if state and position < 0 else x.part(position, 1)


def _silu(mode: Mode, first: Term, *others: Term) -> Term:
    return first.apply(Pointwise(first.dims, mode, (1.0,)), *others)[0]


@gradient_of("causal_conv1d")
def _gradient(node: Backward, dy: Tensor) -> Gradients:
    ports = ["DX", "DWEIGHT", "DBIAS"][: len(node.inputs)]
    yield from zip(node.inputs, node.add_several("causal_conv1d_backward", [dy, *node.inputs], ports), strict=True)


@gradient_of("causal_conv1d_update")
def _update_gradient(node: Backward, dy: Tensor | None, dstate: Tensor | None) -> Gradients:
    x, state, *parameters = node.inputs
    length, kept = x.shape[2], state.shape[2]
    whole = node.concatenate([node.cast(each, node.arithmetic) for each in (state, x)], 2)
    y = node.part(node.add("causal_conv1d", whole, *parameters), 2, kept, length)
    return node.through([(y, dy), (node.part(whole, 2, length, kept), dstate)])


register("causal_conv1d", Causal_conv1d_attributes, [2, 3], "Y")
register("causal_conv1d_backward", Causal_conv1d_attributes, [3, 4], "DX DWEIGHT DBIAS", "_backward")
register("causal_conv1d_update", Causal_conv1d_attributes, [3, 4], "Y NEXT_STATE", "_update")
no_gradient("causal_conv1d_backward", reason=SECOND_ORDER)
