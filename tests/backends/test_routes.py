"""The ways to run a convolution that the heuristics take only at larger sizes. Small integers keep answers exact."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from frontend.backends.gpu.gemm import wgmma
from frontend.backends.gpu.gemm.tiling import Cluster
from tests.helpers import Net, assert_equal, bfloat16, channels_last, column_major, conv_reference, gapped, row_major

FEW_CHANNELS = {
    "stem": ((2, 3, 37, 45), (64, 3, 7, 7), dict(stride=[2, 2], padding=[3, 3]), channels_last),
    "padded channels": ((3, 3, 9, 20), (24, 3, 3, 3), dict(dilation=[2, 1], padding=[1, 1]), row_major),
    "two slices": ((1, 5, 21, 70), (71, 5, 2, 4), dict(stride=[3, 4], pre_padding=[0, 5], post_padding=[1, 0]), gapped),
}
PLANAR = {
    "stem": ((2, 3, 21, 45), (24, 3, 7, 5), dict(stride=[2, 3], pre_padding=[3, 0], post_padding=[1, 4])),
    "volume": ((2, 5, 4, 19, 9), (5, 1, 2, 3, 3), dict(dilation=[1, 2, 1], padding=[1, 2, 1])),
    "dgrad": ((1, 8, 13, 18), (6, 4, 3, 3), dict(stride=[2, 1], padding=[1, 1])),
}
SLIDING = {
    "3x3": ((3, 64, 14, 17), (32, 64, 3, 3), dict(padding=[1, 1])),
    "short rows": ((2, 16, 30), (48, 16, 4), dict(dilation=[3], pre_padding=[7], post_padding=[2])),
    "unpadded": ((2, 96, 4, 5, 9), (32, 96, 2, 1, 3), {}),
}
STRIDED = {
    "3x3": ((2, 32, 13, 18), (96, 32, 3, 3), dict(stride=[2, 2], padding=[1, 1])),
    "no overlap": ((3, 16, 8, 12), (32, 16, 2, 3), dict(stride=[2, 3])),
    "gaps": ((2, 32, 9, 14), (64, 32, 1, 1), dict(stride=[2, 2])),
    "mixed": ((1, 48, 17, 11), (16, 48, 5, 2), dict(stride=[3, 1], dilation=[1, 2], padding=[4, 1])),
}


def with_epilogue(net, Y, y):
    """Adds an epilogue with two full-size inputs, which are staged through shared memory."""
    Bias, Residual, Mask = (
        net.integers((1, y.shape[1], *[1] * (y.ndim - 2))),
        *(net.integers(y.shape, channels_last) for _ in range(2)),
    )
    bias, residual, mask = net.exact(Bias, Residual, Mask)
    return ((Y + Bias + Residual) * Mask).set_stride(channels_last(y.shape)), (y + bias + residual) * mask


def fprop(net, x_shape, w_shape, settings, layout=channels_last):
    X, W = net.integers(x_shape, layout), net.integers(w_shape, layout)
    net.feeds[X][0, 0, ..., 5] = np.inf  # must spoil only the outputs whose window holds it
    return with_epilogue(net, net.conv(X, W, **settings), conv_reference(*net.exact(X, W), **settings))


def dgrad(net, x_shape, w_shape, settings):
    x, W = torch.zeros(x_shape, dtype=torch.float64, requires_grad=True), net.integers(w_shape, channels_last)
    y = conv_reference(x, *net.exact(W), **settings)
    DY = net.integers(y.shape, channels_last)
    net.feeds[DY][0, 0, ..., 2] = np.inf
    DX = net.dgrad(DY, W, **settings).set_dim(x_shape)
    return with_epilogue(net, DX, torch.autograd.grad(y, x, net.exact(DY))[0])


@pytest.mark.parametrize("engine", ["mma", "wgmma"])
@pytest.mark.parametrize("name", FEW_CHANNELS)
def test_few_channels(check, name, engine):
    net = Net(np.float16)
    check(net, f"_{engine} patches", *fprop(net, *FEW_CHANNELS[name]))


@pytest.mark.parametrize("name", PLANAR)
def test_planar(check, name):
    net, (x_shape, w_shape, settings) = Net(np.float16), PLANAR[name]
    x, W = torch.zeros(x_shape, dtype=torch.float64, requires_grad=True), net.integers(w_shape)
    y = conv_reference(x, *net.exact(W), **settings)
    A = net.integers(y.shape if name == "dgrad" else x_shape)
    net.feeds[A][0, 0, ..., 2] = np.inf
    if name == "dgrad":
        Y, (y,) = net.dgrad(A, W, **settings).set_dim(x_shape), torch.autograd.grad(y, x, net.exact(A))
    else:
        Y, y = net.conv(A, W, **settings), conv_reference(*net.exact(A, W), **settings)
    check(net, "planar", (Y + 1).set_stride(row_major(y.shape)), y + 1)


@pytest.mark.parametrize("name, plan", [("stem", r"split \d+"), ("padded channels", "ping-pong"), ("two slices", "")])
def test_few_channels_in_a_filter_gradient(check, name, plan):
    net, (x_shape, w_shape, settings, layout) = Net(np.float16), FEW_CHANNELS[name]
    X, w = net.integers(x_shape, layout), torch.zeros(w_shape, dtype=torch.float64, requires_grad=True)
    y = conv_reference(*net.exact(X), w, **settings)
    DY = net.integers(y.shape, channels_last)
    DW = net.wgrad(DY, X, **settings).set_dim(w_shape)
    check(net, f"{plan}, taps as channels", DW, torch.autograd.grad(y, w, net.exact(DY))[0])


@pytest.mark.parametrize("operation", [fprop, dgrad])
@pytest.mark.parametrize("name", SLIDING)
def test_taps_share_a_load(check, name, operation):
    net = Net(bfloat16)
    check(net, "sliding", *operation(net, *SLIDING[name]))


@pytest.mark.parametrize(
    ("x_shape", "filters", "pre", "post"), [((5, 64, 4, 16), 64, [1, 1], [1, 1]), ((1, 24, 3, 79), 72, [0, 3], [1, 0])]
)
def test_a_filter_gradients_taps_share_a_load(check, x_shape, filters, pre, post):
    net, settings = Net(bfloat16), dict(pre_padding=pre, post_padding=post)
    X = net.integers(x_shape, channels_last)
    net.feeds[X][0, 0, 0, -1] = np.inf  # must not reach the taps that never see it
    w = torch.zeros((filters, x_shape[1], 3, 3), dtype=torch.float64, requires_grad=True)
    y = conv_reference(*net.exact(X), w, **settings)
    DY = net.integers(y.shape, channels_last)
    DW = net.wgrad(DY, X, **settings).set_dim(w.shape)
    check(net, "sliding", *with_epilogue(net, DW, torch.autograd.grad(y, w, net.exact(DY))[0]))


@pytest.mark.parametrize("operation", [fprop, dgrad])
def test_odd_channels_are_padded_to_whole_lines(check, operation):
    net = Net(np.float16)
    check(net, "A and B in whole lines", *operation(net, (2, 24, 9, 20), (88, 24, 3, 3), dict(padding=[1, 1])))


@pytest.mark.parametrize("name", STRIDED)
def test_phases_share_a_launch(check, name):
    net = Net(np.float16)
    check(net, "in one launch", *dgrad(net, *STRIDED[name]))


@pytest.mark.parametrize("pattern", ["wgmma[^,]*, groups merged", "split.*groups merged", "_mma.*groups merged"])
@pytest.mark.parametrize(("groups", "channels", "filters"), [(16, 8, 8), (8, 2, 3), (2, 16, 4)])
def test_wgrad_with_groups_merged(check, all_tiles, pattern, groups, channels, filters):
    net, settings = Net(np.float16), dict(stride=[1, 2], padding=[1, 0])
    w = torch.zeros((groups * filters, channels, 3, 2), dtype=torch.float64, requires_grad=True)
    X = net.integers((11, groups * channels, 13, 18), channels_last)
    net.feeds[X][0, channels, 5, 5] = np.inf  # must not reach another group
    y = conv_reference(*net.exact(X), w, **settings)
    DY = net.integers(y.shape, channels_last)
    DW = net.wgrad(DY, X, **settings).set_dim(w.shape)
    check(net, pattern, *with_epilogue(net, DW, torch.autograd.grad(y, w, net.exact(DY))[0]))


@pytest.fixture(params=[Cluster(rows=2), Cluster(columns=2), Cluster(2, 2)], ids=["B", "A", "both"])
def multicast(request, monkeypatch, all_tiles):
    """Offers every tile in this cluster."""
    monkeypatch.setattr(wgmma, "multicasting", lambda tiles, *_: [replace(t, cluster=request.param) for t in tiles])


@pytest.mark.parametrize("pattern", ["128x.*multicast[^,]*$", "128x.*multicast.*sliding"])
@pytest.mark.parametrize("images", [(1, 64, 27, 11), (3, 64, 9, 11)], ids=["one image", "three"])
def test_multicast_of_pixels(check, multicast, pattern, images):
    """One block of the last cluster has no pixels."""
    net = Net(np.float16)
    check(net, pattern, *fprop(net, images, (96, 64, 3, 3), dict(padding=[1, 1])), sms=4)


def test_multicast_in_a_filter_gradient(check, multicast):
    net, w = Net(np.float16), torch.zeros((136, 128, 2, 1), dtype=torch.float64, requires_grad=True)
    X, DY = net.integers((2, 128, 9, 11), channels_last), net.integers((2, 136, 8, 11), channels_last)
    x, dy = net.exact(X, DY)
    check(net, "multicast", net.wgrad(DY, X), torch.autograd.grad(conv_reference(x, w), w, dy)[0], sms=4)


@pytest.mark.parametrize(
    ("tile", "layout", "rows"), [("128x128x64 ping", column_major, (280,)), ("128x192x64 coop", row_major, (4, 70))]
)
def test_multicast_and_a_ring_of_staged_inputs(check, monkeypatch, multicast, tile, layout, rows):
    """One block of the last cluster has no rows, and the last tile of columns is cut short."""
    monkeypatch.setattr("frontend.backends.gpu.gemm.wgmma_tiles.MIN_RING_K", 0)
    net, columns = Net(np.float16), 248 if layout is column_major else 376
    A, B = net.integers((*rows, 120)), net.integers((120, columns), layout)
    Residual, Mask = (net.integers((*rows, columns)) for _ in range(2))
    a, b, residual, mask = net.exact(A, B, Residual, Mask)
    check(net, f"{tile}.*multicast[^,]*$", (A @ B + Residual) * Mask, (a @ b + residual) * mask, sms=4)
    assert ("INPUT_BUFFERS = 2" in net.graph.get_cuda_source(0)) is ("ping" in tile)


@pytest.mark.parametrize(
    ("plan", "k"),
    [
        ("cooperative by 2, split 2 in a cluster$", 328),
        ("ping-pong, split 3 in a cluster$", 448),  # two blocks finish two warps each, and the third none
        ("cooperative by 3, split 4 in a cluster$", 576),  # the last block has no K tile
        ("split 8 in a cluster$", 1088),
        ("split 2 in a cluster, split", 4096),
    ],
)
def test_a_cluster_adds_up_its_splits(check, all_tiles, plan, k):
    net = Net(np.float16)
    A, B, Residual = net.integers((2, 75, k)), net.integers((k, 24), column_major), net.integers((2, 75, 24))
    a, b, residual = net.exact(A, B, Residual)
    check(net, plan, A @ B + Residual, a @ b + residual, sms=132)


@pytest.mark.parametrize("plan", ["wgmma[^,]*$", "in a cluster$", r"wgmma[^,]*, split \d+$"])
def test_a_filter_gradients_channels_are_padded(check, all_tiles, plan):
    net, settings = Net(np.float16), dict(stride=[2, 1], padding=[1, 0])
    X, w = net.integers((7, 56, 19, 12), channels_last), torch.zeros((40, 56, 3, 2), dtype=torch.float64)
    y = conv_reference(*net.exact(X), w.requires_grad_(), **settings)
    DY = net.integers(y.shape, channels_last)
    DW = net.wgrad(DY, X, **settings).set_dim(w.shape)
    check(net, plan, *with_epilogue(net, DW, torch.autograd.grad(y, w, net.exact(DY))[0]), sms=132)


def test_padded_columns_never_reach_the_next_taps_patch(device_handle):
    """An explicit dgrad's product has the taps and the channels on one axis."""
    net = Net(np.float16)
    DX, dx = dgrad(net, (1, 24, 6, 7), (16, 24, 2, 3), {})
    net.graph.select_engines(["explicit_gemm"])
    for _, results in net.each_plan(device_handle, DX):
        assert_equal(results[DX], dx.numpy().astype(net.dtype), net.graph.explain())


