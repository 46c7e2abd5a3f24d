"""Attention on FP8: a training step with a scale for each tensor, and decoding from a cache in FP8."""

import numpy as np
from ml_dtypes import float8_e4m3fn

import frontend as fe

HEADS, LENGTH, SIZE = 2, 48, 64
LARGEST = 448  # in FP8_E4M3


def quantized(x):
    """The numbers in FP8, and the descale that brings them back."""
    descale = float(np.abs(x).max()) / LARGEST
    return (x / descale).astype(float8_e4m3fn), descale


def weights_of(q, k):
    odds = np.exp(q @ k.swapaxes(2, 3) * SIZE**-0.5)
    return odds / odds.sum(3, keepdims=True)


def assert_near(actual, expected):
    assert np.linalg.norm(actual - expected) < 0.08 * np.linalg.norm(expected)


def test_both_passes():
    q, k, v, do = np.random.default_rng(0).standard_normal((4, 1, HEADS, LENGTH, SIZE))
    stored, (*descales, descale_do) = zip(*map(quantized, (q, k, v, do)), strict=True)

    graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF)  # of the results
    inputs = Q, K, V, dO = list(map(graph.tensor_like, stored))
    forward = fe.SDPA_attributes().set_attn_scale(SIZE**-0.5).set_generate_stats(True)
    Out, Stats, _, AmaxOut = graph.sdpa_fp8(Q, K, V, *descales, attributes=forward)
    # In training, these two would come from the amaxes of the step before.
    scale_s, scale_dp = LARGEST, 128
    _, _, dV, *_ = graph.sdpa_fp8_backward(
        *(Q, K, V, Out, dO, Stats, *descales),
        descale_o=1,
        descale_do=descale_do,
        descale_s=1 / scale_s,
        descale_dp=1 / scale_dp,
        scale_s=scale_s,
        scale_dq=1,
        scale_dk=1,
        scale_dv=1,
        scale_dp=scale_dp,
        attributes=fe.SDPA_backward_attributes().set_attn_scale(SIZE**-0.5),
    )
    for tensor in (Out, AmaxOut, dV):
        tensor.set_output(True)

    results = graph.run(dict(zip(inputs, stored, strict=True)))

    assert_near(results[Out], weights_of(q, k) @ v)
    assert_near(results[dV], weights_of(q, k).swapaxes(2, 3) @ do)
    np.testing.assert_allclose(results[AmaxOut], np.abs(results[Out]).max(), rtol=1e-3)


def test_a_cache_in_fp8():
    rng = np.random.default_rng(0)
    q = rng.standard_normal((1, HEADS, 1, SIZE)).astype(np.float16)
    k, v = rng.standard_normal((2, 1, 1, LENGTH, SIZE))
    (keys, descale_k), (values, descale_v) = quantized(k), quantized(v)

    graph = fe.Graph().set_io_data_type(fe.DataType_t.HALF)
    Q, K, V = map(graph.tensor_like, (q, keys, values))
    attributes = fe.SDPA_attributes().set_attn_scale(SIZE**-0.5).set_descale_k(descale_k).set_descale_v(descale_v)
    Out = graph.sdpa(Q, K, V, attributes)[0].set_output(True)

    assert_near(graph.run({Q: q, K: keys, V: values})[Out], weights_of(q, k) @ v)
