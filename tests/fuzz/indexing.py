"""Adds indexing by several tensors, scatters, cumulative sums, sorting and argmax to a case."""

import math

import numpy as np
import torch

import frontend as fe
from frontend import DataType_t as Type
from frontend.ir.layout import resized
from frontend.ir.sizes import minimum
from tests.fuzz.bounds import EPSILON, Bound, monotone, summed
from tests.fuzz.moving import moved


def selection(case, x, is_by_elements, axes, slots=None):
    """New index tensors, the declared shape of what they select, and each selected element's row-major place in x.

    An index out of range selects the place just past the end.
    """
    sizes, others = x.bound.value.shape, [size for axis, size in enumerate(x.shape) if axis not in axes]
    count = case.extent(2 * case.elements / case.typical(*others)) if slots is None else slots[0]
    if is_by_elements:
        shapes = [shape := resized(x.shape, axes[0], count)]
    else:
        shapes = [slots := slots or (count, *case.pick([], [], [2])), *(case.broadcastable(slots) for _ in axes[1:])]
        first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        shape = (*others[:first], *slots, *others[first:])
    places, indices, positions = np.arange(math.prod(sizes)).reshape(sizes), [], [slice(None)] * len(sizes)
    places = np.pad(places, [(0, int(axis in axes)) for axis in range(len(sizes))], constant_values=places.size)
    for axis, own in zip(axes, shapes, strict=True):
        size = sizes[axis]
        given = case.numbers().integers(-size - 1, size + 1, case.actual(own))
        indices.append(case.input(given, case.pick(Type.INT32, Type.INT64), own).tensor)
        positions[axis] = np.where((given >= -size) & (given < size), given % max(size, 1), size)
    chosen = np.take_along_axis(places, positions[axes[0]], axes[0]) if is_by_elements else places[tuple(positions)]
    return indices, shape, torch.from_numpy(np.ascontiguousarray(chosen))


def indexed(case):
    kind = case.pick("gather_elements", "index", "scatter", "scatter_elements", "index_put")
    is_gather, has_axes = kind in ("gather_elements", "index"), kind.startswith("index")
    x = case.operand(fits=lambda known: len(known.shape) < 7, exact=not is_gather)
    axes = sorted(case.rng.sample(range(len(x.shape)), case.rng.randint(1, min(3, len(x.shape))) if has_axes else 1))
    indices, shape, places = selection(case, x, kind.endswith("elements"), axes)
    declare, indices = getattr(case.graph, kind), indices if has_axes else indices[0]

    def flat(x):
        return torch.cat([x.flatten(), x.new_zeros(1)])

    if is_gather:
        attributes = fe.Index_attributes(axes=axes) if has_axes else fe.Gather_attributes(axis=axes[0])
        return moved(case, declare(x.tensor, indices, attributes), lambda x: flat(x)[places], x)

    accumulates, updates = case.chance(0.5), case.shaped(case.broadcastable(shape), exact=True)
    attributes = fe.Index_put_attributes(axes=axes) if has_axes else fe.Scatter_attributes(axis=axes[0])
    y = declare(x.tensor, indices, updates.tensor, attributes.set_accumulate(accumulates))
    arithmetic = case.arithmetic(x, is_chosen=False)
    new = updates.bound.rounded(arithmetic).value.expand(places.shape).flatten()
    operands, targets = torch.cat([flat(x.bound.value), new]), places.flatten()
    count = len(operands) - len(new)
    if accumulates:
        bound = summed(
            lambda both: both[:count].index_add(0, targets, both[count:]),
            Bound.around(operands),
            epsilon=EPSILON[arithmetic],
        )
        if arithmetic is fe.DataType_t.INT32:  # infinite updates become its extremes, whose sums wrap around
            bound = Bound((bound.value + 2**31) % 2**32 - 2**31, bound.error)
    else:
        bound = Bound.around(operands[last_writers(count, targets)])
    bound = Bound(*(part[:-1].reshape(x.bound.value.shape) for part in (bound.value, bound.error)))
    case.result(y, bound, arithmetic, x.dtype)


def stored_in_a_cache(case):
    """A scatter of the newest result, whose kernel can then store it in its place."""
    updates = case.operand(fits=lambda known: len(known.shape) < 6)
    kind, shape = case.pick("scatter", "scatter", "scatter_elements", "index_put"), updates.shape
    axis = min(case.rng.choices(range(len(shape)), k=2), key=lambda axis: case.typical(shape[axis]))
    sizes = [case.size(8) for _ in range(1 + (kind == "index_put"))]
    x, axes = case.integers((*shape[:axis], *sizes, *shape[axis + 1 :])), list(range(axis, axis + len(sizes)))
    indices, _, places = selection(case, x, kind == "scatter_elements", axes, (shape[axis],))
    if kind == "index_put":
        y = case.graph.index_put(x.tensor, indices, updates.tensor, fe.Index_put_attributes(axes=axes))
    else:
        y = getattr(case.graph, kind)(x.tensor, indices[0], updates.tensor, fe.Scatter_attributes(axis=axis))
    arithmetic = case.arithmetic(x, is_chosen=False)

    def written(old, new):
        winners = last_writers(old.numel() + 1, places.flatten())[:-1]
        return torch.cat([old.flatten(), old.new_zeros(1), new.flatten()])[winners].reshape(old.shape)

    bound = monotone(written, x.bound, updates.bound.rounded(arithmetic))
    case.result(y, bound, arithmetic, x.dtype)


def last_writers(count, targets):
    """For each of so many old elements, the place of its new value among them and the updates. The last update wins."""
    return torch.arange(count).scatter_reduce(0, targets, count + torch.arange(len(targets)), "amax")


def cumsum(case):
    x = case.operand()
    axis, is_reverse, is_exclusive = case.rng.randrange(len(x.shape)), case.chance(0.3), case.chance(0.3)

    def forward(x):
        x = x.flip(axis) if is_reverse else x
        shifted = torch.cat([x.new_zeros(resized(x.shape, axis, 1)), x], axis).narrow(axis, 0, x.shape[axis])
        sums = (shifted if is_exclusive else x).cumsum(axis)
        return sums.flip(axis) if is_reverse else sums

    arithmetic, epsilon, bound = case.computing(x)
    y = case.graph.cumsum(x.tensor, fe.Cumsum_attributes(axis=axis, reverse=is_reverse, exclusive=is_exclusive))
    case.result(y, summed(forward, bound, epsilon=epsilon), arithmetic)


def ranking(case):
    kind, x = case.pick("sort", "topk", "argmax", "argmin"), case.operand(exact=True)
    axis, is_descending = case.rng.randrange(len(x.shape)), case.chance(0.5)
    if kind.startswith("arg"):
        tensor = getattr(case.graph, kind)(x.tensor, fe.Argmax_attributes(axis=axis))
        order = getattr(torch, kind)(x.bound.value, axis, keepdim=True)
    else:
        k = x.shape[axis] if kind == "sort" else minimum(case.size(case.typical(x.shape[axis])), x.shape[axis])
        sorting = fe.Sort_attributes(axis=axis, descending=is_descending)
        attributes = sorting if kind == "sort" else fe.Topk_attributes(k=k, axis=axis, largest=is_descending)
        values, tensor = getattr(case.graph, kind)(x.tensor, attributes)
        order = x.bound.value.argsort(dim=axis, descending=is_descending, stable=True).narrow(axis, 0, case.actual(k))
        moved(case, values, lambda x: x.gather(axis, order), x)
    case.result(tensor, Bound.around(order), Type.INT32, case.pick(Type.INT32, Type.INT64))
