"""Zero padding, with which engines bring an operand into the form that they need."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..dtypes import Array
from ..ir import Operation
from ..layout import Dims


@dataclass(frozen=True)
class Pad(Operation):
    before: Dims

    label = "repack"

    def evaluate(self, *inputs: Array) -> Sequence[Array]:
        (x,) = inputs
        widths = [(pre, dim - pre - size) for pre, dim, size in zip(self.before, self.dims, x.shape, strict=True)]
        return [np.pad(x, widths)]
