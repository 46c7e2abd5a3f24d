"""A linear layer and its cross entropy, by chunks of the classes, so that the logits are never all stored.

The first sweep over the chunks finds each row's statistics, and the second the gradients. Each row of the weight's
gradient is one whole matmul, and so is rounded once. Chunks of rows would have to sum it in a FLOAT copy of the weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Self

from frontend.declaration.attributes import NonNegative, Ports
from frontend.declaration.kinds import register_with_ports
from frontend.enums import DataType_t
from frontend.errors import FrontendError, bad_shape
from frontend.ir import Operation, Typing
from frontend.ir.dtypes import SIXTEEN_BIT, TYPES
from frontend.ir.layout import Dims
from frontend.ops.composite import Composite, Term, concatenated
from frontend.ops.matmul import Matmul

from .cross_entropy import Cross_entropy_attributes, Statistics, Targets

MIN_STORED_CHUNKS = 12  # so that the work on one chunk needs little memory beside those that are stored
MAX_CHUNKS = 64  # each adds about five kernels


class Linear_cross_entropy_attributes(Cross_entropy_attributes):
    """Those of `cross_entropy`, and a limit on the logits that are stored, which defaults to 768 MiB."""

    stored_bytes: NonNegative = 768 * 2**20

    def set_stored_bytes(self, size: int) -> Self:
        """Sets how many bytes of logits are kept for the gradients. The others are computed a second time."""
        return self._set(stored_bytes=size)

    def _fused(self, inputs: Sequence[Dims], output: Dims | None, ports: Ports) -> Operation:
        def formula(*terms: Term) -> list[Term]:
            return self._formula(**dict(zip(ports.inputs, terms, strict=True)))

        if missing := {"x", "weight", "labels"} - set(ports.inputs):
            raise FrontendError(f"it lacks the input {min(missing)!r}")
        rules = Typing(wants_io_type=True, io_inputs=2, unrounded=(0,))
        return replace(Composite.of("linear_cross_entropy", formula, inputs), rules=rules, like=None)

    def _formula(
        self, x: Term, weight: Term, labels: Term, bias: Term | None = None, dloss: Term | None = None
    ) -> list[Term]:
        if len(weight.dims) != 2 or weight.dims[1] != x.dims[-1]:
            raise bad_shape(f"the weight is {weight.dims}, but x {x.dims} needs (classes, {x.dims[-1]})")
        if bias and bias.dims != weight.dims[:1]:
            raise bad_shape(f"the bias is {bias.dims}, but the weight {weight.dims} needs {weight.dims[:1]}")
        targets = Targets(self, (*x.dims[:-1], weight.dims[0]), labels, is_flat=True)
        matrix, dtype = x.reshaped((prod(x.dims[:-1]), x.dims[-1])), _logits_type(x, weight)

        def logits(start: int, size: int, kind: type[Matmul] = Matmul) -> Term:
            product = _product(matrix, weight.part(start, size, 0).transposed(), kind)
            return (product + bias.part(start, size) if bias else product).rounded(dtype)

        column_bytes = matrix.dims[0] * TYPES[dtype].size
        chunks = [(0, weight.dims[0])] if x.is_trial else self._chunks(weight.dims[0], column_bytes)
        stored, found = dict[int, Term](), list[Statistics]()
        for start, size in chunks:
            found.append(targets.statistics(chunk := logits(start, size), start))
            if len(chunks) == 1 or (weight.dims[0] - start) * column_bytes <= self.stored_bytes:
                stored[start] = chunk
        loss = targets.loss(rows := Statistics.merged(found))
        if dloss is None:
            return [loss]

        # A factor that all rows share is applied after the matmuls, as it could make HALF gradients underflow.
        weights = targets.weights(dloss)
        by_row, shared = (weights, 1.0) if self.reduction == "none" else (None, weights)
        dx, dweight, dbias = None, list[Term](), list[Term]()
        for start, size in reversed(chunks):  # the stored chunks come first, which frees their memory
            gradient = targets.gradient(stored.get(start) or logits(start, size, Recomputed), rows, by_row, start)
            dlogits = gradient.rounded(dtype)
            if bias:
                dbias.insert(0, (gradient.sum([0]) * shared).as_output(3))
            dweight.insert(0, (_product(dlogits.transposed(), matrix) * shared).as_output(2))
            product = _product(dlogits, weight.part(start, size, 0))
            dx = product + dx if dx else product
        assert dx
        gradients = [(dx * shared).as_output(1).reshaped(x.dims), concatenated(dweight, 0)]
        return [loss, *gradients, *([concatenated(dbias).reshaped(bias.dims)] if bias else [])]

    def _chunks(self, classes: int, column_bytes: int) -> list[tuple[int, int]]:
        """The first class and the size of each chunk. Widths are powers of two, which suit a matmul's tiles."""
        if 2 * classes * column_bytes <= self.stored_bytes:  # the logits and their gradient
            return [(0, classes)]
        classes = int(classes)
        width = 1 << (classes - 1).bit_length()
        while width > 8 and 2 * classes <= MAX_CHUNKS * width:
            if MIN_STORED_CHUNKS * width * column_bytes <= self.stored_bytes:
                break
            width //= 2
        return [(start, min(width, classes - start)) for start in range(0, classes, width)]


@dataclass(frozen=True)
class Recomputed(Matmul):
    """A matmul that repeats an earlier one to save memory. Its own type keeps the two from being merged as equal."""


def _product(a: Term, b: Term, kind: type[Matmul] = Matmul) -> Term:
    return a.apply(kind((a.dims[0], b.dims[1]), a.dims, b.dims), b)[0]


def _logits_type(x: Term, weight: Term) -> DataType_t:
    """The type that a linear layer would give, which also lets the gradients' matmuls use tensor cores."""
    return x.value.dtype if x.value.dtype is weight.value.dtype and x.value.dtype in SIXTEEN_BIT else x.compute


register_with_ports(
    "linear_cross_entropy",
    Linear_cross_entropy_attributes,
    Linear_cross_entropy_attributes._fused,
    "x weight labels bias dloss",
    "LOSS DX DWEIGHT DBIAS",
)
