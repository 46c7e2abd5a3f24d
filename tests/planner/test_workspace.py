"""The layout of the tensors between kernels."""

from itertools import combinations

import numpy as np

from frontend.enums import DataType_t
from frontend.ir import ALIGNMENT, Value
from frontend.planner.workspace import lay_out_workspace


def tensor(nbytes):
    return Value("", (nbytes,), (1,), DataType_t.UINT8)


def test_tensors_that_live_at_once_do_not_overlap():
    random = np.random.default_rng(0)
    lifetimes = {tensor(int(random.integers(1, 9999))): sorted(random.integers(30, size=2)) for _ in range(60)}
    offsets, total = lay_out_workspace([[v for v, ends in lifetimes.items() if step in ends] for step in range(30)])
    assert total == max(offsets[v] + v.nbytes for v in lifetimes)
    assert not any(offset % ALIGNMENT for offset in offsets.values())
    for a, b in combinations(sorted(lifetimes, key=offsets.get), 2):
        are_apart = lifetimes[a][1] < lifetimes[b][0] or lifetimes[b][1] < lifetimes[a][0]
        assert are_apart or offsets[a] + a.nbytes <= offsets[b]


def test_a_small_tensor_does_not_split_the_space_of_a_large_one():
    first, small, large = (tensor(count * ALIGNMENT) for count in (3, 1, 4))
    assert lay_out_workspace([[first, small], [small, large]])[1] == large.nbytes + small.nbytes
