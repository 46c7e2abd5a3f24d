"""Attention against PyTorch, on every engine."""

from dataclasses import replace

import pytest

from conftest import create_handle
from tests.attention_cases import Case, Problem

WGMMA, MMA, DIRECT = ENGINES = ["attention_wgmma", "attention_mma", "direct"]


def random_case(engine, seed, longest, largest):
    case = Case.random(100 * ENGINES.index(engine) + seed, longest, largest)
    return replace(case, page=0, dbias=False, backward=True) if engine == WGMMA else case


@pytest.mark.parametrize("seed", range(60))
def test_random_cases_on_numpy(seed):
    Problem(Case.random(seed, longest=200, largest=256)).check(create_handle("cpu"))


@pytest.mark.parametrize(("engine", "seed"), [(e, n) for e in ENGINES for n in range(5 if e == DIRECT else 14)])
def test_random_cases_in_the_emulator(engine, seed):
    Problem(random_case(engine, seed, longest=200, largest=80)).check(create_handle("emulator"), engine)


@pytest.mark.parametrize(("engine", "seed"), [(e, n) for e in ENGINES for n in range(8 if e == DIRECT else 40)])
def test_random_cases_on_a_gpu(gpu_handle, engine, seed):
    Problem(random_case(engine, seed, longest=700, largest=256)).check(gpu_handle, engine)
