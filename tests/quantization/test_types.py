"""The types of 4 bits and FP8_E8M0, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch

import frontend as fe
from frontend import DataType_t as Type
from tests.helpers import Net, assert_equal
from tests.quantization.formats import NIBBLES, declared, e2m1, e5m2, e8m0, packed, random_codes

RANGES = {ml_dtypes.int4: (-8, 7), ml_dtypes.uint4: (0, 15), e2m1: (-6, 6)}


def nearest(x, dtype):
    x = np.nan_to_num(x).clip(*RANGES[dtype])
    return (x if dtype is e2m1 else np.rint(x)).astype(dtype)


@pytest.mark.parametrize("dtype", NIBBLES)
def test_four_bits_are_read_rounded_and_written(handle, dtype):
    net, own = Net(), Type[NIBBLES[dtype]]
    rows, columns = (random_codes(net.rng, (6, 34), dtype) for _ in range(2))
    steps = np.arange(-40, 72, dtype=np.float32) / 4  # with every tie, and its neighbours
    x = np.concatenate([steps, np.nextafter(steps, 99), np.nextafter(steps, -99), [np.nan, np.inf, -np.inf, 1e-40]])
    x, X = x.reshape(2, -1), net.input(x.reshape(2, -1))
    total = declared(net, rows) * 16 + declared(net, columns, stride=(1, 6), axis=0)
    written, across, virtual = (net.graph.identity(X).set_data_type(own) for _ in range(3))
    found = net.run(handle, total, written, across.set_stride((1, 2)), virtual * 2, written + 1)
    assert_equal(found[0], rows.astype(np.float32) * 16 + columns.astype(np.float32))
    assert (written.shape, written.dtype, found[1].dtype) == (x.shape, own, np.uint8)
    expected = nearest(x, dtype)
    assert_equal(found[1], packed(expected))
    assert_equal(found[2], packed(expected, axis=0))
    assert_equal(found[3], expected.astype(np.float32) * 2)
    assert_equal(found[4], expected.astype(np.float32) + 1)


def test_the_first_element_has_the_low_bits_as_in_onnx(cpu_handle):
    onnx = pytest.importorskip("onnx")
    stored = np.frombuffer(onnx.numpy_helper.from_array(np.array([1, -2, 7, -8], ml_dtypes.int4)).raw_data, np.uint8)
    graph = fe.Graph().set_io_data_type(Type.FLOAT)
    y = (graph.tensor_like(stored, "x", packed=Type.INT4) * 1.0).set_output(True)
    assert graph.run({"x": stored}, cpu_handle)[y].tolist() == [1, -2, 7, -8]


def test_pytorchs_pairs_of_fp4_are_bytes(real_handle):
    stored = torch.tensor([[0x21, 0xF7], [0x09, 0x54]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    graph = fe.Graph().set_io_data_type(Type.FLOAT)
    x = graph.tensor_like(stored := stored.to(real_handle.device).T)
    assert (x.shape, x.get_stride(), x.dtype) == ((4, 2), [1, 4], Type.FP4_E2M1)
    y = (x * 1.0).set_output(True)
    assert graph.run({x: stored}, real_handle)[y].T.tolist() == [[0.5, 1, 6, -6], [-0.5, 0, 2, 3]]


def test_e8m0_is_a_power_of_two_that_is_never_too_small(handle):
    net, every = Net(), np.arange(256, dtype=np.uint8).view(e8m0)
    x = np.array([0, 1e-45, 2.0**-127, 6e-39, 0.75, 1, 1.0000001, -3, 2.0**127, 3e38, np.inf, np.nan])
    wide, narrow = net.graph.identity(declared(net, every)), net.graph.identity(net.input(x)).set_data_type(e8m0)
    found = net.run(handle, wide, narrow)
    assert_equal(found[0], every.astype(np.float32))
    assert found[1].view(np.uint8).tolist() == [0, 0, 0, 1, 127, 127, 128, 129, 254, 254, 254, 255]


def test_a_copy_of_fp8_keeps_its_infinities(handle):
    net = Net(e5m2)
    x = np.array([[1, np.inf, 3], [-np.inf, 5, np.nan]])
    assert_equal(net.run(handle, net.input(x).mT.reshape(6)), x.T.reshape(6))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dim": (4, 5)}, "two elements share a byte"),
        ({"dim": (4, 6), "stride": (7, 1)}, "the other strides must be even"),
        ({"dim": (4, 6), "stride": (12, 2)}, "needs a stride of 1"),
        ({"dim": (1,), "is_pass_by_value": True}, "cannot be passed by value"),
    ],
)
def test_layouts_that_split_a_byte_are_refused(settings, message):
    graph = fe.Graph()
    (graph.tensor(fe.Tensor_attributes(data_type=Type.INT4, **settings)) + 1).set_output(True)
    with pytest.raises(fe.FrontendError, match=message):
        graph.validate()


def test_other_mistakes_are_named(cpu_handle):
    graph = fe.Graph()
    with pytest.raises(fe.FrontendError, match="as uint8, two to a byte"):
        graph.tensor_like(np.zeros(4, ml_dtypes.int4))
    with pytest.raises(fe.FrontendError, match="not INT8 with INT4"):
        graph.tensor_like(np.zeros(4, np.int8), packed=Type.INT4)
    (graph.tensor_like(np.zeros((2, 4), np.uint8), "x", packed=ml_dtypes.int4) + 1).set_output(True)
    assert "INT4" in str(graph)
    with pytest.raises(fe.FrontendError, match="io_data_type cannot be INT4"):
        graph.set_io_data_type(Type.INT4).validate()
    with pytest.raises(fe.FrontendError, match=r"has shape \(2, 4\), but its array has shape \(2, 8\)"):
        graph.set_io_data_type(Type.INT8).run({"x": np.zeros((2, 8), np.uint8)}, cpu_handle)
