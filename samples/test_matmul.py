"""A batched matmul with a bias and a ReLU, which a GPU runs as one kernel."""

import numpy as np

import frontend as fe


def test_matmul_bias_relu():
    rng = np.random.default_rng(0)
    a, b, bias = (rng.standard_normal(shape).astype(np.float16) for shape in [(4, 32, 64), (1, 64, 48), (48,)])

    graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF)
    A, B, Bias = map(graph.tensor_like, (a, b, bias))
    C = graph.matmul(A, B, fe.Matmul_attributes())  # or A @ B. The batch of B broadcasts
    Y = graph.relu(C + Bias).set_output(True)

    y = graph.run({A: a, B: b, Bias: bias})[Y]

    np.testing.assert_allclose(y, np.maximum(a.astype(float) @ b + bias, 0), rtol=1e-3, atol=1e-4)
