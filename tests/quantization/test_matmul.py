"""A few rows times quantized weights run in one kernel, which gives the weights exactly as the graph rounds them."""

import ml_dtypes
import numpy as np
import pytest

import frontend as fe
from frontend import DataType_t as Type
from tests.helpers import Net, assert_close, assert_equal, bfloat16
from tests.quantization.formats import FORMATS, declared, e2m1, e4m3, e5m2, e8m0, random_codes, random_weights

ENGINE = "quantized_matmul"


def picking(net, rows, k):
    """Rows of one 1 each, so that the product shows single weights. Returns the tensor, and their positions."""
    positions = np.linspace(0, k - 1, rows).astype(int)
    return net.input(np.eye(k)[positions]), positions


def streamed(net, handle, y):
    net.graph.select_engines([ENGINE])
    result = net.run(handle, y)
    assert net.graph.compilation.plan().launched[-1] == "matmul_quantized"
    return result


@pytest.mark.parametrize(("number", "name"), list(enumerate(FORMATS)))
def test_each_format(device_handle, number, name):
    net, k = Net([bfloat16, np.float16][number % 2]), 384
    tensors, weights = random_weights(net, FORMATS[name], (19, k))
    x, positions = picking(net, 31, k)
    assert_equal(streamed(net, device_handle, x @ net.graph.block_scale_dequantize(*tensors).mT), weights.T[positions])


def test_wide_warps(device_handle, monkeypatch):
    monkeypatch.setattr("frontend.backends.gpu.gemm.quantized.SHAPES", ())
    net, k, columns = Net(bfloat16), 640, 64 * device_handle.backend.target.sms + 5
    tensors, weights = random_weights(net, FORMATS["mxfp4"], (columns, k))
    x, positions = picking(net, 13, k)
    assert_equal(streamed(net, device_handle, x @ net.graph.block_scale_dequantize(*tensors).mT), weights.T[positions])


@pytest.mark.parametrize(
    ("codes", "dtype"),
    [(np.int8, np.float16), (np.uint8, bfloat16), (e4m3, np.float16), (e5m2, bfloat16), (e2m1, np.float16)],
)
def test_every_code(device_handle, codes, dtype):
    """NaN and infinity too. K ends inside a warp's step."""
    net, stored = Net(dtype), np.zeros((256, 96), np.uint8)
    stored[:, 95] = np.arange(256) % (16 if codes is e2m1 else 256)
    weights = net.graph.identity(declared(net, stored.view(codes)))
    y = streamed(net, device_handle, net.input(np.ones((1, 96))) @ weights.mT)
    assert_equal(y[0], stored[:, 95].view(codes))


SPELLINGS = {
    "rounded at each step": (
        lambda net, q, s, z: ((q.reshape(40, 4, 64) - z).set_data_type(bfloat16) * s).reshape(40, 256).mT,
        lambda q, s, z: (q - z).astype(bfloat16).astype("f") * s,
    ),
    "an offset after the scale": (
        lambda net, q, s, z: (s * (q.reshape(40, 4, 64) - 8) + z).reshape(40, 256).mT,
        lambda q, s, z: s * (q - 8) + z,
    ),
    "transposed first, and a second scale": (
        lambda net, q, s, z: (q.mT.reshape(4, 64, 40) * s.permute(1, 2, 0) / 3).reshape(256, 40),
        lambda q, s, z: q * s / np.float32(3),
    ),
}


@pytest.mark.parametrize("codes", [np.int8, ml_dtypes.uint4])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings(device_handle, spelling, codes):
    net, (declare, formula) = Net(bfloat16), SPELLINGS[spelling]
    q, (x, positions) = random_codes(net.rng, (40, 256), codes), picking(net, 7, 256)
    scale, zero = (net.random((40, 4, 1)) for _ in range(2))
    y = streamed(net, device_handle, x @ declare(net, declared(net, q), scale, zero))
    weights = formula(q.astype("f").reshape(40, 4, 64), *(net.feeds[each].astype("f") for each in (scale, zero)))
    assert_equal(y, weights.astype(bfloat16).reshape(40, 256).T[positions])
    assert len(net.graph.compilation.plan().launched) == 1


def test_what_lies_beyond_k_stays_out(device_handle):
    """Zeros in its place would be divided by zeros."""
    net = Net(bfloat16)
    q, scale = net.integers((16, 96), dtype=np.int8), net.input(np.full((16, 1), 0.5))
    y = streamed(net, device_handle, net.input(np.ones((1, 96))) @ (q / scale).mT)
    assert_equal(y[0], 2 * net.feeds[q].sum(1))


def test_projections_of_the_same_rows_share_a_launch(device_handle):
    net = Net(bfloat16)
    (x, positions), parts = (
        picking(net, 2, 256),
        [random_weights(net, FORMATS["nvfp4"], (n, 256)) for n in (48, 32, 16)],
    )
    net.graph.select_engines([ENGINE])
    found = net.run(device_handle, *(x @ net.graph.block_scale_dequantize(*tensors).mT for tensors, _ in parts))
    for y, (_, weights) in zip(found, parts, strict=True):
        assert_equal(y, weights.T[positions])
    assert net.graph.compilation.plan().launched == ["matmul_quantized"]


