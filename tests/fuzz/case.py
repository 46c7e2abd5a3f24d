"""One random graph as it grows: its tensors, their types and layouts, and what each must hold."""

import math
import random
from dataclasses import dataclass

import numpy as np
import torch

import frontend as fe
from frontend import DataType_t as Type
from tests.fuzz.bounds import EPSILON, FLOATS, TORCH_TYPES, Bound
from tests.helpers import channels_last, column_major, packed, row_major

TYPES = [*TORCH_TYPES, *[Type.HALF] * 11, *[Type.BFLOAT16] * 7, *[Type.FLOAT] * 4]
TILES = (4, 8, 8, 16, 16, 32, 64, 64, 128, 128, 192, 256, 512, 1024, 4096, 16384)
LARGEST = 1024  # of an operand: TF32 holds whole numbers up to here, and no product overflows


@dataclass(eq=False)
class Known:
    tensor: fe.Tensor_attributes
    dtype: Type
    bound: Bound
    is_fed: bool = False
    is_read: bool = False

    @property
    def shape(self):
        return tuple(self.bound.value.shape)

    def suits(self, exact=False, finite=False):
        bound = self.bound
        is_small = (bound.size + bound.error).max() <= LARGEST
        return is_small and (bound.is_exact or not exact) and (bound.is_finite or not finite)


