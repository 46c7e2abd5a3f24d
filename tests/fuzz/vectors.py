"""Adds matrix-vector products to a case, with the work that their kernel can take in."""

import torch

import frontend as fe
from tests.fuzz import elementwise, norms
from tests.fuzz.bounds import TORCH_TYPES, Bound, monotone
from tests.fuzz.products import multiplied
from tests.helpers import column_major, row_major


def below_the_greatest(case):
    x = case.operand()
    axes, (arithmetic, _, bound) = list(range(len(x.shape))), case.computing(x)
    case.require(bound.value.numel())
    tensor = case.graph.reduction(x.tensor, fe.Reduction_attributes(mode=fe.ReductionMode_t.MAX, axes=axes))
    difference(case, x, case.result(tensor, monotone(lambda x: x.amax(axes, keepdim=True), bound), arithmetic))


def difference(case, first, second):
    arithmetic, _, *bounds = case.computing(first, second)
    first.is_read = second.is_read = True
    case.result(first.tensor - second.tensor, monotone(torch.sub, *bounds), arithmetic)


def halves(case, whole):
    whole.is_read, rows = True, [slice(None)] * (len(whole.shape) - 1)
    for columns in (slice(16), slice(16, 32)):
        half = case.graph.slice(whole.tensor, fe.Slice_attributes().set_slices([*rows, columns]))
        bound = Bound(whole.bound.value[..., columns], whole.bound.error[..., columns])
        yield case.add_result(half.set_data_type(whole.dtype), whole.dtype, bound)


def vector_products(case):
    """A vector or a few, perhaps normalized, times some matrices. One node may join the last two results."""
    k = case.pick(32, 33, 40, 72, 257) * 16 // TORCH_TYPES[case.dtype].itemsize
    shape, is_column = (*case.pick((), (1,)), 1, k), case.chance(0.2)
    few_rows = (*case.pick((case.extent(16),), (case.batch(2, 3), case.pick(1, 3))), 2 * k)
    shape, k = (few_rows, 2 * k) if case.chance(0.3) and not is_column else (shape, k)
    shape = (*shape[:-2], k, 1) if is_column else shape
    x = case.integers(shape, case.dtype)
    case.results.append(x)  # so that the next node is likely to take it
    for _ in range(case.pick(0, 1, 1, 2)):
        case.pick(elementwise.pointwise, norms.softmax, norms.norm, below_the_greatest)(case)
    case.results.remove(x)
    x, n, results = case.shaped(shape), case.pick(32, case.extent(24, 0.3), case.extent(24, 0.3)), []
    for _ in range(case.pick(1, 2, 2, 3)):
        n = case.pick(n, n, n, case.size(24))
        w = case.integers((n, k), layout=[row_major]) if is_column else case.integers((k, n), layout=[column_major])
        a, b = (w, x) if is_column else (x, w)
        multiplied(case, a.tensor @ b.tensor, torch.matmul, a, b)
        results.append(case.results[-1])
    if n == 32 and not is_column and case.chance(0.7):
        results = list(halves(case, results[-1]))
    if len(pair := results[-2:]) == 2 and pair[0].shape == pair[1].shape:
        difference(case, *pair)
