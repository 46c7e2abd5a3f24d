"""Gradients are PyTorch's: for each operation, on random graphs, with named sizes, and on kernels."""

import pytest
import torch

import frontend as fe
from frontend.declaration.backward import RULES

from .steps import STEPS, is_suitable
from .twins import Twins

SHAPE, NAMED = (2, 4, 5, 8), (fe.Dim("n"), 4, fe.Dim("s", min=1), 8)


def grown(twins, names, shape):
    """Applies steps, mostly to the latest result. Returns the results that have gradients of their own."""
    twins.results, outputs = [twins.leaf(*shape)], []
    for name in names:
        y, *others = STEPS[name](twins, twins.pick(*twins.results[-1:] * 3, twins.pick(*twins.results)))
        twins.results += [y] * bool(is_suitable(y))
        outputs += [y] * twins.pick(0, 1) + others
    return [*outputs, y]


def check(twins, names, shape, handle, **how):
    outputs = grown(twins, names, shape)
    twins.check([*outputs, *twins.gradients(outputs)], handle, **how)


@pytest.mark.parametrize("name", STEPS)
def test_each_operation(cpu_handle, name):
    check(Twins(0), [name], SHAPE, cpu_handle)
    check(Twins(1, sizes={"n": 3, "s": 4}), [name], NAMED, cpu_handle, is_saved=True)


def test_the_steps_cover_every_rule():
    twins = Twins(0)
    for step in STEPS.values():
        step(twins, twins.leaf(*SHAPE))
    assert RULES.keys() - {node.kind for node in twins.graph.declaration.nodes} == {"argmax", "argmin", "rng", "sample"}


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(cpu_handle, seed):
    twins = Twins(seed, sizes={"n": 1 + seed % 3, "s": 1 + seed % 5})
    check(twins, twins.rng.choices(list(STEPS), k=6), NAMED if seed % 2 else SHAPE, cpu_handle)