class Case:
    def __init__(self, seed, elements, runs_cuda):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.elements, self.runs_cuda = elements, runs_cuda
        self.dtype = self.pick(*TYPES)
        self.compute = self.pick(*[Type.NOT_SET] * 10, Type.FLOAT, Type.FLOAT, Type.HALF, Type.DOUBLE)
        self.allows_tf32 = self.chance(0.3)
        self.allows_winograd = self.dtype in (Type.FLOAT, Type.DOUBLE) and not self.allows_tf32 and self.chance(0.5)
        # Only tidy graphs reach the fastest kernels, which need whole vectors on aligned addresses.
        self.untidiness = self.pick(0, 0.1, 0.3, 0.7)
        self.has_specials = self.chance(0.2)
        self.graph = fe.Graph().set_compute_data_type(self.compute).set_allow_tf32(self.allows_tf32)
        self.sources, self.results, self.outputs, self.homes = [], [], [], {}

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *options):
        return self.rng.choice(options)

    def pick_type(self):
        return self.pick(*TORCH_TYPES) if self.chance(0.05 + self.untidiness / 4) else self.dtype

    def size(self, most):
        """At the edge of a tile, or one to either side."""
        edge = self.pick(1, 2, *(tile for tile in TILES if tile <= most))
        return max(1, min(int(most), edge + self.pick(-1, 1) * self.chance(0.15 + self.untidiness)))

    def shape(self, rank=None):
        sizes = []
        for _ in range(rank or self.pick(1, 2, 2, 3, 3, 4, 4, 4, 5, 6)):
            sizes.append(self.size(self.elements // math.prod(sizes)))
        return tuple(self.rng.sample(sizes, len(sizes)))

    def broadcastable(self, shape):
        kept = self.pick(0, 0.5, 0.5, 1, 1)
        sizes = tuple(size if self.chance(kept) else 1 for size in shape)
        return sizes[self.rng.randrange(len(sizes)) :] if self.chance(0.15) else sizes

    def arithmetic(self, *operands, is_floating=False, is_chosen=True):
        """The type in which a node computes."""
        types = {operand.dtype for operand in operands}
        if is_chosen and self.compute is not Type.NOT_SET:
            types = {self.compute}
        if Type.DOUBLE in types:
            return Type.DOUBLE
        if is_floating or types & set(FLOATS):
            return Type.FLOAT
        return Type.INT64 if Type.INT64 in types else Type.INT32

    def computing(self, *operands, **how):
        """That type, its epsilon, and the operands as it sees them."""
        arithmetic = self.arithmetic(*operands, **how)
        return arithmetic, EPSILON[arithmetic], *(operand.bound.rounded(arithmetic) for operand in operands)

    # Operands

    def operand(self, shape=None, fits=lambda known: True, exact=False, finite=False, **fresh):
        """Mostly the newest result that fits, so that nodes fuse. Else an older tensor, or a new one of this shape."""
        older = self.rng.sample(everything := [*self.sources, *self.results], len(everything))
        for known in self.pick(*[self.results[::-1]] * 6, older, older, []):
            if math.prod(known.shape) <= 4 * self.elements and fits(known) and known.suits(exact, finite):
                known.is_read = True
                return known
        return self.integers(shape or self.shape(), finite=finite, **fresh)

    def shaped(self, shape, **needs):
        return self.operand(shape, lambda known: known.shape == tuple(shape), **needs)

    def integers(self, shape, dtype=None, finite=True, layout=None):
        values = self.numbers.integers(-2, 3, shape).astype(np.float64)
        dtype = dtype or self.pick_type()
        if self.has_specials and not finite and dtype in FLOATS:
            values.flat[self.numbers.integers(values.size, size=3)] = self.rng.choices([np.nan, np.inf, -np.inf], k=3)
        repeated = [self.chance(self.untidiness / 8) for _ in shape]
        once = tuple(slice(1 if is_repeated else None) for is_repeated in repeated)
        return self.input(np.broadcast_to(values[once], shape), dtype, layout, repeated)

    def input(self, values, dtype, layout=None, repeated=()):
        bound = Bound.around(torch.tensor(np.asarray(values), dtype=torch.float64)).rounded(dtype)
        shape, is_fed = bound.value.shape, self.chance(0.9)
        if is_fed:
            strides = self.strides(shape, layout)
            strides = [0 if axis < len(repeated) and repeated[axis] else step for axis, step in enumerate(strides)]
            attributes = fe.Tensor_attributes(dim=shape, stride=strides, data_type=dtype)
            tensor = self.graph.tensor(attributes.set_alignment(self.alignment(dtype)))
            tensor.set_is_pass_by_value(math.prod(shape) == 1 and self.chance(0.4))
        else:
            tensor = self.graph.constant(bound.value.to(TORCH_TYPES[dtype]))
        self.sources.append(Known(tensor, dtype, bound, is_fed, is_read=True))
        return self.sources[-1]

    def strides(self, shape, layout=None):
        if not self.chance(self.untidiness):
            usual = [row_major] * 4 + [column_major, channels_last] * (len(shape) > 2)
            return self.pick(*(layout or usual))(shape)
        order = self.rng.sample(range(len(shape)), len(shape)) if self.chance(0.5) else range(len(shape))
        padded = list(shape)
        padded[self.rng.randrange(len(shape))] += self.pick(0, 1, 3, 8, 16)
        step = self.pick(1, 1, 1, 2)
        strides = zip(packed(padded, order), shape, strict=True)
        return [stride * step if size > 1 else self.pick(stride, 0, 999) for stride, size in strides]

    def alignment(self, dtype):
        return max(TORCH_TYPES[dtype].itemsize, self.pick(1, 2, 4, 8) if self.chance(self.untidiness / 2) else 16)

    # Results

    def result(self, tensor, bound, arithmetic, dtype=None):
        dtype = dtype or (Type.FLOAT if self.chance(0.1) else self.pick_type())
        if not bound.is_exact and (dtype is Type.BOOLEAN or (dtype not in FLOATS and self.chance(0.8))):
            dtype = Type.FLOAT  # whole numbers would hide most errors
        assert tuple(tensor.get_dim()) == bound.value.shape, f"{tensor.get_dim()} is not {bound.value.shape}"
        self.results.append(Known(tensor.set_data_type(dtype), dtype, bound.rounded(arithmetic).rounded(dtype)))
        return self.results[-1]

    def finish(self):
        """Chooses the outputs, and where they lie."""
        for known in self.results:
            is_output = not known.is_read or self.chance(0.2)
            home = next((source for source in self.sources if self._can_replace(source, known)), None)
            if is_output and home and self.chance(0.25):
                known.tensor.set_in_place(home.tensor)
                self.homes[known] = home
            elif self.chance(0.6 if is_output else 0.1):
                known.tensor.set_stride(self.strides(known.shape))
            if is_output:
                self.outputs.append(known)
                known.tensor.set_output(True).set_alignment(self.alignment(known.dtype))
        if not self.allows_winograd:
            self.graph.deselect_numeric_notes([fe.NumericalNote_t.WINOGRAD])

    def _can_replace(self, source, result):
        is_free = source.is_fed and source not in self.homes.values() and not source.tensor.get_is_pass_by_value()
        return is_free and (source.shape, source.dtype) == (result.shape, result.dtype) and all(source.tensor.stride)
