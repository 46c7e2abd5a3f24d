"""Adds products of one vector or matrix to a case, with the work that their kernel can take in."""

import torch

import frontend as fe
from frontend.ir.sizes import is_fixed
from tests.fuzz import elementwise, indexing, language, norms
from tests.fuzz.bounds import TORCH_TYPES, Bound, monotone
from tests.fuzz.moving import moved
from tests.fuzz.products import multiplied
from tests.helpers import column_major, row_major

HEADS_FIRST = (0, 2, 1, 3)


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


def part(case, whole, slices):
    whole.is_read, bound = True, Bound(whole.bound.value[slices], whole.bound.error[slices])
    return case.add_result(whole.tensor[slices].set_data_type(whole.dtype), whole.dtype, bound)


def vector_products(case):
    """A vector or a few, perhaps normalized, times some matrices. One node may join the last two results."""
    k = case.pick(32, 33, 40, 72, 257) * 16 // TORCH_TYPES[case.dtype].itemsize
    shape, is_column = (*case.pick((), (1,)), 1, k), case.chance(0.2)
    few_rows = (*case.pick((case.extent(32),), (case.batch(2, 3), case.pick(1, 3))), 2 * k)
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
        results = [part(case, results[-1], (..., columns)) for columns in (slice(16), slice(16, 32))]
    if len(pair := results[-2:]) == 2 and pair[0].shape == pair[1].shape:
        difference(case, *pair)


def partners(case):
    """Many rows times a few matrices, mostly equal. A product may have an epilogue, which may read an earlier one."""
    rows, k, n = case.extent(150, 0.7), 8 * case.size(16), case.pick(8 * case.size(20), case.size(100))
    x, layout, results = case.integers((rows, k), case.dtype), case.pick(row_major, column_major), []
    for _ in range(case.pick(2, 2, 3, 4)):
        w = case.integers((k, case.pick(n, n, n, 8 * case.size(30))), case.dtype, layout=[layout])
        multiplied(case, x.tensor @ w.tensor, torch.matmul, x, w)
        shape = case.results[-1].shape
        if case.chance(0.6):
            alike = (each for each in results if each.shape == shape)
            other = case.pick(*alike, case.integers(case.broadcastable(shape)))
            difference(case, case.results[-1], other)
        results.append(case.results[-1])


def projections(case):
    """One step of a decoder, or a prompt: tokens times matrices, split into heads, perhaps turned, perhaps cached."""
    few = (1, 1), (1, 1), (case.batch(2, 9, 32), 1), (case.pick(1, 2), case.extent(8))
    tokens, k = case.pick(*few), case.pick(512, 584)
    if case.chance(0.4):
        tokens, k = (
            case.pick((case.batch(9, 40), case.pick(1, 3)), (case.pick(1, 2), case.extent(70))),
            case.pick(32, 72),
        )
    x, size = case.integers((*tokens, k), case.dtype), case.pick(2, 6, 16, 32)
    for _ in range(case.pick(1, 2, 3)):
        shape = (*tokens, heads := case.pick(1, 2, 3), size)
        w = case.integers((k, heads * size), layout=[column_major])
        multiplied(case, x.tensor @ w.tensor, torch.matmul, x, w)
        if case.chance(0.3):
            difference(case, case.results[-1], case.integers(case.broadcastable(case.results[-1].shape)))
        view(case, case.graph.reshape, fe.Reshape_attributes(dim=shape), torch.reshape, case.actual(shape))
        if case.chance(0.7):
            view(
                case, case.graph.transpose, fe.Transpose_attributes(permutation=HEADS_FIRST), torch.permute, HEADS_FIRST
            )
        case.pick(language.rope, language.rope, two_parts, lambda case: None)(case)
        if case.chance(0.6):
            indexing.stored_in_a_cache(case)


def view(case, declare, attributes, function, argument):
    x = case.results[-1]
    x.is_read = True
    moved(case, declare(x.tensor, attributes), lambda x: function(x, argument), x)


def two_parts(case):
    """Work on two slices of the newest result along one axis: its halves, or every other element."""
    whole = case.results[-1]
    axis = case.pick(3, 3, *(axis for axis, size in enumerate(whole.shape) if is_fixed(size) and size > 1))
    half = whole.shape[axis] // 2
    cuts = case.pick((slice(half), slice(half, 2 * half)), (slice(1, 2 * half, 2), slice(0, 2 * half, 2)))
    difference(case, *(part(case, whole, (*[slice(None)] * axis, cut)) for cut in cuts))
