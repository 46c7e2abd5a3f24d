"""Layer norm with its statistics, and a residual sum with RMS norm, which a GPU runs as one kernel."""

import numpy as np

import frontend as fe

rng = np.random.default_rng(0)
x, residual = rng.standard_normal((2, 16, 128), np.float32)
scale, bias = rng.standard_normal((2, 1, 128), np.float32)


def test_layernorm():
    graph = fe.Graph()
    X, Scale, Bias = map(graph.tensor_like, (x, scale, bias))
    Y, Mean, _ = graph.layernorm(X, Scale, Bias, fe.Layernorm_attributes().set_epsilon(1e-5))
    Y.set_output(True)
    Mean.set_output(True)

    results = graph.run({X: x, Scale: scale, Bias: bias})

    mean, variance = x.mean(1, keepdims=True), x.var(1, keepdims=True)
    np.testing.assert_allclose(results[Mean], mean, atol=1e-6)
    np.testing.assert_allclose(results[Y], (x - mean) / np.sqrt(variance + 1e-5) * scale + bias, atol=1e-5)


def test_residual_and_rmsnorm():
    graph = fe.Graph()
    X, Residual, Scale = map(graph.tensor_like, (x, residual, scale))
    Y, _ = graph.rmsnorm(X + Residual, Scale, fe.Rmsnorm_attributes())
    Y.set_output(True)

    y = graph.run({X: x, Residual: residual, Scale: scale})[Y]

    total = x + residual
    np.testing.assert_allclose(y, total / np.sqrt((total**2).mean(1, keepdims=True) + 1e-5) * scale, atol=1e-5)
