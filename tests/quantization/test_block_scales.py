"""block_scale_quantize and block_scale_dequantize."""

import ml_dtypes
import numpy as np
import pytest

import frontend as fe
from frontend import DataType_t as Type
from tests.helpers import Net, assert_equal, bfloat16, configure
from tests.quantization.formats import FORMATS, NIBBLES, declared, e2m1, e4m3, e8m0, packed, random_codes

Quantize, Dequantize = fe.Block_scale_quantize_attributes, fe.Block_scale_dequantize_attributes


def quantized(x, form):
    """The codes, scales and zero points of each block of the last axis, computed in float32."""
    is_integer = "int" in np.dtype(form.codes).name
    limits = (ml_dtypes.iinfo if is_integer else ml_dtypes.finfo)(form.codes)
    least, most, x = np.float32(limits.min), np.float32(limits.max), x.reshape(len(x), -1, form.block or x.shape[1])
    low, high = np.minimum(x.min(-1, keepdims=True), 0), np.maximum(x.max(-1, keepdims=True), 0)
    scale = (high - low) / (most - least) if form.zero else np.maximum(high, -low) / most
    if form.scale is e8m0:
        scale = 2 ** np.ceil(np.log2(np.maximum(scale, 2.0**-127), dtype=np.float64))
    scale = scale.astype(form.scale or np.float32)
    divisor = np.where(scale.astype(np.float32) == 0, 1, scale.astype(np.float32))
    zero = np.rint(least - low / divisor) if form.zero else np.zeros_like(low)
    codes = np.rint(x / divisor) + zero if is_integer else x / divisor
    return codes.clip(least, most).astype(form.codes).reshape(len(x), -1), scale[..., 0], zero[..., 0]


def attributes_of(form):
    attributes = Quantize(
        data_type=form.codes, scale_data_type=form.scale or np.float32, has_zero_point=bool(form.zero)
    )
    return attributes.set_block_size(form.block) if form.block else attributes


@pytest.mark.parametrize("name", ["int8", "fp8", "mxfp8", "uint4", "mxfp4", "nvfp4"])
def test_each_format_there_and_back(handle, name):
    net, form = Net(), FORMATS[name]
    x = (net.rng.standard_normal((4, 256)) * [[0], [0.1], [1], [50]] + [[0], [1], [0], [0]]).astype(np.float32)
    results = net.graph.block_scale_quantize(net.input(x), attributes_of(form))
    *found, back = net.run(handle, *results, net.graph.block_scale_dequantize(*results))
    codes, scale, zero = quantized(x, form)
    for actual, expected in zip(found, (packed(codes), scale, zero), strict=False):
        assert_equal(actual, expected)
    steps, zero = (each.astype(np.float32).repeat(form.block or 256, 1) for each in (scale, zero))
    assert_equal(back, (codes.astype(np.float32) - zero) * steps)
    assert np.linalg.norm(back - x) < (0.15 if form.codes in NIBBLES else 0.04) * np.linalg.norm(x)


@pytest.mark.parametrize(
    ("settings", "block"),
    [
        ({"block_size": 4, "axis": 1}, (1, 4, 1)),
        ({"block_size": (4, 8)}, (1, 4, 8)),
        ({"axis": 0}, (3, 1, 1)),
        ({"block_size": (99, 99, 99)}, (3, 10, 12)),
    ],
)
def test_blocks_along_any_axes_and_short_ones(handle, settings, block):
    net = Net()
    x = net.feeds[X := net.random((3, 10, 12))]
    codes, scale = net.graph.block_scale_quantize(X, configure(Quantize(data_type=np.int8), **settings))
    found = net.run(
        handle, codes, scale, net.graph.block_scale_dequantize(codes, scale, 0, configure(Dequantize(), **settings))
    )
    steps = np.zeros_like(x)
    for index in np.ndindex(found[1].shape):
        part = tuple(slice(i * size, (i + 1) * size) for i, size in zip(index, block, strict=True))
        steps[part] = np.abs(x[part]).max() / np.float32(127)
        assert found[1][index] == steps[part].flat[0]
    assert_equal(found[0], np.rint(x / steps))
    assert_equal(found[2], np.rint(x / steps) * steps)


