"""Convolution by the fast Fourier transform, which turns a sum over taps into one product for each frequency.

The forward convolution and both gradients are one cross-correlation, whose operands take different roles.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np

from frontend.enums import NumericalNote_t
from frontend.ir import Node, Operation
from frontend.ir.dtypes import FLOATING, Array
from frontend.ir.loops import Affine, Loop, Loops, Walk, axis_loops
from frontend.ir.sizes import typical
from frontend.ops.conv.primitive import Convolution, Dgrad, Wgrad
from frontend.ops.nested import gathered, mended, scattered
from frontend.planner.candidate import Declined

NOTES = frozenset({NumericalNote_t.FFT})
LEAST_TAPS = 16

Indices = tuple[Affine, ...]


class Correlation(NamedTuple):
    """result[group, row, column, o] = sum over k, t of  signal[group, row, k, o + t] * pattern[group, column, k, t]

    |       | signal | pattern     | row     | column  | k       |
    | fprop | x      | w           | image   | filter  | channel |
    | dgrad | dy     | w, reversed | image   | channel | filter  |
    | wgrad | x      | dy          | channel | filter  | image   |
    """

    op: Convolution
    group: Loop
    row: Loop
    column: Loop
    k: Loop
    outputs: Loops  # o, along each spatial axis
    taps: Loops  # t

    @staticmethod
    def of(op: Convolution) -> Correlation:
        conv = op.geometry
        n, g, c, k = conv.loops
        if isinstance(op, Wgrad):
            return Correlation(op, g, c, k, n, conv.taps, conv.positions)
        if isinstance(op, Dgrad):
            return Correlation(op, g, n, c, k, conv.pixels, conv.taps)
        return Correlation(op, g, n, k, c, conv.positions, conv.taps)

    @property
    def signal(self) -> int:
        """Which of the operation's two inputs is the signal."""
        return int(isinstance(self.op, Wgrad))

    def signal_at(self, sums: Sequence[Affine | Loop | int]) -> Indices:
        """The signal's indices where o + t has these values."""
        return self._at(self.op.nest.inputs[self.signal], sums, [Affine()] * len(sums))

    def pattern_at(self, taps: Sequence[Affine]) -> Indices:
        return self._at(self.op.nest.inputs[1 - self.signal], [0] * len(taps), taps)

    def result_at(self, outputs: Sequence[Affine | Loop]) -> Indices:
        return self._at(self.op.nest.output, outputs, [Affine()] * len(outputs))

    def _at(self, walk: Walk, outputs: Sequence[Affine | Loop | int], taps: Sequence[Affine]) -> Indices:
        if isinstance(self.op, Dgrad):
            taps = [at * -1 + (tap.extent - 1) for tap, at in zip(self.taps, taps, strict=True)]
        values = dict(zip((*self.outputs, *self.taps), (*outputs, *taps), strict=True))
        return tuple(index.substitute(values) for index in walk.indices)


def checked_correlation(node: Node) -> Correlation:
    if not isinstance(node.op, Convolution):
        raise Declined("it only does convolutions")
    axes = node.op.geometry.axes
    if prod(typical(axis.window) for axis in axes) < LEAST_TAPS or any(a.stride > 1 or a.dilation > 1 for a in axes):
        raise Declined(f"it needs a filter of {LEAST_TAPS} taps or more, with stride 1 and dilation 1")
    if not all(dtype in FLOATING for dtype in (node.arithmetic, *(value.dtype for value in node.inputs))):
        raise Declined("it needs floating-point operands and arithmetic")
    return Correlation.of(node.op)


@dataclass(frozen=True)
class WholeFft(Operation):
    """A correlation by NumPy's transforms of whole images."""

    correlation: Correlation

    label = "fft_convolution"

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        it = self.correlation
        sizes = [output.extent + tap.extent - 1 for output, tap in zip(it.outputs, it.taps, strict=True)]
        cells, axes = axis_loops(sizes, "cell"), tuple(range(-len(sizes), 0))

        def spectra(array: Array, own: Loop, inside: Loops, indices: Indices) -> Array:
            planes = gathered(array, Walk(((it.group,), (own,), (it.k,), inside), indices))
            return np.fft.rfftn(planes.reshape(*planes.shape[:3], *(loop.extent for loop in inside)), sizes, axes)

        signal = spectra(inputs[it.signal], it.row, cells, it.signal_at(cells))
        pattern = spectra(inputs[1 - it.signal], it.column, it.taps, it.pattern_at([tap * 1 for tap in it.taps]))
        planes = np.fft.irfftn(np.einsum("grk...,gck...->grc...", signal, pattern.conj()), sizes, axes)
        wanted = planes[tuple(slice(loop.extent) for loop in (it.group, it.row, it.column, *it.outputs))]
        walk = Walk(((it.group,), (it.row,), (it.column,), it.outputs), it.result_at(it.outputs))
        return [mended(scattered(wanted.astype(inputs[0].dtype), walk, self.dims), it.op, inputs)]


def by_numpy(node: Node) -> list[Node]:
    return [replace(node, op=WholeFft(node.op.dims, checked_correlation(node)))]
