"""The short ways: NumPy's members on tensors, attributes that are left out, and NumPy's types."""

import numpy as np

import frontend as fe


def test_like_numpy():
    rng = np.random.default_rng(0)
    table, tokens = rng.standard_normal((50, 16), np.float32), rng.integers(0, 50, (4, 10))

    graph = fe.Graph().set_io_data_type(np.float32)
    Table, Tokens = graph.tensor_like(table), graph.tensor_like(tokens)
    Pooled = Table[Tokens[:, 1:]].mean(1) + Table[0]
    Best = graph.softmax(Pooled @ Table.T).reshape(4, 5, 10).max(-1).set_output(True)
    assert Best.shape == (4, 5) and Best.dtype is fe.DataType_t.FLOAT

    odds = np.exp((table[tokens[:, 1:]].mean(1) + table[0]) @ table.T)
    expected = (odds / odds.sum(1, keepdims=True)).reshape(4, 5, 10).max(-1)
    np.testing.assert_allclose(graph.run({Table: table, Tokens: tokens})[Best], expected, rtol=1e-4)
