"""Builds a graph and the same computation in PyTorch side by side, and compares their gradients."""

import random
from typing import NamedTuple

import numpy as np
import torch

import frontend as fe
from frontend.ir.sizes import mapped


class Twin(NamedTuple):
    tensor: fe.Tensor_attributes
    value: torch.Tensor  # in float64, if it is floating

    @property
    def shape(self):
        """As declared, with named sizes."""
        return self.tensor.shape


class Twins:
    def __init__(self, seed, dtype=torch.float64, sizes=None):
        """`sizes` has the value of each named size."""
        self.rng, self.numbers, self.dtype, self.sizes = random.Random(seed), np.random.default_rng(seed), dtype, sizes
        self.graph = fe.Graph().set_io_data_type(dtype)
        self.feeds, self.leaves, self.results = {}, [], []

    def pick(self, *options):
        return self.rng.choice(options)

    def actual(self, sizes):
        return mapped(lambda size: size.at(self.sizes), sizes)

    def given(self, shape, value):
        tensor = self.graph.tensor(fe.Tensor_attributes(dim=shape, data_type=value.dtype))
        self.feeds[tensor] = value
        return Twin(tensor, value.double().clone() if value.is_floating_point() else value)

    def random(self, shape, scale=1.0, shift=0.0):
        return self.given(shape, torch.tensor(self.numbers.normal(shift, scale, self.actual(shape))).to(self.dtype))

    def leaf(self, *shape, **spread):
        """An input whose gradient is checked."""
        self.leaves.append(twin := self.random(shape, **spread))
        twin.value.requires_grad_()
        return twin

    def indices(self, shape, end):
        return self.given(shape, torch.tensor(self.numbers.integers(0, self.actual(end), self.actual(shape))))

    def other(self, shape):
        """An earlier result, so that tensors have several readers, or else a new input that broadcasts to the shape."""
        if (earlier := [twin for twin in self.results if twin.shape == shape]) and self.pick(True, True, False):
            return self.pick(*earlier)
        return self.leaf(*[self.pick(size, size, 1) for size in shape][self.pick(0, 0, 1, len(shape) - 1) :])

    def gradients(self, outputs):
        """The twins of the leaves' gradients, for random gradients of the outputs."""
        seeds = [self.random(y.shape) for y in outputs]
        tensors = self.graph.gradients(*([twin.tensor for twin in each] for each in (outputs, self.leaves, seeds)))
        total = sum((y.value * seed.value).sum() for y, seed in zip(outputs, seeds, strict=True))
        leaves = [leaf.value for leaf in self.leaves]
        values = torch.autograd.grad(total + 0 * leaves[0].sum(), leaves, create_graph=True, materialize_grads=True)
        return list(map(Twin, tensors, values))

    def check(self, twins, handle, tolerance=1e-9, is_saved=False):
        twins = [twin for twin in twins if twin.tensor not in self.feeds]
        for twin in twins:
            twin.tensor.set_output(True)
        graph = fe.Graph().deserialize(self.graph.to_json()) if is_saved else self.graph
        results = graph.run({tensor: x.to(handle.device) for tensor, x in self.feeds.items()}, handle)
        for tensor, value in twins:
            assert results[tensor].shape == value.shape, tensor.name
            atol = tolerance * max(1, value.abs().max().item() if value.numel() else 0)
            np.testing.assert_allclose(results[tensor].cpu().double(), value.detach(), 0, atol, err_msg=tensor.name)
