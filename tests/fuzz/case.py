"""One random graph as it grows: its tensors, their types and layouts, and what each must hold."""

import math
import random
from dataclasses import dataclass

import numpy as np
import torch

import frontend as fe
from frontend import DataType_t as Type
from frontend.ir.sizes import is_fixed, mapped
from tests.fuzz import named
from tests.fuzz.bounds import EPSILON, FLOATS, TORCH_TYPES, Bound, Integers, largest
from tests.helpers import TRANSFORMS, channels_last, column_major, packed, row_major

TYPES = [*TORCH_TYPES, *[Type.HALF] * 11, *[Type.BFLOAT16] * 7, *[Type.FLOAT] * 4]
TILES = (4, 8, 8, 16, 16, 32, 64, 64, 128, 128, 192, 256, 512, 1024, 4096, 16384)
LARGEST = 1024  # of an operand: TF32 holds whole numbers up to here, and no product overflows


class NoReference(Exception):
    """At these sizes the bounds would not hold, or PyTorch gives the graph no meaning."""


@dataclass(eq=False)
class Known:
    tensor: fe.Tensor_attributes
    dtype: Type
    bound: Bound | Integers
    shape: tuple = (1,)  # as declared, with named sizes
    is_fed: bool = False
    is_read: bool = False
    overlaps: bool = False  # whether several of its elements have one address

    def suits(self, exact=False, finite=False):
        bound = self.bound
        is_small = largest(bound.size + bound.error) <= LARGEST
        return is_small and (bound.is_exact or not exact) and (bound.is_finite or not finite)


