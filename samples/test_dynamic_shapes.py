"""One graph for every batch size. The batch is an argument of the kernels, so a new one seldom compiles anything."""

import numpy as np

import frontend as fe


def test_any_batch():
    graph = fe.Graph().set_io_data_type(fe.DataType_t.FLOAT).set_dynamic_shape_enabled(True)
    X = graph.tensor(fe.Tensor_attributes().set_dim([64, 10]))  # a typical shape
    Y = graph.softmax(X, fe.Softmax_attributes()).set_output(True)

    for batch in (64, 7, 300):
        x = np.random.default_rng(batch).standard_normal((batch, 10), np.float32)

        y = graph.run({X: x})[Y]

        np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
