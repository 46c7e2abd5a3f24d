"""An inference engine whose operations and tensors are stated by name."""

import numpy as np

import frontend as fe


def test_dense():
    network = fe.Network()
    network.add_op("op1", "Dense", ["x"], ["y"], out_dim=2, bias_term=False, axis=1)
    network.add_op_attr("op1", "weight_1", np.array([2, 0], np.float32))
    network.freeze()
    network.set_input_shape("x", (1, 1, 1, 1))
    network.optimize()

    assert network.execute({"x": np.ones((1, 1, 1, 1), np.float32)})["y"].tolist() == [[2, 0]]
