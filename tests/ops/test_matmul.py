import numpy as np
import pytest
import torch.nn.functional as F

import frontend as fe
from tests.helpers import FLOATS, Net, assert_close, assert_equal, column_major, gapped, row_major


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5, 7), (7, 3)),
        ((1, 1, 1), (1, 1, 1)),
        ((3, 4, 5), (3, 5, 6)),
        ((3, 4, 5), (1, 5, 6)),
        ((1, 4, 5), (3, 5, 1)),
        ((2, 1, 4, 5), (1, 3, 5, 2)),
        ((1, 67, 35), (1, 35, 70)),
    ],
)
def test_shapes(handle, a_shape, b_shape):
    net = Net()
    A, B = net.random(a_shape), net.random(b_shape)
    a, b = net.exact(A, B)
    assert_close(net.run(handle, net.matmul(A, B)), a @ b)


@pytest.mark.parametrize(
    ("a_layout", "b_layout", "c_layout"),
    [(row_major, column_major, row_major), (column_major, row_major, column_major), (gapped, gapped, gapped)],
)
def test_layouts(handle, a_layout, b_layout, c_layout):
    net = Net(np.float16)
    A, B = net.random((2, 8, 16), a_layout), net.random((2, 16, 24), b_layout)
    a, b = net.exact(A, B)
    assert_close(net.run(handle, net.matmul(A, B).set_stride(c_layout((2, 8, 24)))), a @ b)


@pytest.mark.parametrize("dtype", FLOATS)
def test_types_with_row_and_column_operands(handle, dtype):
    net = Net(dtype)
    A, B, Bias, Scale = (net.random(shape) for shape in [(2, 5, 16), (1, 16, 8), (1, 1, 8), (2, 5, 1)])
    a, b, bias, scale = net.exact(A, B, Bias, Scale)
    y = net.run(handle, net.op("MUL", net.op("GELU_FWD", net.op("ADD", net.matmul(A, B), Bias)), Scale))
    assert y.dtype == dtype
    assert_close(y, F.gelu(a @ b + bias) * scale)


def test_int8_accumulates_in_int32(handle):
    net = Net(np.int8)
    A, B = (net.input(net.rng.integers(-128, 128, shape)) for shape in [(1, 5, 32), (1, 32, 3)])
    a, b = net.exact(A, B)
    C = net.matmul(A, B, compute_data_type=fe.DataType_t.INT32).set_data_type(fe.DataType_t.INT32)
    assert_equal(net.run(handle, C), a @ b)


def test_half_accumulates_in_float(handle):
    net = Net(np.float16)
    C = net.matmul(net.input(np.ones((1, 1, 4096))), net.input(np.ones((1, 4096, 8))))
    assert_equal(net.run(handle, C), np.full((1, 1, 8), 4096))


def test_float_is_not_tf32(handle):
    net = Net()
    A = net.input(np.full((1, 8, 64), 2049))
    assert_equal(net.run(handle, net.matmul(A, net.input(np.eye(64)[None]))), net.feeds[A])


def test_one_tensor_as_both_operands(handle):
    net = Net()
    A = net.random((2, 4, 4))
    (a,) = net.exact(A)
    assert_close(net.run(handle, net.matmul(A, A)), a @ a)


@pytest.mark.parametrize("engine", ["implicit_gemm_wgmma", "implicit_gemm_mma"])
@pytest.mark.parametrize("columns", [7, 33, 70, 100, 131])
def test_results_whose_rows_start_anywhere(device_handle, engine, columns):
    net = Net(np.float16)
    net.graph.select_engines([engine])
    A, B = net.integers((2, 37, 16)), net.integers((2, 16, columns), column_major)
    Bias, Residual = net.integers((1, 1, columns)), net.integers((2, 37, columns))
    a, b, bias, residual = net.exact(A, B, Bias, Residual)
    Wide = (net.matmul(A, B) + Bias).set_data_type(fe.DataType_t.FLOAT)
    wide, y = net.run(device_handle, Wide, net.graph.relu(Wide + Residual))
    assert_equal(wide, a @ b + bias)
    assert_equal(y, (a @ b + bias + residual).relu())


@pytest.mark.parametrize("engine", ["implicit_gemm_wgmma", "implicit_gemm_mma"])
@pytest.mark.parametrize("columns", [70, 131])
def test_inputs_of_the_epilogue_that_are_not_staged(device_handle, engine, columns):
    net, shape = Net(np.float16), (2, 37, columns)
    net.graph.select_engines([engine])
    A, B = net.integers((2, 37, 16)), net.integers((2, 16, columns), column_major)
    inputs = [net.integers(shape, *each) for each in [(row_major, "f4"), (column_major, "f2"), (gapped, "i1")]]
    a, b, residual, factor, offset = net.exact(A, B, *inputs)
    Y = ((net.matmul(A, B) + inputs[0]) * inputs[1] - inputs[2]).set_data_type(fe.DataType_t.FLOAT)
    assert_equal(net.run(device_handle, Y.set_stride(row_major(shape))), (a @ b + residual) * factor - offset)
    assert "HOISTED_WORDS = 4;" in net.graph.get_cuda_source(0)
