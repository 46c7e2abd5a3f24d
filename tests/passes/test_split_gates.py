"""A gate over the halves of one matmul's columns needs no kernel of its own."""

import numpy as np
import pytest

import frontend as fe
from tests.helpers import Net, assert_equal, column_major


def gated(graph, whole):
    half = whole.get_dim()[-1] // 2
    parts = (graph.slice(whole, fe.Slice_attributes().set_slices([..., (n, n + half)])) for n in (0, half))
    return next(parts) * graph.relu(next(parts))


def test_both_halves_of_one_row_are_one_kernel(device_handle):
    net = Net()
    x, w, bias = net.integers((1, 128)), net.integers((128, 64), column_major), net.integers((64,))
    net.graph.select_engines(["matvec"])
    result = net.run(device_handle, gated(net.graph, net.reshape(x @ w + bias, [1, 1, 64])))
    x, w, bias = net.exact(x, w, bias)
    first, second = (x @ w + bias)[None].chunk(2, -1)
    assert_equal(result, first * second.relu())
    assert net.graph.compilation.plan().launched == ["matvec"]


@pytest.mark.parametrize(("is_kept", "launches"), [(False, 1), (True, 2)])
def test_only_a_result_that_is_not_kept_is_split(is_kept, launches):
    net = Net(np.float16)
    whole = (net.integers((256, 64)) @ net.integers((64, 2048), column_major)).set_output(is_kept)
    gated(net.graph, whole).set_output(True)
    assert len(net.graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan().launched) == launches