def test_a_nan_reaches_its_block_and_no_other(handle):
    net = Net()
    results = net.graph.block_scale_quantize(net.input([[1, np.nan, 3, 6]]), Quantize(data_type=e2m1, block_size=[2]))
    assert_equal(net.run(handle, net.graph.block_scale_dequantize(*results)), [[np.nan, np.nan, 3, 6]])


@pytest.mark.parametrize(("name", "kernels"), [("fp8", 1), ("mxfp8", 1), ("mxfp4", 2)])
def test_quantizing_joins_its_producer(name, kernels):
    """Packing two codes into a byte takes a kernel more."""
    graph = fe.Graph().set_io_data_type(Type.BFLOAT16)
    gate, up = (graph.tensor(fe.Tensor_attributes(dim=(512, 4096))) for _ in range(2))
    for tensor in graph.block_scale_quantize(graph.swish(gate) * up, attributes_of(FORMATS[name])):
        tensor.set_output(True)
    assert len(graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan().launched) == kernels


def test_dequantizing_four_bits_is_one_kernel():
    net = Net(bfloat16)
    codes, scale = declared(net, random_codes(net.rng, (64, 256), e2m1)), net.random((64, 16), dtype=e4m3)
    (net.graph.block_scale_dequantize(codes, scale) * 0.5).set_output(True)
    assert len(net.graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan().launched) == 1


def test_named_sizes_and_files(real_handle):
    graph, form = fe.Graph().set_io_data_type(Type.FLOAT), FORMATS["mxfp4"]
    X = graph.tensor(fe.Tensor_attributes(name="x", dim=(fe.Dim("rows", min=2, max=7), 64)))
    codes, scale = graph.block_scale_quantize(X, attributes_of(form))
    codes.set_output(True).set_name("codes"), scale.set_output(True).set_name("scale")
    signs = graph.constant(np.tile([-1, 9], 32)).set_data_type(Type.INT4)  # which saturates
    (X * signs).set_output(True).set_name("y")
    copies = [graph, fe.Graph().deserialize(graph.to_json())]
    copies += [fe.Graph().deserialize(graph.build(real_handle).serialize(), real_handle)]
    for rows, copy in zip((2, 7, 5), copies, strict=True):
        x = np.random.default_rng(0).standard_normal((rows, 64), np.float32)
        found, (codes, scale, _) = copy.run({"x": x}, real_handle), quantized(x, form)
        for name, expected in {
            "codes": packed(codes),
            "scale": scale,
            "y": x * np.tile([-1, 7], 32).astype("f"),
        }.items():
            assert_equal(found[name], expected)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda g, x: g.block_scale_quantize(x, Quantize()), "call set_data_type"),
        (lambda g, x: g.block_scale_quantize(x, Quantize(data_type=np.float16)), "codes are INT4, .* not HALF"),
        (lambda g, x: g.block_scale_quantize(x, Quantize(data_type=e4m3, has_zero_point=True)), "only integer codes"),
        (
            lambda g, x: g.block_scale_quantize(x, Quantize(data_type=e4m3, scale_data_type=np.int8)),
            "scales are floats",
        ),
        (lambda g, x: g.block_scale_quantize(x, Quantize(data_type=e4m3, block_size=(2, 2), axis=0)), "more axes"),
        (lambda g, x: [g.block_scale_dequantize(x, x[:, :5])], "do not divide .* call set_block_size"),
        (lambda g, x: [g.block_scale_dequantize(x, x[:, :4], x[:, :2])], "does not broadcast"),
        (lambda g, x: [g.block_scale_dequantize(x, x[:, :4], None, Dequantize(block_size=[4]))], r"\(2, 3\) blocks"),
    ],
)
def test_errors(declare, message):
    net = Net()
    with pytest.raises(fe.FrontendError, match=message):
        declare(net.graph, net.random((2, 12)))[0].set_output(True)
        net.graph.validate()
