"""Which weights attention's dropout keeps. The numbers are laid out for tensor cores, so they are not those of `rng`.

One block of Philox4x32-7 serves 4 queries by 4 keys: the positions 2n, 2n + 1, 2n + 8 and 2n + 9 of an aligned 16.
An MMA gives those to one pair of threads, whether its rows are the queries or the keys. A weight's uniform number
starts with the low 7 bits of its byte, and goes on with the XOR of the block's words. That shared tail makes the
probability exact, not a multiple of 1/128.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from frontend.enums import DataType_t
from frontend.ir import Operation, Value
from frontend.ir.dtypes import Array
from frontend.ir.layout import Dims, ceil_div
from frontend.ops.rng import philox

ROUNDS = 7  # the fewest that Philox's authors found to pass BigCrush


@dataclass(frozen=True)
class DropoutMask(Operation):
    """True for the weights that are kept, from a seed and an offset."""

    probability: float

    label = "dropout_mask"

    @property
    def threshold(self) -> int:
        """The least 39-bit number that keeps a weight."""
        return int(self.probability * 2**39)

    def fixed_type(self, output: int) -> DataType_t | None:
        return DataType_t.BOOLEAN

    def output_order(self, inputs: Sequence[Value]) -> Dims | None:
        return None

    def operands(self, inputs: Sequence[Array], arithmetic: DataType_t) -> Sequence[Array]:
        return inputs

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        (seed, offset), (*outer, queries, keys) = (int(array.item()) % 2**64 for array in inputs), self.dims
        tiles = (prod(outer), ceil_div(queries, 16), 4, ceil_div(keys, 16), 4)
        words = philox(seed, np.arange(prod(tiles), dtype=np.uint64), offset, ROUNDS)
        tails = np.bitwise_xor.reduce(words, 1, keepdims=True)
        least = (self.threshold >> 32) + (tails < self.threshold % 2**32)
        kept = words.astype("<u4").view(np.uint8) & 127 >= least
        # A position is (tile, 8 or not, n, odd or not). A block's word is the query's two bits, and its byte the key's.
        by_position = kept.reshape(*tiles, 2, 2, 2, 2).transpose(0, 1, 5, 2, 6, 3, 7, 4, 8)
        return [by_position.reshape(*outer, 16 * tiles[1], 16 * tiles[3])[..., :queries, :keys]]
