"""Reshapes neither split a kernel nor add a copy where they need not."""

import numpy as np
import pytest

import frontend as fe

RNG = np.random.default_rng(0)


def reshape(graph, x, *dims):
    return graph.reshape(x, fe.Reshape_attributes().set_dim(dims))


def check(graph, feeds, expected, handle, kernels):
    for tensor in expected:
        tensor.set_output(True)
    results = graph.run(feeds, handle)
    for tensor, array in expected.items():
        np.testing.assert_allclose(results[tensor], array, atol=1e-4)
    assert f": {kernels} kernel(s)" in graph.explain()


@pytest.mark.parametrize("bias_shape", [(5,), (1, 1, 5), (1,)])
def test_arithmetic_after_a_reshape_joins_the_product(device_handle, bias_shape):
    a, b, bias = (RNG.normal(size=shape).astype(np.float32) for shape in [(6, 8), (8, 5), bias_shape])
    graph = fe.Graph()
    A, B, Bias = map(graph.tensor_like, (a, b, bias))
    Y = graph.tanh(Bias - reshape(graph, A @ B, 2, 3, 5) * 2)
    check(graph, {A: a, B: b, Bias: bias}, {Y: np.tanh(bias - (a @ b).reshape(2, 3, 5) * 2)}, device_handle, 1)


def test_an_operand_along_a_new_axis_moves_the_earlier_work_to_its_shape(device_handle):
    x, column = RNG.normal(size=(6, 3)).astype(np.float32), RNG.normal(size=(3, 1)).astype(np.float32)
    graph = fe.Graph()
    X, Column = map(graph.tensor_like, (x, column))
    Y = reshape(graph, -X, 2, 3, 3) + Column
    check(graph, {X: x, Column: column}, {Y: -x.reshape(2, 3, 3) + column}, device_handle, 1)


def test_arithmetic_on_a_mere_view_stays_with_its_reader(device_handle):
    x, graph = RNG.normal(size=(6, 4)).astype(np.float32), fe.Graph()
    X = graph.tensor_like(x)
    Y = graph.softmax(reshape(graph, X[2:], 2, 8) * 2, fe.Softmax_attributes())
    odds = np.exp(x[2:].reshape(2, 8) * 2)
    check(graph, {X: x}, {Y: odds / odds.sum(1, keepdims=True)}, device_handle, 1)


def test_a_reshape_that_rounds_is_not_skipped(device_handle):
    x, graph = np.full((2, 3), 1.25, np.float32), fe.Graph()
    X = graph.tensor_like(x)
    Y = reshape(graph, reshape(graph, -X, 6).set_data_type(fe.DataType_t.INT32), 3, 2) * 2
    Y.set_output(True)
    assert graph.run({X: x}, device_handle)[Y].tolist() == [[-2, -2]] * 3


def test_a_split_after_a_transpose_undoes_a_merge(device_handle):
    x, graph = RNG.normal(size=(2, 3, 4)).astype(np.float32), fe.Graph()
    X = graph.tensor_like(x)

    def transpose(tensor, *axes):
        return graph.transpose(tensor, fe.Transpose_attributes().set_permutation(axes))

    merged = reshape(graph, transpose(X, 1, 0, 2), 6, 4)  # which alone would take a copy
    Y = graph.softmax(reshape(graph, transpose(merged, 1, 0), 4, 3, 2), fe.Softmax_attributes().set_axis(0))
    odds = np.exp(x.transpose(2, 1, 0))
    check(graph, {X: x}, {Y: odds / odds.sum(0)}, device_handle, 1)
