"""A gather from a normalized tensor does not store that tensor."""

import numpy as np
import pytest

import frontend as fe
from tests.helpers import Net, assert_close


def picked(net, x, indices, axis):
    rows = net.graph.reshape(net.graph.identity(x).set_data_type(fe.DataType_t.FLOAT), reshape_to(x.get_dim()[-2:]))
    y = net.graph.log_softmax(rows, fe.Softmax_attributes().set_axis(axis)).set_data_type(fe.DataType_t.FLOAT)
    return net.graph.gather_elements(y, indices, fe.Gather_attributes().set_axis(axis))


def reshape_to(dims):
    return fe.Reshape_attributes().set_dim(dims)


@pytest.mark.parametrize("axis", [0, 1])
def test_indices_count_from_the_end_and_give_zero_out_of_range(handle, axis):
    net, chosen = Net(), np.array([[0, 5, -1, -6, 6, -7], [2, 2, 3, 9, -2, 1]], np.int32)
    x, chosen = net.random((1, 6, 6), dtype=np.float16), chosen.T.copy() if axis else chosen
    result = net.run(handle, picked(net, x, net.input(chosen, dtype=np.int32), axis))
    y = net.exact(x)[0].reshape(6, 6).log_softmax(axis).numpy()
    assert_close(result, np.take_along_axis(y, chosen % 6, axis) * ((chosen >= -6) & (chosen < 6)))


def test_nothing_of_the_size_of_the_logits_is_stored():
    graph = (net := Net()).graph
    x = graph.tensor(fe.Tensor_attributes(dim=(1, 512, 4096), data_type=fe.DataType_t.BFLOAT16))
    picked(net, x, graph.tensor(fe.Tensor_attributes(dim=(512, 1), data_type=fe.DataType_t.INT64)), 1).set_output(True)
    assert graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan().workspace_size < 512 * 4096
