"""Attention against PyTorch, on every engine."""

import pytest

from conftest import create_handle
from tests.attention_cases import Case, Problem


@pytest.mark.parametrize("seed", range(60))
def test_random_cases_on_numpy(seed):
    Problem(Case.random(seed, longest=200, largest=256)).check(create_handle("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(120))
def test_random_cases_on_a_gpu(seed):
    problem = Problem(Case.random(seed, longest=700, largest=256))
    problem.check(create_handle("cuda"))