class Case:
    """A graph with named sizes is drawn again for each point, with that point's data and the first's choices.

    So a choice may depend on sizes only through `typical`, and on data only through `allows`.
    """

    def __init__(self, seed, elements, runs_cuda, has_names=False, point=None, answers=None):
        self.rng, self.elements, self.runs_cuda = random.Random(seed), elements, runs_cuda
        self.named = named.draw(self.rng, elements) if has_names else named.Named()
        self.point = point or self.named.points[0]
        self.answers, self._earlier_answers = [], answers
        self.dtype = self.pick(*TYPES)
        self.compute = self.pick(*[Type.NOT_SET] * 10, Type.FLOAT, Type.FLOAT, Type.HALF, Type.DOUBLE)
        self.leaves_types = self.chance(0.25)  # of the results, to the defaults
        self.allows_tf32 = self.chance(0.3)
        self.allows_transforms = self.dtype in (Type.FLOAT, Type.DOUBLE) and not self.allows_tf32 and self.chance(0.5)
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

    def numbers(self):
        """A new generator for each tensor, so that the size of one does not change the data of the next."""
        return np.random.default_rng(self.rng.getrandbits(32))

    def allows(self, condition):
        """Whether the data allow a choice, as they did at the first point."""
        answer = bool(condition) if self._earlier_answers is None else self._earlier_answers[len(self.answers)]
        self.require(condition or not answer)
        self.answers.append(answer)
        return answer

    def require(self, condition):
        if not condition:
            raise NoReference

    # Sizes

    def actual(self, sizes):
        """A size or a tuple of them, at this point."""
        return mapped(lambda size: size.at(self.point), sizes)

    def typical(self, *sizes):
        """The product of some sizes at the first point."""
        return math.prod(mapped(lambda size: size.at(self.named.points[0]), sizes))

    def size(self, most):
        """At the edge of a tile, or one to either side."""
        edge = self.pick(1, 2, *(tile for tile in TILES if tile <= most))
        return max(1, min(int(most), edge + self.pick(-1, 1) * self.chance(0.15 + self.untidiness)))

    def extent(self, most, share=0.5):
        """A size that may be named."""
        if self.named.dims and self.chance(share):
            n = self.pick(*self.named.dims.values())
            size = self.pick(*[n] * 8, n + 1, n + 3, 2 * n, 8 * n, (n + 1) // 2)
            if fitting := [each for each in (size, n) if self.typical(each) <= 4 * most]:
                return fitting[0]
        return self.size(most)

    def batch(self, *options):
        """A small size, unless it is named."""
        size = self.extent(8, 0.4)
        return self.pick(*options) if is_fixed(size) else size

    def shape(self, rank=None):
        sizes = []
        for axis in range(rank or self.pick(1, 2, 2, 3, 3, 4, 4, 4, 5, 6)):
            sizes.append(self.extent(self.elements // self.typical(*sizes), (0.85, 0.3, 0)[min(axis, 2)]))
        return tuple(self.rng.sample(sizes, len(sizes)))

    def shape_after(self, declare, *shapes):
        """The shape of a forward operation's result, which its gradient has too."""
        graph = fe.Graph()
        return tuple(declare(graph, *(graph.tensor(fe.Tensor_attributes(dim=shape)) for shape in shapes)).get_dim())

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
            is_usable = isinstance(known.bound, Bound) and self.typical(*known.shape) <= 4 * self.elements
            if is_usable and fits(known) and self.allows(known.suits(exact, finite)):
                known.is_read = True
                return known
        return self.integers(shape or self.shape(), finite=finite, **fresh)

    def shaped(self, shape, **needs):
        return self.operand(shape, lambda known: known.shape == tuple(shape), **needs)

    def integers(self, shape, dtype=None, finite=True, layout=None):
        """A new input of small integers. It may be expanded, or overlap itself as sliding windows do."""
        numbers, dtype, sizes = self.numbers(), dtype or self.pick_type(), self.actual(shape)
        strides, sliding = self.strides(shape, layout), self.chance(self.untidiness / 5)
        steps = [self.pick(1, 1, 2, 3, 8, stride) if sliding else stride for stride in strides]
        steps = tuple(0 if self.chance(self.untidiness / 8) else step for step in steps)
        places = sum(
            index * step for index, step in zip(np.indices(sizes, sparse=True), self.actual(steps), strict=True)
        )
        storage = numbers.integers(-2, 3, places.max(initial=0) + 1).astype(np.float64)
        if self.has_specials and not finite and dtype in FLOATS and places.size:
            storage[numbers.choice(places.ravel(), 3)] = numbers.choice([np.nan, np.inf, -np.inf], 3)
        bound = Bound.around(torch.from_numpy(storage[places])).rounded(dtype)
        known = self.source(bound, shape, dtype, steps, may_be_constant=True)
        known.overlaps = list(steps) != strides
        return known

    def input(self, values, dtype, shape):
        """A new input whose values may depend on the sizes."""
        bound = Bound.around(torch.tensor(np.asarray(values), dtype=torch.float64)).rounded(dtype)
        return self.source(bound, shape, dtype, may_be_constant=not self.named.dims)

    def source(self, bound, shape, dtype, strides=None, may_be_constant=False):
        self.require(bound.value.shape == self.actual(tuple(shape)) or 0 not in self.point.values())
        if is_fed := self.chance(0.9) or not (may_be_constant and is_fixed(*shape, *(strides or ()))):
            attributes = fe.Tensor_attributes(dim=shape, stride=strides or self.strides(shape), data_type=dtype)
            tensor = self.graph.tensor(attributes.set_alignment(self.alignment(dtype)))
            tensor.set_is_pass_by_value(math.prod(shape) == 1 and self.chance(0.4))
        else:
            tensor = self.graph.constant(bound.value.to(TORCH_TYPES[dtype]))
        return self._add(self.sources, Known(tensor, dtype, bound, tuple(shape), is_fed, is_read=True))

    def strides(self, shape, layout=None):
        if not self.chance(self.untidiness):
            usual = [row_major] * 4 + [column_major, channels_last] * (len(shape) > 2)
            return self.pick(*(layout or usual))(shape)
        order = self.rng.sample(range(len(shape)), len(shape)) if self.chance(0.5) else range(len(shape))
        padded = list(shape)
        padded[self.rng.randrange(len(shape))] += self.pick(0, 1, 3, 8, 16)
        step = self.pick(1, 1, 1, 2)
        strides = zip(packed(padded, order), shape, strict=True)
        return [stride * step if size != 1 else self.pick(stride, 0, 999) for stride, size in strides]

    def alignment(self, dtype):
        return max(TORCH_TYPES[dtype].itemsize, self.pick(1, 2, 4, 8) if self.chance(self.untidiness / 2) else 16)

    # Results

    def result(self, tensor, bound, arithmetic, dtype=None):
        default = tensor.get_data_type() if self.leaves_types else None
        dtype = default or dtype or (Type.FLOAT if self.chance(0.1) else self.pick_type())
        # Whole numbers would hide most errors.
        if dtype not in FLOATS and not (dtype is not Type.BOOLEAN and self.chance(0.2) or self.allows(bound.is_exact)):
            dtype = Type.FLOAT
        tensor = tensor if dtype is default else tensor.set_data_type(dtype)
        return self.add_result(tensor, dtype, bound.rounded(arithmetic).rounded(dtype))

    def add_result(self, tensor, dtype, bound):
        return self._add(self.results, Known(tensor, dtype, bound, tuple(tensor.get_dim())))

    def _add(self, side, known):
        declared, true = self.actual(known.shape), tuple(known.bound.value.shape)
        # A declared shape holds only where no named size is 0.
        assert declared == true or 0 in self.point.values(), f"{known.tensor.name!r} is {known.shape}, not {true}"
        side.append(known)
        return known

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
        if not self.allows_transforms:
            self.graph.deselect_numeric_notes(TRANSFORMS)

    def _can_replace(self, source, result):
        is_free = source.is_fed and source not in self.homes.values() and not source.tensor.get_is_pass_by_value()
        return is_free and (source.shape, source.dtype) == (result.shape, result.dtype) and not source.overlaps
