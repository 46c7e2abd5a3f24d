"""The grouped matmul of a mixture of experts."""

from dataclasses import replace

import numpy as np
import pytest

import frontend as fe
from frontend.backends.gpu.gemm import segments, wgmma
from frontend.backends.gpu.gemm.tap_reuse import TapReuse
from frontend.backends.gpu.gemm.tiling import Cluster
from tests.helpers import Net, assert_close, assert_equal, bfloat16, column_major, configure, row_major

Mode = fe.MoeGroupedMatmulMode_t
ROWS, K, N = 300, 48, 80
# Empty groups, one of a single row, one of several tiles, and rows before the first and after the last.
BOUNDS = [7, 7, 8, 75, 75, 290]


def attributes(**settings):
    return configure(fe.Moe_grouped_matmul_attributes(), **settings)


def grouped(x, w, bounds):
    y = np.zeros((len(x), w.shape[2]))
    for group, (start, end) in enumerate(zip(bounds, bounds[1:], strict=False)):
        y[start:end] = x[start:end] @ w[group % len(w)]
    return y


def wide(net, *tensors):
    return [net.feeds[tensor].astype(np.float64) for tensor in tensors]


def offsets_of(net, numbers, dtype=np.int32):
    return net.input(numbers, dtype=dtype)


@pytest.mark.parametrize(
    ("dtype", "layout", "engine"),
    [
        (np.float16, column_major, "implicit_gemm_wgmma"),
        (bfloat16, row_major, "implicit_gemm_mma"),
        (np.float32, row_major, "implicit_gemm_fma"),
    ],
)
def test_both_products_with_an_epilogue(handle, dtype, layout, engine):
    net, bounds = Net(dtype), attributes(offsets="bounds")
    x, w, dy, bias = net.integers((ROWS, K)), net.integers((5, K, N), layout), net.integers((ROWS, N)), net.integers(N)
    for tensor in (x, dy):  # Rows in no group may hold anything.
        net.feeds[tensor][: BOUNDS[0]] = net.feeds[tensor][BOUNDS[-1] :] = np.nan
    offsets = offsets_of(net, BOUNDS)
    y = net.graph.relu(net.graph.moe_grouped_matmul(x, w, offsets, None, None, bounds) + bias)
    dw = net.graph.moe_grouped_matmul_bwd(dy, x, offsets, bounds)
    if handle.device != "cpu":
        net.graph.select_engines([engine])
    actual = net.run(handle, y, dw)
    x, w, dy, bias = wide(net, x, w, dy, bias)
    assert_equal(actual[0], np.maximum(grouped(x, w, BOUNDS) + bias, 0))
    assert_equal(actual[1], [x[a:b].T @ dy[a:b] for a, b in zip(BOUNDS, BOUNDS[1:], strict=False)])


@pytest.mark.parametrize(
    ("kind", "given", "meant"),
    [
        ("starts", [0, 10, 10, 33], [0, 10, 10, 33, 40]),
        ("ends", [10, 10, 33, 38], [0, 10, 10, 33, 38]),
        ("starts", [-(2**40), 30, 5, 2**40], [0, 30, 30, 40, 40]),
        ("ends", list(range(1, 71)), [min(n, 40) for n in range(71)]),
    ],
)
def test_offsets_of_any_value(handle, kind, given, meant):
    net = Net(np.float16)
    x, w, offsets = net.integers((1, 40, 16)), net.integers((2, 16, 16)), offsets_of(net, given, np.int64)
    actual = net.run(handle, net.graph.moe_grouped_matmul(x, w, offsets, None, None, attributes(offsets=kind)))
    x, w = wide(net, x, w)
    assert_equal(actual, grouped(x[0], w, meant)[None])


