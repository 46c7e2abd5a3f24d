"""A linear layer and its cross entropy, by chunks of rows, so that the logits are never all stored.

A chunk's logits give its losses and their own gradient. That gives its rows of dx and its term of
the weight's gradient. So the loss and both gradients take three matmuls, as they would with all the logits stored.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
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
from frontend.ir.layout import Dims, ceil_div, round_up
from frontend.ir.sizes import typical
from frontend.ops.composite import Composite, Term, concatenated
from frontend.ops.matmul import Matmul

from .cross_entropy import Cross_entropy_attributes, Targets

# With up to so many chunks, the weight's gradient is summed in its own 16 bits, which spares a wider copy.
MAX_ROUNDINGS = 4
MIN_ROWS, TILE_ROWS = 8, 256
MAX_CHUNKS = 64  # each adds about five kernels


class Linear_cross_entropy_attributes(Cross_entropy_attributes):
    """Those of `cross_entropy`, and a limit on the logits that are stored, which defaults to 768 MiB."""

    stored_bytes: NonNegative = 768 * 2**20

    def set_stored_bytes(self, size: int) -> Self:
        """Sets how many bytes of logits exist at once, which decides the size of a chunk."""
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

        chunks = (
            [(0, matrix.dims[0])] if x.is_trial else self._chunks(matrix.dims[0], weight.dims[0] * TYPES[dtype].size)
        )
        # A factor that all rows share is applied after the matmuls, as it could make HALF gradients underflow.
        weights = dloss and targets.weights(dloss)
        by_row = weights if weights and prod(weights.dims) != 1 else None
        shared = 1.0 if by_row or not weights else weights
        losses, dx, dweight, dbias = list[Term](), list[Term](), None, None
        for start, size in chunks:
            rows, part = matrix.part(start, size, 0), targets.part(start, size)
            product = _product(rows, weight.transposed())
            logits = (product + bias if bias else product).rounded(dtype)
            losses.append(part.losses(statistics := part.statistics(logits)))
            if dloss:
                dlogits = part.gradient(logits, statistics, by_row and by_row.part(start, size, 0)).rounded(dtype)
                if dweight and len(chunks) <= MAX_ROUNDINGS and x.output_types[2] is dtype:
                    dweight = dweight.rounded(dtype)
                dweight = _added(_product(dlogits.transposed(), rows) * shared, dweight)
                dx.append((_product(dlogits, weight) * shared).as_output(1))
                if bias:  # A reduction would join the kernel above, which cannot hold a sum for each of many classes.
                    dbias = _added(_product(x.lift(1).broadcast((1, size)).rounded(dtype), dlogits) * shared, dbias)
        loss = targets.reduced(concatenated(losses, 0))
        if not dweight:
            return [loss]
        gradients = [concatenated(dx, 0).reshaped(x.dims), dweight]
        return [loss, *gradients, *([dbias.as_output(3).reshaped(weight.dims[:1])] if dbias else [])]

    def _chunks(self, rows: int, row_bytes: int) -> list[tuple[int, int]]:
        """The first row and the size of each chunk. They are few, of about one size, and suit a matmul's tiles."""
        if rows * row_bytes <= self.stored_bytes:
            return [(0, rows)]
        most = max(self.stored_bytes // typical(row_bytes), ceil_div(typical(rows), MAX_CHUNKS), MIN_ROWS)
        step = min(TILE_ROWS, 1 << most.bit_length() - 1)
        count = ceil_div(typical(rows), most // step * step)
        size = round_up(ceil_div(typical(rows), count), step)
        # A lone last row joins the chunk before it: its size would broadcast as 1, and the chunks would lose the name.
        *starts, last = 0, *itertools.takewhile(lambda start: start + 1 < rows, itertools.count(size, size))
        return [*((start, size) for start in starts), (last, rows - last)]


def _product(a: Term, b: Term) -> Term:
    return a.apply(Matmul((a.dims[0], b.dims[1]), a.dims, b.dims), b)[0]


def _added(term: Term, total: Term | None) -> Term:
    return term + total if total else term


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
