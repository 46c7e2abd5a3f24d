"""A linear layer and its cross entropy, by chunks of the classes, so that the logits are never all stored.

The first sweep over the chunks finds each row's statistics, and the second the gradients. Each row of the weight's
gradient is one whole matmul, and so is rounded once. Chunks of rows would have to sum it in a FLOAT copy of the weight.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Self

import numpy as np

from frontend.declaration.attributes import NonNegative, Ports
from frontend.declaration.backward import Backward, Gradients, gradient_of
from frontend.declaration.kinds import register_with_ports
from frontend.declaration.tensor import Tensor_attributes as Tensor
from frontend.enums import DataType_t, PointwiseMode_t
from frontend.errors import FrontendError, GraphNotSupportedError, bad_shape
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


@gradient_of("linear_cross_entropy")
def _gradient(node: Backward, dloss: Tensor, *others: Tensor | None) -> Gradients:
    """A second node would compute the logits again. So the node itself gives the gradients for a dloss of 1."""
    if any(each is not None for each in others):
        raise GraphNotSupportedError("the gradients that it gives cannot be differentiated again")
    given, graph = node.named_inputs, node.graph
    operands = {f"D{name.upper()}": given[name] for name in ("x", "weight", "bias") if name in given}
    is_scalar = node.attributes.reduction != "none"
    if is_scalar and "dloss" not in given:
        added = graph.extend(node.index, {"dloss": graph.operand(1.0)}, list(operands))
        for x, dx in zip(operands.values(), added, strict=True):
            dtype = node.gradient_type(x)  # HALF could underflow before a loss scale applies
            node.types[dx] = dx.set_data_type(DataType_t.FLOAT if dtype is DataType_t.HALF else dtype).data_type
    if is_scalar and graph.constants.get(node.named_inputs["dloss"], np.zeros(1)).tolist() == [1]:
        yield from ((x, dx * dloss) for x, dx in zip(operands.values(), node.outputs[1:], strict=True))
        return
    # With its own copy of x, its logits are not merged with the first node's, which would keep all of those alive.
    copy = node.map(PointwiseMode_t.IDENTITY, given["x"]).set_data_type(node.types[given["x"]])
    _, *gradients = node.add_several("linear_cross_entropy", given | {"x": copy, "dloss": dloss}, ["LOSS", *operands])
    yield from zip(operands.values(), gradients, strict=True)


register_with_ports(
    "linear_cross_entropy",
    Linear_cross_entropy_attributes,
    Linear_cross_entropy_attributes._fused,
    "x weight labels bias dloss",
    "LOSS DX DWEIGHT DBIAS",
)
