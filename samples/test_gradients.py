"""`graph.gradients`: of a loss, of a layer for any batch, and around a custom kernel."""

import numpy as np

import frontend as fe

rng = np.random.default_rng(0)
x, w, b, dy = (rng.standard_normal(shape, np.float32) for shape in [(6, 8), (8, 4), (4,), (6, 4)])


def test_a_loss():
    graph = fe.Graph()
    X, W, B = map(graph.tensor_like, (x, w, b))
    dW, dB = graph.gradients(((X @ W + B) ** 2).mean(), [W, B])
    dW.set_output(True)
    dB.set_output(True)

    results, excess = graph.run({X: x, W: w, B: b}), 2 * (x @ w + b) / dy.size
    np.testing.assert_allclose(results[dW], x.T @ excess, atol=1e-5)
    np.testing.assert_allclose(results[dB], excess.sum(0), atol=1e-5)


def test_a_layer_for_any_batch():
    graph, batch = fe.Graph().set_io_data_type(np.float32), fe.Dim("batch", max=8)
    X, dY = (graph.tensor(fe.Tensor_attributes(dim=(batch, width))) for width in (8, 4))
    W = graph.tensor_like(w, "w")
    graph.gradients(graph.relu(X @ W), W, grad_outputs=dY).set_output(True)  # which is named "w::grad"

    for n in (6, 3):
        dw = graph.run({X: x[:n], W: w, dY: dy[:n]})["w::grad"]
        np.testing.assert_allclose(dw, x[:n].T @ (dy[:n] * (x[:n] @ w > 0)), atol=1e-5)


def test_around_a_custom_kernel():
    source = "__global__ void cube(const float* x, float* y) { int i = threadIdx.x; y[i] = x[i] * x[i] * x[i]; }"
    cube = fe.Custom_kernel_attributes().set_source(source, "cube").set_reference(lambda x: x**3)
    graph = fe.Graph()
    B = graph.tensor_like(b)
    Before = graph.sin(B)
    (After,) = graph.custom_kernel([Before], cube.add_output([4], np.float32).set_launch([1], [4]))

    dAfter = graph.gradients(graph.exp(After).sum(), After)
    dBefore = 3 * Before * Before * dAfter  # or a second custom kernel
    dB = graph.gradients(Before, B, dBefore).set_output(True)

    expected = np.exp(np.sin(b) ** 3) * 3 * np.sin(b) ** 2 * np.cos(b)
    np.testing.assert_allclose(graph.run({B: b})[dB], expected, atol=1e-5)