@pytest.mark.parametrize(("plan", "columns"), [("in 8 slices$", 72), ("in 4 slices, split", 67)])
def test_the_threads_of_a_block_slice_k(check, all_tiles, plan, columns):
    net = Net(np.float32)
    A, B, Bias = net.integers((37, 601)), net.integers((601, columns)), net.integers((1, columns))
    a, b, bias = net.exact(A, B, Bias)
    check(net, plan, A @ B + Bias, a @ b + bias, sms=132)


@pytest.mark.parametrize(
    ("tile", "columns", "layout"),
    [
        ("128x128x8 by 16x8", 136, row_major),
        ("256x128x8 by 16x8", 131, column_major),
        ("128x128x16 by 16x8 in 2 slices", 136, column_major),
        ("64x64x32 by 16x8 in 4 slices", 131, row_major),
    ],
)
def test_a_thread_sums_16_rows_by_8_columns(check, all_tiles, tile, columns, layout):
    net = Net(np.float32)
    A, B, Bias = net.integers((261, 75)), net.integers((75, columns), layout), net.integers((1, columns))
    a, b, bias = net.exact(A, B, Bias)
    check(net, f"fma {tile}$", A @ B + Bias, a @ b + bias)


@pytest.mark.parametrize(("dtype", "engine", "image"), [(np.float32, "fma", (2, 2)), (np.float16, "mma", (2, 4))])
def test_threads_follow_k_through_images_of_one_vector(check, dtype, engine, image):
    net = Net(dtype)
    X, W = net.integers((19, 40, *image)), net.integers((24, 40, 1, 1))
    y = conv_reference(*net.exact(X, W))
    check(net, f"_{engine} [^,]*$", net.conv(X, W).set_stride(channels_last(y.shape)), y)
    assert engine == "mma" or "FOLLOWS_K = 1;\n  static constexpr Side MAJOR = ROW" in net.graph.get_cuda_source(0)


@pytest.mark.parametrize(("dtype", "image"), [(np.float16, (6, 12)), (bfloat16, (5, 6))])
def test_a_repack_transposes_patches_in_registers(check, monkeypatch, dtype, image):
    monkeypatch.setattr("frontend.backends.gpu.elementwise.kernel.MIN_TRANSPOSED", 0)
    net, settings = Net(dtype), dict(padding=[1, 1])
    check(net, "wgmma.*repacked", *fprop(net, (3, 75, *image), (16, 75, 3, 3), settings, row_major))
    assert '"transpose.cuh"' in net.graph.get_cuda_source(0)
