"""Narrow groups. The data are small integers, so every answer is exact."""

import numpy as np
import pytest
import torch

import frontend as fe
from frontend.backends.gpu.conv import grouped_wgrad_mma
from frontend.backends.gpu.conv.grouped_mma import TILES
from tests.helpers import Net, assert_equal, bfloat16, channels_last, conv_reference, gapped, row_major

TENSOR_CORE = fe.NumericalNote_t.TENSOR_CORE
GEOMETRIES = {
    "depthwise": ((2, 72, 9, 19), (72, 1, 3, 3), dict(padding=[1, 1])),
    "large filter": ((1, 16, 15, 9), (16, 1, 7, 7), dict(padding=[3, 3])),
    "pairs, even filter": ((2, 24, 6, 7), (24, 2, 2, 4), dict(pre_padding=[0, 3], post_padding=[2, 1])),
    "fours, strided": ((1, 40, 17, 21), (40, 4, 3, 5), dict(stride=[2, 3], padding=[1, 2])),
    "eights, dilated": ((2, 32, 11, 12), (32, 8, 4, 3), dict(dilation=[2, 3], padding=[2, 1])),
    "strides skip pixels": ((3, 8, 7, 8), (8, 1, 1, 1), dict(stride=[2, 2])),
}


def on_tensor_cores(net):
    net.graph.select_engines(["narrow_groups"]).select_numeric_notes([TENSOR_CORE])
    return net


def keep_only(monkeypatch, tiles):
    monkeypatch.setattr("frontend.backends.gpu.conv.narrow_groups.TILES", tiles)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_fprop_with_an_epilogue(device_handle, name):
    x_shape, w_shape, settings = GEOMETRIES[name]
    net = on_tensor_cores(Net(np.float16))
    X, W = net.integers(x_shape, channels_last), net.integers(w_shape, channels_last)
    y = conv_reference(*net.exact(X, W), **settings)
    Bias, Residual = net.integers((1, w_shape[0], 1, 1)), net.integers(y.shape, channels_last)
    Y = net.graph.relu(net.conv(X, W, **settings) + Bias + Residual)
    assert_equal(net.run(device_handle, Y), (y + sum(net.exact(Bias, Residual))).relu())


@pytest.mark.parametrize("name", GEOMETRIES)
def test_dgrad(device_handle, name):
    x_shape, w_shape, settings = GEOMETRIES[name]
    net = on_tensor_cores(Net(bfloat16))
    x, W = torch.zeros(x_shape, dtype=torch.float64, requires_grad=True), net.integers(w_shape, row_major)
    y = conv_reference(x, *net.exact(W), **settings)
    DY = net.integers(y.shape, channels_last)
    DX = net.dgrad(DY, W, **settings).set_dim(x_shape)
    assert_equal(net.run(device_handle, DX), torch.autograd.grad(y, x, net.exact(DY))[0])


