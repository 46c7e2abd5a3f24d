"""Equal computations run once."""

import numpy as np

import frontend as fe
from tests.helpers import Net, assert_close, assert_equal


def labels(net):
    return [node.op.label for node in net.graph.compilation.nodes]


def test_equal_chains_with_equal_constants_are_one(handle):
    net = Net()
    x, w = net.random((4, 8)), net.random((8, 8))
    first, second, other = (net.graph.exp(x * factor) @ w for factor in (0.5, 0.5, 0.25))
    result = net.run(handle, first + second - other)
    a, b = net.exact(x, w)
    assert_close(result, 2 * (a * 0.5).exp() @ b - (a * 0.25).exp() @ b)
    assert labels(net).count("matmul") == 2


def test_outputs_types_and_signed_zeros_stay_apart(handle):
    net = Net()
    x = net.input([1.001, -3])
    wide, narrow = (net.graph.identity(x).set_data_type(each) for each in (fe.DataType_t.FLOAT, fe.DataType_t.BFLOAT16))
    difference, above, below, again = net.run(handle, wide - narrow, x / 0.0, x / -0.0, x / 0.0)
    assert_equal(difference, [np.float32(1.001) - 1, 0])
    assert_equal(np.stack([above, -below, again]), [[np.inf, -np.inf]] * 3)