@pytest.mark.parametrize("mode", [Mode.GATHER, Mode.SCATTER, Mode.COMBINE])
def test_routing(handle, mode):
    net, tokens, top_k, bounds = Net(np.float16), 6, 2, [0, 5, 5, 12]
    slots = net.rng.permutation(tokens * top_k)
    index, ks = slots // top_k, slots % top_k
    if mode is not Mode.GATHER:
        index[3] = -1  # a dropped row
    x, w = net.integers((1, tokens if mode is Mode.GATHER else len(slots), 16)), net.integers((3, 16, 16))
    offsets, *routing = (offsets_of(net, np.reshape(each, (-1, 1, 1))) for each in (bounds[:-1], index, ks))
    scores = net.random((1, tokens, top_k), dtype=np.float32) if mode is Mode.COMBINE else None
    routing[1] = None if mode is Mode.GATHER else routing[1]
    y = net.graph.moe_grouped_matmul(x, w, offsets, *routing, attributes(mode=mode, top_k=top_k), scores)
    actual, ((x,), w) = net.run(handle, y)[0], wide(net, x, w)
    if mode is Mode.GATHER:
        return assert_equal(actual, grouped(x[index], w, bounds))
    expected = np.zeros((len(slots), 16))
    expected[slots[index >= 0]] = grouped(x, w, bounds)[index >= 0]
    if mode is Mode.COMBINE:
        expected = (expected.reshape(tokens, top_k, 16) * net.feeds[scores][0, :, :, None]).sum(1)
    assert_close(actual, expected)


def test_one_plan_serves_any_rows_and_routing(handle):
    graph, rng = fe.Graph().set_io_data_type(fe.DataType_t.HALF), np.random.default_rng(0)
    x = graph.tensor(fe.Tensor_attributes(name="x", dim=(fe.Dim("rows", min=65, max=256), 16)))
    w = graph.constant(weight := rng.integers(-2, 3, (3, 16, 16)).astype(np.float16))
    offsets = graph.tensor(fe.Tensor_attributes(name="offsets", dim=(3,), data_type=fe.DataType_t.INT32))
    y = graph.moe_grouped_matmul(x, w, offsets, None, None, attributes()).set_output(True)
    dw = graph.moe_grouped_matmul_bwd(x, x, offsets, attributes()).set_output(True)
    for bounds in ([0, 0, 0, 65], [0, 130, 131, 256]):
        rows = rng.integers(-2, 3, (bounds[-1], 16)).astype(np.float16)
        results = graph.run({x: rows, offsets: np.array(bounds[:-1], np.int32)}, handle)
        assert_equal(results[y], grouped(rows, weight, bounds))
        assert_equal(results[dw], [rows[a:b].T @ rows[a:b] for a, b in zip(bounds, bounds[1:], strict=False)])


@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
def test_every_plan_at_full_size(gpu_handle, dtype):
    net, bounds = Net(dtype), [0, 0, 1, 1500, 1629, 1629, 3000, 4000, 4099]
    net.graph.set_allow_tf32(True)
    x, w, dy = net.integers((4099, 512)), net.integers((8, 512, 768), column_major), net.integers((4099, 768))
    offsets = offsets_of(net, bounds[:-1])
    y = net.graph.moe_grouped_matmul(x, w, offsets, None, None, attributes()).set_data_type(fe.DataType_t.FLOAT)
    dw = net.graph.moe_grouped_matmul_bwd(dy, x, offsets, attributes()).set_data_type(fe.DataType_t.FLOAT)
    x, w, dy = wide(net, x, w, dy)
    expected = grouped(x, w, bounds), [x[a:b].T @ dy[a:b] for a, b in zip(bounds, bounds[1:], strict=False)]
    for index, results in net.each_plan(gpu_handle, y, dw):
        assert_equal(results[y], expected[0], f"plan {index}")
        assert_equal(results[dw], expected[1], f"plan {index}")