def check_wgrad(handle, net, DY, X, w_shape, **settings):
    w = torch.zeros(w_shape, dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(conv_reference(*net.exact(X), w, **settings), w, net.exact(DY))[0]
    net.graph.select_engines(["narrow_groups"])
    DW = net.wgrad(DY, X, **settings).set_dim(w_shape).set_data_type(fe.DataType_t.FLOAT)
    assert_equal(net.run(handle, DW), expected)


@pytest.mark.parametrize("selecting", ["select_numeric_notes", "deselect_numeric_notes"])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_wgrad(device_handle, name, selecting):
    x_shape, w_shape, settings = GEOMETRIES[name]
    net = Net(np.float16)
    getattr(net.graph, selecting)([TENSOR_CORE])
    y = conv_reference(torch.zeros(x_shape), torch.zeros(w_shape), **settings)
    DY, X = (net.integers(shape, channels_last) for shape in (y.shape, x_shape))
    check_wgrad(device_handle, net, DY, X, w_shape, **settings)


def test_wgrad_takes_many_tiles_and_nothing_past_an_image_row(device_handle, monkeypatch):
    monkeypatch.setattr("frontend.backends.gpu.conv.grouped_wgrad.SIZES", [(1, 4)])
    net = Net()
    DY, X = net.integers((7, 40, 25, 5), channels_last), net.integers((7, 40, 52, 11), channels_last)
    net.feeds[X][..., -1] = np.inf  # only a sixth window, past the row's end, would read this
    check_wgrad(device_handle, net, DY, X, (40, 1, 4, 2), stride=[2, 2])


@pytest.mark.parametrize("tile", grouped_wgrad_mma.TILES[::3], ids=lambda tile: tile.name)
def test_wgrad_blocks_take_many_patches_and_nothing_past_the_edge(device_handle, monkeypatch, tile):
    monkeypatch.setattr(grouped_wgrad_mma, "TILES", [tile])
    monkeypatch.setattr(grouped_wgrad_mma._Tiling, "_parts", grouped_wgrad_mma.partial_sums.parts(2))
    net = on_tensor_cores(Net(bfloat16))
    DY, X = net.integers((3, 40, 15, 17), channels_last), net.integers((3, 40, 17, 21), channels_last)
    net.feeds[X][1, 3, -1, 4] = net.feeds[X][2, 38, 5, -1] = np.inf  # each is read by one row or column of the taps
    net.feeds[DY][0, 20, 7, 7] = np.nan
    check_wgrad(device_handle, net, DY, X, (40, 1 + tile.mma_m % 2, 3, 5))


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: tile.name)
def test_blocks_take_many_patches(device_handle, monkeypatch, tile):
    keep_only(monkeypatch, [tile])
    monkeypatch.setattr("frontend.backends.gpu.conv.grouped_mma.MmaPhase._blocks_per_slice", lambda *_: 2)
    net = on_tensor_cores(Net(np.float16))
    X, W = net.integers((3, 40, 15, 17), channels_last), net.integers((40, 1, 3, 3))
    y = net.run(device_handle, net.conv(X, W, padding=[1, 1]))
    assert_equal(y, conv_reference(*net.exact(X, W), padding=[1, 1]))


@pytest.mark.parametrize("window", [(7, 7), (5, 4), (1, 3)])
def test_folded_image_rows(device_handle, monkeypatch, window):
    keep_only(monkeypatch, [tile for tile in TILES if tile.fold == 2])
    settings, net = dict(stride=[1, 2], pre_padding=[3, 0], post_padding=[1, 2]), on_tensor_cores(Net(bfloat16))
    X, W = net.integers((2, 16, 31, 13), channels_last), net.integers((16, 1, *window), gapped)
    assert_equal(net.run(device_handle, net.conv(X, W, **settings)), conv_reference(*net.exact(X, W), **settings))


@pytest.mark.parametrize("channels, fold", [(1, 1), (1, 2), (2, 1), (4, 1), (8, 1)])
def test_infinity_and_nan_stay_in_their_group_and_window(device_handle, monkeypatch, channels, fold):
    keep_only(monkeypatch, [tile for tile in TILES if tile.fold == fold])
    net = on_tensor_cores(Net(np.float16))
    X, W = net.integers((1, 24, 12, 12), channels_last), net.integers((24, channels, 3, 3))
    for at, value in {(0, 0, 0): np.inf, (5, 7, 3): -np.inf, (15, 4, 8): np.nan, (10, 11, 11): np.inf}.items():
        net.feeds[X][0][at] = value
    net.feeds[W][19, 0, 2, 1] = np.inf
    assert_equal(net.run(device_handle, net.conv(X, W)), conv_reference(*net.exact(X, W)))


@pytest.mark.parametrize(
    "dtype, x_shape, w_shape",
    [
        (np.float32, (2, 16, 8, 8), (16, 1, 3, 3)),
        (np.float16, (2, 12, 8, 8), (12, 1, 3, 3)),
        (np.float16, (2, 24, 8, 8), (24, 3, 3, 3)),
        (np.float16, (2, 16, 8, 8), (32, 1, 3, 3)),
        (np.float16, (2, 16, 8), (16, 1, 3)),
    ],
)
def test_other_convolutions_run_on_the_cuda_cores(dtype, x_shape, w_shape):
    net = Net(dtype)
    net.conv(net.integers(x_shape, channels_last), net.integers(w_shape)).set_output(True)
    graph = net.graph.build_operation_graph(fe.create_handle("sm_80")).select_engines(["narrow_groups"])
    assert TENSOR_CORE not in graph.get_numeric_notes_for_plan_at_index(0)
    with pytest.raises(fe.GraphNotSupportedError, match="TENSOR_CORE"):
        graph.select_numeric_notes([TENSOR_CORE]).create_plans()
