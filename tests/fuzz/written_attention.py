"""Adds attention as a model writes it out, which a pass may turn into one node."""

import math

import torch

import frontend as fe
from frontend import DataType_t as Type
from tests.fuzz.bounds import EPSILON, TORCH_TYPES, Bound, largest
from tests.helpers import row_major


class Step:
    """A tensor that only the next step reads, with its exact values."""

    def __init__(self, case, tensor, values, dtype):
        self.case, self.tensor, self.dtype = case, tensor, dtype
        self.values = Bound.around(values).rounded(dtype).value

    @staticmethod
    def of(case, known):
        return Step(case, known.tensor, known.bound.value, known.dtype)

    def then(self, tensor, values, dtype=None):
        return Step(self.case, tensor.set_data_type(dtype or self.dtype), values, dtype or self.dtype)

    def reshaped(self, *dims):
        tensor = self.case.graph.reshape(self.tensor, fe.Reshape_attributes(dim=dims))
        return self.then(tensor, self.values.reshape(self.case.actual(dims)))

    def expanded(self, *dims):
        tensor = self.case.graph.broadcast(self.tensor, fe.Broadcast_attributes(dim=dims))
        return self.then(tensor, self.values.expand(self.case.actual(dims)))

    def transposed(self):
        order = [*range(self.values.ndim - 2), -1, -2]
        tensor = self.case.graph.transpose(self.tensor, fe.Transpose_attributes(permutation=order))
        return self.then(tensor, self.values.mT)


def attention(case):
    """Small integers and powers of two keep the scores exact, up to the roundings that their types ask for."""
    graph, side = case.graph, math.sqrt(case.elements)
    dtype = case.dtype if case.dtype in (Type.BFLOAT16, Type.FLOAT) else Type.HALF
    batch, (shared, group) = case.batch(1, 2), case.pick((1, 1), (2, 1), (1, 2), (2, 2))
    queries, keys, size = case.extent(side, 0.7), case.extent(2 * side, 0.7), case.pick(8, 16, 32, 64, case.size(72))
    heads = shared * group
    case.require(0 not in case.actual((batch, queries, keys)))
    full = (batch, heads, queries, keys)
    outer = case.pick(full[:2], (batch * heads,))

    def new(*shape):
        return Step.of(case, case.integers(shape, dtype, layout=[row_major]))

    def repeated():
        x = new(batch, shared, 1, keys, size).expanded(batch, shared, group, keys, size)
        return x.reshaped(*outer, keys, size)

    def some_type():
        return case.pick(dtype, dtype, Type.FLOAT)

    def flags():
        shape = case.broadcastable(full)
        return Step.of(case, case.input(case.numbers().random(case.actual(shape)) < 0.8, Type.BOOLEAN, shape))

    q, k, v = new(batch, heads, queries, size).reshaped(*outer, queries, size), repeated(), repeated()
    if case.chance(0.2):
        x = q.then(k.tensor @ q.transposed().tensor, k.values @ q.values.mT, some_type()).transposed()
    else:
        x = q.then(q.tensor @ k.transposed().tensor, q.values @ k.values.mT, some_type())
    x, divisor = x.reshaped(*full), 2.0 ** size.bit_length()
    x = x.then(x.tensor / divisor if case.chance(0.5) else x.tensor * (1 / divisor), x.values / divisor, some_type())
    if case.chance(0.4):
        bias = new(*case.broadcastable(full))
        x = x.then(x.tensor + bias.tensor, x.values + bias.values, some_type())
    if case.chance(0.4):
        seen, hidden = flags(), case.pick(-math.inf, torch.finfo(TORCH_TYPES[dtype]).min)
        x = x.then(graph.binary_select(x.tensor, hidden, seen.tensor), x.values.where(seen.values != 0, hidden))

    weights = x.values.softmax(-1)  # From here on the values are not rounded, and the bound allows for that.
    x = x.then(graph.softmax(x.tensor, fe.Softmax_attributes()), weights, some_type())
    if case.chance(0.3):
        kept = flags()
        weights = weights * kept.values * 2
        x = x.then((x.tensor * kept.tensor).set_data_type(x.dtype) * 2.0, weights)
    x = x.then(graph.identity(x.tensor), weights, dtype).reshaped(*outer, queries, keys)
    weights = weights.reshape(x.values.shape)

    own = torch.finfo(TORCH_TYPES[dtype])
    relative = EPSILON[Type.FLOAT] * (4 * case.actual(keys) + 64) + own.eps + 2**-9 * case.allows_tf32
    error = (relative * weights.nan_to_num() + 4 * own.eps * own.smallest_normal) @ v.values.abs()
    assert largest(error) < 0.1
    arithmetic = Type.DOUBLE if case.compute is Type.DOUBLE else Type.FLOAT
    case.result(x.tensor @ v.tensor, Bound.around(weights @ v.values, error), arithmetic, case.pick(dtype, dtype, None))