def test_swiglu_is_an_epilogue():
    graph = fe.Graph().set_io_data_type(fe.DataType_t.BFLOAT16)
    x, w = (graph.tensor(fe.Tensor_attributes(dim=dims)) for dims in [(8192, 1024), (16, 1024, 4096)])
    offsets = graph.tensor(fe.Tensor_attributes(dim=(16,), data_type=fe.DataType_t.INT32))
    both = graph.moe_grouped_matmul(x, w, offsets, None, None, attributes())
    (graph.swish(both[:, :2048]) * both[:, 2048:]).set_output(True)
    kernels = graph.build_operation_graph(fe.create_handle("sm_90")).compilation.plan().kernels
    assert {kernel.name for kernel in kernels} == {"segment_table", "grouped_matmul_wgmma"}


@pytest.mark.parametrize(
    ("shapes", "settings", "message"),
    [
        ([(8, 4), (2, 5, 3), (2,)], {}, r"must be \(experts, 4, N\)"),
        ([(2, 8, 4), (2, 4, 3), (2,)], {}, r"must be \(rows, columns\)"),
        ([(8, 4), (2, 4, 3), (3,)], {}, "no whole number of groups"),
        ([(8, 4), (2, 4, 3), (2,)], {"mode": Mode.GATHER}, "GATHER takes token_index"),
        ([(8, 4), (2, 4, 3), (2,), (8,), (8,)], {"mode": Mode.SCATTER, "top_k": 3}, "top_k that divides the 8 rows"),
        ([(8, 4), (2, 4, 3), (2,), (7,), (7,)], {"mode": Mode.SCATTER, "top_k": 2}, "each of the 8 rows"),
    ],
)
def test_mistakes_are_named(shapes, settings, message):
    net = Net()
    inputs = [net.integers(shape, dtype=np.int32 if n > 1 else None) for n, shape in enumerate(shapes)]
    with pytest.raises(fe.FrontendError, match=message):
        net.graph.moe_grouped_matmul(*[*inputs, None, None][:5], attributes(**settings)).set_output(True)
        net.graph.validate()


def test_clusters_claim_their_tiles(device_handle, monkeypatch):
    """The largest group spans two bands, and the others end in different blocks of 64 rows."""
    monkeypatch.setattr(segments, "BAND_ROWS", 256)
    tile = wgmma.WgmmaTile(256, 32, 64, 2, 0, False, TapReuse(), cluster=Cluster(columns=2))
    tiles = {
        0: tile,
        64: replace(tile, rows=64, columns=64, warpgroups=1, column_box=64, cluster=Cluster(rows=2)),
    }  # by B's layout
    monkeypatch.setattr(wgmma, "tiles_for", lambda k, box, *_: [tiles[box]])
    net, bounds, kind = Net(np.float16), [3, 3, 70, 200, 470], attributes(offsets="bounds")
    x, w, dy = net.integers((480, 128)), net.integers((4, 128, 64), column_major), net.integers((480, 64))
    offsets = offsets_of(net, bounds)
    net.graph.select_engines([wgmma.NAME])
    y = net.graph.moe_grouped_matmul(x, w, offsets, None, None, kind)
    actual = net.run(device_handle, y, net.graph.moe_grouped_matmul_bwd(dy, x, offsets, kind))
    x, w, dy = wide(net, x, w, dy)
    assert_equal(actual[0], grouped(x, w, bounds))
    assert_equal(actual[1], [x[a:b].T @ dy[a:b] for a, b in zip(bounds, bounds[1:], strict=False)])
    assert all("multicast" in pick.candidate.name for pick in net.graph.compilation.plan().picks)


@pytest.mark.parametrize(("dtype", "engine"), [(np.float16, "wgmma"), (np.float32, "fma"), (np.float16, "mma")])
def test_a_group_may_start_within_a_vector_of_rows(device_handle, dtype, engine):
    net, bounds = Net(dtype), [0, 3, 21, 64]
    x, w = net.integers((64, 32), column_major), net.integers((3, 32, 16))
    net.graph.select_engines([f"implicit_gemm_{engine}"])
    actual = net.run(device_handle, net.graph.moe_grouped_matmul(x, w, offsets_of(net, bounds[:-1])))
    assert_equal(actual, grouped(*wide(net, x, w), bounds))
