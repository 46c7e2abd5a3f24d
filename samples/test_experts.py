"""A mixture-of-experts layer. The router, the sorting and both products are one graph, which serves any routing."""

import numpy as np

import frontend as fe

TOKENS, WIDTH, HIDDEN, EXPERTS, TOP_K = 24, 16, 32, 4, 2
Mode = fe.MoeGroupedMatmulMode_t


def test_a_layer():
    rng = np.random.default_rng(0)
    shapes = [(TOKENS, WIDTH), (WIDTH, EXPERTS), (EXPERTS, WIDTH, 2 * HIDDEN), (EXPERTS, HIDDEN, WIDTH)]
    x, router, gate_up, down = arrays = [rng.standard_normal(shape, np.float32) / 4 for shape in shapes]

    graph = fe.Graph()
    X, Router, Gate_up, Down = tensors = list(map(graph.tensor_like, arrays))
    Scores, Chosen = graph.topk(graph.softmax(X @ Router, fe.Softmax_attributes()), fe.Topk_attributes().set_k(TOP_K))

    # Sorting the choices by expert puts each expert's rows together. A row's old position gives its token and choice.
    Sorted, Order = graph.sort(graph.reshape(Chosen, fe.Reshape_attributes(dim=[TOKENS * TOP_K])), fe.Sort_attributes())
    Index, Ks = Order // TOP_K, Order % TOP_K
    Are_before = Sorted < graph.constant(np.arange(EXPERTS, dtype=np.int32)[:, None])
    counting = fe.Reduction_attributes().set_mode(fe.ReductionMode_t.ADD).set_axes([1])
    Starts = graph.reduction(Are_before, counting).set_data_type(fe.DataType_t.INT32)

    Both = graph.moe_grouped_matmul(X, Gate_up, Starts, Index, None, fe.Moe_grouped_matmul_attributes(mode=Mode.GATHER))
    Hidden = graph.swish(Both[:, :HIDDEN]) * Both[:, HIDDEN:]
    combining = fe.Moe_grouped_matmul_attributes(mode=Mode.COMBINE)
    Y = graph.moe_grouped_matmul(Hidden, Down, Starts, Index, Ks, combining, top_k_scores=Scores).set_output(True)

    y = graph.run(dict(zip(tensors, arrays, strict=True)))[Y]

    scores = np.exp(x @ router) / np.exp(x @ router).sum(1, keepdims=True)
    scores *= scores >= np.sort(scores)[:, -TOP_K, None]
    gate, up = np.split(x @ gate_up, 2, axis=2)  # every expert, on every token
    assert np.allclose(y, np.einsum("te,etw->tw", scores, (gate / (1 + np.exp(-gate)) * up) @ down), atol=1e-5)
