"""A transposed convolution is `conv_dgrad`. It runs directly, or as a matmul and a kernel that sums the patches."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import frontend as fe

ROUTES = {"directly": ["implicit_gemm", "direct"], "matmul and col2im": ["explicit_gemm"]}

# Small multiples of a power of two: float32 sums are then exact in any order, and the routes must agree to the bit.
rng = np.random.default_rng(0)
IMAGE = rng.integers(-8, 9, (16, 448, 2, 2)).astype(np.float32)
FILTER = rng.integers(-8, 9, (448, 256, 4, 4)).astype(np.float32) / 8
SLOPES = rng.integers(1, 8, (1, 256, 1, 1)).astype(np.float32) / 8


def prelu(graph: fe.Graph, X: fe.Tensor_attributes, slopes: np.ndarray) -> fe.Tensor_attributes:
    def pointwise(mode, *inputs):
        return graph.pointwise(*inputs, fe.Pointwise_attributes().set_mode(mode))

    scaled = pointwise(fe.PointwiseMode_t.MUL, X, graph.constant(slopes))
    is_positive = pointwise(fe.PointwiseMode_t.CMP_GT, X, graph.constant(np.zeros(1, np.float32)))
    return pointwise(fe.PointwiseMode_t.BINARY_SELECT, X, scaled, is_positive)


@pytest.mark.parametrize("with_prelu", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_transposed_convolution(route, with_prelu):
    graph = fe.Graph().set_io_data_type(fe.DataType_t.FLOAT)
    X, W = graph.tensor_like(IMAGE), graph.tensor_like(FILTER)
    Y = graph.conv_dgrad(X, W, fe.Conv_attributes().set_stride([2, 2]).set_padding([1, 1]))
    if with_prelu:
        Y = prelu(graph, Y, SLOPES)
    Y.set_output(True)

    y = graph.select_engines(ROUTES[route]).run({X: IMAGE, W: FILTER})[Y]

    expected = F.conv_transpose2d(torch.tensor(IMAGE).double(), torch.tensor(FILTER).double(), stride=2, padding=1)
    if with_prelu:
        expected = F.prelu(expected, torch.tensor(SLOPES).double().ravel())
    assert ("explicit_gemm" in graph.explain()) == (route == "matmul and col2im")
    assert y.shape == (16, 256, 4, 4)
    np.testing.assert_array_equal(y, expected.numpy())
