"""Random numbers from Philox4x32-10 (Salmon and others, "Parallel Random Numbers: As Easy as 1, 2, 3").

The key is the seed. Element i, in row-major order, takes word i % 4 of the block whose counter is (i // 4, offset).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from frontend.declaration.attributes import Integer, NodeAttributes, Offsets, Real, Shape
from frontend.declaration.backward import zero_gradient
from frontend.declaration.kinds import register
from frontend.enums import DataType_t, PointwiseMode_t, RngDistribution_t
from frontend.errors import FrontendError, bad_shape, not_set
from frontend.ir import Operation, Value
from frontend.ir.dtypes import Array
from frontend.ir.layout import Dims, ceil_div

from .composite import Composite, Term

_LOW = 0xFFFFFFFF


class Rng_attributes(NodeAttributes):
    """Random numbers from Philox4x32-10, the same on every back end."""

    distribution: RngDistribution_t = RngDistribution_t.NOT_SET
    dim: Shape | None = None
    stride: Offsets | None = None
    seed: Annotated[Integer, Field(ge=-(2**63))] | None = None
    bernoulli_probability: Annotated[Real, Field(ge=0, le=1)] | None = None

    def set_distribution(self, distribution: RngDistribution_t) -> Self:
        """Chooses uniform, normal or Bernoulli numbers."""
        return self._set(distribution=distribution)

    def set_dim(self, dim: Sequence[int]) -> Self:
        """Sets the result's dimensions."""
        return self._set(dim=dim)

    def set_stride(self, stride: Sequence[int]) -> Self:
        """Sets the result's strides, in elements. They do not change its numbers."""
        return self._set(stride=stride)

    def set_seed(self, seed: int) -> Self:
        """Sets the seed to use when `rng` is given none. The numbers are then a constant."""
        return self._set(seed=seed)

    def set_bernoulli_probability(self, probability: float) -> Self:
        """Sets the probability of a 1."""
        return self._set(bernoulli_probability=probability)

    def _operation(self, inputs: Sequence[Dims], output: Dims | None) -> Operation:
        dims, probability = self.dim or output, self.bernoulli_probability
        if self.distribution is RngDistribution_t.NOT_SET:
            raise not_set("there is no distribution; call set_distribution")
        if dims is None:
            raise not_set("there are no dimensions; call set_dim on the attributes or on the output")
        if probability is None and self.distribution is RngDistribution_t.BERNOULLI:
            raise not_set("there is no probability; call set_bernoulli_probability")

        def formula(seed: Term, offset: Term) -> list[Term]:
            # A fused kernel broadcasts its operands, so they may not have more axes than the result.
            seed, offset = (x.reshaped((prod(x.dims),)) if len(x.dims) > len(dims) else x for x in (seed, offset))
            numbers = random_numbers(seed, offset, dims, is_normal=self.distribution is RngDistribution_t.NORMAL)
            is_bernoulli = self.distribution is RngDistribution_t.BERNOULLI
            return [numbers.map(PointwiseMode_t.CMP_LT, probability or 0) if is_bernoulli else numbers]

        return replace(Composite.of("rng", formula, inputs), like=None)


def check_seed(seed: Term, offset: Term) -> None:
    if prod(seed.dims + offset.dims) != 1:
        raise bad_shape(f"the seed is {seed.dims} and the offset {offset.dims}, but each must be one number")
    if not {seed.value.dtype, offset.value.dtype} <= {DataType_t.INT32, DataType_t.INT64, DataType_t.NOT_SET}:
        raise FrontendError("the seed and the offset must be INT32 or INT64")


def random_numbers(seed: Term, offset: Term, dims: Dims, is_normal: bool = False) -> Term:
    check_seed(seed, offset)
    return seed.computed_in(DataType_t.FLOAT).apply(Random(dims, is_normal), offset)[0]


@dataclass(frozen=True)
class Random(Operation):
    """Random numbers from a seed and an offset. A uniform is a word's top 24 bits; normals come by Box-Muller."""

    is_normal: bool

    label = "random"

    def output_order(self, inputs: Sequence[Value]) -> Dims | None:
        return None

    def operands(self, inputs: Sequence[Array], arithmetic: DataType_t) -> Sequence[Array]:
        return inputs

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        (seed, offset), count = (int(array.item()) % 2**64 for array in inputs), prod(self.dims)
        words = philox(seed, np.arange(ceil_div(count, 4), dtype=np.uint64), offset)
        numbers = (words >> 8).astype(np.float64) / 2**24
        if self.is_normal:
            radius, angle = np.sqrt(-2 * np.log1p(-numbers[:, ::2])), 2 * np.pi * numbers[:, 1::2]
            numbers = np.stack([radius * np.cos(angle), radius * np.sin(angle)], -1)
        return [numbers.ravel()[:count].reshape(self.dims).astype(np.float32)]


def philox(key: int, counters: Array, upper_counter: int, rounds: int = 10) -> Array:
    """Four 32-bit words for each counter."""
    a, b = counters & _LOW, counters >> 32
    c, d = (np.full_like(counters, word) for word in (upper_counter & _LOW, upper_counter >> 32))
    for step in range(rounds):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        low_key, high_key = (key + step * 0x9E3779B9) & _LOW, ((key >> 32) + step * 0xBB67AE85) & _LOW
        a, b, c, d = second >> 32 ^ b ^ low_key, second & _LOW, first >> 32 ^ d ^ high_key, first & _LOW
    return np.stack([a, b, c, d], -1)


register("rng", Rng_attributes, [2], "Y")
zero_gradient("rng")
