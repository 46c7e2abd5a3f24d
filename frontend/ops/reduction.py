"""Reductions, and the small formulas made of them: genstats and softmax."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Self

from frontend.declaration.attributes import Axes, Flag, Integer, NodeAttributes, checked_axis, distinct_axes
from frontend.declaration.backward import Backward, Gradients, gradient_of
from frontend.declaration.kinds import register
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import PointwiseMode_t as Mode
from frontend.enums import ReductionMode_t
from frontend.errors import bad_shape, not_set
from frontend.ir import Operation
from frontend.ir.layout import Dims

from .composite import Composite, Term
from .functions import QUICK_EXP
from .monoid import Monoid
from .pointwise import Pointwise

_FORMULAS: dict[ReductionMode_t, Callable[[Term, Dims], Term]] = {
    ReductionMode_t.ADD: Term.sum,
    ReductionMode_t.MUL: lambda x, axes: x.reduce(Monoid.PRODUCT, axes),
    ReductionMode_t.MIN: lambda x, axes: x.reduce(Monoid.MIN, axes),
    ReductionMode_t.MAX: lambda x, axes: x.reduce(Monoid.MAX, axes),
    ReductionMode_t.AMAX: lambda x, axes: x.map(Mode.ABS).reduce(Monoid.MAX if x.count(axes) else Monoid.SUM, axes),
    ReductionMode_t.AVG: lambda x, axes: x.sum(axes) / x.count(axes),
    ReductionMode_t.NORM1: lambda x, axes: x.map(Mode.ABS).sum(axes),
    ReductionMode_t.NORM2: lambda x, axes: (x * x).sum(axes).map(Mode.SQRT),
    ReductionMode_t.MUL_NO_ZEROS: lambda x, axes: x.map(Mode.BINARY_SELECT, 1, x).reduce(Monoid.PRODUCT, axes),
}


class Reduction_attributes(NodeAttributes):
    """The reduced axes stay, with size 1. Name them with `set_axes`, or give the output its dimensions."""

    mode: ReductionMode_t = ReductionMode_t.NOT_SET
    axes: Axes | None = None
    is_deterministic: Flag = True

    def set_mode(self, mode: ReductionMode_t) -> Self:
        """Sets how the elements are combined."""
        return self._set(mode=mode)

    def set_axes(self, axes: Sequence[int]) -> Self:
        """Sets the axes to reduce. A negative one counts from the last."""
        return self._set(axes=axes)

    def set_is_deterministic(self, is_deterministic: bool) -> Self:
        """Every reduction is deterministic, whatever is set here."""
        return self._set(is_deterministic=is_deterministic)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        if self.mode is ReductionMode_t.NOT_SET:
            raise not_set("there is no mode; call set_mode")
        axes, formula = self._axes(inputs[0], output), _FORMULAS[self.mode]
        op = Composite.of(f"reduce_{self.mode.name.lower()}", lambda x: [formula(x, axes)], inputs)
        return replace(op, is_floating=self.mode in (ReductionMode_t.AVG, ReductionMode_t.NORM2))

    def _follow(self, before: Sequence[Dims], declared: Dims, inputs: Sequence[Dims]) -> Dims:
        if self.axes is not None:
            return ()
        axes = list(zip(before[0], declared, inputs[0], strict=True))
        if grown := [axis for axis, (old, _, new) in enumerate(axes) if old == 1 and new != 1]:
            raise not_set(
                f"axis {grown[0]} was declared with size 1, so set_dim does not tell whether it is reduced; "
                "call set_axes, or override the result"
            )
        return tuple(new if old == result else 1 for old, result, new in axes)

    def _axes(self, x: Dims, output: Dims | None) -> Dims:
        if self.axes is not None:
            return distinct_axes(self.axes, x)
        if output is None:
            raise not_set("there are no axes; call set_axes, or set_dim on the output")
        if len(output) != len(x) or any(size not in (1, dim) for size, dim in zip(output, x, strict=True)):
            raise bad_shape(f"{x} cannot be reduced to {output}: each size must stay, or become 1")
        return tuple(axis for axis, size in enumerate(output) if size == 1)


class Genstats_attributes(NodeAttributes):
    """Sums each channel, and its squares, over all other axes."""

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        axes = all_but_channels(inputs[0])
        return Composite.of("genstats", lambda x: [x.sum(axes), (x * x).sum(axes)], inputs)


class Softmax_attributes(NodeAttributes):
    """The axis defaults to the last."""

    axis: Integer = -1

    def set_axis(self, axis: int) -> Self:
        """Sets the axis along which the probabilities sum to 1."""
        return self._set(axis=axis)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        return Composite.of("softmax", self._softmax, inputs)

    def _logarithm(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        return Composite.of("log_softmax", self._log_softmax, inputs)

    def _softmax(self, x: Term) -> list[Term]:
        axes = [checked_axis(self.axis, x.dims)]
        (odds,) = (x - x.reduce(Monoid.MAX, axes)).apply(Odds(x.dims, Mode.EXP))
        return [odds * odds.sum(axes).map(Mode.RECIPROCAL)]

    def _log_softmax(self, x: Term) -> list[Term]:
        axes = [checked_axis(self.axis, x.dims)]
        shifted = x - x.reduce(Monoid.MAX, axes)
        (odds,) = shifted.apply(Odds(x.dims, Mode.EXP))
        return [shifted - odds.sum(axes).map(Mode.LOG)]


class Odds(Pointwise):
    """The faster exponential that softmax uses."""

    function = QUICK_EXP


def all_but_channels(x: Dims) -> Dims:
    if len(x) < 2:
        raise bad_shape(f"the input is {x}, but must have a batch and channels")
    return (0, *range(2, len(x)))


@gradient_of("reduction")
def _reduction_gradient(node: Backward, dy: Tensor) -> Gradients:
    (x,), modes = node.inputs, ReductionMode_t
    axes = node.attributes._axes(x.shape, dy.shape)

    def again(mode: ReductionMode_t, of: Tensor = x) -> Tensor:
        """A reduction that is not rounded, as the node's own result may be."""
        return (
            node.add("reduction", of, mode=mode, axes=axes)
            if axes
            else node.add("reduction", of, mode=mode).set_dim(dy.shape)
        )

    match mode := node.attributes.mode:
        case modes.ADD:
            yield x, dy
        case modes.AVG:
            yield x, dy / prod(x.shape[axis] for axis in axes)
        case modes.MIN | modes.MAX | modes.AMAX:  # equal elements share the gradient
            is_chosen = node.map(Mode.CMP_EQ, abs(x) if mode is modes.AMAX else x, again(mode))
            dx = dy / again(modes.ADD, is_chosen) * is_chosen
            yield x, dx * node.map(Mode.SIGN, x) if mode is modes.AMAX else dx
        case modes.NORM1:
            yield x, dy * node.map(Mode.SIGN, x)
        case modes.NORM2:
            norm = again(mode)
            yield x, x * node.where(norm != 0, dy / norm)
        case modes.MUL_NO_ZEROS:
            yield x, node.where(x != 0, dy * again(mode) / x)
        case modes.MUL:  # the product of the other elements
            others = again(modes.MUL_NO_ZEROS) / node.where(x != 0, x, 1.0)
            yield x, node.where(again(modes.ADD, x == 0) - (x == 0) == 0, dy * others)


@gradient_of("genstats")
def _genstats_gradient(node: Backward, dsum: Tensor | None, dsquares: Tensor | None) -> Gradients:
    (x,) = node.inputs
    if dsum is not None:
        yield x, dsum
    if dsquares is not None:
        yield x, x * dsquares * 2


@gradient_of("softmax")
def _softmax_gradient(node: Backward, dy: Tensor) -> Gradients:
    (y,) = node.outputs
    yield node.inputs[0], y * (dy - (dy * y).sum(node.attributes.axis, keepdims=True))


@gradient_of("log_softmax")
def _log_softmax_gradient(node: Backward, dy: Tensor) -> Gradients:
    yield node.inputs[0], dy - node.map(Mode.EXP, node.outputs[0]) * dy.sum(node.attributes.axis, keepdims=True)


register("reduction", Reduction_attributes, [1], "Y", follow=Reduction_attributes._follow)
register("genstats", Genstats_attributes, [1], "SUM SQ_SUM")
register("softmax", Softmax_attributes, [1], "Y")
register("log_softmax", Softmax_attributes, [1], "Y", "_logarithm")
