"""What a user's type checker must accept, and refuse. mypy reads it; nothing runs it."""

from typing import assert_type

import numpy as np

import frontend as fe

Tensor = fe.Tensor_attributes

graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF).set_compute_data_type(fe.DataType_t.FLOAT)
assert_type(graph, fe.Graph)
X = graph.tensor(Tensor().set_name("x").set_dim([8, 8, 56, 56]).set_stride([25088, 1, 448, 8]))
C = graph.conv_fprop(
    X, graph.constant(np.ones(1)), fe.Conv_attributes().set_name("c").set_stride([1, 1]).set_padding([1, 1])
)
assert_type(graph.relu(2 * C + 0.5, negative_slope=0.1, name="relu").set_output(True), Tensor)
assert_type(graph.pointwise(C, 1, fe.Pointwise_attributes().set_mode(fe.PointwiseMode_t.ADD)), Tensor)
assert_type((-C @ C[..., 1:] > 0) & ~C, Tensor)

Y, Index = graph.resample(C, fe.Resample_attributes().set_stride([2, 2]).set_window([2, 2]).set_generate_index(True))
Index.set_output(True).set_data_type(fe.DataType_t.INT8)
_, Mean, _ = graph.groupnorm(Y, None, None, fe.Groupnorm_attributes().set_epsilon(1e-3).set_groups(2))
Mean.set_output(True)
attention = fe.SDPA_attributes().set_causal_mask(True).set_generate_stats(True).set_score_mod(lambda _, s: s / 2)
assert_type(graph.sdpa(X, X, X, attention)[0], Tensor)

assert_type(graph.softmax(X[0, :, None].T.reshape(-1, 8).mean(1, keepdims=True)).set_data_type(np.float16), Tensor)
assert_type(graph.gradients(C.sum(), X), Tensor)
assert_type(graph.gradients([C, Y], [X, C], [1, Y]), list[Tensor])

built = graph.validate().build_operation_graph(fe.create_handle().set_stream(0)).create_plans([fe.HeurMode_t.A])
assert_type(built.check_support().build_plans().execute({X: np.ones(1), "y": 0}).profile().steps[0].tflops, float)

# In strict mode, an ignore that is not needed is an error.
graph.add(X)  # type: ignore[call-arg]
graph.relu(X, slope=0.1)  # type: ignore[call-arg]
graph.conv_fprop(X, X, fe.Matmul_attributes())  # type: ignore[arg-type]
fe.Conv_attributes().set_window([2, 2])  # type: ignore[attr-defined]
Index.set_outptu(True)  # type: ignore[union-attr]
