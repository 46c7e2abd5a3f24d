"""Parts of language models: rotary embedding, a causal convolution with its state, and the loss."""

import numpy as np
import torch
import torch.nn.functional as F

import frontend as fe


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_rope_and_its_gradient():
    q = random(1, 2, 5, 16)  # batch, heads, positions, head size
    angles = np.outer(np.arange(5), 10000 ** -(np.arange(8) / 8)).astype(np.float32)  # positions, pairs
    graph, attributes = fe.Graph(), fe.Rope_attributes()
    Q, Cos, Sin = graph.tensor_like(q), graph.constant(np.cos(angles)), graph.constant(np.sin(angles))
    Turned = graph.rope(Q, Cos, Sin, attributes).set_output(True)
    Back = graph.rope_backward(Turned, Cos, Sin, attributes).set_output(True)

    results = graph.run({Q: q})

    expected = (q[..., :8] + 1j * q[..., 8:]) * np.exp(1j * angles)
    np.testing.assert_allclose(results[Turned], np.concatenate([expected.real, expected.imag], -1), atol=1e-5)
    np.testing.assert_allclose(results[Back], q, atol=1e-5)  # the gradient of a turn is the turn back


def test_a_causal_convolution_all_at_once_and_step_by_step():
    x, weight, bias = random(2, 8, 6), random(8, 4), random(8)  # x is batch, channels, length
    attributes = fe.Causal_conv1d_attributes().set_activation("silu")
    whole = fe.Graph()
    X = whole.tensor_like(x)
    Y = whole.causal_conv1d(X, whole.constant(weight), whole.constant(bias), attributes).set_output(True)
    y = whole.run({X: x})[Y]

    step, state = fe.Graph(), np.zeros((2, 8, 3), np.float32)
    Column, State = step.tensor_like(random(2, 8, 1)), step.tensor_like(state)
    Y, Next = step.causal_conv1d_update(Column, State, step.constant(weight), step.constant(bias), attributes)
    Y.set_output(True), Next.set_in_place(State)
    for position in range(6):
        results = step.run({Column: x[..., position : position + 1], State: state})
        state = results[Next]
        np.testing.assert_allclose(results[Y][..., 0], y[..., position], atol=1e-5)


def test_the_loss_with_and_without_the_logits():
    x, weight, labels = random(4, 16), random(50, 16), np.array([3, 49, -100, 0])  # -100 is ignored
    graph = fe.Graph()
    X, W, Labels = map(graph.tensor_like, (x, weight, labels))
    Logits = X @ graph.transpose(W, fe.Transpose_attributes().set_permutation([1, 0]))
    Plain = graph.cross_entropy(Logits, Labels, fe.Cross_entropy_attributes().set_label_smoothing(0.1))
    attributes = fe.Linear_cross_entropy_attributes().set_label_smoothing(0.1)
    Loss, DX, DW, _ = graph.linear_cross_entropy(X, W, None, Labels, attributes, dloss=1.0)
    outputs = [tensor.set_output(True) for tensor in (Plain, Loss, DX, DW)]

    results = graph.run({X: x, W: weight, Labels: labels})

    leaves = [torch.tensor(array, requires_grad=True) for array in (x, weight)]
    loss = F.cross_entropy(F.linear(*leaves), torch.tensor(labels), label_smoothing=0.1)
    for tensor, expected in zip(outputs, [loss, loss, *torch.autograd.grad(loss, leaves)], strict=True):
        np.testing.assert_allclose(results[tensor], expected.detach(), atol=1e-4)
