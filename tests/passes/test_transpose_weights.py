import numpy as np
import pytest

from frontend.ops.matmul import Matmul
from tests.helpers import Net, assert_close


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_constant_that_only_matmuls_read_is_k_major(device_handle, is_shared):
    net = Net(np.float16)
    x, w = net.random((24, 24)), net.rng.normal(size=(24, 40)).astype(np.float16)
    W = net.graph.constant(w)
    y = net.run(device_handle, x @ W + W if is_shared else x @ W)
    assert_close(y, net.exact(x)[0].numpy() @ w + w * is_shared, through=np.float16)
    (pick,) = (pick for pick in net.graph.compilation.plan().picks if pick.group.is_anchored_by(Matmul))
    assert pick.group.anchor.inputs[1].strides == ((40, 1) if is_shared else (1, 24))