@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
@pytest.mark.parametrize(
    ("codes", "operand"), [(e2m1, e4m3), (e2m1, e8m0), (ml_dtypes.uint4, np.uint8), (ml_dtypes.int4, np.int8)]
)
def test_every_scale_and_zero_point_with_every_nibble(device_handle, dtype, codes, operand):
    net, every = Net(dtype), np.arange(256, dtype=np.uint8)[:, None].view(operand)
    q, is_scale = np.tile(np.arange(16, dtype=np.uint8), (256, 2)).view(codes), codes is e2m1
    with np.errstate(all="ignore"):
        weights = (q.astype("f") * every.astype("f") if is_scale else (q.astype("f") - every) * 3).astype(dtype)
        expected = np.eye(16, 32) @ weights.astype("d").T  # An infinity spreads NaN through its column.
    scaling = [declared(net, every)] if is_scale else [3, declared(net, every)]
    y = net.input(np.eye(16, 32)) @ net.graph.block_scale_dequantize(declared(net, q), *scaling).mT
    assert_equal(streamed(net, device_handle, y), expected)


def test_every_plan_with_an_epilogue(gpu_handle):
    for name, rows in (("uint4", 1), ("nvfp4", 16), ("fp8", 27)):
        net = Net(bfloat16)
        (tensors, weights), x, bias = (
            random_weights(net, FORMATS[name], (200, 4736)),
            net.random((rows, 1, 4736)),
            net.random((200,)),
        )
        y = net.graph.relu(x @ net.graph.block_scale_dequantize(*tensors).mT + bias)
        expected = np.maximum(net.feeds[x].astype("d") @ weights.astype("d").T + net.feeds[bias].astype("d"), 0)
        for index, results in net.each_plan(gpu_handle, y):
            assert_close(results[y], expected, label=net.graph.get_plan_name_at_index(index))


def test_several_rounds_and_an_epilogue(device_handle):
    net = Net(bfloat16)
    (tensors, weights), x, bias = (
        random_weights(net, FORMATS["int4"], (24, 9088)),
        net.random((3, 1, 9088)),
        net.random((24,)),
    )
    y = streamed(net, device_handle, net.graph.relu(x @ net.graph.block_scale_dequantize(*tensors).mT + bias))
    assert_close(y, np.maximum(net.feeds[x].astype("d") @ weights.astype("d").T + net.feeds[bias].astype("d"), 0))


def linear(rows, codes=Type.INT4, block=128, stride=None, is_constant=False):
    graph, shape = fe.Graph().set_io_data_type(Type.BFLOAT16), (1024, 2048)
    x, scale = (graph.tensor(fe.Tensor_attributes(dim=dims)) for dims in [(rows, 2048), (1024, 2048 // block)])
    q = graph.tensor(fe.Tensor_attributes(dim=shape, stride=stride))
    if is_constant:
        q, scale = graph.constant(np.ones(shape, np.int8)), graph.constant(np.ones(scale.shape, bfloat16))
    return graph, x @ graph.block_scale_dequantize(q.set_data_type(codes), scale).mT


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "settings", [{"rows": 1}, {"rows": 32, "codes": Type.FP8_E4M3}, {"rows": 9, "is_constant": True}]
)
def test_it_is_the_default_and_stores_no_weights(architecture, settings):
    graph, y = linear(**settings)
    (graph.swish(y[:, :512]) * y[:, 512:] if settings["rows"] == 1 else y).set_output(True)
    plan = graph.build_operation_graph(fe.create_handle(architecture)).compilation.plan()
    assert plan.launched[0] == "matmul_quantized" and not plan.setup
    assert max(value.nbytes for kernel in plan.all_kernels for value in kernel.tensors) <= 2**21


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"block": 4}, "a multiple of 8 weights"),
        ({"stride": (1, 1024)}, "contiguous along K"),
        ({"stride": (2050, 1)}, "aligned"),
    ],
)
def test_what_it_declines_is_expanded_first(settings, reason):
    graph, y = linear(4, **settings)
    y.set_output(True)
    (pick,) = graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan().picks
    assert "weights expanded first" in pick.candidate.name and reason in dict(pick.declined)[ENGINE]


@pytest.mark.parametrize(("rows", "engine"), [(3, "matvec"), (40, "implicit_gemm_mma")])
def test_expanding_first(device_handle, rows, engine):
    net = Net(bfloat16)
    (tensors, weights), (x, positions) = random_weights(net, FORMATS["nvfp4"], (24, 512)), picking(net, rows, 512)
    net.graph.select_engines([engine])
    assert_equal(net.run(device_handle, x @ net.graph.block_scale_dequantize(*tensors).mT), weights.T[positions])


def test_named_rows_and_constant_weights(handle):
    net = Net(np.float16)
    codes, scale = net.rng.integers(-8, 8, (16, 64)), net.rng.integers(1, 4, (16, 2)).astype(np.float16)
    X = net.graph.tensor(fe.Tensor_attributes(dim=(fe.Dim("rows", min=17, max=40), 64)))
    weights = net.graph.block_scale_dequantize(
        net.graph.constant(codes).set_data_type(Type.INT4), net.graph.constant(scale)
    )
    y = (X @ weights.mT).set_output(True)
    for rows in (17, 40):
        x = net.rng.integers(-1, 2, (rows, 64)).astype(np.float16)
        assert_equal(net.graph.run({X: x}, handle)[y], x @ (codes * scale.repeat(32, 1)).T)
