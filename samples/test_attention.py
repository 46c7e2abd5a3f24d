"""Causal attention, in which four query heads share one head of keys and values."""

import numpy as np

import frontend as fe

BATCH, HEADS, LENGTH, SIZE = 2, 4, 48, 64


def test_causal_attention():
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((BATCH, heads, LENGTH, SIZE)).astype(np.float16) for heads in (HEADS, 1, 1))

    graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF)
    Q, K, V = map(graph.tensor_like, (q, k, v))
    Out, _ = graph.sdpa(Q, K, V, fe.SDPA_attributes().set_attn_scale(SIZE**-0.5).set_causal_mask(True))
    Out.set_output(True)

    out = graph.run({Q: q, K: k, V: v})[Out]

    odds = np.tril(np.exp(q.astype(float) @ k.swapaxes(2, 3) * SIZE**-0.5))
    np.testing.assert_allclose(out, odds / odds.sum(3, keepdims=True) @ v, atol=4e-3)
