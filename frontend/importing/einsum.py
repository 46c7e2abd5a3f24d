"""Einsum, as one batched matmul for each operand after the first."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

from frontend.declaration.attributes import broadcast_dims
from frontend.enums import ReductionMode_t as Mode
from frontend.errors import FrontendError, bad_shape

from .indexing import indexed
from .layers import matmul
from .model_tensor import ModelTensor
from .operators import operator
from .statistics import reduced

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"


class _Labelled(NamedTuple):
    tensor: ModelTensor
    labels: list[str]  # a letter for each axis; an ellipsis's axes have numbers, which count from its end

    def size(self, label: str) -> int:
        return self.tensor.shape[self.labels.index(label)]

    def grouped(self, *groups: Sequence[str]) -> ModelTensor:
        """The tensor with one axis for each group of labels."""
        ordered = self.tensor.transposed(self.labels.index(label) for group in groups for label in group)
        return ordered.reshaped(prod(map(self.size, group)) for group in groups)

    def keeping(self, needed: Collection[str]) -> "_Labelled":
        """Sums along the other axes."""
        kept = [label for label in self.labels if label in needed]
        gone = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Labelled(reduced(self.tensor, Mode.ADD, gone).reshaped(map(self.size, kept)), kept)


@operator("Einsum")
def einsum(*inputs: ModelTensor, equation: str) -> ModelTensor:
    terms, arrow, result = (equation := equation.replace(" ", "")).partition("->")
    if not re.fullmatch(rf"{_TERM}(,{_TERM})*(->{_TERM})?", equation) or terms.count(",") + 1 != len(inputs):
        raise FrontendError(f"{equation!r} is no equation for {len(inputs)} operand(s)")
    operands = [_Labelled(x, _labels(term, x.rank)) for x, term in zip(inputs, terms.split(","), strict=True)]
    counts = Counter(label for operand in operands for label in operand.labels)
    result = (
        result if arrow else "..." + "".join(sorted(each for each in counts if each.isalpha() and counts[each] == 1))
    )
    wanted = _labels(result, len(result.replace("...", "")) + sum(map(str.isdigit, counts)) * ("..." in result))
    if len(set(wanted)) < len(wanted) or not counts.keys() >= set(wanted):
        raise FrontendError(f"the result of {equation!r} repeats a letter, or has one that no operand has")

    total, *rest = map(_diagonal, operands)
    while rest:
        other, *rest = rest
        total = _product(total, other, {*wanted, *(label for later in rest for label in later.labels)})
    return total.keeping(wanted).grouped(*([label] for label in wanted))


def _labels(term: str, rank: int) -> list[str]:
    before, dots, after = term.partition("...")
    if (others := rank - len(before + after)) < 0 or (others and not dots):
        raise bad_shape(f"{term!r} does not fit an operand of rank {rank}")
    return [*before, *map(str, range(others, 0, -1)), *after]


def _diagonal(operand: _Labelled) -> _Labelled:
    """Takes the diagonal of the axes that share a label."""
    x, labels = operand
    if not (label := next((each for each in labels if labels.count(each) > 1), None)):
        return operand
    same, others = ([n for n, each in enumerate(labels) if (each == label) is is_same] for is_same in (True, False))
    if any(x.shape[axis] != operand.size(label) for axis in same):
        raise bad_shape(f"the axes {same} of {x.shape} share the letter {label}, but not their size")
    x = x.transposed([*same, *others])
    y = indexed(x, [x.scope.arange(x.shape[0])] * len(same)) if x.size else x.reshaped(x.shape[len(same) - 1 :])
    return _diagonal(_Labelled(y, [label, *(labels[axis] for axis in others)]))


def _product(a: _Labelled, b: _Labelled, needed: set[str]) -> _Labelled:
    """An axis of size 1 broadcasts, so its operand goes on without that label."""
    shared = [label for label in a.labels if label in b.labels]
    sizes = {label: broadcast_dims((a.size(label),), (b.size(label),))[0] for label in shared}
    a, b = (x.keeping([n for n in x.labels if sizes.get(n, x.size(n)) == x.size(n)]) for x in (a, b))
    a, b = a.keeping({*needed, *b.labels}), b.keeping({*needed, *a.labels})
    batch, summed = ([n for n in a.labels if n in b.labels and (n in needed) is is_kept] for is_kept in (True, False))
    rows, columns = [n for n in a.labels if n not in b.labels], [n for n in b.labels if n not in a.labels]
    stack = [[label] for label in batch]
    y = matmul(a.grouped(*stack, rows, summed), b.grouped(*stack, summed, columns))
    shape = (*map(a.size, batch + rows), *map(b.size, columns))
    return _Labelled(y if y.shape == shape else y.stored().reshaped(shape), batch + rows + columns)
