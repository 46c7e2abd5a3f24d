"""Cross entropy of logits and labels. `linear_cross_entropy` shares its formulas."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from math import nan, prod
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from frontend.declaration.attributes import Integer, NodeAttributes, Real, Same
from frontend.declaration.backward import SECOND_ORDER, Backward, Gradients, gradient_of, no_gradient
from frontend.declaration.kinds import register
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t
from frontend.enums import PointwiseMode_t as Mode
from frontend.errors import FrontendError, bad_shape
from frontend.ir import Operation, Typing
from frontend.ir.layout import Dims
from frontend.ops.composite import Composite, Term
from frontend.ops.monoid import Monoid
from frontend.ops.reduction import Odds

Reduction = Literal["mean", "sum", "none"]


class Cross_entropy_attributes(NodeAttributes):
    """The defaults are PyTorch's: the mean over the labels that are not -100, with no smoothing."""

    reduction: Reduction = "mean"
    ignore_index: Annotated[Integer, Field(ge=-(2**63))] = -100
    label_smoothing: Annotated[Real, Field(ge=0, le=1)] = 0.0

    def set_reduction(self: Same, reduction: Reduction) -> Same:
        """Takes "mean", "sum", or "none" for one loss for each label."""
        return self._set(reduction=reduction)

    def set_ignore_index(self: Same, label: int) -> Same:
        """Sets the label whose rows have no loss and no gradient, and do not count in the mean."""
        return self._set(ignore_index=label)

    def set_label_smoothing(self: Same, share: float) -> Same:
        """Spreads this share of each target evenly over all the classes."""
        return self._set(label_smoothing=share)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        def formula(logits: Term, labels: Term) -> list[Term]:
            targets = Targets(self, logits.dims, labels)
            return [targets.reduced(targets.losses(targets.statistics(logits)))]

        return replace(Composite.of("cross_entropy", formula, inputs), rules=Typing(unrounded=(0,)), like=None)

    def _backward(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        def formula(dloss: Term, logits: Term, labels: Term) -> list[Term]:
            targets = Targets(self, logits.dims, labels)
            return [targets.gradient(logits, targets.statistics(logits), targets.weights(dloss))]

        return replace(Composite.of("cross_entropy_backward", formula, inputs), like=1)


class Statistics(NamedTuple):
    """What the loss and its gradient need of each row of logits."""

    peak: Term  # the greatest logit
    odds: Term  # the sum of exp(logit - peak)
    expected: Term  # the sum of logit * target


class Targets:
    """The formulas that need the labels."""

    def __init__(self, attributes: Cross_entropy_attributes, logits: Dims, labels: Term, is_flat: bool = False) -> None:
        """With `is_flat`, the formulas take the logits as a matrix: all their leading axes are merged."""
        column = (*logits[:-1], 1)
        if labels.dims not in (logits[:-1], column):
            raise bad_shape(f"the labels are {labels.dims}, but the logits {logits} need one for each row: {column}")
        if labels.value.dtype not in (DataType_t.INT32, DataType_t.INT64, DataType_t.NOT_SET):
            raise FrontendError(f"the labels are {labels.value.dtype.name}, but must be INT32 or INT64")
        if not 0 < logits[-1] < 2**31:
            raise bad_shape(f"the logits {logits} must have from 1 to 2**31 - 1 classes")
        self._attributes, self._classes, self._compute = attributes, logits[-1], labels.compute
        self._loss_dims = labels.dims if attributes.reduction == "none" else (1,)
        self._labels = labels.reshaped((prod(column), 1) if is_flat else column).computed_in(DataType_t.INT64)

    def part(self, start: int, size: int) -> Targets:
        """Those of a range of rows."""
        part = copy(self)
        part._labels = self._labels.part(start, size, 0)
        return part

    def statistics(self, logits: Term) -> Statistics:
        axes, smoothing = [len(logits.dims) - 1], self._attributes.label_smoothing
        peak = logits.reduce(Monoid.MAX, axes)
        odds, is_label = _exp(logits - peak), self._is_label(logits)
        if smoothing:
            even = logits.lift(smoothing) / self._classes
            return Statistics(peak, odds.sum(axes), (logits * (even + (1 - smoothing)).where(is_label, even)).sum(axes))
        return Statistics(peak, odds.sum(axes), logits.where(is_label).sum(axes))

    def losses(self, rows: Statistics) -> Term:
        """One for each row."""
        counts, is_class = self._tests(rows)
        return (rows.peak - rows.expected + rows.odds.map(Mode.LOG)).where(is_class, nan).where(counts)

    def reduced(self, losses: Term) -> Term:
        if self._attributes.reduction == "none":
            return losses.as_output(0).reshaped(self._loss_dims)
        total = losses.sum(range(len(losses.dims)))
        return (total / self._count() if self._attributes.reduction == "mean" else total).as_output(0).reshaped((1,))

    def weights(self, dloss: Term) -> Term:
        """The gradient of each row's loss. It is one number, unless the reduction is "none"."""
        if prod(dloss.dims) != 1 and dloss.dims != self._loss_dims:
            raise bad_shape(f"the loss is {self._loss_dims}, but its gradient is {dloss.dims}")
        weights = dloss.reshaped((1,) if prod(dloss.dims) == 1 else self._labels.dims)
        return weights / self._count().map(Mode.MAX, 1) if self._attributes.reduction == "mean" else weights

    def gradient(self, logits: Term, rows: Statistics, weights: Term | None) -> Term:
        (counts, is_class), smoothing = self._tests(rows), self._attributes.label_smoothing
        excess = _exp(logits - rows.peak) * rows.odds.map(Mode.RECIPROCAL).where(is_class, nan)
        if smoothing:
            excess = excess - logits.lift(smoothing) / self._classes
        excess = (excess - (1 - smoothing)).where(self._is_label(logits), excess)
        return (excess * weights if weights else excess).where(counts)

    def _is_label(self, logits: Term) -> Term:
        columns = logits.computed_in(DataType_t.INT32).counting(logits.dims[-1:])
        return columns.map(Mode.CMP_EQ, self._labels)

    def _tests(self, rows: Statistics) -> tuple[Term, Term]:
        """Whether each label counts, and whether it is a class. A kernel cannot raise, so a bad label gives NaN."""
        # Reading the labels through a reduction's result puts these tests in its kernel, and not in one of their own.
        labels = self._labels.where(rows.peak, self._labels)
        is_class = labels.map(Mode.CMP_GE, 0).map(Mode.LOGICAL_AND, labels.map(Mode.CMP_LT, self._classes))
        return labels.map(Mode.CMP_NEQ, self._attributes.ignore_index), is_class

    def _count(self) -> Term:
        counts = self._labels.map(Mode.CMP_NEQ, self._attributes.ignore_index).computed_in(self._compute)
        return counts.sum(range(len(counts.dims)))


def _exp(x: Term) -> Term:
    return x.apply(Odds(x.dims, Mode.EXP))[0]


@gradient_of("cross_entropy")
def _gradient(node: Backward, dloss: Tensor) -> Gradients:
    yield node.inputs[0], node.add("cross_entropy_backward", dloss, *node.inputs)


register("cross_entropy", Cross_entropy_attributes, [2], "LOSS")
register("cross_entropy_backward", Cross_entropy_attributes, [3], "DX", "_backward")
no_gradient("cross_entropy_backward", reason=SECOND_ORDER)
